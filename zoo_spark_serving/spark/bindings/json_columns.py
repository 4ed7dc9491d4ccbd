"""A column that Spark wrote as JSON, as the Arrow array that it was."""

from __future__ import annotations

import base64
import datetime
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from ...core.columns.reading import is_binary, is_list, is_text
from ...core.errors import ConfigError

_LEAF_TYPES = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.large_string(),
    "binary": pa.large_binary(),
    "void": pa.null(),
    "date": pa.date32(),
    "timestamp_ntz": pa.timestamp("us"),
    "timestamp": pa.timestamp("us"),  # pandas and JSON both give it in the session's zone
}
_LEAF = rf"(?:({'|'.join(_LEAF_TYPES)})(?: collate [\w.]+)?|decimal\((\d+),(\d+)\))(?=[,>]|$)"
# Spark does not quote a field's name, so it ends at the first colon that a type follows.
_FIELD = re.compile(rf"(.*?):(?=array<|struct<|{_LEAF})", re.DOTALL)
_REFUSED = re.compile(r":(?:array<)*(?:map<|interval |(?:time|variant|geo\w+)(?:\(\w+\))?[,>])")
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


@functools.cache
def type_named(name: str) -> pa.DataType:
    """The type that Spark's ``typeof`` calls so."""
    try:
        if not _REFUSED.search(name):
            return _parse(name)[0]
    except ValueError:
        pass
    raise ConfigError(
        f"a column of type {name} cannot be a model's input; expected numbers, arrays, ML vectors, images, "
        "strings or binary"
    )


def _parse(text: str) -> tuple[pa.DataType, str]:
    """The type at the start, and what follows it."""
    if text.startswith("array<"):
        element, rest = _parse(text.removeprefix("array<"))
        return pa.list_(element), rest[1:]
    if text.startswith("struct<"):
        fields, rest = [], text.removeprefix("struct")
        while not rest.startswith(">") and (field := _FIELD.match(rest, 1)):
            type, rest = _parse(rest[field.end() :])
            fields.append((field[1], type))
        if rest.startswith(">"):
            return pa.struct(fields), rest[1:]
    elif leaf := re.match(_LEAF, text):
        type = _LEAF_TYPES[leaf[1]] if leaf[1] else pa.decimal128(int(leaf[2]), int(leaf[3]))
        return type, text[leaf.end() :]
    raise ValueError(text)


def read_json(texts: Sequence[bytes], originals: Sequence[bytes | None], type: pa.DataType) -> pa.Array:
    """Each text is an array of one value. Where JSON may have lost bytes, ``originals`` has it cast to a string."""
    options: dict[str, Any] = {"object_pairs_hook": lambda pairs: tuple(value for _, value in pairs)}
    if "decimal" in str(type):
        options["parse_float"] = Decimal
    decode, convert = json.JSONDecoder(**options).decode, _converter(type)
    values = [convert(decode(text.decode(errors="replace"))[0]) for text in texts]
    for row, original in enumerate(originals):
        if isinstance(original, bytes):
            values[row] = _with_bytes_back(values[row], iter(_NOT_ASCII.findall(original)))
    return pa.array(values, _with_binary(type)).view(type)


def _converter(type: pa.DataType) -> Callable[[Any], Any]:
    convert: Callable[[Any], Any]
    if pa.types.is_struct(type):
        fields = [_converter(field.type) for field in type]
        convert = lambda row: tuple(field(part) for field, part in zip(fields, row, strict=True))  # noqa: E731
    elif is_list(type):
        element = _converter(type.value_type)
        convert = lambda items: items if element is _same else list(map(element, items))  # noqa: E731
    elif pa.types.is_floating(type):
        convert = float  # NaN and the infinities are strings
    elif pa.types.is_date(type):
        convert = datetime.date.fromisoformat
    elif pa.types.is_timestamp(type):
        convert = lambda text: datetime.datetime.fromisoformat(text[:26])  # noqa: E731
    elif is_text(type) or is_binary(type):
        convert = str.encode if is_text(type) else base64.b64decode
    else:
        return _same
    return lambda value: None if value is None else convert(value)


def _same(value: Any) -> Any:
    return value


def _with_bytes_back(value: Any, runs: Iterator[bytes]) -> Any:
    """JSON has U+FFFD for bytes that are not UTF-8. The cast keeps them, in order, with only ASCII added."""
    if isinstance(value, bytes):
        return _NOT_ASCII.sub(lambda _: next(runs), value)
    if isinstance(value, list | tuple):
        return value.__class__([_with_bytes_back(part, runs) for part in value])
    return value


def _with_binary(type: pa.DataType) -> pa.DataType:
    """Arrow would refuse to build a string that is not UTF-8."""
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _with_binary(field.type)) for field in type])
    if is_list(type):
        return pa.list_(_with_binary(type.value_type))
    return pa.large_binary() if is_text(type) else type
