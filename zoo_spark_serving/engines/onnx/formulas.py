"""Torch operators, written so that their export gives torch's values over the whole range.

The exporter's own translations overflow, as ``log(sigmoid(x))`` does, or cancel, as ``log(1 + x)`` does.
Each formula takes the arguments of the ATen operator that it is named after.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch


def log1p(x: Any) -> Any:
    rounded = 1 + x
    # The quotient undoes the rounding of the sum.
    return torch.where(rounded == 1, x, rounded.log() * (x / (rounded - 1)))


def expm1(x: Any) -> Any:
    half = (x / 2).tanh()
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)


def sigmoid(x: Any) -> Any:
    """ONNX Runtime's own is off by 1e-7 throughout, which is all of a small probability."""
    return (1 + (-x).exp()).reciprocal()


def silu(x: Any) -> Any:
    return x / (1 + (-x).exp())


def glu(x: Any, dim: int = -1) -> Any:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * sigmoid(x.narrow(dim, half, half))


def layer_norm(x: Any, shape: list[int], *args: Any, **kwargs: Any) -> Any:
    """Older ONNX Runtimes subtract the squared mean from the mean square, which cancels unless centred."""
    return torch.layer_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, *args, **kwargs)


def binary_cross_entropy_with_logits(
    x: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    scale = 1 if pos_weight is None else (pos_weight - 1) * target + 1
    loss = ((1 - target) * x - scale * log_sigmoid(x)) * (1 if weight is None else weight)
    return loss.sum() if reduction == 2 else loss.mean() if reduction else loss


def log_sigmoid(x: Any) -> Any:
    return x.clamp(max=0) - log1p((-x.abs()).exp())


def softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return torch.where(x * beta > threshold, x, log1p((x * beta).exp()) / beta)


def logaddexp(x: Any, y: Any) -> Any:
    return torch.maximum(x, y) + log1p((-(x - y).abs()).exp())


def atan2(y: Any, x: Any) -> Any:
    """For an ``x`` and a ``y`` other than 0, whose sign a graph cannot see."""
    return (y / x).atan() + (x < 0).to(y.dtype) * y.sign() * math.pi


def remainder(x: Any, divisor: Any) -> Any:
    if _are_integers(x, divisor):
        return torch.remainder(x, _safe_divisor(divisor))
    rest = fmod(x, divisor)
    return torch.where(rest.sign() * divisor < 0, rest + divisor, rest)


def fmod(x: Any, divisor: Any) -> Any:
    x = x if torch.is_tensor(x) else torch.full_like(divisor, x, dtype=torch.result_type(x, divisor))
    if _are_integers(x, divisor):
        return x.sign() * remainder(x.abs(), abs(divisor))
    return torch.fmod(x, divisor)


def floor_divide(x: Any, divisor: Any) -> Any:
    """``floor(x / divisor)`` would round first: ``1.0 // 0.1`` is 9."""
    if _are_integers(x, divisor):
        return torch.floor_divide(x - remainder(x, divisor), _safe_divisor(divisor))
    rest = fmod(x, divisor)
    return ((x - rest) / divisor).round() - (rest.sign() * divisor < 0).to(rest.dtype)


def div(x: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(x, divisor)
    if rounding_mode == "trunc" and _are_integers(x, divisor):
        return floor_divide(x - fmod(x, divisor), divisor)
    return torch.div(x, divisor, rounding_mode=rounding_mode)


def one_hot(classes: Any, count: int = -1) -> Any:
    if isinstance(count, int) and count < 0:
        raise ValueError("one_hot without num_classes gives a width that depends on the values")
    return (classes.unsqueeze(-1) == torch.arange(count)).long()


def _are_integers(x: Any, y: Any) -> bool:
    return not any(v.is_floating_point() if torch.is_tensor(v) else isinstance(v, float) for v in (x, y))


def _safe_divisor(divisor: Any) -> Any:
    """An integer division by 0 can kill the process. The precondition sends such a batch to torch."""
    return divisor + (divisor == 0) if torch.is_tensor(divisor) else divisor


def _on_floats(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Integers become floats first, as they do in torch."""
    return lambda x, *args, **kwargs: formula(x if x.is_floating_point() else x.float(), *args, **kwargs)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{f.__name__: _on_floats(f) for f in (log1p, expm1, sigmoid, log_sigmoid, softplus, logaddexp, atan2)},
    **{f.__name__: f for f in (remainder, fmod, floor_divide, div, one_hot)},
    **{f.__name__: f for f in (silu, glu, layer_norm, binary_cross_entropy_with_logits)},
}
