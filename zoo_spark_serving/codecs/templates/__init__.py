"""Decoding many rows at once.

Rows from one producer differ only in their numbers. A template is learnt from a row that its codec has read,
and takes the rows that are the same everywhere else. Every other row, and every doubtful one, is left to the
codec, so the result is the codec's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ...core.tensors import Tensors
from ..base import Codec, DecodeOptions, Layout, Request, is_built_in
from .byte_rows import ByteRows

_LARGEST_PAYLOAD = 2**20  # beyond this the cost per row no longer matters


class Template(Protocol):
    layout: Layout
    matched: int

    @classmethod
    def learn(
        cls,
        payload: bytes,
        tensors: dict[str, np.ndarray],
        request: Request,
        codec: Codec,
        options: DecodeOptions,
    ) -> Template | None:
        """From one payload, with its tensors and how they were read."""

    def match(self, rows: ByteRows) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Positions of matching rows, with their tensors stacked on axis 0."""


def learn_template(
    payload: bytes | str, codec: Codec, request: Request, options: DecodeOptions
) -> Template | None:
    if not isinstance(payload, bytes) or len(payload) > _LARGEST_PAYLOAD or len(request.instances) != 1:
        return None
    tensors = {name: t for name, t in request.instances[0].items() if isinstance(t, np.ndarray)}
    if not tensors or len(tensors) < len(request.instances[0]) or not is_built_in(codec):
        return None
    if not all(tensor.size and tensor.dtype.kind in "iuf" for tensor in tensors.values()):
        return None
    kind: type[Template] | None = getattr(codec, "template", None)
    return kind.learn(payload, tensors, request, codec, options) if kind else None
