"""From the input columns to the rows of a model that takes a table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...codecs.base import Codec
from ...columns import reading, structs
from ...columns.cells import can_feed, conformed, mismatch
from ...columns.frames import column_of
from ...columns.table import TABLE, ColumnSpec, Table, TableSpec, table_in
from ...errors import ConfigError, DecodeError, InputError, describe
from ...models.isolation import isolate
from ..blocks import Block, Failures
from .columns import Column, InputColumns, holds_payloads, payloads_of
from .conform import Fitter, needs_many
from .payloads import Origin
from .records import RecordReader, TableRow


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
        elif not (len(spec.columns) == 1 and _is_a_cell(types[0], spec.columns[0], names[0])):
            return None
    if spec.is_open and not spec.columns:
        return {name: position for position, name in enumerate(names)}
    try:
        return spec.positions(names, by_order=source.is_list or len(names) == 1)
    except InputError as error:
        raise ConfigError(str(error)) from None


def _is_a_cell(type: pa.DataType, column: ColumnSpec, name: str) -> bool:
    if pa.types.is_null(type) or structs.is_vector(type):
        return False
    if reading.is_list(type):
        return reading.is_list(column.likely_type)
    return name == column.name or not (reading.is_text(type) or reading.is_binary(type))


def fields_or_columns(source: InputColumns, columns: Sequence[Column]) -> list[Column]:
    """What ``named_columns`` counts in."""
    is_struct = source.kind == "column" and isinstance(columns[0], pa.StructArray)
    return columns[0].flatten() if is_struct else list(columns)


def type_of(column: Column) -> pa.DataType:
    return pa.null() if isinstance(column, list) else column.type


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
        found = named_columns(self._source, self._spec, list(map(type_of, columns)))
        if found is None:
            block, cells = self._from_records(columns[0], failures, origins)
        else:
            parts = fields_or_columns(self._source, columns)
            cells = {name: parts[position] for name, position in found.items()}
            check_types(self._spec, {name: type_of(column) for name, column in cells.items()})
            block = Block.of_rows(np.arange(len(columns[0])), {})
            if parts[0] is not columns[0] and columns[0].null_count:
                failures.add(
                    np.flatnonzero(reading.null_mask(columns[0])), "input", "expected a value, got null"
                )
        if len(block):
            wanted = (column for column in self._spec.columns if column.name in cells)
            table: Any = Table.of(
                {each.name: self._typed(each, cells[each.name], block, failures) for each in wanted}
            )
            block = block.with_tensors({TABLE: table})
            if failures.by_row:
                block = block[np.flatnonzero(~failures.mask(len(columns[0]))[block.rows])]
            yield from [block] * bool(len(block))

    def _typed(self, column: ColumnSpec, cells: Column, block: Block, failures: Failures) -> pa.Array:
        """With null in place of each value that does not fit, whose row has then failed."""
        wanted = column.likely_type if isinstance(cells, list) else column.type

        def convert(span: slice) -> pa.Array:
            if not isinstance(cells, list):
                array = _in_local_time(cells[span]) if self._source.local_times else cells[span]
                return conformed(_checked_text(array, column.name), column, wanted)
            try:
                return conformed(column_of(cells[span]), column, wanted)
            except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
                raise InputError(f"column {column.name!r}: cannot read {cells[span][0]!r:.60}") from None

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
    return pa.concat_arrays([array for _, array in parts]).take(pa.array(places, mask=places < 0))


def _checked_text(array: pa.Array, name: str) -> pa.Array:
    """Spark's strings need not be UTF-8."""
    if reading.is_text(array.type) and not reading.is_valid(array):
        raise InputError(f"column {name!r}: expected text, got bytes that are not valid UTF-8")
    return array


def _in_local_time(array: pa.Array) -> pa.Array:
    """Spark writes its session's zone into the type."""
    return pc.local_timestamp(array) if pa.types.is_timestamp(array.type) and array.type.tz else array
