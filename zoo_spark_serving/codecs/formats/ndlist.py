"""``ndlist``: DJL's own tensor list. Versions 1 to 3 are read, and 3 is written."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping

import numpy as np

from ...core.errors import DecodeError, InputError
from ..reading import BFLOAT16, Budget, add, objects, reshape, show, unpack
from ..templates.binary import BinaryTemplate
from ..writing import holds_bytes, is_unnamed, little_endian
from .tensor_list import TensorListCodec

_MAGIC = b"\x00\x04NDAR"
_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_DTYPES = {
    **{dtype.upper(): dtype for dtype in (*_NUMBERS, "float16", "float32", "float64", BFLOAT16)},
    "BOOL": "bool",
    "BOOLEAN": "bool",
    "STRING": "object",
}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class NDListCodec(TensorListCodec):
    name, title = "ndlist", "an NDList"
    gives_order = True
    template = BinaryTemplate

    def starts_like(self, data: bytes) -> bool:
        return data.startswith(_MAGIC, 4)

    def read(self, data: bytes, budget: Budget) -> dict[str, np.ndarray]:
        cursor = _Cursor(data)
        tensors: dict[str, np.ndarray] = {}
        for position in range(cursor.count("the number of arrays")):
            cursor.what = f"array {position}"
            name, tensor = _read_array(cursor, budget)
            add(tensors, name or str(position), tensor)
        if cursor.remaining:
            raise DecodeError(
                f"{cursor.remaining} bytes follow the last of the NDList's {len(tensors)} arrays"
            )
        return tensors

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        unnamed = is_unnamed(tensors)
        arrays = (_write_array(None if unnamed else name, tensor) for name, tensor in tensors.items())
        return struct.pack(">i", len(tensors)) + b"".join(arrays)


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = memoryview(data), 0
        self.what = "NDList"

    @property
    def remaining(self) -> int:
        return len(self._data) - self._at

    def take(self, size: int, part: str) -> memoryview:
        if size > self.remaining:
            raise DecodeError(
                f"{self.what} is cut short in {part}: {size} bytes needed, {self.remaining} remain"
            )
        self._at += size
        return self._data[self._at - size : self._at]

    def count(self, part: str) -> int:
        value = int.from_bytes(self.take(4, part), "big", signed=True)
        if value < 0:
            raise DecodeError(f"{self.what} has {value} as {part}")
        return value

    def string(self, part: str) -> str:
        """Java's modified UTF-8, or the plain UTF-8 that DJL's Python side writes."""
        data = bytes(self.take(int.from_bytes(self.take(2, part), "big"), part))
        try:
            text = data.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except UnicodeError:
            raise DecodeError(f"{self.what} has invalid UTF-8 in {part}") from None


def _read_array(cursor: _Cursor, budget: Budget) -> tuple[str | None, np.ndarray]:
    what = cursor.what
    if cursor.take(len(_MAGIC), "its magic word") != _MAGIC:
        raise DecodeError(f"{what} does not start with the magic word NDAR")
    version = cursor.count("its version")
    if version not in (1, 2, 3):
        raise DecodeError(f"{what} has NDList version {version}; known are 1, 2 and 3")
    name = cursor.string("its name") if version > 1 and cursor.take(1, "its name")[0] else None
    cursor.string("its storage")
    type_name = cursor.string("its type")
    if type_name not in _DTYPES:
        raise DecodeError(f"{what} has type {show(type_name)}; known are {', '.join(_DTYPES)}")
    sizes = cursor.take(8 * cursor.count("its rank"), "its shape")
    shape = np.frombuffer(sizes, ">i8").tolist()
    cursor.take(2 * cursor.count("its layout"), "its layout")
    if type_name == "STRING":
        budget.spend(shape, what)
        strings = [cursor.string("its strings") for _ in range(cursor.count("its string count"))]
        return name, reshape(objects(strings), shape, what)
    order = chr(cursor.take(1, "its byte order")[0]) if version > 2 else "<"
    if order not in "<>":
        raise DecodeError(f"{what} has byte order {order!r}; expected '<' or '>'")
    size = cursor.count("its data size")
    if size > cursor.remaining:
        raise DecodeError(f"{what} declares {size} data bytes, {cursor.remaining} remain")
    return name, unpack(cursor.take(size, "its data"), _DTYPES[type_name], shape, what, budget, order)


def _write_array(name: str | None, tensor: np.ndarray) -> bytes:
    if holds_bytes(tensor):
        raise InputError("an NDList holds numbers and strings, not bytes")
    parts = [
        _MAGIC + struct.pack(">i", 3),
        b"\0" if name is None else b"\1" + _java_string(name),
        _java_string("DENSE") + _java_string(_TYPE_NAMES[tensor.dtype.name]),
        struct.pack(f">i{tensor.ndim}qi", tensor.ndim, *tensor.shape, tensor.ndim) + b"\0?" * tensor.ndim,
    ]
    if tensor.dtype == object:
        return b"".join([*parts, struct.pack(">i", tensor.size), *map(_java_string, tensor.flat)])
    return b"".join([*parts, b"<", struct.pack(">i", tensor.nbytes), little_endian(tensor)])


def _java_string(text: str) -> bytes:
    def surrogates(found: re.Match[str]) -> str:
        high, low = divmod(ord(found[0]) - 0x10000, 0x400)
        return chr(0xD800 + high) + chr(0xDC00 + low)

    paired = re.sub("[\U00010000-\U0010ffff]", surrogates, text)
    data = paired.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")
    if len(data) > 0xFFFF:
        raise InputError(f"a string in an NDList has at most 65,535 bytes, got {len(data):,}")
    return struct.pack(">H", len(data)) + data
