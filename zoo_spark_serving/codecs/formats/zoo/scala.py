"""Record batches from Zoo's Scala front end. Their lengths break Arrow's rules, so pyarrow refuses them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.errors import DecodeError
from ...reading import label, objects, utf8
from ...wire.arrow_ipc import BATCH, Message, Stream

_CHILD_ORDER = ["shape", "data", "indiceShape", "indiceData"]
_NUMBERS = {pa.int32(): "<i4", pa.float32(): "<f4", pa.int64(): "<i8", pa.float64(): "<f8"}


def wrote(stream: Stream) -> bool:
    """The front end orders a tensor's children its own way, and declares one row in every batch."""
    structs = [field.type for field in stream.schema if pa.types.is_struct(field.type)]
    return (
        bool(structs)
        and all([child.name for child in kind] == _CHILD_ORDER for kind in structs)
        and all(each.kind == BATCH and each.header.scalar(0, "q") == 1 for each in stream.messages[1:])
    )


def batches(stream: Stream) -> Iterator[list[Any]]:
    for message in stream.messages[1:]:
        stream.check_sizes(message)
        if message.header.table(3) is not None:
            raise DecodeError("a record batch in the layout of Zoo's Scala front end cannot be compressed")
        walk = _Walk(message)
        yield [walk.field(field.type, label(field.name)) for field in stream.schema]


class _Walk:
    """Takes nodes and buffers depth first, trusting only the length of each leaf."""

    def __init__(self, message: Message) -> None:
        self._nodes = iter(message.header.structs(1, "qq"))
        self._buffers = (message.body[at : at + size] for at, size in message.header.structs(2, "qq"))

    def field(self, kind: pa.DataType, what: str) -> Any:
        if pa.types.is_struct(kind):
            self._take(1, what)
            return {child.name: self._leaf_of_list(child.type, what) for child in kind}
        return self._leaf(kind, what)

    def _leaf_of_list(self, kind: pa.DataType, what: str) -> np.ndarray:
        self._take(2, what)
        return self._leaf(kind.value_type, what)

    def _leaf(self, kind: pa.DataType, what: str) -> np.ndarray:
        if kind not in _NUMBERS and kind != pa.string():
            raise DecodeError(f"{what} holds {kind}; Zoo's front end writes int32, float32 or utf8")
        length, nulls, buffers = self._take(2 if kind in _NUMBERS else 3, what)
        if nulls:
            raise DecodeError(f"{what} holds {nulls} null(s); a tensor has none")
        if kind in _NUMBERS:
            return _numbers(buffers[1], _NUMBERS[kind], length, what)
        offsets = _numbers(buffers[1], "<i4", length + 1, what).tolist() if length else [0]
        if offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(buffers[2]):
            raise DecodeError(f"{what} has strings that lie outside their buffer")
        return objects([utf8(bytes(buffers[2][start:end]), what) for start, end in pairwise(offsets)])

    def _take(self, buffer_count: int, what: str) -> tuple[int, int, list[memoryview]]:
        try:
            length, nulls = next(self._nodes)
            return length, nulls, [next(self._buffers) for _ in range(buffer_count)]
        except StopIteration:
            raise DecodeError(f"Arrow record batch lacks the buffers of {what}") from None


def _numbers(buffer: memoryview, dtype: str, count: int, what: str) -> np.ndarray:
    if count * np.dtype(dtype).itemsize > len(buffer):
        raise DecodeError(f"{what} declares {count} values, but its buffer has {len(buffer)} bytes")
    return np.frombuffer(buffer, dtype, count).copy()
