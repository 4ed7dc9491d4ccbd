"""Protobuf's binary messages to and from the documents that its JSON mapping gives, so that one reader serves both."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import Limits
from ..reading import utf8
from . import b64

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FLOATS = {"float": (_FIXED32, "<f4"), "double": (_FIXED64, "<f8")}
_INTEGERS = ("bool", "int32", "int64", "uint32", "uint64")
_LONGEST_VARINT = 10
_EXACT_IN_DOUBLE = 2**53


class ProtoField(NamedTuple):
    name: str
    kind: str | Mapping[int, ProtoField]
    """A message's fields, a scalar type, ``Value``, ``ListValue``, ``Struct``, or ``unread`` to get the bytes."""
    repeated: bool = False
    is_map: bool = False
    enum: Mapping[int, str] | None = None


Schema = Mapping[int, ProtoField]


def map_field(name: str, values: str | Schema) -> ProtoField:
    return ProtoField(name, {1: ProtoField("key", "string"), 2: ProtoField("value", values)}, True, True)


_WELL_KNOWN: dict[str, Schema] = {
    "Value": {
        1: ProtoField("null", "int32"),
        2: ProtoField("number", "double"),
        3: ProtoField("string", "string"),
        4: ProtoField("bool", "bool"),
        5: ProtoField("struct", "Struct"),
        6: ProtoField("list", "ListValue"),
    },
    "ListValue": {1: ProtoField("values", "Value", repeated=True)},
    "Struct": {1: map_field("values", "Value")},
}


