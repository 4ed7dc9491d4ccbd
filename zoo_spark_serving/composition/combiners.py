"""The built-in ways to make one answer of several."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import ContractError, InputError
from ..core.tensors import show_shape
from ..models.outputs import map_leaves


def combine(how: str | None, outputs: Sequence[Any], weights: Sequence[float], are_labels: bool) -> Any:
    """Element by element, for each output of a dict or tuple. The members' outputs agree."""

    def combined(*batches: Any) -> np.ndarray:
        arrays = list(map(_as_array, batches))
        if how is None and any(array.dtype.kind in "biu" for array in arrays):
            raise ContractError(
                "the members give integers, which may be labels or amounts; pass combine='vote' or combine='mean'"
            )
        return (
            _vote(arrays, weights, True)
            if how == "vote" and are_labels
            else COMBINERS[how or "mean"](arrays, weights)
        )

    return map_leaves(combined, *outputs)


def _mean(batches: list[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    dtype, total = _float_dtype(batches, "mean"), np.zeros(batches[0].shape)
    with np.errstate(invalid="ignore"):
        for batch, weight in zip(batches, weights, strict=True):
            total += np.multiply(batch, weight, dtype=np.float64)
    return (total / sum(weights)).astype(dtype)


def _median(batches: list[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    dtype = _float_dtype(batches, "median")
    return np.median(np.stack(batches, dtype=np.float64), axis=0).astype(dtype)


def _vote(batches: list[np.ndarray], weights: Sequence[float], are_labels: bool = False) -> np.ndarray:
    """A tie goes to the earliest member."""
    votes = np.stack(batches if are_labels else [_label_of(batch) for batch in batches])
    # Rounded, so that 0.1 + 0.2 ties with 0.3.
    support = [np.tensordot(np.divide(weights, sum(weights)), votes == vote, 1).round(12) for vote in votes]
    return np.take_along_axis(votes, np.argmax(support, axis=0)[np.newaxis], axis=0)[0]


def _label_of(batch: np.ndarray) -> np.ndarray:
    if batch.dtype.kind != "f":
        return batch
    if batch.ndim < 2 or batch.shape[-1] < 2:
        raise ContractError(
            f"combine='vote' takes labels or a score per class, but the members give floats of shape "
            f"{show_shape(batch.shape[1:])}; give each a postprocess step that returns integers"
        )
    if np.isnan(batch).any():
        raise InputError("expected scores to vote with, got NaN")
    return batch.argmax(axis=-1)


def _float_dtype(batches: list[np.ndarray], how: str) -> np.dtype:
    if any(batch.dtype.kind not in "biuf" for batch in batches):
        raise ContractError(f"combine={how!r} takes numbers; for labels use combine='vote'")
    dtype = functools.reduce(np.promote_types, (batch.dtype for batch in batches))
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.float64)


def _as_array(batch: Any) -> np.ndarray:
    if np.ma.is_masked(batch):
        raise InputError("expected values to combine, got a masked one")
    if isinstance(batch, np.ndarray):
        return np.asarray(batch)
    array = np.array(batch if isinstance(batch, list) else batch.to_pylist())
    if array.size and isinstance(array.flat[0], dict):
        raise ContractError(
            "records, such as TopK's, cannot be combined; make that step the postprocess of the whole ensemble"
        )
    return array


COMBINERS: dict[str, Callable[[list[np.ndarray], Sequence[float]], np.ndarray]] = {
    "mean": _mean,
    "median": _median,
    "vote": _vote,
}
