"""One row's value, a payload or a plain Python object, as a request."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from .. import codecs
from ..codecs.base import Cells, Codec, DecodeOptions, Layout, Request, is_built_in
from ..core.errors import DecodeError, InputError, OutageError, describe
from ..core.stages import doing
from ..core.tensors import SparseTensor, Tensor, Tensors
from ..models.outages import patiently

_ENVELOPES = {
    "dataframe_split",
    "dataframe_records",
    "instances",
    "signature_name",
    "inputs",
    "binData",
    "strData",
    "jsonData",
}


def is_payload(value: Any) -> bool:
    return isinstance(value, bytes | str)


def is_envelope(value: Any) -> bool:
    """A request that was parsed already."""
    return isinstance(value, Mapping) and bool(value) and _ENVELOPES.issuperset(value)


def read_value(value: Any, codec: Codec | None, options: DecodeOptions) -> tuple[Codec | None, Request]:
    """The request, and the codec that read it if it was a payload."""
    if value is None:
        raise InputError("expected a value, got null")
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if is_payload(value):
        return _read_payload(value, codec, options)
    try:
        return _read_object(value, codec, options)
    except (DecodeError, InputError, ImportError, MemoryError, OutageError):
        raise
    except Exception as error:  # a row can be any Python object
        raise InputError(f"cannot read this {type(value).__name__}: {describe(error)}") from error


def _read_object(value: Any, codec: Codec | None, options: DecodeOptions) -> tuple[Codec | None, Request]:
    if is_envelope(value):
        return _read_payload(orjson.dumps(value, default=_jsonable), codec, options)
    parts = value if isinstance(value, Mapping) else {"0": value}
    if len(names := field_names(value)) == len(options.inputs or ()) > 1:
        parts = dict(zip(names, value, strict=True))
    tensors = {str(name): _tensor(part, str(name), options) for name, part in parts.items()}
    typed = all(hasattr(part, "dtype") or hasattr(part, "toArray") for part in parts.values())
    is_vector = len(names) > 1 and [tensor.shape for tensor in tensors.values()] == [(len(names),)]
    return None, Request([tensors], Layout.BARE, untyped=not typed, columns=names if is_vector else ())


def field_names(value: Any) -> tuple[str, ...]:
    """Of a Spark Row, a named tuple, a NumPy record, or a Series that is a table's row."""
    if isinstance(value, tuple):
        names = getattr(value, "__fields__", None) or getattr(value, "_fields", ())
    elif isinstance(value, np.void):
        names = value.dtype.names or ()
    else:
        names = value.index if type(value).__name__ == "Series" and hasattr(value, "iloc") else ()
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def _read_payload(payload: bytes | str, codec: Codec | None, options: DecodeOptions) -> tuple[Codec, Request]:
    try:
        with doing("decode", 1):
            reader, request = patiently(lambda: codecs.read(payload, codec, options))
        if not is_built_in(reader):
            request = dataclasses.replace(request, instances=[_checked(each) for each in request.instances])
        return reader, request
    except (DecodeError, ImportError, MemoryError, OutageError):
        raise
    except Exception as error:  # a user's codec that trips over a row costs that row too
        raise DecodeError(describe(error)) from error


def _checked(tensors: Tensors) -> Tensors:
    """What a user's codec made of a row."""
    checked = {}
    for name, tensor in tensors.items():
        if (
            not isinstance(tensor, np.ndarray | np.generic | SparseTensor)
            or tensor.dtype.kind not in "biufOUS"
        ):
            got = getattr(tensor, "dtype", type(tensor).__name__)
            raise DecodeError(
                f"input {name!r}: expected an array of numbers or strings from the codec, got {got}"
            )
        is_text = tensor.dtype.kind in "US"
        checked[name] = (
            tensor if isinstance(tensor, SparseTensor) else np.asarray(tensor, object if is_text else None)
        )
    return checked


def _jsonable(value: Any) -> Any:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value.tolist()


def _tensor(value: Any, name: str, options: DecodeOptions) -> Tensor:
    if hasattr(value, "toArray"):  # a Spark ML vector
        if hasattr(value, "indices"):
            return SparseTensor(np.array([value.indices], np.int64), np.array(value.values), (value.size,))
        value = value.toArray()
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu().numpy()
    if np.ma.is_masked(value):
        raise InputError(f"input {name!r}: expected numbers or strings, got a masked element")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.asarray(value)
    shape, leaves = _flatten(value, name, options)
    return _leaf_array(leaves, name).reshape(shape)


def _flatten(value: Any, name: str, options: DecodeOptions) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [value]
    while True:
        level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
        if options.cells is Cells.NULL_IS_NAN and shape:
            level = [np.nan if item is None else item for item in level]
        lengths = {len(item) if isinstance(item, list | tuple) else None for item in level}
        if any(item is None for item in level):
            raise InputError(f"input {name!r}: expected numbers or strings, got a null element")
        if len(lengths) > 1:
            found = " and ".join(sorted("a scalar" if n is None else str(n) for n in list(lengths)[:4]))
            raise InputError(
                f"input {name!r}: expected an even shape, got a ragged array with lengths {found}"
            )
        if not level or (size := lengths.pop()) is None:
            return shape, level
        shape.append(size)
        options.limits.check_shape(shape, f"input {name!r}")
        level = [part for item in level for part in item]


def _leaf_array(leaves: list[Any], name: str) -> np.ndarray:
    types = set(map(type, leaves))
    if types in ({str}, {bytes}):
        return np.array(leaves, object)
    if types == {bool}:
        return np.array(leaves, bool)
    if not types <= {int, float}:
        found = ", ".join(sorted(kind.__name__ for kind in types))
        raise InputError(f"input {name!r}: expected all numbers or all strings, got {found}")
    largest = max((abs(leaf) for leaf in leaves if type(leaf) is int), default=0)
    try:
        if types == {int} or largest <= 2**53:
            return np.array(leaves, np.int64 if types == {int} else np.float64)
    except OverflowError:
        pass
    raise InputError(
        f"input {name!r}: expected numbers that int64 or float64 holds exactly, got a larger integer"
    )
