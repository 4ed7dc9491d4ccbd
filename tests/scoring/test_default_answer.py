"""A stream's default answer, which is written a column at a time."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from zoo_spark_serving.reading.base import Failures
from zoo_spark_serving.scoring.replies import default_answers
from zoo_spark_serving.scoring.results import Results, Scored


def answers_for(rows, type, versions):
    """Each row is a list of instances, or None for one that failed."""
    failures = Failures()
    failures.add([at for at, row in enumerate(rows) if row is None], "decode", 'a "bad" row')
    owners = np.array([at for at, row in enumerate(rows) for _ in row or ()], np.int64)
    instances = pa.array([None, *(instance for row in rows for instance in row or ())], type)[1:]
    results = Results(
        [Scored(owners, np.arange(len(owners)), instances, None)], failures.mask(len(rows)), instances.type
    )
    answers = default_answers(results, pa.array(versions, pa.string()), failures).to_pylist()
    return list(map(json.loads, answers)), failures.by_row


@given(st.data(), st.sampled_from(["float32", "float64", "int64", "bool"]), st.integers(0, 3))
def test_answers_hold_exactly_the_predictions(data, dtype, rank):
    tensors = hnp.arrays(dtype, hnp.array_shapes(min_dims=rank, max_dims=rank, max_side=3))
    rows = data.draw(st.lists(st.none() | st.lists(tensors, max_size=3), min_size=1, max_size=5))
    versions = [data.draw(st.sampled_from(['v"1', "é"])) for _ in rows]
    type = pa.from_numpy_dtype(np.dtype(dtype))
    for _ in range(rank):
        type = pa.list_(type)
    answers, _ = answers_for([row and [t.tolist() for t in row] for row in rows], type, versions)
    for row, version, answer in zip(rows, versions, answers, strict=True):
        assert answer.pop("model_version") == version
        if row is None:
            assert answer == {"error": 'a "bad" row'}
            continue
        for tensor, written in zip(row, answer["predictions"], strict=True):
            np.testing.assert_array_equal(np.array(written, dtype), tensor, strict=True)


@pytest.mark.parametrize(
    ("instance", "written"),
    [
        ([[]], [[]]),
        ("a\nb],[", "a\nb],["),
        (b"\xff", {"b64": "/w=="}),
        ({"a": 1, "b": {"c": [0.5]}}, {"a": 1, "b.c": [0.5]}),
        ([{"label": "x", "score": 0.5}], {"label": ["x"], "score": [0.5]}),
    ],
)
def test_other_predictions(instance, written):
    type = pa.list_(pa.list_(pa.int64())) if instance == [[]] else None
    assert answers_for([[instance]], type, ["v"]) == ([{"predictions": [written], "model_version": "v"}], {})


@pytest.mark.parametrize("leaf", [1, "a"])
def test_a_ragged_prediction_or_a_null_fails_its_row_alone(leaf):
    answers, failures = answers_for(
        [[[[leaf]], [[leaf], [leaf, leaf]]], [[[leaf]]], [[[None]]]], None, ["v"] * 3
    )
    assert [answer.get("predictions") for answer in answers] == [None, [[[leaf]]], None]
    assert failures == dict.fromkeys([0, 2], ("reply", answers[0]["error"]))
