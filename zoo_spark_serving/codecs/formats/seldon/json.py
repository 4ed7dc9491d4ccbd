"""``seldon``: Seldon Core's v1 message, which is both request and response."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from ....core.errors import DecodeError
from ...base import Answer, Cells, Codec, DecodeOptions, Layout, Request
from ...contents import settle
from ...reading import Budget, add, bare_request, checked_shape, label, objects, reshape, show
from ...templates.json import JsonTemplate
from ...wire import b64, json_text, tensor_proto
from ...wire.json_tables import is_mixed, read_table
from ...wire.json_tensors import dense, expect, flatten, named_tensors, typed, widened, writable
from ...writing import by_output, fits_float, holds_bytes, instances_of, stacked
from ..base import JsonCodec

_ITS_KEYS = re.compile(rb'"(tensor|ndarray|tftensor|binData|strData|jsonData|puid)"\s*:')
DATA_KINDS = ("tensor", "ndarray", "tftensor")
OTHER_PAYLOADS = ("binData", "strData", "jsonData")
_ECHOED_META = ("puid", "tags", "routing", "requestPath")


@dataclass(frozen=True)
class _Context:
    meta: dict[str, Any]
    kind: str = "tensor"
    status: Any = None
    batched: bool = True


class SeldonCodec(JsonCodec):
    name = "seldon"
    template = JsonTemplate
    encodes_a_batch = True

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        if "instances" in document or "inputs" in document:
            return None
        data = document.get("data")
        has_data = type(data) is dict and any(key in data for key in (*DATA_KINDS, "names"))
        return self if has_data or any(key in document for key in OTHER_PAYLOADS) else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        return (
            self if document.keys() <= {"meta", "status"} and dict in map(type, document.values()) else None
        )

    def recognise_broken(self, text: bytes) -> Codec | None:
        return self if _ITS_KEYS.search(text) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        message = _present(expect(document, dict, "a Seldon message"))
        budget = Budget(options.limits, options.cells)
        kind = _one_of(message, ("data", *OTHER_PAYLOADS), _status_note(message))
        if _has_failed(message):
            raise DecodeError(f"message comes from a step that failed{_status_note(message)}")
        batched = kind != "jsonData"
        if kind == "data":
            data = _present(expect(message["data"], dict, "'data'"))
            kind = _one_of(data, DATA_KINDS, "")
            request = settle(_data(data, kind, options, budget), options, budget)
        elif kind == "jsonData":
            tensors = settle(Request([named_tensors(message[kind], budget)]), options, budget).instances[0]
            request = bare_request(tensors, Layout.BARE, options, untyped=True)
            batched = request.context
        else:
            text = expect(message[kind], str, repr(kind))
            value = b64.decode(text, "binData") if kind == "binData" else text
            request = settle(Request([{"0": objects([value], ())}]), options, budget)
        request.context = _Context(_meta(message), kind, message.get("status"), batched)
        return request

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return context_of(json_text.parse(payload, options.limits))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        tensor = next(iter(tensors.values()))
        if len(tensors) > 1:
            message: dict[str, Any] = {"jsonData": widened(tensors)}
        elif tensor.dtype == object and not tensor.ndim:
            value = tensor.item()
            message = {"strData": value} if isinstance(value, str) else {"binData": b64.encode(value)}
        else:
            kind = "tensor" if tensor.dtype == np.float64 else "tftensor"
            message = {"data": _payload(tensor, kind)}
        return json_text.dump(message).decode()

    def reply(self, answer: Answer) -> bytes:
        context = answer.context if isinstance(answer.context, _Context) else _Context({})
        meta = json_text.verbatim(context.meta)
        if answer.error is not None:
            failure = {
                "code": 400,
                "info": answer.error,
                "reason": "MICROSERVICE_BAD_DATA",
                "status": "FAILURE",
            }
            return json_text.dump({"meta": meta, "status": failure})
        status = json_text.verbatim(context.status or {"code": 200, "status": "SUCCESS"})
        outputs = _outputs(instances_of(answer, holds_nulls=True), context)
        return json_text.dump({"meta": meta, "status": status, **outputs})


def context_of(message: Any) -> Any:
    return _Context(_meta(message))


def _present(members: dict[str, Any]) -> dict[str, Any]:
    """In protobuf's JSON, null means that a field is absent."""
    return {key: value for key, value in members.items() if value is not None}


def _one_of(members: dict[str, Any], keys: tuple[str, ...], note: str) -> str:
    found = [key for key in keys if key in members]
    if not found:
        raise DecodeError(f"message has no payload{note or '; expected one of ' + ', '.join(keys)}")
    if len(found) > 1:
        raise DecodeError(f"message has both {found[0]!r} and {found[1]!r}; Seldon allows one payload")
    return found[0]


def _has_failed(message: dict[str, Any]) -> bool:
    status = message.get("status")
    return type(status) is dict and status.get("status") in ("FAILURE", 1)


def _status_note(message: dict[str, Any]) -> str:
    if not _has_failed(message):
        return ""
    status = message["status"]
    return f"; its status is FAILURE, code {show(status.get('code', 0))}: {str(status.get('info', ''))[:300]}"


