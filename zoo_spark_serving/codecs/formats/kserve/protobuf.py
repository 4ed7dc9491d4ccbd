"""``kserve-protobuf``: gRPC's ModelInferRequest, answered with a ModelInferResponse."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....core.tensors import BYTES
from ...base import Answer, Codec, DecodeOptions, Request
from ...wire.protobuf import ProtoField, ProtoReader, Schema, map_field, serialize, unwrapped
from ...writing import Arrays, instances_of, little_endian, stacked
from ..base import Format, Sighting
from .json import KServeCodec
from .outputs import Asked
from .tensors import CONTENTS, DATATYPES, DTYPES

_PARAMETER = {
    number: ProtoField(f"{kind}_param", kind)
    for number, kind in enumerate(("bool", "int64", "string", "double", "uint64"), 1)
}
_PARAMETERS = map_field("parameters", _PARAMETER)
_CONTENT_KINDS = {
    "bool": "bool", "int": "int32", "int64": "int64", "uint": "uint32", "uint64": "uint64", "fp32": "float",
    "fp64": "double", "bytes": "bytes",
}  # fmt: skip
_CONTENTS = {
    number: ProtoField(f"{name}_contents", kind, repeated=True)
    for number, (name, kind) in enumerate(_CONTENT_KINDS.items(), 1)
}
_TENSOR: Schema = {
    1: ProtoField("name", "string"),
    2: ProtoField("datatype", "string"),
    3: ProtoField("shape", "int64", repeated=True),
    4: _PARAMETERS,
    5: ProtoField("contents", _CONTENTS),
}
_HEAD: Schema = {
    1: ProtoField("model_name", "string"),
    2: ProtoField("model_version", "string"),
    3: ProtoField("id", "string"),
    4: _PARAMETERS,
}
_REQUEST: Schema = {
    **_HEAD,
    5: ProtoField("inputs", _TENSOR, repeated=True),
    6: ProtoField("outputs", {1: ProtoField("name", "string"), 2: _PARAMETERS}, repeated=True),
    7: ProtoField("raw_input_contents", "bytes", repeated=True),
}
_RESPONSE: Schema = {
    **_HEAD,
    5: ProtoField("outputs", _TENSOR, repeated=True),
    6: ProtoField("raw_output_contents", "bytes", repeated=True),
}
_WHAT = "KServe ModelInferRequest"
_FIRST_BYTES = tuple(bytes([8 * number + 2]) for number in range(1, 6))
_A_DATATYPE = re.compile(
    b"|".join(b"\x12" + re.escape(bytes([len(name)])) + name.encode() for name in DTYPES)
)


class KServeProtobufCodec(Format):
    name = "kserve-protobuf"
    encodes_a_batch = True

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        """Protobuf has no magic number, but every input has a field that spells out its datatype."""
        may_be = seen.head.startswith(_FIRST_BYTES) and seen.takes != BYTES
        return self if may_be and _A_DATATYPE.search(seen.whole()) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        document = ProtoReader(options.limits, _WHAT).message(unwrapped(payload), _REQUEST)
        inputs = [{"name": "", "shape": [], "contents": {}, **each} for each in document.get("inputs", [])]
        return KServeCodec().read({**document, "inputs": inputs}, options)

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return Asked.by(ProtoReader(options.limits, _WHAT).message(unwrapped(payload), _HEAD))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        entries, raw = _entries(tensors, is_raw=True)
        return serialize({"model_name": "model", "inputs": entries, "raw_input_contents": raw}, _REQUEST)

    def reply(self, answer: Answer) -> bytes:
        """gRPC carries an error beside the message. Here it is a parameter of one without outputs."""
        asked = answer.context if isinstance(answer.context, Asked) else Asked()
        head = {
            "model_name": asked.model_name or "model",
            "model_version": answer.model_version or "",
            "id": asked.id or "",
        }
        if answer.error is not None:
            return serialize({**head, "parameters": {"error": {"string_param": answer.error}}}, _RESPONSE)
        entries, raw = _entries(asked.pick(stacked(instances_of(answer))), asked.is_raw)
        return serialize({**head, "outputs": entries, "raw_output_contents": raw}, _RESPONSE)


def _entries(tensors: Arrays, is_raw: bool) -> tuple[list[dict[str, Any]], list[bytes]]:
    """All tensors are raw or none is, and float16 can only be raw."""
    entries = [
        {"name": name, "datatype": DATATYPES[t.dtype.name], "shape": t.shape} for name, t in tensors.items()
    ]
    if is_raw or any(tensor.dtype.name not in CONTENTS for tensor in tensors.values()):
        return entries, list(map(_raw, tensors.values()))
    contents = (
        {CONTENTS[t.dtype.name]: _as_bytes(t) if t.dtype == object else t.ravel()} for t in tensors.values()
    )
    return [{**entry, "contents": each} for entry, each in zip(entries, contents, strict=True)], []


def _raw(tensor: np.ndarray) -> bytes:
    if tensor.dtype != object:
        return little_endian(tensor)
    return b"".join(len(item).to_bytes(4, "little") + item for item in _as_bytes(tensor))


def _as_bytes(tensor: np.ndarray) -> list[bytes]:
    return [item.encode() if isinstance(item, str) else item for item in tensor.flat]
