"""The signature suits the whole column, whatever its first rows are."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.nets import messages

BIG = 2**53 + 1


def answers(table):
    return table["prediction"].to_pylist()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def sparse(size):
    return json.dumps({"instances": [{"x": {"shape": [size], "data": [1.5], "indices": [[0]]}}]})


@pytest.mark.parametrize("values", [[1.5, 2.0], [BIG, 1], np.array([1.5]), pa.array([BIG]), [True], ["1.5"]])
def test_scalars(values):
    expected = [json.loads(v) if isinstance(v, str) else v for v in pa.array(values).to_pylist()]
    assert answers(zs.Scorer(lambda x: x * 2).predict(values)) == [2 * value for value in expected]


def test_a_bigint_column_is_scored_as_int64_under_a_whole_example(spark):
    scorer, rows = (
        zs.Scorer(lambda x: x + 2, example=1),
        spark.createDataFrame([(BIG, 1.5)] * 2, "n long, x double"),
    )
    assert scorer.transform(rows, "n").first().prediction == BIG + 2
    assert scorer.transform(rows, "x").first().prediction == 3.5


@pytest.mark.parametrize("narrow_rows", [16, 5000])
def test_a_row_is_never_computed_in_a_narrower_dtype_than_its_own(narrow_rows):
    rows = [npy(np.array([3], np.uint8))] * narrow_rows
    table = zs.Scorer(lambda x: x * x).predict([*rows, b"[200]", b"[100]", rows[0]])
    assert answers(table)[-3:] == [None, [10_000], [9]]
    assert "expected a prediction of type list<item: int16>" in messages(table)[-3]


def test_a_module_with_weights_gets_a_wider_row_unless_it_scales_by_the_dtype():
    class Squaring(torch.nn.PReLU):
        def forward(self, x):
            return super().forward((x * x).float())

    class Scaling(torch.nn.PReLU):
        def forward(self, x):
            return super().forward(x / torch.iinfo(x.dtype).max)

    rows = [npy(np.array([3], np.uint8))] * 16
    assert answers(zs.Scorer(Squaring()).predict([*rows, b"[100]"]))[-2:] == [[9], [10_000]]
    assert answers(zs.Scorer(Scaling()).predict([*rows, b"[255]"]))[-1] == [1]


def test_a_half_precision_majority_does_not_overflow_a_double_row():
    rows = [npy(np.array([3], np.float16))] * 20 + [b"[300.0]"]
    assert answers(zs.Scorer(lambda x: x * x).predict(rows))[-2:] == [[9], [90_000]]
    assert answers(zs.Scorer(lambda x: x**20).predict(rows))[-1] is None  # too large for the float column


@pytest.mark.long
@pytest.mark.parametrize("on_spark", [False, True])
def test_the_majority_wins(spark, on_spark):
    def score(model, rows):
        if not on_spark:
            return answers(zs.Scorer(model).predict(rows))
        frame = spark.createDataFrame([(row,) for row in rows], "row string")
        return [row.prediction for row in zs.Scorer(model).transform(frame, "row").collect()]

    assert score(lambda x: x * 2, ["n/a"] * 16 + ["[1,2]"] * 100) == [None] * 16 + [[2, 4]] * 100
    model = torch.nn.Linear(2, 1)
    expected = pytest.approx(model(torch.tensor([1.0, 2.0])).tolist(), abs=1e-6)
    assert score(model, ["[[1,2]]"] * 9 + ["[1,2]"] * 1000) == [None] * 9 + [expected] * 1000


def test_empty_arrays_fix_no_length():
    assert answers(zs.Scorer(lambda x: x.sum(1)).predict([[], [], [1.5]])) == [0, 0, 1.5]


def test_rows_of_many_lengths_outvote_equal_junk():
    rows = ["n/a"] * 10 + [json.dumps([1] * length) for length in range(2, 22)]
    assert answers(zs.Scorer(lambda x: x * 2).predict(rows))[9:11] == [None, [2, 2]]


@pytest.mark.parametrize("size", [10**12, 2**27])
def test_sampling_obeys_the_limits(size):
    table = zs.Scorer(lambda x: x.sum(1)).predict([sparse(size), sparse(size), sparse(4)])
    assert answers(table) == [None, None, 1.5]
    assert "Limits.max_" in messages(table)[0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "schema", "input", "result"),
    [
        (lambda x: x * 2, "x array<double>", "x", "array<double>"),
        (lambda x: x @ np.ones(13), "x array<float>", "x", "double"),
        (lambda x: x.argmax(1), "a int, b double", ["a", "b"], "bigint"),
        (lambda a, b: a + b, "a int, b int", {"a": "a", "b": "b"}, "int"),
    ],
)
def test_an_empty_dataframe_gives_no_rows_of_the_right_type(spark, model, schema, input, result):
    scored = zs.Scorer(model).transform(spark.createDataFrame([], schema), input)
    assert scored.collect() == []
    assert scored.schema["prediction"].dataType.simpleString() == result


def test_a_column_of_nulls_gives_row_errors(spark):
    rows = spark.createDataFrame([(None,)] * 2, "x array<double>")
    assert [row.error.stage for row in zs.Scorer(lambda x: x * 2).transform(rows, "x").collect()] == [
        "input"
    ] * 2


def test_a_declared_signature_reruns_no_udf_of_the_users(spark):
    calls = spark.sparkContext.accumulator(0)
    paid = F.udf(lambda n: calls.add(1) or f"[{n}]", useArrow=False)
    scored = zs.Scorer(lambda x: x, example=[1.0]).transform(
        spark.range(40).select(paid("id").alias("x")), "x"
    )
    assert len(scored.collect()) == calls.value == 40
