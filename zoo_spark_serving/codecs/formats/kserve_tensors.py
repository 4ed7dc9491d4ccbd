"""Reading and writing one tensor of a KServe message. ``kserve.py`` has the message around it.

A tensor's entry gives its name, datatype and shape. Its values are listed in the entry, under ``data`` or in a field of
``contents``, or else they come as raw bytes elsewhere in the message.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...core.errors import DecodeError
from ..reading import BFLOAT16, Budget, checked_shape, dtype_for, reshape, show, text_if_possible, unpack
from ..wire import b64
from ..wire.json_tensors import dense, expect, typed
from ..wire.protobuf import integer_field, repeated_field
from ..writing import Arrays, holds_bytes, items_as_bytes, little_endian, map_objects

DTYPES = {
    "BOOL": "bool", "BYTES": "object", "FP16": "float16", "FP32": "float32", "FP64": "float64",
    "BF16": BFLOAT16,
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# The field of ``contents`` that holds each dtype.
_CONTENTS = {
    "bool": "bool_contents", "object": "bytes_contents", "float32": "fp32_contents", "float64": "fp64_contents",
    **{f"{sign}int{bits}": f"{sign}int_contents" for sign in ("", "u") for bits in (8, 16, 32)},
    "int64": "int64_contents", "uint64": "uint64_contents",
}  # fmt: skip
_FREE = -1  # One axis may have this size, which stands for whatever the number of values needs.


def parameter(entry: dict[str, Any], name: str, what: str) -> Any:
    """Returns one of the entry's parameters. In protobuf the value is wrapped, as in ``{"int64_param": 2}``."""
    value = expect(entry.get("parameters") or {}, dict, f"parameters of {what}").get(name)
    if type(value) is not dict or len(value) != 1:
        return value
    ((kind, value),) = value.items()
    return integer_field(value) if "int64" in kind else value


def has_only_a_length(entry: dict[str, Any]) -> bool:
    """Whether the shape is a bare number or ``[-1]``. Neither says whether the values are a batch or one vector."""
    return type(entry.get("shape")) is int or entry.get("shape") == [_FREE]


def read_tensor(
    entry: dict[str, Any], raw: bytes | memoryview | None, what: str, budget: Budget
) -> np.ndarray:
    dtype = dtype_for(expect(entry.get("datatype"), str, f"datatype of {what}"), DTYPES, what)
    shape = _shape(entry.get("shape"), what)
    budget.limits.check_shape([abs(size) for size in shape], what)
    if raw is not None:
        return _from_bytes(raw, dtype, shape, what, budget)
    is_base64 = parameter(entry, "content_type", what) == "base64"
    if "data" in entry:
        values = _from_data(entry["data"], dtype, what, budget)
    elif "contents" in entry:
        values = _from_contents(entry["contents"], dtype, what, budget)
    else:
        raise DecodeError(f"{what} has no 'data' or 'contents'")
    if is_base64 and dtype == "object":
        items = (b64.decode(item, what) if isinstance(item, str | bytes) else item for item in values.flat)
        values = np.fromiter(items, object, values.size).reshape(values.shape)
    return _shaped(values, shape, what)


def _shape(given: Any, what: str) -> tuple[int, ...]:
    sizes = [given] if type(given) is int else given
    if type(sizes) is list:
        sizes = list(map(integer_field, sizes))
        if sizes.count(_FREE) == 1 and set(map(type, sizes)) == {int} and min(sizes) == _FREE:
            checked_shape([size for size in sizes if size != _FREE], what)
            return tuple(sizes)
    return checked_shape(sizes, what)


