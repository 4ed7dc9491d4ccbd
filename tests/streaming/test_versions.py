"""Following a folder of model versions."""

import dataclasses
import json
import logging
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from pyspark.sql import functions as F

from tests.isolation import deadly
from tests.streaming.harness import Scale, drop_lines, export, observed, request, serve_what_waits, wait_for
from zoo_spark_serving import ConfigError, Scorer, Split, TensorSpec
from zoo_spark_serving.models.pickling import Pickled
from zoo_spark_serving.processing import Argmax
from zoo_spark_serving.spark import shipping
from zoo_spark_serving.storage.local_folders import ScratchFolder
from zoo_spark_serving.streaming import FileSource, ForeachBatchSink, ModelVersions, ParquetSink, serve
from zoo_spark_serving.streaming.checkpoint import Checkpoint
from zoo_spark_serving.streaming.versions import rehearsal
from zoo_spark_serving.streaming.versions.following import FolderFollower, shown


class Double(Scale):
    def forward(self, x):
        return super().forward(x).double()


@pytest.fixture
def models(tmp_path):
    export(Scale(9), tmp_path / "models" / "v9.pt2")
    return tmp_path / "models"


@pytest.fixture
def follow(spark, models, tmp_path):
    return lambda **options: FolderFollower(
        spark, ModelVersions(models, **options), Checkpoint(spark, str(tmp_path / "cp")), Counter()
    )


def serving(follower, batch_id):
    """After a change has been seen, and seen to be still."""
    follower.poll()
    follower.poll()
    return shown(follower.for_batch(batch_id))


@pytest.mark.long
def test_the_highest_name_serves_once_it_is_still_and_rolls_back_when_deleted(follow, models):
    follower = follow()
    first = weakref.ref(next(iter(follower.for_batch(0))).scorer)
    for name in ("v10.pt2", "v11.pt2.tmp", "_v12.pt2"):
        shutil.copy(models / "v9.pt2", models / name)
    follower.poll()
    assert shown(follower.for_batch(1)) == "v9"
    assert serving(follower, 2) == "v10"
    follower.poll()
    assert first() is None
    (models / "v10.pt2").unlink()
    assert serving(follower, 3) == "v9"
    follower.poll()
    assert [
        len(list((models.parent / "cp/model-versions" / part).iterdir())) for part in ("pins", "copies")
    ] == [1, 1]


@pytest.mark.long
def test_current_names_the_version(follow, models, caplog):
    shutil.copy(models / "v9.pt2", models / "v1.pt2")
    follower = follow()
    (models / "CURRENT").write_text("v1\n")
    assert serving(follower, 0) == "v1"
    (models / "CURRENT").write_text("../elsewhere")
    assert serving(follower, 1) == "v1"
    assert caplog.text.count("CURRENT names '../elsewhere', which is not there") == 1


BAD_VERSIONS = {
    "corrupt": (lambda path: path.write_bytes(b"not a model"), "cannot open"),
    "other input": (lambda path: export(Scale(1), path, width=3), "it takes x: float32[3]"),
    "other type": (lambda path: export(Double(1), path), "it gives list<item: double>"),
    "other length": (lambda path: export(Wider(1), path), "it gives the shape [4], but v9 gives [2]"),
    "NaN weights": (lambda path: export(Scale(float("nan")), path), "it gives NaN"),
}


class Wider(Scale):
    def forward(self, x):
        return torch.cat([x, x], dim=1)


@pytest.mark.long
@pytest.mark.parametrize("kind", BAD_VERSIONS)
def test_a_bad_version_is_refused_once_and_taken_when_mended(follow, models, caplog, kind):
    write, reason = BAD_VERSIONS[kind]
    follower = follow()
    write(models / "v10.pt2")
    assert serving(follower, 0) == serving(follower, 1) == "v9"
    (refusal,) = [record.message for record in caplog.records if "v10.pt2 is refused" in record.message]
    assert reason in refusal and follower.counts["refused"] == 1
    shutil.copy(models / "v9.pt2", models / "v10.pt2")
    assert serving(follower, 2) == "v10"


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*trust=True")
@pytest.mark.parametrize(
    ("way", "when", "reason"),
    [
        (deadly.SEGFAULT, "called", "the process was killed by SIGSEGV in the model"),
        (deadly.NATIVE_HANG, "called", "the model did not finish within 1 s"),
        (deadly.EXIT, "loaded", "the process exited with code 3"),
    ],
)
def test_a_version_that_crashes_or_hangs_is_refused(
    follow, models, tmp_path, caplog, monkeypatch, way, when, reason
):
    class Armed:
        def strike(self, moment):
            if moment == when and (tmp_path / "armed").exists():
                deadly.strike(way)

        def __reduce__(self):
            return Armed, (), "state"

        def __setstate__(self, state):
            self.strike("loaded")

        def __call__(self, x):
            self.strike("called")
            return x

    Scorer(Armed(), inputs=deadly.INPUTS).save(models / "v10")
    (tmp_path / "armed").touch()
    monkeypatch.setattr(rehearsal, "CALL_SECONDS", 1)
    assert serving(follow(trust=True), 0) == "v9"
    assert f"v10 is refused: in its check, {reason}" in caplog.text


