"""The second pass over text files: records become Arrow batches of the one schema that fits them all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..selection import Input, columns_of
from .json_file import Numeral, too_large_in, with_floats
from .numbers import Notation, tidy
from .records import Record, TextOptions, placed
from .survey import Chunks, as_text

PROBLEM = "_zs_problem"
UNDECIDED = "_zs_undecided"
"""Whether a cell that the condition needs is unreadable."""

Problems = dict[int, str]
"""By row."""


class Reading(NamedTuple):
    """How one of the file's columns is turned into one of the table's."""

    name: str
    type: pa.DataType
    notations: dict[str, Notation] | None = None
    """By file, where its cells are parsed as numbers."""
    missing: frozenset[str] = frozenset()
    """The cells that stand for a missing value, besides blank ones."""


@dataclass(frozen=True)
class TextTable:
    options: TextOptions
    input: Input
    readings: dict[str, Reading]
    parsed: dict[str, str]
    """For the input columns that are kept otherwise than the model gets them: the model's hidden column."""
    compared: dict[str, str]
    """For the columns that the condition names: the hidden column that it sees."""

    @property
    def schema(self) -> pa.Schema:
        fields = [(column, reading.type) for column, reading in self.readings.items()]
        return pa.schema([*fields, (PROBLEM, pa.string()), *[(UNDECIDED, pa.bool_())] * bool(self.compared)])

    @property
    def inputs(self) -> set[str]:
        return {self.parsed.get(name, name) for name in columns_of(self.input)}

    @property
    def has_number_inputs(self) -> bool:
        return any(self.readings[column].notations for column in self.inputs)

    def batches(self, file: str, lines: Iterable[str]) -> Iterator[pa.RecordBatch]:
        for chunk in Chunks(file, lines, self.options):
            arrays, problems = self._columns(file, chunk)
            messages: list[str | None] = [None] * len(chunk)
            for row in set().union(*problems.values()):
                causes = dict.fromkeys(found[row] for found in problems.values() if row in found)
                messages[row] = placed(os.path.basename(file), chunk[row].line, "; ".join(causes))
            arrays.append(pa.array(messages, pa.string()))
            if self.compared:
                undecided = set(problems[PROBLEM]).union(*map(problems.__getitem__, self.compared.values()))
                arrays.append(pa.array([row in undecided for row in range(len(chunk))]))
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _columns(self, file: str, chunk: list[Record]) -> tuple[list[pa.Array], dict[str, Problems]]:
        arrays, inputs = [], self.inputs
        problems = {PROBLEM: {row: record.problem for row, record in enumerate(chunk) if record.problem}}
        for column, (name, type, notations, missing) in self.readings.items():
            values, found = [record.cells.get(name) for record in chunk], problems.setdefault(column, {})
            values = [None if value in missing else value for value in values] if missing else values
            if notations:
                arrays.append(
                    _numbers(name, self._cells(values, notations[file]), notations[file], type, found)
                )
                continue
            if column in inputs:
                _drop_too_large(name, chunk, values, found)
            if self.options.format == "csv" or type == pa.string():
                arrays.append(as_text(values, self.options.format == "csv").cast(type))
            else:
                arrays.append(pa.array(with_floats(values), type))
        return arrays, problems

    def _cells(self, values: list[Any], notation: Notation) -> pa.Array:
        is_csv = self.options.format == "csv"
        if not is_csv and notation.decimal == ",":  # which is the mark of JSON's strings, not of its numbers
            values = [each.replace(b".", b",") if type(each) is Numeral else each for each in values]
        return as_text(values, is_csv)


def _numbers(name: str, cells: pa.Array, notation: Notation, type: pa.DataType, found: Problems) -> pa.Array:
    tidied = tidy(cells)
    numbers = notation.plain(tidied).cast(type)  # A truth value has become 1 or 0.
    mark = " with a decimal comma" if notation.decimal == "," else ""
    for row in pc.indices_nonzero(pc.and_not(tidied.is_valid(), numbers.is_valid())).to_pylist():
        found[row] = f"column {name!r} holds {cells[row].as_py()!r}, which is not a number{mark}"
    if not pa.types.is_floating(type) or not pc.any(pc.is_inf(numbers)).as_py():
        return numbers
    overflowed = pc.and_not(pc.is_inf(numbers), pc.match_substring(tidied, "inf"))
    for row in pc.indices_nonzero(overflowed).to_pylist():
        found[row] = _too_large(name, cells[row].as_py())
    return pc.if_else(overflowed, None, numbers)


def _drop_too_large(name: str, chunk: list[Record], values: list[Any], found: Problems) -> None:
    for row, record in enumerate(chunk):
        if record.may_overflow and (numeral := too_large_in(values[row])):
            values[row], found[row] = None, _too_large(name, numeral)


def _too_large(name: str, numeral: str) -> str:
    return f"column {name!r} holds {numeral!r}, which is too large for a 64-bit float"
