"""Taking the engine that was asked for, or the fastest that agrees with eager torch."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import ConfigError, MissingExtraError, describe
from ..models.base import Predict, Recipe
from ..tensors import Tensors
from .base import Engine, Trials, Verified, copied, resized
from .half_precision import HalfPrecision
from .onnx import OnnxRuntime

log = logging.getLogger("zoo_spark_serving")

ENGINES: tuple[Engine, ...] = (OnnxRuntime(), HalfPrecision())

_WORTH_SWITCHING = 1.1
_COARSE_SECONDS = 0.02


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    report: str
    speed: float = 1.0
    """As a multiple of eager torch's, where it was timed."""
    is_notable: bool = False
    """A fallback, or less exact results, which should be seen without setting up logging."""


def choose_engine(
    recipe: Recipe, name: str, precision: str | None, make_trials: Callable[[], Trials]
) -> Choice:
    """``name`` and ``precision`` are the Scorer's settings."""
    own, make_trials = getattr(recipe, "runs_on", "torch"), functools.cache(make_trials)
    able = [
        engine for engine in ENGINES if precision in engine.precisions and (precision or engine.name != own)
    ]
    named = [engine for engine in able if engine.name == name]
    if named or precision:
        choice = _as_asked((named or able)[0], recipe, precision, make_trials)
    elif able and name == "auto" and own in ("torch", "numpy"):
        choice = max(
            (_if_faster(engine, recipe, make_trials) for engine in able), key=lambda each: each.speed
        )
    else:
        return Choice(recipe, own)
    log.log(logging.WARNING if choice.is_notable else logging.INFO, "engine: %s", choice.report)
    return choice


def _verified(
    engine: Engine, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool
) -> Verified:
    return engine.verify(engine.convert(recipe, trials, precision, cpu_only), trials, precision)


def _as_asked(
    engine: Engine, recipe: Recipe, precision: str | None, make_trials: Callable[[], Trials]
) -> Choice:
    try:
        verified = _verified(engine, recipe, make_trials(), precision, cpu_only=False)
    except MissingExtraError:
        raise
    except Exception as error:
        asked = f"precision={precision!r}" if precision else f"engine={engine.name!r}"
        raise ConfigError(f"{asked} cannot be used for this model: {describe(error)}") from error
    label = f"{engine.name} {precision}" if precision else engine.name
    return Choice(verified.recipe, f"{label}, {verified.measured}", is_notable=bool(precision))


def _if_faster(engine: Engine, recipe: Recipe, make_trials: Callable[[], Trials]) -> Choice:
    try:
        verified = _verified(engine, recipe, trials := make_trials(), None, cpu_only=True)
        if not verified.takes_most_rows:
            return Choice(recipe, f"torch, since {engine.title} would hand most of the rows back to it")
        eager, other = seconds_per_call(
            [trials.eager, verified.alone], resized(verified.batch, trials.usual_rows)
        )
        speed = eager / other
    except Exception as error:
        return Choice(
            recipe, f"torch, since {engine.title} cannot be used: {describe(error)}", is_notable=True
        )
    if speed < _WORTH_SWITCHING:
        return Choice(recipe, f"torch, since {engine.title} ran at {speed:.2f}x its speed")
    return Choice(
        verified.recipe, f"{engine.name}, {speed:.2f}x the speed of eager torch, {verified.measured}", speed
    )


def seconds_per_call(predicts: Sequence[Predict], batch: Tensors) -> list[float]:
    import torch

    def once(predict: Predict) -> float:
        copy, started, cpu_started = copied(batch), time.perf_counter(), time.thread_time()
        predict(copy)
        # A busy driver would decide by chance on the wall clock. The thread's own can be coarse.
        cpu_seconds = time.thread_time() - cpu_started
        return cpu_seconds if cpu_seconds > _COARSE_SECONDS else time.perf_counter() - started

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [min(times) for times in zip(*([once(p) for p in predicts] for _ in range(3)), strict=True)]
    finally:
        torch.set_num_threads(threads)
