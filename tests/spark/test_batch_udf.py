"""PySpark's own predict_batch_udf is the judge."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql import types as T

import zoo_spark_serving as zs
from zoo_spark_serving.spark import batch_udf
from zoo_spark_serving.spark.schema import has_arrow_udf

pytestmark = pytest.mark.filterwarnings("ignore:.*pandas")
is_ours = pytest.mark.skipif(not has_arrow_udf(), reason="before Spark 4.1 the function is PySpark's own")

FLOATS = T.ArrayType(T.FloatType())
PAIR = T.StructType([T.StructField("total", T.DoubleType()), T.StructField("twice", FLOATS)])


def make_torch_fn():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Flatten())
    return lambda batch: model(torch.from_numpy(batch)).detach().numpy()


def factory(function):
    return lambda: function


def cases():
    def as_rows(x):
        return [{"twice": 2 * row, "total": float(row.sum())} for row in x]

    return {
        "torch": (make_torch_fn, FLOATS, [[2, 2]], ["flat"]),
        "scalar": (factory(lambda x: x[:, None] + 1), T.LongType(), None, ["id"]),
        "nulls": (factory(lambda x: np.nan_to_num(x, nan=-1)), T.FloatType(), None, ["gappy"]),
        "struct": (factory(lambda x: x @ [1.0, 10.0]), T.DoubleType(), [[2]], [F.struct("id", "half")]),
        "two": (factory(lambda k, x: k * x[:, 1, 0]), T.DoubleType(), {1: [2, 2]}, ["id", "flat"]),
        "columns": (factory(lambda x: {"twice": 2 * x, "total": x.sum(1)}), PAIR, [[4]], ["flat"]),
        "rows": (factory(as_rows), PAIR, [[4]], ["flat"]),
        "text": (factory(lambda x: np.array([s.upper() for s in x])), T.StringType(), None, ["text"]),
        "sizes": (factory(lambda x: np.full(len(x), len(x))), T.IntegerType(), None, ["id"]),
    }


@pytest.fixture(scope="module")
def df(spark):
    flat = "transform(sequence(1, 4), k -> float(id + k / 4)) AS flat"
    return spark.range(0, 10, 1, 1).selectExpr(
        "id", "id / 2 AS half", "nullif(id, 3) gappy", "'t' || id text", flat
    )


@pytest.mark.long
def test_the_same_arguments_give_the_same_columns(df):
    def scored(make_udf):
        columns = [
            make_udf(make, return_type=type, batch_size=4, input_tensor_shapes=shapes)(*inputs).alias(name)
            for name, (make, type, shapes, inputs) in cases().items()
        ]
        return df.select(*columns)

    ours, theirs = scored(zs.predict_batch_udf), scored(predict_batch_udf)
    assert ours.schema == theirs.schema
    assert ours.collect() == theirs.collect()


def test_a_ragged_row_fails_the_udf_but_not_a_scorer_of_it(spark):
    rows = [[1.0, 2, 3, 4], [1.0, 2, 3], [5.0, 6, 7, 8, 9]]
    udf = zs.predict_batch_udf(make_torch_fn, return_type=FLOATS, batch_size=4, input_tensor_shapes=[[2, 2]])
    df = spark.createDataFrame([(list(map(float, row)),) for row in rows], "x array<float>").coalesce(1)
    with pytest.raises(Exception, match=r"arrays of one length|must match exactly"):
        df.select(udf("x")).collect()
    good, *bad = zs.Scorer(udf).transform(df, "x").collect()
    np.testing.assert_allclose(
        good.prediction, make_torch_fn()(np.float32(rows[0]).reshape(1, 2, 2))[0], 1e-5
    )
    assert all(row.prediction is None and "expected shape" in row.error.message for row in bad)


@pytest.fixture
def tokyo(spark):
    before = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield
    spark.conf.set("spark.sql.session.timeZone", before)


def both(df, function, type, columns, shapes=None):
    """Our rows and PySpark's, as text, in which NaN equals NaN."""
    options = {"return_type": type, "batch_size": 4, "input_tensor_shapes": shapes}
    udfs = [
        make(factory(function), **options)(*columns) for make in (zs.predict_batch_udf, predict_batch_udf)
    ]
    columns = zip(*df.select(*udfs).collect(), strict=True)
    return [[part for row in column for part in repr(row).split("(dtype")] for column in columns]


def describer(parameters):
    """A function of so many parameters that tells each row just what it was given."""

    def describe(*arrays):
        rows = range(len(arrays[0]))
        return np.array(
            [repr([(x.dtype, x.shape, x[row : row + 1].tolist()) for x in arrays]) for row in rows]
        )

    names = ", ".join(f"x{position}" for position in range(parameters))
    return eval(f"lambda {names}: describe({names})", {"describe": describe})


