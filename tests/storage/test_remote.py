import os

import pytest
from pyarrow import fs as arrow_fs

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, mlp, predictions, scripted
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.storage import remote


class ObjectStore:
    """Like S3, it moves files but not folders."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def move(self, source, target):
        if not self.inner.get_file_info(source).is_file:
            raise NotImplementedError("moving directories")
        self.inner.move(source, target)


@pytest.fixture(params=["hadoop", "pyarrow", "object store"])
def root(request, tmp_path, monkeypatch):
    """A URI that is not a local path, with tmp_path behind it."""
    if request.param == "hadoop":
        spark, table = request.getfixturevalue("spark"), tmp_path.name.replace("_", "-")
        spark.conf.set(key := f"fs.viewfs.mounttable.{table}.link./models", tmp_path.as_uri())
        yield f"viewfs://{table}/models"
        spark.conf.unset(key)
        return
    store = arrow_fs.SubTreeFileSystem(str(tmp_path.parent), arrow_fs.LocalFileSystem())
    store = store if request.param == "pyarrow" else ObjectStore(store)
    copy = remote._copy_file
    monkeypatch.setattr(remote, "_copy_file", lambda *given: copy(*(getattr(x, "inner", x) for x in given)))
    monkeypatch.setattr(remote, "_session_with_jvm", lambda: None)
    monkeypatch.setattr(
        remote.ArrowLocation, "of", lambda uri: remote.ArrowLocation(store, uri.partition("://")[2])
    )
    yield f"store://{tmp_path.name}"


def test_saving_and_opening(root, tmp_path):
    first, second = (zs.Scorer(scripted(mlp(seed)), example=ROWS[0]) for seed in (0, 1))
    uri = f"{root}/my team/1"
    first.save(uri)
    with pytest.raises(zs.ConfigError, match="overwrite=True"):
        second.save(uri)
    with pytest.raises(zs.ConfigError, match="not a saved model"):
        second.save(f"{root}/my team", overwrite=True)
    assert predictions(zs.Scorer(uri + "/"), ROWS) == predictions(first, ROWS)
    second.save(uri, overwrite=True)
    for source in uri, f"{uri}/weights/model.pt", tmp_path / "my team" / "1":
        assert predictions(zs.Scorer(source), ROWS) == predictions(second, ROWS)
    assert os.listdir(tmp_path / "my team") == ["1"]
    with pytest.raises(zs.ConfigError, match="gone: it does not exist"):
        zs.Scorer(f"{root}/gone")


def test_an_unknown_scheme_is_one_line_without_the_password(spark):
    with pytest.raises(zs.ConfigError, match='No FileSystem for scheme "nothing"') as caught:
        zs.Scorer("nothing://me:secret@bucket/model?sig=secret")
    assert "secret" not in str(caught.value) and "\n" not in str(caught.value)


def test_without_a_session_it_suggests_one(monkeypatch):
    monkeypatch.setattr(remote, "_session_with_jvm", lambda: None)
    with pytest.raises(zs.ConfigError, match="Start the SparkSession first"):
        zs.Scorer("nothing://bucket/model")


def test_what_counts_as_remote():
    assert all(map(opener().is_remote, ["hdfs:///m", "s3a://bucket/m", "dbfs:/m"]))
    assert not any(map(opener().is_remote, ["m", "/a:/b", "C:/m", "file:/m", "hf://a/b", "models:/m/1"]))
