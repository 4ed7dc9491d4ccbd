"""The second pass over text files: records become Arrow batches of the one schema that fits them all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ....columns.reading import is_number
from ....columns.table import TableSpec
from ....errors import ConfigError, reraised
from ..selection import Input, Wanted, columns_of, matching, select, select_input
from . import kinds
from .json_file import PAYLOAD
from .numbers import Notation, tidy
from .order import settled
from .records import Record, TextOptions, placed
from .survey import Chunks, Survey, as_text

PROBLEM = "_zs_problem"


@dataclass(frozen=True)
class TextTable:
    options: TextOptions
    input: Input
    types: dict[str, pa.DataType]
    numeric: frozenset[str]
    """The input columns that are parsed as numbers."""
    notations: dict[str, Notation]
    """By file."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.types.items(), (PROBLEM, pa.string())])

    def batches(self, name: str, lines: Iterable[str]) -> Iterator[pa.RecordBatch]:
        for chunk in Chunks(name, lines, self.options):
            problems = [[record.problem] if record.problem else [] for record in chunk]
            arrays = [self._column(column, chunk, self.notations[name], problems) for column in self.types]
            messages = [
                placed(os.path.basename(name), record.line, "; ".join(found)) if found else None
                for record, found in zip(chunk, problems, strict=True)
            ]
            yield pa.RecordBatch.from_arrays([*arrays, pa.array(messages, pa.string())], schema=self.schema)

    def _column(
        self, name: str, chunk: list[Record], notation: Notation, problems: list[list[str]]
    ) -> pa.Array:
        values, wanted = [record.cells.get(name) for record in chunk], self.types[name]
        csv = self.options.format == "csv"
        if name not in self.numeric:
            is_text = csv or wanted == pa.string()
            return as_text(values, csv).cast(wanted) if is_text else pa.array(values, wanted)
        cells = as_text(values, csv)
        tidied = tidy(cells)
        numbers = notation.plain(tidied)
        for row in pc.indices_nonzero(pc.and_not(tidied.is_valid(), numbers.is_valid())).to_pylist():
            mark = " with a decimal comma" if notation.decimal == "," else ""
            problems[row].append(f"column {name!r} holds {cells[row].as_py()!r}, which is not a number{mark}")
        return numbers.cast(wanted)


@dataclass(frozen=True)
class Needs:
    """What the model says about its input."""

    text: bool
    """To a text model, a CSV column of numbers is still text."""
    table: TableSpec | None = None


def lay_out(
    surveys: Sequence[Survey], wanted: Wanted, options: TextOptions, needs: Needs, verbatim: bool
) -> TextTable:
    """``verbatim`` keeps the CSV columns that the model does not read as text."""
    merged: dict[str, kinds.ValueKind] = {}
    for survey in surveys:
        for name, kind in survey.kinds.items():
            merged[name] = kinds.merge(merged.get(name), kind)
    _refuse_empty(surveys, bool(merged))
    input, csv = _input(wanted, options, list(merged), surveys), options.format == "csv"
    cells = _model_types(input, needs.table)
    types = {
        name: pa.string() if csv and verbatim else kinds.arrow_type(kind) for name, kind in merged.items()
    }
    numeric = [
        name
        for name in columns_of(input)
        if (
            _is_a_number_cell(cells[name], name, surveys, csv)
            if name in cells
            else isinstance(input, list) or (csv and not needs.text and _mostly_numbers(name, surveys))
        )
    ]
    notations = {survey.name: survey.notation(numeric, options.decimal) for survey in surveys}
    for name in columns_of(input):
        if name in numeric:
            types[name] = _number_type(name, surveys, notations)
        elif csv or (kinds.holds_objects(merged[name]) and name not in cells):
            types[name] = pa.string()
    return TextTable(options, input, types, frozenset(numeric), notations)


def _input(wanted: Wanted, options: TextOptions, columns: list[str], surveys: Sequence[Survey]) -> Input:
    if not wanted and options.columns:  # the model's own
        present = [name for name in options.optional if matching(name, columns)]
        return {name: select([name], columns, "the model")[0] for name in (*options.columns, *present)}
    input = select_input(wanted or [PAYLOAD], columns)
    if isinstance(input, list):
        return [name for pattern in wanted for name in _in_order(pattern, columns, surveys)]
    return input


def _model_types(input: Input, table: TableSpec | None) -> dict[str, pa.DataType | None]:
    """For each of the file's columns that is a table model's: the type that the model asks for, if it says."""
    if table is None or (isinstance(input, str) and not table.find([input])):
        return {}
    columns, types = columns_of(input), {each.name: each.type or each.seen for each in table.columns}
    names = list(input) if isinstance(input, dict) else columns
    with reraised(ConfigError, "--column"):
        found = table.find(names) if table.is_open else table.positions(names, isinstance(input, list))
    return dict.fromkeys(columns) | {columns[position]: types[name] for name, position in found.items()}


def _is_a_number_cell(type: pa.DataType | None, name: str, surveys: Sequence[Survey], csv: bool) -> bool:
    if type is not None:
        return is_number(type) and not (csv and pa.types.is_boolean(type))
    is_padded = any(survey.spellings[name].padded for survey in surveys if name in survey.spellings)
    return csv and not is_padded and _mostly_numbers(name, surveys)


def _in_order(pattern: str, columns: list[str], surveys: Sequence[Survey]) -> list[str]:
    names = select([pattern], columns, "--column")
    orders = (order for survey in surveys for order in survey.orders.get(pattern, []))
    return names if len(names) == 1 else settled(pattern, names, orders)


def _refuse_empty(surveys: Sequence[Survey], has_columns: bool) -> None:
    if not any(survey.rows for survey in surveys):
        raise ConfigError("the input has no rows")
    if not has_columns:
        first = next(survey for survey in surveys if survey.rows)
        raise ConfigError(
            f"no record could be read; {first.name}, {(first.first_problem or 'all empty')[:300]}"
        )


def _mostly_numbers(name: str, surveys: Sequence[Survey]) -> bool:
    spellings = [survey.spellings[name] for survey in surveys if name in survey.spellings]
    return 2 * sum(each.numbers for each in spellings) > sum(each.filled for each in spellings)


def _number_type(name: str, surveys: Sequence[Survey], notations: dict[str, Notation]) -> pa.DataType:
    fractional = any(
        notations[survey.name].decimal in survey.spellings[name].fractional_under
        for survey in surveys
        if name in survey.spellings
    )
    return pa.float64() if fractional else pa.int64()
