"""Building the candidates, checking them against eager torch, and taking the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from ...errors import ConfigError, MissingExtraError, describe
from ...models.base import Placement, Predict, Recipe
from ...tensors import Tensors
from ..dry_run import DryRun
from ..settings import Settings
from ..signing import Signed
from .guarded_onnx import NotExported
from .trials import deviation, seconds_per_call, trial_batches

log = logging.getLogger("zoo_spark_serving")

TOLERANCE = 1e-4
"""The largest difference from eager torch that counts as agreeing, as a share of the largest output."""

_WORTH_SWITCHING = 1.1


@dataclass(frozen=True)
class Engine:
    recipe: Recipe
    report: str


def choose_engine(recipe: Recipe, settings: Settings, run: DryRun, signed: Signed) -> Engine:
    kind = type(recipe).__name__  # by name, since importing the classes would import torch
    if settings.precision is None and (settings.engine == "torch" or kind == "OnnxModel"):
        return Engine(recipe, {"OnnxModel": "onnx", "FunctionModel": "numpy"}.get(kind, "torch"))
    try:
        engine = _other_than_eager(recipe, settings, run, trial_batches(run, signed))
    except Exception as error:
        if settings.engine != "auto" or settings.precision:
            if isinstance(error, MissingExtraError):
                raise
            asked = f"precision={settings.precision!r}" if settings.precision else "engine='onnx'"
            raise ConfigError(f"{asked} cannot be used for this model: {describe(error)}") from error
        engine = Engine(recipe, f"torch, since ONNX cannot be used: {describe(error)}")
    # A fallback, or results that are less exact, should be seen without setting up logging.
    is_notable = settings.precision or "cannot be used" in engine.report
    log.log(logging.WARNING if is_notable else logging.INFO, "engine: %s", engine.report)
    return engine


def _other_than_eager(recipe: Recipe, settings: Settings, run: DryRun, batches: list[Tensors]) -> Engine:
    from .converting import to_half, to_onnx

    is_half = settings.precision in ("bf16", "fp16")
    candidate: Any = to_half(recipe, settings.precision) if is_half else to_onnx(recipe, batches, settings)
    # On one thread, as in a Spark task, and without the fallback, which would only agree with itself.
    alone = candidate if is_half else dataclasses.replace(candidate, eager=None)
    predict = alone.load(Placement() if is_half else Placement(threads=1))
    worst = deviation(run.predict, predict, batches if is_half else _taken_by_graph(predict, batches))
    name = " ".join(filter(None, ("torch" if is_half else "onnx", settings.precision)))
    measured = f"largest deviation from eager torch {worst:.1e} of the largest output, on made-up inputs"
    if settings.precision:
        return Engine(candidate, f"{name}, {measured}")
    if not worst <= TOLERANCE:
        raise ValueError(f"its outputs disagree: {measured}")
    if settings.engine == "onnx":
        return Engine(candidate, f"{name}, {measured}")
    eager_seconds, onnx_seconds = seconds_per_call([run.predict, predict], batches[0])
    speed = eager_seconds / onnx_seconds
    if speed < _WORTH_SWITCHING:
        return Engine(recipe, f"torch, since ONNX ran at {speed:.2f}x its speed")
    return Engine(candidate, f"{name}, {speed:.2f}x the speed of eager torch, {measured}")


def _taken_by_graph(graph: Predict, batches: list[Tensors]) -> list[Tensors]:
    taken = []
    for batch in batches:
        with contextlib.suppress(NotExported):
            graph(batch)
            taken.append(batch)
    if len(taken) < 2:
        raise ValueError("the exported graph refuses most batch sizes or shapes")
    return taken
