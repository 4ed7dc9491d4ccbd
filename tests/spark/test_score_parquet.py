"""``score_parquet`` against its definition: ``transform(spark.read.parquet(path))``."""

import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from sklearn.linear_model import LinearRegression

import zoo_spark_serving as zs

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has")


@pytest.fixture
def scorer():
    return zs.Scorer(lambda x: x[:, 0] * 2 + x[:, 1], inputs={"x": zs.TensorSpec("float32", (2,))})


@pytest.fixture
def same_as_spark(spark, scorer):
    def check(path, predictions, input="x", **options):
        scored = scorer.score_parquet(spark, path, input, **options)
        plain = scorer.transform(spark.read.parquet(str(path)), input, **options)
        assert scored.dtypes == plain.dtypes
        rows = scored.collect()
        assert list(map(repr, rows)) == list(map(repr, plain.collect()))
        assert sorted(row[-3] for row in rows if row[-2] is None) == predictions

    return check


@pytest.mark.long
def test_partition_folders_hidden_and_empty_files_nulls_and_many_types(spark, tmp_path, same_as_spark):
    moment, day = datetime.datetime(1500, 2, 3, 4, 5, 6, 7), datetime.date(2024, 2, 29)
    rows = [
        (2**60 + 1, [1.0, 2.0], moment, Decimal("1.50"), {"k": [1]}, (1, b"\xff"), day, "a b/c=%41é", 7),
        (None, None, None, None, None, None, None, None, None),
        (3, [1.0, None], moment, None, {}, (None, None), day, "007", -1),
        (4, [3.0, 1.0], None, None, None, None, day, "007", -1),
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
    same_as_spark(path, [4, 7])
    same_as_spark(path, [4, 7], keep=["n", "id"], output="score")


@pytest.mark.long
def test_an_expression_and_a_partition_column_that_is_null_everywhere(tmp_path, same_as_spark):
    (folder := tmp_path / "day=__HIVE_DEFAULT_PARTITION__").mkdir()
    pq.write_table(pa.table({"x": [[1.0, 2.0]]}), folder / "a.parquet")
    same_as_spark(tmp_path, [5], F.reverse("x"))
    same_as_spark(tmp_path, [4], keep=["day"])


@pytest.mark.long
def test_ml_vectors(spark, tmp_path, same_as_spark):
    rows = [(Vectors.dense(1, 2),), (Vectors.sparse(2, {1: 3}),), (None,)]
    spark.createDataFrame(rows, ["x"]).write.parquet(str(tmp_path / "vectors"))
    same_as_spark(tmp_path / "vectors", [3, 4])


def test_a_vector_that_was_assembled_in_another_order_is_refused(spark, tmp_path):
    known = pd.DataFrame({"age": [1.0, 2.0, 4.0], "pay": [5.0, 3.0, 9.0]})
    model, rows = LinearRegression().fit(known, known.age), spark.createDataFrame(known)
    VectorAssembler(inputCols=["pay", "age"], outputCol="v").transform(rows).write.parquet(f"{tmp_path}/in")
    with pytest.raises(zs.ConfigError, match=r"assembled from \['pay', 'age'\]"):
        zs.Scorer(model).score_parquet(spark, tmp_path / "in", "v")


def test_a_filesystem_that_only_hadoop_has(spark, tmp_path, same_as_spark):
    pq.write_table(pa.table({"x": [[1.0, 2.0], None]}), tmp_path / "a.parquet")
    spark.conf.set(key := "fs.viewfs.mounttable.lake.link./table", tmp_path.as_uri())
    same_as_spark("viewfs://lake/table", [4])
    spark.conf.unset(key)


def test_a_missing_column_is_named(spark, tmp_path):
    pq.write_table(pa.table({"features": [[1.0]]}), tmp_path / "a.parquet")
    with pytest.raises(zs.ConfigError, match="did you mean 'features'"):
        zs.Scorer(lambda x: x).score_parquet(spark, tmp_path, "feature")
