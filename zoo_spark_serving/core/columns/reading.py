"""Reading a whole Arrow column of tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..tensors import Tensor

Group: TypeAlias = tuple[np.ndarray, Tensor]
"""Row numbers, and those rows' equal-shaped tensors stacked on axis 0."""

Reject: TypeAlias = Callable[[np.ndarray, str], None]
"""Records that these rows are bad, and why. A row may be rejected more than once: the first reason counts."""


def is_list(type: pa.DataType) -> bool:
    return pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type)


def is_text(type: pa.DataType) -> bool:
    return pa.types.is_string(type) or pa.types.is_large_string(type) or str(type) == "string_view"


def is_binary(type: pa.DataType) -> bool:
    checks = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    return any(check(type) for check in checks) or str(type) == "binary_view"


def is_plain_number(type: pa.DataType) -> bool:
    """One that NumPy holds as it is."""
    return pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)


def is_number(type: pa.DataType) -> bool:
    return is_plain_number(type) or pa.types.is_decimal(type)


def leaf_type(type: pa.DataType) -> pa.DataType:
    """Of the values inside any depth of lists."""
    return leaf_type(type.value_type) if is_list(type) else type


def is_nested_tensor(type: pa.DataType) -> bool:
    return any(check(leaf_type(type)) for check in (is_number, is_text, is_binary, pa.types.is_null))


def in_one_piece(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def null_mask(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def lengths_of(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def leaf_values(array: pa.Array) -> np.ndarray:
    """The values, with something of the same type in place of nulls, so that integers stay integers."""
    if pa.types.is_decimal(array.type):
        whole = array.type.scale == 0 and array.type.precision <= 18
        # By way of text, since Arrow's direct cast to a double is not correctly rounded.
        array = array.cast(pa.int64()) if whole else array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    elif is_text(array.type) and not is_valid(array):
        # Spark's strings need not be UTF-8; the cast back finds the row.
        array = array.cast(pa.large_binary())
    if array.null_count and is_number(array.type):
        array = array.fill_null(pa.scalar(np.zeros(1, array.type.to_pandas_dtype())[0], array.type))
    return array.to_numpy(zero_copy_only=False)


def with_nans(array: pa.Array, also_rows: bool = False) -> pa.Array:
    """Null numbers inside its lists as NaN, and with ``also_rows`` those of a column of numbers."""
    if is_list(array.type) and is_number(leaf_type(array.type)):
        items = array.flatten()
        if (filled := with_nans(items, also_rows=True)) is not items:
            offsets = pa.array(np.append(0, np.cumsum(lengths_of(array))))
            return pa.LargeListArray.from_arrays(offsets, filled, mask=array.is_null())
    elif also_rows and array.null_count and is_number(array.type):
        values = leaf_values(array)
        return pa.array(
            np.where(
                null_mask(array), values.dtype.type(np.nan) if values.dtype.kind == "f" else np.nan, values
            )
        )
    return array


def is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def group_equal(keys: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of each distinct row of a matrix."""
    if not len(keys):
        return
    if (keys == keys[0]).all():
        yield np.arange(len(keys))
        return
    order = np.lexsort(keys.T)
    ordered = keys[order]
    yield from np.split(order, np.flatnonzero((ordered[1:] != ordered[:-1]).any(axis=1)) + 1)


def read_nested(column: pa.Array, reject: Reject) -> Iterator[Group]:
    """Read scalars, or lists of any depth, grouped by shape."""
    count = len(column)
    good = np.ones(count, bool)

    def drop(rows: np.ndarray, reason: str) -> None:
        good[rows] = False
        reject(rows, reason)

    sizes: list[np.ndarray] = []
    items = np.ones(count, np.int64)  # how many items of the current level each row has
    level = column
    while True:
        if level.null_count:
            owners = np.searchsorted(np.cumsum(items), np.flatnonzero(null_mask(level)), "right")
            drop(np.unique(owners), "an array with a null element" if sizes else "null")
        if not is_list(level.type):
            break
        size, items = _sizes_at_level(lengths_of(level), items, len(sizes), drop)
        sizes.append(size)
        level = level.flatten()

    values, rows = leaf_values(level), np.flatnonzero(good)
    shapes = np.stack(sizes, axis=1) if sizes else np.empty((count, 0), np.int64)
    starts = np.cumsum(items) - items
    for positions in group_equal(shapes[rows]):
        members = rows[positions]
        picked = values if len(members) == count else _gather(values, starts[members], items[members[0]])
        yield members, picked.reshape(len(members), *shapes[members[0]])


def _gather(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(values, size)[starts] if size else values[:0]


def _sizes_at_level(
    lengths: np.ndarray, items: np.ndarray, axis: int, drop: Reject
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's size on this axis, and how many items it has one level down."""
    if axis == 0:
        return lengths, lengths
    ends = np.cumsum(items)
    size = np.where(items > 0, np.append(lengths, 0)[ends - items], 0)
    odd = np.flatnonzero(lengths != np.repeat(size, items))
    rows, first = np.unique(np.searchsorted(ends, odd, "right"), return_index=True)
    for row, other in zip(rows, lengths[odd[first]], strict=True):
        drop(np.array([row]), f"a ragged array: axis {axis} has lengths {size[row]} and {other}")
    totals = np.append(0, np.cumsum(lengths))
    return size, totals[ends] - totals[ends - items]
