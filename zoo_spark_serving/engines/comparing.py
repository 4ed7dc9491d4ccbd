"""How far another engine's answers are from eager torch's, row by row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..models.base import Predict
from ..models.outputs import leaves
from ..tensors import Tensors, show_shape
from .base import copied

TOLERANCE = 1e-4
"""The largest difference from eager torch that counts as agreeing, as a share of the row's largest output."""

_NEAR_ZERO = 0.1
"""An output near 0 still has the rounding error of its terms. So sizes count as at least this share of usual."""

_ENOUGH_ROWS = 3
"""Fewer of a job's rows do not show what a typical output is."""

_Path = tuple[Any, ...]


class HandedBack(Exception):
    """An engine leaves this batch to eager torch."""


@dataclass(frozen=True)
class Comparison:
    """Both engines on one batch. For each output, every row's largest error and largest value."""

    batch: Tensors
    errors: dict[_Path, np.ndarray]
    sizes: dict[_Path, np.ndarray]


@dataclass(frozen=True)
class EnginePair:
    eager: Predict
    other: Predict
    known: Mapping[int, Any] = field(default_factory=dict)
    """As ``Trials.answers``."""

    def compare(self, batch: Tensors) -> Comparison:
        """Raises ``HandedBack`` where the other engine does."""
        got = _by_path(self.other(copied(batch)))
        try:
            wanted = _by_path(self.known[id(batch)] if id(batch) in self.known else self.eager(copied(batch)))
        except Exception as error:
            shapes = ", ".join(show_shape(tensor.shape) for tensor in batch.values())
            raise ValueError(f"it answers a batch of {shapes} that torch refuses ({error})") from error
        if _forms(got) != _forms(wanted):
            raise ValueError("its outputs have other shapes or types than torch's")
        errors = {path: _errors(_by_row(wanted[path]), _by_row(got[path])) for path in wanted}
        return Comparison(batch, errors, {path: _sizes(_by_row(wanted[path])) for path in wanted})

    def taken(self, batches: Sequence[Tensors]) -> list[Tensors]:
        """Those that the other engine does not hand back."""
        found = []
        for batch in batches:
            with contextlib.suppress(HandedBack):
                self.other(copied(batch))
                found.append(batch)
        return found

    def compare_taken(self, batches: Sequence[Tensors]) -> list[Comparison]:
        """Leaves out the batches that are handed back."""
        comparisons = []
        for batch in batches:
            with contextlib.suppress(HandedBack):
                comparisons.append(self.compare(batch))
        return comparisons


def deviation(comparisons: Sequence[Comparison], like: Sequence[Comparison] = ()) -> float:
    """The worst row's error, as a share of its largest value. Rows ``like`` these also say what is typical."""
    worst = 0.0
    for comparison in comparisons:
        for path, errors in comparison.errors.items():
            floor = _NEAR_ZERO * max(_typical(comparisons, path), _typical(like, path))
            sizes = np.maximum(comparison.sizes[path], max(floor, float(np.finfo(np.float32).tiny)))
            worst = max(worst, float((errors / sizes).max(initial=0)))
    return worst


def measure(made_up: list[Comparison], own: list[Comparison]) -> tuple[float, str]:
    """The worst deviation, and the words for it."""
    worst = max(deviation(made_up), deviation(own, like=made_up if len(own) < _ENOUGH_ROWS else ()))
    inputs = f"made-up inputs and {len(own)} of the rows" if own else "made-up inputs"
    return worst, f"largest deviation from eager torch {worst:.1e} of the largest output per row, on {inputs}"


def _typical(comparisons: Sequence[Comparison], path: _Path) -> float:
    """The lower median, which a few huge rows do not move."""
    sizes = sorted(size for one in comparisons for size in one.sizes.get(path, np.empty(0)).tolist())
    return sizes[(len(sizes) - 1) // 2] if sizes else 0.0


def _by_path(output: Any) -> dict[_Path, np.ndarray]:
    return {path: np.asarray(leaf) for path, leaf in leaves(output)}


def _forms(by_path: dict[_Path, np.ndarray]) -> list[Any]:
    return [(path, leaf.shape, leaf.dtype) for path, leaf in by_path.items()]


def _by_row(leaf: np.ndarray) -> np.ndarray:
    return leaf.reshape(len(leaf) if leaf.ndim else 1, math.prod(leaf.shape[1:]))


def _sizes(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.kind != "f":
        return np.ones(len(rows))
    return np.abs(rows).max(axis=1, initial=0, where=np.isfinite(rows)).astype(float)


def _errors(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Integers and labels are right or wrong."""
    if wanted.dtype.kind != "f":
        return (wanted != got).any(axis=1).astype(float)
    with np.errstate(invalid="ignore"):
        errors = np.abs(wanted.astype(float) - got)
    is_same = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors)).max(axis=1, initial=0)


def is_finite(output: Any) -> bool:
    return output.dtype.kind != "f" or bool(np.isfinite(output).all())
