"""Predictions in the type that was settled for their column."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ..errors import InputError
from .reading import is_list, lengths_of
from .structs import fields_of


def as_declared(predictions: pa.Array, declared: pa.DataType) -> pa.Array:
    """Python lists, empty results and rows of a wider dtype give other types. A cast may round a float and no more."""
    try:
        return _converted(predictions, declared)
    except (pa.ArrowException, ValueError):
        raise InputError(
            f"expected a prediction of type {declared}, got {predictions.type}; name a type that holds them all, "
            "with zs.Model(model, output_type=...)"
        ) from None


def _converted(array: pa.Array, type: pa.DataType) -> pa.Array:
    if array.type == type:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), type)
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_map(type) and pa.types.is_struct(array.type):  # Arrow reads dicts as structs.
        entries = (row and [(k, v) for k, v in row.items() if v is not None] for row in array.to_pylist())
        return pa.array(list(entries), type)
    if is_list(type) and is_list(array.type):
        offsets = pa.array(np.append(0, np.cumsum(lengths_of(array))), pa.int32())
        return pa.ListArray.from_arrays(offsets, _converted(array.flatten(), type.value_type), mask=nulls)
    if pa.types.is_struct(type) and pa.types.is_struct(array.type):
        # A key that only some rows have is null in the others, whether or not those share a batch.
        given = fields_of(array)
        if not given.keys() <= {field.name for field in type}:
            raise ValueError("a field would be lost")
        children = [_field(given.get(field.name, pa.nulls(len(array))), field.type) for field in type]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
    if not _same_values(cast := array.cast(type), array):
        raise ValueError("a value would change")
    return cast


def _field(array: pa.Array, type: pa.DataType) -> pa.Array:
    """pandas spells a missing integer, boolean or text as NaN."""
    if pa.types.is_floating(array.type) and not pa.types.is_floating(type):
        array = pa.array(array.to_numpy(zero_copy_only=False), from_pandas=True)
    return _converted(pa.nulls(len(array)) if array.null_count == len(array) else array, type)


def _same_values(cast: pa.Array, original: pa.Array) -> bool:
    if pa.types.is_floating(cast.type) and pa.types.is_floating(original.type):
        return bool(np.array_equal(*(np.isinf(a.to_numpy(zero_copy_only=False)) for a in (cast, original))))
    if pa.types.is_integer(cast.type) and pa.types.is_integer(original.type):
        return True  # Arrow's cast has checked the range
    one, other = cast.to_pylist(), original.to_pylist()
    return bool(one == other) or repr(one) == repr(other)  # NaN equals nothing, but prints the same
