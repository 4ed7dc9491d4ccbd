"""The formats that belong to no server's protocol, whose payload is just the data: json, raw, text and image."""

from __future__ import annotations

from typing import Any

from ...core.errors import ConfigError, DecodeError, InputError
from ...core.tensors import BYTES, STRING, TensorSpec, show_shape, show_specs
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import bare_request, resolve_contents
from ..reading import Budget, as_utf8, can_be_raw, objects, only_input, raw_unit_bytes, unpack, utf8
from ..templates.binary import BinaryTemplate
from ..templates.json import JsonTemplate
from ..wire import json_text
from ..wire.explain import expect_file
from ..wire.json_tensors import named_tensors, widened, writable
from ..wire.pixels import IMAGE_KINDS, decode_image, encode_png, image_kind
from ..writing import Arrays, bare_outputs, little_endian, only
from .base import Format, JsonCodec, PayloadStart, error_reply

_AN_IMAGE = f"a {IMAGE_KINDS} image"


class PlainJsonCodec(JsonCodec):
    """Nested lists, or an object that has such lists under the inputs' names."""

    name = "json"
    template = JsonTemplate

    def read(self, document: Any, options: DecodeOptions) -> Request:
        budget = Budget(options.limits, options.cells)
        return bare_request(
            Request([named_tensors(document, budget)], Layout.BARE, untyped=True), options, budget
        )

    def encode(self, tensors: Arrays) -> str:
        return json_text.dump(writable(widened(tensors))).decode()


class RawCodec(Format):
    """Packed little-endian values. Their dtype and shape are those of the model's input."""

    name = "raw"
    template = BinaryTemplate

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        spec, budget = only_input(options), Budget(options.limits)
        if spec is None or not can_be_raw(spec):
            known = f"got {show_specs(options.inputs)}" if options.inputs else "none is known"
            raise DecodeError(
                "raw payloads carry no dtype or shape, so inputs= must declare one numeric input with at "
                f"most one free axis; {known}"
            )
        tensor = unpack(payload, spec.dtype, _raw_shape(spec, len(payload)), "raw payload", budget)
        return bare_request(Request([{"0": tensor}], Layout.BARE), options, budget)

    def encode(self, tensors: Arrays) -> bytes:
        tensor = only(tensors, self.name)
        if tensor.dtype == object:
            raise InputError("raw holds only numbers, got strings or bytes; use 'json'")
        return little_endian(tensor)

    def reply(self, answer: Answer) -> bytes:
        return error_reply(answer) if answer.error is not None else self.encode(bare_outputs(answer))


def _raw_shape(spec: TensorSpec, size: int) -> list[int]:
    """Returns the shape of a raw payload of ``size`` bytes.

    The size gives the length of the input's free axis. If no axis is free, the size gives the number of instances.
    """
    unit = raw_unit_bytes(spec)
    count, rest = divmod(size, unit) if unit else (1, size)
    free = None in spec.shape
    if rest or not (count or free):
        needed = f"a multiple of {unit}" if free else unit
        raise DecodeError(f"raw payload has {size} bytes, but {spec} needs {needed}")
    shape = [count if each is None else each for each in spec.shape]
    return shape if free or count == 1 else [count, *shape]


class TextCodec(Format):
    """The whole payload is one string. An input that is declared as bytes gets it unchanged."""

    name = "text"

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        spec = only_input(options)
        value = payload if spec and spec.dtype == BYTES else utf8(self._content(payload), "payload")
        return Request([{"0": objects([value], (1,) if spec and len(spec.shape) == 1 else ())}])

    def encode(self, tensors: Arrays) -> str:
        tensor = only(tensors, self.name)
        if tensor.size != 1 or not isinstance(tensor.flat[0], str):
            raise InputError(f"text holds one string, got {tensor.dtype}{show_shape(tensor.shape)}")
        return str(tensor.flat[0])

    def _content(self, payload: bytes) -> bytes:
        return as_utf8(payload)


class LiteralText(TextCodec):
    """Reads the values of a string column. There a leading byte order mark is part of the text, so it is kept."""

    def _content(self, payload: bytes) -> bytes:
        return payload


class ImageCodec(Format):
    """An image file, or the base64 of one."""

    name = "image"

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        is_meant_as_text = start.is_base64 and start.model_takes == STRING
        return self if image_kind(start.head) and not is_meant_as_text else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        file = expect_file(payload, image_kind, _AN_IMAGE)
        return resolve_contents(Request([{"0": objects([file], ())}]), options, Budget(options.limits))

    def encode(self, tensors: Arrays) -> bytes:
        return encode_png(only(tensors, self.name))


class ScaledImageCodec(ImageCodec):
    """``image:256`` decodes a large JPEG at a fraction of its size, with both sides at least 256 pixels long."""

    def __init__(self, least_side: str) -> None:
        if not (least_side.isascii() and least_side.isdecimal() and int(least_side)):
            raise ConfigError(
                f"expected a length in pixels after 'image:', as in 'image:256', got {least_side!r}"
            )
        self._least_side = int(least_side)

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        file = expect_file(payload, image_kind, _AN_IMAGE)
        return Request([{"0": decode_image(file, "the payload", Budget(options.limits), self._least_side)}])
