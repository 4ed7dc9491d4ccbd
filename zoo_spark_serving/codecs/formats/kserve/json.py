"""``kserve-v2``: the Open Inference Protocol, as JSON or with Triton's binary extension."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....core.errors import DecodeError
from ...base import Answer, Cells, Codec, DecodeOptions, Layout, Request
from ...contents import settle
from ...reading import (
    Budget,
    add,
    declared,
    label,
    show,
)
from ...wire import b64, json_text
from ...wire.json_tensors import expect
from ...writing import holds_bytes, instances_of, stacked
from ..base import JsonCodec, error_reply
from .outputs import Asked, raw_contents
from .tensors import DATATYPES, has_only_a_length, parameter, read_tensor

_TENSOR_KEYS = {"name", "shape", "datatype", "parameters", "data", "contents"}
_BINARY_SIZE = re.compile(rb'"binary_data_size"\s*:')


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
        asked, budget = Asked.by(document), Budget(options.limits, options.cells)
        asked.check()
        entries = [
            expect(each, dict, f"each of {key!r}") for each in expect(document.get(key), list, repr(key))
        ]
        if not entries:
            raise DecodeError(f"{key!r} is empty")
        tensors: dict[str, Any] = {}
        for entry, raw in zip(entries, _raw_parts(document, entries, binary), strict=True):
            name = expect(entry.get("name"), str, "an input's name")
            add(tensors, name, read_tensor(entry, raw, label(name), budget))
        for name in (entry["name"] for entry in entries if has_only_a_length(entry)):
            if _takes_a_vector(name, list(tensors), options):
                tensors[name] = tensors[name][np.newaxis]
        layout = Layout.BATCHED if any(each.ndim for each in tensors.values()) else Layout.INSTANCES
        return settle(Request([tensors], layout, context=asked), options, budget)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return Asked.by(json_text.parse(_split(payload)[0], options.limits))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump({"inputs": [_entry(name, each) for name, each in tensors.items()]}).decode()

    def reply(self, answer: Answer) -> bytes:
        """Always JSON, which clients accept even if they asked for binary: that needs an HTTP header."""
        if answer.error is not None:
            return error_reply(answer)
        asked = answer.context if isinstance(answer.context, Asked) else Asked()
        outputs = asked.pick(stacked(instances_of(answer, holds_nulls=True)))
        echo = {} if asked.id is None else {"id": json_text.verbatim(asked.id)}
        entries = [_entry(name, each) for name, each in outputs.items()]
        model = {"model_name": "model", "model_version": answer.model_version}
        return json_text.dump({**model, **echo, "outputs": entries})


def _lists_tensors(entries: Any) -> bool:
    first = entries[0] if type(entries) is list and entries else None
    if type(first) is not dict:
        return False
    # A table's record may have a column called "name".
    is_like_one = first.keys() <= _TENSOR_KEYS or "shape" in first or "data" in first
    return type(first.get("datatype")) is str or (type(first.get("name")) is str and is_like_one)


def has_binary_data(payload: bytes) -> bool:
    return _BINARY_SIZE.search(payload) is not None


def _split(payload: bytes) -> tuple[bytes, bytes]:
    """The HTTP header with the JSON's length is lost in a column, but the closing brace tells as much."""
    end = json_text.object_end(payload) if has_binary_data(payload) else len(payload)
    return payload[:end], payload[end:]


def _raw_parts(document: dict[str, Any], entries: list[dict[str, Any]], binary: bytes) -> list[Any]:
    """Each input's bytes, or None where it lists its values."""
    if not (raw := raw_contents(document)):
        return _after_the_header(entries, memoryview(binary))
    what = "raw_input_contents"
    if len(expect(raw, list, what)) != len(entries):
        raise DecodeError(f"expected {what} for each of the {len(entries)} inputs, got {len(raw)}")
    if binary.strip() or any(entry.get("contents") or entry.get("data") for entry in entries):
        raise DecodeError(f"expected either {what} or values in each input, got both")
    return [b64.decode(expect(each, str, f"each of {what}"), what) for each in raw]


def _after_the_header(entries: list[dict[str, Any]], rest: memoryview) -> list[memoryview | None]:
    parts: list[memoryview | None] = []
    for entry in entries:
        what = label(str(entry.get("name")))
        size = parameter(entry, "binary_data_size", what)
        if size is None or "data" in entry:
            parts.append(None)
            continue
        if not 0 <= expect(size, int, f"binary_data_size of {what}") <= len(rest):
            raise DecodeError(f"{what} declares {show(size)} bytes of binary data, {len(rest)} remain")
        parts.append(rest[:size])
        rest = rest[size:]
    if bytes(rest).strip():
        raise DecodeError(f"{len(rest)} bytes follow the last input's binary data")
    return parts


def _takes_a_vector(name: str, names: list[str], options: DecodeOptions) -> bool:
    if spec := declared(names, options).get(name):
        return len(spec.shape) == 1 and spec.shape != (1,)
    return options.cells is Cells.AS_THEY_ARE and len(names) == 1 < len(options.inputs or ())


def _entry(name: str, tensor: np.ndarray) -> dict[str, Any]:
    entry = {"name": name, "shape": list(tensor.shape), "datatype": DATATYPES[tensor.dtype.name]}
    if holds_bytes(tensor):  # JSON strings cannot hold any bytes; this is MLServer's way.
        data = [None if item is None else b64.encode(item) for item in tensor.ravel().tolist()]
        return {**entry, "parameters": {"content_type": "base64"}, "data": data}
    return {**entry, "data": tensor.reshape(-1)}
