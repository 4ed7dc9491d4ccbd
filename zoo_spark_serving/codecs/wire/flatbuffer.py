"""Just enough of FlatBuffers to inspect Arrow's message headers before pyarrow acts on them."""

from __future__ import annotations

import struct
from typing import Any

from ...core.errors import DecodeError


class FlatTable:
    """Fields are asked for by their number in the schema. Every read is checked against the buffer."""

    def __init__(self, data: bytes, position: int | None = None) -> None:
        self._data = data
        self._position = self._follow(0) if position is None else position
        self._vtable = self._position - self._read("<i", self._position)[0]
        self._vtable_size = self._read("<H", self._vtable)[0]

    def scalar(self, field: int, code: str) -> Any:
        return self.struct(field, code)[0]

    def struct(self, field: int, codes: str) -> tuple[Any, ...]:
        at = self._field(field)
        return self._read(f"<{codes}", at) if at else (0,) * len(codes)

    def table(self, field: int) -> FlatTable | None:
        at = self._field(field)
        return FlatTable(self._data, self._follow(at)) if at else None

    def tables(self, field: int) -> list[FlatTable]:
        start, count = self._vector(field, 4)
        return [FlatTable(self._data, self._follow(start + 4 * index)) for index in range(count)]

    def structs(self, field: int, codes: str) -> list[tuple[Any, ...]]:
        size = struct.calcsize(f"<{codes}")
        start, count = self._vector(field, size)
        return list(struct.iter_unpack(f"<{codes}", self._data[start : start + count * size]))

    def string(self, field: int) -> bytes:
        start, count = self._vector(field, 1)
        return self._data[start : start + count]

    def _field(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = self._read("<H", self._vtable + slot)[0] if slot < self._vtable_size else 0
        return self._position + offset if offset else 0

    def _vector(self, field: int, item_size: int) -> tuple[int, int]:
        at = self._field(field)
        if not at:
            return 0, 0
        start = self._follow(at) + 4
        count = self._read("<I", start - 4)[0]
        if start + count * item_size > len(self._data):
            raise damaged()
        return start, count

    def _follow(self, at: int) -> int:
        return at + self._read("<I", at)[0]

    def _read(self, layout: str, at: int) -> tuple[Any, ...]:
        if not 0 <= at <= len(self._data) - struct.calcsize(layout):
            raise damaged()
        return struct.unpack_from(layout, self._data, at)


def damaged() -> DecodeError:
    return DecodeError("Arrow stream has a damaged message header")
