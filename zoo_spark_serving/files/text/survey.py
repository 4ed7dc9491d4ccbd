"""The first pass over a text file, on a worker. It finds the columns, their types, and how numbers are written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import ConfigError
from ..condition import mentions
from ..selection import matching
from .csv_file import CsvFile
from .json_file import json_records
from .records import Record, TextOptions
from .values import (
    OTHER_MARK,
    Notation,
    ValueKind,
    are_int64,
    as_text,
    kind_of_cells,
    kind_of_json,
    merge_kinds,
    tidy,
)

_CHUNK_ROWS, _CHUNK_CHARS = 4096, 2**24
_FEWEST_CLEAR_CELLS = 3
"""It takes this many cells such as 0,5 to settle the decimal mark of a cell such as 1,125."""


class Chunks:
    """Parses a CSV or JSON file, and yields its records in lists of a bounded size. Both passes use this."""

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


@dataclass
class NumberCounts:
    """Counts of the cells in one column of one file, which show whether and how the column holds numbers."""

    filled: int = 0
    numbers: int = 0
    missing: int = 0
    """Cells such as NA, which pandas reads as a missing value. NaN counts as a number instead."""
    booleans: int = 0
    """Cells that say true or false."""
    padded: int = 0
    """Cells such as 007, which are codes unless the model asks for a number."""
    unambiguous: Counter[str] = field(default_factory=Counter)
    """By decimal mark, the cells that are numbers only with that mark, such as 0,5."""
    ambiguous: Counter[str] = field(default_factory=Counter)
    """By the mark in them, the cells in which it may stand for decimals or for thousands, such as 1,234."""
    first_ambiguous: tuple[int, str] | None = None
    """The line and the text of the first such cell."""
    fractional_under: frozenset[str] = frozenset()
    """The decimal marks with which not all of the numbers fit an int64."""

    def add(self, cells: pa.Array, lines: list[int], missing: Collection[str]) -> None:
        self.booleans += _count(pc.match_substring_regex(cells, r"(?i)^\s*(true|false)\s*$"))
        is_missing, cells = pc.is_in(cells, pa.array(sorted(missing), pa.string())), tidy(cells)
        plain = {mark: Notation(mark).plain(cells) for mark in OTHER_MARK}
        point, comma = plain["."].is_valid(), plain[","].is_valid()
        self.filled += len(cells) - cells.null_count
        self.numbers += _count(pc.or_(point, comma))
        self.missing += _count(pc.and_not(is_missing, pc.or_(point, comma)))
        self.padded += _count(pc.match_substring_regex(cells, r"^0\d"))
        self.unambiguous.update(
            {".": _count(pc.and_not(point, comma)), ",": _count(pc.and_not(comma, point))}
        )
        self.fractional_under |= {mark for mark, numbers in plain.items() if not are_int64(numbers)}
        differs = pc.not_equal(plain["."], plain[","])
        if (first := pc.index(differs, True).as_py()) >= 0:
            self.first_ambiguous = self.first_ambiguous or (lines[first], cells[first].as_py())
            for mark in OTHER_MARK:
                self.ambiguous[mark] += _count(pc.match_substring(cells.filter(differs), mark))


def _evident_notation(unambiguous: Counter[str], ambiguous: Counter[str], delimiter: str) -> Notation | None:
    """The notation that a file's cells show, or None if the user must be asked.

    A few unambiguous cells may be typing errors, so they do not decide the value of many ambiguous ones.
    """
    mark = "," if unambiguous[","] > unambiguous["."] else "."
    other = OTHER_MARK[mark]
    support, against = unambiguous[mark], unambiguous[other]
    is_usual = mark == "." and delimiter != ";"
    is_evident = support >= max(_FEWEST_CLEAR_CELLS, 10 * against, ambiguous[mark] / 20)
    if ambiguous[mark] and not (is_usual or is_evident):
        return None
    # Reading 1.125 as 1125 needs stronger evidence than reading it as a decimal. In a comma-separated file, other
    # cells are never evidence enough.
    is_proven = is_evident and mark != delimiter
    if ambiguous[other] > support or (ambiguous[other] and not against and not is_proven):
        return None
    return Notation(mark, grouped=bool(support) and not against)


def _count(flags: pa.Array) -> int:
    """This avoids ``true_count``, which can crash the process in pyarrow 15."""
    return pc.sum(flags, min_count=0).as_py()


@dataclass
class Survey:
    """What the first pass found in one file, or in one split of a large file."""

    name: str
    rows: int = 0
    delimiter: str | None = None
    """The delimiter of a CSV file, or None for JSON."""
    skipped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """``skipped`` counts the skipped CSV rows by reason. ``places`` says where the first few of each are."""
    first_problem: str | None = None
    kinds: dict[str, ValueKind] = field(default_factory=dict)
    number_counts: dict[str, NumberCounts] = field(default_factory=dict)
    """Only the columns that may be read as numbers have these."""
    orders: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    """For each pattern, the orders in which the header or the JSON records list the columns that it matches."""

    def notation(self, columns: Iterable[str], decimal: str | None) -> Notation:
        """How this file writes the numbers in these ``columns``. ``decimal`` is the user's ``--decimal``."""
        if decimal or self.delimiter is None:
            return Notation(decimal or ".", grouped=self.delimiter is not None)
        number_counts = {name: self.number_counts[name] for name in columns if name in self.number_counts}
        unambiguous = sum((each.unambiguous for each in number_counts.values()), Counter[str]())
        ambiguous = sum((each.ambiguous for each in number_counts.values()), Counter[str]())
        if notation := _evident_notation(unambiguous, ambiguous, self.delimiter):
            return notation
        line, cell, name = min(
            (*each.first_ambiguous, name) for name, each in number_counts.items() if each.first_ambiguous
        )
        raise ConfigError(
            f"{self.name}, line {line}: {cell!r} in column {name!r} may have decimals or thousands, "
            "and the file's other numbers do not settle it; give --decimal , or --decimal ."
        )


