"""What the CSV and JSON readers have in common."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...batch.source import BEFORE_LINE, BEFORE_TEXT

UNDECODED = re.compile("[\ud800-\udfff]")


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
    condition: str | None = None
    missing: frozenset[str] = frozenset()
    """The cells of a CSV file that a table model gets as a missing value, besides blank ones."""


class Record(NamedTuple):
    line: int
    cells: dict[str, Any]
    problem: str | None = None
    may_overflow: bool = False
    """A JSON record that may hold a number such as 1e400."""


def placed(file: str, line: int, problem: str) -> str:
    return f"{file}{BEFORE_LINE}{line}: {problem}"


def malformed(line: int, why: str, text: str) -> Record:
    """The row has no cells, so its message is what keeps the text."""
    try:
        shown = text.strip("\r\n").encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeError:
        shown = ascii(text)
    return Record(line, {}, why + BEFORE_TEXT + shown)


def undecodable(line: int, text: str, options: TextOptions, more: str = "") -> Record:
    return malformed(
        line, f"not {options.encoding} text; name the file's encoding with --encoding{more}", text
    )


def text_lines(pieces: Iterable[bytes], encoding: str) -> Iterator[str]:
    """A file's lines with their own ends, from its bytes as split at each newline byte."""
    pieces = iter(pieces)
    first = next(pieces, b"")
    if (marked := json.detect_encoding(first)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        encoding = marked
    decoder, rest = codecs.getincrementaldecoder(encoding)("surrogateescape"), ""
    for piece in itertools.chain([first], pieces):
        whole, end, rest = (rest + decoder.decode(piece + b"\n")).rpartition("\n")
        # Joined files have a byte-order mark in the middle.
        yield from (line.removeprefix("\ufeff") for line in io.StringIO(whole + end, newline=""))
    yield from io.StringIO(rest, newline="")
