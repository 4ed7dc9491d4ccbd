"""The base classes of the built-in formats.

A ``Format`` is a ``Codec`` that can also recognise its own payloads for ``format="auto"``. See ``detection.py``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from ...core.errors import DecodeError
from ..base import Answer, Codec, DecodeOptions, Request
from ..templates import Template
from ..wire import b64, json_text
from ..wire.json_tensors import writable
from ..writing import Arrays, by_output, instances_of, is_single


@dataclass(slots=True)
class PayloadStart:
    """What a binary format is shown of a payload, so that it can tell whether the payload is its own."""

    payload: bytes
    head: bytes
    """The payload's first bytes. If ``is_base64``, they have been decoded."""
    is_base64: bool
    options: DecodeOptions
    model_takes: str | None
    """``STRING`` or ``BYTES``, if that is the model's one input. Any payload may then be meant for it as it is."""

    def whole(self) -> bytes:
        """Returns all the bytes that ``head`` is the start of, or empty bytes if the rest is not valid base64."""
        try:
            return b64.decode(self.payload) if self.is_base64 else self.payload
        except DecodeError:
            return b""


class Format:
    """The base class of the built-in codecs.

    Each ``recognise`` method returns None if the payload is not of this format. Otherwise it returns the codec to read
    the payload with, which is usually ``self``.
    """

    name: str
    template: ClassVar[type[Template] | None] = None
    """The kind of template that can decode many rows of this format at once."""
    encodes_a_batch: ClassVar[bool] = False
    """``encode`` expects the instances along axis 0."""
    gives_order: ClassVar[bool] = False
    """The protocol's own servers feed a request's tensors to the model in their order, whatever their names."""
    own_keys: ClassVar[bytes | None] = None
    """A pattern for JSON keys that mark this format. Broken JSON that matches it gets its error in this protocol."""

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        raise NotImplementedError

    def encode(self, tensors: Arrays) -> bytes | str:
        raise NotImplementedError

    def reply(self, answer: Answer) -> bytes:
        return json_reply(answer)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        """Reads only what the error reply needs, such as an id, from a request whose tensors cannot be read."""

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        """Is called for a payload that is not a JSON object: first with its own bytes, and then as base64."""

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        """Looks for a request. It is called for every JSON object."""

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        """Looks for a server's response. It is called if the object is no request and its keys are not the inputs."""

    def recognise_text(self, text: bytes, takes_text: bool) -> Codec | None:
        """Is called last, for text that is not one JSON object. ``takes_text`` is True if the model takes strings."""


class JsonCodec(Format):
    """A format that reads a parsed document. So ``auto`` parses only once, to tell the format and to read it."""

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return self.read(json_text.parse(payload, options.limits), options)

    def read(self, document: Any, options: DecodeOptions) -> Request:
        raise NotImplementedError


def json_reply(answer: Answer) -> bytes:
    """Writes the outputs in the way that a ``json`` request holds its inputs."""
    if answer.error is not None:
        return error_reply(answer)
    instances = instances_of(answer, holds_nulls=True)
    if not instances:
        return b"[]"
    return json_text.dump(writable(instances[0] if is_single(answer) else by_output(instances)))


def error_reply(answer: Answer) -> bytes:
    return json_text.dump({"error": answer.error})
