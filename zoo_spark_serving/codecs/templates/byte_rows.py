"""Many payloads in one run of bytes, so that a template can look at them without an object for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class ByteRows:
    """A null, or anything else that is not bytes, is an empty row, which no template takes."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, values: Sequence[Any] | pa.Array) -> ByteRows:
        if isinstance(values, pa.Array):
            array = values.cast(pa.large_binary())
        else:
            array = pa.array([value if type(value) is bytes else None for value in values], pa.large_binary())
        _, offsets, data = array.buffers()
        edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        lengths = np.diff(edges) * array.is_valid().to_numpy(zero_copy_only=False)
        return cls(np.frombuffer(data or b"", np.uint8), edges[:-1], lengths)

    @classmethod
    def of_equal_length(cls, data: bytes, length: int) -> ByteRows:
        starts = np.arange(0, len(data), length)
        return cls(np.frombuffer(data, np.uint8), starts, np.full(len(starts), length))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> ByteRows:
        return ByteRows(self.data, self.starts[rows], self.lengths[rows])

    def trimmed(self, head: int, tail: int) -> ByteRows:
        return ByteRows(self.data, self.starts + head, self.lengths - head - tail)

    def bytes_at(self, place: slice) -> np.ndarray:
        """A copy of that part of each row, as a matrix. No row may be shorter."""
        return windows(self.data, self.starts + place.start, place.stop - place.start)

    def hold(self, text: bytes, at: int | np.ndarray) -> np.ndarray:
        """Whether each row has ``text`` at that position. No row may be shorter."""
        equal = windows(self.data, self.starts + at, len(text)) == np.frombuffer(text, np.uint8)
        return np.ones(len(self), bool) if equal.all() else np.asarray(equal.all(axis=1))

    def framed_by(self, head: bytes, tail: bytes) -> np.ndarray:
        """The positions of the rows that start with ``head``, end with ``tail``, and hold more than those."""
        found = np.flatnonzero(self.lengths > len(head) + len(tail))
        rows = self[found]
        return found[rows.hold(head, 0) & rows.hold(tail, rows.lengths - len(tail))]

    def views(self) -> list[memoryview]:
        data, stops = self.data.data, self.starts + self.lengths
        return [data[start:stop] for start, stop in zip(self.starts.tolist(), stops.tolist(), strict=True)]


def windows(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """A copy of the ``size`` values from each start on, as a matrix."""
    if not len(starts) or not size:
        return np.empty((len(starts), size), values.dtype)
    # A strided view, made directly: sliding_window_view's checks cost more than a small batch's copy.
    shape = len(values) - size + 1, size
    return np.ndarray(shape, values.dtype, values, strides=values.strides * 2)[starts]
