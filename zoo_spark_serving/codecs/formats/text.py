"""``text``: the payload is one string."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core.errors import InputError
from ...core.tensors import BYTES, show_shape
from ..base import DecodeOptions, Request
from ..reading import objects, only_input, utf8, without_bom
from ..writing import only
from .base import Format


class TextCodec(Format):
    name = "text"

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        spec = only_input(options)
        value = payload if spec and spec.dtype == BYTES else utf8(self._content(payload), "payload")
        return Request([{"0": objects([value], (1,) if spec and len(spec.shape) == 1 else ())}])

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        tensor = only(tensors, self.name)
        if tensor.size != 1 or not isinstance(tensor.flat[0], str):
            raise InputError(f"text holds one string, got {tensor.dtype}{show_shape(tensor.shape)}")
        return str(tensor.flat[0])

    def _content(self, payload: bytes) -> bytes:
        return without_bom(payload)


class LiteralText(TextCodec):
    """For a string, whose byte order mark is one of its characters. In a file's bytes it only tells the encoding."""

    def _content(self, payload: bytes) -> bytes:
        return payload
