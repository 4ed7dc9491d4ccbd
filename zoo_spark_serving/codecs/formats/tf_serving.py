"""``tf-serving`` and ``zoo-json``: the JSON requests of TensorFlow Serving and of Analytics Zoo.

Both list their rows under ``instances``, but they answer differently. TF Serving also takes columns under ``inputs``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import DecodeError
from ..base import Answer, Codec, DecodeOptions, Request
from ..contents import is_image, resolve_contents
from ..reading import Budget, batch_layout, show
from ..templates.json import JsonTemplate
from ..wire import json_text
from ..wire.json_tables import lists_records, read_table, records_of_frames, rows_of_records
from ..wire.json_tensors import expect, is_b64, is_sparse, named_tensors, widened, writable
from ..writing import Arrays, by_output, holds_bytes, instances_of, map_objects
from .base import JsonCodec, error_reply
from .mlflow import check_no_params
from .zoo_result import result_text

_BY_COLUMN = (
    "columns"  # As a request's ``context``, this notes that it used ``inputs``, and so needs ``outputs``.
)
_DEFAULT_SIGNATURE = "serving_default"


class TfServingCodec(JsonCodec):
    name = "tf-serving"
    own_keys = rb'"(inputs|signature_name)"\s*:'
    template = JsonTemplate

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        return self if "instances" in document or "inputs" in document else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        is_answer = "outputs" in document or type(document.get("predictions")) is list
        return self if len(document) == 1 and (is_answer or type(document.get("error")) is str) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        key = _payload_key(expect(document, dict, "a TF Serving request"))
        budget = Budget(options.limits, options.cells)
        _check_signature_name(document)
        check_no_params(document)
        if key in ("instances", "predictions"):
            request = read_table([], expect(document[key], list, repr(key)), options, budget, "instance")
        elif key == "inputs" and lists_records(document[key]):  # KServe V1 and MLflow clients send this.
            records = records_of_frames(document[key], repr(key), options)
            request = read_table(*rows_of_records(records, repr(key), options), options, budget)
        else:
            tensors = named_tensors(document[key], budget)
            request = Request([tensors], batch_layout(tensors), untyped=True, context=_BY_COLUMN)
        return resolve_contents(request, options, budget, strings_are_text=True)

    def encode(self, tensors: Arrays) -> str:
        return json_text.dump({"instances": [writable(widened(tensors))]}).decode()

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return error_reply(answer)
        if answer.context != _BY_COLUMN:
            return _rows_reply(answer)
        columns = by_output([_with_bytes(each) for each in instances_of(answer, holds_nulls=True)])
        return json_text.dump({"outputs": _value_or_object(columns) if columns else []})


@dataclass(frozen=True)
class ZooJsonCodec(JsonCodec):
    guessed: bool = False
    """Whether ``auto`` chose this codec. The reply is then TF Serving's, unless only Zoo sends such a request."""

    name = "zoo-json"
    own_keys = rb'"instances"\s*:'
    gives_order = True
    template = JsonTemplate

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        rows = document.get("instances")
        if "inputs" in document or "signature_name" in document or type(rows) is not list or not rows:
            return None
        return _GUESSED if (type(rows[0]) is dict and not is_b64(rows[0])) or is_image(rows[0]) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        if "instances" not in expect(document, dict, "a Zoo JSON request"):
            raise DecodeError(f"a Zoo JSON request needs 'instances', found keys {show(list(document))}")
        budget = Budget(options.limits, options.cells)
        _check_signature_name(document)
        rows = expect(document["instances"], list, "'instances'")
        request = read_table([], rows, options, budget, "instance")
        request.context = self.guessed and _only_zoo_writes(rows)
        return resolve_contents(request, options, budget)

    def encode(self, tensors: Arrays) -> str:
        return json_text.dump({"instances": [widened(tensors)]}).decode()

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return error_reply(answer)
        if self.guessed and answer.context is not True:
            return _rows_reply(answer)
        values = [json_text.dump({"value": result_text(each)}).decode() for each in instances_of(answer)]
        return json_text.dump({"predictions": values})


_GUESSED = ZooJsonCodec(guessed=True)


def _only_zoo_writes(instances: list[Any]) -> bool:
    first = instances[0] if instances else None
    return type(first) is dict and any(is_sparse(value) or is_image(value) for value in first.values())


def _check_signature_name(document: dict[str, Any]) -> None:
    """Another signature names another function of the model, so our answer would be the wrong one."""
    if (name := document.get("signature_name")) not in (None, "", _DEFAULT_SIGNATURE):
        raise DecodeError(
            f"signature_name: expected {_DEFAULT_SIGNATURE!r}, got {show(name)}. A Scorer calls one method "
            "for all rows; choose it with zs.Model(..., method=...), and leave the name out"
        )


def _rows_reply(answer: Answer) -> bytes:
    rows = instances_of(answer, holds_nulls=True)
    return json_text.dump({"predictions": [_value_or_object(_with_bytes(row)) for row in rows]})


def _payload_key(document: dict[str, Any]) -> str:
    if "instances" in document and "inputs" in document:
        raise DecodeError("both 'instances' and 'inputs' are present; a request has one of them")
    for key in ("instances", "inputs", "predictions", "outputs"):
        if key in document:
            return key
    if "error" in document:
        raise DecodeError(f"payload is an error reply: {str(document['error'])[:300]}")
    raise DecodeError(
        f"a TF Serving request needs 'instances' or 'inputs', found keys {show(list(document))}"
    )


def _value_or_object(outputs: Mapping[str, Any]) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _with_bytes(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """TF Serving writes an output named ``*_bytes`` as base64, so its strings become bytes."""
    return {
        name: map_objects(each, str.encode) if name.endswith("_bytes") and not holds_bytes(each) else each
        for name, each in outputs.items()
    }
