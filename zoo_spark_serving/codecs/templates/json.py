"""A template for JSON formats: fixed text, with numbers or arrays of numbers in the gaps."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import orjson

from ...core.columns.casting import cast_numbers, exact_integers_below
from ...core.tensors import BYTES, STRING, Tensors
from ..base import Codec, DecodeOptions, Layout, Request
from ..reading import declared
from .byte_rows import ByteRows
from .json_numbers import NUMBER_AND_SPACE, REFUSED, ReadNumbers, number_reader
from .json_vectors import read_vectors

_CHUNK_BYTES = 2**20
_STRING_OR_NUMBERS = re.compile(rb'"(?:[^"\\]|\\.)*"|(?P<numbers>(?:\[[\[\s]*)?-?\d[\d\s,.eE+\-\[\]]*)')


@dataclass(frozen=True)
class _Gap:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    """What the model takes, which decides whether reading the numbers as doubles could matter."""
    skeleton: bytes
    """The brackets and commas. The reader flattens nested arrays without a look at their shape."""
    after: bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class JsonTemplate:
    layout: Layout
    before: bytes
    gaps: list[_Gap]
    max_bytes: int
    matched: int = 0

    @classmethod
    def learn(
        cls,
        payload: bytes,
        tensors: dict[str, np.ndarray],
        request: Request,
        codec: Codec,
        options: DecodeOptions,
    ) -> JsonTemplate | None:
        if not request.untyped:
            return None
        spans, specs = _number_spans(payload), declared(tensors, options)
        if not len(spans) == len(tensors) == len(specs) or any(
            s.dtype in (STRING, BYTES) for s in specs.values()
        ):
            return None
        gaps, ends = [], [start for start, _ in spans[1:]] + [len(payload)]
        for (name, tensor), (start, stop), end in zip(tensors.items(), spans, ends, strict=True):
            text = payload[start:stop]
            if not _holds(text, tensor):
                return None
            skeleton = text.translate(None, NUMBER_AND_SPACE)
            gaps.append(_Gap(name, tensor.shape, np.dtype(specs[name].dtype), skeleton, payload[stop:end]))
        return cls(request.layout, payload[: spans[0][0]], gaps, options.limits.max_payload_bytes)

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        sizes, parser = [gap.size for gap in self.gaps], number_reader()
        step = max(_CHUNK_BYTES // (8 * sum(sizes)), 1)
        candidates = np.flatnonzero(rows.lengths <= self.max_bytes)
        for start in range(0, len(candidates), step):
            chunk = candidates[start : start + step]
            positions, matrix = self._read_vectors(rows[chunk], parser) or self._read_rows(
                rows[chunk], parser
            )
            parts = list(zip(self.gaps, np.split(matrix, np.cumsum(sizes)[:-1], axis=1), strict=True))
            sure = ~np.any([_doubtful(part, gap.dtype) for gap, part in parts], axis=0)
            if sure.any():
                self.matched += int(sure.sum())
                taken = slice(None) if sure.all() else sure
                tensors: Tensors = {gap.name: part[taken].reshape(-1, *gap.shape) for gap, part in parts}
                yield chunk[positions[taken]], tensors

    def _read_vectors(self, rows: ByteRows, parser: ReadNumbers) -> tuple[np.ndarray, np.ndarray] | None:
        """``_read_rows`` for the commonest case, one flat array. None for any other."""
        if len(self.gaps) > 1 or self.gaps[0].skeleton.count(b"[") != 1:
            return None
        head, tail = self.before + b"[", b"]" + self.gaps[0].after
        framed = rows.framed_by(head, tail)
        read = read_vectors(rows[framed].trimmed(len(head), len(tail)), self.gaps[0].size, parser)
        return read and (framed[read[0]], read[1])

    def _read_rows(self, rows: ByteRows, parser: ReadNumbers) -> tuple[np.ndarray, np.ndarray]:
        positions, buffers = [], []
        for position, row in enumerate(map(bytes, rows.views())):
            if row.startswith(self.before):
                try:
                    buffers += self._read_gaps(row, parser)
                except REFUSED:
                    continue
                positions.append(position)
        shape = len(positions), sum(gap.size for gap in self.gaps)
        return np.array(positions, np.int64), np.frombuffer(b"".join(buffers), np.float64).reshape(shape)

    def _read_gaps(self, row: bytes, parser: ReadNumbers) -> list[memoryview]:
        buffers, start = [], len(self.before)
        for gap in self.gaps:
            stop = len(row) - len(gap.after) if gap is self.gaps[-1] else row.index(gap.after, start)
            text = row[start:stop]
            buffer = parser(b"[%b]" % text)
            is_same = text.translate(None, NUMBER_AND_SPACE) == gap.skeleton and row.startswith(
                gap.after, stop
            )
            if not is_same or buffer.nbytes != 8 * gap.size:
                raise ValueError("not this template")
            buffers.append(buffer)
            start = stop + len(gap.after)
        return buffers


def _doubtful(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rows where it could matter whether the numbers were spelt as integers."""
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
    found = (match for match in _STRING_OR_NUMBERS.finditer(payload) if match["numbers"])
    return [_innermost(payload, match.start(), match.end()) for match in itertools.islice(found, 256)]


def _innermost(payload: bytes, start: int, stop: int) -> tuple[int, int]:
    """The value that starts here, without what follows it or any arrays that only wrap it."""
    codes = np.frombuffer(payload, np.uint8)[start:stop]
    if codes[0] != ord("["):
        return start, start + len(re.split(rb"[\s,\]]", payload[start:stop], maxsplit=1)[0])
    depth = np.cumsum((codes == ord("[")).astype(int) - (codes == ord("]")))
    end = int(np.argmax(depth == 0)) + 1
    inner = payload.find(b"[", start + 1, start + end)
    has_one_item = not ((depth[:end] == 1) & (codes[:end] == ord(","))).any()
    return _innermost(payload, inner, stop) if inner > 0 and has_one_item else (start, start + end)
