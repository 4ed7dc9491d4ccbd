"""A field's values as a column that feeds a tensor. No value's fate depends on its neighbours."""

from __future__ import annotations

import decimal
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.casting import exact_integers_below
from ...core.columns.writing import nest
from ...core.errors import InputError
from ..columns import Column
from .fields import shown

_INT64 = range(-(2**63), 2**63)


def numbers(values: list[Any], dtype: np.dtype, refuse: Callable[[int, str], None]) -> pa.Array:
    """None becomes NaN. ``refuse`` is told the position of each value that does not fit, and why."""
    if (plain := _plain_numbers(values, dtype)) is not None:
        return pa.array(plain)
    exact = np.zeros(len(values), np.float64 if dtype.kind == "f" else np.int64)
    for position, value in enumerate(values):
        try:
            exact[position] = _exactly(value, dtype)
        except InputError as error:
            refuse(position, str(error))
    return pa.array(exact)


def arrays(values: list[Any], dtype: np.dtype) -> Column:
    """Arrow, where all are equally long lists of plain numbers. Any others are read one by one."""
    if set(map(type, values)) != {list} or len(lengths := set(map(len, values))) > 1:
        return values
    plain = _plain_numbers(list(itertools.chain.from_iterable(values)), dtype)
    return values if plain is None else nest(pa.array(plain), (len(values), *lengths))


def _plain_numbers(values: list[Any], dtype: np.dtype) -> np.ndarray | None:
    """None unless each of them is sure to pass as it is."""
    types = set(map(type, values))
    if not types or not types <= ({int, float} if dtype.kind == "f" else {int}):
        return None
    try:
        array = np.array(values, np.float64 if dtype.kind == "f" else np.int64)
    except OverflowError:
        return None
    may_round = dtype.kind == "f" and int in types and (np.abs(array) >= exact_integers_below(dtype)).any()
    return None if may_round else array


def _exactly(value: Any, dtype: np.dtype) -> float | int:
    if value is None:
        return math.nan if dtype.kind == "f" else 0
    if not isinstance(value, int | float | decimal.Decimal):
        raise InputError(f"expected a number, got {shown(value)}")
    if dtype.kind == "f":
        if not isinstance(value, int) or (value in _INT64 and _survives(value, dtype)):
            return float(value)
    elif not isinstance(value, float) or abs(value) < 2**53:  # A larger float may be a rounded integer.
        whole = int(value)
        if whole == value and whole in _INT64:
            return whole
    raise InputError(f"expected {dtype}, got {value!s:.60}, which would not be cast exactly")


def _survives(value: int, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return float(dtype.type(value)) == value
