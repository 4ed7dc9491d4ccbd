"""``kserve-v2``: the Open Inference Protocol, as JSON or with Triton's binary extension."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import DecodeError, InputError
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import BFLOAT16, Budget, add, checked_shape, label, reshape, show, text_if_possible, unpack
from ..wire import b64, json_text
from ..wire.json_tensors import dense, expect, typed
from ..writing import holds_bytes, instances_of, is_unnamed, stacked
from .base import JsonCodec, error_reply

_DTYPES = {
    "BOOL": "bool", "BYTES": "object", "FP16": "float16", "FP32": "float32", "FP64": "float64",
    "BF16": BFLOAT16,
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_BINARY_SIZE = re.compile(rb'"binary_data_size"\s*:')


@dataclass(frozen=True)
class _Context:
    id: Any = None
    wanted: tuple[str, ...] = ()


class KServeCodec(JsonCodec):
    name = "kserve-v2"
    encodes_a_batch = True

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        return self if "instances" not in document and _lists_tensors(document.get("inputs")) else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        return self if "model_name" in document and _lists_tensors(document.get("outputs")) else None

    def recognise_text(self, text: bytes, takes_text: bool) -> Codec | None:
        return self if text.lstrip().startswith(b"{") and has_binary_data(text) else None

    def recognise_broken(self, text: bytes) -> Codec | None:
        return self if re.search(rb'"datatype"\s*:', text) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        header, binary = _split(payload)
        return self.read(json_text.parse(header, options.limits), options, binary)

    def read(self, document: Any, options: DecodeOptions, binary: bytes = b"") -> Request:
        expect(document, dict, "a KServe request")
        key = "outputs" if "inputs" not in document and "model_name" in document else "inputs"
        budget, rest = Budget(options.limits, options.cells), memoryview(binary)
        tensors: dict[str, Any] = {}
        for entry in expect(document.get(key), list, repr(key)):
            name = expect(expect(entry, dict, f"each of {key!r}").get("name"), str, "an input's name")
            tensor, rest = _tensor(entry, label(name), rest, budget)
            add(tensors, name, tensor)
        if not tensors:
            raise DecodeError(f"{key!r} is empty")
        if bytes(rest).strip():
            raise DecodeError(f"{len(rest)} bytes follow the last input's binary data")
        layout = Layout.BATCHED if any(each.ndim for each in tensors.values()) else Layout.INSTANCES
        return settle(Request([tensors], layout, context=_context(document)), options, budget)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return _context(json_text.parse(_split(payload)[0], options.limits))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump({"inputs": [_entry(name, each) for name, each in tensors.items()]}).decode()

    def reply(self, answer: Answer) -> bytes:
        """Always JSON, which clients accept even if they asked for binary: that needs an HTTP header."""
        if answer.error is not None:
            return error_reply(answer)
        context = answer.context if isinstance(answer.context, _Context) else _Context()
        outputs = _requested(stacked(instances_of(answer)), context.wanted)
        echo = {} if context.id is None else {"id": json_text.verbatim(context.id)}
        entries = [_entry(name, each) for name, each in outputs.items()]
        model = {"model_name": "model", "model_version": answer.model_version}
        return json_text.dump({**model, **echo, "outputs": entries})


def _lists_tensors(entries: Any) -> bool:
    first = entries[0] if type(entries) is list and entries else None
    return type(first) is dict and ("datatype" in first or "name" in first)


def has_binary_data(payload: bytes) -> bool:
    return _BINARY_SIZE.search(payload) is not None


def _split(payload: bytes) -> tuple[bytes, bytes]:
    """The HTTP header with the JSON's length is lost in a column, but the closing brace tells as much."""
    end = json_text.object_end(payload) if has_binary_data(payload) else len(payload)
    return payload[:end], payload[end:]


def _context(document: Any) -> _Context:
    if type(document) is not dict:
        return _Context()
    outputs = document.get("outputs") if "inputs" in document else None
    names = [each.get("name") for each in outputs if type(each) is dict] if type(outputs) is list else []
    return _Context(document.get("id"), tuple(name for name in names if type(name) is str))


def _tensor(
    entry: dict[str, Any], what: str, rest: memoryview, budget: Budget
) -> tuple[np.ndarray, memoryview]:
    datatype = expect(entry.get("datatype"), str, f"datatype of {what}")
    if datatype not in _DTYPES:
        raise DecodeError(f"{what} has unknown datatype {datatype[:40]}; known are {', '.join(_DTYPES)}")
    dtype, shape = _DTYPES[datatype], checked_shape(entry.get("shape"), what)
    budget.limits.check_shape(shape, what)
    parameters = expect(entry.get("parameters") or {}, dict, f"parameters of {what}")
    if "binary_data_size" in parameters and "data" not in entry:
        size = expect(parameters["binary_data_size"], int, f"binary_data_size of {what}")
        if not 0 <= size <= len(rest):
            raise DecodeError(f"{what} declares {show(size)} bytes of binary data, {len(rest)} remain")
        if dtype != "object":
            return unpack(rest[:size], dtype, shape, what, budget), rest[size:]
        budget.spend(shape, what)
        return reshape(_binary_items(rest[:size], what), shape, what), rest[size:]
    if "data" not in entry:
        raise DecodeError(f"{what} has no 'data'")
    values = _listed(entry["data"], dtype, parameters.get("content_type") == "base64", what, budget)
    if values.ndim > 1 and values.size and values.shape != shape:
        raise DecodeError(f"{what} has shape {list(shape)}, but its data is nested as {list(values.shape)}")
    return reshape(values, shape, what), rest


def _listed(data: Any, dtype: str, is_base64: bool, what: str, budget: Budget) -> np.ndarray:
    if dtype != "object":
        return typed(data, "float32" if dtype == BFLOAT16 else dtype, what, budget)
    values = dense(data, what, budget)
    if values.size and values.dtype != object:
        raise DecodeError(f"{what} is declared BYTES but holds {show(values.flat[0].item())}")
    values = values.astype(object)
    if is_base64:
        values.flat[:] = [b64.decode(item, what) for item in values.flat]
    return values


def _binary_items(data: memoryview, what: str) -> np.ndarray:
    items: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise DecodeError(f"{what}: item {len(items)} runs past the end of its binary data")
        items.append(bytes(data[start:at]))
    return text_if_possible(items)


def _requested(outputs: dict[str, np.ndarray], wanted: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Outputs meet the request's names as inputs do: by name, or by order where no name matches."""
    if is_unnamed(outputs) and not set(wanted) & set(outputs):
        outputs = {f"output{name}": each for name, each in outputs.items()}
    if not wanted or not outputs:
        return outputs
    if set(wanted) <= set(outputs):
        return {name: outputs[name] for name in wanted}
    if len(set(wanted)) == len(wanted) == len(outputs) and not set(wanted) & set(outputs):
        return dict(zip(wanted, outputs.values(), strict=True))
    raise InputError(f"the request asks for outputs {show(list(wanted))}; the model has {list(outputs)}")


def _entry(name: str, tensor: np.ndarray) -> dict[str, Any]:
    entry = {"name": name, "shape": list(tensor.shape), "datatype": _DATATYPES[tensor.dtype.name]}
    if holds_bytes(tensor):  # JSON strings cannot hold any bytes; this is MLServer's way.
        return {**entry, "parameters": {"content_type": "base64"}, "data": list(map(b64.encode, tensor.flat))}
    return {**entry, "data": tensor.reshape(-1)}
