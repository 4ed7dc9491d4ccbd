"""The second pass over text files: records become Arrow batches of the one schema that fits them all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConfigError
from ..selection import Input, Wanted, columns_of, select, select_input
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


def lay_out(
    surveys: Sequence[Survey], wanted: Wanted, options: TextOptions, *, takes_text: bool, verbatim: bool
) -> TextTable:
    """``verbatim`` keeps the CSV columns that the model does not read as text."""
    merged: dict[str, kinds.ValueKind] = {}
    for survey in surveys:
        for name, kind in survey.kinds.items():
            merged[name] = kinds.merge(merged.get(name), kind)
    _refuse_empty(surveys, bool(merged))
    input = select_input(wanted or [PAYLOAD], list(merged))
    if isinstance(input, list):
        input = [name for pattern in wanted for name in _in_order(pattern, list(merged), surveys)]
    csv = options.format == "csv"
    types = {
        name: pa.string() if csv and verbatim else kinds.arrow_type(kind) for name, kind in merged.items()
    }
    numeric = [
        name
        for name in columns_of(input)
        if isinstance(input, list) or (csv and not takes_text and _mostly_numbers(name, surveys))
    ]
    notations = {survey.name: survey.notation(numeric, options.decimal) for survey in surveys}
    for name in columns_of(input):
        if name in numeric:
            types[name] = _number_type(name, surveys, notations)
        elif csv or kinds.holds_objects(merged[name]):
            types[name] = pa.string()
    return TextTable(options, input, types, frozenset(numeric), notations)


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
