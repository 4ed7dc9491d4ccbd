"""What a GPU does with a tolerance. The CPU stands in for the card, and a list of seconds for the clock."""

import numpy as np
import pytest
import torch

import zoo_spark_serving as zs
from tests.engines.test_tolerance import IMAGES, convolutions, eager, errors
from zoo_spark_serving.engines import cuda, on_worker
from zoo_spark_serving.engines.comparing import Allowance
from zoo_spark_serving.engines.on_worker import JudgedOnRows, Round
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.models.kinds.torch.module import TorchModule
from zoo_spark_serving.models.loaded import Batch, LoadedModel
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.scorer import planner_of

ROWS = {"x": np.float32([[1, 2], [4, 3]])}
EXACT = LoadedModel.of(lambda batch: batch["x"] * 2)


@pytest.fixture(autouse=True)
def each_is_faster_than_the_last(monkeypatch):
    seconds = iter(0.5 ** np.arange(99))
    monkeypatch.setattr(on_worker, "_seconds", lambda predict, batch: next(seconds))


def times(factor):
    return lambda: lambda batch: batch["x"] * np.float32(factor)


def factors(judged, count, **options):
    return [round(float(judged.answer(Batch(ROWS, **options)).outputs[0, 0]), 2) for _ in range(count)]


def test_float32_answers_until_the_fastest_candidate_within_the_tolerance_has_passed():
    def broken():
        raise RuntimeError("no compiler")

    candidates = {"near": times(2.01), "nearly": times(2.02), "far": times(3), "broken": broken}
    judged = JudgedOnRows(EXACT, [Round(candidates, rows=4)], Allowance(0.05))
    assert factors(judged, 9, is_dry_run=True) == [2] * 9
    assert factors(judged, 4) == [2, 2, 2.02, 2.02] and judged.running.startswith("nearly")


def test_a_later_round_waits_for_its_time_and_is_judged_against_float32():
    rounds = [
        Round({"a": times(2.08)}, 2),
        Round({"b": times(2.16)}, 2, 1e-9),
        Round({"c": times(2)}, 2, 3600),
    ]
    assert factors(JudgedOnRows(EXACT, rounds, Allowance(0.05)), 5) == [2, 2.08, 2, 2.08, 2.08]


def test_float32_takes_the_batch_on_which_the_candidate_fails():
    def fragile(batch):
        batch["x"] *= np.float32(2.02)
        if len(batch["x"]) == 1:
            raise RuntimeError("the compiled graph does not take one row")
        return batch["x"]

    judged = JudgedOnRows(EXACT, [Round({"fragile": lambda: fragile}, 2)], Allowance(0.05))
    assert factors(judged, 2) == [2, 2.02]
    assert judged.answer(Batch({"x": ROWS["x"][:1]})).outputs.tolist() == [[2, 4]]


@pytest.mark.parametrize("round", [0, pytest.param(1, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_every_candidate_of_a_gpu_gives_the_modules_answers(round):
    module, placement = convolutions(), Placement()
    recipe, wanted = TorchModule(module), eager(module, IMAGES)
    candidates = cuda.rounds_for(recipe, recipe.load(placement), placement)[round].candidates
    assert {name[:4] for name in candidates} == {"TF32", "fp16", "bf16"}
    assert sum("channels-last" in name for name in candidates) == 3
    for name, load in candidates.items():
        got = load()({"input": IMAGES})
        assert got.dtype == np.float32 and errors(got, wanted).max() < 0.05, name
        assert "TF32" in name or errors(got, wanted).max() > 1e-5, name
    assert torch.get_float32_matmul_precision() == "highest"
    assert errors(recipe.load(placement)({"input": IMAGES}), wanted).max() < 1e-6


def test_a_tolerance_reaches_a_device_that_the_driver_does_not_have():
    module = convolutions()
    scorer = zs.Scorer(module, device="cuda", tolerance=0.001, example=IMAGES[0])
    predict = planner_of(scorer).plan(ONE_COLUMN).recipe.load(Placement("cpu:0"))  # Only "cpu" is no device.
    first, second, third = (errors(predict({"input": IMAGES}), eager(module, IMAGES)).max() for _ in range(3))
    assert max(first, second) < 1e-6 and third < 0.002
    assert predict.answer.__self__.running.startswith(("fp16, channels-last", "TF32, channels-last"))


def test_a_compiled_module_is_not_unwrapped_without_a_word():
    with pytest.warns(UserWarning, match="runs without torch.compile"):
        scorer = zs.Scorer(torch.compile(module := convolutions()))
    assert (
        errors(
            np.array(scorer.predict(IMAGES[:2])["prediction"].to_pylist()), eager(module, IMAGES[:2])
        ).max()
        < 1e-6
    )
