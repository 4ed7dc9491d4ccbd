"""The same behaviour from every way of calling the scorer on Spark."""

import math
from decimal import Decimal

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.nets import Recommender, Touchy, assert_close, mlp, plain, zoo_json
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.spark.schema import has_arrow_udf
from zoo_spark_serving.spark.transform import transform
from zoo_spark_serving.spark.udfs import ARROW_UDF, MAP_IN_ARROW, PANDAS_UDF

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3")

GOOD = [1.0, 2.0, 3.0, 4.0]
BIG = 2**60 + 1


@pytest.fixture(params=[MAP_IN_ARROW, ARROW_UDF, PANDAS_UDF])
def binding(request):
    if request.param == ARROW_UDF and not has_arrow_udf():
        pytest.skip("arrow_udf needs Spark 4.1")
    return request.param


@pytest.fixture
def score(spark, binding):
    def run(scorer, rows, schema, input="x", **options):
        numbered = [(n, *(row if isinstance(row, tuple) else (row,))) for n, row in enumerate(rows)]
        df = spark.createDataFrame(numbered, f"id long, {schema}" if isinstance(schema, str) else schema)
        scored = transform(
            planner_of(scorer), df.coalesce(1), input, keep=["id"], binding=binding, **options
        ).collect()
        assert [row.id for row in scored] == list(range(len(rows)))
        return [row.prediction for row in scored], [row.error and row.error.message for row in scored]

    return run


def identity(dtype, shape):
    return zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec(dtype, shape)})


def test_bad_arrays_cost_their_own_rows(score):
    model = mlp()
    got, errors = score(
        zs.Scorer(model), [[1.0] * 3, [1.0] * 5, GOOD, None, [1.0, None, 3.0, 4.0]], "x array<double>"
    )
    assert got[:2] + got[3:] == [None] * 4
    assert_close(got[2], plain(model, GOOD))
    assert [error and error.split("got ")[1] for error in errors] == [
        "[3]", "[5]", None, "null", "an array with a null element",
    ]  # fmt: skip


@pytest.mark.long
def test_payloads_and_many(score):
    model = mlp()
    rows = [zoo_json(GOOD)[:-5], zoo_json(GOOD, GOOD), zs.encode({"t": np.float32(GOOD)}, "zoo-arrow"), None]
    got, errors = score(zs.Scorer(model), rows, "x string", many=True)
    assert_close(got[1] + got[2], [plain(model, GOOD)] * 3)
    assert [error is None for error in errors] == [False, True, True, False]


def test_packed_binary(score):
    model = mlp()
    got, errors = score(zs.Scorer(model, format="raw"), [np.float32(GOOD).tobytes(), b"12345"], "x binary")
    assert_close(got[0], plain(model, GOOD))
    assert "5 bytes" in errors[1]


@pytest.mark.long
def test_int64_stays_exact_beside_nulls(score):
    assert score(identity("int64", ()), [BIG, None], "x long")[0] == [BIG, None]
    rows = [[[BIG, 1]], [[None, 1]], None]
    assert score(identity("int64", (1, 2)), rows, "x array<array<long>>")[0] == [rows[0], None, None]


@pytest.mark.long
@pytest.mark.parametrize("type", ["float", "double"])
def test_nan_stays_distinct_from_null(score, type):
    dtype = {"float": "float32", "double": "float64"}[type]
    got, errors = score(identity(dtype, ()), [math.nan, None, 1.0], f"x {type}")
    assert (repr(got), errors[0]) == ("[nan, None, 1.0]", None)
    rows = [[math.nan, -0.0, math.inf], [None, 0.0, 1.0], [math.nan, None, 1.0], None, [1.0, 2.0, 3.0]]
    got, _ = score(identity(dtype, (3,)), rows, f"x array<{type}>")
    assert repr(got) == repr([rows[0], None, None, None, rows[4]])


@pytest.mark.long
def test_dense_and_sparse_vectors(score):
    model = mlp()
    rows = [
        Vectors.dense(GOOD),
        Vectors.sparse(4, {2: 5.0}),
        None,
        Vectors.sparse(9, {}),
        Vectors.sparse(4, {}),
    ]
    got, errors = score(zs.Scorer(model), rows, ["id", "x"])
    assert_close([got[0], got[1], got[4]], [plain(model, row) for row in (GOOD, [0, 0, 5, 0], [0] * 4)])
    assert "null" in errors[2] and "got [9]" in errors[3]


