"""The template for binary formats, whether sent as bytes or as base64.

Matching rows have the same length, and have their tensors at the same places.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pybase64

from ...core.tensors import Tensors
from ..base import Layout
from . import ByteRows, DecodedRow, in_chunks

_ZERO_DIGIT = ord("A")  # In base64, this digit stands for six zero bits.


@dataclass
class BinaryTemplate:
    layout: Layout
    payload: bytes
    """The row that the template was learnt from."""
    digits: slice | None
    """For base64, the part of ``payload`` that holds the tensors. The rest is compared without being decoded."""
    body: bytes
    """For base64, what ``digits`` decodes to. Otherwise it is the whole payload."""
    tensors: dict[str, np.ndarray]
    places: dict[str, slice]
    """Where each tensor's data lies in ``body``."""
    matched: int = 0

    @classmethod
    def learn(cls, row: DecodedRow) -> BinaryTemplate | None:
        decoded = _from_base64(row.payload)
        places = _find_data(decoded or row.payload, row.tensors)
        if places is None or not _codec_reads_from(places, row, decoded):
            return None
        if not decoded:
            return cls(row.request.layout, row.payload, None, row.payload, row.tensors, places)
        # Base64 writes each group of three bytes as four digits. These are the groups that hold the tensors.
        first = min(place.start for place in places.values()) // 3
        last = -(-max(place.stop for place in places.values()) // 3)
        body = (decoded + bytes(2))[3 * first : 3 * last]
        places = {name: slice(at.start - 3 * first, at.stop - 3 * first) for name, at in places.items()}
        return cls(row.request.layout, row.payload, slice(4 * first, 4 * last), body, row.tensors, places)

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        for positions in in_chunks(rows.lengths == len(self.payload), len(self.payload)):
            bodies, same = self._bodies(rows[positions])
            same &= _same_outside(bodies, self.body, self.places.values())
            if same.any():
                self.matched += int(same.sum())
                yield positions[same], self._tensors_of(bodies[same])

    def _bodies(self, rows: ByteRows) -> tuple[ByteRows, np.ndarray]:
        """Returns each row's own ``body``, and a mask of the rows that may still match.

        A base64 row may match only if it is valid base64 and equals ``payload`` outside ``digits``.
        """
        if self.digits is None:
            return rows, np.ones(len(rows), bool)
        start, size = self.digits.start, len(self.body)
        stop = min(self.digits.stop, len(self.payload.rstrip(b"=")))
        same, digits = _same_outside(rows, self.payload, [slice(start, stop)]), rows.bytes_at(self.digits)
        digits[:, stop - start :] = (
            _ZERO_DIGIT  # All rows are decoded as one text, which cannot have "=" inside.
        )
        decoded = _from_base64(digits.reshape(-1).data)
        if len(decoded) != len(rows) * size:  # Some row is not base64, so each is decoded by itself.
            each = [_from_base64(row.data) for row in digits]
            same &= np.fromiter(map(len, each), np.int64) == size
            decoded = b"".join(row.ljust(size) for row in each)
        return ByteRows.of_equal_length(decoded, size), same

    def _tensors_of(self, bodies: ByteRows) -> Tensors:
        return {
            name: bodies.bytes_at(self.places[name]).view(tensor.dtype).reshape(-1, *tensor.shape)
            for name, tensor in self.tensors.items()
        }


def _same_outside(rows: ByteRows, expected: bytes, places: Iterable[slice]) -> np.ndarray:
    """Whether each row equals ``expected`` everywhere but in those places."""
    same, start = np.ones(len(rows), bool), 0
    for place in [*sorted(places, key=lambda place: place.start), slice(len(expected), 0)]:
        same &= rows.have(expected[start : place.start], start)
        start = place.stop
    return same


def _codec_reads_from(places: dict[str, slice], row: DecodedRow, decoded: bytes) -> bool:
    """Whether the codec really reads the tensors from ``places``.

    ``_find_data`` may have found bytes that only happen to equal a tensor's. So this puts random bytes in those places,
    and checks that the codec reads exactly them.
    """
    probe, random = bytearray(decoded or row.payload), np.random.default_rng(0)
    for place in places.values():
        probe[place] = random.bytes(place.stop - place.start)
    try:
        (read,) = row.codec.decode(
            pybase64.b64encode(probe) if decoded else bytes(probe), row.options
        ).instances
    except ValueError:  # The codec raised DecodeError, or found other than one instance.
        return False
    return list(read) == list(row.tensors) and all(
        isinstance(got, np.ndarray)
        and (got.dtype, got.shape) == (tensor.dtype, tensor.shape)
        and got.tobytes() == probe[places[name]]
        for (name, tensor), got in zip(row.tensors.items(), read.values(), strict=True)
    )


def _from_base64(payload: bytes | memoryview) -> bytes:
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        return b""


def _find_data(body: bytes, tensors: dict[str, np.ndarray]) -> dict[str, slice] | None:
    """Searches for each tensor's bytes, from the end because formats put their data after their headers."""
    places, end = {}, len(body)
    for name, tensor in reversed(tensors.items()):
        start = body.rfind(tensor.tobytes(), 0, end)
        if start < 0:
            return None
        places[name], end = slice(start, start + tensor.nbytes), start
    return places
