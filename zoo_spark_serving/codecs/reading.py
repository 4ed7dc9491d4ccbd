"""What decoders share: one budget per payload, checked tensors, and the signature's say."""

from __future__ import annotations

import codecs
import math
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..core.errors import DecodeError, InputError
from ..core.names import match_names
from ..core.tensors import BYTES, STRING, Limits, SparseTensor, TensorSpec, show_shape
from .base import Cells, DecodeOptions, Layout, Request

BFLOAT16 = "bfloat16"
_INT64_MAX = 2**63 - 1


class Budget:
    """Applies the limits to the sum over a payload, so that many small tensors cannot get round them."""

    def __init__(self, limits: Limits, cells: Cells = Cells.TENSORS) -> None:
        self.limits, self.cells = limits, cells
        self._elements = 0
        self._bytes = 0

    def spend(self, shape: Sequence[int], what: str) -> None:
        self.limits.check_shape(shape, what)
        self._elements += math.prod(size or 1 for size in shape)
        if self._elements > self.limits.max_elements:
            raise DecodeError(
                f"{what} brings the payload to {self._elements:,} elements, over the limit of "
                f"{self.limits.max_elements:,} (Limits.max_elements)"
            )

    def expand(self, size: int, what: str) -> None:
        """Account for bytes that are about to be unpacked."""
        self._bytes += size
        self.limits.check_bytes(self._bytes, f"{what}, once expanded,")


def show(value: Any) -> str:
    """A short quotation of row data."""
    return reprlib.repr(value)


def label(name: str) -> str:
    return f"input {name[:80]!r}"


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(
        type(size) is int and 0 <= size <= _INT64_MAX for size in shape
    ):
        raise DecodeError(f"{what} needs a shape of whole numbers from 0 up, found {show(shape)}")
    return tuple(shape)


def reshape(values: np.ndarray, shape: Sequence[int], what: str) -> np.ndarray:
    """The caller has checked ``shape`` against the limits."""
    if values.size != math.prod(shape):
        raise DecodeError(
            f"{what}: shape {show_shape(shape)} needs {math.prod(shape)} values, found {values.size}"
        )
    return values.reshape(shape)


def objects(items: Sequence[Any], shape: Sequence[int] = (-1,)) -> np.ndarray:
    """An array of strings or bytes."""
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def unpack(
    data: bytes | memoryview, dtype: str, shape: Sequence[int], what: str, budget: Budget, order: str = "<"
) -> np.ndarray:
    """Packed values as an array that owns its memory, in native byte order."""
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
    """A COO tensor from ``[rank, nnz]`` indices. Its dense size is checked by whoever makes it dense."""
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


def without_bom(payload: bytes) -> bytes:
    """UTF-8 without a byte order mark. Windows tools also save UTF-16, which always has one."""
    if payload.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return payload.decode("utf-16").encode()
        except UnicodeDecodeError:
            return payload
    return payload.removeprefix(codecs.BOM_UTF8)


def utf8(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise DecodeError(
            f"{what} is not UTF-8 text: byte {error.start} is {data[error.start]:#04x}"
        ) from None


def text_if_possible(items: Sequence[bytes]) -> np.ndarray:
    """For formats with one type for both text and bytes. A declared input still gets what it asks for."""
    try:
        return objects([item.decode() for item in items])
    except UnicodeDecodeError:
        return objects(items)


def add(tensors: dict[str, Any], name: str, tensor: Any) -> None:
    if name in tensors:
        raise DecodeError(f"{label(name)} appears twice")
    tensors[name] = tensor


def declared(names: Collection[str], options: DecodeOptions) -> dict[str, TensorSpec]:
    """The spec that each tensor will meet: by name, or by order where no name matches."""
    if not (inputs := options.inputs):
        return {}
    try:
        fed = match_names(list(names), list(inputs), orders=options.name_orders)
    except InputError:  # the row will be refused for its names
        return {name: inputs[name] for name in names if name in inputs}
    return {name: inputs[input] for name, input in zip(names, fed, strict=True)}


def only_input(options: DecodeOptions) -> TensorSpec | None:
    return next(iter(options.inputs.values())) if options.inputs and len(options.inputs) == 1 else None


def bare_request(
    tensors: dict[str, Any], layout: Layout, options: DecodeOptions, untyped: bool = False
) -> Request:
    """A request without an envelope. Its context says whether it has a batch axis, as its reply then will."""
    if not tensors:
        raise DecodeError("payload holds no tensors")
    specs = declared(tensors, options)
    batched = bool(specs) and all(tensors[name].ndim == len(spec.shape) + 1 for name, spec in specs.items())
    return Request([tensors], layout, untyped, context=batched)


def can_be_raw(spec: TensorSpec) -> bool:
    return spec.dtype not in (STRING, BYTES) and spec.shape.count(None) <= 1


def raw_unit_bytes(spec: TensorSpec) -> int:
    """The size of one instance, or of one step along the free axis."""
    return math.prod(size for size in spec.shape if size is not None) * np.dtype(spec.dtype).itemsize
