"""Packing and the barrier give the plain path's rows, bad ones too."""

import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from zoo_spark_serving.spark import shortcuts
from zoo_spark_serving.spark.session import spark_settings

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3")

ODD_VALUES = {
    "float": [math.nan, -0.0, math.inf, 1e-45],
    "double": [math.nan, -0.0, 1e300, 0.1],
    "int": [2**31 - 1, -(2**31), 2**24 + 1],
    "bigint": [2**63 - 1, -(2**63), 2**53 + 1],
}


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(shortcuts, "WORTHWHILE_BYTES", 0)


def plan_of(df):
    return df._jdf.queryExecution().executedPlan().toString()


def same_as_plain(spark, score):
    """Returns the plan that the shortcuts gave. As text, NaN equals itself and -0.0 differs from 0.0."""
    quick = score()
    with spark_settings(spark, {shortcuts.SHORTCUTS: "false"}):
        plain = score()
        assert "Pack" not in plan_of(plain)
        expected = list(map(repr, plain.collect()))
    assert quick.schema == plain.schema and list(map(repr, quick.collect())) == expected
    return plan_of(quick)


def identity(dtype, *shape):
    return zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec(dtype, shape)})


def cell(chance, type):
    if chance.random() < 0.1:
        return chance.choice([None, *ODD_VALUES[type]])
    return chance.randrange(99) * (1 if "int" in type else 0.5)


def stored(spark, path, rows, schema):
    spark.createDataFrame(rows, schema).coalesce(2).write.parquet(str(path))
    return spark.read.parquet(str(path))


@pytest.mark.long
@pytest.mark.parametrize(
    ("type", "dtype"), [("float", "float32"), ("double", "float32"), ("int", "float32"), ("bigint", "int64")]
)
def test_packed_arrays(spark, tmp_path, type, dtype):
    chance, scorer = random.Random(type), identity(dtype, 3)
    lengths = [chance.choice([3] * 9 + [0, 1, 7, None]) for _ in range(300)]
    rows = [
        (n, None if length is None else [cell(chance, type) for _ in range(length)])
        for n, length in enumerate(lengths)
    ]
    df = stored(spark, tmp_path / "rows", rows, f"id long, x array<{type}>")
    assert "Pack" in same_as_plain(spark, lambda: scorer.transform(df, "x"))
    assert "Pack" in same_as_plain(spark, lambda: scorer.transform(df.where("id > 2"), "x", keep=["id"]))


@pytest.mark.long
def test_packed_columns_of_mixed_types_for_a_vector_and_for_a_table(spark, tmp_path):
    chance, types = random.Random(0), [*ODD_VALUES] * 4
    names = [f"c.{n}" for n in range(17)]
    rows = [(n, *(cell(chance, type) for type in types), n % 2 == 0) for n in range(300)]
    schema = ", ".join(f"`{name}` {type}" for name, type in zip(names, [*types, "boolean"], strict=True))
    df = stored(spark, tmp_path / "rows", rows, f"id long, {schema}")
    table = zs.Scorer(
        zs.Model(lambda frame: [repr(row) for row in frame.itertuples(index=False)], takes="table")
    )
    for scorer in identity("float64", 17), table:
        score = functools.partial(scorer.transform, df, names[::-1])
        with spark_settings(spark, {"spark.sql.debug.maxToStringFields": "99"}):
            assert same_as_plain(spark, score).count(".invoke") == 4


@pytest.mark.long
def test_a_few_columns_of_each_type_travel_as_one(spark, tmp_path):
    chance = random.Random(1)
    odd = {
        **ODD_VALUES,
        "tinyint": [-128, 1],
        "smallint": [2**15 - 1],
        "boolean": [True, False],
        "string": ["a"],
    }
    rows = [[chance.choice([None, *values]) for values in odd.values()] for _ in range(200)]
    df = stored(spark, tmp_path / "rows", rows, ", ".join(f"a_{type} {type}" for type in odd))
    described = zs.Model(lambda frame: [repr(row) for row in frame.itertuples(index=False)], takes="table")
    scorer = zs.Scorer(described)
    assert same_as_plain(spark, lambda: scorer.transform(df.drop("a_bigint"))).count(".invoke") == 1


@pytest.mark.long
def test_packed_ml_vectors(spark, tmp_path):
    vectors = [Vectors.dense(1, math.nan, -0.0), Vectors.sparse(3, [2], [5]), Vectors.sparse(3, [], []), None]
    rows = list(enumerate([*vectors, Vectors.dense(1, 2)] * 20))
    df = stored(spark, tmp_path / "rows", rows, ["id", "x"])
    assert "Pack" in same_as_plain(spark, lambda: identity("float64", 3).transform(df, "x"))
    assert "Pack" in same_as_plain(spark, lambda: identity("float64", 3).transform(df, "x", keep=["id"]))
    table = zs.Scorer(zs.Model(lambda frame: list(map(repr, frame.x)), takes="table"))
    assert "Pack" in same_as_plain(spark, lambda: table.transform(df))


def test_a_query_from_another_thread_and_from_another_session(spark):
    def scored(session):
        df = session.range(3).select("id", F.array("id", "id").alias("x"))
        return identity("int64", 2).transform(df, "x").select("prediction")

    wanted, planned = [([n, n],) for n in range(3)], scored(spark)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(planned.collect).result() == wanted
        assert pool.submit(lambda: scored(spark).collect()).result() == wanted
    try:
        assert scored(spark.newSession()).collect() == wanted
    finally:
        spark._jvm.SparkSession.setActiveSession(spark._jsparkSession)
        type(spark)._activeSession = spark


def test_where_the_function_cannot_load_the_rows_are_the_same(spark, monkeypatch):
    monkeypatch.setattr(shortcuts, "_source", lambda: "no Java")
    monkeypatch.setattr(shortcuts, "_unable_to_pack", set())
    df = spark.createDataFrame([([1.0],), (None,)], "x array<float>")
    assert "Pack" not in same_as_plain(spark, lambda: identity("float32", 1).transform(df, "x"))


@pytest.fixture
def files(tmp_path):
    """Of different sizes, with many row groups, in partition folders."""
    for day, count in (1, 700), (2, 40), (3, 300):
        (folder := tmp_path / "in put" / f"day={day}").mkdir(parents=True)
        x = [None if n % 50 == 7 else [n, day, 3][: 2 + (n % 60 == 9)] for n in range(count)]
        columns = {
            "id": np.arange(count) + 1000 * day,
            "x": pa.array(x, pa.list_(pa.float32())),
            "other": ["a"] * count,
        }
        pq.write_table(pa.table(columns), folder / "part.parquet", row_group_size=45)
    return str(tmp_path / "in put")


def test_code_that_walks_through_the_catalogs_goes_on_working(spark):
    catalog = shortcuts.pack_function(spark).partition(".")[0]
    assert spark.sql(f"SHOW NAMESPACES IN {catalog}").collect() == []


def test_a_udf_gets_rows_and_keeps_its_name(spark, files):
    df, scorer = spark.read.parquet(files), identity("float32", 2)
    plan = same_as_plain(spark, lambda: df.select("id", scorer.udf()("x")))
    assert ("SPARK_PARTITION_ID" in plan) == shortcuts.has_columnar_input(spark) and "other" not in plan
    guarded = F.when(F.col("id") == 1001, scorer.udf()(F.col("x"))["prediction"])
    assert df.groupBy(guarded.alias("p")).count().where("p IS NOT NULL").collect() == [([1, 1], 1)]
