"""Messages as Python dicts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from ...codecs.reading import as_utf8
from ...codecs.wire import json_text
from ...codecs.wire.explain import CONFLUENT_FRAME, looks_like
from ...core.errors import DecodeError, InputError
from ...core.stages import doing
from ...core.tensors import Limits
from .registry.client import Registry
from .registry.schemas import Schemas

_BRACE = ord("{")

Document = dict[str, Any] | DecodeError | InputError
"""An event, or why the message is none."""


@dataclass
class DocumentReader:
    limits: Limits
    registry: Registry | None

    def __post_init__(self) -> None:
        self._schemas = self.registry and Schemas(self.registry, self.limits)

    def is_framed(self, payload: bytes | None) -> bool:
        return self._schemas is not None and payload is not None and payload[:1] == b"\0"

    def read(self, payloads: list[Any]) -> list[Document]:
        with doing("decode", len(payloads)):
            most = self.limits.max_payload_bytes
            are_plain = [bool(each) and each[0] == _BRACE and len(each) <= most for each in payloads]
            if all(are_plain):
                return json_text.parse_each(payloads, self.limits)
            parsed = iter(json_text.parse_each(list(itertools.compress(payloads, are_plain)), self.limits))
            pairs = zip(payloads, are_plain, strict=True)
            return [next(parsed) if is_plain else self._read_one(each) for each, is_plain in pairs]

    def _read_one(self, payload: bytes | None) -> Document:
        if payload is None:
            return InputError("expected an event, got a message without a value")
        try:
            self.limits.check_bytes(len(payload))
            if self._schemas and self.is_framed(payload):
                event = self._schemas.read(payload)
            elif as_utf8(payload).lstrip()[:1] in (b"{", b"["):
                event = json_text.parse(payload, self.limits)
            else:
                advice = "; give schema_registry (--schema-registry)" * bool(CONFLUENT_FRAME.match(payload))
                raise DecodeError(f"expected a JSON object, but the message is {looks_like(payload)}{advice}")
        except DecodeError as error:
            return error.with_traceback(None)
        if type(event) is not dict:
            return InputError(f"expected an event with named fields, got a {type(event).__name__}")
        return event
