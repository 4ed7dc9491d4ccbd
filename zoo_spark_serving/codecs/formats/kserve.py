"""``kserve-v2`` and ``kserve-protobuf``: the Open Inference Protocol of KServe, Triton and MLServer.

A request lists its inputs, each with a name, a datatype, a shape and values. ``kserve_tensors.py`` reads one of them.
gRPC's binary request is turned into the JSON form, and read in the same way.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import BYTES
from ..base import Answer, Cells, Codec, DecodeOptions, Request
from ..contents import resolve_contents
from ..reading import Budget, add, batch_layout, label, objects, show, specs_for
from ..wire import json_text
from ..wire.json_tensors import expect
from ..wire.protobuf import ProtoSchema, bytes_field, message_in
from ..writing import Arrays, instances_of, is_unnamed, stacked
from .base import Format, JsonCodec, PayloadStart, error_reply
from .kserve_tensors import DTYPES, has_only_a_length, json_entries, parameter, protobuf_entries, read_tensor

_TENSOR_KEYS = {"name", "shape", "datatype", "parameters", "data", "contents"}
_BINARY_SIZE = re.compile(rb'"binary_data_size"\s*:')

# These follow the protocol's open_inference_grpc.proto. A Head is what a Request and a Response both start with.
_HEAD = {1: "string model_name", 2: "string model_version", 3: "string id", 4: "map Parameter parameters"}
_PROTO = ProtoSchema(
    "KServe ModelInferRequest",
    {
        "Head": _HEAD,
        "Request": {
            **_HEAD,
            5: "repeated Tensor inputs",
            6: "repeated Output outputs",
            7: "repeated bytes raw_input_contents",
        },
        "Response": {**_HEAD, 5: "repeated Tensor outputs", 6: "repeated bytes raw_output_contents"},
        "Output": {1: "string name", 2: "map Parameter parameters"},
        "Tensor": {
            1: "string name",
            2: "string datatype",
            3: "repeated int64 shape",
            4: "map Parameter parameters",
            5: "Contents contents",
        },
        "Contents": {
            1: "repeated bool bool_contents",
            2: "repeated int64 int_contents",
            3: "repeated int64 int64_contents",
            4: "repeated uint64 uint_contents",
            5: "repeated uint64 uint64_contents",
            6: "repeated float fp32_contents",
            7: "repeated double fp64_contents",
            8: "repeated bytes bytes_contents",
        },
        "Parameter": {
            1: "bool bool_param",
            2: "int64 int64_param",
            3: "string string_param",
            4: "double double_param",
            5: "uint64 uint64_param",
        },
    },
)
# A binary request starts with one of fields 1 to 5.
_FIRST_BYTES = (b"\x0a", b"\x12", b"\x1a", b"\x22", b"\x2a")
_DATATYPE_FIELD = re.compile(
    b"|".join(re.escape(b"\x12%c%b" % (len(name), name.encode())) for name in DTYPES)
)


@dataclass(frozen=True)
class _Context:
    """What a reply needs from its request."""

    id: Any = None
    model_name: Any = None
    is_raw: bool = False
    """The request's values came as raw bytes, so the reply's do too."""
    wanted: tuple[str, ...] = ()
    """The names of the outputs that the request asks for. If there are none, it gets all."""
    classes: tuple[tuple[str, int], ...] = ()
    """For outputs with Triton's parameter ``classification``, how many of the best classes to send."""


class KServeCodec(JsonCodec):
    """The JSON form. With Triton's binary extension, the values follow the JSON as raw bytes."""

    name = "kserve-v2"
    encodes_a_batch = True
    own_keys = rb'"datatype"\s*:'

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        return self if "instances" not in document and _lists_tensors(document.get("inputs")) else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        return self if "model_name" in document and _lists_tensors(document.get("outputs")) else None

    def recognise_text(self, text: bytes, takes_text: bool) -> Codec | None:
        return self if text.lstrip().startswith(b"{") and _BINARY_SIZE.search(text) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        # Triton sends the JSON's length in an HTTP header. A column has no such header, so we find the closing brace.
        end = json_text.object_end(payload) if _BINARY_SIZE.search(payload) else len(payload)
        return self.read(json_text.parse(payload[:end], options.limits), options, payload[end:])

    def read(self, document: Any, options: DecodeOptions, binary: bytes = b"") -> Request:
        context = _context_of(expect(document, dict, "a KServe request"))
        budget = Budget(options.limits, options.cells)
        key = "outputs" if "inputs" not in document and "model_name" in document else "inputs"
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
            # For a model that takes a vector, the values are one instance and not a batch.
            if _takes_a_vector(name, list(tensors), options):
                tensors[name] = tensors[name][np.newaxis]
        return resolve_contents(Request([tensors], batch_layout(tensors), context=context), options, budget)

    def encode(self, tensors: Arrays) -> str:
        return json_text.dump({"inputs": json_entries(tensors)}).decode()

    def reply(self, answer: Answer) -> bytes:
        """Always writes JSON, since a binary reply needs an HTTP header. Clients that asked for binary accept JSON."""
        if answer.error is not None:
            return error_reply(answer)
        context = answer.context if isinstance(answer.context, _Context) else _Context()
        outputs = _reply_outputs(stacked(instances_of(answer, holds_nulls=True)), context)
        echo = {} if context.id is None else {"id": json_text.verbatim(context.id)}
        model = {"model_name": "model", "model_version": answer.model_version}
        return json_text.dump({**model, **echo, "outputs": json_entries(outputs)})


