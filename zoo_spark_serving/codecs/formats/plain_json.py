"""``json``: bare nested lists, or an object of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base import Answer, DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import Budget, bare_request
from ..templates.json import JsonTemplate
from ..wire import json_text
from ..wire.json_tensors import named_tensors, widened, writable
from ..writing import by_output, instances_of, is_single
from .base import JsonCodec


class PlainJsonCodec(JsonCodec):
    name = "json"
    template = JsonTemplate

    def read(self, document: Any, options: DecodeOptions) -> Request:
        budget = Budget(options.limits)
        request = settle(Request([named_tensors(document, budget)]), options, budget)
        return bare_request(request.instances[0], Layout.BARE, options, untyped=True)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump(writable(widened(tensors))).decode()

    def reply(self, answer: Answer) -> bytes:
        return json_reply(answer)


def json_reply(answer: Answer) -> bytes:
    """The outputs laid out like a ``json`` request."""
    if answer.error is not None:
        return error_reply(answer)
    instances = instances_of(answer)
    if not instances:
        return b"[]"
    return json_text.dump(writable(instances[0] if is_single(answer) else by_output(instances)))


def error_reply(answer: Answer) -> bytes:
    return json_text.dump({"error": answer.error})
