"""Reading a whole Arrow column into NumPy arrays, without a loop over its rows and without changing a value.

A column may hold numbers, text, nested arrays, ML vectors, or rows of Spark's ``image`` source. The readers stack
the rows of equal shape into one array, and report each bad row to the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..tensors import SparseTensor, Tensor

Group: TypeAlias = tuple[np.ndarray, Tensor]
"""Row numbers, and those rows' equal-shaped tensors stacked on axis 0."""

Reject: TypeAlias = Callable[[np.ndarray, str], None]
"""Records that these rows are bad, and why. A row may be rejected more than once: the first reason counts."""

_DENSE = 1
"""The value of an ML vector's ``type`` field that marks it as dense."""
_RGB_FROM = {1: [0, 0, 0], 3: [2, 1, 0], 4: [2, 1, 0]}
"""By number of channels, where red, green and blue are. Spark stores an image as grey, BGR or BGRA."""


# Telling Arrow's types apart


def is_list(type: pa.DataType) -> bool:
    return pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type)


def is_text(type: pa.DataType) -> bool:
    return pa.types.is_string(type) or pa.types.is_large_string(type) or str(type) == "string_view"


def is_binary(type: pa.DataType) -> bool:
    checks = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    return any(check(type) for check in checks) or str(type) == "binary_view"


def is_plain_number(type: pa.DataType) -> bool:
    """Whether NumPy has the same type. It has none for decimals."""
    return pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)


def is_number(type: pa.DataType) -> bool:
    return is_plain_number(type) or pa.types.is_decimal(type)


def leaf_type(type: pa.DataType) -> pa.DataType:
    """The type of the values inside any depth of lists."""
    return leaf_type(type.value_type) if is_list(type) else type


def is_nested_tensor(type: pa.DataType) -> bool:
    return any(check(leaf_type(type)) for check in (is_number, is_text, is_binary, pa.types.is_null))


def _has_fields(type: pa.DataType, *names: str) -> bool:
    return pa.types.is_struct(type) and {field.name for field in type}.issuperset(names)


def is_vector(type: pa.DataType) -> bool:
    return _has_fields(type, "type", "size", "indices", "values")


def is_image(type: pa.DataType) -> bool:
    return _has_fields(type, "height", "width", "nChannels", "data")


# The parts of an Arrow array


