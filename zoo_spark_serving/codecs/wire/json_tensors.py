"""Turning parsed JSON values into tensors, for all the JSON formats.

A value that NumPy would change in silence, such as a large integer among floats, is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from ...core.columns.reading import cast_numbers
from ...core.errors import DecodeError
from ...core.tensors import Tensor, Tensors
from ..base import Cells
from ..reading import Budget, checked_shape, label, objects, show, sparse
from ..writing import is_unnamed
from . import b64

_EXACT_IN_FLOAT64 = 2**53
_KIND_NAMES = {
    int: "numbers", float: "numbers", bool: "booleans", str: "strings", dict: "objects", list: "lists",
    type(None): "null",
}  # fmt: skip


def expect(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}[kind]
        raise DecodeError(f"{what} must be {wanted}, found {'nothing' if value is None else show(value)}")
    return value


def is_b64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and "b64" in value


def is_sparse(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"shape", "data", "indices"}


def named_tensors(value: Any, budget: Budget) -> Tensors:
    """Reads an object with a tensor under each name. Any other value is one tensor, called "0"."""
    if type(value) is not dict or is_b64(value) or is_sparse(value):
        value = {"0": value}
    if not value:
        raise DecodeError("the JSON object is empty; expected an entry for each input")
    return {name: tensor(item, label(name), budget) for name, item in value.items()}


def tensor(value: Any, what: str, budget: Budget) -> Tensor:
    return _sparse(value, what, budget) if is_sparse(value) else dense(value, what, budget)


def dense(value: Any, what: str, budget: Budget) -> np.ndarray:
    """Reads nested lists without a declared type. Numbers are int64 if all are integers, and else float64."""
    if budget.cells is Cells.AS_THEY_ARE:
        return _as_they_are(value, what, budget)
    return _of_one_type(value, what, budget)


def _of_one_type(value: Any, what: str, budget: Budget) -> np.ndarray:
    items, kinds, shape = _flatten_numbers(value, what, budget)
    if kinds == {int}:
        return _integers(items, kinds, "int64", what).reshape(shape)
    if kinds <= {int, float}:
        return _floats(items, kinds, what).reshape(shape)
    if kinds == {bool}:
        return np.array(items, bool).reshape(shape)
    if kinds == {str}:
        return objects(items, shape)
    if dict in kinds and all(type(item) is str or is_b64(item) for item in items):
        return objects([_bytes(item, what) for item in items], shape)
    raise DecodeError(_wrong_items(items, kinds, what))


def typed(value: Any, dtype: str, what: str, budget: Budget) -> np.ndarray:
    """Reads numbers or booleans as the dtype that the request declares, and refuses any that do not fit it."""
    kind = np.dtype(dtype).kind
    if kind != "f" and budget.cells is Cells.AS_THEY_ARE and type(None) in flatten(value, what)[1]:
        return _typed_with_nulls(value, dtype, what, budget)
    items, kinds, shape = _flatten_numbers(value, what, budget)
    if kind == "f" and kinds <= {int, float}:
        return _narrowed(_floats(items, kinds, what), dtype, what).reshape(shape)
    if kinds <= ({bool, int} if kind == "b" else {int, float}):
        return _integers(items, kinds, dtype, what).reshape(shape)
    allowed = (bool,) if kind == "b" else (int, float)
    wrong = next(item for item in items if type(item) not in allowed)
    raise DecodeError(f"{what} is declared {dtype} but holds {'null' if wrong is None else show(wrong)}")


def _typed_with_nulls(value: Any, dtype: str, what: str, budget: Budget) -> np.ndarray:
    values = _as_they_are(value, what, budget)
    present = np.array([item is not None for item in values.flat]).reshape(values.shape)
    values[present] = typed(values[present].tolist(), dtype, what, Budget(budget.limits)).tolist()
    return values


def flatten(value: Any, what: str) -> tuple[list[Any], set[type], list[int]]:
    """Returns the innermost items of nested lists, their types, and the shape. Ragged lists are refused."""
    items, shape = [value], []
    while list in (kinds := set(map(type, items))):
        if len(kinds) > 1:
            other = next(item for item in items if type(item) is not list)
            found = "null" if other is None else show(other)
            raise DecodeError(f"{what} is ragged: {found} stands beside lists")
        if len(items) > 1 and len(set(map(len, items))) > 1:
            *first, last = list(dict.fromkeys(map(len, items)))[:5]
            raise DecodeError(f"{what} is ragged: rows of length {', '.join(map(str, first))} and {last}")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return items, kinds, shape


def _flatten_numbers(value: Any, what: str, budget: Budget) -> tuple[list[Any], set[type], list[int]]:
    items, kinds, shape = flatten(value, what)
    budget.spend(shape, what)
    if budget.cells is not Cells.TENSORS and type(None) in kinds and kinds <= {int, float, type(None)}:
        return [np.nan if item is None else item for item in items], kinds - {type(None)} | {float}, shape
    return items, kinds, shape


def _as_they_are(value: Any, what: str, budget: Budget) -> np.ndarray:
    """Reads a table's values into an array of Python objects.

    A ragged list, such as a row with a list in one cell, becomes a vector of its outermost items.
    """
    try:
        items, _, shape = flatten(value, what)
    except DecodeError:
        return cells(value, what, budget)
    budget.limits.check_shape(shape, what)
    return cells(items, what, budget).reshape(shape)


def cells(items: list[Any], what: str, budget: Budget) -> np.ndarray:
    """Makes a vector of a table's values, which may be lists or dicts themselves."""
    if {list, dict}.isdisjoint(map(type, items)):
        budget.spend([len(items)], what)
        return objects(items)
    budget.spend([_count_values(items)], what)
    return np.fromiter((_bytes(item, what) if is_b64(item) else item for item in items), object, len(items))


