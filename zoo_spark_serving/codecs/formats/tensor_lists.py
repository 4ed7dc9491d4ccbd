"""``ndlist``, ``npy``, ``npz`` and ``safetensors``: binary files that are a list of tensors, as DJL Serving takes them.

Every size is checked before memory is allocated, and nothing is unpickled.
"""

from __future__ import annotations

import io
import math
import re
import struct
import warnings
import zipfile
import zlib
from typing import Any

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import Tensors, show_shape
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import bare_request
from ..reading import BFLOAT16, Budget, add, checked_shape, dtype_for, label, objects, reshape, show, unpack
from ..templates.binary import BinaryTemplate
from ..wire import json_text
from ..wire.explain import expect_file
from ..writing import Arrays, bare_outputs, holds_bytes, is_unnamed, little_endian, only
from .base import Format, PayloadStart

_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_NDLIST_MAGIC = b"\x00\x04NDAR"
_NDLIST_DTYPES = {dtype.upper(): dtype for dtype in (*_INTEGERS, "float16", "float32", "float64", BFLOAT16)}
_NDLIST_DTYPES |= {"BOOL": "bool", "BOOLEAN": "bool", "STRING": "object"}
_NDLIST_NAMES = {dtype: name for name, dtype in _NDLIST_DTYPES.items()}

_MAX_NPY_HEADER_BYTES = 10_000 + 12  # NumPy refuses a longer header. The 12 bytes stand before it.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)

