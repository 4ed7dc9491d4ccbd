"""Gives types to the values of CSV and JSON files, and parses numbers as spreadsheets write them.

A column gets the narrowest type that changes none of its values. While files are read, that type is tracked as a
"kind", which can be merged with the kind of further values. A column whose values disagree becomes text.
"""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .json_file import Numeral, as_json

ValueKind = Any
"""One of the names below, ``[kind of the elements]``, ``{field: kind}``, or None while there is no value."""

BOOL, INT, WIDE_INT, FLOAT, TEXT, MIXED = "bool", "int", "wide int", "float", "text", "mixed"
"""An int64 that a float cannot hold exactly is a ``WIDE_INT``. Values that share no type are ``MIXED``."""
LONG_FLOAT = "long float"
"""A decimal number with digits that a float would lose."""
_MAX_DEPTH, _MAX_FIELDS = 16, 1000
"""A JSON value that is nested deeper, or an object with more fields, is kept as JSON text."""
_WIDENINGS = ((INT, WIDE_INT), (INT, FLOAT), (INT, LONG_FLOAT), (FLOAT, LONG_FLOAT))
_ARROW = {
    BOOL: pa.bool_(),
    INT: pa.int64(),
    WIDE_INT: pa.int64(),
    FLOAT: pa.float64(),
    LONG_FLOAT: pa.float64(),
}
OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '\u2019\u00a0\u202f"
_INTEGER = r"^-?\d+$"


def kind_of_json(value: Any, exact: bool, depth: int = 0) -> ValueKind:
    """Returns the kind of a JSON value. Telling ``LONG_FLOAT`` from ``FLOAT`` takes time, so it needs ``exact``."""
    if type(value) is Numeral:
        return LONG_FLOAT if exact and not _fits_a_float(value.decode()) else FLOAT
    if type(value) is int:
        return INT if abs(value) <= 2**53 else WIDE_INT if -(2**63) <= value < 2**63 else MIXED
    if not isinstance(value, list | dict):
        return {bool: BOOL, float: FLOAT, str: TEXT}.get(type(value))
    if depth == _MAX_DEPTH:
        return MIXED
    if isinstance(value, dict):
        return _storable({name: kind_of_json(item, exact, depth + 1) for name, item in value.items()})
    if not exact and set(map(type, value)) == {Numeral}:
        return [FLOAT]
    element = None
    for item in value:
        element = merge_kinds(element, kind_of_json(item, exact, depth + 1))
    return _storable([element])


def kind_of_cells(cells: pa.Array, decimal_points: bool) -> ValueKind:
    """The kind of some CSV cells. 007 and 1.10 are text, since as numbers they would be written differently."""
    if cells.null_count == len(cells):
        return None
    if are_int64(cells, r"^(0|-?[1-9]\d*)$"):
        return INT if _all_match(cells, r"^-?\d{1,15}$") else WIDE_INT
    plain = _all_match(cells, r"^-?(0|[1-9]\d{0,14})(\.(0|\d{0,19}[1-9]))?$")
    if not (plain and decimal_points):
        return TEXT
    long = cells.filter(pc.greater(pc.binary_length(cells), 15))
    return FLOAT if all(map(_fits_a_float, long.to_pylist())) else TEXT


def _fits_a_float(numeral: str) -> bool:
    """Whether the number has the same value after it is read as a float and written again."""
    written = repr(float(numeral))
    try:
        return written == numeral or Decimal(written) == Decimal(numeral)
    except ArithmeticError:  # Decimal refuses an exponent of 19 digits.
        return False


def merge_kinds(left: ValueKind, right: ValueKind) -> ValueKind:
    """The narrowest kind that holds the values of both."""
    if left is None or right is None or left == right:
        return right if left is None else left
    if isinstance(left, list) and isinstance(right, list):
        return _storable([merge_kinds(left[0], right[0])])
    if isinstance(left, dict) and isinstance(right, dict):
        return _storable({name: merge_kinds(left.get(name), right.get(name)) for name in left | right})
    return next(
        (wide for narrow, wide in _WIDENINGS if (left, right) in ((narrow, wide), (wide, narrow))), MIXED
    )


def _storable(kind: list[ValueKind] | dict[str, ValueKind]) -> ValueKind:
    parts = kind.values() if isinstance(kind, dict) else kind
    # Parquet has no empty struct.
    return MIXED if MIXED in parts or not 0 < len(parts) <= _MAX_FIELDS else kind


def holds_objects(kind: ValueKind) -> bool:
    return holds_objects(kind[0]) if isinstance(kind, list) else isinstance(kind, dict)


def kept_type(kind: ValueKind) -> pa.DataType:
    """The type of a column that is only carried along. Unlike a model's input, it may not be rounded."""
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


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers."""

    decimal: str = "."
    grouped: bool = True
    """Whether the mark that is not the decimal one may separate thousands."""

    @property
    def pattern(self) -> str:
        groups = _SPACES + (OTHER_MARK[self.decimal] if self.grouped else "")
        whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)"
        return rf"^-?(({whole}([{self.decimal}]\d*)?|[{self.decimal}]\d+)(e[+-]?\d+)?|nan|inf|infinity)$"

    def plain(self, cells: pa.Array) -> pa.Array:
        """Rewrites cells that went through ``tidy`` as Python writes numbers. Any other cell becomes null."""
        valid = pc.if_else(pc.match_substring_regex(cells, self.pattern), cells, None)
        bare = pc.replace_substring_regex(valid, f"[{_SPACES}{OTHER_MARK[self.decimal]}]", "")
        return pc.replace_substring(bare, ",", ".")


def tidy(cells: pa.Array) -> pa.Array:
    """Normalises case, spaces and signs, turns true and false into 1 and 0, and makes blank cells null."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    for spelling, meaning in ((r"^\+", ""), ("^\u2212", "-"), ("^true$", "1"), ("^false$", "0")):
        cells = pc.replace_substring_regex(cells, spelling, meaning)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def are_int64(cells: pa.Array, pattern: str = _INTEGER) -> bool:
    if not _all_match(cells, pattern):
        return False
    try:
        cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def as_text(values: list[Any], blank_is_null: bool) -> pa.Array:
    """Strings stay as they are, and other values become JSON."""
    if blank_is_null:
        return pa.array([value or None for value in values], pa.string())
    texts = [v if v is None or isinstance(v, str) else as_json(v) for v in values]
    return pa.array(texts, pa.string())
