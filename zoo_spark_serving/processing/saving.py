"""Converting the built-in steps to and from the plain data that saved models and job files hold.

That form of a step is called its spec. It is ``{"TopK": {"k": 3}}``, or just ``"Softmax"`` without arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..core.errors import ConfigError, did_you_mean
from .images import CenterCrop, Normalize, PadToSquare, Resize, TorchResize
from .prompt import Prompt
from .scores import Argmax, Probabilities, Select, Sigmoid, Softmax, TopK
from .steps import Step, chain
from .text import Tokenize

STEPS: dict[str, Any] = {
    step.__name__: step
    for step in (
        Resize, CenterCrop, PadToSquare, Normalize, Prompt, Tokenize, Select, Softmax, Sigmoid, Argmax, TopK,
        Probabilities, TorchResize,
    )
}  # fmt: skip


def is_built_in(step: Step) -> bool:
    """Whether the step can be stored as a spec. A user's subclass cannot, since it brings code of its own."""
    return type(step) in STEPS.values()


def spec_of(step: Any) -> dict[str, dict[str, Any]]:
    given = dataclasses.asdict(step)
    if type(step) is CenterCrop and step.rounding == CenterCrop.rounding:
        del given["rounding"]  # Earlier releases do not know this argument, and would refuse the saved model.
    if given.get("classes", ()) is None:  # The same holds for this one.
        del given["classes"]
    return {type(step).__name__: given}


def step_from_spec(spec: Any) -> Step:
    if isinstance(spec, str):
        spec = {spec: None}
    if not isinstance(spec, Mapping) or len(spec) != 1:
        raise ConfigError(f"expected a step such as Softmax or {{TopK: {{k: 3}}}}, got {spec!r:.120}")
    ((name, given),) = spec.items()
    if name not in STEPS:
        raise ConfigError(f"there is no step {name!r}; {did_you_mean(name, STEPS)}")
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name}: expected its arguments by name, got {given!r:.120}")
    fields = {field.name: field for field in dataclasses.fields(STEPS[name])}
    for key in given:
        if key not in fields:
            raise ConfigError(f"{name} has no argument {key!r}; {did_you_mean(key, fields)}")
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in given:
            raise ConfigError(f"{name} needs the argument {key!r}")
    return STEPS[name](**given)


def steps_from_spec(specs: Any) -> Step | None:
    """Makes one step from a spec or from a list of specs, since a job file may give either."""
    return chain([step_from_spec(spec) for spec in (specs if isinstance(specs, list) else [specs])])
