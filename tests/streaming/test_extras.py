"""A model's extra result columns, as JSON and in tables. The tests of Kafka and Redis have the rest."""

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.scoring.test_answers import Metered
from tests.streaming.harness import Scale, drop_lines, request, serve_what_waits
from zoo_spark_serving.streaming import FileSource, ForeachBatchSink, ModelVersions, ParquetSink, TableSink
from zoo_spark_serving.streaming.task import extra_as_json

SHADOW = pa.struct([("prediction", pa.list_(pa.list_(pa.float32()))), ("error", pa.string())])
RAGGED = b'{"error":"the prediction is ragged or holds a null"}'


@pytest.mark.parametrize(
    ("type", "value", "expected"),
    [
        (pa.int64(), 2**62 + 1, b"4611686018427387905"),
        (pa.string(), 'a "b"', b'"a \\"b\\""'),
        (pa.list_(pa.float32()), [0.1, float("nan")], b"[0.1,NaN]"),
        (pa.list_(pa.float32()), [0.1, None], b'{"error":"the extra is ragged or holds a null"}'),
        (pa.struct([("in", pa.int32()), ("out", pa.int32())]), {"in": 1, "out": 2}, b'{"in":1,"out":2}'),
        (SHADOW, {"prediction": [[0.1]]}, b'{"prediction":[[0.1]]}'),
        (SHADOW, {"error": "\u00e9"}, '{"error":"\u00e9"}'.encode()),
        (SHADOW, {"prediction": [[1], [2, 3]]}, RAGGED),
        (SHADOW, {}, RAGGED),
    ],
)
def test_each_instance_has_an_entry(type, value, expected):
    extra = pa.field("extra", type)
    assert extra_as_json(extra, pa.array([None, value, None], type)[1:]).to_pylist() == [
        b"[%s]" % expected,
        None,
    ]
    many = pa.array([[value], [None, value], None, []], pa.list_(type))[1:]
    assert extra_as_json(extra, many).to_pylist() == [b"[null,%s]" % expected, None, b"[]"]


@pytest.mark.long
def test_a_table_has_the_column_and_a_kept_field_cannot_take_its_name(spark, tmp_path):
    drop_lines(tmp_path / "in" / "a", request(1, 3), request(-1))
    job = {"model": Metered()}, FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out"), tmp_path / "cp"
    with pytest.raises(zs.ConfigError, match="two fields called 'usage'"):
        serve_what_waits(*job, keep="usage")
    serve_what_waits(*job)
    rows = spark.read.parquet(str(tmp_path / "out")).orderBy("prediction").select("prediction", "usage")
    assert rows.collect() == [(None, None), ([2, 6], [10, 30])]


@pytest.mark.long
def test_only_one_version_of_a_canary_may_have_the_column(spark, tmp_path):
    first, second = (zs.Scorer(Scale(factor), example=[1.0, 2.0]) for factor in (1, 2))
    first.save(tmp_path / "models" / "v1")
    zs.Scorer(zs.Shadow(first, second)).save(tmp_path / "models" / "v2")
    (tmp_path / "models" / "CURRENT").write_text("v1 50\nv2 50")
    for number in range(24):
        drop_lines(tmp_path / "in" / str(number), b"[1, 1]")
    rows = set()
    columns = "model_version", F.col("shadow")[0]["prediction"][0]
    sink = ForeachBatchSink(lambda scored, _: rows.update(scored.select(*columns).collect()))
    versions = ModelVersions(tmp_path / "models", isolate=False)
    serve_what_waits(versions, FileSource(tmp_path / "in"), sink, tmp_path / "cp")
    assert rows == {("v1", None), ("v2", 2)}


@pytest.mark.long
def test_a_table_gains_the_column_of_a_later_version_and_keeps_it_after_a_rollback(spark, tmp_path):
    first, second = (zs.Scorer(Scale(factor), example=[1.0, 2.0]) for factor in (1, 2))
    first.save(tmp_path / "models" / "v1")
    zs.Scorer(zs.Shadow(first, second)).save(tmp_path / "models" / "v2")
    spark.sql(f"CREATE DATABASE extras LOCATION '{tmp_path}/db'")
    try:
        for number, version in enumerate(["v1", "v2", "v1"]):
            (tmp_path / "models" / "CURRENT").write_text(version)
            drop_lines(tmp_path / "in" / str(number), b"[1, 1]")
            versions = ModelVersions(tmp_path / "models", isolate=False)
            serve_what_waits(versions, FileSource(tmp_path / "in"), TableSink("extras.out"), tmp_path / "cp")
        rows = spark.table("extras.out").orderBy("micro_batch")
        assert rows.select("model_version", F.col("shadow")[0]["prediction"][0]).collect() == [
            ("v1", None),
            ("v2", 2),
            ("v1", None),
        ]
    finally:
        spark.sql("DROP DATABASE extras CASCADE")