NOON = "timestamp_seconds(1704110400 + id * 86400.25)"  # 12:00 UTC, which is 21:00 in Tokyo
SCALARS = [
    *(f"{type}(id)" for type in ("boolean", "tinyint", "smallint", "int")),
    "id + 9007199254740993",
    "float(id / 3)",
    "if(id = 1, double('NaN'), id / 3)",
    "cast(id / 3 as decimal(30, 20))",
    "'é' || id",
    "unhex('00ff1' || id)",
    "date_add(date'1500-01-01', int(id) * 60000)",
    NOON,
    f"cast({NOON} as timestamp_ntz)",
    "make_dt_interval(int(id))",
]
GAPPY = [f"if(id = 5, null, {scalar})" for scalar in SCALARS]  # the null is in the second call's rows
INPUTS = {
    "scalars": (SCALARS, None),
    "nulls": ([*GAPPY, "null", "map(id, 'a')"], None),
    "arrays": ([f"array({scalar}, {scalar})" for scalar in SCALARS], [[2]] * len(SCALARS)),
    "null elements": ([f"array({scalar})" for scalar in GAPPY], [[1]] * len(GAPPY)),
    "ragged without a shape": (["sequence(0, id)", "array(id)", "array(id, id)"], {2: [2]}),
    "ragged inside": (["array(sequence(0, id), array(id))"], [[2]]),
    "no axis": (["array(id)"], [[]]),
}


@pytest.mark.long
@is_ours
@pytest.mark.parametrize(("columns", "shapes"), INPUTS.values(), ids=INPUTS)
def test_the_function_is_given_what_pyspark_gives_it(df, tokyo, columns, shapes):
    ours, theirs = both(df, describer(len(columns)), T.StringType(), list(map(F.expr, columns)), shapes)
    assert ours == theirs


@is_ours
@pytest.mark.parametrize(
    ("fields", "parameters"),
    [([*GAPPY, "struct(id)"], len(GAPPY) + 1), (["id", "half", "id > 2"], 1), (["int(id)", "float(id)"], 1)],
    ids=["inputs", "objects", "numbers"],
)
def test_a_struct_is_given_as_pyspark_gives_it(df, tokyo, fields, parameters):
    ours, theirs = both(df, describer(parameters), T.StringType(), [F.struct(*map(F.expr, fields))])
    assert ours == theirs


@is_ours
def test_results_come_back_as_from_pyspark(df):
    def results(x):
        grid = np.stack([x, x / 3], axis=1)
        return {
            "double": x / 3,
            "int": x,
            "float": np.ma.masked_greater(np.nan_to_num(x), 7),
            "string": np.array([None if n != n else f"é{n}" for n in x], object),
            "smallint": np.nan_to_num(x) > 4,
            "array<float>": grid,
            "array<bigint>": np.floor(grid),
        }

    type = T.StructType([T.StructField(name, T._parse_datatype_string(name)) for name in results(np.ones(1))])
    ours, theirs = both(df, results, type, ["gappy"])
    assert ours == theirs


def test_a_zoned_hour_a_null_a_date_and_nan_into_an_int(df, tokyo):
    def column(function, type, input):
        return zs.predict_batch_udf(factory(function), return_type=type, batch_size=4)(F.expr(input))

    scored = df.select(
        column(lambda x: pd.DatetimeIndex(x).hour.to_numpy(), T.IntegerType(), NOON),
        column(lambda x: x * 2, T.DoubleType(), "nullif(half, 0)"),
        column(lambda x: np.array([repr(day) for day in x]), T.StringType(), "date'2024-02-29'"),
        column(lambda x: np.where(x > 0, x, np.nan), T.IntegerType(), "id"),
    )
    first, second, *_ = scored.collect()
    assert tuple(first) == (21, None, repr(datetime.date(2024, 2, 29)), None)
    assert second[1::2] == (1.0, 1)


@is_ours
def test_calls_that_pyspark_refuses(df):
    def column(function, type, *inputs):
        udf = zs.predict_batch_udf(
            factory(function), return_type=T._parse_datatype_string(type), batch_size=4
        )
        return udf(*map(F.expr, inputs))

    scored = df.select(
        column(lambda x: x * 2, "array<array<bigint>>", "array(array(id, 1), array(2, 3))"),
        column(lambda x: [row[1][0] for row in x], "string", "array(array('a'), array(text))"),
        column(lambda x: x[:, 0] > x[:, 1], "boolean", "id", "half"),
    )
    assert tuple(scored.collect()[1]) == ([[2, 2], [4, 6]], "t1", True)


@is_ours
def test_plain_numbers_stay_out_of_pandas(monkeypatch):
    def double(x):
        x *= 2
        return x[:, 1]

    udf = zs.predict_batch_udf(
        factory(double), return_type=FLOATS, batch_size=2, input_tensor_shapes=[[2, 2]]
    )
    monkeypatch.setattr(batch_udf, "to_pandas", None)
    monkeypatch.setattr(batch_udf, "from_pandas", None)
    rows = pa.array([[1, 2, 3, 4]] * 3, pa.list_(pa.float32()))
    assert [part.to_pylist() for part in udf.func(iter([rows]))] == [[[6, 8]] * 2, [[6, 8]]]
