"""The first pass over text files: their columns, and how they spell numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ...core.errors import ConfigError
from ..condition import mentions
from ..selection import matching
from . import kinds
from .csv_file import CsvFile
from .json_file import as_json, json_records
from .numbers import Notation, Spelling, shown_notation
from .order import ColumnOrder, fullest
from .records import Record, TextOptions

_CHUNK_ROWS, _CHUNK_CHARS = 4096, 2**24


class Chunks:
    """A file's records, a bounded number of rows and characters at a time."""

    def __init__(self, name: str, lines: Iterable[str], options: TextOptions) -> None:
        self._chars = 0
        counted = self._count(lines)
        self.csv = CsvFile(name, counted, options) if options.format == "csv" else None
        self._records = self.csv or json_records(counted, options)

    def __iter__(self) -> Iterator[list[Record]]:
        chunk = []
        for record in self._records:
            chunk.append(record)
            if len(chunk) == _CHUNK_ROWS or self._chars > _CHUNK_CHARS:
                yield chunk
                chunk, self._chars = [], 0
        if chunk:
            yield chunk

    def _count(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self._chars += len(line)
            yield line


def as_text(values: list[Any], blank_is_null: bool) -> pa.Array:
    """Strings as they are, and other values as JSON."""
    if blank_is_null:
        return pa.array([value or None for value in values], pa.string())
    texts = [v if v is None or isinstance(v, str) else as_json(v) for v in values]
    return pa.array(texts, pa.string())


@dataclass
class Survey:
    name: str
    rows: int = 0
    delimiter: str | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """As in ``CsvFile``."""
    first_problem: str | None = None
    kinds: dict[str, kinds.ValueKind] = field(default_factory=dict)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    """For the columns that may be read as numbers."""
    orders: dict[str, list[ColumnOrder]] = field(default_factory=dict)
    """By pattern: how the header, or the records with most of its columns, list them."""

    def notation(self, columns: Iterable[str], decimal: str | None) -> Notation:
        if decimal or self.delimiter is None:
            return Notation(decimal or ".", grouped=self.delimiter is not None)
        spellings = {name: self.spellings[name] for name in columns if name in self.spellings}
        witnesses = sum((spelling.witnesses for spelling in spellings.values()), Counter[str]())
        ambiguous = sum((spelling.ambiguous for spelling in spellings.values()), Counter[str]())
        if notation := shown_notation(witnesses, ambiguous, self.delimiter):
            return notation
        line, cell, name = min(
            (*each.first_ambiguous, name) for name, each in spellings.items() if each.first_ambiguous
        )
        raise ConfigError(
            f"{self.name}, line {line}: {cell!r} in column {name!r} may have decimals or thousands, "
            "and the file's other numbers do not settle it; give --decimal , or --decimal ."
        )


def survey_file(name: str, lines: Iterable[str], options: TextOptions, numeric: bool) -> Survey:
    """``numeric`` says that input columns may be read as numbers."""
    chunks = Chunks(name, lines, options)
    survey = Survey(name)
    if chunks.csv:
        survey.delimiter = chunks.csv.delimiter
        survey.skipped, survey.places = chunks.csv.skipped, chunks.csv.places
        survey.kinds = dict.fromkeys(chunks.csv.columns)
    for chunk in chunks:
        survey.rows += len(chunk)
        problems = (f"line {record.line}: {record.problem}" for record in chunk if record.problem)
        survey.first_problem = survey.first_problem or next(problems, None)
        _add_kinds(survey, chunk, options)
        spelt = {column for column in survey.kinds if mentions(options.condition, column)}
        for pattern in (*options.columns, *options.optional) if numeric else ():
            spelt.update(columns := matching(pattern, list(survey.kinds)))
            _add_orders(survey, pattern, columns, chunk)
        for column in spelt:
            cells = as_text([record.cells.get(column) for record in chunk], bool(chunks.csv))
            survey.spellings.setdefault(column, Spelling()).add(
                cells, [record.line for record in chunk], options.missing
            )
    return survey


def _add_orders(survey: Survey, pattern: str, columns: list[str], chunk: list[Record]) -> None:
    orders = [tuple(columns)]
    if survey.delimiter is None and len(columns) > 1:
        matched, layouts = set(columns), dict.fromkeys(tuple(record.cells) for record in chunk)
        orders = [tuple(key for key in keys if key in matched) for keys in layouts]
    survey.orders[pattern] = fullest([*survey.orders.get(pattern, []), *orders])


def _add_kinds(survey: Survey, chunk: list[Record], options: TextOptions) -> None:
    if survey.delimiter is None:
        names = list({name for record in chunk for name in record.cells})
        inputs = {name for pattern in options.columns for name in matching(pattern, names)}
        for record in chunk:
            for name, value in record.cells.items():
                kind = kinds.kind_of_json(value, exact=name not in inputs)
                survey.kinds[name] = kinds.merge(survey.kinds.get(name), kind)
        return
    for name, kind in survey.kinds.items():
        cells = as_text([record.cells.get(name) for record in chunk], True)
        survey.kinds[name] = kinds.merge(kind, kinds.kind_of_cells(cells, survey.delimiter != ";"))
