"""What must hold of an operator's arguments for ONNX Runtime to do as torch does.

Where one fails, torch raises or has an answer of its own, and the graph would answer quietly. Each takes the
arguments of the ATen operator that it is listed under, and gives booleans that must all be true.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def within(values: Any, low: Any, end: Any) -> Any:
    return (values >= low) & (values < end)


def _index_on_axis(x: Any, axis: int, index: Any, *_: Any, **__: Any) -> Any:
    """ONNX reads a negative index from the end, and on a GPU does not check one that is too large."""
    return within(index.long(), 0, x.shape[axis] if x.ndim else 1)


def _index_in_table(table: Any, index: Any, *_: Any, **__: Any) -> Any:
    return _index_on_axis(table, 0, index)


def _subscripts(x: Any, indices: list[Any], *_: Any, **__: Any) -> Any:
    """``x[i, j]`` may count from the end. A mask covers as many axes as it has."""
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
    """torch gives equal values in an order of its own."""
    top = x.topk(k, axis, largest).values.movedim(axis, -1)
    edge, values = top[..., -1:], x.movedim(axis, -1)
    return (top[..., 1:] != top[..., :-1]).all() & ((values == edge).sum(-1) == 1).all()


def _no_ties(x: Any, dim: int = -1, *_: Any, stable: bool | None = False, **__: Any) -> Any:
    ordered = x.sort(dim).values.movedim(dim, -1)
    return ordered[..., 1:] != ordered[..., :-1]


def _finite_peak(x: Any, axis: Any, *_: Any, **__: Any) -> Any:
    """A softmax over nothing but -inf is NaN in torch."""
    return x.amax(axis).abs() < torch.inf


def _attends_somewhere(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
    if attn_mask is None:
        return None
    return attn_mask.any(-1) if attn_mask.dtype == torch.bool else _finite_peak(attn_mask, -1)


def _probabilities(x: Any, target: Any, *_: Any, **__: Any) -> Any:
    return ((x > 0) & (x < 1)).all() & ((target >= 0) & (target <= 1)).all()


def _small_integer_power(base: Any, exponent: Any) -> Any:
    """ONNX Runtime takes the power of integers as floats."""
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
    "copysign": lambda x, sign: sign != 0 if torch.is_tensor(sign) else None,  # a graph cannot see -0.0
    "signbit": lambda x: x != 0,
    "erfc": lambda x: x < 2,  # beyond this, little is left of 1 - erf(x)
    "_assert_async": lambda condition, *_: condition != 0,
}

FOR_POSITIONS: dict[str, Callable[..., Any]] = {
    "topk": _no_ties_in_top,
    "sort": _no_ties,
    "argsort": _no_ties,
}
"""These matter only where the model goes on to use the positions, and not just the values."""
