"""From the input columns to the rows of a model that takes a table: extracting its columns, then fitting them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..codecs.base import Codec
from ..core.columns import reading, structs
from ..core.columns.cells import can_feed, conformed, mismatch
from ..core.columns.conversions import DOUBLES, NULL_AS_NAN
from ..core.columns.frames import objects_of
from ..core.columns.table import (
    NOT_FOR_ARROW,
    NUMBER,
    TABLE,
    Cells,
    ColumnSpec,
    Table,
    TableSpec,
    column_of,
    is_missing,
    is_series,
    table_in,
    type_of_cells,
)
from ..core.errors import ConfigError, DecodeError, InputError, describe
from ..core.tensors import Tensor
from ..models.blame import isolate
from .blocks import Block, Failures
from .columns import Column, InputColumns, holds_payloads, payloads_of
from .conform import Fitter, needs_many
from .payloads import Origin
from .records import RecordReader, TableRow

_NARROW = (pa.bool_(), pa.int8(), pa.int16(), pa.uint8(), pa.uint16())
"""NumPy joins these with a float32 column as float32, and any wider number as float64."""


def table_source(input: Any, spec: TableSpec, available: Sequence[str]) -> InputColumns:
    """``input`` as for ``transform``. None stands for the model's columns among those ``available``."""
    if input is None:
        try:
            found = range(len(available)) if spec.is_open else spec.positions(available).values()
        except InputError as error:
            raise ConfigError(str(error)) from None
        if spec.by_position:
            raise ConfigError(
                "the model was fitted on an array and has no column names; list its input columns"
            )
        input = {available[position]: available[position] for position in found}
    source = InputColumns.parse(input)
    return InputColumns(source.kind, source.columns, source.inputs, source.is_list, for_table=True)


def named_columns(
    source: InputColumns, spec: TableSpec, types: Sequence[pa.DataType]
) -> dict[str, int] | None:
    """Where each of the model's columns is among the source's, or its struct's fields.

    None where the one column holds each row whole: as a payload, an array or a Python object.
    """
    names = list(source.inputs or source.columns)
    if source.kind == "column":
        if pa.types.is_struct(types[0]) and not structs.is_vector(types[0]):
            names = [field.name for field in types[0]]
        elif not (len(spec.columns) == 1 and _is_a_cell(types[0], spec.columns[0], source)):
            return None
    if spec.is_open and not spec.columns:
        return {name: position for position, name in enumerate(names)}
    try:
        return spec.positions(names, by_order=source.is_list or len(names) == 1)
    except InputError as error:
        raise ConfigError(f"{error}. To say which column is which, pass input={{its name: column}}") from None


def _is_a_cell(type: pa.DataType, column: ColumnSpec, source: InputColumns) -> bool:
    if pa.types.is_null(type) or structs.is_vector(type):
        return False
    if reading.is_list(type):
        return reading.is_list(column.likely_type)
    if reading.is_text(type) and source.text_is_literal and reading.is_text(column.likely_type):
        return True
    return source.columns[0] == column.name or not (reading.is_text(type) or reading.is_binary(type))


def fields_or_columns(source: InputColumns, columns: Sequence[Column]) -> list[Column]:
    """What ``named_columns`` counts in."""
    if isinstance(columns[0], Table):
        return list(columns[0].columns.values())
    is_struct = source.kind == "column" and isinstance(columns[0], pa.StructArray)
    return columns[0].flatten() if is_struct else list(columns)


def type_of(column: Column) -> pa.DataType:
    return pa.null() if isinstance(column, list) else type_of_cells(column)


def check_types(spec: TableSpec, types: dict[str, pa.DataType]) -> None:
    for column in spec.columns:
        given = types.get(column.name)
        if given is not None and column.type is not None and not can_feed(given, column.type):
            raise ConfigError(f"{mismatch(column.name, given, column.type)}; cast it first")