def _count_values(level: list[Any]) -> int:
    count = 0
    while level:
        nested = [
            item.values() if type(item) is dict else item for item in level if type(item) in (list, dict)
        ]
        count, level = count + len(level) - len(nested), list(chain.from_iterable(nested))
    return count


def writable(tensors: Mapping[str, Any]) -> Any:
    """The inverse of ``named_tensors``."""
    return tensors["0"] if len(tensors) == 1 and is_unnamed(tensors) else dict(tensors)


def widened(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Casts floats to float64, so that the digits written to JSON read back as exactly the same values."""
    return {
        name: each.astype(np.float64) if each.dtype.kind == "f" else each for name, each in tensors.items()
    }


def _floats(items: list[Any], kinds: set[type], what: str) -> np.ndarray:
    try:
        values = np.array(items, np.float64)
    except OverflowError:
        raise DecodeError(f"{what} holds an integer too large for float64") from None
    if int in kinds:
        for position in np.flatnonzero(np.abs(values) >= _EXACT_IN_FLOAT64):
            if float(items[position]) != items[position]:
                raise DecodeError(
                    f"{what} holds the integer {show(items[position])} among floats, which would change it"
                )
    return values


def _narrowed(values: np.ndarray, dtype: str, what: str) -> np.ndarray:
    narrow, lost = cast_numbers(values, np.dtype(dtype))
    if lost is not None:
        raise DecodeError(f"{what} holds {values[lost][0]}, which does not fit {dtype}")
    return narrow


def _integers(items: list[Any], kinds: set[type], dtype: str, what: str) -> np.ndarray:
    if float in kinds:
        for item in items:
            if type(item) is float and not (item.is_integer() and abs(item) < _EXACT_IN_FLOAT64):
                raise DecodeError(f"{what} is declared {dtype} but holds {item}")
        items = [int(item) for item in items]
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for extreme in (min(items, default=0), max(items, default=0)):
        if not low <= extreme <= high:
            raise DecodeError(f"{what} holds the integer {show(extreme)}, which does not fit {dtype}")
    return np.array(items, dtype)


def _bytes(item: Any, what: str) -> bytes:
    return (
        item.encode() if type(item) is str else b64.decode(expect(item["b64"], str, f"b64 of {what}"), what)
    )


def _wrong_items(items: list[Any], kinds: set[type], what: str) -> str:
    if type(None) in kinds:
        return f"{what} holds null at element {items.index(None)}; a missing number can be written NaN"
    if kinds == {dict}:
        keys = next(list(item) for item in items if not is_b64(item))
        return (
            f"{what} holds an object with keys {show(keys)}; expected numbers, strings, lists of them, "
            '{"b64": ...} or a sparse {"shape", "data", "indices"}'
        )
    first = _KIND_NAMES[type(items[0])]
    odd = next(item for item in items if _KIND_NAMES[type(item)] != first)
    return f"{what} mixes {first} and {_KIND_NAMES[type(odd)]}: {show(items[0])} and {show(odd)}"


def _sparse(value: dict[str, Any], what: str, budget: Budget) -> Tensor:
    shape = checked_shape(value["shape"], f"sparse {what}")
    values = _of_one_type(value["data"], f"data of {what}", budget)
    indices = _of_one_type(value["indices"], f"indices of {what}", budget)
    wanted = (values.size, len(shape))
    # With one axis or no entries, a flat list can mean only one thing.
    if indices.shape != wanted and not (indices.ndim == 1 and indices.size == values.size == np.prod(wanted)):
        raise DecodeError(
            f"sparse {what}: indices have shape {list(indices.shape)}, but {values.size} values of rank "
            f"{len(shape)} need {list(wanted)}, one row per entry"
        )
    return sparse(indices.reshape(wanted).T, values, shape, what, budget)
