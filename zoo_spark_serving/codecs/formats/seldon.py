"""``seldon`` and ``seldon-protobuf``: Seldon Core's v1 message, which is both request and response.

A message has one payload: ``binData``, ``strData``, ``jsonData`` or ``data``. The last holds a batch as a ``tensor``,
an ``ndarray`` or a ``tftensor``, and may name its columns. The binary form is turned into the JSON form, and back.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from ...core.errors import DecodeError
from ...core.tensors import BYTES, STRING
from ..base import Answer, Cells, Codec, DecodeOptions, Layout, Request
from ..contents import resolve_contents
from ..reading import (
    BFLOAT16,
    Budget,
    add,
    batch_layout,
    checked_shape,
    dtype_for,
    label,
    objects,
    reshape,
    show,
    unpack,
)
from ..templates.json import JsonTemplate
from ..wire import b64, json_text
from ..wire.json_tables import is_mixed, read_table
from ..wire.json_tensors import dense, expect, flatten, widened, writable
from ..wire.protobuf import ProtoSchema, bytes_field, integer_field, message_in, repeated_field
from ..writing import (
    Arrays,
    by_output,
    fits_float,
    holds_bytes,
    instances_of,
    items_as_bytes,
    little_endian,
    stack,
)
from .base import Format, JsonCodec, PayloadStart
from .plain import PlainJsonCodec

_DATA_KINDS = ("tensor", "ndarray", "tftensor")
_OTHER_PAYLOADS = ("binData", "strData", "jsonData")
_ECHOED_META = ("puid", "tags", "routing", "requestPath")

# For each dtype: its name and number in TensorFlow, and the field of a TensorProto that lists such values.
_TF_TYPES = {
    "float32": ("DT_FLOAT", 1, "floatVal"),
    "float64": ("DT_DOUBLE", 2, "doubleVal"),
    "int32": ("DT_INT32", 3, "intVal"),
    "uint8": ("DT_UINT8", 4, "intVal"),
    "int16": ("DT_INT16", 5, "intVal"),
    "int8": ("DT_INT8", 6, "intVal"),
    "object": ("DT_STRING", 7, "stringVal"),
    "int64": ("DT_INT64", 9, "int64Val"),
    "bool": ("DT_BOOL", 10, "boolVal"),
    BFLOAT16: ("DT_BFLOAT16", 14, "halfVal"),
    "uint16": ("DT_UINT16", 17, "intVal"),
    "float16": ("DT_HALF", 19, "halfVal"),
    "uint32": ("DT_UINT32", 22, "uint32Val"),
    "uint64": ("DT_UINT64", 23, "uint64Val"),
}
_TF_DTYPES = {name: dtype for dtype, (name, _, _) in _TF_TYPES.items()}

# These follow Seldon's prediction.proto and TensorFlow's tensor.proto. A Head is a Message without its payload, and
# an Outline is one whose payload is left as unparsed bytes.
_HEAD = {1: "Status status", 2: "Meta meta"}
_PROTO = ProtoSchema(
    "SeldonMessage",
    {
        "Message": {**_HEAD, 3: "Data data", 4: "bytes binData", 5: "string strData", 6: "Value jsonData"},
        "Data": {
            1: "repeated string names",
            2: "Tensor tensor",
            3: "ListValue ndarray",
            4: "TensorProto tftensor",
        },
        "Head": _HEAD,
        "Outline": {
            **_HEAD,
            3: "DataOutline data",
            4: "bytes binData",
            5: "bytes strData",
            6: "bytes jsonData",
        },
        "DataOutline": {
            1: "repeated bytes names",
            2: "bytes tensor",
            3: "bytes ndarray",
            4: "bytes tftensor",
        },
        "Status": {1: "int64 code", 2: "string info", 3: "string reason", 4: "StatusFlag status"},
        "Meta": {
            1: "string puid",
            2: "map Value tags",
            3: "map int64 routing",
            4: "map string requestPath",
            5: "repeated bytes metrics",
        },
        "Tensor": {1: "repeated int64 shape", 2: "repeated double values"},
        "TensorProto": {
            1: "DataType dtype",
            2: "TensorShape tensorShape",
            4: "bytes tensorContent",
            5: "repeated float floatVal",
            6: "repeated double doubleVal",
            7: "repeated int64 intVal",
            8: "repeated bytes stringVal",
            10: "repeated int64 int64Val",
            11: "repeated bool boolVal",
            13: "repeated int64 halfVal",
            16: "repeated uint64 uint32Val",
            17: "repeated uint64 uint64Val",
        },
        "TensorShape": {2: "repeated Dim dim"},
        "Dim": {1: "int64 size"},
    },
    StatusFlag={0: "SUCCESS", 1: "FAILURE"},
    DataType={number: name for name, number, _ in _TF_TYPES.values()},
)
FIRST_BYTES = (b"\x0a", b"\x12", b"\x1a")
"""The first byte of a binary message whose first field is status, meta or data.

