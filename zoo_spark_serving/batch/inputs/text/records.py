"""What the CSV and JSON readers have in common."""

from __future__ import annotations

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

UNDECODED = re.compile("[\ud800-\udfff]")
_BEFORE_LINE, _BEFORE_TEXT = ", line ", "; the text was: "
PLACE_AND_TEXT = rf"{_BEFORE_TEXT}.*|(?<=^decode: ).*?{_BEFORE_LINE}\d+: "
"""Matches those parts of a bad record's error, as it is written out, that say nothing of its cause."""
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class TextOptions:
    format: str
    """csv or jsonl."""
    columns: tuple[str, ...] = ()
    """The names or patterns of the model's input columns. Without any, a JSON record is a whole request."""
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    optional: tuple[str, ...] = ()
    """Further input columns, which a file may lack."""


class Record(NamedTuple):
    line: int
    cells: dict[str, Any]
    problem: str | None = None


def placed(file: str, line: int, problem: str) -> str:
    return f"{file}{_BEFORE_LINE}{line}: {problem}"


def malformed(line: int, why: str, text: str) -> Record:
    """The row has no cells, so its message is what keeps the text."""
    try:
        shown = text.strip("\r\n").encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeError:
        shown = ascii(text)
    return Record(line, {}, why + _BEFORE_TEXT + shown)


def undecodable(line: int, text: str, options: TextOptions) -> Record:
    return malformed(line, f"not {options.encoding} text; name the file's encoding with --encoding", text)


def text_lines(pieces: Iterable[bytes], encoding: str) -> Iterator[str]:
    """A file's lines with their ends, from its bytes as split at each newline byte."""
    pieces = iter(pieces)
    first = next(pieces, b"")
    encoding = next((name for mark, name in _MARKS.items() if first.startswith(mark)), encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
    rest = ""
    for piece in itertools.chain([first], pieces):
        *lines, rest = (rest + decoder.decode(piece + b"\n")).split("\n")
        # Joined files have a byte-order mark in the middle.
        yield from (line.removeprefix("\ufeff") + "\n" for line in lines)
    if rest:
        yield rest