class TableReader:
    def __init__(
        self, source: InputColumns, codec: Codec | None, fitter: Fitter, most: int | None = None
    ) -> None:
        spec = table_in(fitter.specs)
        assert spec is not None
        self._source, self._spec, self._many = source, spec, fitter.many
        self._records = RecordReader(spec, codec, fitter.limits, most if fitter.many else 2)
        self._positions = functools.lru_cache(256)(self._positions_of)

    def read(
        self, columns: Sequence[Column], failures: Failures, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        for block in self.extract(columns, failures, origins):
            yield from fit_table(block, self._spec, failures)

    def extract(
        self, columns: Sequence[Column], failures: Failures, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        """The model's columns in the types in which they came. Python's values get the model's, where it has any."""
        found = named_columns(self._source, self._spec, list(map(type_of, columns)))
        if found is None:
            block, cells = self._from_records(columns[0], failures, origins)
        else:
            parts = fields_or_columns(self._source, columns)
            cells = {name: parts[position] for name, position in found.items()}
            check_types(self._spec, {name: type_of(column) for name, column in cells.items()})
            block = Block.of_rows(np.arange(len(columns[0])), {})
            if isinstance(columns[0], pa.StructArray) and parts[0] is not columns[0]:
                nulls = np.flatnonzero(reading.null_mask(columns[0]))
                failures.add(nulls, "input", "expected a value, got null")
        wanted = [column for column in self._spec.columns if column.name in cells]
        for rows in _rows_of_one_type(wanted, cells, len(block)):
            is_all = len(rows) == len(block)
            part = block if is_all else block[rows]
            own = {each: cells[each.name] if is_all else _taken(cells[each.name], rows) for each in wanted}
            table = Table({each.name: self._cells(each, own[each], part, failures) for each in wanted})
            yield from _without_failed(part, table, failures)

    def _cells(self, column: ColumnSpec, cells: Column, block: Block, failures: Failures) -> Cells:
        """With null in place of each value that cannot be read, whose row has then failed."""
        if is_series(cells):
            return cells
        if not isinstance(cells, list):
            array = _in_local_time(cells) if self._source.local_times else cells
            return _where_it_can(lambda span: _checked_text(array[span], column.name), block, failures)
        if column.type is None and any(issubclass(kind, dict | list) for kind in set(map(type, cells))):
            return objects_of(cells)

        def convert(span: slice) -> pa.Array:
            try:
                array = column_of(cells[span])
            except NOT_FOR_ARROW:
                raise InputError(f"column {column.name!r}: cannot read {cells[span][0]!r:.60}") from None
            is_free = column.is_untyped and not pa.types.is_null(array.type)
            return conformed(array, column, None if is_free else column.likely_type)

        return _where_it_can(convert, block, failures)

    def _from_records(
        self, column: Column, failures: Failures, origins: dict[int, Origin] | None
    ) -> tuple[Block, dict[str, Column]]:
        rows: list[int] = []
        slots: list[int] = []
        table = []
        for row, value in enumerate(values_of(column)):
            try:
                origin, records, unread = failures.attempt(
                    "decode", functools.partial(self._records.read, value)
                )
                if not self._many and len(records) + unread != 1:
                    raise InputError(needs_many(len(records) + unread))
                table += [self._in_model_order(record) for record in records]
            except (DecodeError, InputError) as error:
                failures.add([row], "decode" if isinstance(error, DecodeError) else "input", describe(error))
                continue
            rows += [row] * len(records)
            slots += range(len(records))
            if origins is not None:
                origins[row] = origin
        cells = dict(zip(self._spec.names, map(list, zip(*table, strict=True)), strict=False))
        return Block(np.array(rows, np.int64), np.array(slots, np.int64), {}), cells

    def _in_model_order(self, record: TableRow) -> list[Any]:
        positions = self._positions(record.names, len(record.values))
        return [None if position is None else record.values[position] for position in positions]

    def _positions_of(self, names: tuple[str, ...], count: int) -> list[int | None]:
        if names and self._spec.by_position and len(names) > 1:
            raise InputError(
                "the model was fitted on an array, so it expects values in a list and without names"
            )
        found = self._spec.positions(names, len(names) == 1) if names else self._spec.in_order(count)
        return list(map(found.get, self._spec.names))


def fit_table(block: Block, spec: TableSpec, failures: Failures) -> Iterator[Block]:
    """Casts the columns whose types the model proves, and gives blocks whose dtypes depend on no row's neighbours."""
    table = cast(Table, block.tensors[TABLE])
    has_float32 = any(not is_series(cells) and cells.type == pa.float32() for cells in table.columns.values())
    columns, conversions = {}, dict(spec.conversions)
    for column in (each for each in spec.columns if each.name in table.columns):
        cells = table.columns[column.name]
        if not column.nullable:
            why = f"column {column.name!r}: expected a value, got null"
            for position in np.flatnonzero(is_missing(cells)).tolist():
                failures.add_instance(
                    block, position, "input", why + _NEIGHBOURS_FILL_IT * (column.type is None)
                )
        if conversions.get(column.name) == DOUBLES and type_of_cells(cells) in (pa.int64(), pa.uint64()):
            doubles = (column_of(cells) if is_series(cells) else cells).cast(pa.float64(), safe=False)
            for position in np.flatnonzero(np.abs(doubles.to_numpy(zero_copy_only=False)) >= 2**53).tolist():
                failures.add_instance(block, position, "input", f"column {column.name!r}: {_TOO_WIDE}")
        if not is_series(cells) and _needs_a_cast(cells.type, column.type, has_float32):
            cells = _where_it_can(functools.partial(_cast, cells, column), block, failures)
        if not is_series(cells) and column.type == pa.string() and _has_text_dtype():
            # This changes no answer, and makes an encoder quicker.
            conversions.setdefault(column.name, NULL_AS_NAN)
        columns[column.name] = cells
    for whole in _without_failed(block, Table(columns, conversions), failures):
        groups = _null_groups(cast(Table, whole.tensors[TABLE]), spec)
        yield from [whole] if groups is None else (whole[rows] for rows in groups)


_TOO_WIDE = "expected an integer that a double holds exactly; cast the column to double to have it rounded"
_NEIGHBOURS_FILL_IT = (
    ", which the model would fill from the rows around it. Fill it first, or with an imputer that was fitted"
)


@functools.cache
def _has_text_dtype() -> bool:
    import pandas as pd

    return pd.__version__ >= "3"


def _needs_a_cast(given: pa.DataType, fitted: pa.DataType | None, has_float32: bool) -> bool:
    """Floats stay as wide as they are, since trees behind a scaler can tell a float32 from a double."""
    if fitted == NUMBER and (pa.types.is_floating(given) or (has_float32 and given in _NARROW)):
        return False
    return fitted is not None and given != fitted


def _cast(cells: pa.Array, column: ColumnSpec, span: slice) -> pa.Array:
    return conformed(cells[span], column, column.type)


def changes_with_nulls(cells: Cells) -> bool:
    """NumPy has no null for integers and booleans, so one null changes the dtype of the whole column."""
    return not is_series(cells) and (pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type))


def _null_groups(table: Table, spec: TableSpec) -> Iterator[np.ndarray] | None:
    """The rows, grouped by which of those columns are null. None where they may all stay together."""
    apart = {each.name for each in spec.columns if each.nulls_go_apart}
    masks = [
        is_missing(cells)
        for name, cells in table.columns.items()
        if name in apart or (name not in table.conversions and changes_with_nulls(cells) and cells.null_count)
    ]
    return reading.group_equal(np.packbits(np.column_stack(masks), axis=1)) if masks else None


def _rows_of_one_type(
    columns: Sequence[ColumnSpec], cells: dict[str, Column], count: int
) -> list[np.ndarray]:
    """In a column without a type, 3 stays an integer even where another row has 3.5."""
    keys = []
    for values in (cells[each.name] for each in columns if each.is_untyped):
        if isinstance(values, list) and len(set(map(type, values)) - {type(None)}) > 1:
            keys.append([id(type(value)) for value in values])
    return list(reading.group_equal(np.array(keys, np.int64).reshape(len(keys), count).T))


def _taken(cells: Column, rows: np.ndarray) -> Column:
    return [cells[row] for row in rows] if isinstance(cells, list) else cells.take(rows)


def _without_failed(block: Block, table: Table, failures: Failures) -> Iterator[Block]:
    block = block.with_tensors({TABLE: cast(Tensor, table)})
    if failures.by_row and (is_failed := np.isin(block.rows, list(failures.by_row))).any():
        block = block[np.flatnonzero(~is_failed)]
    yield from [block] * bool(len(block))


def values_of(column: Column) -> list[Any]:
    """Each row of a column that holds rows whole."""
    if holds_payloads(column):
        return payloads_of(column)
    if not structs.is_vector(column.type):
        return column.to_pylist()
    values: list[Any] = [None] * len(column)
    for rows, batch in structs.read_vectors(column, lambda rows, reason: None):
        for row, vector in zip(
            rows, batch if isinstance(batch, np.ndarray) else batch.to_dense(), strict=True
        ):
            values[row] = vector
    return values


def _where_it_can(convert: Callable[[slice], pa.Array], block: Block, failures: Failures) -> pa.Array:
    def failed(position: int, error: Exception) -> None:
        failures.add_instance(block, position, "input", describe(error))

    parts = list(isolate(convert, len(block), failed))
    if len(parts) == 1 and len(parts[0][1]) == len(block):
        return parts[0][1]
    if not parts:
        return pa.nulls(len(block))
    places = np.full(len(block), -1)
    converted = np.concatenate([np.arange(span.start, span.stop) for span, _ in parts])
    places[converted] = np.arange(len(converted))
    type = next((array.type for _, array in parts if array.null_count < len(array)), parts[0][1].type)
    arrays = [array if array.null_count < len(array) else pa.nulls(len(array), type) for _, array in parts]
    return pa.concat_arrays(arrays).take(pa.array(places, mask=places < 0))


def _checked_text(array: pa.Array, name: str) -> pa.Array:
    """Spark's strings need not be UTF-8."""
    if reading.is_text(array.type) and not reading.is_valid(array):
        raise InputError(f"column {name!r}: expected text, got bytes that are not valid UTF-8")
    return array


def _in_local_time(array: pa.Array) -> pa.Array:
    """Spark writes its session's zone into the type."""
    return pc.local_timestamp(array) if pa.types.is_timestamp(array.type) and array.type.tz else array
