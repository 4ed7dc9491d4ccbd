"""Reading a framed message by the schema that it was written with."""

from __future__ import annotations

import functools
import io
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from ....codecs.wire import json_text
from ....core.errors import DecodeError, ScoringError, describe, require
from ....core.tensors import Limits
from .client import EXTRA, Registry
from .descriptors import is_built_in
from .protobuf import protobuf_reader

Read = Callable[[bytes], Any]
"""Takes what follows the schema's id."""

_HEADER_BYTES = 5
_MOST_SCHEMAS = 1024
_DOUBT_SECONDS = 10
"""How long an id stays unknown. It may be registered yet."""
_AS_DESCRIPTOR = "serialized"


class Schemas:
    """One worker's cache. An id always means the same schema."""

    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry, self._limits, self._client = registry, limits, registry.client()
        self._reader = functools.lru_cache(_MOST_SCHEMAS)(self._reader_for)
        self._refused: dict[int, tuple[float, str]] = {}

    def read(self, payload: bytes) -> Any:
        if len(payload) < _HEADER_BYTES:
            raise DecodeError(
                f"the message starts like Confluent's wire format, but has only {len(payload)} bytes"
            )
        id = int.from_bytes(payload[1:_HEADER_BYTES], "big")
        read = self._known_reader(id)
        try:
            return read(payload[_HEADER_BYTES:])
        except Exception as error:  # MemoryError too: junk can claim any length.
            raise DecodeError(f"the message does not fit its schema, id {id}: {describe(error)}") from None

    def _known_reader(self, id: int) -> Read:
        until, reason = self._refused.get(id, (0.0, ""))
        if not reason or time.monotonic() > until:
            try:
                return self._reader(id)
            except DecodeError as error:
                reason = f"the message names the schema with id {id}, but {error}"
            if len(self._refused) >= _MOST_SCHEMAS:
                self._refused.clear()
            self._refused[id] = time.monotonic() + _DOUBT_SECONDS, reason
        raise DecodeError(reason)

    def _reader_for(self, id: int) -> Read:
        if id >= 2**31:  # A registry would answer that with an error of another kind.
            raise DecodeError("ids are 32-bit signed integers")
        schema = self._registry.ask(lambda: self._client.get_schema(id, fmt=_AS_DESCRIPTOR))
        if _rewrites_fields(schema):
            raise DecodeError(
                "that has rules that transform fields, such as encryption, which are not run here"
            )
        try:
            return self._compiled(schema)
        except ScoringError:
            raise
        except Exception as error:
            raise DecodeError(f"that cannot be used: {describe(error)}") from None

    def _compiled(self, schema: Any) -> Read:
        if schema.schema_type == "JSON":
            return lambda body: json_text.parse(body, self._limits)
        if schema.schema_type == "PROTOBUF":
            return protobuf_reader(schema.schema_str, dict(self._referenced(schema, is_built_in)))
        return _avro_reader(schema.schema_str, dict(self._referenced(schema)))

    def _referenced(
        self, schema: Any, is_known: Callable[[str], bool] = lambda name: False
    ) -> Iterator[tuple[str, str]]:
        """Names and texts, each after those that it needs itself."""
        for each in schema.references or ():
            if not is_known(each.name):
                fetch = functools.partial(
                    self._client.get_version, each.subject, each.version, True, _AS_DESCRIPTOR
                )
                other = self._registry.ask(fetch).schema
                yield from self._referenced(other, is_known)
                yield each.name, other.schema_str


def _rewrites_fields(schema: Any) -> bool:
    """Without such a rule, the model would get the ciphertext."""
    rules = [
        rule
        for kind in ("domain_rules", "encoding_rules")
        for rule in getattr(schema.rule_set, kind, None) or ()
    ]
    return any(rule.kind == "TRANSFORM" and rule.mode != "WRITE" and not rule.disabled for rule in rules)


def _avro_reader(text: str, referenced: dict[str, str]) -> Read:
    fastavro, named = require("fastavro", EXTRA), dict[str, Any]()
    for other in referenced.values():
        fastavro.parse_schema(json.loads(other), named)
    schema = fastavro.parse_schema(json.loads(text), named)

    def read(body: bytes) -> Any:
        event = fastavro.schemaless_reader(stream := io.BytesIO(body), schema, None)
        if left := len(body) - stream.tell():
            raise DecodeError(f"{left:,} bytes follow the Avro record")
        return event

    return read
