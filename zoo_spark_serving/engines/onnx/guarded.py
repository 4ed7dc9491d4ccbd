"""The recipe that workers load for an exported model. It gives a batch to eager torch wherever the two could differ."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...core.tensors import Tensors
from ...models.base import ModelInfo, Placement, Predict
from ...models.blame import is_out_of_memory
from ...models.calling import map_leaves
from ...models.kinds.onnx import OnnxModel
from ...models.kinds.openvino import OpenVinoModel
from ...models.loaded import LoadedModel, failing_the_job, load_model
from ...models.pickling import unpickle
from ..comparing import HandedBack, is_finite

LARGEST_ORDINARY = 2.0**50
"""An input with a larger float goes to torch. A time in milliseconds is smaller, and sums of squares fit float32."""

_ONE_THREAD = Placement(threads=1)
_CONDITION_NAMES = {
    "math": math,
    "torch": SimpleNamespace(
        sym_min=min, sym_max=max, sym_float=float, sym_int=int, sym_not=operator.not_, _sym_sqrt=math.sqrt
    ),
}
"""What the conditions on shapes may call. A worker must be able to test them without importing torch."""


@dataclass(frozen=True)
class ValueRange:
    """The values of one input that the graph may be given. A row's size is the largest magnitude in it."""

    low: float = 0
    high: float = math.inf
    """Every row's size must lie between ``low`` and ``high``."""
    least: float = -math.inf
    most: float = math.inf
    """Every value, with its sign, must lie between ``least`` and ``most``."""
    spread: float = math.inf
    """No row of floats may be more than this many times the size of its batch's median row."""

    def covers(self, tensor: Any) -> bool:
        """Whether the graph may be given this tensor.

        No range covers NaN or infinity, which ONNX Runtime may drop. Nor does any cover negative integers, which it may
        wrap around.
        """
        if tensor.dtype.kind == "b" or not tensor.size:
            return True
        is_float = tensor.dtype.kind == "f"
        high = min(self.high, LARGEST_ORDINARY) if is_float else self.high
        least, most = max(-high if is_float else 0, self.least), min(high, self.most)
        if not (tensor.max().item() <= most and tensor.min().item() >= least):
            return False
        if not self.low and (self.spread == math.inf or not is_float):
            return True
        sizes = row_sizes(tensor)
        return sizes.min() >= self.low and sizes.max() / self.spread <= np.quantile(
            sizes, 0.5, method="lower"
        )


def row_sizes(tensor: np.ndarray) -> np.ndarray:
    return np.abs(tensor).reshape(len(tensor), -1).max(axis=1).astype(float)


@dataclass(frozen=True)
class GuardedOnnx:
    model: OnnxModel | OpenVinoModel
    """The exported graph. Its last output says whether the checks inside it held."""
    eager: np.ndarray
    """The torch recipe. It stays pickled, so that a worker imports torch only if a batch needs it."""
    info: ModelInfo
    conditions: tuple[str, ...]
    """Python expressions that the inputs' ``shapes`` must satisfy. They come from the exporter, never from a row."""
    input_names: tuple[str, ...]
    """The names of a batch's tensors, in the order of the graph's inputs."""
    outputs: Any
    """The dicts and tuples that the module returns, with a position in the graph's outputs for each tensor."""
    digest: str
    """A digest of all that the graph was made from. It keys the cache of conversions."""
    values_set_sizes: bool
    """Whether an input's values can set the size of a tensor, as in ``arange(lengths.max())``."""
    gpu_goes_to_torch: bool = False
    """Set if the graph was chosen for its speed on a CPU, which says nothing about a GPU."""
    ranges: dict[str, ValueRange] = field(default_factory=dict)
    """An input without an entry here has the default range."""

    def describe(self) -> ModelInfo:
        return self.info

    def limited_to(self, ranges: Mapping[str, ValueRange]) -> GuardedOnnx:
        """A copy that also keeps to the ``low`` and ``high`` of these ranges."""
        narrowed = dict(self.ranges)
        for name, new in ranges.items():
            old = narrowed.get(name, new)
            narrowed[name] = replace(old, low=max(old.low, new.low), high=min(old.high, new.high))
        return replace(self, ranges=narrowed)

    def load(self, placement: Placement) -> Predict:
        if placement.device != "cpu" and self.gpu_goes_to_torch:
            return self.load_eager(placement)
        graph, eager = self.load_graph(placement), functools.cache(lambda: self.load_eager(placement))

        def predict(batch: Tensors) -> Any:
            try:
                return graph(batch)
            except HandedBack:
                pass  # If torch ran in this block, its error for a bad row would have HandedBack as its context.
            return eager()(batch)

        return predict

    def load_eager(self, placement: Placement) -> LoadedModel:
        with failing_the_job("the model"):
            return load_model(unpickle(self.eager), placement)

    def load_graph(self, placement: Placement = _ONE_THREAD) -> Predict:
        """The graph without its fallback. It raises ``HandedBack`` for a batch that torch must take."""
        graph, covers_shapes = self.model.load(placement), functools.lru_cache(4096)(self._covers_shapes)
        ranges = [self.ranges.get(name, ValueRange()) for name in self.input_names]

        def predict(batch: Tensors) -> Any:
            tensors = [batch[name] for name in self.input_names]
            if not covers_shapes(tuple(tensor.shape for tensor in tensors)):
                raise HandedBack("the export does not cover their shapes")
            if not all(map(ValueRange.covers, ranges, tensors)):
                raise HandedBack("they hold NaN, negative integers or extreme values")
            flat = _trusted_outputs(graph, self.model.info.input_names, tensors)
            return map_leaves(flat.__getitem__, self.outputs)

        return predict

    def _covers_shapes(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        try:
            return all(eval(code, {"shapes": shapes, **_CONDITION_NAMES}) for code in self.conditions)
        except Exception:  # torch wrote this code, and may have used any name in it.
            return False


def _trusted_outputs(graph: Predict, names: tuple[str, ...], tensors: list[Any]) -> list[np.ndarray]:
    try:
        *outputs, checks_held = graph(dict(zip(names, tensors, strict=True))).values()
    except Exception as error:  # Whatever the engine raises, torch decides whether the batch is bad.
        if is_out_of_memory(error):
            raise
        raise HandedBack(f"the engine raised {error}") from None
    if not checks_held:
        raise HandedBack("an operator gets values on which ONNX Runtime and torch differ")
    if not all(map(is_finite, outputs)):
        raise HandedBack("the outputs hold NaN or infinity")
    return outputs
