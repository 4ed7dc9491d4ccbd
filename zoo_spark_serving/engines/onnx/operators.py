"""What is known about how ONNX Runtime treats each of torch's (ATen) operators. ``self_checking.py`` acts on it.

There are three tables. The groups say what an operator does with NaN, infinity and large integers, and an operator
in no group gets every check. ``PRECONDITIONS`` say on which arguments ONNX Runtime does as torch does. ``FORMULAS``
replace operators whose usual translation is inexact. A value is "ordinary" if it is finite and far from overflowing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("to _to_copy type_as copy")

MOVES = CASTS | _names("""
    alias broadcast_tensors broadcast_to cat chunk clone constant_pad_nd contiguous detach dropout embedding
    expand expand_as feature_dropout fill flatten flip full full_like gather index index_select lift_fresh_copy
    masked_fill movedim narrow new_full new_ones new_zeros ones ones_like pad permute pixel_shuffle repeat
    reshape reshape_as roll scalar_tensor select slice split split_with_sizes squeeze stack swapaxes t numpy_T
    tile transpose tril triu unbind unflatten unfold unsqueeze view view_as where zeros zeros_like arange
    sym_size sym_numel _assert_tensor_metadata
""")
"""These pass values on unchanged, whatever the values are."""

SUMS = _names("""
    add sub rsub neg abs sum mean cumsum batch_norm avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d
""")
"""These pass a NaN on to their result, and keep ordinary values ordinary."""

PRODUCTS = _names("""
    mul linear matmul mm bmm addmm einsum conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d
""")
"""These pass a NaN on. A product with weights stays ordinary, but one of two activations can overflow."""

KEEP_NAN = MOVES | SUMS | PRODUCTS | _names("div reciprocal pow square sqrt rsqrt")

SELECTIONS = _names("""
    relu relu6 leaky_relu hardtanh clamp clamp_min clamp_max max min amax amin maximum minimum argmax argmin
    topk sort argsort max_pool1d max_pool2d max_pool3d eq ne lt le gt ge sign
""")
"""These treat infinity as torch does, which attention masks rely on, but they may drop a NaN."""

SQUASHES = _names("softmax log_softmax logsumexp sigmoid tanh exp scaled_dot_product_attention")
"""These behave like ``SELECTIONS``, as long as their preconditions hold."""

STAY_ORDINARY = (MOVES | SUMS | SELECTIONS | SQUASHES) - {"exp"} | _names("""
    gelu silu mish elu selu hardswish hardsigmoid prelu softplus log_sigmoid erf sin cos floor ceil round
    layer_norm group_norm instance_norm upsample_nearest2d upsample_bilinear2d
""")
"""These never make a NaN or an infinity out of ordinary values."""

EXACT_ON_INTEGERS = MOVES | _names("""
    add sub rsub neg abs mul eq ne lt le gt ge remainder floor_divide bitwise_and bitwise_or bitwise_xor
    bitwise_not __and__ __or__ __xor__