@pytest.mark.long
def test_argmax_does_not_hide_nan(follow, models):
    follower = follow(postprocess=Argmax())
    export(Scale(float("nan")), models / "v10.pt2")
    assert serving(follower, 0) == "v9"


@pytest.mark.long
def test_a_half_written_folder_waits_for_the_rest(follow, models, tmp_path):
    follower = follow()
    Scorer(Scale(10), inputs={"x": TensorSpec("float32", (2,))}).save(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", models / "v10")
    largest = max(
        (path for path in (models / "v10").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:100])
    assert serving(follower, 0) == "v9"
    shutil.copytree(tmp_path / "whole", models / "v10", dirs_exist_ok=True)
    assert serving(follower, 1) == "v10"


def test_damage_to_the_folder_leaves_the_serving_version_alone(follow, models):
    shutil.copy(models / "v9.pt2", models / "v1.pt2")
    follower = follow()
    (models / "v9.pt2").write_bytes(b"overwritten")
    assert serving(follower, 0) == "v9"
    shutil.rmtree(models)
    assert serving(follower, 1) == serving(follow(), 2) == "v9"


def test_no_usable_version_and_a_newer_checkpoint_are_errors(follow, models, tmp_path):
    follow().for_batch(0)
    pin = tmp_path / "cp/model-versions/pins/0"
    pin.write_text(json.dumps({**json.loads(pin.read_text()), "format": 3}))
    with pytest.raises(ConfigError, match="has format 3"):
        follow()
    shutil.rmtree(tmp_path / "cp")
    (models / "v9.pt2").write_bytes(b"junk")
    with pytest.raises(ConfigError, match=r"no usable model version \(v9.pt2: cannot open"):
        follow()


@pytest.mark.long
def test_a_live_update_and_a_replay(spark, models, tmp_path, caplog):
    def outcomes():
        rows = pq.read_table(tmp_path / "out").sort_by("source_file").to_pylist()
        return [(row["model_version"], row["prediction"]) for row in rows]

    caplog.set_level(logging.INFO, "zoo_spark_serving")
    drop_lines(tmp_path / "in" / "a", request([1, 1]))
    job = ModelVersions(models, poll_seconds=0.1), FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out")
    query = serve(*job, checkpoint=tmp_path / "cp", spark=spark)
    try:
        query.processAllAvailable()
        export(Scale(10), models / "v10.pt2")
        wait_for(lambda: "v10 passed its checks" in caplog.text, "the new version")
        drop_lines(tmp_path / "in" / "b", request([1, 2]), b"{bad")
        query.processAllAvailable()
    finally:
        query.stop()
    expected = [("v9", [[9, 9]]), ("v10", [[10, 20]]), ("v10", None)]
    assert outcomes() == expected
    metrics = [observed(progress) for progress in query.recentProgress if progress["numInputRows"]]
    assert [(batch["rows"], batch["errors_decode"]) for batch in metrics] == [(1, 0), (2, 1)]
    assert "batch=1 rows=2 errors=1 errors_decode=1" in caplog.text and "version=v10" in caplog.text

    # As if the driver had died between writing batch 1 and committing it, and v10 had then been withdrawn.
    for commit in (tmp_path / "cp" / "commits").glob("*1*"):
        commit.unlink()
    (models / "v10.pt2").unlink()
    drop_lines(tmp_path / "in" / "c", request([2, 2]))
    serve_what_waits(*job, tmp_path / "cp", spark=spark)
    assert outcomes() == [*expected, ("v9", [[18, 18]])]


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("v9 90\nv10 10\n", "v9 (90%) and v10 (10%)"),
        ("\ufeffv10: 25%\r\n\r\nv9: 75 %\r\n", "v9 (75%) and v10 (25%)"),
        ("v9=0.5, v10.pt2=.5", "v9 (50%) and v10 (50%)"),
        ("v9 100\nv10 0", "v9"),
        ("v9 90\nbroken 10", "v9"),
        ("v9 90\nv10 1", "shares add up to 100"),
        ("v9 90\nv10", "shares add up to 100"),
        ("v9 50\nv9 50", "shares add up to 100"),
        ("v9 90\nv11 10", "names 'v11', which is not there"),
    ],
)
def test_current_may_give_two_versions_with_shares(follow, models, text, expected):
    shutil.copy(models / "v9.pt2", models / "v10.pt2")
    (models / "broken.pt2").write_text("junk")
    (models / "CURRENT").write_text(text)
    try:
        assert shown(follow(isolate=False).for_batch(0)) == expected
    except ConfigError as error:
        assert expected in str(error)


