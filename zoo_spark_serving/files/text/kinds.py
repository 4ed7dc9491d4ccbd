"""The narrowest column type that changes no value. Where values disagree, the column is text."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .json_file import Numeral
from .numbers import all_match, are_int64

ValueKind = Any
"""None (no value yet), one of the names below, ``[element kind]`` or ``{field: kind}``."""

BOOL, INT, WIDE_INT, FLOAT, TEXT, MIXED = "bool", "int", "wide int", "float", "text", "mixed"
LONG_FLOAT = "long float"
"""With digits that a float would lose."""
_MAX_DEPTH, _MAX_FIELDS = 16, 1000
_WIDENINGS = ((INT, WIDE_INT), (INT, FLOAT), (INT, LONG_FLOAT), (FLOAT, LONG_FLOAT))
_ARROW = {
    BOOL: pa.bool_(),
    INT: pa.int64(),
    WIDE_INT: pa.int64(),
    FLOAT: pa.float64(),
    LONG_FLOAT: pa.float64(),
}


def kind_of_json(value: Any, exact: bool, depth: int = 0) -> ValueKind:
    """``exact`` looks for long floats, which takes time."""
    if type(value) is Numeral:
        return LONG_FLOAT if exact and not _fits_a_float(value.decode()) else FLOAT
    if type(value) is int:
        return INT if abs(value) <= 2**53 else WIDE_INT if -(2**63) <= value < 2**63 else MIXED
    if not isinstance(value, list | dict):
        return {bool: BOOL, float: FLOAT, str: TEXT}.get(type(value))
    if depth == _MAX_DEPTH:
        return MIXED
    if isinstance(value, dict):
        return _checked({name: kind_of_json(item, exact, depth + 1) for name, item in value.items()})
    if not exact and set(map(type, value)) == {Numeral}:
        return [FLOAT]
    element = None
    for item in value:
        element = merge(element, kind_of_json(item, exact, depth + 1))
    return _checked([element])


def kind_of_cells(cells: pa.Array, decimal_points: bool) -> ValueKind:
    """For CSV, whose blank cells are null. 007 and 1.10 are text: numbers would be spelt otherwise."""
    if cells.null_count == len(cells):
        return None
    if are_int64(cells, r"^(0|-?[1-9]\d*)$"):
        return INT if all_match(cells, r"^-?\d{1,15}$") else WIDE_INT
    plain = all_match(cells, r"^-?(0|[1-9]\d{0,14})(\.(0|\d{0,19}[1-9]))?$")
    if not (plain and decimal_points):
        return TEXT
    long = cells.filter(pc.greater(pc.binary_length(cells), 15))
    return FLOAT if all(map(_fits_a_float, long.to_pylist())) else TEXT


def _fits_a_float(numeral: str) -> bool:
    """The float is written out as the same number."""
    written = repr(float(numeral))
    try:
        return written == numeral or Decimal(written) == Decimal(numeral)
    except ArithmeticError:  # an exponent of 19 digits
        return False


def merge(left: ValueKind, right: ValueKind) -> ValueKind:
    if left is None or right is None or left == right:
        return right if left is None else left
    if isinstance(left, list) and isinstance(right, list):
        return _checked([merge(left[0], right[0])])
    if isinstance(left, dict) and isinstance(right, dict):
        return _checked({name: merge(left.get(name), right.get(name)) for name in left | right})
    return next(
        (wide for narrow, wide in _WIDENINGS if (left, right) in ((narrow, wide), (wide, narrow))), MIXED
    )


def _checked(kind: list[ValueKind] | dict[str, ValueKind]) -> ValueKind:
    parts = kind.values() if isinstance(kind, dict) else kind
    # Parquet has no empty struct.
    return MIXED if MIXED in parts or not 0 < len(parts) <= _MAX_FIELDS else kind


def holds_objects(kind: ValueKind) -> bool:
    return holds_objects(kind[0]) if isinstance(kind, list) else isinstance(kind, dict)


def kept_type(kind: ValueKind) -> pa.DataType:
    return pa.string() if _holds_long_floats(kind) else arrow_type(kind)


def _holds_long_floats(kind: ValueKind) -> bool:
    parts = kind.values() if isinstance(kind, dict) else kind if isinstance(kind, list) else ()
    return kind == LONG_FLOAT or any(map(_holds_long_floats, parts))


def arrow_type(kind: ValueKind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct([(name, arrow_type(field)) for name, field in kind.items()])
    return _ARROW.get(kind, pa.string())