@dataclass(frozen=True)
class ProtoReader:
    limits: Limits
    what: str
    strict: bool = False
    """Refuses unknown fields, which protobuf would skip."""

    def message(self, data: bytes | memoryview, schema: Schema, depth: int = 0) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for number, wire_type, value in self._fields(memoryview(data)):
            if (field := schema.get(number)) is not None:
                self._add(members, field, self._values(field, wire_type, value, depth))
            elif self.strict:
                raise self._broken(f"it has the unknown field {number}")
        return members

    def _add(self, members: dict[str, Any], field: ProtoField, values: list[Any]) -> None:
        if field.is_map:
            default = {"string": "", "int32": 0}.get(str(field.kind[2].kind))  # type: ignore[union-attr]
            members.setdefault(field.name, {})[values[0].get("key", "")] = values[0].get("value", default)
        elif field.repeated:
            members.setdefault(field.name, []).extend(values)
        elif field.name in members:  # Protobuf would merge them, and so hide two messages in one row.
            raise self._broken(f"{field.name!r} appears twice")
        else:
            members[field.name] = field.enum.get(values[0], values[0]) if field.enum else values[0]
        if field.repeated and len(members[field.name]) > self.limits.max_elements:
            self.limits.check_shape([len(members[field.name])], repr(field.name))

    def _values(self, field: ProtoField, wire_type: int, data: memoryview, depth: int) -> list[Any]:
        expected = _wire_type(field.kind)
        if wire_type != expected and not (field.repeated and wire_type == _SIZED):
            raise self._broken(f"{field.name!r} has wire type {wire_type}, expected {expected}")
        if expected != _SIZED:
            return self._numbers(field, data)
        if not isinstance(field.kind, str):
            return [self.message(data, field.kind, depth)]
        if field.kind in _WELL_KNOWN:
            return [self._json_value(field.kind, data, depth + (field.kind != "Value"))]
        if field.kind == "string":
            return [utf8(bytes(data), f"{field.name!r} of the {self.what}")]
        return [b64.encode(bytes(data)) if field.kind == "bytes" else data]

    def _json_value(self, kind: str, data: memoryview, depth: int) -> Any:
        if depth > self.limits.max_nesting:
            raise DecodeError(
                f"{self.what} is nested more than {self.limits.max_nesting} deep, over the limit (Limits.max_nesting)"
            )
        if kind == "Value" and len(data) == 9 and data[0] == 0x11:  # a number, as most are
            return _whole_if_it_is(struct.unpack_from("<d", data, 1)[0])
        members = self.message(data, _WELL_KNOWN[kind], depth)
        if kind != "Value":
            return members.get("values", [] if kind == "ListValue" else {})
        if len(members) != 1:
            raise self._broken(f"expected a Value of one kind, got {list(members)}")
        return None if "null" in members else members.popitem()[1]

    def _numbers(self, field: ProtoField, data: memoryview) -> list[Any]:
        if field.kind in _INTEGERS:
            return self._varints(field, np.frombuffer(data, np.uint8)).astype(str(field.kind)).tolist()
        dtype = np.dtype(_FLOATS[str(field.kind)][1])
        if len(data) % dtype.itemsize:
            raise self._broken(f"{field.name!r} has {len(data)} bytes, not a multiple of {dtype.itemsize}")
        self.limits.check_shape([len(data) // dtype.itemsize], repr(field.name))
        return np.frombuffer(data, dtype).tolist()

    def _varints(self, field: ProtoField, codes: np.ndarray) -> np.ndarray:
        is_last = codes < 0x80
        self.limits.check_shape([int(np.count_nonzero(is_last))], repr(field.name))
        if is_last.all():
            return codes
        ends = np.flatnonzero(is_last) + 1
        sizes = np.diff(ends, prepend=0)
        if not is_last[-1] or sizes.max() > _LONGEST_VARINT:
            raise self._broken(f"{field.name!r} holds a number without an end")
        values = np.zeros(len(ends), np.uint64)
        for place in range(sizes.max()):
            longer = sizes > place
            digits = codes[(ends - sizes)[longer] + place] & 0x7F
            values[longer] |= digits.astype(np.uint64) << np.uint64(7 * place)
        # A cast would drop the high bits in silence.
        wide = values.view(np.int64) if field.kind == "int32" else values
        if field.kind in ("int32", "uint32") and (wide.astype(str(field.kind)) != wide).any():
            raise self._broken(f"{field.name!r} holds a number that does not fit {field.kind}")
        return values

    def _fields(self, data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        end = 0
        while end < len(data):
            tag, start = self._varint(data, end)
            number, wire_type = divmod(tag, 8)
            if not number or wire_type not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
                raise self._broken(f"found field {number} with wire type {wire_type}")
            if wire_type == _SIZED:
                size, start = self._varint(data, start)
                end = start + size
            else:
                end = (
                    self._varint(data, start)[1]
                    if wire_type == _VARINT
                    else start + (8 if wire_type == _FIXED64 else 4)
                )
            if end > len(data):
                raise self._broken(
                    f"it is cut short: field {number} needs {end - start} bytes, {len(data) - start} remain"
                )
            yield number, wire_type, data[start:end]

    def _varint(self, data: memoryview, start: int) -> tuple[int, int]:
        if start < len(data) and data[start] < 0x80:
            return data[start], start + 1
        value = 0
        for place, byte in enumerate(data[start : start + _LONGEST_VARINT]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, start + place + 1
        raise self._broken("it is cut short inside a number")

    def _broken(self, why: str) -> DecodeError:
        return DecodeError(f"not a valid {self.what}: {why}")


def _whole_if_it_is(number: float) -> float:
    """As the JSON mapping spells it. Zero keeps its sign."""
    is_whole = number.is_integer() and abs(number) < _EXACT_IN_DOUBLE and str(number) != "-0.0"
    return int(number) if is_whole else number


def _wire_type(kind: str | Schema) -> int:
    if not isinstance(kind, str):
        return _SIZED
    return _VARINT if kind in _INTEGERS else _FLOATS[kind][0] if kind in _FLOATS else _SIZED


def serialize(members: Mapping[str, Any], schema: Schema) -> bytes:
    """The inverse of ``ProtoReader.message``. Bytes may also come as they are, and numbers as an array."""
    return b"".join(
        _field(number, field, members[field.name])
        for number, field in schema.items()
        if field.name in members
    )


def _field(number: int, field: ProtoField, value: Any) -> bytes:
    if field.is_map:
        value = [{"key": key, "value": item} for key, item in value.items()]
    elif field.enum:
        value = {name: code for code, name in field.enum.items()}.get(value, value)
    items, wire_type = value if field.repeated else [value], _wire_type(field.kind)
    if wire_type == _SIZED:
        return b"".join(_sized(number, _content(field.kind, item)) for item in items)
    if wire_type == _VARINT:
        packed = b"".join(_as_varint(int(item) % 2**64) for item in items)
    else:
        packed = np.asarray(items, _FLOATS[str(field.kind)][1]).tobytes()
    return _sized(number, packed) if field.repeated else _as_varint(8 * number + wire_type) + packed


def _content(kind: str | Schema, value: Any) -> bytes:
    if not isinstance(kind, str):
        return serialize(value, kind)
    if kind in _WELL_KNOWN:
        return serialize(_as_value(value) if kind == "Value" else {"values": value}, _WELL_KNOWN[kind])
    if isinstance(value, bytes):
        return value
    return value.encode(errors="replace") if kind == "string" else b64.decode(value)


def _as_value(value: Any) -> dict[str, Any]:
    if type(value) is int and float(value) != value:
        raise InputError(f"protobuf's Value holds doubles, which would change the integer {value}")
    kinds = {int: "number", float: "number", str: "string", bool: "bool", dict: "struct", list: "list"}
    return {"null": 0} if value is None else {kinds[type(value)]: value}


def _sized(number: int, content: bytes) -> bytes:
    return _as_varint(8 * number + _SIZED) + _as_varint(len(content)) + content


def _as_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def unwrapped(payload: bytes) -> bytes:
    """The message, also from base64. Any that holds data has a control byte, which base64 has not."""
    with contextlib.suppress(DecodeError):
        if len(b64.head(payload)) > 3:
            return b64.decode(payload)
    return payload