def survey_file(name: str, lines: Iterable[str], options: TextOptions, numeric: bool) -> Survey:
    """Makes the first pass over one file or split. ``numeric`` says that the input columns may be read as numbers."""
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
        counted = {column for column in survey.kinds if mentions(options.condition, column)}
        for pattern in (*options.columns, *options.optional) if numeric else ():
            counted.update(columns := matching(pattern, list(survey.kinds)))
            _add_orders(survey, pattern, columns, chunk)
        for column in counted:
            cells = as_text([record.cells.get(column) for record in chunk], bool(chunks.csv))
            survey.number_counts.setdefault(column, NumberCounts()).add(
                cells, [record.line for record in chunk], options.missing
            )
    return survey


def _add_orders(survey: Survey, pattern: str, columns: list[str], chunk: list[Record]) -> None:
    orders = [tuple(columns)]
    if survey.delimiter is None and len(columns) > 1:
        matched, layouts = set(columns), dict.fromkeys(tuple(record.cells) for record in chunk)
        orders = [tuple(key for key in keys if key in matched) for keys in layouts]
    # Only the longest orders can be complete, and two of them are enough to show that they differ.
    distinct = list(dict.fromkeys([*survey.orders.get(pattern, []), *orders]))
    longest = max(map(len, distinct))
    survey.orders[pattern] = [order for order in distinct if len(order) == longest][:2]


def _add_kinds(survey: Survey, chunk: list[Record], options: TextOptions) -> None:
    if survey.delimiter is None:
        names = list({name for record in chunk for name in record.cells})
        inputs = {name for pattern in options.columns for name in matching(pattern, names)}
        inputs = set() if options.for_a_prompt else inputs
        for record in chunk:
            for name, value in record.cells.items():
                kind = kind_of_json(value, exact=name not in inputs)
                survey.kinds[name] = merge_kinds(survey.kinds.get(name), kind)
        return
    for name, kind in survey.kinds.items():
        cells = as_text([record.cells.get(name) for record in chunk], True)
        survey.kinds[name] = merge_kinds(kind, kind_of_cells(cells, survey.delimiter != ";"))
