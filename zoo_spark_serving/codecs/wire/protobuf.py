"""Reading and writing binary protobuf messages with Google's library, for the Seldon and KServe formats.

Both protocols also have a JSON form. So a binary message is read into the dict that its JSON form would give, and one
reader serves both. Only bytes and lists of floats differ: for speed, they stay bytes and NumPy arrays.

The library accepts some messages that we must refuse. So we declare the fields with other types, which read the same
bytes:

- Every field is repeated. Otherwise the library would merge two messages that were put into one row.
- A map is a list of entries. Otherwise the library would lose their order, and tensors may go to inputs by position.
- Every integer has 64 bits. Otherwise the library would drop the high bits of one that is too large.
- A string is bytes, because the library's releases and implementations treat invalid UTF-8 differently.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import Limits
from ..reading import BFLOAT16, Budget, text_if_possible, unpack, utf8
from ..writing import little_endian
from . import b64
from .json_tensors import expect, typed

# Protobuf's types of number, with NumPy's names for them.
_NUMBERS = {"bool": "bool", "int64": "int64", "uint64": "uint64", "float": "float32", "double": "float64"}
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INTEGER = re.compile(r"-?[0-9]{1,20}")
# The messages of google/protobuf/struct.proto, which hold any JSON value.
_JSON_MESSAGES = {
    "Value": {
        1: "int64 null",
        2: "double number",
        3: "string text",
        4: "bool flag",
        5: "Struct dict",
        6: "ListValue list",
    },
    "ListValue": {1: "repeated Value values"},
    "Struct": {1: "map Value values"},
}
_VALUE_FIELDS = {int: "number", float: "number", str: "text", bool: "flag", dict: "dict", list: "list"}


class _Field(NamedTuple):
    name: str
    kind: str
    label: str = ""
    """``repeated``, ``map``, or empty for a field with one value."""


class ProtoSchema:
    """The messages of one protocol. ``title`` names the protocol in errors.

    ``messages`` gives each message's fields by number, such as ``{"Tensor": {1: "repeated int64 shape"}}``. A field
    ``"map Value tags"`` maps strings to Values. ``enums`` gives each enum's names by number.
    """

    def __init__(
        self, title: str, messages: Mapping[str, Mapping[int, str]], **enums: Mapping[int, str]
    ) -> None:
        self.title, self.enums = title, enums
        self.messages: dict[str, dict[int, _Field]] = {}
        for message, fields in {**_JSON_MESSAGES, **messages}.items():
            self.messages[message] = {}
            for number, declaration in fields.items():
                field = _Field(*reversed(declaration.split()))
                if field.label == "map":
                    entry = {1: _Field("key", "string"), 2: _Field("value", field.kind)}
                    field = field._replace(kind=f"{field.kind}Entry")
                    self.messages[field.kind] = entry
                self.messages[message][number] = field

    def read(self, data: bytes, kind: str, limits: Limits, strict: bool = False) -> dict[str, Any]:
        """Reads a message of that kind. Fields that the schema lacks are skipped, or refused if ``strict``."""
        return _Reader(self, limits, strict).parse(data, kind)

    def write(self, document: Mapping[str, Any], kind: str) -> bytes:
        """The inverse of ``read``. Bytes may also come as base64, and numbers as strings, as they do in JSON."""
        return self.classes[kind](**self._argument(kind, document)).SerializeToString()

    @functools.cached_property
    def classes(self) -> dict[str, Any]:
        """The library's class for each message. A descriptor pool of their own avoids clashes with a user's classes.

        Every class is kept, since protobuf 4.24 crashes if the class of an inner message has been garbage collected.
        """
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
        for name, fields in self.messages.items():
            message = file.message_type.add(name=name)
            for number, field in fields.items():
                added = message.field.add(name=field.name, number=number, label="LABEL_REPEATED")
                if field.kind in self.messages:
                    added.type, added.type_name = added.TYPE_MESSAGE, f".{field.kind}"
                elif field.kind in ("string", "bytes"):
                    added.type = added.TYPE_BYTES
                else:
                    scalar = "int64" if field.kind in self.enums else field.kind
                    added.type = getattr(added, f"TYPE_{scalar.upper()}")
                    added.options.packed = bool(field.label)
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(file.SerializeToString())
        return {
            name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in self.messages
        }

    def _arguments(self, field: _Field, value: Any) -> list[Any]:
        """Turns a field of a document into the list that the constructor of the library's class takes for it."""
        if field.label == "map":
            value = [{"key": key, "value": item} for key, item in value.items()]
        items = value if field.label else [value]
        if field.kind in _NUMBERS:
            return np.asarray(items, _NUMBERS[field.kind]).tolist()
        return [self._argument(field.kind, item) for item in items]

    def _argument(self, kind: str, value: Any) -> Any:
        if kind in _JSON_MESSAGES:
            value = _as_value_message(value) if kind == "Value" else {"values": value}
        if kind in self.messages:
            present = (field for field in self.messages[kind].values() if field.name in value)
            return {field.name: self._arguments(field, value[field.name]) for field in present}
        if kind in self.enums:
            return {name: code for code, name in self.enums[kind].items()}.get(value, value)
        return value.encode(errors="replace") if kind == "string" else bytes_field(value, "bytes")


