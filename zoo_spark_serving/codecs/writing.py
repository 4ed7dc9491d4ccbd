"""Helpers that every format uses to write a request or a reply.

They raise ``InputError`` for a tensor that the format cannot hold.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.columns.reading import cast_numbers
from ..core.errors import InputError
from ..core.tensors import show_shape
from .base import Answer

Arrays = Mapping[str, np.ndarray]


def as_array(value: Any) -> np.ndarray:
    """Gives an array of numbers in native byte order, or an ``object`` array of strings or of bytes."""
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind in "OUST":
        array = array.astype(object)
        if any(all(isinstance(item, kind) for item in array.flat) for kind in (str, bytes)):
            return array
    raise InputError(f"a tensor must hold numbers, booleans, strings or bytes, got dtype {array.dtype}")


def is_unnamed(tensors: Mapping[str, Any]) -> bool:
    return list(tensors) == [str(position) for position in range(len(tensors))]


def holds_bytes(array: np.ndarray) -> bool:
    items = np.ma.compressed(array) if isinstance(array, np.ma.MaskedArray) else array
    return array.dtype == object and items.size > 0 and isinstance(items.flat[0], bytes)


def only(tensors: Arrays, format_name: str) -> np.ndarray:
    if len(tensors) != 1:
        raise InputError(f"{format_name} holds one tensor, got {len(tensors)}: {', '.join(tensors)}")
    return next(iter(tensors.values()))


def little_endian(array: np.ndarray) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def items_as_bytes(array: np.ndarray) -> list[bytes]:
    return [item.encode() if isinstance(item, str) else item for item in array.flat]


def fits_float(array: np.ndarray, dtype: type) -> bool:
    """Whether the values are numbers, and a cast to the float type ``dtype`` would change no integer among them."""
    if array.dtype.kind in "iu":
        return cast_numbers(array, np.dtype(dtype))[1] is None
    return array.dtype.kind in "bf"


def as_float32(array: np.ndarray) -> np.ndarray:
    return cast_numbers(array, np.dtype(np.float32))[0]


def instances_of(answer: Answer, holds_nulls: bool = False) -> list[dict[str, np.ndarray]]:
    """Gives each instance's outputs as arrays, with dates as text.

    If the format ``holds_nulls``, an output with nulls stays a masked array. If not, a null float becomes NaN.
    """
    return [
        {name: _output(name, value, holds_nulls) for name, value in each.items()}
        for each in answer.outputs or []
    ]


def _output(name: str, value: Any, holds_nulls: bool) -> np.ndarray:
    if not isinstance(value, np.ma.MaskedArray):
        return as_array(_times_as_text(np.asarray(value)) if isinstance(value, np.ndarray) else value)
    if holds_nulls:
        return np.ma.array(_times_as_text(value.data), mask=value.mask)
    if value.dtype.kind != "f":
        raise InputError(f"output {name!r} holds a null, which this format has no way to write")
    return value.filled(np.nan)


def _times_as_text(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.datetime_as_string(array)).astype(object) if array.dtype.kind == "M" else array


def map_objects(array: np.ndarray, convert: Callable[[Any], Any]) -> np.ndarray:
    """Converts each string or bytes value of the array. Numbers and nulls stay as they are."""
    if array.dtype != object:
        return array
    converted = array.copy()
    items = np.ma.getdata(converted).reshape(-1)
    items[:] = [item if item is None else convert(item) for item in items]
    return converted


def by_output(instances: Sequence[Arrays]) -> dict[str, list[np.ndarray]]:
    return {name: [each[name] for each in instances] for name in (instances[0] if instances else ())}


def stacked(instances: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """Joins the instances of each output along a new axis 0."""
    columns = by_output(instances)
    for name, parts in columns.items():
        if other := next((part.shape for part in parts if part.shape != parts[0].shape), None):
            raise InputError(
                f"output {name!r} has shapes {show_shape(parts[0].shape)} and {show_shape(other)} in one "
                "request, but this format needs one shape; use reply='tf-serving'"
            )
    return {name: stack(parts) for name, parts in columns.items()}


def stack(parts: list[np.ndarray]) -> np.ndarray:
    return np.ma.stack(parts) if np.ma.MaskedArray in map(type, parts) else np.stack(parts)


def is_single(answer: Answer) -> bool:
    """Whether the reply to a ``bare_request`` has no batch axis. ``answer.context`` is True if the request had one."""
    return len(answer.outputs or []) == 1 and answer.context is not True


def bare_outputs(answer: Answer) -> dict[str, np.ndarray]:
    """Gives the tensors of the reply to a ``bare_request``."""
    instances = instances_of(answer)
    if not instances:
        return {"0": np.empty(0, np.float32)}
    return instances[0] if is_single(answer) else stacked(instances)
