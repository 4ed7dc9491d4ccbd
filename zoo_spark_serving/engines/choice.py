"""Choosing what runs a model: the engine that the user named, or the fastest one that agrees with eager torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from ..checks.probes import resized
from ..core.errors import ConfigError, MissingExtraError, describe, reraised
from ..models.base import KeptChoice, Recipe
from .base import Choice, Engine, Trials
from .comparing import WORTH_SWITCHING, Allowance, seconds_per_call
from .half_precision import HalfPrecision
from .onnx import OnnxRuntime, OpenVino
from .tolerance import FEWEST_ROWS, ToleranceSearch, WithinTolerance, as_kept, has_enough_rows

log = logging.getLogger("zoo_spark_serving")

ENGINES: tuple[Engine, ...] = (OnnxRuntime(), HalfPrecision(), OpenVino())

MakeTrials = Callable[[], Trials]
"""Trials take many calls of the model, so they are made only when an engine needs them."""


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """What the user has asked for."""

    name: str
    precision: str | None = None
    allowance: Allowance | None = None
    is_for_a_gpu: bool = False
    """The job must run on a GPU, so a tolerance need not make a choice for a CPU."""
    kept: KeptChoice | None = None
    """What this tolerance chose for the Scorer that saved the model."""


def choose_engine(recipe: Recipe, options: EngineOptions, make_trials: MakeTrials) -> Choice:
    """Chooses what runs the model, and logs any choice but the model's own engine."""
    choice = _choice(options, recipe, make_trials)
    if choice.report != getattr(recipe, "runs_on", "torch"):
        log.log(logging.WARNING if choice.is_notable else logging.INFO, "engine: %s", choice.report)
    return choice


def _choice(options: EngineOptions, recipe: Recipe, make_trials: MakeTrials) -> Choice:
    own, make_trials = getattr(recipe, "runs_on", "torch"), functools.cache(make_trials)
    name, precision = options.name, options.precision
    if name == "torch" and not (precision or options.allowance):
        return Choice(recipe, own)
    # A composed model makes this same choice for each of its torch members.
    for_member = functools.partial(_choice, dataclasses.replace(options, kept=None))
    if hasattr(recipe, "with_engines") and (choice := recipe.with_engines(for_member, make_trials)):
        return choice
    if options.allowance and own != "torch":
        return Choice(
            recipe, f"{own}, since a tolerance changes the engine only of a torch model", is_notable=True
        )
    if options.allowance:
        choice = _within_tolerance(options, options.allowance, recipe, make_trials)
        return dataclasses.replace(choice, recipe=WithinTolerance(choice.recipe, options.allowance))
    able = [each for each in ENGINES if precision in each.precisions and (precision or each.name != own)]
    named = [each for each in able if each.name == name]
    if named or precision:
        return _as_asked((named or able)[0], recipe, precision, make_trials)
    if name == "auto" and own in ("torch", "numpy"):
        # In float32, OpenVINO is about as fast as ONNX Runtime, so it is not worth a second comparison.
        choices = (_if_faster(each, recipe, make_trials) for each in able if not isinstance(each, OpenVino))
        return max(choices, key=lambda each: each.speed)
    return Choice(recipe, own)


def _within_tolerance(
    options: EngineOptions, allowance: Allowance, recipe: Recipe, make_trials: MakeTrials
) -> Choice:
    """The choice for a CPU."""
    if options.is_for_a_gpu or options.name == "torch":
        return Choice(
            recipe, "torch, in a precision that each GPU chooses on its first rows", is_notable=True
        )
    engines = [
        each for each in ENGINES if isinstance(each, OnnxRuntime) and options.name in ("auto", each.name)
    ]
    if options.kept and options.kept.engine:
        try:
            return as_kept(options.kept, engines, recipe, make_trials(), allowance)
        except Exception as error:  # Exporters raise anything, and the choice can be made anew.
            log.warning(
                "the saved choice of %s cannot be used here: %s", options.kept.engine, describe(error)
            )
    with contextlib.suppress(ValueError):  # If no trials can be made, the choice below reports why.
        if has_enough_rows(trials := make_trials()):
            return ToleranceSearch(recipe, trials, allowance).best(engines)
    exact = _choice(EngineOptions(options.name), recipe, make_trials)
    why = f"a tolerance is judged on {FEWEST_ROWS} or more of a job's rows"
    report = f"{exact.report}. It stays float32 on a CPU, since {why}"
    return dataclasses.replace(exact, report=report, is_notable=True, wants_rows=True)


def _as_asked(engine: Engine, recipe: Recipe, precision: str | None, make_trials: MakeTrials) -> Choice:
    asked = f"precision={precision!r}" if precision else f"engine={engine.name!r}"
    with reraised(ConfigError, f"{asked} cannot be used for this model", unless=MissingExtraError):
        trials = make_trials()
        verified = engine.verify(engine.convert(recipe, trials, precision, cpu_only=False), trials, precision)
    label = f"{engine.name} {precision}" if precision else engine.name
    return Choice(verified.recipe, f"{label}, {verified.measured}", is_notable=bool(precision))


def _if_faster(engine: Engine, recipe: Recipe, make_trials: MakeTrials) -> Choice:
    try:
        trials = make_trials()
        verified = engine.verify(engine.convert(recipe, trials, None, cpu_only=True), trials, None)
        if not verified.takes_most_rows:
            return Choice(recipe, f"torch, since {engine.title} would hand most of the rows back to it")
        batch = resized(verified.batch, trials.usual_rows)
        eager, other = seconds_per_call([trials.eager, verified.alone], batch)
        speed = eager / other
    except Exception as error:  # Exporters raise anything, and the model can always stay on torch.
        return Choice(
            recipe, f"torch, since {engine.title} cannot be used: {describe(error)}", is_notable=True
        )
    if speed < WORTH_SWITCHING:
        return Choice(recipe, f"torch, since {engine.title} ran at {speed:.2f}x its speed")
    report = f"{engine.name}, {speed:.2f}x the speed of eager torch, {verified.measured}"
    return Choice(verified.recipe, report, speed)
