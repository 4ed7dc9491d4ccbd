"""Casting a batch to an input's dtype, and naming the instances that the cast would change."""

from __future__ import annotations

import numpy as np

from ..core.columns.casting import cast_numbers
from ..core.errors import InputError
from ..core.tensors import BYTES, STRING, SparseTensor, Tensor, dtype_of

Refusals = dict[int, str]
"""The reason for each refused position on axis 0."""


def cast_tensor(tensor: Tensor, dtype: str, name: str) -> tuple[Tensor, Refusals]:
    given = dtype_of(tensor)
    if {given, dtype} & {STRING, BYTES}:
        return (tensor, {}) if given == dtype else _cast_text(tensor, given, dtype, name)
    if isinstance(tensor, SparseTensor):
        values, refused = _cast_values(tensor.values, dtype, name, tensor.indices[0])
        cast = SparseTensor(tensor.indices, values, tensor.shape)
        return cast, _overflowing_sums(cast, name) | refused
    return _cast_values(tensor, dtype, name, None)


def _cast_values(
    values: np.ndarray, dtype: str, name: str, owners: np.ndarray | None
) -> tuple[np.ndarray, Refusals]:
    """``owners`` gives each value's instance, where axis 0 does not."""
    if values.dtype.name == dtype:
        return values, {}
    result, changed = cast_numbers(values, np.dtype(dtype))
    refused: Refusals = {}
    if changed is not None:
        where = np.flatnonzero(changed)
        owners = where // (values.size // len(np.atleast_1d(values))) if owners is None else owners[where]
        for owner, first in zip(*np.unique(owners, return_index=True), strict=True):
            refused[int(owner)] = (
                f"input {name!r}: expected {dtype}, got the {values.dtype.name} value "
                f"{values.flat[where[first]].item()!r}, which would not be cast exactly"
            )
    return result, refused


def _overflowing_sums(tensor: SparseTensor, name: str) -> Refusals:
    """Entries at one index add up, and their sum may not fit where each of them does."""
    dtype, values = tensor.dtype, tensor.values
    if dtype.kind == "b":
        return {}
    low, high = (limit := np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min, limit.max
    finite = np.isfinite(values)
    with np.errstate(over="ignore"):
        if np.abs(values[finite], dtype=np.float64).sum() < float(high):
            return {}
    cells, cell_of = np.unique(tensor.indices[:, finite], axis=1, return_inverse=True)
    sums = np.zeros(cells.shape[1], object)  # Python's integers do not wrap
    np.add.at(sums, cell_of.reshape(-1), values[finite].astype(object))
    fits = (float(low), float(high)) if dtype.kind == "f" else (low, high)
    message = f"input {name!r}: expected {dtype}, got sparse entries at one index that add up to "
    totals = zip(cells[0].tolist(), sums, strict=True)
    return {owner: f"{message}{total}" for owner, total in totals if not fits[0] <= total <= fits[1]}


def _cast_text(tensor: Tensor, given: str, dtype: str, name: str) -> tuple[Tensor, Refusals]:
    if isinstance(tensor, np.ndarray) and not tensor.size:
        return np.empty(tensor.shape, object if dtype in (STRING, BYTES) else dtype), {}
    if isinstance(tensor, SparseTensor) or {given, dtype} != {STRING, BYTES}:
        raise InputError(f"input {name!r}: expected {dtype}, got {given}")
    result, refused = np.empty(tensor.shape, object), {}
    for where, value in np.ndenumerate(tensor):
        try:
            result[where] = value.encode() if dtype == BYTES else value.decode()
        except UnicodeError:
            refused[where[0]] = f"input {name!r}: expected {dtype}, got a value that is not valid UTF-8"
    return result, refused
