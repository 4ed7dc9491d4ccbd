"""The template for JSON formats. Rows have the same text, with numbers or arrays of numbers in its gaps.

In ``{"instances": [{"x": [1, 2], "y": 3}]}`` the gaps are ``[1, 2]`` and ``3``. Their numbers are parsed straight into
a buffer of doubles, by simdjson. Where simdjson has no build, as on Python 3.14, orjson parses them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import orjson

from ...core.columns.reading import cast_numbers, exact_integers_below
from ...core.tensors import BYTES, STRING, Tensors
from ..base import Layout
from ..reading import specs_for
from . import ByteRows, DecodedRow, in_chunks, windows

try:
    import simdjson
except ImportError:
    simdjson = None  # type: ignore[assignment]

_STRING_OR_NUMBERS = re.compile(rb'"(?:[^"\\]|\\.)*"|(?P<numbers>(?:\[[\[\s]*)?-?\d[\d\s,.eE+\-\[\]]*)')
_NUMBER_AND_SPACE = b"0123456789+-.eE \t\r\n"
_END_OF_ROW = -7.25e300  # This unlikely number follows each row where several are parsed as one array.
_SEPARATOR = b",%r," % _END_OF_ROW
_ROWS_PARSED_TOGETHER = (
    32  # If one of this many rows is not all numbers, they are all parsed again one by one.
)

_ParseNumbers = Callable[[bytes], memoryview]
"""Parses a JSON array into a buffer of doubles. It may flatten nested arrays without checking their shape."""
_NOT_NUMBERS = (ValueError, TypeError, RuntimeError, AttributeError, OverflowError)
"""What such a parser raises for anything but an array of numbers."""


@dataclass(frozen=True)
class _Gap:
    name: str
    shape: tuple[int, ...]
    size: int
    dtype: np.dtype
    """The dtype that the model takes. It decides whether reading the numbers as doubles could change them."""
    skeleton: bytes
    """The gap's brackets and commas, which a row must repeat exactly."""
    after: bytes
    """The fixed text up to the next gap, or to the end of the row."""


