"""``npy`` and ``npz``: NumPy's files. Sizes are checked first, and nothing is unpickled."""

from __future__ import annotations

import io
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import show_shape
from ..reading import Budget, add, checked_shape, label, show
from ..templates.binary import BinaryTemplate
from ..writing import holds_bytes, is_unnamed, only
from .tensor_list import TensorListCodec

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000 + 12
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)


class NpyCodec(TensorListCodec):
    name, title = "npy", "an npy file"
    template = BinaryTemplate

    def starts_like(self, data: bytes) -> bool:
        return data.startswith(_MAGIC)

    def read(self, data: bytes, budget: Budget) -> dict[str, np.ndarray]:
        return {"0": _read_array(data, "npy array", budget)}

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        return _write_array(only(tensors, self.name))

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        """Several outputs need an npz, which ``numpy.load`` reads as well."""
        return (self if len(outputs) == 1 else NpzCodec()).encode(outputs)


class NpzCodec(TensorListCodec):
    name, title = "npz", "an npz file"

    def starts_like(self, data: bytes) -> bool:
        return data.startswith(b"PK\x03\x04")

    def read(self, data: bytes, budget: Budget) -> dict[str, np.ndarray]:
        tensors: dict[str, np.ndarray] = {}
        for position, (name, content) in enumerate(_members(data, budget)):
            own_name = str(position) if re.fullmatch(r"arr_\d+", name) else name
            add(tensors, own_name, _read_array(content, label(name), budget))
        return tensors

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        file, prefix = io.BytesIO(), "arr_" if is_unnamed(tensors) else ""
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in tensors.items():
                # A ZipInfo has a fixed date, so equal tensors give equal bytes.
                archive.writestr(zipfile.ZipInfo(f"{prefix}{name}.npy"), _write_array(tensor))
        return file.getvalue()


def _members(data: bytes, budget: Budget) -> list[tuple[str, bytes]]:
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
        return file.read(member.file_size + 1)  # A bare read() inflates all there is, whatever was declared.


def _check_member(member: zipfile.ZipInfo, members: list[zipfile.ZipInfo]) -> None:
    if not member.filename.endswith(".npy"):
        if any(each.filename.endswith(".pkl") for each in members):
            raise DecodeError("the zip archive holds a pickle, as torch.save writes, which is not accepted")
        raise DecodeError(f"the zip archive is not an npz file: it holds {show(member.filename)}")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DecodeError(f"npz member {show(member.filename)} is neither stored nor deflated")


def _read_array(data: bytes, what: str, budget: Budget) -> np.ndarray:
    shape, fortran, dtype, start = _read_header(data, what)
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
        if ((points > 0x10FFFF) | (points >> 11 == 0xD800 >> 11)).any():
            raise DecodeError(f"{what} holds strings that are not Unicode")
    values = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype, offset=start)
    native = np.dtype(object) if dtype.kind in "US" else dtype.newbyteorder("=")
    return values.reshape(shape, order="F" if fortran else "C").astype(native, order="C")


def _read_header(data: bytes, what: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    file, layout = io.BytesIO(data[:_MAX_HEADER_BYTES]), np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About headers from Python 2 and old dtype spellings.
            major, _ = layout.read_magic(file)
            if major not in (1, 2, 3):
                raise ValueError(f"version {major} is unknown")
            # Version 3 differs from 2 only in how it spells the field names of structured dtypes.
            header = (layout.read_array_header_1_0 if major == 1 else layout.read_array_header_2_0)(file)
    except Exception as error:  # The header is a Python literal, whose parsers raise many types.
        raise DecodeError(f"{what} has a cut or damaged npy header: {str(error)[:200]}") from None
    return *header, file.tell()


def _write_array(tensor: np.ndarray) -> bytes:
    if tensor.dtype == object:
        fixed = tensor.astype(bytes if holds_bytes(tensor) else str)
        if fixed.tolist() != tensor.tolist():
            raise InputError("npy cannot hold strings or bytes that end in a NUL character")
        tensor = fixed
    file = io.BytesIO()
    # DJL reads only C order.
    np.save(file, np.asarray(tensor, order="C"), allow_pickle=False)
    return file.getvalue()