The other fields are left out, because their first bytes are characters that could also start a text.
"""
_ONLY_STR_DATA = re.compile(rb"\*(?:[^\t\n\r -\xff]|[\x80-\xff]+[\x01-\x7f])")
"""Matches the start of a message with ``strData``, if no text could start that way.

That field starts with ``*`` and then the string's length. The pattern matches the lengths whose bytes are not text.
"""


@dataclass(frozen=True)
class _Context:
    """What a reply repeats from its request. ``kind`` is the kind of payload."""

    meta: dict[str, Any]
    kind: str = "tensor"
    status: Any = None
    batched: bool = True
    """False if the request was ``jsonData`` without a batch axis. A reply of one instance then has none either."""


class SeldonCodec(JsonCodec):
    name = "seldon"
    template = JsonTemplate
    encodes_a_batch = True
    own_keys = rb'"(tensor|ndarray|tftensor|binData|strData|jsonData|puid)"\s*:'

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        if "instances" in document or "inputs" in document:
            return None
        data = document.get("data")
        has_data = type(data) is dict and any(key in data for key in (*_DATA_KINDS, "names"))
        return self if has_data or any(key in document for key in _OTHER_PAYLOADS) else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        has_no_payload = document.keys() <= {"meta", "status"}
        return self if has_no_payload and dict in map(type, document.values()) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        message = _present(document, "a Seldon message")
        budget, failure = Budget(options.limits, options.cells), _failure_note(message)
        kind, batched = _one_of(message, ("data", *_OTHER_PAYLOADS), failure), True
        if failure:
            raise DecodeError(f"message comes from a step that failed{failure}")
        if kind == "data":
            data = _present(message["data"], "'data'")
            kind = _one_of(data, _DATA_KINDS)
            request = resolve_contents(_read_data(data, kind, options, budget), options, budget)
        elif kind == "jsonData":
            request = PlainJsonCodec().read(message[kind], options)
            batched = request.context
        else:
            value = (
                bytes_field(message[kind], kind) if kind == "binData" else expect(message[kind], str, kind)
            )
            request = resolve_contents(Request([{"0": objects([value], ())}]), options, budget)
        request.context = _Context(_meta(message), kind, message.get("status"), batched)
        return request

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return _Context(_meta(json_text.parse(payload, options.limits)))

    def encode(self, tensors: Arrays) -> str:
        tensor = next(iter(tensors.values()))
        if len(tensors) > 1:
            message: dict[str, Any] = {"jsonData": widened(tensors)}
        elif tensor.dtype == object and not tensor.ndim:
            value = tensor.item()
            message = {"strData": value} if isinstance(value, str) else {"binData": b64.encode(value)}
        else:
            message = {"data": _write_data(tensor, "tensor" if tensor.dtype == np.float64 else "tftensor")}
        return json_text.dump(message).decode()

    def reply(self, answer: Answer) -> bytes:
        context = answer.context if isinstance(answer.context, _Context) else _Context({})
        meta = json_text.verbatim(context.meta)
        if answer.error is not None:
            failure = {"code": 400, "info": answer.error, "reason": "MICROSERVICE_BAD_DATA"}
            return json_text.dump({"meta": meta, "status": {**failure, "status": "FAILURE"}})
        status = json_text.verbatim(context.status or {"code": 200, "status": "SUCCESS"})
        payload = _reply_payload(instances_of(answer, holds_nulls=True), context)
        return json_text.dump({"meta": meta, "status": status, **payload})


class SeldonProtobufCodec(Format):
    """The message as gRPC and Seldon's Kafka mode carry it."""

    name = "seldon-protobuf"
    encodes_a_batch = True

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        """Protobuf has no magic number. So the whole payload must parse, and have no field that Seldon lacks."""
        may_be_str_data = start.model_takes == STRING and start.head.startswith(b"*")
        if not (start.head.startswith(FIRST_BYTES) or may_be_str_data) or start.model_takes == BYTES:
            return None
        try:
            message = _PROTO.read(start.whole(), "Outline", start.options.limits, strict=True)
        except DecodeError:
            return None
        payloads = {*message, *message.get("data", ())} & {*_DATA_KINDS, *_OTHER_PAYLOADS}
        if may_be_str_data and len(payloads) == 1 and not _ONLY_STR_DATA.match(start.head):
            raise DecodeError(
                'this is both a text and a SeldonMessage with strData; pass format="text" or format="seldon-protobuf"'
            )
        return self if len(payloads) == 1 else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return SeldonCodec().read(_PROTO.read(message_in(payload), "Message", options.limits), options)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return _Context(_meta(_PROTO.read(message_in(payload), "Head", options.limits)))

    def encode(self, tensors: Arrays) -> bytes:
        """The empty ``meta`` makes the message start with one of ``FIRST_BYTES``, so that ``auto`` knows it."""
        return _PROTO.write({"meta": {}, **json.loads(SeldonCodec().encode(tensors))}, "Message")

    def reply(self, answer: Answer) -> bytes:
        return _PROTO.write(json.loads(SeldonCodec().reply(answer)), "Message")


