"""A template for binary formats, bare or in base64: fixed bytes, with the tensors' data at fixed places."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pybase64

from ...core.errors import DecodeError
from ...core.tensors import Tensors
from ..base import Codec, DecodeOptions, Layout, Request
from .byte_rows import ByteRows

_CHUNK_BYTES = 2**20
_ZERO_DIGIT = ord("A")


@dataclass
class BinaryTemplate:
    layout: Layout
    payload: bytes
    """The learnt row as it came."""
    digits: slice | None
    """In base64, the part that holds the tensors. Only that is decoded, and the rest is compared as text."""
    body: bytes
    """What ``digits`` stands for, or else the whole payload."""
    tensors: dict[str, np.ndarray]
    places: dict[str, slice]
    """Where each tensor's data lies in ``body``."""
    matched: int = 0

    @classmethod
    def learn(
        cls,
        payload: bytes,
        tensors: dict[str, np.ndarray],
        request: Request,
        codec: Codec,
        options: DecodeOptions,
    ) -> BinaryTemplate | None:
        layout, decode = request.layout, lambda probe: codec.decode(probe, options)
        unwrapped = _from_base64(payload)
        places = _find_data(unwrapped or payload, tensors)
        if places is None or not _agrees(unwrapped or payload, bool(unwrapped), tensors, places, decode):
            return None
        if not unwrapped:
            return cls(layout, payload, None, payload, tensors, places)
        # Base64 writes each group of three bytes as four digits.
        first = min(place.start for place in places.values()) // 3
        last = -(-max(place.stop for place in places.values()) // 3)
        body = (unwrapped + bytes(2))[3 * first : 3 * last]
        places = {name: slice(at.start - 3 * first, at.stop - 3 * first) for name, at in places.items()}
        return cls(layout, payload, slice(4 * first, 4 * last), body, tensors, places)

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        length = len(self.payload)
        candidates, step = np.flatnonzero(rows.lengths == length), max(_CHUNK_BYTES // length, 1)
        for start in range(0, len(candidates), step):
            positions = candidates[start : start + step]
            bodies, same = self._bodies(rows[positions])
            same &= _same_outside(bodies, self.body, self.places.values())
            if same.any():
                self.matched += int(same.sum())
                yield positions[same], self._tensors_of(bodies[same])

    def _bodies(self, rows: ByteRows) -> tuple[ByteRows, np.ndarray]:
        """Each row's counterpart of ``body``, and whether the row could be read and agrees around it."""
        if self.digits is None:
            return rows, np.ones(len(rows), bool)
        start, size = self.digits.start, len(self.body)
        stop = min(self.digits.stop, len(self.payload.rstrip(b"=")))
        same, digits = _same_outside(rows, self.payload, [slice(start, stop)]), rows.bytes_at(self.digits)
        digits[:, stop - start :] = _ZERO_DIGIT  # padding may not stand between rows
        decoded = _from_base64(digits.reshape(-1).data)
        if len(decoded) != len(rows) * size:
            each = [_from_base64(row.data) for row in digits]
            same &= np.fromiter(map(len, each), np.int64) == size
            decoded = b"".join(row.ljust(size) for row in each)
        return ByteRows.of_equal_length(decoded, size), same

    def _tensors_of(self, bodies: ByteRows) -> Tensors:
        return {
            name: bodies.bytes_at(self.places[name]).view(tensor.dtype).reshape(-1, *tensor.shape)
            for name, tensor in self.tensors.items()
        }


def _same_outside(rows: ByteRows, model: bytes, places: Iterable[slice]) -> np.ndarray:
    same, start = np.ones(len(rows), bool), 0
    for place in [*sorted(places, key=lambda place: place.start), slice(len(model), 0)]:
        same &= rows.hold(model[start : place.start], start)
        start = place.stop
    return same


def _agrees(
    body: bytes,
    in_base64: bool,
    tensors: dict[str, np.ndarray],
    places: dict[str, slice],
    decode: Callable[[bytes], Request],
) -> bool:
    """Searching can find look-alike bytes, so put noise there and see that the codec reads just that."""
    probe, random = np.frombuffer(body, np.uint8).copy(), np.random.default_rng(0)
    for place in places.values():
        probe[place] = random.integers(0, 256, place.stop - place.start, np.uint8)
    try:
        (read,) = decode(pybase64.b64encode(probe.tobytes()) if in_base64 else probe.tobytes()).instances
    except (DecodeError, ValueError):
        return False
    return list(read) == list(tensors) and all(
        isinstance(got, np.ndarray)
        and (got.dtype, got.shape) == (tensor.dtype, tensor.shape)
        and got.tobytes() == probe[places[name]].tobytes()
        for (name, tensor), got in zip(tensors.items(), read.values(), strict=True)
    )


def _from_base64(payload: bytes | memoryview) -> bytes:
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        return b""


def _find_data(body: bytes, tensors: dict[str, np.ndarray]) -> dict[str, slice] | None:
    places, end = {}, len(body)
    for name, tensor in reversed(tensors.items()):
        start = body.rfind(tensor.tobytes(), 0, end)
        if start < 0:
            return None
        places[name], end = slice(start, start + tensor.nbytes), start
    return places