def _meta(message: Any) -> dict[str, Any]:
    meta = message.get("meta") if type(message) is dict else None
    return {key: meta[key] for key in _ECHOED_META if key in meta} if type(meta) is dict else {}


def _data(data: dict[str, Any], kind: str, options: DecodeOptions, budget: Budget) -> Request:
    names = expect(data.get("names", []), list, "'names'")
    for name in names:
        expect(name, str, "each of 'names'")
    if options.cells is Cells.AS_THEY_ARE:
        return _table(data[kind], kind, names, options, budget)
    # Names label columns. A model with one input per column gets the columns as named tensors.
    by_name = len(set(names)) == len(names) == len(options.inputs or ()) > 1
    if kind == "ndarray" and (by_name or _has_mixed_columns(data[kind])):
        return Request([_columns(data[kind], names, budget)], Layout.BATCHED, untyped=True)
    tensor = _read(data[kind], kind, budget)
    tensors: dict[str, Any] = {"0": tensor}
    columns = tuple(names) if len(names) > 1 and tensor.shape[1:] == (len(names),) else ()
    if by_name and columns:
        tensors, columns = {name: tensor[:, column].copy() for column, name in enumerate(names)}, ()
    layout = Layout.BATCHED if tensor.ndim else Layout.INSTANCES
    return Request([tensors], layout, untyped=kind == "ndarray", columns=columns)


def _table(value: Any, kind: str, names: list[str], options: DecodeOptions, budget: Budget) -> Request:
    """For a model that goes by the names, so they must fit."""
    if kind == "ndarray" and len(names) > 1:
        return read_table(names, expect(value, list, "data.ndarray"), options, budget)
    tensor = _read(value, kind, budget)
    layout = Layout.BATCHED if tensor.ndim else Layout.INSTANCES
    if len(names) < 2:
        return Request([{names[0] if names else "0": tensor}], layout)
    if tensor.shape[1:2] != (len(names),):
        raise DecodeError(
            f"data.{kind} has shape {list(tensor.shape)}, but there are {len(names)} column names"
        )
    return Request([{"0": tensor}], layout, columns=tuple(names))


def _read(value: Any, kind: str, budget: Budget) -> np.ndarray:
    read = {"tensor": _tensor, "ndarray": dense, "tftensor": tensor_proto.read}[kind]
    return read(value, f"data.{kind}", budget)


def _tensor(value: Any, what: str, budget: Budget) -> np.ndarray:
    members = _present(expect(value, dict, what))
    numbers = tensor_proto.with_non_finite(expect(members.get("values", []), list, f"{what}.values"))
    values = typed(numbers, "float64", what, budget)
    shape = checked_shape(members.get("shape", [] if values.size == 1 else [values.size]), what)
    budget.limits.check_shape(shape, what)
    return reshape(values, shape, what)


def _has_mixed_columns(rows: Any) -> bool:
    return _lists_rows(rows) and is_mixed(rows[0])


def _lists_rows(rows: Any) -> bool:
    return type(rows) is list and bool(rows) and type(rows[0]) is list


def _columns(rows: Any, names: list[str], budget: Budget) -> dict[str, Any]:
    items, _, shape = flatten(rows, "data.ndarray")
    if len(shape) != 2 or len(names) not in (0, shape[1]):
        raise DecodeError(f"data.ndarray has shape {shape}, but there are {len(names)} column names")
    tensors: dict[str, Any] = {}
    for column, name in enumerate(names or map(str, range(shape[1]))):
        add(tensors, name, dense(items[column :: shape[1]], label(name), budget))
    return tensors


def _outputs(instances: list[dict[str, np.ndarray]], context: _Context) -> dict[str, Any]:
    columns = by_output(instances)
    if not instances:
        return {"data": {"names": [], "ndarray": []}}
    if context.kind == "jsonData" or len(columns) > 1:
        return {"jsonData": writable(columns if context.batched or len(instances) > 1 else instances[0])}
    (parts,) = columns.values()
    if len({part.shape for part in parts}) > 1:
        return {"data": {"names": [], "ndarray": parts}}
    (tensor,) = stacked(instances).values()
    names = [f"t:{column}" for column in range(tensor.shape[1])] if tensor.ndim > 1 else []
    kind = context.kind if context.kind in DATA_KINDS else "tensor"
    if np.ma.is_masked(tensor):
        kind = "ndarray"
    elif tensor.dtype == object:
        kind = "tftensor" if holds_bytes(tensor) else "ndarray"
    elif kind == "tensor" and (tensor.dtype == bool or not fits_float(tensor, np.float64)):
        kind = "ndarray"
    return {"data": {"names": names, **_payload(tensor, kind)}}


def _payload(tensor: np.ndarray, kind: str) -> dict[str, Any]:
    if kind == "tensor":
        values = json_text.array_text(tensor.reshape(-1).astype(np.float64), quote_non_finite=True)
        return {kind: {"shape": list(tensor.shape), "values": orjson.Fragment(values)}}
    return {kind: tensor_proto.write(tensor) if kind == "tftensor" else tensor}
