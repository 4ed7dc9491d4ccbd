"""``raw``: packed little-endian values, whose dtype and shape come from the signature."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import TensorSpec, show_specs
from ..base import Answer, DecodeOptions, Layout, Request
from ..reading import Budget, bare_request, can_be_raw, only_input, raw_unit_bytes, unpack
from ..templates.binary import BinaryTemplate
from ..writing import bare_outputs, little_endian, only
from .base import Format, error_reply


class RawCodec(Format):
    name = "raw"
    template = BinaryTemplate

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        spec = only_input(options)
        if spec is None or not can_be_raw(spec):
            known = f"got {show_specs(options.inputs)}" if options.inputs else "none is known"
            raise DecodeError(
                "raw payloads carry no dtype or shape, so inputs= must declare one numeric input with at "
                f"most one free axis; {known}"
            )
        tensor = unpack(
            payload, spec.dtype, _shape(spec, len(payload)), "raw payload", Budget(options.limits)
        )
        return bare_request({"0": tensor}, Layout.BARE, options)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        tensor = only(tensors, self.name)
        if tensor.dtype == object:
            raise InputError("raw holds only numbers, got strings or bytes; use 'json'")
        return little_endian(tensor)

    def reply(self, answer: Answer) -> bytes:
        return error_reply(answer) if answer.error is not None else self.encode(bare_outputs(answer))


def _shape(spec: TensorSpec, size: int) -> list[int]:
    unit = raw_unit_bytes(spec)
    count, rest = divmod(size, unit) if unit else (1, size)
    free = None in spec.shape
    if rest or not (count or free):
        needed = f"a multiple of {unit}" if free else unit
        raise DecodeError(f"raw payload has {size} bytes, but {spec} needs {needed}")
    shape = [count if each is None else each for each in spec.shape]
    return shape if free or count == 1 else [count, *shape]
