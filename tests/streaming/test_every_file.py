"""Every file in a stream's folder is scored, or stops the job by name."""

import os
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.errors import StreamingQueryException

from tests.streaming.harness import PATIENCE_SECONDS, wait_for
from zoo_spark_serving import ConfigError, Scorer
from zoo_spark_serving.storage.hadoop import HadoopLocation
from zoo_spark_serving.streaming import FileSource, ForeachBatchSink, ParquetSink, serve
from zoo_spark_serving.streaming.files import list_files

DAY = 86400


class Folder:
    """An input folder and its job, whose model doubles a number."""

    def __init__(self, root):
        self.root, self.path, self.rows = root, root / "in", []
        self.path.mkdir()
        self.during_batch = lambda: None

    def put(self, name, content, days_old=0):
        """The file appears whole. A dictionary becomes Parquet."""
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        hidden = self.root / "writing"
        pq.write_table(pa.table(content), hidden) if isinstance(content, dict) else hidden.write_text(content)
        if days_old:
            os.utime(hidden, (time.time() - days_old * DAY,) * 2)
        return hidden.rename(file)

    def start(self, max_batch=None, until_caught_up=False, **source):
        def collect(rows, batch_id):
            self.during_batch()
            self.rows += rows.collect()

        route = FileSource(self.path, **source), ForeachBatchSink(collect)
        options = {"max_batch": max_batch, "until_caught_up": until_caught_up}
        scorer = Scorer(lambda x: x[:, 0] * 2, example=[0.5])
        return serve(scorer, *route, checkpoint=self.root / "cp", **options)

    def run(self, **options):
        """Gives the predictions of this run."""
        self.rows = []
        self.start(until_caught_up=True, **options).awaitTermination()
        return sorted(row.prediction if "column" in options else row.prediction[0] for row in self.rows)


@pytest.fixture
def folder(spark, tmp_path):
    return Folder(tmp_path)


@pytest.mark.long
def test_files_of_any_age_depth_and_name_are_scored_once(folder, caplog):
    folder.put("today", "[1]")
    assert folder.run() == [2]
    for number, name in enumerate(["backfill", "a/b/deep", "day=1/x", "é 10:30 100%25 #?+[1]"], 2):
        folder.put(name, f"[{number}]", days_old=400)
    for name in (".writing", "_DSC0001", "_temporary/0/part", "big._COPYING_"):
        folder.put(name, "[100]", days_old=1)
    folder.put("no-lines", "")
    (folder.path / "today").unlink()
    assert folder.run() == [4, 6, 8, 10]
    assert "scored only once renamed: '_DSC0001', 'big._COPYING_'" in caplog.text
    assert folder.run() == []


@pytest.mark.long
def test_a_name_that_is_used_again_stops_the_job_until_the_file_is_renamed(folder):
    names = ["appended", "deleted", "renamed-over", "same-time", "sub/é 100%25 #?+"]
    for name in names:
        folder.put(name, "[1]\n", days_old=1)
    for number in range(6):
        folder.put(f"untouched-{number}", "[1]")
    assert folder.run(max_batch=1) == [2] * 11
    assert (folder.root / "cp/sources/0/9.compact").exists()
    (folder.path / "deleted").unlink()
    assert folder.run() == []

    with (folder.path / "appended").open("a") as file:
        file.write("[2]\n")
    before = (folder.path / "same-time").stat().st_mtime_ns
    os.utime(folder.put("same-time", "[30.0]"), ns=(before, before))
    for name in ("deleted", "renamed-over", names[-1]):
        folder.put(name, "[4]\n", days_old=2)
    with pytest.raises(ConfigError, match="give it a name that has not been used") as caught:
        folder.run()
    assert f"unscored. {', '.join(map(repr, names))}: changed" in str(caught.value)

    for name in names:
        (folder.path / name).rename(folder.path / f"{name}.2")
    assert folder.run() == [2, 4, 8, 8, 8, 60]


@pytest.mark.long
def test_a_running_stream_stops(folder):
    folder.put("latest", "[1]", days_old=1)
    query = folder.start()
    try:
        wait_for(lambda: folder.rows, "the first file")
        folder.put("latest", "[2]")
        with pytest.raises(StreamingQueryException, match="'latest': changed"):
            query.awaitTermination(PATIENCE_SECONDS)
    finally:
        query.stop()


def test_a_change_during_the_last_batch_fails_the_run(folder):
    folder.put("latest", "[1]", days_old=1)
    folder.during_batch = lambda: folder.put("latest", "[2]")
    with pytest.raises(StreamingQueryException, match="'latest': changed"):
        folder.run()


def test_a_checkpoint_without_sizes_is_held_to_sparks_own_log(folder):
    folder.put("kept", "[1]", days_old=1)
    folder.put("latest", "[2]", days_old=1)
    folder.run()
    for file in (folder.root / "cp/job/file-sizes").iterdir():
        file.unlink()
    folder.put("latest", "[3]")
    with pytest.raises(ConfigError, match=r"unscored\. 'latest': changed"):
        folder.run()


