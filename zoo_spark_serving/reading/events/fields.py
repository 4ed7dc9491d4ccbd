"""Finding a field in many events, and writing its values as text."""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

import orjson

from ...codecs.wire import b64
from ...core.errors import ConfigError

_PART = r"`(?:[^`]|``)+`|[^.`]+"


class Absent:
    """The type of ``ABSENT``. A field that is null is not absent."""


ABSENT = Absent()


@functools.lru_cache(4096)
def parts_of(name: str) -> tuple[str, ...]:
    """``user.age`` is nested, and ``items.0`` is a list's first entry. Backticks keep a dot in a key."""
    if not re.fullmatch(rf"({_PART})(\.({_PART}))*", name):
        raise ConfigError(f"expected a field's name, such as amount, user.age or tags.`a.b`, got {name!r}")
    return tuple(
        part[1:-1].replace("``", "`") if part[0] == "`" else part for part in re.findall(_PART, name)
    )


def values_at(events: Sequence[dict[str, Any]], name: str, parts: Sequence[str]) -> list[Any]:
    """A key that is spelt like the whole ``name`` stands in where nothing is nested."""
    first, *deeper = parts
    values = [event.get(first, ABSENT) for event in events]
    for part in deeper:
        values = [each.get(part, ABSENT) if type(each) is dict else _entry(each, part) for each in values]
    if deeper:
        pairs = zip(events, values, strict=True)
        values = [event.get(name, ABSENT) if value is ABSENT else value for event, value in pairs]
    return values


def values_of_all(events: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, list[Any]]:
    """Of those names that are plain keys, in one pass. Empty unless every event has each of them."""
    keys = [name for name in names if name.isidentifier()]
    if len(keys) < 2:
        return {}
    try:
        values = list(itertools.chain.from_iterable(map(operator.itemgetter(*keys), events)))
    except KeyError:
        return {}
    return {key: values[position :: len(keys)] for position, key in enumerate(keys)}


def _entry(value: Any, part: str) -> Any:
    is_there = type(value) is list and part.isdecimal() and int(part) < len(value)
    return value[int(part)] if is_there else ABSENT


def texts_of(values: Sequence[Any], as_json: bool) -> list[Any]:
    """None for null or absent. Unless ``as_json``, what JSON would put in quotes comes without them."""
    types = set(map(type, values))
    if not as_json and types <= {str, type(None)}:
        return list(values)
    if types == {str}:
        return list(map(orjson.dumps, values))
    write = _json_of if as_json else _text_of
    return [None if value is None or value is ABSENT else write(value) for value in values]


def _text_of(value: Any) -> str:
    text = _json_of(value)
    return orjson.loads(text) if text.startswith(b'"') else text.decode()


def _json_of(value: Any) -> bytes:
    try:
        text = orjson.dumps(value, default=_for_orjson)
        if b"null" not in text:  # which is how orjson writes NaN
            return text
    except TypeError:  # an integer beyond 64 bits
        pass
    return json.dumps(value, default=_spelt, separators=(",", ":"), ensure_ascii=False).encode()


def _for_orjson(value: Any) -> Any:
    return orjson.Fragment(str(value)) if isinstance(value, decimal.Decimal) else _spelt(value)


def _spelt(value: Any) -> Any:
    """What Avro and Protobuf have, and JSON lacks."""
    if isinstance(value, bytes):
        return b64.encode(value)
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def shown(value: Any) -> str:
    """For an error message."""
    kinds: dict[type, str] = {str: "the text", dict: "the object", list: "the list"}
    return "null" if value is None else f"{kinds.get(type(value), 'the value')} {value!r:.60}"
