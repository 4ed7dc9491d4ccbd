"""Checks on the arguments of the built-in steps, which often come from a YAML or JSON file.

A step calls these from ``__post_init__``, with itself and the name of a field. A check raises ``ConfigError``, or
stores the value as a plain Python number or tuple, so that the step can be hashed and written as JSON.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any, NoReturn

from ..core.errors import ConfigError


def refuse(step: Any, name: str, expected: str) -> NoReturn:
    raise ConfigError(f"{type(step).__name__}: {name} must be {expected}, got {getattr(step, name)!r:.80}")


def set_field(step: Any, name: str, value: Any) -> None:
    """Sets a field of the step. A plain assignment would raise, since a step is a frozen dataclass."""
    object.__setattr__(step, name, value)


def _is_integer(value: Any, lowest: int = 1) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= lowest


def check_integer(step: Any, name: str, lowest: int = 1, optional: bool = False) -> None:
    value = getattr(step, name)
    if value is None and optional:
        return
    if not _is_integer(value, lowest):
        refuse(step, name, f"a whole number from {lowest}")
    set_field(step, name, int(value))


def check_choice(step: Any, name: str, choices: Collection[Any]) -> None:
    if getattr(step, name) not in list(choices):
        refuse(step, name, f"one of {', '.join(map(str, choices))}")


def check_size(step: Any, name: str) -> None:
    size = getattr(step, name)
    if isinstance(size, list | tuple) and len(size) == 2 and all(map(_is_integer, size)):
        set_field(step, name, tuple(map(int, size)))
    elif _is_integer(size):
        set_field(step, name, int(size))
    else:
        refuse(step, name, "a positive whole number or (height, width)")


def check_per_channel(step: Any, name: str, channels: int) -> None:
    value = getattr(step, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple) else [value]
    finite = all(isinstance(number, numbers.Real) and math.isfinite(number) for number in values)
    if not finite or len(values) not in (1, channels):
        refuse(step, name, "a number" + f" or {channels} numbers" * (channels > 1))
    set_field(step, name, tuple(map(float, values)) if len(values) > 1 else float(values[0]))
