"""TensorFlow's ``TensorProto`` in protobuf's JSON and binary, as Seldon's ``tftensor`` carries it."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ...core.errors import DecodeError
from ..reading import BFLOAT16, Budget, checked_shape, reshape, show, text_if_possible, unpack
from ..writing import little_endian
from . import b64
from .json_tensors import expect, typed
from .protobuf import ProtoField, Schema

_TYPES = {
    "DT_FLOAT": ("float32", "floatVal"), "DT_DOUBLE": ("float64", "doubleVal"),
    "DT_HALF": ("float16", "halfVal"), "DT_BFLOAT16": (BFLOAT16, "halfVal"),
    "DT_INT8": ("int8", "intVal"), "DT_INT16": ("int16", "intVal"), "DT_INT32": ("int32", "intVal"),
    "DT_INT64": ("int64", "int64Val"), "DT_UINT8": ("uint8", "intVal"), "DT_UINT16": ("uint16", "intVal"),
    "DT_UINT32": ("uint32", "uint32Val"), "DT_UINT64": ("uint64", "uint64Val"),
    "DT_BOOL": ("bool", "boolVal"), "DT_STRING": ("object", "stringVal"),
}  # fmt: skip
_TYPE_NAMES = {dtype: name for name, (dtype, _) in _TYPES.items()}
_TYPE_CODES = {
    1: "DT_FLOAT", 2: "DT_DOUBLE", 3: "DT_INT32", 4: "DT_UINT8", 5: "DT_INT16", 6: "DT_INT8", 7: "DT_STRING",
    9: "DT_INT64", 10: "DT_BOOL", 14: "DT_BFLOAT16", 17: "DT_UINT16", 19: "DT_HALF", 22: "DT_UINT32",
    23: "DT_UINT64",
}  # fmt: skip
_VALUE_FIELDS = {
    5: ("floatVal", "float"), 6: ("doubleVal", "double"), 7: ("intVal", "int32"), 8: ("stringVal", "bytes"),
    10: ("int64Val", "int64"), 11: ("boolVal", "bool"), 13: ("halfVal", "int32"), 16: ("uint32Val", "uint32"),
    17: ("uint64Val", "uint64"),
}  # fmt: skip
SCHEMA: Schema = {
    1: ProtoField("dtype", "int32", enum=_TYPE_CODES),
    2: ProtoField("tensorShape", {2: ProtoField("dim", {1: ProtoField("size", "int64")}, repeated=True)}),
    4: ProtoField("tensorContent", "bytes"),
    **{number: ProtoField(name, kind, repeated=True) for number, (name, kind) in _VALUE_FIELDS.items()},
}
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INTEGER = re.compile(r"-?[0-9]{1,20}")


def read(value: Any, what: str, budget: Budget) -> np.ndarray:
    # Protobuf's JSON allows a field's own name (tensor_shape) beside the usual one (tensorShape).
    proto = {
        re.sub(r"_(.)", lambda found: found[1].upper(), key): member
        for key, member in expect(value, dict, what).items()
    }
    type_name = expect(proto.get("dtype"), str, f"{what}.dtype")
    if type_name not in _TYPES:
        raise DecodeError(f"{what} has unknown dtype {show(type_name)}; known are {', '.join(_TYPES)}")
    dtype, field = _TYPES[type_name]
    shape = _shape(proto, what)
    if proto.get("tensorContent") and dtype != "object":
        content = b64.decode(expect(proto["tensorContent"], str, "tensorContent"), "tensorContent")
        return unpack(content, dtype, shape, what, budget)
    budget.spend(shape, what)
    values = listed(
        expect(proto.get(field, []), list, field), dtype, f"{what}.{field}", Budget(budget.limits)
    )
    # One value stands for a constant tensor. Any other short list is more likely cut than compact.
    if values.size == 1 and math.prod(shape) > 1:
        size = len(values.flat[0]) + 8 if dtype == "object" else values.itemsize
        budget.expand(math.prod(shape) * size, what)
        values = np.repeat(values, math.prod(shape))
    return reshape(values, shape, what)


def write(tensor: np.ndarray) -> dict[str, Any]:
    head = {
        "dtype": _TYPE_NAMES[tensor.dtype.name],
        "tensorShape": {"dim": [{"size": str(size)} for size in tensor.shape]},
    }
    if tensor.dtype != object:
        return {**head, "tensorContent": b64.encode(little_endian(tensor))}
    items = (item.encode() if isinstance(item, str) else item for item in tensor.flat)
    return {**head, "stringVal": [b64.encode(item) for item in items]}


def with_non_finite(items: list[Any]) -> list[Any]:
    """Protobuf writes NaN and the infinities as strings."""
    if str not in set(map(type, items)):
        return items
    return [_NON_FINITE.get(item, item) if type(item) is str else item for item in items]


def integer(item: Any) -> Any:
    """Protobuf writes 64-bit integers as strings."""
    return int(item) if type(item) is str and _INTEGER.fullmatch(item) else item


def _shape(proto: dict[str, Any], what: str) -> tuple[int, ...]:
    axes = expect(expect(proto.get("tensorShape", {}), dict, "tensorShape").get("dim", []), list, "dim")
    return checked_shape([integer(expect(axis, dict, "each dim").get("size", 0)) for axis in axes], what)


def listed(items: list[Any], dtype: str, what: str, budget: Budget) -> np.ndarray:
    """A repeated field of values."""
    if dtype == "object":
        return text_if_possible([b64.decode(expect(item, str, f"each of {what}"), what) for item in items])
    if dtype in ("float16", BFLOAT16):  # Given as bit patterns.
        bits = typed(items, "uint16", what, budget)
        return unpack(little_endian(bits), dtype, [bits.size], what, Budget(budget.limits))
    if dtype.startswith("float"):
        return typed(with_non_finite(items), dtype, what, budget)
    return typed([integer(item) for item in items], dtype, what, budget)
