"""The base of the binary formats that DJL serves: NDList, npy, npz and safetensors."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core.errors import DecodeError
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import Budget, bare_request
from ..wire import b64, json_text
from ..wire.explain import looks_like
from ..writing import bare_outputs
from .base import Format, Sighting


class TensorListCodec(Format):
    title: str

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        return self if self.starts_like(seen.head) else None

    def starts_like(self, data: bytes) -> bool:
        """Whether the first bytes are this format's."""
        raise NotImplementedError

    def read(self, data: bytes, budget: Budget) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        raise NotImplementedError

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        data, budget = b64.unwrap(payload, self.starts_like), Budget(options.limits)
        if not self.starts_like(data):
            raise DecodeError(f"not {self.title}: the payload is {looks_like(payload)}")
        request = settle(Request([dict(self.read(data, budget))]), options, budget, strings_are_text=True)
        return bare_request(request.instances[0], Layout.TENSOR_LIST, options)

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:  # These formats cannot hold an error; DJL Serving sends this JSON.
            return json_text.dump({"code": 400, "type": "BadRequestException", "message": answer.error})
        return self.write_outputs(bare_outputs(answer))

    def write_outputs(self, outputs: dict[str, np.ndarray]) -> bytes:
        return self.encode(outputs)
