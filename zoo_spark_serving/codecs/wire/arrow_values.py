"""Validated Arrow arrays as tensors, and back."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from ...core.columns.reading import is_list, is_plain_number
from ...core.errors import DecodeError
from ..base import Cells
from ..reading import Budget, objects
from ..writing import holds_bytes

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def to_tensor(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    """Axis 0 is the rows, and each level of lists adds an axis."""
    shape = [len(array)]
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _fixed_shape_tensor(array, what, budget)
    while is_list(array.type):
        _refuse_nulls(array, what)
        shape.append(_list_length(array, what))
        budget.limits.check_shape(shape, what)
        array = array.flatten()
    budget.spend(shape, what)
    return _values(array, what, budget).reshape(shape)


def from_tensor(tensor: np.ndarray) -> pa.Array:
    """The inverse of ``to_tensor``."""
    kind = (pa.binary() if holds_bytes(tensor) else pa.string()) if tensor.dtype == object else None
    flat = tensor.reshape(-1)
    array = pa.array(
        np.ma.getdata(flat), kind, mask=np.ma.getmaskarray(flat) if np.ma.is_masked(flat) else None
    )
    for axis in range(tensor.ndim - 1, 0, -1):
        rows, size = math.prod(tensor.shape[:axis]), tensor.shape[axis]
        array = pa.Array.from_buffers(pa.list_(array.type, size), rows, [None], children=[array])
    return array


def _list_length(array: pa.Array, what: str) -> int:
    if pa.types.is_fixed_size_list(array.type):
        return array.type.list_size
    lengths = np.diff(array.offsets.to_numpy()) if len(array) else np.zeros(1, int)
    if (other := lengths[lengths != lengths[0]]).size:
        raise DecodeError(f"{what} is ragged: rows of length {lengths[0]} and {other[0]}")
    return int(lengths[0])


def _values(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    kind = array.type
    if budget.cells is Cells.AS_THEY_ARE and _is_no_tensor(array):
        return _cells(array, what, budget)
    _refuse_nulls(array, what)
    if is_plain_number(kind):
        return np.array(array.to_numpy(zero_copy_only=False))
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary, what, budget)[array.indices.to_numpy()]
    if str(kind) in ("string_view", "binary_view"):
        if len(array):  # Many views may show the same bytes.
            lengths = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))[::4]
            budget.expand(int(lengths.sum(dtype=np.int64)), what)
    elif kind not in _TEXT_TYPES and not pa.types.is_fixed_size_binary(kind):
        raise DecodeError(f"{what} has Arrow type {kind}; expected numbers, strings or lists of them")
    return objects(array.to_pylist())


def _is_no_tensor(array: pa.Array) -> bool:
    return bool(array.null_count) or pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type)


def _cells(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    """A table's column, with None for null."""
    budget.expand(8 * len(array), what)
    if not array.null_count:
        return objects(array.to_pylist())
    cells = np.full(len(array), None, object)
    if array.null_count < len(array):
        if str(array.type).endswith("_view"):  # pyarrow cannot filter these.
            _refuse_nulls(array, what)
        cells[array.is_valid().to_numpy(zero_copy_only=False)] = _values(array.drop_null(), what, budget)
    return cells


def _fixed_shape_tensor(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    shape = [len(array), *array.type.shape]
    budget.limits.check_shape(shape, what)
    flat = to_tensor(array.storage, what, budget)
    order = array.type.permutation or range(len(shape) - 1)
    if flat.size != math.prod(shape) or sorted(order) != list(range(len(shape) - 1)):
        raise DecodeError(f"{what} has a tensor type that does not fit its values")
    return np.ascontiguousarray(flat.reshape(shape).transpose(0, *(axis + 1 for axis in order)))


def _refuse_nulls(array: pa.Array, what: str) -> None:
    if array.null_count:
        raise DecodeError(f"{what} holds {array.null_count} null(s); a tensor has none")