def _present(members: Any, what: str) -> dict[str, Any]:
    """Drops the nulls of an object. In protobuf's JSON, null means that a field is absent."""
    return {key: value for key, value in expect(members, dict, what).items() if value is not None}


def _one_of(members: dict[str, Any], keys: tuple[str, ...], note: str = "") -> str:
    found = [key for key in keys if key in members]
    if not found:
        raise DecodeError(f"message has no payload{note or '; expected one of ' + ', '.join(keys)}")
    if len(found) > 1:
        raise DecodeError(f"message has both {found[0]!r} and {found[1]!r}; Seldon allows one payload")
    return found[0]


def _failure_note(message: dict[str, Any]) -> str:
    """Describes the message's status for the end of an error. Returns an empty string unless the status is FAILURE."""
    status = message.get("status")
    if type(status) is not dict or status.get("status") not in ("FAILURE", 1):
        return ""
    return f"; its status is FAILURE, code {show(status.get('code', 0))}: {str(status.get('info', ''))[:300]}"


def _meta(message: Any) -> dict[str, Any]:
    meta = message.get("meta") if type(message) is dict else None
    return {key: meta[key] for key in _ECHOED_META if key in meta} if type(meta) is dict else {}


def _read_data(data: dict[str, Any], kind: str, options: DecodeOptions, budget: Budget) -> Request:
    names = [expect(name, str, "each of 'names'") for name in expect(data.get("names", []), list, "'names'")]
    if options.cells is Cells.AS_THEY_ARE:
        return _read_for_table_model(data[kind], kind, names, options, budget)
    # A model with an input for each column gets the columns as separate tensors.
    by_name = len(set(names)) == len(names) == len(options.inputs or ()) > 1
    if kind == "ndarray" and (by_name or _has_mixed_columns(data[kind])):
        return Request([_split_columns(data[kind], names, budget)], Layout.BATCHED, untyped=True)
    tensor = _read_batch(data[kind], kind, budget)
    tensors: dict[str, Any] = {"0": tensor}
    columns = tuple(names) if len(names) > 1 and tensor.shape[1:] == (len(names),) else ()
    if by_name and columns:
        tensors, columns = {name: tensor[:, column].copy() for column, name in enumerate(names)}, ()
    return Request([tensors], batch_layout(tensors), untyped=kind == "ndarray", columns=columns)


def _read_for_table_model(
    value: Any, kind: str, names: list[str], options: DecodeOptions, budget: Budget
) -> Request:
    """Reads ``data`` for a table model, which finds its columns by name. So names that do not fit are an error."""
    if kind == "ndarray" and len(names) > 1:
        return read_table(names, expect(value, list, "data.ndarray"), options, budget)
    tensor = _read_batch(value, kind, budget)
    layout = batch_layout({"0": tensor})
    if len(names) < 2:
        return Request([{names[0] if names else "0": tensor}], layout)
    if tensor.shape[1:2] != (len(names),):
        raise DecodeError(
            f"data.{kind} has shape {list(tensor.shape)}, but there are {len(names)} column names"
        )
    return Request([{"0": tensor}], layout, columns=tuple(names))


def _has_mixed_columns(rows: Any) -> bool:
    return type(rows) is list and bool(rows) and type(rows[0]) is list and is_mixed(rows[0])


