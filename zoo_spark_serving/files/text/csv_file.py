"""One CSV file's records. The header is the first row that names the model's input columns."""

from __future__ import annotations

import collections
import csv
import itertools
from collections.abc import Iterable, Iterator

from ...core.errors import ConfigError
from ..job import EXAMPLES
from ..selection import matching
from .records import UNDECODED, Record, TextOptions, malformed, undecodable

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_LINES_IN_A_RECORD = 10_000


class CsvFile:
    def __init__(self, name: str, lines: Iterable[str], options: TextOptions) -> None:
        csv.field_size_limit(2**31 - 1)
        self._options = options
        self._lines = enumerate(lines, 1)
        self._pending = collections.deque(itertools.islice(self._lines, _HEADER_WITHIN_LINES))
        self.delimiter, self._spaced = ",", False
        self._header: list[str] = []
        self._name = name
        self.skipped: collections.Counter[str] = collections.Counter()
        self.places: dict[str, list[str]] = {}
        """By reason: how many rows are no records, and where the first are."""
        if any(line.strip() for _, line in self._pending):
            self._take_header(name)
        self.columns = _unique(self._header)

    def __iter__(self) -> Iterator[Record]:
        while (taken := self._next_line()) is not None:
            number, line = taken
            fields, text = self._fields(line)
            if UNDECODED.search(text):
                yield undecodable(number, text, self._options)
            elif fields is None:
                yield malformed(number, "a quote is not closed, or text follows it", text)
            elif fields == self._header:
                self._skip("the same as the header", number)
            elif not any(field.strip() for field in fields):
                if text.strip(" \r\n") or len(self.columns) == 1:  # There an empty line is a missing value.
                    self._skip("only empty cells", number)
            elif not self._fits(fields):
                yield malformed(number, f"expected {len(self.columns)} fields, got {len(fields)}", text)
            else:
                yield Record(number, dict(zip(self.columns, fields, strict=False)))

    def _skip(self, reason: str, number: int, shown: str = "") -> None:
        self.skipped[reason] += 1
        if self.skipped[reason] <= EXAMPLES:
            self.places.setdefault(reason, []).append(f"{self._name}, line {number}{shown}")

    def _next_line(self) -> tuple[int, str] | None:
        return self._pending.popleft() if self._pending else next(self._lines, None)

    def _fits(self, fields: list[str]) -> bool:
        return len(fields) >= len(self.columns) and not any(fields[len(self.columns) :])

    def _fields(self, line: str) -> tuple[list[str] | None, str]:
        """A quoted cell may span lines, but a stray quote must not swallow the rows after it."""
        if '"' not in line and not self._spaced:
            return line.rstrip("\r\n").split(self.delimiter), line
        borrowed: list[tuple[int, str]] = []

        def lines() -> Iterator[str]:
            yield line
            while len(borrowed) < _MAX_LINES_IN_A_RECORD and (taken := self._next_line()) is not None:
                borrowed.append(taken)
                yield taken[1]

        fields = _split(lines(), self.delimiter, self._spaced)
        if borrowed and (fields is None or not self._fits(fields)):
            self._pending.extendleft(reversed(borrowed))
            return None, line
        return fields, line + "".join(text for _, text in borrowed)

    def _take_header(self, name: str) -> None:
        head = [line for _, line in self._pending]
        found = [
            (index, delimiter, fields)
            for index, line in enumerate(head)
            for delimiter in self._options.delimiter or _DELIMITERS
            if (fields := _names(line, delimiter))
            and all(matching(column, fields) for column in self._options.columns)
        ]
        if not found:
            raise ConfigError(self._no_header(name, head))
        index, self.delimiter, self._header = _likeliest(found, self._options.columns)
        if UNDECODED.search(head[index]):
            raise ConfigError(
                f"{name} is not {self._options.encoding} text; name its encoding with --encoding"
            )
        for pattern in self._options.columns:
            if twice := [c for c in matching(pattern, self._header) if self._header.count(c) > 1]:
                raise ConfigError(
                    f"{name}, line {index + 1}: two columns are called {twice[0]!r}; rename one"
                )
        self._spaced = f"{self.delimiter} " in head[index]
        for number, title in enumerate(head[:index], 1):
            if title.strip():
                self._skip("above the header", number, f": {ascii(title.strip())[:80]}")
        for _ in range(index + 1):
            self._pending.popleft()

    def _no_header(self, name: str, head: list[str]) -> str:
        first = next(line.strip() for line in head if line.strip())
        encoded = UNDECODED.search("".join(head)) or "\0" in first
        hint = "name the file's encoding with --encoding" if encoded else "check --column and --delimiter"
        if any("=" in column for column in self._options.columns):
            hint += ". Beside named inputs, each column needs its input's name, as in user=id,x=a,x=b"
        return (
            f"{name}: no header names {', '.join(map(repr, self._options.columns))} in the first "
            f"{_HEADER_WITHIN_LINES} lines; the file starts with {first[:200]!r}; {hint}"
        )


def _likeliest(
    found: list[tuple[int, str, list[str]]], wanted: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """The first, split into the most fields, unless it is a title that only happens to match a pattern."""
    ranked = sorted(found, key=lambda header: (header[0], -len(header[2])))
    return next((header for header in ranked if len(header[2]) > 1 or header[2][0] in wanted), ranked[0])


def _split(lines: Iterable[str], delimiter: str, spaced: bool) -> list[str] | None:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), [])
    except csv.Error:
        return None


def _names(line: str, delimiter: str) -> list[str]:
    names = [name.strip() for name in _split([line], delimiter, True) or []]
    while names and not names[-1]:
        names.pop()
    return names


def _unique(header: list[str]) -> list[str]:
    names: list[str] = []
    for position, name in enumerate(header):
        names.append(name if name and name not in names else f"{name}_c{position}")
    return names