def _filled(shape: tuple[int, ...], count: int, what: str) -> tuple[int, ...]:
    """Works out the size of the free axis, so that the shape holds ``count`` values."""
    if _FREE not in shape:
        return shape
    step = -math.prod(shape)
    if not step or count % step:
        raise DecodeError(f"{what}: shape {list(shape)} needs a multiple of {step} values, found {count}")
    return tuple(count // step if size == _FREE else size for size in shape)


def _shaped(values: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    shape = (values.size,) if _counts_characters(values, shape) else _filled(shape, values.size, what)
    if values.ndim > 1 and values.size and values.shape != shape:
        raise DecodeError(f"{what} has shape {list(shape)}, but its data is nested as {list(values.shape)}")
    return reshape(values, shape, what)


def _counts_characters(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the last axis of the shape gives the strings' length, as in ``[1, 3]`` for ``["abc"]``.

    Old MLServer clients send such shapes.
    """
    if values.dtype != object or len(shape) not in (1, 2) or _FREE in shape:
        return False
    if math.prod(shape) == values.size or math.prod(shape[:-1]) != values.size:
        return False
    if not {str, bytes}.issuperset(map(type, values.flat)):
        return False
    encoded = items_as_bytes(values)
    lengths = max(map(len, values.flat), default=0), max(map(len, encoded), default=0)
    # A list may be one that lost some items, so its length must match. A string outside a list needs no such check.
    return shape[-1] in lengths or not values.ndim


def _from_data(data: Any, dtype: str, what: str, budget: Budget) -> np.ndarray:
    if dtype != "object":
        return typed(data, "float32" if dtype == BFLOAT16 else dtype, what, budget)
    values = dense(data, what, budget)
    if values.size and values.dtype != object:
        raise DecodeError(f"{what} is declared BYTES but holds {show(values.flat[0].item())}")
    return values.astype(object)


def _from_contents(contents: Any, dtype: str, what: str, budget: Budget) -> np.ndarray:
    if dtype not in _CONTENTS:
        raise DecodeError(f"{what} is {dtype}, which 'contents' cannot hold; send it as raw bytes")
    field, what = _CONTENTS[dtype], f"contents of {what}"
    filled = {
        key.replace("Contents", "_contents"): each
        for key, each in expect(contents, dict, what).items()
        if isinstance(each, np.ndarray) or each != []
    }
    if not filled.keys() <= {field}:
        raise DecodeError(f"{what}: {_DATATYPES[dtype]} belongs in {field!r}, found {show(list(filled))}")
    return repeated_field(filled.get(field, []), dtype, what, budget)


def _from_bytes(
    raw: bytes | memoryview, dtype: str, shape: tuple[int, ...], what: str, budget: Budget
) -> np.ndarray:
    if dtype != "object":
        count = len(raw) // (2 if dtype == BFLOAT16 else np.dtype(dtype).itemsize)
        return unpack(raw, dtype, _filled(shape, count, what), what, budget)
    items = _binary_items(raw, what)
    shape = _filled(shape, items.size, what)
    budget.spend(shape, what)
    return reshape(items, shape, what)


def _binary_items(data: bytes | memoryview, what: str) -> np.ndarray:
    """Reads raw ``BYTES`` values. Each has its length in the four bytes before it."""
    items: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise DecodeError(f"{what}: item {len(items)} runs past the end of its binary data")
        items.append(bytes(data[start:at]))
    return text_if_possible(items)


def json_entries(tensors: Arrays) -> list[dict[str, Any]]:
    entries = []
    for name, tensor in tensors.items():
        entry, data = _entry(name, tensor), tensor.reshape(-1)
        if holds_bytes(tensor):  # JSON cannot hold bytes, so they go as base64 in MLServer's way.
            entry["parameters"], data = {"content_type": "base64"}, map_objects(data, b64.encode)
        entries.append({**entry, "data": data})
    return entries


def protobuf_entries(tensors: Arrays, is_raw: bool) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Returns the entries and the raw bytes. Either all tensors are raw or none is, and float16 can only be raw."""
    entries = [_entry(name, tensor) for name, tensor in tensors.items()]
    if is_raw or any(tensor.dtype.name not in _CONTENTS for tensor in tensors.values()):
        return entries, list(map(_to_bytes, tensors.values()))
    for entry, tensor in zip(entries, tensors.values(), strict=True):
        values = items_as_bytes(tensor) if tensor.dtype == object else tensor.ravel()
        entry["contents"] = {_CONTENTS[tensor.dtype.name]: values}
    return entries, []


def _entry(name: str, tensor: np.ndarray) -> dict[str, Any]:
    return {"name": name, "shape": list(tensor.shape), "datatype": _DATATYPES[tensor.dtype.name]}


def _to_bytes(tensor: np.ndarray) -> bytes:
    if tensor.dtype != object:
        return little_endian(tensor)
    return b"".join(len(item).to_bytes(4, "little") + item for item in items_as_bytes(tensor))
