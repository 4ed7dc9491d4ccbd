"""What a loaded model is given, and when it is closed."""

import os

import numpy as np
import pytest

import zoo_spark_serving as zs
from zoo_spark_serving.models.base import KEY_PREFIX, Answer, ModelInfo, Placement
from zoo_spark_serving.models.loaded import Batch, LoadedModel


class Closable:
    """Writes a line to ``log`` each time that it is closed."""

    def __init__(self, log):
        self.log = log

    def describe(self):
        return ModelInfo()

    def load(self, placement):
        return LoadedModel.of(lambda batch: next(iter(batch.values())), on_close=self.note)

    def note(self):
        with open(self.log, "a") as file:
            file.write(f"{os.getpid()}\n")

    @property
    def closed(self):
        return len(self.log.read_text().split()) if self.log.exists() else 0


def test_a_model_in_use_is_closed_afterwards_and_once(tmp_path):
    model = (recipe := Closable(tmp_path / "log")).load(Placement())
    with model.in_use():
        model.close()
        assert recipe.closed == 0
    model.close()
    assert recipe.closed == 1


@pytest.mark.parametrize(
    "compose",
    [
        lambda a, b: zs.Ensemble([a, b]),
        lambda a, b: zs.Shadow(a, b),
        lambda a, b: zs.Split([a, zs.Ensemble([b])], key="k"),
        lambda a, b: zs.PerKey({"a": a, "b": b}, key="k"),
    ],
)
def test_closing_a_composed_model_closes_its_members(tmp_path, compose):
    members = Closable(tmp_path / "a"), Closable(tmp_path / "b")
    model = compose(*members).load(Placement())
    model.answer(Batch({"x": np.ones(2)}, {"k": np.array(["a", "b"], object)}))
    assert [member.closed for member in members] == [0, 0]
    model.close()
    assert [member.closed for member in members] == [1, 1]


def test_a_model_per_key_is_closed_when_another_takes_its_place(tmp_path):
    a, b = Closable(tmp_path / "a"), Closable(tmp_path / "b")
    scorer = zs.Scorer(zs.PerKey({"a": a, "b": b}, key="k", max_loaded=1))
    assert scorer.predict({"x": [1.0, 2.0], "k": ["a", "b"]})["prediction"].to_pylist() == [1, 2]
    assert (a.closed, b.closed) == (1, 0)


class OwnRouter:
    def describe(self):
        return ModelInfo(input_names=("x",), required_inputs=1, key_columns=("sign",))

    def load(self, placement):
        def predict(batch):
            keys = batch[KEY_PREFIX + "sign"]
            return Answer(np.where(keys == "-", -batch["x"], batch["x"]), keys.astype(str).astype(object))

        return predict


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: zs.Ensemble([model, model])])
def test_a_users_own_router_gets_its_keys(wrap):
    table = zs.Scorer(wrap(OwnRouter())).predict({"x": [1.0, 2.0], "sign": ["+", "-"]})
    assert table["prediction"].to_pylist() == [1, -2]
    assert table["model_version"][1].as_py().endswith("-")


def test_a_scorer_inside_a_model_is_not_in_that_models_dry_run():
    inner = zs.Scorer(zs.PerKey({"a": lambda x: x, "b": lambda x: -x}, key="k"))
    seen = []

    def outer(x):
        table = inner.predict({"x": np.ones(len(x)), "k": ["b"] * len(x)})
        seen.extend(table["prediction"].to_pylist())
        return x

    zs.Scorer(outer).predict([1.0])
    assert set(seen) == {-1}


def test_an_input_may_be_named_like_a_key():
    scorer = zs.Scorer(lambda batch: batch["key:a"] - batch["b"])
    assert scorer.predict({"key:a": [5.0], "b": [3.0]})["prediction"].to_pylist() == [2]
