"""Parses one JSON file into records, which may stand one on a line, be pretty-printed, or be in an array.

Python's decoder finds the end of a valid record. Most of this file finds the end of a broken one, so that it costs no
other record.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .records import UNDECODED, Record, TextOptions, malformed, undecodable

PAYLOAD = "payload"
Numeral = bytes
"""A number with a fraction or an exponent. It is kept as the bytes that spell it until its column's type is known."""
_DIGITS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_ARRAY_END = re.compile(r"[\s,]*(\][\s,]*)?")
_VISIBLE = re.compile(r"\S")
_KEY = re.compile(r'"[^"\n]*"\s*:')
_BRACKET = re.compile(r"[{}\[\]]")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}\[\]]')


def json_records(lines: Iterable[str], options: TextOptions) -> Iterator[Record]:
    """Yields the file's records. Without input columns, each record's text is a request, in the column ``payload``."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=str.encode)
    for piece in RecordSplitter(lines, decoder):
        if UNDECODED.search(piece.text):
            yield undecodable(piece.line, piece.text, options, _more(piece))
        elif options.columns or (piece.may_hold_more and piece.text.startswith("{")):
            yield _record(piece, decoder)
        else:
            yield Record(piece.line, {PAYLOAD: piece.text.strip()})


def _record(piece: RecordText, decoder: json.JSONDecoder) -> Record:
    try:
        value = decoder.decode(piece.text) if piece.value is None else piece.value
        if re.search(r"\\u[dD]", piece.text):
            # This raises for half a surrogate pair, which Arrow could not store.
            json.dumps(value, ensure_ascii=False, default=float).encode()
    except json.JSONDecodeError as error:
        why = f"not valid JSON: {error.msg.removesuffix(' at')}"
    except (ValueError, RecursionError) as error:
        why = f"not usable JSON: {error}"
    else:
        if isinstance(value, dict):
            return Record(piece.line, value, may_overflow=_may_overflow(piece.text))
        why = "not a JSON object"
    return malformed(piece.line, why + _more(piece), piece.text)


def _more(piece: RecordText) -> str:
    return "; the unread text may hold more records" * piece.may_hold_more


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is given twice")
    return value


def _may_overflow(text: str) -> bool:
    """Quickly tests whether the text may hold a number that is too large for a float.

    A number as large as 1e309 needs an exponent of three digits, or else at least 210 digits before its exponent.
    """
    shape = text.encode().translate(_DIGITS_ALIKE, b"+")
    return b"e000" in shape or b"0" * 210 in shape


def too_large_in(value: Any) -> str | None:
    """The first number in ``value`` that no float can hold, or None."""
    numerals: list[Numeral] = []
    json.dumps(value, default=numerals.append)
    return next((each.decode() for each in numerals if math.isinf(float(each))), None)


def with_floats(value: Any) -> Any:
    """The value with each ``Numeral`` as a float."""
    if type(value) is list:
        return [float(item) if type(item) is Numeral else with_floats(item) for item in value]
    if type(value) is dict:
        return {name: with_floats(item) for name, item in value.items()}
    return float(value) if type(value) is Numeral else value


def as_json(value: Any) -> str:
    """Returns the value as JSON text, with each number spelt as it was in the file.

    A ``Numeral`` is first written as a string between two lone surrogates, which mark the quotes to remove. No record
    holds a lone surrogate of its own.
    """
    text = json.dumps(value, ensure_ascii=False, default=lambda numeral: f"\ud800{numeral.decode()}\ud801")
    return text.replace('"\ud800', "").replace('\ud801"', "")


class RecordText(NamedTuple):
    line: int
    text: str
    value: Any = None
    """The decoded record, or None if the text is not a valid one."""
    may_hold_more: bool = False
    """The end of a broken record could not be found, so the text may hold further records."""


class RecordSplitter:
    """Cuts a file's lines into the text of each record, and reads no further ahead than it must."""

    def __init__(self, lines: Iterable[str], decoder: json.JSONDecoder) -> None:
        self._lines, self._decoder = (line.rstrip("\r\n") + "\n" for line in lines), decoder
        self._text = ""
        """The lines that have been read. The text before the index ``_at`` has been handed out."""
        self._at, self._line = 0, 1
        self._checked_until = 0
        """The end of a line whose rest is known to hold whole records, so that it is checked only once."""

    def __iter__(self) -> Iterator[RecordText]:
        while self._at < len(self._text) or self._read_more():
            start = _past(_BETWEEN_RECORDS, self._text, self._at)
            if start == len(self._text):
                self._take(start)
            elif self._text[start] == "{":
                self._take(start)
                yield self._record()
            else:
                self._take(max(self._at, self._text.rfind("\n", self._at, start) + 1))
                yield self._stray()

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is not parsed once for each of its lines."""
        more, wanted = [], len(self._text) - self._at
        for line in self._lines:
            more.append(line)
            if (wanted := wanted - len(line)) <= 0:
                break
        if more:
            done = self._line_start()
            self._text = self._text[done:] + "".join(more)
            self._at, self._checked_until = self._at - done, 0
        return bool(more)

    def _line_start(self) -> int:
        return self._text.rfind("\n", 0, self._at) + 1

    def _record(self) -> RecordText:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                return RecordText(self._line, self._take(end), value)
            except json.JSONDecodeError as error:
                if _VISIBLE.search(self._text, error.pos) or not self._read_more():
                    return self._broken()
            except (ValueError, RecursionError):
                return self._broken()

    def _broken(self) -> RecordText:
        """A broken record ends where its brackets close, if whole records fill the rest of that line."""
        text, stop = self._text, self._text.index("\n", self._at)
        end = _closed_at(text, self._at, stop, _STRING_OR_BRACKET)
        if not self._records_follow(end, stop) and re.sub(r"\\.", "", text[self._at : stop]).count('"') % 2:
            end = _closed_at(text, self._at, stop, _BRACKET)  # A stray quote hides where strings end.
        if end and self._records_follow(end, stop):
            return RecordText(self._line, self._take(end))
        return self._unread(self._block_end())

    def _stray(self) -> RecordText:
        """Takes text that does not start a record: an array's other item, the rest of a cut record, or a line."""
        start, stop = _past(_BETWEEN_RECORDS, self._text, self._at), self._text.index("\n", self._at)
        if _KEY.match(self._text, start):
            return self._unread(self._block_end())
        if self._text.endswith("}", 0, self._at) and "[" not in self._text[self._at : start]:
            with contextlib.suppress(ValueError):
                if self._records_follow(end := self._decoder.raw_decode(self._text, start)[1], stop):
                    self._take(start)
                    return RecordText(self._line, self._take(end))
        return self._unread(stop)

    def _unread(self, end: int) -> RecordText:
        line, text = self._line, self._take(end)
        return RecordText(line, text, may_hold_more="{" in text[1:])

    def _records_follow(self, at: int | None, stop: int) -> bool:
        """Whether only whole records stand between ``at`` and ``stop``.

        That is not so after an object that is nested in a broken record, since the record's own closing brace
        follows.
        """
        while at is not None and stop != self._checked_until:
            if _ARRAY_END.fullmatch(self._text, at, stop):
                self._checked_until = stop
            elif self._text[at := _past(_BETWEEN_ITEMS, self._text, at)] == "{":
                at = _closed_at(self._text, at, stop, _STRING_OR_BRACKET)
            else:
                return False
        return at is not None

    def _block_end(self) -> int:
        """Finds a broken record's end by indentation: it ends where something else starts as far to the left."""
        lead = self._text[self._line_start() : self._at]
        indent = len(lead) if _BETWEEN_RECORDS.fullmatch(lead) else _indent(lead)
        lines = self._lines_ahead()
        length = len(previous := next(lines))
        is_pretty, is_flat, is_ambiguous = previous.strip() == "{", False, False
        for line in lines:
            if (first := line.lstrip()[:1]) and _indent(line) <= indent:
                is_flat |= first == '"'
                # Without indentation, the objects in a record's list cannot be told from the records after it.
                is_ambiguous |= is_flat and first == "{" and previous.rstrip().endswith("[")
                if first == "}" and not is_flat:
                    return self._at + length + _indent(line) + 1
                if not is_ambiguous and (first == "{" if is_pretty else first not in '}]",'):
                    break
            length, previous = length + len(line), line
        return self._at + length

    def _lines_ahead(self) -> Iterator[str]:
        seen = 0
        while self._at + seen < len(self._text) or self._read_more():
            start = self._at + seen
            line = self._text[start : self._text.index("\n", start) + 1]
            seen += len(line)
            yield line


def _closed_at(text: str, start: int, stop: int, tokens: re.Pattern[str]) -> int | None:
    """The end of the bracket that closes the one at ``start``, if all between them pair up."""
    closers = []
    for token in tokens.finditer(text, start, stop):
        mark = text[token.start()]
        if mark in "{[":
            closers.append("}" if mark == "{" else "]")
        elif mark != '"' and mark != closers.pop():
            return None
        if not closers:
            return token.end()
    return None


def _past(filler: re.Pattern[str], text: str, start: int) -> int:
    return filler.match(text, start).end()  # type: ignore[union-attr]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
