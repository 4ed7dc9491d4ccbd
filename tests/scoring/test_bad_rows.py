"""A bad row costs that row alone; what is not a row's fault fails the job."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo_spark_serving as zs
from tests.nets import Touchy, assert_close, messages, mlp, plain, zoo_json

GOOD = [1.0, 2.0, 3.0, 4.0]


def scorer_of(dtype, shape, function=lambda x: x, **options):
    return zs.Scorer(function, inputs={"x": zs.TensorSpec(dtype, shape)}, **options)


@pytest.mark.parametrize("as_column", [list, pa.array])
@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ([None], "null"),
        ([[1.0, None, 3.0, 4.0]], "null element"),
        ([[1.0, 2.0, 3.0]], "expected shape [4], got [3]"),
        ([[1.0] * 3, [1.0] * 5], "expected shape [4], got ["),
        ([[]], "got [0]"),
        ([[1e300, 0.0, 0.0, 0.0]], "1e+300"),
    ],
)
def test_bad_arrays_first_in_the_batch(as_column, bad, said):
    model = mlp()
    table = zs.Scorer(model).predict(as_column([*bad, GOOD]))
    assert table["prediction"].to_pylist()[:-1] == [None] * len(bad)
    assert all(said in message for message in messages(table)[:-1])
    assert_close(table["prediction"][-1].as_py(), plain(model, GOOD))


@pytest.mark.parametrize(
    "bad",
    [
        None,
        "",
        zoo_json(GOOD)[:-9],
        "[[1, 2], [3]]",
        "[1, null, 3, 4]",
        '[1, "2", 3, 4]',
        "/////!!!",
        "\ud800",
    ],
)
def test_bad_payloads(bad):
    model, good = mlp(), [zoo_json(GOOD)] * 10
    table = zs.Scorer(model).predict([bad, *good, bad])
    assert [message is not None for message in messages(table)] == [True, *[False] * 10, True]
    assert_close(table["prediction"].to_pylist()[1:-1], [plain(model, GOOD)] * 10)


def test_a_ragged_matrix_with_the_right_total():
    table = scorer_of("int64", (3, 2)).predict(pa.array([[[1, 2], [3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]]]))
    assert table["prediction"].to_pylist() == [None, [[1, 2], [3, 4], [5, 6]]]
    assert "ragged array: axis 1 has lengths 2 and 1" in messages(table)[0]


@pytest.mark.parametrize("values", [[], [None], ["{", None], pa.array([[1.0], [None]])])
def test_no_usable_row_at_all(values):
    table = zs.Scorer(mlp()).predict(values)
    assert table["prediction"].null_count == len(values) and table["error"].null_count == 0
    assert table["prediction"].type == pa.list_(pa.float32())


@given(
    st.lists(st.one_of(st.none(), st.lists(st.sampled_from([1, 2, 13]), min_size=1, max_size=3))),
    st.integers(1, 9),
)
def test_any_mix_of_shapes_nulls_and_poison_in_any_batch_size(rows, batch_size):
    scorer = scorer_of("int64", (None,), Touchy(), batch_size=batch_size)
    table = scorer.predict(pa.array(rows, pa.list_(pa.int64())))
    expected = [None if row is None or 13 in row else [2 * value for value in row] for row in rows]
    assert table["prediction"].to_pylist() == expected
    assert [message is None for message in messages(table)] == [row is not None for row in expected]


def test_bisection_costs_a_few_calls_and_keeps_the_cause():
    calls = []

    def model(x):
        calls.append(len(x))
        if (x == 500).any():
            raise ValueError("not 500\n\x1b[31m")
        return x

    scorer = scorer_of("int64", (), zs.Model(model, deterministic=False), batch_size=1024)
    scorer.predict([0])
    calls.clear()
    errors = scorer.predict(np.arange(1024))["error"].drop_null().to_pylist()
    assert errors == [
        {
            "stage": "model",
            "message": "the model failed on this row (shapes: x []): ValueError: not 500 \\x1b[31m",
        }
    ]
    assert len(calls) == 21


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("float32", 2**24, 2**24 + 1),
        ("float64", 2**53, 2**53 + 1),
        ("float32", 2**40, 2**63 - 1),
        ("int32", -(2**31), 2**31),
        ("uint8", 255, -1),
        ("int64", 3.0, 3.5),
        ("int64", 3.0, math.nan),
        ("int64", 3.0, 2.0**53),
        ("bool", 1, 2),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(dtype, good, bad):
    rows = [[good]] * 10 + [[bad]]
    for values in (rows, pa.array(rows), [json.dumps(row) for row in rows], {"x": pa.array(rows).flatten()}):
        table = scorer_of(dtype, (1,)).predict(values)
        assert table["prediction"].to_pylist() == [[good]] * 10 + [None]
        assert f"expected {dtype}" in messages(table)[-1]


def test_an_integer_feature_beside_float_features_stays_exact():
    table = scorer_of("int64", (2,)).predict(pa.table({"a": [2**60 + 1, None, 1], "b": [2.0, 2.0, 2.5]}))
    assert table["prediction"].to_pylist() == [[2**60 + 1, 2], None, None]
    assert messages(table)[1] == "column 'a': expected a number, got null"


def test_a_string_that_is_not_utf8_in_an_array():
    column = pa.ListArray.from_arrays([0, 1, 2], pa.array([b"ok", b"\xff"]).view(pa.string()))
    table = scorer_of("string", (1,)).predict(column)
    assert table["prediction"].to_pylist() == [["ok"], None]
    assert "UTF-8" in messages(table)[1]


def test_nan_is_a_number_and_null_is_not():
    table = scorer_of("float32", ()).predict(pa.array([math.nan, None]))
    assert math.isnan(table["prediction"][0].as_py())
    assert messages(table) == [None, "input 'x': expected float32[], got null"]


@pytest.mark.parametrize("stage", ["preprocess", "postprocess"])
def test_a_step_that_raises_costs_one_row(stage):
    table = scorer_of("int64", (), **{stage: lambda x: Touchy()(x)}).predict([1, 13, 2])
    assert table["prediction"].to_pylist() == [2, None, 4]
    assert table["error"][1].as_py() == {"stage": stage, "message": f"{stage} raised ValueError: unlucky"}


@pytest.mark.parametrize(
    "function", [lambda x: x.sum(), lambda x: x.T, lambda x: x[:3], lambda x: {"a": x[0]}]
)
def test_an_output_without_the_batch_axis_fails_the_job(function):
    with pytest.raises(zs.ModelError, match="first axis must be the batch"):
        zs.Scorer(function).predict([GOOD] * 5)


def test_out_of_memory_halves_the_batch_for_good_and_is_fatal_at_one():
    sizes = []

    def model(x):
        sizes.append(len(x))
        if len(x) > 20 or (x < 0).any():
            raise RuntimeError("CUDA out of memory")
        return x

    scorer = scorer_of("int64", (), model, batch_size=64)
    assert scorer.predict(np.arange(256))["prediction"].to_pylist() == list(range(256))
    assert [size for size in sizes if size > 20] == [64, 32, 32]
    with pytest.raises(zs.ModelError, match="out of memory at batch size 1"):
        scorer.predict([1, -1])


def test_on_error_fail_describes_the_first_bad_row():
    with pytest.raises(zs.BadRowsError, match=r"row 1 .* expected shape \[4\], got \[1\]"):
        zs.Scorer(mlp(), on_error="fail").predict([GOOD, [1.0], None])


def test_max_error_rate_waits_for_a_meaningful_sample_and_names_the_commonest_cause():
    scorer = zs.Scorer(mlp(), max_error_rate=0.1, example=GOOD)
    assert scorer.predict([None, GOOD])["error"].null_count == 1
    assert scorer.predict([GOOD] * 180 + [None] * 20)["error"].null_count == 180
    with pytest.raises(zs.BadRowsError, match=r"25 of 200 rows .* \(20 rows.* expected shape \[4\]"):
        scorer.predict([GOOD] * 175 + [None] * 5 + [[1.0] * (5 + n) for n in range(20)])


def test_limits_hold_before_anything_is_allocated():
    vast = '{"instances": [{"x": {"shape": [1000000000000], "data": [1.0], "indices": [[7]]}}]}'
    assert "max_elements" in messages(scorer_of("float32", (None,)).predict([vast]))[0]
    assert "max_nesting" in messages(scorer_of("float32", (None,)).predict(["[" * 100_000]))[0]
    small = scorer_of("float32", (None,), limits=zs.Limits(max_payload_bytes=8, max_elements=3))
    assert "max_payload_bytes" in messages(small.predict(["[1, 2]"] * 10 + ["[1,      2]"]))[-1]
    assert "max_elements" in messages(small.predict(np.ones((1, 4))))[0]


def test_a_package_that_a_users_codec_lacks_fails_the_job():
    class Lacking:
        name = "lacking"

        def decode(self, payload, options):
            import not_installed_anywhere  # noqa: F401

        encode = reply = decode

    scorer = zs.Scorer(np.abs, inputs={"x": zs.TensorSpec("float32")}, format=Lacking())
    with pytest.raises((ImportError, zs.ModelError), match="not_installed_anywhere"):
        scorer.predict([b"1"])