""")
"""These are right on any int64. For others, ONNX Runtime may compute in floats or look at only 32 bits."""

TAKE_NEGATIVE_INTEGERS = SUMS | PRODUCTS | SELECTIONS | _names("div fmod index_put")
"""These are right on negative integers too, within 32 bits."""

SYNONYMS = {
    "absolute": "abs",
    "arctan2": "atan2",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "true_divide": "div",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "_embedding_bag": "embedding_bag",
    "_embedding_bag_forward_only": "embedding_bag",
    "expit": "sigmoid",
}


# Preconditions. Each takes its operator's arguments, and returns booleans that must all be true, or None.


def within(values: Any, low: Any, end: Any) -> Any:
    return (values >= low) & (values < end)


def _index_on_axis(x: Any, axis: int, index: Any, *_: Any, **__: Any) -> Any:
    """torch refuses a negative index, which ONNX counts from the end. On a GPU, ONNX checks no index at all."""
    return within(index.long(), 0, x.shape[axis] if x.ndim else 1)


def _index_in_table(table: Any, index: Any, *_: Any, **__: Any) -> Any:
    return _index_on_axis(table, 0, index)


def _subscripts(x: Any, indices: list[Any], *_: Any, **__: Any) -> Any:
    """Requires the indices of ``x[i, j]`` to be in range. They may be negative.

    A boolean mask uses up as many axes as it has.
    """
    holds, axis = torch.tensor(True), 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            holds = holds & within(index, -x.shape[axis], x.shape[axis]).all()
        axis += index.ndim if is_mask else 1
    return holds


def _bags(table: Any, index: Any, offsets: Any, *_: Any, **__: Any) -> Any:
    in_order = (offsets[:1] == 0).all() & (offsets[1:] >= offsets[:-1]).all()
    return _index_in_table(table, index).all() & in_order & (offsets <= index.shape[0]).all()


def _divisor(x: Any, divisor: Any, rounding_mode: str | None = "floor") -> Any:
    return divisor != 0 if rounding_mode and torch.is_tensor(divisor) else None


def _no_ties_in_top(x: Any, k: Any, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    """torch and ONNX Runtime put equal values in different orders."""
    top = x.topk(k, axis, largest).values.movedim(axis, -1)
    edge, values = top[..., -1:], x.movedim(axis, -1)
    return (top[..., 1:] != top[..., :-1]).all() & ((values == edge).sum(-1) == 1).all()


def _no_ties(x: Any, dim: int = -1, *_: Any, stable: bool | None = False, **__: Any) -> Any:
    ordered = x.sort(dim).values.movedim(dim, -1)
    return ordered[..., 1:] != ordered[..., :-1]


def _finite_peak(x: Any, axis: Any, *_: Any, **__: Any) -> Any:
    """In torch, a softmax over nothing but -inf is NaN. ONNX Runtime may give numbers."""
    return x.amax(axis).abs() < torch.inf


def _attends_somewhere(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    if attn_mask is None:
        return None
    return attn_mask.any(-1) if attn_mask.dtype == torch.bool else _finite_peak(attn_mask, -1)


def _probabilities(x: Any, target: Any, *_: Any, **__: Any) -> Any:
    return ((x > 0) & (x < 1)).all() & ((target >= 0) & (target <= 1)).all()


def _small_integer_power(base: Any, exponent: Any) -> Any:
    """ONNX Runtime computes the power of integers in floats."""
    if torch.result_type(base, exponent).is_floating_point:
        return None
    base, exponent = (v.double() if torch.is_tensor(v) else float(v) for v in (base, exponent))
    return abs(base) ** exponent < 2**31


def _short_shift(x: Any, bits: Any) -> Any:
    return bits < 8 * x.element_size() - 1 if torch.is_tensor(bits) else None


PRECONDITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _index_on_axis),
    **dict.fromkeys(
        ("index_select", "index_add", "index_copy", "index_fill", "index_reduce"), _index_on_axis
    ),
    **dict.fromkeys(("index", "index_put"), _subscripts),
    "embedding": _index_in_table,
    "embedding_bag": _bags,
    "take": lambda x, index: within(index, 0, x.numel()),
    "take_along_dim": lambda x, index, dim=None: within(index, 0, x.numel() if dim is None else x.shape[dim]),
    "one_hot": lambda classes, count=-1: within(classes, 0, count),
    **dict.fromkeys(("remainder", "fmod", "floor_divide"), _divisor),
    "div": lambda x, divisor, rounding_mode=None: _divisor(x, divisor, rounding_mode),
    "pow": _small_integer_power,
    **dict.fromkeys(("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift"), _short_shift),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _finite_peak),
    "scaled_dot_product_attention": _attends_somewhere,
    "binary_cross_entropy": _probabilities,
    "atan2": lambda y, x: (y != 0) & (x != 0),
    "copysign": lambda x, sign: sign != 0 if torch.is_tensor(sign) else None,  # A graph cannot see -0.0.
    "signbit": lambda x: x != 0,
    "erfc": lambda x: x < 2,  # It is exported as 1 - erf(x), which loses its digits beyond that.
    "_assert_async": lambda condition, *_: condition != 0,
}
"""Where one of these fails, torch raises or has a special answer, while the graph would silently give another."""

POSITION_PRECONDITIONS: dict[str, Callable[..., Any]] = {
    "topk": _no_ties_in_top,
    "sort": _no_ties,
    "argsort": _no_ties,
}
"""These preconditions apply only if the model uses the positions that the operator returns, besides the values."""


# Formulas. Each takes the arguments of the operator that it is named after.


def log1p(x: Any) -> Any:
    rounded = 1 + x
    # The quotient undoes the rounding of the sum.
    return torch.where(rounded == 1, x, rounded.log() * (x / (rounded - 1)))


def expm1(x: Any) -> Any:
    half = (x / 2).tanh()
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)


def sigmoid(x: Any) -> Any:
    """ONNX Runtime's sigmoid has an absolute error of 1e-7, which swamps a small probability."""
    return (1 + (-x).exp()).reciprocal()


def silu(x: Any) -> Any:
    return x / (1 + (-x).exp())


def glu(x: Any, dim: int = -1) -> Any:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * sigmoid(x.narrow(dim, half, half))


def layer_norm(x: Any, shape: list[int], *args: Any, **kwargs: Any) -> Any:
    """Older ONNX Runtimes compute the variance as E[x²] - E[x]², which loses its digits unless x is centred."""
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
    """This is wrong at 0, whose sign a graph cannot see. The precondition sends such a batch to torch."""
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
    """``1.0 // 0.1`` is 9, but ``floor(1.0 / 0.1)`` is 10, since the division rounds first."""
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
"""Replacements for operators that the exporter translates inexactly.

Its translations overflow, as ``log(sigmoid(x))`` does, or lose digits, as ``log(1 + x)`` does.
"""