def _as_value_message(value: Any) -> dict[str, Any]:
    if type(value) is int and float(value) != value:
        raise InputError(f"protobuf's Value holds doubles, which would change the integer {value}")
    return {"null": 0} if value is None else {_VALUE_FIELDS[type(value)]: value}


class _Reader:
    """Turns one message into a dict, within the limits. ``depth`` counts the JSON lists and objects around a value."""

    def __init__(self, schema: ProtoSchema, limits: Limits, strict: bool) -> None:
        from google.protobuf import message, unknown_fields

        self._schema, self._limits, self._strict = schema, limits, strict
        self._parse_error, self._unknown_fields = message.DecodeError, unknown_fields.UnknownFieldSet

    def parse(self, data: bytes, kind: str) -> dict[str, Any]:
        try:
            return self._members(self._schema.classes[kind].FromString(data), kind, 0)
        except (self._parse_error, RecursionError):  # The pure-Python parser may have no limit on depth.
            raise self._invalid("it is cut short, damaged or nested too deeply") from None

    def _members(self, message: Any, kind: str, depth: int) -> dict[str, Any]:
        fields, members = self._schema.messages[kind], {}
        for unknown in self._unknown_fields(message):  # These include known fields with the wrong wire type.
            if self._strict or unknown.field_number in fields:
                raise self._invalid(f"found field {unknown.field_number} with wire type {unknown.wire_type}")
        for descriptor, items in message.ListFields():
            field = fields[descriptor.number]
            if field.label:
                members[field.name] = self._repeated(field, items, depth)
            elif len(items) == 1:
                members[field.name] = self._value(field, items[0], depth)
            else:
                raise self._invalid(f"{field.name!r} appears twice")
        return members

    def _repeated(self, field: _Field, items: Any, depth: int) -> Any:
        if len(items) > self._limits.max_elements:
            self._limits.check_shape([len(items)], repr(field.name))
        if field.kind in _NUMBERS:
            return np.array(items, _NUMBERS[field.kind]) if field.kind in ("float", "double") else list(items)
        values = [self._value(field, item, depth) for item in items]
        if field.label != "map":
            return values
        # An entry leaves out a key or a value that is empty or zero.
        default = {"stringEntry": "", "int64Entry": 0}.get(field.kind)
        return {entry.get("key", ""): entry.get("value", default) for entry in values}

    def _value(self, field: _Field, item: Any, depth: int) -> Any:
        if field.kind in _JSON_MESSAGES:
            return self._json_value(item, field.kind, depth + (field.kind != "Value"))
        if field.kind in self._schema.messages:
            return self._members(item, field.kind, depth)
        if field.kind in self._schema.enums:
            return self._schema.enums[field.kind].get(item, item)
        return utf8(item, f"{field.name!r} of the {self._schema.title}") if field.kind == "string" else item

    def _json_value(self, message: Any, kind: str, depth: int) -> Any:
        if depth > (most := self._limits.max_nesting):
            raise DecodeError(
                f"{self._schema.title} is nested more than {most} deep, over the limit (Limits.max_nesting)"
            )
        members = self._members(message, kind, depth)
        if kind != "Value":
            return members.get("values", [] if kind == "ListValue" else {})
        if len(members) != 1:
            raise self._invalid(f"expected a Value of one kind, got {list(members)}")
        name, value = members.popitem()
        if name == "number" and value.is_integer() and abs(value) < 2**53 and str(value) != "-0.0":
            return int(value)  # The JSON form writes a whole number without a point.
        return None if name == "null" else value

    def _invalid(self, why: str) -> DecodeError:
        return DecodeError(f"not a valid {self._schema.title}: {why}")


def message_in(payload: bytes) -> bytes:
    """Undoes base64, if the payload is that. A message with data has a control byte, so it never looks like base64."""
    with contextlib.suppress(DecodeError):
        if len(b64.head(payload)) > 3:
            return b64.decode(payload)
    return payload


def bytes_field(value: Any, what: str) -> bytes:
    """Reads a bytes field of either form. The JSON form has base64."""
    return value if type(value) is bytes else b64.decode(expect(value, str, what), what)


def integer_field(value: Any) -> Any:
    """Reads an integer field of either form. The JSON form has a string for a 64-bit integer."""
    return int(value) if type(value) is str and _INTEGER.fullmatch(value) else value


def repeated_field(items: Any, dtype: str, what: str, budget: Budget) -> np.ndarray:
    """Reads a repeated field of either form as a tensor's values."""
    if isinstance(items, np.ndarray):
        budget.spend(items.shape, what)
        return items
    expect(items, list, what)
    if dtype == "object":
        budget.spend([len(items)], what)
        return text_if_possible([bytes_field(item, f"each of {what}") for item in items])
    if dtype in ("float16", BFLOAT16):  # Protobuf lacks these types, so their bits come as integers.
        bits = typed(items, "uint16", what, budget)
        return unpack(little_endian(bits), dtype, [bits.size], what, Budget(budget.limits))
    if not dtype.startswith("float"):
        items = [integer_field(item) for item in items]
    elif str in set(map(type, items)):  # The JSON form has strings for NaN and the infinities.
        items = [_NON_FINITE.get(item, item) if type(item) is str else item for item in items]
    return typed(items, dtype, what, budget)