def _split_columns(rows: Any, names: list[str], budget: Budget) -> dict[str, Any]:
    items, _, shape = flatten(rows, "data.ndarray")
    if len(shape) != 2 or len(names) not in (0, shape[1]):
        raise DecodeError(f"data.ndarray has shape {shape}, but there are {len(names)} column names")
    tensors: dict[str, Any] = {}
    for column, name in enumerate(names or map(str, range(shape[1]))):
        add(tensors, name, dense(items[column :: shape[1]], label(name), budget))
    return tensors


def _read_batch(value: Any, kind: str, budget: Budget) -> np.ndarray:
    read = {"tensor": _read_tensor, "ndarray": dense, "tftensor": _read_tftensor}[kind]
    return read(value, f"data.{kind}", budget)


def _read_tensor(value: Any, what: str, budget: Budget) -> np.ndarray:
    members = _present(value, what)
    values = repeated_field(members.get("values", []), "float64", f"{what}.values", budget)
    shape = checked_shape(members.get("shape", [] if values.size == 1 else [values.size]), what)
    budget.limits.check_shape(shape, what)
    return reshape(values, shape, what)


def _read_tftensor(value: Any, what: str, budget: Budget) -> np.ndarray:
    # Protobuf's JSON allows a field's own name (tensor_shape) beside the usual one (tensorShape).
    proto = {
        re.sub(r"_(.)", lambda found: found[1].upper(), key): member
        for key, member in expect(value, dict, what).items()
    }
    dtype = dtype_for(expect(proto.get("dtype"), str, f"{what}.dtype"), _TF_DTYPES, what)
    axes = expect(expect(proto.get("tensorShape", {}), dict, "tensorShape").get("dim", []), list, "dim")
    shape = checked_shape(
        [integer_field(expect(axis, dict, "each dim").get("size", 0)) for axis in axes], what
    )
    if proto.get("tensorContent") and dtype != "object":
        return unpack(bytes_field(proto["tensorContent"], "tensorContent"), dtype, shape, what, budget)
    budget.spend(shape, what)
    field = _TF_TYPES[dtype][2]
    values = repeated_field(proto.get(field, []), dtype, f"{what}.{field}", Budget(budget.limits))
    # One value fills the whole shape. Any other list that is too short was more likely cut off, and is refused.
    if values.size == 1 and math.prod(shape) > 1:
        size = len(values.flat[0]) + 8 if dtype == "object" else values.itemsize
        budget.expand(math.prod(shape) * size, what)
        values = np.repeat(values, math.prod(shape))
    return reshape(values, shape, what)


def _reply_payload(instances: list[dict[str, np.ndarray]], context: _Context) -> dict[str, Any]:
    """The reply has the request's kind of payload, if that kind can hold the outputs."""
    columns = by_output(instances)
    if not instances:
        return {"data": {"names": [], "ndarray": []}}
    if context.kind == "jsonData" or len(columns) > 1:
        return {"jsonData": writable(columns if context.batched or len(instances) > 1 else instances[0])}
    (parts,) = columns.values()
    if len({part.shape for part in parts}) > 1:
        return {"data": {"names": [], "ndarray": parts}}
    tensor = stack(parts)
    names = [f"t:{column}" for column in range(tensor.shape[1])] if tensor.ndim > 1 else []
    kind = context.kind if context.kind in _DATA_KINDS else "tensor"
    if np.ma.is_masked(tensor):
        kind = "ndarray"
    elif tensor.dtype == object:
        kind = "tftensor" if holds_bytes(tensor) else "ndarray"
    elif kind == "tensor" and (tensor.dtype == bool or not fits_float(tensor, np.float64)):
        kind = "ndarray"
    return {"data": {"names": names, **_write_data(tensor, kind)}}


def _write_data(tensor: np.ndarray, kind: str) -> dict[str, Any]:
    if kind == "ndarray":
        return {kind: tensor}
    if kind == "tensor":
        values = json_text.array_text(tensor.reshape(-1).astype(np.float64), quote_non_finite=True)
        return {kind: {"shape": list(tensor.shape), "values": orjson.Fragment(values)}}
    axes = [{"size": str(size)} for size in tensor.shape]
    head = {"dtype": _TF_TYPES[tensor.dtype.name][0], "tensorShape": {"dim": axes}}
    if tensor.dtype == object:
        return {kind: {**head, "stringVal": list(map(b64.encode, items_as_bytes(tensor)))}}
    return {kind: {**head, "tensorContent": b64.encode(little_endian(tensor))}}