class Lookup(Scale):
    """Scores a made-up sample, and fails on any larger number."""

    def forward(self, x):
        return super().forward(x) + torch.zeros(3)[x.long()]


@pytest.mark.long
def test_a_canary_by_key_and_a_rollback_that_costs_no_message(spark, models, tmp_path, caplog):
    def answers(name, count=200):
        drop_lines(
            tmp_path / "in" / name, *(b'{"user": "%d", "x": [%d, 1]}' % (n, n + 5) for n in range(count))
        )
        query.processAllAvailable()
        rows = batches.pop()
        assert [row.prediction for row in rows] == [
            [(int(row.user) + 5) * int(row.model_version[1:]), int(row.model_version[1:])] for row in rows
        ]
        return {
            version: {row.user for row in rows if row.model_version == version}
            for version in {row.model_version for row in rows}
        }

    def point_at(text, name):
        (models / "CURRENT").write_text(text)
        wait_for(lambda: shown(query._flow.versions.latest) == name, name)

    def start():
        sink = ForeachBatchSink(lambda rows, _: batches.append(rows.collect()))
        versions = ModelVersions(models, poll_seconds=0.1, isolate=False)
        return serve(
            versions, ByUser(tmp_path / "in"), sink, checkpoint=tmp_path / "cp", fields="x", keep="user"
        )

    batches = []
    (tmp_path / "in").mkdir()
    export(Scale(10), models / "v10.pt2")
    export(Lookup(11), models / "v11.pt2")
    (models / "CURRENT").write_text("v9 80\nv10 20")
    query = start()
    try:
        few = answers("a")
        point_at("v10 50\nv9 50", "v9 (50%) and v10 (50%)")
        half = answers("b")
        assert 20 < len(few["v10"]) < 60 < len(half["v10"]) < 140 and few["v10"] < half["v10"]
        point_at("v10", "v10")
        assert answers("c").keys() == {"v10"}
        point_at("v11", "v11")
        assert answers("d", count=5).keys() == {"v10"}
        assert "v11 is in doubt" in caplog.text and "rolled back" not in caplog.text
        assert answers("e").keys() == {"v10"}
        assert "v11 is rolled back" in caplog.text and "index" in caplog.text
        query.stop()
        query = start()
        assert shown(query._flow.versions.latest) == "v10"
    finally:
        query.stop()


class ByUser(FileSource):
    def open(self, spark, max_batch):
        key = F.get_json_object(F.col("value").cast("string"), "$.user").cast("binary")
        return dataclasses.replace(super().open(spark, max_batch), key=key)


@pytest.mark.long
def test_a_keyed_split_may_be_a_version(spark, tmp_path):
    members = {name: Scorer(Scale(factor), example=[1.0, 2.0]) for name, factor in (("a", 1), ("b", 2))}
    Scorer(Split(members, key="user")).save(tmp_path / "models" / "v1")
    drop_lines(tmp_path / "in" / "a", *(b'{"user": "%d", "x": [1, 1]}' % n for n in range(20)))
    job = (
        ModelVersions(tmp_path / "models", isolate=False),
        FileSource(tmp_path / "in"),
        ParquetSink(tmp_path / "out"),
    )
    serve_what_waits(*job, tmp_path / "cp", spark=spark, fields="x", keep="user")
    rows = spark.read.parquet(str(tmp_path / "out"))
    expected = "IF(pmod(xxhash64('', user), 1000000) < 500000, 'v1/a', 'v1/b')"
    assert rows.count() == rows.where(f"model_version = {expected} AND error IS NULL").count() == 20


def test_a_passing_models_file_is_emptied_once_it_is_dropped(spark, monkeypatch):
    monkeypatch.setattr(shipping, "LARGEST_BROADCAST", 0)
    shipped = shipping.ship(spark, Pickled(b"weights" * 100, "the model"), is_passing=True)
    copies = [shipped.content(), shipping.outbox().path / shipped.file_name]
    assert all(copy.stat().st_size > 700 for copy in copies)
    del shipped
    assert [copy.stat().st_size for copy in copies] == [0, 0]
    assert spark.newSession().range(2).count() == 2


def test_the_folders_of_a_killed_process_are_swept():
    code = "from zoo_spark_serving.storage.local_folders import *\n"
    code += "f = ScratchFolder(); print(f.path, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        theirs, mine = Path(other.stdout.readline().strip()), ScratchFolder()
        assert theirs.is_dir()
        other.kill()
    ScratchFolder().remove()
    assert mine.path.is_dir() and not theirs.parent.exists()
