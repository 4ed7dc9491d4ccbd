"""A table's columns in the Arrow types that its model was fitted on."""

from __future__ import annotations

import pyarrow as pa

from ..errors import InputError
from .ddl import ddl_of
from .reading import is_binary, is_list, is_number, is_text
from .table import NUMBER, ColumnSpec, Table, TableSpec, column_of, is_series


def can_feed(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Numbers and text never stand for each other: an encoder would take 10115 for a postcode it has not seen."""
    given = given.value_type if pa.types.is_dictionary(given) else given
    if pa.types.is_null(given):
        return True
    if pa.types.is_boolean(wanted):
        return is_number(given) or is_text(given)
    if pa.types.is_temporal(wanted):
        return pa.types.is_temporal(given) or is_text(given)
    if is_binary(wanted):
        return is_binary(given) or is_text(given)
    return all(kind(given) == kind(wanted) for kind in (is_number, is_text, is_list, pa.types.is_struct))


def mismatch(name: str, given: pa.DataType, wanted: pa.DataType) -> str:
    expected = "a number" if wanted == NUMBER else ddl_of(wanted)
    return f"column {name!r}: expected {expected}, as the model was fitted on, got {ddl_of(given)}"


def conformed(array: pa.Array, column: ColumnSpec, wanted: pa.DataType | None) -> pa.Array:
    """As ``wanted``, where that is known. Raises if any value would change, other than by a float's rounding."""
    if array.null_count and not column.nullable:
        raise InputError(f"column {column.name!r}: expected a value, got null")
    if wanted is None or array.type == wanted:
        return array
    if not can_feed(array.type, wanted):
        raise InputError(mismatch(column.name, array.type, wanted))
    try:
        return _cast(array.dictionary_decode() if pa.types.is_dictionary(array.type) else array, wanted)
    except (pa.ArrowException, ValueError):
        got = f"{array[0].as_py()!r:.60}" if len(array) == 1 else "other values"
        raise InputError(f"column {column.name!r}: expected {ddl_of(wanted)}, got {got}") from None


def with_fitted_types(table: Table, spec: TableSpec) -> Table:
    """Each column for which the model has a type, as Arrow of exactly that type."""
    typed = {c: table.columns[c.name] for c in spec.columns if c.type is not None and c.name in table.columns}
    return table.replacing(
        {
            c.name: conformed(column_of(cells) if is_series(cells) else cells, c, c.type)
            for c, cells in typed.items()
        }
    )


def _cast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if pa.types.is_floating(wanted):  # Arrow rounds a decimal correctly only by way of text.
        return (array.cast(pa.string()) if pa.types.is_decimal(array.type) else array).cast(
            wanted, safe=False
        )
    if pa.types.is_decimal(wanted) or (pa.types.is_boolean(wanted) and is_number(array.type)):
        array = array.cast(pa.string())  # so that 2 is no truth value, and 0.1 is the decimal that was typed
    cast = array.cast(wanted)
    if (
        pa.types.is_date(wanted)
        and pa.types.is_timestamp(array.type)
        and not cast.cast(array.type).equals(array)
    ):
        raise ValueError("the time of day would be lost")
    return cast
