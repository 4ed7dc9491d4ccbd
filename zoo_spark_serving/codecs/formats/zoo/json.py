"""``zoo-json``: Analytics Zoo's ``{"instances": [{name: value}]}``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....core.errors import DecodeError
from ...base import Answer, Codec, DecodeOptions, Request
from ...contents import is_image, settle
from ...reading import Budget, show
from ...templates.json import JsonTemplate
from ...wire import json_text
from ...wire.json_tensors import expect, is_b64, is_sparse, widened
from ...writing import instances_of
from ..base import JsonCodec, error_reply
from ..tf_serving import check_signature_name, read_rows, rows_reply
from .result import result_text


@dataclass(frozen=True)
class ZooJsonCodec(JsonCodec):
    guessed: bool = False
    """Picked by ``auto``. The sender may then be a TF Serving client, which shares this envelope."""

    name = "zoo-json"
    gives_order = True
    template = JsonTemplate

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        rows = document.get("instances")
        if "inputs" in document or "signature_name" in document or type(rows) is not list or not rows:
            return None
        return _GUESSED if (type(rows[0]) is dict and not is_b64(rows[0])) or is_image(rows[0]) else None

    def recognise_broken(self, text: bytes) -> Codec | None:
        return _GUESSED if re.search(rb'"instances"\s*:', text) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        if "instances" not in expect(document, dict, "a Zoo JSON request"):
            raise DecodeError(f"a Zoo JSON request needs 'instances', found keys {show(list(document))}")
        budget = Budget(options.limits, options.cells)
        check_signature_name(document)
        request = read_rows(document["instances"], "instances", options, budget)
        request.context = self.guessed and _only_zoo_writes(document["instances"])
        return settle(request, options, budget)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump({"instances": [widened(tensors)]}).decode()

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return error_reply(answer)
        if self.guessed and answer.context is not True:
            return rows_reply(answer)
        values = [json_text.dump({"value": result_text(each)}).decode() for each in instances_of(answer)]
        return json_text.dump({"predictions": values})


_GUESSED = ZooJsonCodec(guessed=True)


def _only_zoo_writes(instances: list[Any]) -> bool:
    first = instances[0] if instances else None
    return type(first) is dict and any(is_sparse(value) or is_image(value) for value in first.values())
