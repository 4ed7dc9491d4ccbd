"""The one atomic swap, on each kind of filesystem."""

import os

import pytest
from pyarrow import fs as arrow_fs

from zoo_spark_serving.storage.base import LocalLocation, publish
from zoo_spark_serving.storage.hadoop import HadoopLocation
from zoo_spark_serving.storage.remote import ArrowLocation


@pytest.fixture(params=["local", "pyarrow", "hadoop"])
def folder(request, tmp_path):
    """Makes a folder with one file, or with None only names it."""

    def make(name, file=None):
        if file:
            (tmp_path / name).mkdir()
            (tmp_path / name / file).touch()
        if request.param == "hadoop":
            return HadoopLocation(request.getfixturevalue("spark"), f"file:{tmp_path}") / name
        is_local, path = request.param == "local", tmp_path / name
        return LocalLocation(path) if is_local else ArrowLocation(arrow_fs.LocalFileSystem(), str(path))

    return make


def only_old(target):
    if target.names() != ["old"]:
        raise FileExistsError(target.names())


@pytest.mark.parametrize("there", [None, "old"])
def test_the_new_folder_takes_the_name_and_nothing_else_is_left(folder, tmp_path, there):
    publish(folder(".new", "new"), target := folder("12:00 [a] é", there), only_old)
    assert (os.listdir(tmp_path), target.names()) == (["12:00 [a] é"], ["new"])


def test_the_old_folder_comes_back_when_the_move_fails(folder, tmp_path):
    with pytest.raises(Exception, match=r"missing"):
        publish(folder("missing"), target := folder("out", "old"), only_old)
    assert (os.listdir(tmp_path), target.names()) == (["out"], ["old"])


def test_what_another_writer_adds_after_the_check_is_kept(folder, tmp_path):
    def check(target):
        only_old(target)
        (tmp_path / "out" / "theirs").touch()

    with pytest.raises(FileExistsError):
        publish(folder(".new", "new"), target := folder("out", "old"), check)
    assert sorted(target.names()) == ["old", "theirs"]
