"""What a built-in format adds to ``Codec``: how ``format="auto"`` knows it, and how to decode many rows at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...core.errors import DecodeError
from ..base import Answer, Codec, DecodeOptions, Request
from ..templates import Template
from ..wire import b64, json_text
from ..wire.json_tensors import writable
from ..writing import by_output, instances_of, is_single


@dataclass(slots=True)
class Sighting:
    """A payload that is no JSON object."""

    payload: bytes
    head: bytes
    """Its first bytes, or what they stand for where ``is_base64``."""
    is_base64: bool
    options: DecodeOptions
    takes: str | None
    """``STRING`` or ``BYTES``, where that is the model's one input, and any payload may be meant as it is."""

    def whole(self) -> bytes:
        """The bytes that ``head`` starts, or none where the rest is not base64."""
        try:
            return b64.decode(self.payload) if self.is_base64 else self.payload
        except DecodeError:
            return b""


class Format:
    """A ``Codec``. Each ``recognise`` method gives the codec to read the payload with, usually itself, or None."""

    name: str
    template: ClassVar[type[Template] | None] = None
    """Where rows from one producer differ only in their numbers."""
    encodes_a_batch: ClassVar[bool] = False
    """``encode`` takes the instances along axis 0."""
    gives_order: ClassVar[bool] = False
    """The protocol's own servers feed a request's tensors to the model in their order."""

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        raise NotImplementedError

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes | str:
        raise NotImplementedError

    def reply(self, answer: Answer) -> bytes:
        return json_reply(answer)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        """What a reply needs from a request whose tensors cannot be read."""
        return None

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        return None

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        return None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        """Asked only where the keys are not the model's inputs."""
        return None

    def recognise_text(self, text: bytes, takes_text: bool) -> Codec | None:
        """For what is not one JSON document."""
        return None

    def recognise_broken(self, text: bytes) -> Codec | None:
        """A JSON object that does not parse should still be answered in its own protocol."""
        return None


class JsonCodec(Format):
    """Reads a parsed document, so that ``auto`` parses once to tell the format and to read it."""

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return self.read(json_text.parse(payload, options.limits), options)

    def read(self, document: Any, options: DecodeOptions) -> Request:
        raise NotImplementedError


def json_reply(answer: Answer) -> bytes:
    """The outputs laid out like a ``json`` request."""
    if answer.error is not None:
        return error_reply(answer)
    instances = instances_of(answer, holds_nulls=True)
    if not instances:
        return b"[]"
    return json_text.dump(writable(instances[0] if is_single(answer) else by_output(instances)))


def error_reply(answer: Answer) -> bytes:
    return json_text.dump({"error": answer.error})
