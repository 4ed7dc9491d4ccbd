"""``score_parquet`` against its definition: ``transform(spark.read.parquet(path))``."""

import datetime
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

import zoo_spark_serving as zs
from zoo_spark_serving.spark.parquet.files import list_row_groups, read_columns
from zoo_spark_serving.spark.parquet.stores import Store

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has")


@pytest.fixture
def same_as_spark(spark):
    def check(path, rows, input="x", fallback=None, **options):
        scorer = zs.Scorer(lambda x: x[:, 0] * 2 + x[:, 1], inputs={"x": zs.TensorSpec("float32", (2,))})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            direct = scorer.score_parquet(spark, path, input, **options)
        reasons = [str(each.message) for each in caught if "through Spark" in str(each.message)]
        assert [fallback in reason for reason in reasons] == [True] if fallback else not reasons, reasons
        plain = scorer.transform(spark.read.parquet(str(path)), input, **options)
        assert direct.dtypes == plain.dtypes
        got = sorted(map(repr, direct.collect()))
        assert got == sorted(map(repr, plain.collect())) and len(got) == rows

    return check


def test_partition_folders_hidden_and_empty_files_nulls_and_many_types(spark, tmp_path, same_as_spark):
    moment, day = datetime.datetime(1500, 2, 3, 4, 5, 6, 7), datetime.date(2024, 2, 29)
    rows = [
        (2**60 + 1, [1.0, 2.0], moment, Decimal("1.50"), {"k": [1]}, (1, b"\xff"), day, "a b/c=%41é", 7),
        (None, None, None, None, None, None, None, None, None),
        (3, [1.0, None], moment, None, {}, (None, None), day, "007", -1),
        (4, [float("nan"), 1.0], None, None, None, None, day, "007", -1),
    ]
    schema = "id long, x array<float>, t timestamp, d decimal(5,2), m map<string,array<int>>, s struct<a:int,b:binary>"
    path = tmp_path / "the table"
    spark.createDataFrame(rows, f"{schema}, day date, name string, n int").write.parquet(
        str(path), partitionBy=["day", "name", "n"]
    )
    folder = next(path.glob("*/name=007/*"))
    for name in (".hidden.parquet", "_hidden.parquet"):
        (folder / name).write_text("not Parquet")
    (folder / "zero.parquet").touch()
    same_as_spark(path, 4)
    same_as_spark(path, 4, keep=["n", "id"], output="score")


def test_files_from_pyarrow_with_several_row_groups(tmp_path, same_as_spark):
    count = 5000
    table = pa.table(
        {
            "x": pa.FixedSizeListArray.from_arrays(np.arange(2.0 * count), 2),
            "a": np.arange(count, dtype=np.uint16),
            "kind": pa.array(["p", "q"] * (count // 2)).dictionary_encode(),
            "at": pa.array(np.arange(count), pa.timestamp("ms")),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1500)
    pq.write_table(table.slice(0, 0), tmp_path / "b.parquet")
    same_as_spark(tmp_path, count)
    same_as_spark(tmp_path / "a.*", count, input=["a", "a"], keep=[])


def test_ml_vectors(spark, tmp_path, same_as_spark):
    rows = [(Vectors.dense(1, 2),), (Vectors.sparse(2, {1: 3}),), (None,)]
    spark.createDataFrame(rows, ["x"]).write.parquet(str(tmp_path / "vectors"))
    same_as_spark(tmp_path / "vectors", 3)


def test_files_that_disagree_go_through_spark_and_say_why(tmp_path, same_as_spark):
    pq.write_table(pa.table({"x": [[1.0, 2.0]], "id": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": [[3.0, 4.0]]}), tmp_path / "b.parquet")
    same_as_spark(tmp_path, 2, fallback="column 'id' is missing from")


def test_a_filesystem_that_only_hadoop_has_goes_through_spark(spark, tmp_path, same_as_spark):
    pq.write_table(pa.table({"x": [[1.0, 2.0], None]}), tmp_path / "a.parquet")
    spark.conf.set(key := "fs.viewfs.mounttable.lake.link./table", tmp_path.as_uri())
    same_as_spark("viewfs://lake/table", 2, fallback="the files are on viewfs://")
    spark.conf.unset(key)


def test_a_missing_column_is_named(spark, tmp_path):
    pq.write_table(pa.table({"features": [[1.0]]}), tmp_path / "a.parquet")
    with pytest.raises(zs.ConfigError, match="did you mean 'features'"):
        zs.Scorer(lambda x: x).score_parquet(spark, tmp_path, "feature")


def test_batches_are_sized_by_the_rows_that_were_read(tmp_path):
    def batch_sizes(value, count):
        pq.write_table(pa.table({"x": [value] * count}), tmp_path / "a.parquet")
        (group,) = list_row_groups(Store(), [(tmp_path / "a.parquet").as_uri()], {"x": pa.binary()})
        return [len(x) for (x,) in read_columns(group, ["x"], {"x": pa.binary()})]

    assert max(batch_sizes(b"x", 20_000)) == 8192
    assert max(batch_sizes(b"x" * 2**19, 100)) == 16


def test_a_file_that_grew_after_listing_is_not_read_in_part(tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), path := tmp_path / "a.parquet")
    (group,) = list_row_groups(Store(), [path.as_uri()], {"x": pa.int64()})
    pq.write_table(pa.table({"x": [1, 2, 3, 4]}), path, row_group_size=2)
    with pytest.raises(OSError, match=r"changed after .* expected \(2, 1\) .* got \(4, 2\)"):
        next(read_columns(group, ["x"], {"x": pa.int64()}))
