"""How far another engine's answers are from eager torch's, row by row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..checks.comparing import NEAR_ZERO, TOLERANCE, Path, differences, usual_size
from ..core.columns.writing import to_arrow
from ..core.tensors import Tensors, show_shape
from ..models.base import Predict
from ..models.outputs import leaves
from .base import copied

__all__ = ["TOLERANCE", "Comparison", "EnginePair", "HandedBack", "deviation", "is_finite", "measure"]

_ENOUGH_ROWS = 3
"""Fewer of a job's rows do not show what a typical output is."""


class HandedBack(Exception):
    """An engine leaves this batch to eager torch."""


@dataclass(frozen=True)
class Comparison:
    """Both engines on one batch. For each output, every row's largest error and largest value."""

    batch: Tensors
    errors: dict[Path, np.ndarray]
    sizes: dict[Path, np.ndarray]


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
        found = {
            (*path, *inner): difference
            for path in wanted
            for inner, difference in differences(_by_row(wanted[path]), _by_row(got[path])).items()
        }
        errors = {path: each.errors for path, each in found.items()}
        return Comparison(batch, errors, {path: each.sizes for path, each in found.items()})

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
            floor = NEAR_ZERO * max(_typical(comparisons, path), _typical(like, path))
            sizes = np.maximum(comparison.sizes[path], max(floor, float(np.finfo(np.float32).tiny)))
            worst = max(worst, float((errors / sizes).max(initial=0)))
    return worst


def measure(made_up: list[Comparison], own: list[Comparison]) -> tuple[float, str]:
    """The worst deviation, and the words for it."""
    worst = max(deviation(made_up), deviation(own, like=made_up if len(own) < _ENOUGH_ROWS else ()))
    inputs = f"made-up inputs and {len(own)} of the rows" if own else "made-up inputs"
    return worst, f"largest deviation from eager torch {worst:.1e} of the largest output per row, on {inputs}"


def _typical(comparisons: Sequence[Comparison], path: Path) -> float:
    return usual_size(np.concatenate([[], *(each.sizes.get(path, []) for each in comparisons)]))


def _by_path(output: Any) -> dict[Path, np.ndarray]:
    return {path: np.asarray(leaf) for path, leaf in leaves(output)}


def _forms(by_path: dict[Path, np.ndarray]) -> list[Any]:
    return [(path, leaf.shape, leaf.dtype) for path, leaf in by_path.items()]


def _by_row(leaf: np.ndarray) -> pa.Array:
    count = len(leaf) if leaf.ndim else 1
    return to_arrow(leaf.reshape(count, math.prod(leaf.shape[1:])), count)


def is_finite(output: Any) -> bool:
    return output.dtype.kind != "f" or bool(np.isfinite(output).all())
