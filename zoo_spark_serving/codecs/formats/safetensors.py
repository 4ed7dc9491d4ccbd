"""``safetensors``. Read here because the library's NumPy reader refuses bfloat16 and loses the order."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.errors import DecodeError, InputError
from ..reading import BFLOAT16, Budget, checked_shape, label, show, unpack
from ..templates.binary import BinaryTemplate
from ..wire import json_text
from ..wire.json_tensors import expect
from ..writing import little_endian
from .tensor_list import TensorListCodec

_DTYPES = {
    "BOOL": "bool", "BF16": BFLOAT16, "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
# JSON text has no NUL bytes, so the upper half of the header's length tells the two apart.
_START = re.compile(rb'.{4}\0{4}\{\s*["}]', re.DOTALL)


class SafetensorsCodec(TensorListCodec):
    name = title = "safetensors"
    template = BinaryTemplate

    def starts_like(self, data: bytes) -> bool:
        return _START.match(data) is not None

    def read(self, data: bytes, budget: Budget) -> dict[str, np.ndarray]:
        start = 8 + struct.unpack_from("<Q", data)[0]
        if start > len(data):
            raise DecodeError(f"safetensors header declares {start - 8} bytes, {len(data) - 8} remain")
        header = expect(json_text.parse(data[8:start], budget.limits), dict, "the safetensors header")
        header.pop(_METADATA, None)
        spans = {name: _span(entry, label(name)) for name, entry in header.items()}
        body, at, tensors = memoryview(data)[start:], 0, {}
        for name in sorted(spans, key=spans.__getitem__):
            begin, end = spans[name]
            if begin != at or end > len(body):
                raise DecodeError(
                    f"{label(name)} lies at bytes {begin} to {end}, but should start at {at} "
                    f"and end by {len(body)}"
                )
            tensors[name], at = _tensor(header[name], body[begin:end], label(name), budget), end
        if at != len(body):
            raise DecodeError(f"{len(body) - at} bytes follow the last tensor of the safetensors file")
        return tensors

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        return _write(tensors, {})

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        """The format has no string tensors, so labels go into its metadata as JSON."""
        texts = {
            name: json_text.dump(each).decode() for name, each in outputs.items() if each.dtype == object
        }
        return _write({name: each for name, each in outputs.items() if name not in texts}, texts)


def _span(entry: Any, what: str) -> tuple[int, int]:
    span = expect(entry, dict, what).get("data_offsets")
    if type(span) is not list or [type(each) for each in span] != [int, int] or not 0 <= span[0] <= span[1]:
        raise DecodeError(f"{what} needs data_offsets [begin, end], found {show(span)}")
    return span[0], span[1]


def _tensor(entry: dict[str, Any], data: memoryview, what: str, budget: Budget) -> np.ndarray:
    type_name = expect(entry.get("dtype"), str, f"dtype of {what}")
    if type_name not in _DTYPES:
        raise DecodeError(f"{what} has dtype {show(type_name)}; known are {', '.join(_DTYPES)}")
    return unpack(data, _DTYPES[type_name], checked_shape(entry.get("shape"), what), what, budget)


def _write(tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """In the given order, as DJL writes it: the library would reorder tensors that meet inputs by order."""
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    at = 0
    for name, tensor in tensors.items():
        if tensor.dtype == object or name == _METADATA:
            raise InputError(f"safetensors holds only numbers and booleans, so it cannot hold {name!r}")
        span = [at, at + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
        at = span[1]
    text = json_text.dump(header)
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *map(little_endian, tensors.values())])