_SAFETENSORS_DTYPES = {
    "BOOL": "bool", "BF16": BFLOAT16, "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
_SAFETENSORS_NAMES = {dtype: name for name, dtype in _SAFETENSORS_DTYPES.items()}
_METADATA = "__metadata__"


class TensorListCodec(Format):
    title: str
    """What an error calls such a file."""
    magic: re.Pattern[bytes]
    """Matches the first bytes of such a file."""

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        return self if self.magic.match(start.head) else None

    def read(self, data: bytes, budget: Budget) -> Tensors:
        raise NotImplementedError

    def encode(self, tensors: Arrays) -> bytes:
        raise NotImplementedError

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        budget = Budget(options.limits)
        tensors = self.read(expect_file(payload, self.magic.match, self.title), budget)
        return bare_request(Request([tensors], Layout.TENSOR_LIST), options, budget, strings_are_text=True)

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:  # These formats cannot hold an error; DJL Serving sends this JSON.
            return json_text.dump({"code": 400, "type": "BadRequestException", "message": answer.error})
        return self.write_outputs(bare_outputs(answer))

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        return self.encode(outputs)


class NDListCodec(TensorListCodec):
    """DJL's own format. Versions 1 to 3 are read, and 3 is written."""

    name, title = "ndlist", "an NDList"
    gives_order = True
    template = BinaryTemplate
    magic = re.compile(b"...." + _NDLIST_MAGIC, re.DOTALL)

    def read(self, data: bytes, budget: Budget) -> Tensors:
        cursor = _Cursor(data)
        tensors: Tensors = {}
        for position in range(cursor.count("the number of arrays")):
            cursor.what = f"array {position}"
            name, tensor = _read_ndarray(cursor, budget)
            add(tensors, name or str(position), tensor)
        if cursor.remaining:
            raise DecodeError(
                f"{cursor.remaining} bytes follow the last of the NDList's {len(tensors)} arrays"
            )
        return tensors

    def encode(self, tensors: Arrays) -> bytes:
        unnamed = is_unnamed(tensors)
        arrays = (_write_ndarray(None if unnamed else name, tensor) for name, tensor in tensors.items())
        return struct.pack(">i", len(tensors)) + b"".join(arrays)


class _Cursor:
    """Reads an NDList from front to back. For errors, ``what`` names the array and ``part`` its field."""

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
        """Reads Java's modified UTF-8, and also the plain UTF-8 that DJL's Python side writes."""
        data = bytes(self.take(int.from_bytes(self.take(2, part), "big"), part))
        try:
            text = data.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except UnicodeError:
            raise DecodeError(f"{self.what} has invalid UTF-8 in {part}") from None


def _read_ndarray(cursor: _Cursor, budget: Budget) -> tuple[str | None, np.ndarray]:
    what = cursor.what
    if cursor.take(len(_NDLIST_MAGIC), "its magic word") != _NDLIST_MAGIC:
        raise DecodeError(f"{what} does not start with the magic word NDAR")
    version = cursor.count("its version")
    if version not in (1, 2, 3):
        raise DecodeError(f"{what} has NDList version {version}; known are 1, 2 and 3")
    name = cursor.string("its name") if version > 1 and cursor.take(1, "its name")[0] else None
    cursor.string("its storage")
    dtype = dtype_for(cursor.string("its type"), _NDLIST_DTYPES, what)
    sizes = cursor.take(8 * cursor.count("its rank"), "its shape")
    shape = np.frombuffer(sizes, ">i8").tolist()
    cursor.take(2 * cursor.count("its layout"), "its layout")
    if dtype == "object":
        budget.spend(shape, what)
        strings = [cursor.string("its strings") for _ in range(cursor.count("its string count"))]
        return name, reshape(objects(strings), shape, what)
    order = chr(cursor.take(1, "its byte order")[0]) if version > 2 else "<"
    if order not in "<>":
        raise DecodeError(f"{what} has byte order {order!r}; expected '<' or '>'")
    size = cursor.count("its data size")
    if size > cursor.remaining:
        raise DecodeError(f"{what} declares {size} data bytes, {cursor.remaining} remain")
    return name, unpack(cursor.take(size, "its data"), dtype, shape, what, budget, order)


def _write_ndarray(name: str | None, tensor: np.ndarray) -> bytes:
    if holds_bytes(tensor):
        raise InputError("an NDList holds numbers and strings, not bytes")
    parts = [
        _NDLIST_MAGIC + struct.pack(">i", 3),
        b"\0" if name is None else b"\1" + _java_string(name),
        _java_string("DENSE") + _java_string(_NDLIST_NAMES[tensor.dtype.name]),
        struct.pack(f">i{tensor.ndim}qi", tensor.ndim, *tensor.shape, tensor.ndim) + b"\0?" * tensor.ndim,
    ]
    if tensor.dtype == object:
        return b"".join([*parts, struct.pack(">i", tensor.size), *map(_java_string, tensor.flat)])
    return b"".join([*parts, b"<", struct.pack(">i", tensor.nbytes), little_endian(tensor)])


def _java_string(text: str) -> bytes:
    """Writes Java's modified UTF-8, which has two surrogates for a character above U+FFFF and two bytes for NUL."""
    paired = "".join(map(chr, np.frombuffer(text.encode("utf-16-le", "surrogatepass"), "<u2").tolist()))
    data = paired.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")
    if len(data) > 0xFFFF:
        raise InputError(f"a string in an NDList has at most 65,535 bytes, got {len(data):,}")
    return struct.pack(">H", len(data)) + data


class NpyCodec(TensorListCodec):
    name, title = "npy", "an npy file"
    template = BinaryTemplate
    magic = re.compile(b"\x93NUMPY")

    def read(self, data: bytes, budget: Budget) -> Tensors:
        return {"0": _read_npy(data, "npy array", budget)}

    def encode(self, tensors: Arrays) -> bytes:
        return _write_npy(only(tensors, self.name))

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        """Several outputs need an npz, which ``numpy.load`` reads as well."""
        return (self if len(outputs) == 1 else NpzCodec()).encode(outputs)


class NpzCodec(TensorListCodec):
    name, title = "npz", "an npz file"
    magic = re.compile(b"PK\x03\x04")

    def read(self, data: bytes, budget: Budget) -> Tensors:
        tensors: Tensors = {}
        for position, (name, content) in enumerate(_npz_members(data, budget)):
            # NumPy calls the arrays that were given no name arr_0, arr_1, and so on.
            own_name = str(position) if re.fullmatch(r"arr_\d+", name) else name
            add(tensors, own_name, _read_npy(content, label(name), budget))
        return tensors

    def encode(self, tensors: Arrays) -> bytes:
        file, prefix = io.BytesIO(), "arr_" if is_unnamed(tensors) else ""
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in tensors.items():
                # A ZipInfo has a fixed date, so equal tensors give equal bytes.
                archive.writestr(zipfile.ZipInfo(f"{prefix}{name}.npy"), _write_npy(tensor))
        return file.getvalue()


def _npz_members(data: bytes, budget: Budget) -> list[tuple[str, bytes]]:
    """Returns each npy file in the archive, with its name. All sizes are checked before any is decompressed."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            for member in members:
                _check_member(member, members)
                budget.expand(max(member.file_size, member.compress_size), "npz file")
            return [(member.filename[:-4], _expanded(archive, member)) for member in members]
    except DecodeError:
        raise
    except _ZIP_ERRORS as error:
        raise DecodeError(f"npz file is cut short or damaged: {error}") from None


def _expanded(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # Without a size it would inflate all the data, however much.


def _check_member(member: zipfile.ZipInfo, members: list[zipfile.ZipInfo]) -> None:
    if not member.filename.endswith(".npy"):
        if any(each.filename.endswith(".pkl") for each in members):
            raise DecodeError("the zip archive holds a pickle, as torch.save writes, which is not accepted")
        raise DecodeError(f"the zip archive is not an npz file: it holds {show(member.filename)}")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DecodeError(f"npz member {show(member.filename)} is neither stored nor deflated")


def _read_npy(data: bytes, what: str, budget: Budget) -> np.ndarray:
    shape, fortran, dtype, start = _read_npy_header(data, what)
    if dtype.hasobject:
        raise DecodeError(f"{what}: object arrays need pickle, which is not accepted")
    if dtype.kind not in "biufUS" or not dtype.itemsize or (dtype.kind == "f" and dtype.itemsize > 8):
        raise DecodeError(f"{what} has dtype {dtype}; expected booleans, integers, floats or strings")
    budget.spend(checked_shape(shape, what), what)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) - start != needed:
        raise DecodeError(
            f"{what}: {dtype}{show_shape(shape)} needs {needed} bytes, found {len(data) - start}"
        )
    if dtype.kind == "U":
        points = np.frombuffer(data, f"{dtype.str[0]}u4", offset=start)
        if ((points > 0x10FFFF) | ((points >= 0xD800) & (points <= 0xDFFF))).any():
            raise DecodeError(f"{what} holds strings that are not Unicode")
    values = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype, offset=start)
    native = np.dtype(object) if dtype.kind in "US" else dtype.newbyteorder("=")
    return values.reshape(shape, order="F" if fortran else "C").astype(native, order="C")


def _read_npy_header(data: bytes, what: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Returns the shape, whether the data is in Fortran order, the dtype, and the position where the data starts."""
    file, layout = io.BytesIO(data[:_MAX_NPY_HEADER_BYTES]), np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns about headers from Python 2 and old dtype names.
            major, _ = layout.read_magic(file)
            if major not in (1, 2, 3):
                raise ValueError(f"version {major} is unknown")
            # Version 3 differs from 2 only in how it spells the field names of structured dtypes.
            header = (layout.read_array_header_1_0 if major == 1 else layout.read_array_header_2_0)(file)
    except Exception as error:  # The header is a Python literal, whose parsers raise many types.
        raise DecodeError(f"{what} has a cut or damaged npy header: {str(error)[:200]}") from None
    return *header, file.tell()


def _write_npy(tensor: np.ndarray) -> bytes:
    if tensor.dtype == object:
        fixed = tensor.astype(bytes if holds_bytes(tensor) else str)
        if fixed.tolist() != tensor.tolist():
            raise InputError("npy cannot hold strings or bytes that end in a NUL character")
        tensor = fixed
    file = io.BytesIO()
    # DJL reads only C order.
    np.save(file, np.asarray(tensor, order="C"), allow_pickle=False)
    return file.getvalue()


class SafetensorsCodec(TensorListCodec):
    """A safetensors file. The order of its tensors matters, since they may go to the inputs by position.

    The safetensors library loses that order. So ``read`` restores it, and files are written without the library.
    """

    name = title = "safetensors"
    template = BinaryTemplate
    # The file starts with its header's length in 8 bytes. The NUL bytes among them tell it from a JSON text.
    magic = re.compile(rb'.{4}\0{4}\{\s*["}]', re.DOTALL)

    def read(self, data: bytes, budget: Budget) -> Tensors:
        import safetensors

        try:
            entries = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError as error:
            raise DecodeError(
                f"safetensors file is cut short or damaged, or bytes follow it: {error}"
            ) from None
        header = json_text.parse(data[8 : 8 + int.from_bytes(data[:8], "little")], budget.limits)
        header.pop(_METADATA, None)
        tensors: Tensors = {}
        for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
            entry, what = entries[name], label(name)
            dtype = dtype_for(entry["dtype"], _SAFETENSORS_DTYPES, what)
            tensors[name] = unpack(entry["data"], dtype, checked_shape(entry["shape"], what), what, budget)
        return tensors

    def encode(self, tensors: Arrays) -> bytes:
        return _write_safetensors(tensors, {})

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        """The format has no string tensors, so labels go into its metadata as JSON."""
        texts = {
            name: json_text.dump(each).decode() for name, each in outputs.items() if each.dtype == object
        }
        return _write_safetensors({name: each for name, each in outputs.items() if name not in texts}, texts)


def _write_safetensors(tensors: Arrays, metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    at = 0
    for name, tensor in tensors.items():
        if tensor.dtype == object or name == _METADATA:
            raise InputError(f"safetensors holds only numbers and booleans, so it cannot hold {name!r}")
        dtype, span = _SAFETENSORS_NAMES[tensor.dtype.name], [at, at + tensor.nbytes]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        at += tensor.nbytes
    text = json_text.dump(header)
    text += b" " * (-len(text) % 8)  # The data starts at a multiple of 8 bytes.
    return b"".join([struct.pack("<Q", len(text)), text, *map(little_endian, tensors.values())])
