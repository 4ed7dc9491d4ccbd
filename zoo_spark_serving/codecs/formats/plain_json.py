"""``json``: bare nested lists, or an object of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base import DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import Budget, bare_request
from ..templates.json import JsonTemplate
from ..wire import json_text
from ..wire.json_tensors import named_tensors, widened, writable
from .base import JsonCodec


class PlainJsonCodec(JsonCodec):
    name = "json"
    template = JsonTemplate

    def read(self, document: Any, options: DecodeOptions) -> Request:
        budget = Budget(options.limits, options.cells)
        request = settle(Request([named_tensors(document, budget)]), options, budget)
        return bare_request(request.instances[0], Layout.BARE, options, untyped=True)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
        return json_text.dump(writable(widened(tensors))).decode()
