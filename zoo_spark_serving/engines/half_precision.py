"""``precision="bf16"`` and ``"fp16"``: a torch module under autocast, which multiplies matrices in 16 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.tensors import Tensor, Tensors
from ..models.base import ModelInfo, Placement, Predict, Recipe
from ..models.loaded import LoadedModel
from .base import Trials, Verified, copied
from .comparing import EnginePair, is_finite, measure


class HalfPrecision:
    name = title = "torch"
    precisions: tuple[str | None, ...] = ("bf16", "fp16")

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> Autocast:
        from ..models.kinds.torch.module import TorchModule

        if not isinstance(recipe, TorchModule):
            raise ValueError("only a torch module can be run at half precision")
        return Autocast(recipe, "bfloat16" if precision == "bf16" else "float16")

    def verify(self, half: Autocast, trials: Trials, precision: str | None) -> Verified:
        """The user has asked for this precision, so the deviation is reported and not judged."""
        pair = EnginePair(trials.eager, half.load(Placement()), trials.answers)
        _, measured = measure(pair.compare_taken(trials.made_up), pair.compare_taken(trials.own))
        return Verified(half, measured, pair.other)


@dataclass(frozen=True)
class Autocast:
    """Inputs and weights stay as they are, and outputs come back as float32.

    A batch that overflows 16 bits is scored in full precision.
    """

    recipe: Recipe
    dtype: str

    def describe(self) -> ModelInfo:
        return self.recipe.describe()

    def load(self, placement: Placement) -> Predict:
        return under_autocast(self.recipe.load(placement), placement.device.partition(":")[0], self.dtype)


def under_autocast(inner: Predict, kind_of_device: str, dtype_name: str) -> Predict:
    import torch
    from torch.utils import _pytree

    dtype = getattr(torch, dtype_name)
    largest = torch.finfo(dtype).max

    def predict(batch: Tensors) -> Any:
        if all(_fits(tensor, largest) for tensor in batch.values()):
            with torch.autocast(kind_of_device, dtype):
                outputs = _pytree.tree_map(_widened, inner(copied(batch)))
            if all(is_finite(leaf) for leaf in _pytree.tree_leaves(outputs) if hasattr(leaf, "dtype")):
                return outputs
        return _pytree.tree_map(_widened, inner(batch))

    return LoadedModel.of(predict, takes_pixels=getattr(inner, "takes_pixels", False))


def _fits(tensor: Tensor, largest: float) -> bool:
    if not isinstance(tensor, np.ndarray) or tensor.dtype.kind not in "fiu":
        return True
    return -largest <= tensor.min(initial=0).item() and tensor.max(initial=0).item() <= largest


def _widened(output: Any) -> Any:
    return output.astype(np.float32) if getattr(output, "dtype", None) == np.float16 else output
