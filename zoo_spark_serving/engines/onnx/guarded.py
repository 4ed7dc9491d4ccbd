"""An exported graph that hands a batch back to eager torch wherever the two could differ."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...core.tensors import Tensors
from ...models.base import ModelInfo, Placement, Predict
from ...models.blame import is_out_of_memory
from ...models.kinds.onnx import OnnxModel
from ...models.kinds.openvino import OpenVinoModel
from ...models.loaded import failing_the_job, load_model
from ...models.outputs import map_leaves
from ...models.pickling.pickled import unpickle
from ..comparing import HandedBack, is_finite

LARGEST_ORDINARY = 2.0**50
"""Above a timestamp in milliseconds, and small enough for a sum of squares to fit in float32."""

_GUARD_NAMES = {
    "math": math,
    "torch": SimpleNamespace(
        sym_min=min, sym_max=max, sym_float=float, sym_int=int, sym_not=operator.not_, _sym_sqrt=math.sqrt
    ),
}


@dataclass(frozen=True)
class Span:
    """The rows that the graph takes for one input, by the magnitude of their largest value."""

    low: float = 0
    high: float = math.inf
    least: float = -math.inf
    most: float = math.inf
    """These two bound the values themselves, with their signs."""
    spread: float = math.inf
    """How many times larger than its batch's median a row of floats may be."""

    def __and__(self, other: Span) -> Span:
        ends = zip((max, min, max, min, min), astuple(self), astuple(other), strict=True)
        return Span(*(narrower(one, two) for narrower, one, two in ends))

    def covers(self, tensor: Any) -> bool:
        """Never NaN or infinity, which ONNX Runtime may drop, nor negative integers, which it may wrap."""
        if tensor.dtype.kind == "b" or not tensor.size:
            return True
        is_float = tensor.dtype.kind == "f"
        high = min(self.high, LARGEST_ORDINARY) if is_float else self.high
        least, most = max(-high if is_float else 0, self.least), min(high, self.most)
        if not (tensor.max().item() <= most and tensor.min().item() >= least):
            return False
        if not self.low and (self.spread == math.inf or not is_float):
            return True
        sizes = np.abs(tensor).reshape(len(tensor), -1).max(axis=1).astype(float)
        return sizes.min() >= self.low and sizes.max() / self.spread <= np.quantile(
            sizes, 0.5, method="lower"
        )


@dataclass(frozen=True)
class GuardedOnnx:
    graph: OnnxModel | OpenVinoModel
    """Its last output says whether the checks inside it held."""
    eager: np.ndarray
    """The torch recipe, still pickled, so that a worker imports torch only if a batch needs it."""
    info: ModelInfo
    conditions: tuple[str, ...]
    """Expressions over the input shapes. They come from torch's exporter, never from a row."""
    input_names: tuple[str, ...]
    """The batch's names, in the graph's order."""
    outputs: Any
    """The module's nest of dicts and tuples, holding positions in the graph's outputs."""
    gpu_goes_to_torch: bool = False
    values_set_sizes: bool = False
    """As in ``arange(lengths.max())``, where a huge value would take all the memory."""
    spans: dict[str, Span] = field(default_factory=dict)
    """For the inputs on which the graph agrees with torch only over part of the range."""
    digest: str = ""
    """Of all that the graph was made from."""

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        eager = functools.cache(lambda: self.load_eager(placement))
        if placement.device != "cpu" and self.gpu_goes_to_torch:  # the engines were timed on a CPU
            return eager()
        graph = self.load_graph(placement)

        def predict(batch: Tensors) -> Any:
            try:
                return graph(batch)
            except HandedBack:
                pass  # Not in here, or torch's verdict on a bad row would carry this as its context.
            return eager()(batch)

        return predict

    def load_eager(self, placement: Placement) -> Predict:
        with failing_the_job("the model"):
            return load_model(unpickle(self.eager), placement)

    def load_graph(self, placement: Placement) -> Predict:
        """The graph by itself, which raises ``HandedBack`` for a batch that torch must take."""
        graph, was_exported_for = self.graph.load(placement), self._shape_test()
        spans = [self.spans.get(name, Span()) for name in self.input_names]

        def predict(batch: Tensors) -> Any:
            tensors = [batch[name] for name in self.input_names]
            if not was_exported_for(tuple(tensor.shape for tensor in tensors)):
                raise HandedBack("the export does not cover their shapes")
            if not all(map(Span.covers, spans, tensors)):
                raise HandedBack("they hold NaN, negative integers or extreme values")
            flat = _trusted_outputs(graph, self.graph.info.input_names, tensors)
            return map_leaves(flat.__getitem__, self.outputs)

        return predict

    def _shape_test(self) -> Callable[[Any], bool]:
        @functools.lru_cache(4096)
        def holds(shapes: tuple[tuple[int, ...], ...]) -> bool:
            try:
                return all(eval(code, {"shapes": shapes, **_GUARD_NAMES}) for code in self.conditions)
            except Exception:
                return False

        return holds


def _trusted_outputs(graph: Predict, names: tuple[str, ...], tensors: list[Any]) -> list[np.ndarray]:
    try:
        *outputs, checks_held = graph(dict(zip(names, tensors, strict=True))).values()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise HandedBack(f"the engine raised {error}") from None
    if not checks_held:
        raise HandedBack("an operator gets values on which ONNX Runtime and torch differ")
    if not all(map(is_finite, outputs)):
        raise HandedBack("the outputs hold NaN or infinity")
    return outputs
