"""What Spark guards for a plain scan of Parquet, it guards on every way to the model."""

import struct

import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from zoo_spark_serving.spark import shortcuts

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3")

SCORER = zs.Scorer(lambda x: x * 2, inputs={"x": zs.TensorSpec("float64", (1,))})
MARKED = 1234.56789012345


@pytest.fixture(params=[0, 2**60], ids=["packed", "unpacked"])
def packing(request, monkeypatch):
    monkeypatch.setattr(shortcuts, "WORTHWHILE_BYTES", request.param)


@pytest.fixture(params=[["id"], None], ids=["mapInArrow", "udf"])
def keep(request, packing):
    return request.param


@pytest.fixture
def folder(spark, tmp_path):
    """Three files of two rows each."""
    rows = spark.range(0, 6, 1, 3).selectExpr("id", f"array(id + {MARKED}d) x")
    rows.write.parquet(str(tmp_path / "rows"), compression="none")
    return tmp_path / "rows"


@pytest.mark.long
def test_spark_refuses_to_overwrite_what_is_being_scored(spark, folder, keep):
    spark.sql(f"create table overwritten (id long, x array<double>) using parquet location '{folder}'")
    try:
        scored = SCORER.score_parquet(spark, folder, "x", keep=keep).select("id", "prediction")
        with pytest.raises(Exception, match=r"UNSUPPORTED_OVERWRITE|also being read from"):
            scored.write.insertInto("overwritten", overwrite=True)
    finally:
        spark.sql("drop table overwritten")
    assert spark.read.parquet(str(folder)).count() == 6


@pytest.mark.long
def test_a_cached_result_is_refreshed_when_its_folder_is_written(spark, folder, keep):
    scored = SCORER.score_parquet(spark, folder, "x", keep=keep).drop("error").cache()
    more = spark.sql("select 9L id, array(1d) x").write
    try:
        assert scored.count() == 6
        more.parquet(str(folder), mode="append")
        assert scored.count() == 7
        more.parquet(str(folder), mode="overwrite")
        assert scored.select("id", "prediction").collect() == [(9, [2])]
    finally:
        scored.unpersist()


@pytest.mark.long
def test_input_file_name_is_as_after_any_python_udf(spark, folder, keep):
    """Such a UDF reads ahead, so the name is sure only before the scoring, or where a task has one file."""
    df = spark.read.parquet(str(folder))
    expected = dict(df.select("id", "_metadata.file_path").collect())
    named = df.withColumn("file", F.input_file_name())
    before = SCORER.transform(named, "x", keep=keep and [*keep, "file"]).select("id", "file")
    assert {id: file.replace("///", "/") for id, file in before.collect()} == expected
    after = SCORER.score_parquet(spark, file := next(folder.glob("part-*")), "x", keep=keep)
    assert after.select(F.input_file_name()).collect() == [(file.as_uri(),)] * 2


@pytest.mark.parametrize("has_crc_file", [True, False], ids=["hadoop's checksum", "the page's checksum"])
def test_a_flipped_bit_fails_the_job(spark, folder, has_crc_file):
    file = min(folder.glob("part-*"))
    content = bytearray(file.read_bytes())
    content[content.index(struct.pack("<d", MARKED)) + 7] ^= 0x80  # This is the number's sign.
    file.write_bytes(content)
    if not has_crc_file:
        (folder / f".{file.name}.crc").unlink()
    with pytest.raises(Exception, match=r"(?i)checksum"):
        SCORER.score_parquet(spark, folder, "x", keep=["id"]).collect()
