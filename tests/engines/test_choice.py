"""Another engine may be faster than eager torch, but never different from it."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

import zoo_spark_serving as zs
from tests.nets import Recommender, Touchy, assert_close, messages, mlp, plain
from zoo_spark_serving.engines import choice
from zoo_spark_serving.engines.onnx import guarded as guarded_onnx

X = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)


@pytest.fixture
def eager_loads(monkeypatch):
    loads, unpickle = [], guarded_onnx.unpickle
    monkeypatch.setattr(guarded_onnx, "unpickle", lambda data: loads.append(1) or unpickle(data))
    return loads


def test_onnx_alone_scores_ordinary_rows_and_torch_takes_nan(eager_loads):
    model = mlp()
    scorer = zs.Scorer(model, engine="onnx")
    for rows in (X, X[:1]):
        assert_close(scorer.predict(rows)["prediction"].to_pylist(), [plain(model, row) for row in rows])
    assert "engine='onnx" in repr(scorer) and not eager_loads
    assert np.isnan(scorer.predict(X[:1] * np.nan)["prediction"][0].as_py()).all()


@pytest.mark.long
def test_free_axes_nested_outputs_and_bad_ids_fare_as_in_torch(eager_loads):
    class Nested(Recommender):
        def forward(self, ids, numbers):
            scores = super().forward(ids, numbers)
            return {"scores": scores, "best": (scores.argmax(1), scores.amax(1))}

    rows = [{"ids": ids, "numbers": [0.5, 1.0]} for ids in ([1, 2], [3], [4] * 50, [-1, 2], [10, 2])]
    onnx, eager = (zs.Scorer(Nested(), engine=engine, example=rows[0]) for engine in ("onnx", "torch"))
    got, expected = (scorer.predict(rows[:3])["prediction"].to_pylist() for scorer in (onnx, eager))
    assert_close([row["scores"] for row in got], [row["scores"] for row in expected])
    assert [row["best"]["0"] for row in got] == [row["best"]["0"] for row in expected] and not eager_loads
    assert messages(onnx.predict(rows)) == messages(eager.predict(rows))
    assert all("out of range" in message for message in messages(onnx.predict(rows))[3:])


def test_a_branch_on_the_shape_is_not_frozen_into_the_graph():
    class Branching(nn.Module):
        def forward(self, x):
            return x.sum(1) * (2 if x.shape[1] > 100 else 1) + (10 if x.shape[1] % 11 == 0 else 0)

    scorer = zs.Scorer(Branching(), engine="onnx", example=[1.0, 1.0])
    assert scorer.predict([[1.0] * n for n in (3, 11, 101)])["prediction"].to_pylist() == [3, 21, 202]


def test_a_failed_export_is_an_error_for_onnx_and_a_reported_fallback_for_auto(caplog):
    with pytest.raises(zs.ConfigError, match="engine='onnx' cannot be used"):
        zs.Scorer(lambda x: x, engine="onnx").predict(X)
    assert zs.Scorer(Touchy(), engine="auto").predict([[1.0], [13.0]])["prediction"].to_pylist() == [
        [2.0],
        None,
    ]
    assert "engine: torch, since ONNX cannot be used" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(("seconds", "chosen"), [([2, 1], "engine: onnx, 2.00x"), ([1, 2], "engine: torch")])
def test_auto_takes_the_faster(monkeypatch, caplog, seconds, chosen):
    measure = choice.seconds_per_call
    monkeypatch.setattr(choice, "seconds_per_call", lambda *args: min(measure(*args)) > 0 and seconds)
    caplog.set_level(logging.INFO, "zoo_spark_serving")
    model = mlp()
    program = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_close(
        zs.Scorer(program, engine="auto").predict(X)["prediction"].to_pylist(), [plain(model, x) for x in X]
    )
    assert chosen in caplog.text


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
def test_lower_precision_is_close_and_reports_its_deviation(caplog, precision):
    model = mlp()
    table = zs.Scorer(model, precision=precision).predict(X)
    difference = np.abs(np.array(table["prediction"].to_pylist()) - [plain(model, row) for row in X]).max()
    assert 1e-6 < difference < 0.05
    assert f"{precision}, largest deviation" in caplog.text
    assert table["model_version"][0].as_py().endswith(precision)
