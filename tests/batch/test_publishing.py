"""Whichever filesystem operation of a publish fails, readers see no half output, and the next run recovers."""

import contextlib
import os
import shutil
import subprocess
from unittest import mock

import pyarrow.parquet as pq
import pytest

import zoo_spark_serving as zs
from tests.batch.jobs import expected, frame, outcomes, scorer, snapshot
from tests.batch.publishes import OPERATIONS, Killed, check_every_failure
from zoo_spark_serving.storage.hadoop import HadoopLocation


@pytest.mark.long
@pytest.mark.parametrize("kind", ["first", "overwrite", "merge"])
@pytest.mark.parametrize("renames_folders", [True, False], ids=["a disk", "as on a volume or S3"])
def test_each_operation_fails_in_turn(spark, tmp_path, monkeypatch, kind, renames_folders):
    monkeypatch.setattr(HadoopLocation, "can_be_renamed", renames_folders)
    check_every_failure(spark, HadoopLocation(spark, str(tmp_path)).resolved(), kind, seed=23)


@contextlib.contextmanager
def killed_at(method, is_the_moment):
    """From that call on nothing reaches the filesystem, as after kill -9. Only the claim lapses."""
    is_dead = []

    def dying(name, real):
        def call(self, *arguments):
            if name == method and is_the_moment(self):
                is_dead.append(True)
            if is_dead and not self.name.startswith("claim-"):
                raise Killed
            return real(self, *arguments)

        return call

    patched = {name: dying(name, getattr(HadoopLocation, name)) for name in OPERATIONS}
    with mock.patch.multiple(HadoopLocation, **patched), pytest.raises(Killed):
        yield


@pytest.mark.long
def test_a_night_after_a_kill_between_an_overwrites_renames_has_the_old_rows(spark, tmp_path):
    job = {"path": tmp_path / "out", "key": "id"}
    scorer().run(frame(spark, range(20)), "x", **job)
    with killed_at("rename", lambda location: location.name == "rows"):
        scorer().run(frame(spark, range(5)), "x", overwrite=True, **job)
    assert not (tmp_path / "out").exists()

    scorer().run(frame(spark, range(20, 22)), "x", **job)

    assert outcomes(spark.read.parquet(str(tmp_path / "out"))) == expected(range(22))
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.long
def test_an_output_that_the_last_release_put_aside_comes_back(spark, tmp_path):
    job = {"path": tmp_path / "out", "key": "id"}
    scorer().run(frame(spark, range(4)), "x", **job)
    (tmp_path / "out").rename(tmp_path / f".out.{'0f' * 16}")
    assert scorer().run(frame(spark, range(3, 6)), "x", **job).skipped == 1
    assert outcomes(spark.read.parquet(str(tmp_path / "out"))) == expected(range(6))


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    ["rename", pytest.param("delete", marks=pytest.mark.slow)],
    ids=["among the moves", "among the removals"],
)
def test_a_merge_that_is_killed_costs_no_answer(spark, tmp_path, method):
    job, calls = {"path": tmp_path / "out", "key": "id", "partition_by": "day"}, iter(range(99))
    scorer(factor=5).run(frame(spark, range(9)), "x", **job)
    with killed_at(method, lambda location: location.name.startswith("part-") and next(calls) == 1):
        scorer().run(frame(spark, range(12)), "x", **job)
    assert not (tmp_path / "out/_SUCCESS").exists()

    assert scorer().run(frame(spark, range(12)), "x", **job).skipped == 12

    schema = "id long, day string, prediction float, error struct<stage:string>"
    assert outcomes(spark.read.schema(schema).parquet(str(tmp_path / "out"))) == expected(range(12))
    assert (tmp_path / "out/_SUCCESS").exists() and os.listdir(tmp_path) == ["out"]


@pytest.fixture
def volume(tmp_path):
    """A mount point of 2 MB."""
    (folder := tmp_path / "volume").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    (folder / "lost+found").mkdir()
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_a_mount_point_is_written_replaced_and_survives_filling_up(spark, volume):
    def read():
        assert (volume / "_SUCCESS").exists() and (volume / "lost+found").exists()
        return outcomes(spark.read.parquet(str(volume)))

    scorer(factor=7).run(frame(spark, range(9)), "x", path=volume)
    assert read() == expected(range(9), factor=7)
    scorer().run(frame(spark, range(5)), "x", path=volume, key="id", overwrite=True)
    assert read() == expected(range(5))

    before = snapshot(volume)
    with pytest.raises(OSError, match=r"No space left on device.*Free some space") as full:
        scorer().run(frame(spark, range(600_000)), "x", path=volume, key="id")
    assert len(str(full.value)) < 400 and before.items() <= snapshot(volume).items()
    assert read() == expected(range(5))

    scorer().run(frame(spark, range(7)), "x", path=volume, key="id")
    assert read() == expected(range(7)) and not list(volume.glob(".scoring*"))
    with pytest.raises(zs.ConfigError, match="work_folder must be on the filesystem"):
        scorer().run(frame(spark, range(7)), "x", path=volume, key="id", work_folder=volume.parent / "work")


@pytest.mark.long
def test_a_truncated_file_is_named_in_one_line(spark, tmp_path):
    job = {"path": tmp_path / "out", "key": "id"}
    scorer().run(frame(spark, range(9)), "x", **job)
    (file,) = tmp_path.glob("out/part-*")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(OSError, match=file.name) as damage:
        scorer().run(frame(spark, range(9)), "x", **job)
    assert len(str(damage.value)) < 800 and "\n" not in str(damage.value)


@pytest.mark.long
def test_no_output_spoils_a_partitioned_input(spark, tmp_path):
    frame(spark, range(4)).write.parquet(source := str(tmp_path / "in"), partitionBy="day")
    with pytest.raises(zs.ConfigError, match="which the job reads"):
        scorer().run(spark.read.parquet(source), "x", path=f"{source}/scores")
    scorer().run(spark.read.parquet(source), "x", path=f"{source}/_scores")
    assert spark.read.parquet(source).count() == 4


@pytest.mark.long
def test_databricks_markers_do_not_make_an_output_foreign(spark, tmp_path):
    job = {"path": tmp_path / "out", "partition_by": "day"}
    scorer().run(frame(spark, range(3)), "x", key="id", **job)
    for name in ("_started_71", "_committed_71", "day=000/_committed_vacuum5"):
        (tmp_path / "out" / name).touch()
    assert scorer().run(frame(spark, range(5)), "x", key="id", **job).skipped == 3
    scorer().run(frame(spark, range(2)), "x", overwrite=True, **job)
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == [0, 1]
