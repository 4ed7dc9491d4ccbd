"""``image``: a JPEG, PNG, WebP or BMP file, as it is or as base64."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...errors import DecodeError
from ...tensors import STRING
from ..base import Codec, DecodeOptions, Request
from ..contents import settle
from ..reading import Budget, objects
from ..wire import b64
from ..wire.explain import looks_like
from ..wire.pixels import encode_png, image_kind
from ..writing import only
from .base import Format, Sighting


class ImageCodec(Format):
    name = "image"

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        return self if image_kind(seen.head) and not (seen.is_base64 and seen.takes == STRING) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        file = b64.unwrap(payload, image_kind)
        if image_kind(file) is None:
            raise DecodeError(f"not a JPEG, PNG, WebP or BMP image: the payload is {looks_like(payload)}")
        return settle(Request([{"0": objects([file], ())}]), options, Budget(options.limits))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        return encode_png(only(tensors, self.name))