@pytest.mark.long
def test_scalar_columns_make_a_vector(score):
    model, rows = mlp(), [(1, 2.0, True, Decimal("4.25")), (None, 2.0, True, Decimal(4))]
    got, errors = score(zs.Scorer(model), rows, "a int, b double, c boolean, d decimal(5,2)", list("abcd"))
    assert_close(got[0], plain(model, [1, 2, 1, 4.25]))
    assert errors[1] == "column 'a': expected a number, got null"


@pytest.mark.long
def test_named_inputs_from_columns_or_a_struct(score):
    model, rows = Recommender(), [([0.5, 1.0], [1, 2]), ([0.5, 1.0], [3]), ([0.5, 1.0], [99])]
    by_name = score(zs.Scorer(model), rows, "n array<float>, i array<long>", {"numbers": "n", "ids": "i"})
    as_struct = score(
        zs.Scorer(model), [(row,) for row in rows], "x struct<numbers:array<float>,ids:array<long>>"
    )
    for got, errors in (by_name, as_struct):
        assert_close(got[:2], [model.alone([1, 2], [0.5, 1]), model.alone([3], [0.5, 1])])
        assert "index out of range" in errors[2]


def test_a_string_that_is_not_utf8_costs_its_row(spark, binding):
    df = spark.createDataFrame([(b"[1]",), (b"[\xff]",)], "x binary").select(F.col("x").cast("string"))
    scored = transform(planner_of(identity("int64", (1,))), df.coalesce(1), "x", keep=[], binding=binding)
    assert [row.prediction for row in scored.collect()] == [[1], None]


@pytest.mark.long
def test_nested_outputs(score):
    def model(x):
        return {"grid": x.reshape(-1, 2, 2), "id": x[:, 0].astype(np.int64) + BIG, "nan": x[:, 0] * np.nan}

    got, _ = score(zs.Scorer(model), [GOOD, None], "x array<double>")
    assert repr(got[0].asDict()) == repr({"grid": [[1.0, 2.0], [3.0, 4.0]], "id": BIG + 1, "nan": math.nan})
    assert got[1] is None


def test_a_row_that_breaks_the_model(score):
    got, errors = score(zs.Scorer(Touchy()), [[13.0], [1.0], [2.0]], "x array<float>")
    assert got == [None, [2.0], [4.0]] and "unlucky" in errors[0]


@pytest.mark.long
def test_empty_partitions_all_bad_batches_and_no_rows(spark, binding):
    df = spark.createDataFrame([(None,), ([1.0],)], "x array<float>").repartition(4)
    planner = planner_of(zs.Scorer(mlp()))
    scored = transform(planner, df, "x", binding=binding)
    assert [(row.prediction, row.error.stage) for row in scored.collect()] == [(None, "input")] * 2
    assert transform(planner, df.limit(0), "x", binding=binding).collect() == []


@pytest.mark.long
def test_each_row_is_scored_once_under_a_filter(spark, binding, tmp_path):
    log = tmp_path / "rows"

    def model(x):
        with log.open("a") as file:
            file.write("." * len(x))
        return x

    scored = transform(
        planner_of(zs.Scorer(zs.Model(model, deterministic=False))), spark.range(1000), "id", binding=binding
    )
    log.write_text("")
    assert len(scored.where(F.col("error").isNull() & (F.col("prediction") >= 10)).collect()) == 990
    assert len(log.read_text()) == 1000


@pytest.mark.long
def test_a_stream(spark, binding, tmp_path):
    model = mlp()
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text(f"{zoo_json(GOOD)}\nnot a request\n")
    stream = spark.readStream.text(str(tmp_path / "in"))
    scored = transform(planner_of(zs.Scorer(model, example=GOOD)), stream, "value", binding=binding)
    query = scored.writeStream.format("memory").queryName(binding).trigger(availableNow=True).start()
    query.awaitTermination()
    good, bad = spark.table(binding).collect()
    assert_close(good.prediction, plain(model, GOOD))
    assert (bad.value, bad.error.stage) == ("not a request", "decode")
