"""Trying a graph on ever larger and ever smaller values, to learn how far it agrees with torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...checks.probes import resized
from ...core.tensors import Tensors
from ...models.kinds.torch.exporting import values_up_to
from ..comparing import TOLERANCE, Comparison, EnginePair, deviation
from .guarded import LARGEST_ORDINARY, Span

_LARGER = (1.0, 8.0, 64.0, 2.0**9, 2.0**13, 2.0**17, 2.0**23, 2.0**31, LARGEST_ORDINARY)
_SMALLER = (2.0**-4, 2.0**-10, 2.0**-20, 2.0**-40, 0.0)
# Integers pass what float32, int32 and float64 hold exactly.
_LARGER_INTEGERS = (1, 3, 9, 2**8, 2**14, 2**24, 2**31 - 1, 2**33, 2**53, 2**63 - 1)
_MOST_ROWS = 64
_LARGEST_SIZE = 2**9


def agreeing_spans(pair: EnginePair, usual: Sequence[Comparison], values_set_sizes: bool) -> dict[str, Span]:
    """For each input that needs one. ``usual`` are batches on which the engines agree.

    Rounding alone can part them far out, as in ``sin(1e6 * x)``, so that is no reason to give the graph up.
    """
    first: Any = usual[0].batch
    rows = len(next(iter(first.values())))
    batch = resized(first, min(max(rows // 2, 2), _MOST_ROWS))
    top = _LARGEST_SIZE if values_set_sizes else math.inf
    spans = {name: _Ladder(pair, batch, name, usual, top).span() for name in batch}
    return {name: span for name, span in spans.items() if span != Span()}


@dataclass(frozen=True)
class _Ladder:
    """Changes one input, and keeps the others as they are: ids that are refused would hide the rest."""

    pair: EnginePair
    batch: dict[str, Any]
    name: str
    usual: Sequence[Comparison]
    top: float

    def span(self) -> Span:
        tensor = self.batch[self.name]
        if tensor.dtype.kind in "iu":
            return Span(0, self._highest(_LARGER_INTEGERS))
        if tensor.dtype.kind != "f":
            return Span()
        # Ties, zeros and halves, which random values never hit.
        if not self._agrees(2, self.usual, step=0.5):
            raise ValueError(f"its outputs disagree where {self.name!r} holds round numbers")
        return Span(self._lowest(), self._highest(_LARGER))

    def _highest(self, sizes: Sequence[float]) -> float:
        for position, size in enumerate(size for size in sizes if size <= self.top):
            if not self._agrees(size, self.usual):
                if not position:
                    raise ValueError(f"its outputs disagree where {self.name!r} holds values up to {size:g}")
                return sizes[position - 1]
        return math.inf

    def _lowest(self) -> float:
        for last, size in zip((1.0, *_SMALLER), _SMALLER, strict=False):
            if not self._agrees(size, like=()):
                return last / 2  # the largest value of a row that was tried is seldom less
        return 0

    def _agrees(self, size: float, like: Sequence[Comparison], step: float = 0) -> bool:
        """A batch that is handed back agrees. It is tried again without signs, for the sake of ``log(x)``."""
        values = values_up_to(size, self.batch[self.name])
        values = np.round(values / step) * step if step else values
        for tensor in (values, np.abs(values)) if values.dtype.kind == "f" else (values,):
            batch: Tensors = {**self.batch, self.name: tensor}
            if comparisons := self.pair.compare_taken([batch]):
                return deviation(comparisons, like) <= TOLERANCE
        return True