@dataclass
class JsonTemplate:
    layout: Layout
    before: bytes
    """The fixed text before the first gap."""
    gaps: list[_Gap]
    max_bytes: int
    matched: int = 0

    @classmethod
    def learn(cls, row: DecodedRow) -> JsonTemplate | None:
        payload, specs = row.payload, specs_for(row.tensors, row.options)
        if not row.request.untyped or any(spec.dtype in (STRING, BYTES) for spec in specs.values()):
            return None
        spans = _number_spans(payload)
        if not len(spans) == len(row.tensors) == len(specs):
            return None
        gaps, ends = [], [start for start, _ in spans[1:]] + [len(payload)]
        for (name, tensor), (start, stop), end in zip(row.tensors.items(), spans, ends, strict=True):
            if not _holds(payload[start:stop], tensor):
                return None
            skeleton, dtype = (
                payload[start:stop].translate(None, _NUMBER_AND_SPACE),
                np.dtype(specs[name].dtype),
            )
            gaps.append(_Gap(name, tensor.shape, tensor.size, dtype, skeleton, payload[stop:end]))
        return cls(row.request.layout, payload[: spans[0][0]], gaps, row.options.limits.max_payload_bytes)

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        sizes, parse = [gap.size for gap in self.gaps], _number_parser()
        for chunk in in_chunks(rows.lengths <= self.max_bytes, 8 * sum(sizes)):
            some = rows[chunk]
            positions, matrix = self._read_together(some, parse) or self._read_singly(some, parse)
            parts = list(zip(self.gaps, np.split(matrix, np.cumsum(sizes)[:-1], axis=1), strict=True))
            sure = ~np.any([_doubtful(part, gap.dtype) for gap, part in parts], axis=0)
            if sure.any():
                self.matched += int(sure.sum())
                taken = slice(None) if sure.all() else sure
                tensors: Tensors = {gap.name: part[taken].reshape(-1, *gap.shape) for gap, part in parts}
                yield chunk[positions[taken]], tensors

    def _read_singly(self, rows: ByteRows, parse: _ParseNumbers) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions of the rows that match, and a matrix with a line of numbers for each."""
        positions, buffers = [], []
        for position, row in enumerate(map(bytes, rows.views())):
            if row.startswith(self.before):
                try:
                    buffers += self._read_gaps(row, parse)
                except _NOT_NUMBERS:
                    continue
                positions.append(position)
        shape = len(positions), sum(gap.size for gap in self.gaps)
        return np.array(positions, np.int64), np.frombuffer(b"".join(buffers), np.float64).reshape(shape)

    def _read_gaps(self, row: bytes, parse: _ParseNumbers) -> list[memoryview]:
        buffers, start = [], len(self.before)
        for gap in self.gaps:
            stop = len(row) - len(gap.after) if gap is self.gaps[-1] else row.index(gap.after, start)
            text = row[start:stop]
            buffer = parse(b"[%b]" % text)
            has_shape = (
                text.translate(None, _NUMBER_AND_SPACE) == gap.skeleton and buffer.nbytes == 8 * gap.size
            )
            if not has_shape or not row.startswith(gap.after, stop):
                raise ValueError("not this template")
            buffers.append(buffer)
            start = stop + len(gap.after)
        return buffers

    def _read_together(self, rows: ByteRows, parse: _ParseNumbers) -> tuple[np.ndarray, np.ndarray] | None:
        """A quicker ``_read_singly`` for the commonest template, one flat array. Returns None for any other."""
        gap = self.gaps[0]
        if len(self.gaps) > 1 or gap.skeleton.count(b"[") != 1:
            return None
        positions, insides = rows.between(self.before + b"[", b"]" + gap.after)
        values, parsed = _parse_rows(insides.views(), parse)
        ends = np.flatnonzero(values == _END_OF_ROW)
        if len(ends) != parsed.sum():  # A row holds the very number that marks the end of a row.
            return None
        fits = np.diff(ends, prepend=-1) == gap.size + 1
        return positions[parsed][fits], windows(values, ends[fits] - gap.size, gap.size)


def _parse_rows(texts: list[memoryview], parse: _ParseNumbers) -> tuple[np.ndarray, np.ndarray]:
    """Parses texts like ``1, 2``. Returns their numbers with ``_END_OF_ROW`` after each text, and which were valid."""
    buffers, parsed = [], np.ones(len(texts), bool)
    for start in range(0, len(texts), _ROWS_PARSED_TOGETHER):
        group = texts[start : start + _ROWS_PARSED_TOGETHER]
        if (numbers := _parse_flat(_SEPARATOR.join(group), parse)) is not None:
            buffers.append(numbers)
            continue
        singly = [_parse_flat(text, parse) for text in group]
        parsed[start : start + len(group)] = [numbers is not None for numbers in singly]
        buffers += [numbers for numbers in singly if numbers is not None]
    return np.frombuffer(b"".join(buffers), np.float64), parsed


def _parse_flat(text: bytes | memoryview, parse: _ParseNumbers) -> memoryview | None:
    document = b"".join((b"[", text, _SEPARATOR[:-1], b"]"))
    try:
        # The parser would flatten a nested array.
        return parse(document) if document.find(b"[", 1) < 0 else None
    except _NOT_NUMBERS:
        return None


def _number_parser() -> _ParseNumbers:
    """Returns a parser for arrays of numbers. It must not be shared between threads."""
    if simdjson is None:
        return _parse_with_orjson
    parse = simdjson.Parser().parse
    return lambda document: memoryview(parse(document).as_buffer(of_type="d"))  # type: ignore[union-attr]


def _parse_with_orjson(document: bytes) -> memoryview:
    # NumPy would turn true, null and "1" into numbers.
    if document.translate(None, _NUMBER_AND_SPACE + b"[],"):
        raise ValueError("not only numbers")
    return np.array(orjson.loads(document), np.float64).ravel().data


def _doubtful(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks the rows that must be left to the codec, because reading their numbers as doubles may change the result.

    The codec tells an integer such as ``3`` from a float such as ``3.0``, and a template cannot.
    """
    if dtype.kind != "f":
        changed = cast_numbers(values, dtype)[1]
        return np.zeros(len(values), bool) if changed is None else np.asarray(changed.any(axis=1))
    if max(values.max(initial=0), -values.min(initial=0)) < exact_integers_below(dtype):
        return np.zeros(len(values), bool)
    largest = np.abs(values).max(axis=1)
    all_whole = (values == np.floor(values)).all(axis=1)
    return (largest >= 2**53) | (all_whole & (largest >= exact_integers_below(dtype)))


def _holds(text: bytes, tensor: np.ndarray) -> bool:
    try:
        return bool(np.array_equal(np.ravel(orjson.loads(text)), tensor.ravel()))
    except ValueError:
        return False


def _number_spans(payload: bytes) -> list[tuple[int, int]]:
    """Finds where each number or array of numbers starts and stops, outside strings."""
    found = (match for match in _STRING_OR_NUMBERS.finditer(payload) if match["numbers"])
    return [_innermost(payload, match.start(), match.end()) for match in itertools.islice(found, 256)]


def _innermost(payload: bytes, start: int, stop: int) -> tuple[int, int]:
    """Narrows the span to the value at its start, without arrays that only wrap it: ``[[1, 2]], `` gives ``[1, 2]``."""
    codes = np.frombuffer(payload, np.uint8)[start:stop]
    if codes[0] != ord("["):
        return start, start + len(re.split(rb"[\s,\]]", payload[start:stop], maxsplit=1)[0])
    depth = np.cumsum((codes == ord("[")).astype(int) - (codes == ord("]")))
    end = int(np.argmax(depth == 0)) + 1
    inner = payload.find(b"[", start + 1, start + end)
    has_one_item = not ((depth[:end] == 1) & (codes[:end] == ord(","))).any()
    return _innermost(payload, inner, stop) if inner > 0 and has_one_item else (start, start + end)
