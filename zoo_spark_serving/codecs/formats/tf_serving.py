"""``tf-serving``: TensorFlow Serving's REST requests, by row or by column."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.errors import DecodeError
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import Budget, show
from ..templates.json import JsonTemplate
from ..wire import json_text
from ..wire.json_tables import lists_records, read_table, records_of_frames, rows_of_records, unnamed_row
from ..wire.json_tensors import expect, named_tensors, widened, writable
from ..writing import by_output, holds_bytes, instances_of, map_objects
from .base import JsonCodec, error_reply
from .mlflow import check_no_params

_ROWS = ("instances", "predictions")
_BY_COLUMN = "columns"
_DEFAULT_SIGNATURE = "serving_default"


class TfServingCodec(JsonCodec):
    name = "tf-serving"
    template = JsonTemplate

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        return self if "instances" in document or "inputs" in document else None

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        is_answer = "outputs" in document or type(document.get("predictions")) is list
        return self if len(document) == 1 and (is_answer or type(document.get("error")) is str) else None

    def recognise_broken(self, text: bytes) -> Codec | None:
        return self if re.search(rb'"(inputs|signature_name)"\s*:', text) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        key = _payload_key(expect(document, dict, "a TF Serving request"))
        budget = Budget(options.limits, options.cells)
        check_signature_name(document)
        check_no_params(document)
        if key in _ROWS:
            request = read_rows(document[key], key, options, budget)
        elif key == "inputs" and lists_records(document[key]):  # KServe's V1 protocol, and MLflow
            records = records_of_frames(document[key], repr(key), options)
            request = read_table(*rows_of_records(records, repr(key), options), options, budget)
        else:
            tensors = named_tensors(document[key], budget)
            # {"inputs": "some text"} has no axis to hold a batch.
            layout = Layout.BATCHED if any(each.ndim for each in tensors.values()) else Layout.INSTANCES
            request = Request([tensors], layout, untyped=True, context=_BY_COLUMN)
        return settle(request, options, budget, strings_are_text=True)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump({"instances": [writable(widened(tensors))]}).decode()

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return error_reply(answer)
        if answer.context != _BY_COLUMN:
            return rows_reply(answer)
        columns = by_output([_with_bytes(each) for each in instances_of(answer, holds_nulls=True)])
        return json_text.dump({"outputs": _value_or_object(columns) if columns else []})


def check_signature_name(document: dict[str, Any]) -> None:
    """Another signature is another function, so the default's answer would be the wrong one."""
    if (name := document.get("signature_name")) not in (None, "", _DEFAULT_SIGNATURE):
        raise DecodeError(
            f"signature_name: expected {_DEFAULT_SIGNATURE!r}, got {show(name)}. A Scorer calls one method "
            "for all rows; choose it with zs.Model(..., method=...), and leave the name out"
        )


def read_rows(rows: Any, key: str, options: DecodeOptions, budget: Budget) -> Request:
    instances = []
    for position, row in enumerate(expect(rows, list, repr(key))[: options.most_instances]):
        try:
            instances.append(unnamed_row(row, options, budget))
        except DecodeError as error:
            raise DecodeError(f"instance {position}: {error}" if len(rows) > 1 else str(error)) from None
    return Request(instances, untyped=True, left_out=len(rows) - len(instances))


def rows_reply(answer: Answer) -> bytes:
    return json_text.dump(
        {
            "predictions": [
                _value_or_object(_with_bytes(each)) for each in instances_of(answer, holds_nulls=True)
            ]
        }
    )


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
    """Strings in an output named ``*_bytes`` are written as base64."""
    return {
        name: map_objects(each, str.encode) if name.endswith("_bytes") and not holds_bytes(each) else each
        for name, each in outputs.items()
    }
