"""Naming the part of an object that cannot be pickled."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

_DEEPEST = 12


def find_culprit(value: Any, pickle: Callable[[Any], object]) -> str | None:
    """Such as "'encoder.table', a DataFrame". ``pickle`` raises on whatever holds it."""
    path: list[str] = []
    seen = {id(value)}
    for _ in range(_DEEPEST):
        parts = ((name, part) for name, part in _parts(value) if id(part) not in seen)
        found = next(((name, part) for name, part in parts if _fails(pickle, part)), None)
        if found is None:
            break
        name, value = found
        path.append(name)
        seen.add(id(value))
        if type(value).__module__.partition(".")[0] in ("pyspark", "py4j"):
            break
    names = [name for name in path if name not in ("", "_modules")]
    return f"{'.'.join(names)!r}, a {type(value).__name__}" if names else None


def _fails(pickle: Callable[[Any], object], value: Any) -> bool:
    with contextlib.suppress(Exception):
        pickle(value)
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Our own wrappers' parts have no name that a user would know."""
    is_ours = type(value).__module__.startswith("zoo_spark_serving")
    if isinstance(value, types.MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # a closure's cell may be empty
            used = inspect.getclosurevars(value)
            yield from {**used.nonlocals, **used.globals}.items()
    elif isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((str(key), part) for key, part in entries)
    else:
        yield from (("" if is_ours else name, part) for name, part in getattr(value, "__dict__", {}).items())
        yield "", type(value)
