"""A slow model gets equal inputs once, and no result shows it."""

import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo_spark_serving as zs
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.batching import repeats

DEFAULT_SECONDS = repeats._SECONDS_EACH


@pytest.fixture(autouse=True)
def every_model_is_slow(monkeypatch):
    monkeypatch.setattr(repeats, "_SECONDS_EACH", 0)
    monkeypatch.setattr(repeats, "_SECONDS_PER_BYTE", 1e-15)


def fussy(x):
    if (x == 3).any():
        raise ValueError("no threes")
    return np.copysign(1, x[:, 0]) + x.sum(axis=1)


def sent_by(scorer, seen, values):
    """The rows that the model gets once the driver has made its checks."""
    planner = planner_of(scorer)
    plan = planner.plan
    planner.plan = lambda *args, **more: (plan(*args, **more), seen.clear())[0]
    return scorer.predict(values), seen


def test_each_distinct_input_is_sent_once_to_a_slow_model_and_every_one_to_a_quick_one(monkeypatch):
    monkeypatch.setattr(repeats, "_SECONDS_EACH", DEFAULT_SECONDS)
    values = np.arange(24.0).reshape(-1, 1) % 4
    for seconds, times in (0.002, 1), (0, 6):
        seen = []

        def model(x, seconds=seconds, seen=seen):
            seen += x[:, 0].tolist()
            time.sleep(seconds * len(x))
            return x[:, 0] * 2

        monkeypatch.setattr(repeats, "_SECONDS_EACH", DEFAULT_SECONDS if seconds else 100 * DEFAULT_SECONDS)
        scored, sent = sent_by(zs.Scorer(model), seen, values)
        assert scored["prediction"].to_pylist() == (values[:, 0] * 2).tolist()
        assert sorted(sent) == sorted([0, 1, 2, 3] * times)


instances = st.lists(st.sampled_from([0.0, -0.0, 1.0, 3.0]), min_size=1, max_size=2)
SCORER = zs.Scorer(fussy, inputs={"x": zs.TensorSpec("float64", [None])})
PLAIN = zs.Scorer(zs.Model(fussy, deterministic=False), inputs={"x": zs.TensorSpec("float64", [None])})


@settings(max_examples=30, deadline=None)
@given(st.lists(st.none() | st.lists(instances, min_size=1, max_size=3), min_size=2, max_size=12))
def test_requests_of_several_instances_get_the_answers_and_errors_that_each_would_get_alone(requests):
    rows = [each and {"instances": each} for each in requests]
    got, wanted = (
        each.predict(rows, many=True).drop("model_version").to_pylist() for each in (SCORER, PLAIN)
    )
    for mine, plain in zip(got, wanted, strict=True):
        assert mine["prediction"] == plain["prediction"]
        assert (mine["error"] or {}).get("stage") == (plain["error"] or {}).get("stage")


def test_equal_inputs_with_other_routing_keys_are_not_repeats():
    router = zs.PerKey({"a": lambda x: x + 1, "b": lambda x: x + 2}, key="shop")
    scored = zs.Scorer(router).predict({"x": [1.0, 1.0, 1.0, 1.0], "shop": ["a", "b", "a", "c"]}).to_pydict()
    assert scored["prediction"] == [2, 3, 2, None] and scored["model_version"][:3] == ["a", "b", "a"]


def test_the_rows_of_a_table_are_compared_by_value_and_type():
    seen = []
    model = zs.Model(
        lambda frame: seen.extend(frame.v) or [f"{v!r} {w}" for v, w in frame.values], takes="table"
    )
    frame = pd.DataFrame({"v": pd.Series([1, 1.0, True, 1, "1"], dtype=object), "w": "a"})
    scored, sent = sent_by(zs.Scorer(model), seen, frame)
    assert scored["prediction"].to_pylist() == ["1 a", "1.0 a", "True a", "1 a", "'1' a"] and len(sent) == 4


@pytest.mark.filterwarnings("ignore:the model is random")
@pytest.mark.parametrize("declared", [True, False])
def test_a_random_model_draws_for_each_row(declared):
    model = zs.Model(lambda x: np.random.default_rng().random(len(x)), deterministic=not declared)
    assert len(set(zs.Scorer(model).predict([1.0] * 20)["prediction"].to_pylist())) == 20
