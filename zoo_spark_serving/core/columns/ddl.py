"""Spark's names for types, such as ``array<struct<label: string, score: float>>``, to and from Arrow's types.

This needs no Spark, so ``predict`` and the workers can use it.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import deque
from collections.abc import Mapping

import pyarrow as pa

from ..errors import ConfigError, did_you_mean
from .reading import is_binary, is_list, is_text

_SIMPLE = {
    "boolean": pa.bool_(), "tinyint": pa.int8(), "smallint": pa.int16(), "int": pa.int32(), "bigint": pa.int64(),
    "float": pa.float32(), "double": pa.float64(), "string": pa.string(), "binary": pa.binary(),
    "date": pa.date32(), "timestamp_ntz": pa.timestamp("us"), "timestamp": pa.timestamp("us", "UTC"),
}  # fmt: skip
_SYNONYMS = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint", "real": "float"}
_TOKEN = re.compile(r"`(?:[^`]|``)*`|\w+|\S")

_IN_A_UDF = _SIMPLE | {
    "string": pa.large_string(),
    "binary": pa.large_binary(),
    "void": pa.null(),
    "timestamp": pa.timestamp("us"),  # pandas and JSON both give times in Spark's session time zone.
}
"""The Arrow types that a pandas UDF's arguments are read into."""
_A_TYPE = rf"array<|struct<|(?:(?:{'|'.join(_IN_A_UDF)})(?: collate [\w.]+)?|decimal\(\d+,\d+\))(?:[,>]|$)"
_FIELD_OR_COLLATION = re.compile(rf"decimal\(\d+,\d+\)| collate [\w.]+|(struct<|,)(.*?):(?={_A_TYPE})", re.S)
"""Finds each struct field's name and each collation in what ``typeof`` says. It also matches a decimal type whole.

``typeof`` does not quote a field's name, so the name ends at the first colon that a type follows. Decimals are
matched so that the comma inside one is not taken for the start of a field.
"""
_NOT_FOR_A_UDF = re.compile(r"(?:^|:)(?:array<)*(?:map<|interval |(?:time|variant|geo\w+)(?:\(\w+\))?[,>])")


def parse_ddl(text: str, simple: Mapping[str, pa.DataType] = _SIMPLE) -> pa.DataType:
    """Parses one type, or the fields of a struct, as in ``label string, score float``."""
    tokens = deque([*_TOKEN.findall(text), ""])
    try:
        is_fields = len(tokens) > 2 and tokens[1] not in ("<", "(")
        type = _fields(tokens, simple) if is_fields else _type(tokens, simple)
        _expect(tokens, "")
    except (ValueError, IndexError) as error:
        reason = "it ends too soon" if isinstance(error, IndexError) else error
        raise ConfigError(f"{text!r} is no Spark type: {reason}") from None
    return type


@functools.cache
def type_named(name: str) -> pa.DataType:
    """Parses what Spark's ``typeof`` says of a pandas UDF's argument, by first rewriting it as DDL."""

    def as_ddl(found: re.Match[str]) -> str:
        if found[1]:
            return f"{found[1]}{_quoted(found[2])}:"
        return found[0] if found[0].startswith("decimal") else ""

    if not _NOT_FOR_A_UDF.search(name):
        with contextlib.suppress(ConfigError):
            return parse_ddl(_FIELD_OR_COLLATION.sub(as_ddl, name), _IN_A_UDF)
    raise ConfigError(
        f"a column of type {name} cannot be a model's input; expected numbers, arrays, ML vectors, images, "
        "strings or binary"
    )


def ddl_of(type: pa.DataType) -> str:
    if pa.types.is_dictionary(type):
        return ddl_of(type.value_type)
    if pa.types.is_map(type):
        return f"map<{ddl_of(type.key_type)}, {ddl_of(type.item_type)}>"
    if is_list(type):
        return f"array<{ddl_of(type.value_type)}>"
    if pa.types.is_struct(type):
        return f"struct<{', '.join(f'{_quoted(each.name)}: {ddl_of(each.type)}' for each in type)}>"
    if pa.types.is_decimal(type):
        return f"decimal({type.precision}, {type.scale})"
    if pa.types.is_timestamp(type):
        return "timestamp" if type.tz else "timestamp_ntz"
    if is_text(type) or is_binary(type):
        return "string" if is_text(type) else "binary"
    wider = "bigint" if pa.types.is_integer(type) else "float" if pa.types.is_floating(type) else str(type)
    return next((name for name, simple in _SIMPLE.items() if simple == type), wider)


def _type(tokens: deque[str], simple: Mapping[str, pa.DataType]) -> pa.DataType:
    name = tokens.popleft().lower()
    if name in ("array", "map", "struct"):
        _expect(tokens, "<")
        type = _fields(tokens, simple) if name == "struct" else _type(tokens, simple)
        if name == "map":
            _expect(tokens, ",")
            type = pa.map_(type, _type(tokens, simple))
        _expect(tokens, ">")
        return pa.list_(type) if name == "array" else type
    if name == "decimal":
        _expect(tokens, "(")
        precision, _, scale = int(tokens.popleft()), _expect(tokens, ","), int(tokens.popleft())
        _expect(tokens, ")")
        return pa.decimal128(precision, scale)
    if (name := _SYNONYMS.get(name, name)) not in simple:
        raise ValueError(
            f"got {name!r}; {did_you_mean(name, [*simple, 'decimal', 'array', 'map', 'struct'])}"
        )
    return simple[name]


def _fields(tokens: deque[str], simple: Mapping[str, pa.DataType]) -> pa.DataType:
    fields: list[tuple[str, pa.DataType]] = []
    while not fields or _skip(tokens, ","):
        name = tokens.popleft()
        _skip(tokens, ":")
        fields.append(
            (name[1:-1].replace("``", "`") if name.startswith("`") else name, _type(tokens, simple))
        )
    return pa.struct(fields)


def _skip(tokens: deque[str], token: str) -> bool:
    return tokens[0] == token and tokens.popleft() == token


def _expect(tokens: deque[str], token: str) -> str:
    if not _skip(tokens, token):
        raise ValueError(f"expected {repr(token) if token else 'no more'}, got {tokens[0] or 'the end'!r}")
    return token


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else "`" + name.replace("`", "``") + "`"
