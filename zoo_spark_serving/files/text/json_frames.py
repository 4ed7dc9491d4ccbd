"""Where each JSON record starts and ends. The decoder tells, except for a broken one."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_ARRAY_END = re.compile(r"[\s,]*(\][\s,]*)?")
_VISIBLE = re.compile(r"\S")
_KEY = re.compile(r'"[^"\n]*"\s*:')
_BRACKET = re.compile(r"[{}\[\]]")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}\[\]]')


class Frame(NamedTuple):
    line: int
    text: str
    value: Any = None
    """None where the text is no sound record."""
    may_hold_more: bool = False


class Frames:
    def __init__(self, lines: Iterable[str], decoder: json.JSONDecoder) -> None:
        self._lines, self._decoder = (line.rstrip("\r\n") + "\n" for line in lines), decoder
        self._text = ""
        """Whole lines, of which those before ``_at`` are done with."""
        self._at, self._line = 0, 1
        self._sound_until = 0
        """The rest of a line with a broken record is checked only once."""

    def __iter__(self) -> Iterator[Frame]:
        while self._at < len(self._text) or self._read_on():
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

    def _read_on(self) -> bool:
        """Doubles the unread text, so that a long record is not parsed once for each of its lines."""
        more, wanted = [], len(self._text) - self._at
        for line in self._lines:
            more.append(line)
            if (wanted := wanted - len(line)) <= 0:
                break
        if more:
            done = self._line_start()
            self._text = self._text[done:] + "".join(more)
            self._at, self._sound_until = self._at - done, 0
        return bool(more)

    def _line_start(self) -> int:
        return self._text.rfind("\n", 0, self._at) + 1

    def _record(self) -> Frame:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                return Frame(self._line, self._take(end), value)
            except json.JSONDecodeError as error:
                if _VISIBLE.search(self._text, error.pos) or not self._read_on():
                    return self._broken()
            except (ValueError, RecursionError):
                return self._broken()

    def _broken(self) -> Frame:
        """It ends where its brackets close, if whole records fill the rest of the line."""
        text, stop = self._text, self._text.index("\n", self._at)
        end = _closed_at(text, self._at, stop, _STRING_OR_BRACKET)
        if not self._records_follow(end, stop) and re.sub(r"\\.", "", text[self._at : stop]).count('"') % 2:
            end = _closed_at(text, self._at, stop, _BRACKET)  # A stray quote turns strings inside out.
        if end and self._records_follow(end, stop):
            return Frame(self._line, self._take(end))
        return self._unread(self._block_end())

    def _stray(self) -> Frame:
        """Something that is no record: an item between an array's records, a record's remains, or a line."""
        start, stop = _past(_BETWEEN_RECORDS, self._text, self._at), self._text.index("\n", self._at)
        if _KEY.match(self._text, start):
            return self._unread(self._block_end())
        if self._text.endswith("}", 0, self._at) and "[" not in self._text[self._at : start]:
            with contextlib.suppress(ValueError):
                if self._records_follow(end := self._decoder.raw_decode(self._text, start)[1], stop):
                    self._take(start)
                    return Frame(self._line, self._take(end))
        return self._unread(stop)

    def _unread(self, end: int) -> Frame:
        line, text = self._line, self._take(end)
        return Frame(line, text, may_hold_more="{" in text[1:])

    def _records_follow(self, at: int | None, stop: int) -> bool:
        """An object that is nested in a broken record has that record's closing brace after it."""
        while at is not None and stop != self._sound_until:
            if _ARRAY_END.fullmatch(self._text, at, stop):
                self._sound_until = stop
            elif self._text[at := _past(_BETWEEN_ITEMS, self._text, at)] == "{":
                at = _closed_at(self._text, at, stop, _STRING_OR_BRACKET)
            else:
                return False
        return at is not None

    def _block_end(self) -> int:
        """What a record holds is indented, so a cut record ends where something else starts as far left."""
        lead = self._text[self._line_start() : self._at]
        indent = len(lead) if _BETWEEN_RECORDS.fullmatch(lead) else _indent(lead)
        lines = self._lines_ahead()
        length = len(previous := next(lines))
        is_pretty, is_flat, is_lost = previous.strip() == "{", False, False
        for line in lines:
            if (first := line.lstrip()[:1]) and _indent(line) <= indent:
                is_flat |= first == '"'
                # Without indentation, nothing tells a list's objects from the records after it.
                is_lost |= is_flat and first == "{" and previous.rstrip().endswith("[")
                if first == "}" and not is_flat:
                    return self._at + length + _indent(line) + 1
                if not is_lost and (first == "{" if is_pretty else first not in '}]",'):
                    break
            length, previous = length + len(line), line
        return self._at + length

    def _lines_ahead(self) -> Iterator[str]:
        seen = 0
        while self._at + seen < len(self._text) or self._read_on():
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