@pytest.mark.long
def test_a_copied_folder_goes_on_from_a_checkpoint_without_sizes(folder, caplog):
    folder.put("a", "[1]", days_old=2)
    folder.run()
    for file in (folder.root / "cp/job/file-sizes").iterdir():
        file.unlink()
    folder.put("a", "[1]", days_old=1)
    folder.put("b", "[2]")
    assert folder.run() == [4] and "taken for a copy" in caplog.text
    assert folder.run() == []
    folder.put("a", "[3]")
    with pytest.raises(ConfigError, match="'a': changed"):
        folder.run()


def test_a_file_that_its_replay_missed_is_named_when_it_comes_back(folder, caplog):
    file = folder.put("a", "[1]")
    folder.during_batch = lambda: 1 / 0
    with pytest.raises(StreamingQueryException, match="ZeroDivisionError"):
        folder.run()
    folder.during_batch = lambda: None
    away = file.rename(folder.root / "away")
    assert folder.run() == []
    assert "goes on without files that have left" in caplog.text
    away.rename(file)
    with pytest.raises(ConfigError, match="'a': changed"):
        folder.run()


def test_an_empty_file_is_no_request(folder):
    file = folder.put("photo.jpg", "")
    with pytest.raises(StreamingQueryException, match=r"'photo\.jpg': empty"):
        folder.run(kind="whole")
    file.unlink()
    folder.put("album/at 10:30", "[1]")
    assert folder.run(kind="whole") == [2]


def test_parquet_files_in_plain_subfolders(folder):
    folder.put("eu/a.parquet", {"x": [[1.0]]})
    folder.put("b.parquet", {"x": [[2.0]]})
    assert folder.run(kind="parquet", column="x") == [2, 4]


@pytest.mark.long
@pytest.mark.parametrize("above", ["", "eu/"])
def test_partitions_stay_columns_and_a_file_outside_them_is_named(folder, above):
    folder.put(f"{above}day=1/a.parquet", {"x": [[1.0]]})
    folder.put(f"{above}day=2/a.parquet", {"x": [[2.0]]})
    folder.run(kind="parquet", column="x")
    assert Counter((row.day, row.prediction) for row in folder.rows) == Counter([(1, 2), (2, 4)])
    stray = folder.put("stray.parquet", {"x": [[3.0]]})
    with pytest.raises(ConfigError, match=rf"'stray\.parquet': outside the partitions {above}day=\*"):
        folder.run(kind="parquet", column="x")
    stray.rename(folder.path / f"{above}day=2/b.parquet")
    folder.during_batch = lambda: folder.put("late.parquet", {"x": [[4.0]]})
    with pytest.raises(StreamingQueryException, match=r"'late\.parquet': outside the partitions"):
        folder.run(kind="parquet", column="x")


def test_a_file_beside_the_output_of_another_stream_is_named(folder, spark):
    (folder.root / "upstream").mkdir()
    (folder.root / "upstream/a").write_text("[1]")
    writer = spark.readStream.text(str(folder.root / "upstream")).writeStream.format("text")
    writer = writer.option("checkpointLocation", str(folder.root / "upstream-cp")).trigger(availableNow=True)
    writer.start(str(folder.path)).awaitTermination()
    assert folder.run() == [2]
    folder.put("by-hand", "[2]")
    with pytest.raises(ConfigError, match="'by-hand': not written by the Spark stream"):
        folder.run()


def test_a_name_that_java_cannot_read_is_named(folder):
    folder.put(os.fsdecode(b"caf\xe9"), "[1]")
    with pytest.raises(ConfigError, match=r"'caf.*': a name that Java cannot read"):
        folder.run()


@pytest.mark.parametrize(
    ("source", "output", "checkpoint", "message"),
    [
        ("in", "in/out", "cp", "the output .* lies in the input folder"),
        ("in", "in", "cp", "the output .* lies in the input folder"),
        ("in", "in/_out", "in/cp", "the checkpoint .* lies in the input folder"),
        ("in[1]", "out", "cp", "for a pattern"),
    ],
)
def test_folders_that_cannot_work_are_refused(spark, tmp_path, source, output, checkpoint, message):
    (tmp_path / source).mkdir()
    route = FileSource(tmp_path / source), ParquetSink(tmp_path / output)
    with pytest.raises(ConfigError, match=message):
        serve(Scorer(abs, example=[0.5]), *route, checkpoint=tmp_path / checkpoint)
    assert not any((tmp_path / source).iterdir())


def test_hadoop_lists_what_python_lists(folder, spark):
    """Other filesystems than the local one are listed through Hadoop."""
    for name in ("a", "b/c d/é", "_hidden", ".folder/e"):
        folder.put(name, name)
    place = HadoopLocation(spark, str(folder.path))
    by_python, place.is_local = list_files(place), False
    assert list_files(place) == by_python
    assert (by_python.visible.keys(), by_python.hidden.keys()) == ({"a", "b/c d/é"}, {"_hidden"})
    assert not list_files(place / "absent").visible
