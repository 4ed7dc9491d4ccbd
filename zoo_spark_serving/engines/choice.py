"""Taking the engine that was asked for, or the fastest that agrees with eager torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from ..checks.probes import resized
from ..core.errors import ConfigError, MissingExtraError, describe
from ..models.base import Recipe
from .base import Choice, Engine, Trials, Verified
from .half_precision import HalfPrecision
from .onnx import OnnxRuntime
from .openvino import OpenVino
from .timing import WORTH_SWITCHING, seconds_per_call
from .tolerance.search import FEWEST_ROWS, Search, has_enough_rows

log = logging.getLogger("zoo_spark_serving")

ENGINES: tuple[Engine, ...] = (OnnxRuntime(), HalfPrecision(), OpenVino())


def choose_engine(
    recipe: Recipe,
    name: str,
    precision: str | None,
    tolerance: float | None,
    make_trials: Callable[[], Trials],
) -> Choice:
    """``name``, ``precision`` and ``tolerance`` are the Scorer's settings."""
    choice = _choice(name, precision, tolerance, recipe, make_trials)
    if choice.report != getattr(recipe, "runs_on", "torch"):
        log.log(logging.WARNING if choice.is_notable else logging.INFO, "engine: %s", choice.report)
    return choice


def _choice(
    name: str,
    precision: str | None,
    tolerance: float | None,
    recipe: Recipe,
    make_trials: Callable[[], Trials],
) -> Choice:
    own, make_trials = getattr(recipe, "runs_on", "torch"), functools.cache(make_trials)
    if name == "torch" and not precision:
        return Choice(recipe, own)
    for_members = functools.partial(_choice, name, precision, tolerance)
    if hasattr(recipe, "with_engines") and (choice := recipe.with_engines(for_members, make_trials)):
        return choice
    if tolerance is not None:
        return _within(tolerance, name, recipe, make_trials)
    able = [
        engine for engine in ENGINES if precision in engine.precisions and (precision or engine.name != own)
    ]
    named = [engine for engine in able if engine.name == name]
    if named or precision:
        return _as_asked((named or able)[0], recipe, precision, make_trials)
    tried = [engine for engine in able if not getattr(engine, "only_with_tolerance", False)]
    if tried and name == "auto" and own in ("torch", "numpy"):
        return max((_if_faster(engine, recipe, make_trials) for engine in tried), key=lambda each: each.speed)
    return Choice(recipe, own)


def _within(tolerance: float, name: str, recipe: Recipe, make_trials: Callable[[], Trials]) -> Choice:
    if (own := getattr(recipe, "runs_on", "torch")) != "torch":
        return Choice(recipe, f"{own}, since a tolerance applies only to torch models", is_notable=True)
    with contextlib.suppress(ValueError):  # Without trials, the plain choice says why.
        if has_enough_rows(trials := make_trials()):
            engines = [
                each for each in ENGINES if isinstance(each, OnnxRuntime) and name in ("auto", each.name)
            ]
            return Search(recipe, trials, tolerance).best(engines)
    exact = _choice(name, None, None, recipe, make_trials)
    report = f"{exact.report}. It stays float32, since a tolerance is judged on {FEWEST_ROWS} or more of a job's rows"
    return dataclasses.replace(exact, report=report, is_notable=True, wants_rows=True)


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
    if speed < WORTH_SWITCHING:
        return Choice(recipe, f"torch, since {engine.title} ran at {speed:.2f}x its speed")
    return Choice(
        verified.recipe, f"{engine.name}, {speed:.2f}x the speed of eager torch, {verified.measured}", speed
    )