def in_one_piece(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def null_mask(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def lengths_of(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def leaf_values(array: pa.Array) -> np.ndarray:
    """The values as a NumPy array. Null numbers become 0, so that integers stay integers."""
    if pa.types.is_decimal(array.type):
        whole = array.type.scale == 0 and array.type.precision <= 18
        # By way of text, since Arrow's direct cast to a double is not correctly rounded.
        array = array.cast(pa.int64()) if whole else array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    elif is_text(array.type) and not is_valid(array):
        # Spark's strings need not be valid UTF-8. The later cast back to text finds the row that is not.
        array = array.cast(pa.large_binary())
    if array.null_count and is_number(array.type):
        array = array.fill_null(pa.scalar(np.zeros(1, array.type.to_pandas_dtype())[0], array.type))
    return array.to_numpy(zero_copy_only=False)


def with_nans(array: pa.Array, also_rows: bool = False) -> pa.Array:
    """Replaces the null numbers inside lists by NaN. With ``also_rows``, it does so in a column of numbers too."""
    if is_list(array.type) and is_number(leaf_type(array.type)):
        items = array.flatten()
        if (filled := with_nans(items, also_rows=True)) is not items:
            offsets = pa.array(np.append(0, np.cumsum(lengths_of(array))))
            return pa.LargeListArray.from_arrays(offsets, filled, mask=array.is_null())
    elif also_rows and array.null_count and is_number(array.type):
        values = leaf_values(array)
        nan = values.dtype.type(np.nan) if values.dtype.kind == "f" else np.nan
        return pa.array(np.where(null_mask(array), nan, values))
    return array


def is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def fields_of(column: pa.StructArray) -> dict[str, pa.Array]:
    """A struct's fields by name. Each is null wherever the struct is."""
    return dict(zip((field.name for field in column.type), column.flatten(), strict=True))


def struct_leaves(array: pa.Array, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """Yields each tensor column inside nested structs, with the path of field names that leads to it.

    A list of structs, such as a top-k result, gives one column of lists for each field.
    """
    if pa.types.is_struct(array.type):
        for field, child in fields_of(array).items():
            yield from struct_leaves(child, (*path, field))
    elif is_list(array.type):
        offsets = array.offsets.to_numpy()
        for inner, child in struct_leaves(array.flatten(), path):
            yield inner, pa.ListArray.from_arrays(pa.array(offsets - offsets[0]), child)
    else:
        yield path, array


# Columns of tensors


def read_tensors(column: pa.Array, reject: Reject) -> Iterator[Group]:
    """Reads any column that holds one tensor in each row."""
    if is_vector(column.type):
        return read_vectors(column, reject)
    return _read_images(column, reject) if is_image(column.type) else read_nested(column, reject)


def group_equal(keys: np.ndarray) -> Iterator[np.ndarray]:
    """For each distinct row of the matrix ``keys``, yields the positions at which it occurs."""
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


def read_vectors(column: pa.StructArray, reject: Reject) -> Iterator[Group]:
    """Reads Spark ML vectors. Dense ones become arrays, and sparse ones stay sparse."""
    fields = fields_of(column)
    present = ~null_mask(column)
    reject(np.flatnonzero(~present), "null")
    is_dense = leaf_values(fields["type"]) == _DENSE
    dense, sparse = np.flatnonzero(present & is_dense), np.flatnonzero(present & ~is_dense)
    values = fields["values"] if len(dense) == len(column) else fields["values"].take(dense)
    for rows, tensor in read_nested(values, lambda rows, reason: reject(dense[rows], reason)):
        yield dense[rows], tensor
    sizes = leaf_values(fields["size"])
    for positions in group_equal(sizes[sparse, None]):
        yield _sparse_group(fields, sparse[positions], int(sizes[sparse[positions[0]]]), reject)


def _sparse_group(fields: dict[str, pa.Array], rows: np.ndarray, size: int, reject: Reject) -> Group:
    uneven = lengths_of(fields["indices"].take(rows)) != lengths_of(fields["values"].take(rows))
    reject(rows[uneven], "a sparse vector whose indices and values differ in number")
    rows = rows[~uneven]
    index_lists = fields["indices"].take(rows)
    indices, values = index_lists.flatten(), fields["values"].take(rows).flatten()
    owners, columns = np.repeat(np.arange(len(rows)), lengths_of(index_lists)), leaf_values(indices)
    broken = np.unique(owners[(columns < 0) | (columns >= size) | null_mask(indices) | null_mask(values)])
    reject(rows[broken], f"a sparse vector with a null, or an index outside its size of {size}")
    tensor = SparseTensor(
        np.stack([owners, columns.astype(np.int64)]), leaf_values(values), (len(rows), size)
    )
    kept = np.setdiff1d(np.arange(len(rows)), broken)
    return (rows[kept], tensor[kept]) if len(broken) else (rows, tensor)


def _read_images(column: pa.StructArray, reject: Reject) -> Iterator[Group]:
    """Reads each row as a uint8 array of height, width and RGB."""
    fields = fields_of(column)
    shapes = np.stack([leaf_values(fields[name]) for name in ("height", "width", "nChannels")], axis=1)
    for row, (height, width, channels) in enumerate(shapes.tolist()):
        data = fields["data"][row].as_py()
        if data is None:
            reject(np.array([row]), "null")
        elif min(height, width) < 1 or channels not in _RGB_FROM or len(data) != height * width * channels:
            reject(np.array([row]), "a file that Spark's image source could not decode")
        else:
            pixels = np.frombuffer(data, np.uint8).reshape(1, height, width, channels)
            yield np.array([row]), pixels[..., _RGB_FROM[channels]]


# Casting numbers


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the cast values, and a mask of those that the cast changed, or None if it changed none.

    Rounding a float to a narrower float is not a change. Overflowing to infinity is.
    """
    if values.dtype == dtype:
        return values, None
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        changed = _changed(values, result)
    return result, changed if changed is not None and changed.any() else None


def exact_integers_below(dtype: np.dtype) -> int:
    """Returns the magnitude below which this float type holds every integer exactly.

    A float of that magnitude or more may be an integer that was already rounded.
    """
    return 2 ** (int(np.finfo(dtype).nmant) + 1)


def _changed(values: np.ndarray, result: np.ndarray) -> np.ndarray | None:
    source, target = values.dtype, result.dtype
    if source.kind == "b" or values.size == 0:
        return None
    if source.kind == "f" and target.kind == "f":
        infinite = np.isinf(result)
        return infinite & np.isfinite(values) if infinite.any() else None
    if source.kind == "f":
        return (result != values) | (np.abs(values) >= exact_integers_below(source))
    if target.kind == "f":
        if max(-int(values.min()), int(values.max())) <= exact_integers_below(target):
            return None
        # The first test is for values that round up past the integer type, where casting back is undefined.
        too_large = np.abs(result.astype(np.float64)) >= float(int(np.iinfo(source).max) + 1)
        return too_large | (result.astype(source) != values)
    return (result.astype(source) != values) | ((result < 0) != (values < 0))