class KServeProtobufCodec(Format):
    """gRPC's ModelInferRequest, which is answered with a ModelInferResponse."""

    name = "kserve-protobuf"
    encodes_a_batch = True

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        """Protobuf has no magic number, but every input has a field that spells out its datatype."""
        may_be = start.head.startswith(_FIRST_BYTES) and start.model_takes != BYTES
        return self if may_be and _DATATYPE_FIELD.search(start.whole()) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        document = _PROTO.read(message_in(payload), "Request", options.limits)
        # The binary form leaves out empty fields, which the JSON form must have.
        inputs = [{"name": "", "shape": [], "contents": {}, **each} for each in document.get("inputs", [])]
        return KServeCodec().read({**document, "inputs": inputs}, options)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return _context_of(_PROTO.read(message_in(payload), "Head", options.limits))

    def encode(self, tensors: Arrays) -> bytes:
        entries, raw = protobuf_entries(tensors, is_raw=True)
        return _PROTO.write({"model_name": "model", "inputs": entries, "raw_input_contents": raw}, "Request")

    def reply(self, answer: Answer) -> bytes:
        """Writes a ModelInferResponse.

        gRPC sends an error separately from the message. A reply here is only the message, so an error goes into its
        parameter ``error``.
        """
        context = answer.context if isinstance(answer.context, _Context) else _Context()
        head = {
            "model_name": context.model_name or "model",
            "model_version": answer.model_version or "",
            "id": context.id or "",
        }
        if answer.error is not None:
            return _PROTO.write({**head, "parameters": {"error": {"string_param": answer.error}}}, "Response")
        entries, raw = protobuf_entries(
            _reply_outputs(stacked(instances_of(answer)), context), context.is_raw
        )
        return _PROTO.write({**head, "outputs": entries, "raw_output_contents": raw}, "Response")


def _lists_tensors(entries: Any) -> bool:
    first = entries[0] if type(entries) is list and entries else None
    if type(first) is not dict:
        return False
    # The key "name" is not enough, since a table's record may have a column of that name.
    is_like_one = first.keys() <= _TENSOR_KEYS or "shape" in first or "data" in first
    return type(first.get("datatype")) is str or (type(first.get("name")) is str and is_like_one)


def _context_of(document: dict[str, Any]) -> _Context:
    outputs = document.get("outputs") if "inputs" in document else None
    wanted, classes = [], []
    for output in outputs if type(outputs) is list else ():
        if type(output) is not dict or type(name := output.get("name")) is not str:
            continue
        wanted.append(name)
        has_parameters = type(output.get("parameters")) is dict
        count = parameter(output, "classification", "an output") if has_parameters else None
        if count is not None and (type(count) is not int or count < 0):
            raise DecodeError(
                f"classification of output {show(name)} must be a number of classes, found {show(count)}"
            )
        if count:
            classes.append((name, count))
    is_raw = bool(_raw_contents(document))
    return _Context(document.get("id"), document.get("model_name"), is_raw, tuple(wanted), tuple(classes))


def _raw_contents(document: dict[str, Any]) -> Any:
    return document.get("raw_input_contents") or document.get("rawInputContents")


def _raw_parts(document: dict[str, Any], entries: list[dict[str, Any]], binary: bytes) -> list[Any]:
    """Returns each input's raw bytes, or None for an input that lists its values."""
    if not (raw := _raw_contents(document)):
        return _split_binary_data(entries, memoryview(binary))
    what = "raw_input_contents"
    if len(expect(raw, list, what)) != len(entries):
        raise DecodeError(f"expected {what} for each of the {len(entries)} inputs, got {len(raw)}")
    if binary.strip() or any(entry.get("contents") or entry.get("data") for entry in entries):
        raise DecodeError(f"expected either {what} or values in each input, got both")
    return [bytes_field(each, f"each of {what}") for each in raw]


def _split_binary_data(entries: list[dict[str, Any]], rest: memoryview) -> list[memoryview | None]:
    """Shares out the bytes that follow the JSON among the inputs, by the sizes that they declare."""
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
    """Whether the model takes that tensor as a vector. A table model does if one tensor has all its columns."""
    if spec := specs_for(names, options).get(name):
        return len(spec.shape) == 1 and spec.shape != (1,)
    return options.cells is Cells.AS_THEY_ARE and len(names) == 1 < len(options.inputs or ())


def _reply_outputs(outputs: dict[str, np.ndarray], context: _Context) -> dict[str, np.ndarray]:
    if not outputs:
        return outputs
    picked = _wanted_outputs(outputs, context.wanted)
    return picked | {name: _top_classes(picked[name], count, name) for name, count in context.classes}


def _wanted_outputs(outputs: dict[str, np.ndarray], wanted: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Matches the outputs to the request's names: by name, or by order where no name matches."""
    if is_unnamed(outputs) and not set(wanted) & set(outputs):
        outputs = {f"output{name}": each for name, each in outputs.items()}
    if set(wanted) <= set(outputs):
        return {name: outputs[name] for name in wanted or outputs}
    if len(set(wanted)) == len(wanted) == len(outputs) and not set(wanted) & set(outputs):
        return dict(zip(wanted, outputs.values(), strict=True))
    raise InputError(f"the request asks for outputs {show(list(wanted))}; the model has {list(outputs)}")


def _top_classes(scores: np.ndarray, count: int, name: str) -> np.ndarray:
    """Writes each instance's best classes as Triton does, such as ``"3.300000:1"`` for the score at index 1."""
    if scores.dtype.kind not in "iuf":
        raise InputError(
            f"classification needs scores, but output {name!r} holds {show(scores.ravel().tolist())}"
        )
    rows, is_float = scores.reshape(len(scores), -1), scores.dtype.kind == "f"
    # Integers are reversed with ~, since negating them could overflow.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, best, 1).flat, best.flat, strict=True)
    return objects([("%f:%d" if is_float else "%d:%d") % pair for pair in pairs], best.shape)
