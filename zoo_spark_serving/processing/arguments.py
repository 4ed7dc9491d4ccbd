"""Checks on the arguments of steps, which often come from YAML or JSON."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any, NoReturn

from ..core.errors import ConfigError


def refuse(step: Any, name: str, expected: str) -> NoReturn:
    raise ConfigError(f"{type(step).__name__}: {name} must be {expected}, got {getattr(step, name)!r:.80}")


def settle(step: Any, name: str, value: Any) -> None:
    """Replace a field of a frozen step by its checked, hashable form."""
    object.__setattr__(step, name, value)


def is_integer(value: Any, lowest: int = 1) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= lowest


def check_integer(step: Any, name: str, lowest: int = 1, optional: bool = False) -> None:
    value = getattr(step, name)
    if value is None and optional:
        return
    if not is_integer(value, lowest):
        refuse(step, name, f"a whole number from {lowest}")
    settle(step, name, int(value))


def check_choice(step: Any, name: str, choices: Collection[Any]) -> None:
    if getattr(step, name) not in list(choices):
        refuse(step, name, f"one of {', '.join(map(str, choices))}")


def check_size(step: Any, name: str) -> None:
    size = getattr(step, name)
    if isinstance(size, list | tuple) and len(size) == 2 and all(map(is_integer, size)):
        settle(step, name, tuple(map(int, size)))
    elif is_integer(size):
        settle(step, name, int(size))
    else:
        refuse(step, name, "a positive whole number or (height, width)")


def check_per_channel(step: Any, name: str, channels: int) -> None:
    value = getattr(step, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple) else [value]
    finite = all(isinstance(number, numbers.Real) and math.isfinite(number) for number in values)
    if not finite or len(values) not in (1, channels):
        refuse(step, name, "a number" + f" or {channels} numbers" * (channels > 1))
    settle(step, name, tuple(map(float, values)) if len(values) > 1 else float(values[0]))
