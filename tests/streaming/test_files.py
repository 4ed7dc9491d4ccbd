"""File sources, the Parquet sink and stopping, in the shared session."""

import io
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.streaming.harness import Scale, drop_lines, request, serve_what_waits, wait_for
from zoo_spark_serving import ConfigError, Scorer, TensorSpec
from zoo_spark_serving.streaming import FileSource, KafkaSource, ModelVersions, ParquetSink, serve

TRIPLE = {"model": Scale(3), "inputs": {"x": TensorSpec("float32", (2,))}}


@pytest.fixture
def run(spark, tmp_path):
    (tmp_path / "in").mkdir()

    def run(checkpoint="cp", model=TRIPLE, max_batch=None, **source):
        route = FileSource(tmp_path / "in", **source), ParquetSink(tmp_path / "out")
        return serve_what_waits(model, *route, tmp_path / checkpoint, spark=spark, max_batch=max_batch)

    return run


def results(spark, tmp_path, *order):
    return spark.read.parquet(str(tmp_path / "out")).orderBy(*order).collect()


@pytest.mark.long
def test_lines_are_scored_exactly_once_across_a_replay(run, spark, tmp_path):
    drop_lines(tmp_path / "in" / "a", request([1, 2]), b"\xff\xfe not text")
    drop_lines(tmp_path / "in" / "b", b"[3, 4]")
    assert len(run(max_batch=1)) == 2
    for commit in (tmp_path / "cp" / "commits").glob("*1*"):
        commit.unlink()
    run()
    bad, first, second = results(spark, tmp_path, "prediction")
    assert (first.prediction, second.prediction) == ([[3, 6]], [[9, 12]])
    assert (bad.original, bad.error.stage, Path(bad.source_file).name) == (
        b"\xff\xfe not text",
        "decode",
        "a",
    )
    with pytest.raises(ConfigError, match="written under another checkpoint"):
        run(checkpoint="new")
    Scorer(**TRIPLE).save(tmp_path / "models" / "1")
    with pytest.raises(ConfigError, match="another layout"):
        run(model=ModelVersions(tmp_path / "models", isolate=False))


def test_whole_files(run, spark, tmp_path):
    np.save(file := io.BytesIO(), np.array([1, 10], np.float32))
    drop_lines(tmp_path / "in" / "x.npy", file.getvalue())
    run(kind="whole")
    assert [row.prediction for row in results(spark, tmp_path, "source_file")] == [[[3, 30]]]


def test_parquet_rows_keep_their_other_columns(run, spark, tmp_path):
    with pytest.raises(ConfigError, match="no Parquet file yet"):
        run(kind="parquet", column="x.y")
    pq.write_table(pa.table({"key": [7, 8], "x.y": [[1.0, 2.0], [1.0]]}), tmp_path / "in" / "a.parquet")
    with pytest.raises(ConfigError, match=r"one of key, x\.y; got 'z'"):
        run(kind="parquet", column="z")
    run(kind="parquet", column="x.y")
    good, bad = results(spark, tmp_path, "key")
    assert (good.key, good.prediction, good.source_row) == (7, [3, 6], 0)
    assert (bad.key, bad.original, bad.source_row) == (8, b'{"x.y":[1.0]}', 1)


@dataclass
class Slow:
    started: Path

    def __call__(self, x):
        if (x == 5).all():
            self.started.touch()
            time.sleep(1)
        return x


def test_stop_lets_the_batch_under_way_commit(spark, tmp_path):
    drop_lines(tmp_path / "in" / "a", b"[5, 5]")
    scorer = Scorer(Slow(tmp_path / "started"), example=[1.0, 2.0])
    query = serve(
        scorer, FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out"), checkpoint=tmp_path / "cp"
    )
    wait_for((tmp_path / "started").exists, "the batch")
    query.stop()
    assert not query.isActive and (tmp_path / "cp" / "commits" / "0").exists()


def test_a_session_without_the_connector_names_the_one_that_fits(spark, tmp_path):
    wanted = rf"--packages org\.apache\.spark:spark-sql-kafka-0-10_2\.1\d:{spark.version} "
    with pytest.raises(ConfigError, match=wanted):
        serve(
            Scale(1),
            KafkaSource("127.0.0.1:1", "in"),
            ParquetSink(tmp_path),
            checkpoint=tmp_path,
            spark=spark,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max_batch must be"),
        ({"interval": -1}, "interval must be"),
        ({"interval": 1, "until_caught_up": True}, "takes no interval"),
        ({"metrics": "port"}, "cannot serve metrics at 'port'"),
    ],
)
def test_bad_arguments_start_nothing(spark, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        serve(
            Scorer(**TRIPLE),
            FileSource(tmp_path),
            ParquetSink(tmp_path / "out"),
            checkpoint=tmp_path / "cp",
            **options,
        )
    assert not spark.streams.active
