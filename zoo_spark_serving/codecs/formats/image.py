"""``image``: a JPEG, PNG, WebP or BMP file, as it is or as base64."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core.errors import ConfigError, DecodeError
from ...core.tensors import STRING
from ..base import Codec, DecodeOptions, Request
from ..contents import settle
from ..reading import Budget, objects
from ..wire import b64
from ..wire.explain import looks_like
from ..wire.pixels import decode_image, encode_png, image_kind
from ..writing import only
from .base import Format, Sighting


class ImageCodec(Format):
    name = "image"

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        return self if image_kind(seen.head) and not (seen.is_base64 and seen.takes == STRING) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return settle(Request([{"0": objects([_file_in(payload)], ())}]), options, Budget(options.limits))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        return encode_png(only(tensors, self.name))


class ScaledImageCodec(ImageCodec):
    """``image:256``: a large JPEG is decoded at a fraction of its size, with both sides at least that long."""

    def __init__(self, least_side: str) -> None:
        if not (least_side.isascii() and least_side.isdecimal() and int(least_side)):
            raise ConfigError(
                f"expected a length in pixels after 'image:', as in 'image:256', got {least_side!r}"
            )
        self._least_side = int(least_side)

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return Request(
            [{"0": decode_image(_file_in(payload), "the payload", Budget(options.limits), self._least_side)}]
        )


def _file_in(payload: bytes) -> bytes:
    file = b64.unwrap(payload, image_kind)
    if image_kind(file) is None:
        raise DecodeError(f"not a JPEG, PNG, WebP or BMP image: the payload is {looks_like(payload)}")
    return file
