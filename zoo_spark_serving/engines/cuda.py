"""The faster ways to run a torch model on a GPU, among which a ``tolerance`` chooses: TF32, half precision, the
channels-last layout and ``torch.compile``. ``on_worker.py`` judges them on the card.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from ..core.tensors import Tensors
from ..models.base import Placement, Predict, Recipe
from ..models.kinds.torch.module import TorchModule, torch_predict
from .half_precision import under_autocast
from .on_worker import Round

_ROWS = 256
_SECONDS_BEFORE_COMPILING = 60
"""Compiling takes about this long, so it is tried only once the job has shown that it is not a short one."""


def rounds_for(recipe: Recipe, exact: Predict, placement: Placement) -> list[Round]:
    """The candidates for a torch recipe that is loaded as ``exact``. Only a module can be changed or compiled."""
    kind = placement.device.partition(":")[0]

    def precisions(load: Callable[[], Predict], suffix: str = "") -> dict[str, Callable[[], Predict]]:
        return {
            f"TF32{suffix}": lambda: _with_tf32(load()),
            f"fp16{suffix}": lambda: under_autocast(load(), kind, "float16"),
            f"bf16{suffix}": lambda: under_autocast(load(), kind, "bfloat16"),
        }

    plain = precisions(lambda: exact)
    if not isinstance(recipe, TorchModule):
        return [Round(plain, _ROWS)]
    has_convolutions = any(isinstance(part, torch.nn.Conv2d) for part in recipe.module.modules())

    def changed(is_compiled: bool) -> Predict:
        module = _Changed(copy.deepcopy(recipe.module), has_convolutions, is_compiled)
        return torch_predict(module, placement, recipe.describe())

    layout = ", channels-last" * has_convolutions
    relaid = precisions(functools.cache(lambda: changed(False)), layout) if has_convolutions else {}
    compiled = precisions(functools.cache(lambda: changed(True)), f"{layout}, compiled")
    return [Round(plain | relaid, _ROWS), Round(compiled, _ROWS, _SECONDS_BEFORE_COMPILING)]


class _Changed(torch.nn.Module):
    """A module in the channels-last layout, or compiled, or both. It takes the same arguments as the module."""

    def __init__(self, inner: Any, is_channels_last: bool, is_compiled: bool) -> None:
        super().__init__()
        self.inner = inner.to(memory_format=torch.channels_last) if is_channels_last else inner
        self.training = False
        call = torch.compile(inner.__call__, dynamic=True) if is_compiled else inner.__call__

        @functools.wraps(inner.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_channels_last:
                args, kwargs = _pytree.tree_map_only(torch.Tensor, _channels_last, (args, kwargs))
            return call(*args, **kwargs)

        self.forward = forward


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _with_tf32(predict: Predict) -> Predict:
    def answer(batch: Tensors) -> Any:
        with _allowing_tf32():
            return predict(batch)

    return answer


@contextlib.contextmanager
def _allowing_tf32() -> Iterator[None]:
    before = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before[0]
        torch.set_float32_matmul_precision(before[1])
