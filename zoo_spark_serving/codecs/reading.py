"""Helpers that every format uses to read a payload: size limits, checked shapes, text, and the model's inputs.

They raise ``DecodeError``. Here and in the formats, an argument called ``what`` names the value for that error.
"""

from __future__ import annotations

import codecs
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import DecodeError, InputError
from ..core.names import match_names
from ..core.tensors import BYTES, STRING, Limits, SparseTensor, TensorSpec, show_shape
from ..core.text import decode_text
from .base import Cells, DecodeOptions, Layout

BFLOAT16 = "bfloat16"
_INT64_MAX = 2**63 - 1
_UTF16_AND_UTF32_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)


class Budget:
    """Adds up the sizes of one payload's tensors, so that many small tensors cannot get round the limits."""

    def __init__(self, limits: Limits, cells: Cells = Cells.TENSORS) -> None:
        self.limits, self.cells = limits, cells
        self._elements = 0
        self._bytes = 0

    def spend(self, shape: Sequence[int], what: str) -> None:
        """Counts the elements of a tensor that is about to be made."""
        self.limits.check_shape(shape, what)
        self._elements += math.prod(size or 1 for size in shape)
        if self._elements > self.limits.max_elements:
            raise DecodeError(
                f"{what} brings the payload to {self._elements:,} elements, over the limit of "
                f"{self.limits.max_elements:,} (Limits.max_elements)"
            )

    def expand(self, size: int, what: str) -> None:
        """Counts bytes that are about to be decompressed or repeated."""
        self._bytes += size
        self.limits.check_bytes(self._bytes, f"{what}, once expanded,")


def show(value: Any) -> str:
    """Quotes a row's data briefly, for an error message."""
    return reprlib.repr(value)


def label(name: str) -> str:
    return f"input {name[:80]!r}"


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(
        type(size) is int and 0 <= size <= _INT64_MAX for size in shape
    ):
        raise DecodeError(f"{what} needs a shape of whole numbers from 0 up, found {show(shape)}")
    return tuple(shape)


def dtype_for(name: str, dtypes: Mapping[str, str], what: str) -> str:
    """Looks up a format's name for a type, such as ``FP32``, in that format's table."""
    if name not in dtypes:
        raise DecodeError(f"{what} has unknown datatype {name[:40]}; known are {', '.join(dtypes)}")
    return dtypes[name]


def reshape(values: np.ndarray, shape: Sequence[int], what: str) -> np.ndarray:
    """Reshapes the values, or raises if their number does not fit. The caller must check ``shape`` against limits."""
    if values.size != math.prod(shape):
        raise DecodeError(
            f"{what}: shape {show_shape(shape)} needs {math.prod(shape)} values, found {values.size}"
        )
    return values.reshape(shape)


def objects(items: Sequence[Any], shape: Sequence[int] = (-1,)) -> np.ndarray:
    """Makes an array of dtype ``object``, which is how a tensor holds strings or bytes."""
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def unpack(
    data: bytes | memoryview, dtype: str, shape: Sequence[int], what: str, budget: Budget, order: str = "<"
) -> np.ndarray:
    """Copies packed values into an array in native byte order. bfloat16 widens to float32."""
    budget.spend(shape, what)
    stored = np.dtype({BFLOAT16: "uint16", "bool": "uint8"}.get(dtype, dtype))
    needed = math.prod(shape) * stored.itemsize
    if len(data) != needed:
        raise DecodeError(f"{what}: {dtype}{show_shape(shape)} needs {needed} bytes, found {len(data)}")
    values = np.frombuffer(data, stored.newbyteorder("<" if order == "<" else ">"))
    if dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return values.astype(dtype).reshape(shape)


def sparse(
    indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...], what: str, budget: Budget
) -> SparseTensor:
    """Checks the parts of a sparse tensor and builds it. ``indices`` has a row per axis and a column per value.

    The tensor's dense size is not checked against the limits here. The code that makes the tensor dense does that.
    """
    budget.limits.check_shape([1] * len(shape), what)
    if not shape or values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DecodeError(f"sparse {what} needs at least one axis and a flat list of numbers as its data")
    if indices.size and indices.dtype.kind not in "iu":
        raise DecodeError(f"sparse {what} needs integer indices, found {indices.dtype}")
    for axis, (along, size) in enumerate(zip(indices, shape, strict=True)):
        outside = along[(along < 0) | (along >= size)]
        if outside.size:
            raise DecodeError(f"sparse {what}: index {outside[0]} is outside axis {axis} of size {size}")
    return SparseTensor(np.ascontiguousarray(indices, np.int64), values, shape)


def as_utf8(payload: bytes) -> bytes:
    """Returns a text payload as UTF-8 without a byte order mark, which is what the parsers take.

    A payload counts as UTF-16 or UTF-32 only if it has their mark, since NUL bytes may be part of a UTF-8 text.
    UTF-8 is not checked here: that is left to the parser, which has to read it all anyway.
    """
    if payload.startswith(_UTF16_AND_UTF32_MARKS):
        return decode_text(payload, "payload", DecodeError).encode()
    return payload.removeprefix(codecs.BOM_UTF8)


def sniff_text(payload: bytes) -> bytes:
    """Like ``as_utf8``, for a payload that may be binary. Invalid data after a UTF-16 or UTF-32 mark gives ``b''``."""
    try:
        return as_utf8(payload)
    except DecodeError:
        return b""


def utf8(data: bytes, what: str) -> str:
    return decode_text(data, what, DecodeError, "utf-8")


def text_if_possible(items: Sequence[bytes]) -> np.ndarray:
    """Returns the items as an array of strings if all are valid UTF-8, and otherwise as an array of bytes.

    Some formats have one type for text and bytes. ``resolve_contents`` later converts the items to the declared type.
    """
    try:
        return objects([item.decode() for item in items])
    except UnicodeDecodeError:
        return objects(items)


def add(tensors: dict[str, Any], name: str, tensor: Any) -> None:
    if name in tensors:
        raise DecodeError(f"{label(name)} appears twice")
    tensors[name] = tensor


def specs_for(names: Collection[str], options: DecodeOptions) -> dict[str, TensorSpec]:
    """Finds the model input that each named tensor will go to: by name, or by order where no name matches."""
    if not (inputs := options.inputs):
        return {}
    try:
        fed = match_names(list(names), list(inputs), orders=options.name_orders)
    except InputError:  # The row is refused later, when its names are matched to the inputs.
        return {name: inputs[name] for name in names if name in inputs}
    return {name: inputs[input] for name, input in zip(names, fed, strict=True)}


def only_input(options: DecodeOptions) -> TensorSpec | None:
    return next(iter(options.inputs.values())) if options.inputs and len(options.inputs) == 1 else None


def batch_layout(tensors: Mapping[str, Any]) -> Layout:
    """The layout in a protocol whose axis 0 is the batch. A request of scalars has no axis, so it is one instance."""
    return Layout.BATCHED if any(each.ndim for each in tensors.values()) else Layout.INSTANCES


def can_be_raw(spec: TensorSpec) -> bool:
    return spec.dtype not in (STRING, BYTES) and spec.shape.count(None) <= 1


def raw_unit_bytes(spec: TensorSpec) -> int:
    """The bytes in one ``raw`` instance, counting an axis of unknown length as 1."""
    return math.prod(size for size in spec.shape if size is not None) * np.dtype(spec.dtype).itemsize
