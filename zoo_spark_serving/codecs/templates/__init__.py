"""Decoding many rows at once, which is much quicker than calling a codec for each.

Rows from one producer differ only in their numbers. A template is learnt from a row that its codec has read, and takes
the rows that are the same everywhere else. Every other row, and every doubtful one, is left to the codec, so the result
is the codec's own. ``reading/payloads.py`` keeps the templates, and each format names its kind in ``Format.template``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ...core.tensors import Tensors
from ..base import Codec, DecodeOptions, Layout, Request, is_built_in

# No template is learnt from a row of more bytes, since the cost per row is then negligible.
_LARGEST_PAYLOAD = 2**20
_CHUNK_BYTES = 2**20  # Rows are matched about this many bytes at a time, so that the copies stay small.


class DecodedRow(NamedTuple):
    """The row that a template is learnt from. ``tensors`` is its request's one instance."""

    payload: bytes
    tensors: dict[str, np.ndarray]
    request: Request
    codec: Codec
    options: DecodeOptions


class Template(Protocol):
    layout: Layout
    matched: int
    """How many rows it has taken so far."""

    @classmethod
    def learn(cls, row: DecodedRow) -> Template | None:
        """Returns None if this kind of template does not suit the row."""

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Yields the positions of matching rows, and their tensors stacked on axis 0."""


def learn_template(
    payload: bytes | str, codec: Codec, request: Request, options: DecodeOptions
) -> Template | None:
    """Returns a template for rows like this one, or None if the row cannot give one.

    The row must have exactly one instance, and all its tensors must be dense and hold numbers.
    """
    kind: type[Template] | None = getattr(codec, "template", None) if is_built_in(codec) else None
    if (
        not kind
        or not isinstance(payload, bytes)
        or len(payload) > _LARGEST_PAYLOAD
        or len(request.instances) != 1
    ):
        return None
    tensors: dict[str, Any] = request.instances[0]
    if not all(
        isinstance(each, np.ndarray) and each.size and each.dtype.kind in "iuf" for each in tensors.values()
    ):
        return None
    return kind.learn(DecodedRow(payload, tensors, request, codec, options)) if tensors else None


def in_chunks(wanted: np.ndarray, row_bytes: int) -> Iterator[np.ndarray]:
    """Yields the positions at which the mask is True, a chunk at a time."""
    positions, step = np.flatnonzero(wanted), max(_CHUNK_BYTES // row_bytes, 1)
    return (positions[start : start + step] for start in range(0, len(positions), step))


@dataclass(frozen=True)
class ByteRows:
    """Many payloads in one buffer, so that a template can compare them without a Python object for each.

    A null, or anything else that is not bytes, is an empty row, which no template takes.
    """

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

    def bytes_at(self, place: slice) -> np.ndarray:
        """Copies that part of each row into a matrix. Every row must be long enough."""
        return windows(self.data, self.starts + place.start, place.stop - place.start)

    def have(self, text: bytes, at: int | np.ndarray) -> np.ndarray:
        """Whether each row has ``text`` at that position. Every row must be long enough."""
        equal = windows(self.data, self.starts + at, len(text)) == np.frombuffer(text, np.uint8)
        return np.ones(len(self), bool) if equal.all() else np.asarray(equal.all(axis=1))

    def between(self, head: bytes, tail: bytes) -> tuple[np.ndarray, ByteRows]:
        """Finds the rows that are ``head``, then something, then ``tail``. Returns their positions and middles."""
        found = np.flatnonzero(self.lengths > len(head) + len(tail))
        rows = self[found]
        found = found[rows.have(head, 0) & rows.have(tail, rows.lengths - len(tail))]
        return found, ByteRows(
            self.data, self.starts[found] + len(head), self.lengths[found] - len(head) - len(tail)
        )

    def views(self) -> list[memoryview]:
        data, stops = self.data.data, self.starts + self.lengths
        return [data[start:stop] for start, stop in zip(self.starts.tolist(), stops.tolist(), strict=True)]


def windows(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Copies the ``size`` values from each start on into a matrix."""
    if not len(starts) or not size:
        return np.empty((len(starts), size), values.dtype)
    # This is what sliding_window_view makes, but its checks would cost more than the copy of a small batch.
    shape = len(values) - size + 1, size
    return np.ndarray(shape, values.dtype, values, strides=values.strides * 2)[starts]
