"""One JSON file's records: one a line, pretty-printed, or in an array. A broken one costs no other."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .records import UNDECODED, Record, TextOptions, malformed, undecodable

PAYLOAD = "payload"
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
# A string cannot span lines, so one that is not closed ends with its line.
_STRING_OR_BRACE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}]')


def json_records(lines: Iterable[str], options: TextOptions) -> Iterator[Record]:
    """Without input columns, each record's text is one request, in the column ``payload``."""
    for number, text in _Framer().frames(lines):
        if UNDECODED.search(text):
            yield undecodable(number, text, options)
        elif not options.columns:
            yield Record(number, {PAYLOAD: text.strip()})
        else:
            yield _parse(number, text)


def _parse(number: int, text: str) -> Record:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        return malformed(number, f"not valid JSON: {error.msg}", text)
    except (ValueError, RecursionError) as error:
        return malformed(number, f"not usable JSON: {error}", text)
    return Record(number, value) if isinstance(value, dict) else malformed(number, "not a JSON object", text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is given twice")
    return value


class _Framer:
    """Finds where records start and end by their braces, without parsing them."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._first_line = self._indent = self._depth = 0

    def frames(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(lines, 1):
            if self._parts and self._starts_another(line):
                yield self._close()
            position = 0
            while position < len(line):
                if not self._parts:
                    start = _BETWEEN_RECORDS.match(line, position).end()  # type: ignore[union-attr]
                    if not line.startswith("{", start):
                        if start < len(line):
                            yield number, line[position:]
                        break
                    self._first_line, self._indent, position = number, _indent(line), start
                end = self._scan(line, position)
                self._parts.append(line[position:end])
                position = end
                if self._depth == 0:
                    yield self._close()
        if self._parts:
            yield self._close()

    def _starts_another(self, line: str) -> bool:
        """What a record holds is indented, so a cut record ends where something else starts as far left."""
        first = line.lstrip()[:1]
        if not first or _indent(line) > self._indent:
            return False
        return first == "{" if self._parts[0].strip() == "{" else first not in '}]",'

    def _scan(self, line: str, position: int) -> int:
        for token in _STRING_OR_BRACE.finditer(line, position):
            self._depth += {"{": 1, "}": -1}.get(line[token.start()], 0)
            if self._depth == 0:
                return token.end()
        return len(line)

    def _close(self) -> tuple[int, str]:
        text, self._parts, self._depth = "".join(self._parts), [], 0
        return self._first_line, text


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
