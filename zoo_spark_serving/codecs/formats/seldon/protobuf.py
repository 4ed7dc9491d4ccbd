"""``seldon-protobuf``: the SeldonMessage as gRPC and Seldon's Kafka mode carry it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....core.errors import DecodeError
from ....core.tensors import BYTES, STRING
from ...base import Answer, Codec, DecodeOptions, Request
from ...wire import tensor_proto
from ...wire.protobuf import ProtoField, ProtoReader, Schema, map_field, serialize, unwrapped
from ..base import Format, Sighting
from .json import DATA_KINDS, OTHER_PAYLOADS, SeldonCodec, context_of

_STATUS: Schema = {
    1: ProtoField("code", "int32"),
    2: ProtoField("info", "string"),
    3: ProtoField("reason", "string"),
    4: ProtoField("status", "int32", enum={0: "SUCCESS", 1: "FAILURE"}),
}
_META: Schema = {
    1: ProtoField("puid", "string"),
    2: map_field("tags", "Value"),
    3: map_field("routing", "int32"),
    4: map_field("requestPath", "string"),
    5: ProtoField("metrics", "unread", repeated=True),
}
_TENSOR = {1: ProtoField("shape", "int32", repeated=True), 2: ProtoField("values", "double", repeated=True)}
_DATA: Schema = {
    1: ProtoField("names", "string", repeated=True),
    2: ProtoField("tensor", _TENSOR),
    3: ProtoField("ndarray", "ListValue"),
    4: ProtoField("tftensor", tensor_proto.SCHEMA),
}
_HEAD: Schema = {1: ProtoField("status", _STATUS), 2: ProtoField("meta", _META)}
_MESSAGE: Schema = {
    **_HEAD,
    3: ProtoField("data", _DATA),
    4: ProtoField("binData", "bytes"),
    5: ProtoField("strData", "string"),
    6: ProtoField("jsonData", "Value"),
}
_OUTLINE: Schema = {
    **_HEAD,
    3: ProtoField("data", {number: field._replace(kind="unread") for number, field in _DATA.items()}),
    **{number: _MESSAGE[number]._replace(kind="unread") for number in (4, 5, 6)},
}
"""The message without a look inside its payload."""
_WHAT = "SeldonMessage"
FIRST_BYTES = (b"\x0a", b"\x12", b"\x1a")
"""Of status, meta and data. The other fields' tags are printable, so a text could start with them."""
_ONLY_STR_DATA = re.compile(rb"\*(?:[^\t\n\r -\xff]|[\x80-\xff]+[\x01-\x7f])")
"""The tag of ``strData``, and then a length that no text would have in that place."""


class SeldonProtobufCodec(Format):
    name = "seldon-protobuf"
    encodes_a_batch = True

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        """Protobuf has no magic number, so every field must be Seldon's, and they must fill the payload."""
        is_only_text = seen.takes == STRING and seen.head.startswith(b"*")
        if not (seen.head.startswith(FIRST_BYTES) or is_only_text) or seen.takes == BYTES:
            return None
        try:
            message = ProtoReader(seen.options.limits, _WHAT, strict=True).message(seen.whole(), _OUTLINE)
        except DecodeError:
            return None
        payloads = {*message, *message.get("data", ())} & {*DATA_KINDS, *OTHER_PAYLOADS}
        if is_only_text and len(payloads) == 1 and not _ONLY_STR_DATA.match(seen.head):
            raise DecodeError(
                'this is both a text and a SeldonMessage with strData; pass format="text" or format="seldon-protobuf"'
            )
        return self if len(payloads) == 1 else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        return SeldonCodec().read(
            ProtoReader(options.limits, _WHAT).message(unwrapped(payload), _MESSAGE), options
        )

    def context(self, payload: bytes, options: DecodeOptions) -> Any:
        return context_of(ProtoReader(options.limits, _WHAT).message(unwrapped(payload), _HEAD))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        """The empty ``meta`` lets ``auto`` know the message whatever its payload."""
        return serialize({"meta": {}, **json.loads(SeldonCodec().encode(tensors))}, _MESSAGE)

    def reply(self, answer: Answer) -> bytes:
        return serialize(json.loads(SeldonCodec().reply(answer)), _MESSAGE)
