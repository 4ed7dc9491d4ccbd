"""Rows that one step refuses are found in bulk. Each must get what the library gives that row alone."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import zoo_spark_serving as zs
from zoo_spark_serving.models.refusals import refused_rows

ROWS = 90


def table(seed):
    random = np.random.default_rng(seed)
    words = {name: random.choice(list("abc"), ROWS).astype(object) for name in ("city", "plan")}
    return pd.DataFrame({"x": random.random(ROWS), "y": random.random(ROWS), **words})


def fitted(*first):
    columns = make_column_transformer((OneHotEncoder(), ["city", "plan"]), (StandardScaler(), ["x", "y"]))
    known = table(0)
    return make_pipeline(*first, columns, LogisticRegression()).fit(known, known.x > 0.5)


def spoilt(**values):
    frame, random = table(1), np.random.default_rng(2)
    for name, choices in values.items():
        rows = np.flatnonzero(random.random(ROWS) < 0.2)
        frame.loc[rows, name] = [choices[at] for at in random.integers(len(choices), size=len(rows))]
    return frame


def without_negatives(frame):
    frame["x"] -= 0.001  # A step may change its input before it raises.
    if (frame.x < -0.5).any():
        raise ValueError(f"an amount of {frame.x.min():.1f}")
    return frame


def filled_from_the_other(frame):
    return frame.assign(x=frame.x.fillna(frame.y))


def alone(model, frame):
    """What the library says of each row by itself: its answer, or the first words of its error."""
    for at in range(len(frame)):
        try:
            yield model.predict_proba(frame.iloc[[at]].copy())[0, 1]
        except ValueError as error:
            yield " ".join(str(error).split())[:60]


CASES = {
    "unknown categories": (fitted, {"city": ["q", "r", "s"], "plan": ["t"]}),
    "several steps refuse": (fitted, {"city": ["q"], "x": [np.nan, np.inf], "y": [np.nan]}),
    "a user's step": (lambda: fitted(FunctionTransformer(without_negatives)), {"x": [-1.0, -2.0]}),
    "a null is bad only beside another": (
        lambda: fitted(FunctionTransformer(filled_from_the_other)), {"x": [np.nan], "y": [np.nan]},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_each_row_gets_its_own_answer_or_error_from_few_calls(case, monkeypatch):
    make, values = CASES[case]
    model, frame, calls = make(), spoilt(**values), []
    scorer = zs.Scorer(zs.Model(model, method="predict_proba"))
    for row, wanted in zip(scorer.predict(frame).to_pylist(), alone(model, frame), strict=True):
        if isinstance(wanted, str):
            assert re.match(
                "the model failed on this row: ValueError: " + re.escape(wanted), row["error"]["message"]
            )
        else:
            assert row["prediction"][1] == pytest.approx(wanted)
    steps = Pipeline._iter
    monkeypatch.setattr(Pipeline, "_iter", lambda *args, **more: calls.append(1) or steps(*args, **more))
    failed = ROWS - scorer.predict(frame)["error"].null_count
    assert failed > 10 and len(calls) <= 25


def search(model, frame):
    with pytest.raises(ValueError) as caught:
        model.predict(frame)
    return refused_rows(caught.value, lambda rows: model.predict(frame.iloc[rows].copy()), len(frame))


def test_no_row_is_blamed_where_a_step_has_moved_the_rows():
    assert search(fitted(), spoilt(city=["q"]))
    assert not search(fitted(FunctionTransformer(lambda frame: frame[::-1])), spoilt(city=["q"]))


def test_no_row_is_blamed_for_what_a_bad_row_has_done_to_it():
    def contagious(frame):
        return frame.assign(city=frame.city.replace("a", "q")) if (frame.city == "q").any() else frame

    frame = table(1)
    frame.loc[5, "city"] = "q"
    assert not search(fitted(FunctionTransformer(contagious)), frame)
