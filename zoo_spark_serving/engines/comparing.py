"""Comparing an engine with eager torch: how far its answers are off, and how fast it is.

``deviation`` is the measure of ``checks/comparing.py``, by which an engine in float32 must agree with torch.
``Accuracy`` is the relative L2 error, in which users state a ``tolerance``.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..checks.comparing import NEAR_ZERO, Difference, Path, differences, usual_size
from ..checks.comparing import TOLERANCE as TOLERANCE
from ..core.columns.writing import to_arrow
from ..core.tensors import Tensors, show_shape
from ..models.base import Predict
from ..models.calling import leaves
from .base import copied, rows_in

WORTH_SWITCHING = 1.1
"""An engine that is not at least this many times as fast as eager torch is not chosen."""
_ENOUGH_ROWS = 3
"""With fewer of the job's rows than this, made-up batches help to say how large a usual output is."""

Case = tuple[Tensors, Any]
"""A batch of the job's rows, with what eager torch answers for it."""


class HandedBack(Exception):
    """Raised by an engine that leaves this batch to eager torch."""


@dataclass(frozen=True)
class ComparedBatch:
    """How an engine's answer to a batch differs from that of eager torch, for each of the model's outputs."""

    batch: Tensors
    differences: dict[Path, Difference]


@dataclass(frozen=True)
class EnginePair:
    """Eager torch and another engine, to be run on the same batches."""

    eager: Predict
    other: Predict
    known: Mapping[int, Any] = field(default_factory=dict)
    """The answers that eager torch has already given, by the ``id()`` of their batch."""
    handed_back: Counter[str] = field(default_factory=Counter)
    """How often the other engine has given each reason for leaving a batch to torch."""

    def compare_taken(self, batches: Sequence[Tensors]) -> list[ComparedBatch]:
        """Compares the batches that the other engine answers. Raises if it answers one that torch refuses."""
        comparisons = []
        for batch in batches:
            try:
                comparisons.append(self._compare(batch, self.other(copied(batch))))
            except HandedBack as reason:
                self.handed_back[str(reason)] += 1
        return comparisons

    def _compare(self, batch: Tensors, answer: Any) -> ComparedBatch:
        try:
            expected = self.known[id(batch)] if id(batch) in self.known else self.eager(copied(batch))
        except Exception as error:  # The user's model may raise anything.
            shapes = ", ".join(show_shape(tensor.shape) for tensor in batch.values())
            raise ValueError(f"it answers a batch of {shapes} that torch refuses ({error})") from error
        found: dict[Path, Difference] = {}
        for path, (wanted, got) in _paired(expected, answer).items():
            columns = to_arrow(_as_rows(wanted), len(wanted)), to_arrow(_as_rows(got), len(got))
            found |= {(*path, *inner): each for inner, each in differences(*columns).items()}
        return ComparedBatch(batch, found)


def _paired(expected: Any, answer: Any) -> dict[Path, tuple[np.ndarray, np.ndarray]]:
    """Each output of eager torch beside the engine's. Raises ``ValueError`` unless their shapes and types match."""
    wanted, got = ({path: np.asarray(leaf) for path, leaf in leaves(each)} for each in (expected, answer))
    forms = [[(path, leaf.shape, leaf.dtype) for path, leaf in each.items()] for each in (wanted, got)]
    if forms[0] != forms[1]:
        raise ValueError("its outputs have other shapes or types than torch's")
    return {path: (np.atleast_1d(wanted[path]), np.atleast_1d(got[path])) for path in wanted}


def _as_rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(len(output), math.prod(output.shape[1:]))


def deviation(comparisons: Sequence[ComparedBatch], like: Sequence[ComparedBatch] = ()) -> float:
    """Returns the largest error of any row, as a share of that row's largest output.

    If a row's outputs are near zero, its error is divided by ``NEAR_ZERO`` times the size of a usual row instead. That
    size is taken from ``comparisons``, or from the comparisons in ``like`` if it is larger there.
    """

    def usual(among: Sequence[ComparedBatch], path: Path) -> float:
        sizes = (each.differences[path].sizes for each in among if path in each.differences)
        return usual_size(np.concatenate([[], *sizes]))

    worst, tiny = 0.0, float(np.finfo(np.float32).tiny)
    for comparison in comparisons:
        for path, found in comparison.differences.items():
            floor = max(NEAR_ZERO * usual(comparisons, path), NEAR_ZERO * usual(like, path), tiny)
            worst = max(worst, float((found.errors / np.maximum(found.sizes, floor)).max(initial=0)))
    return worst


def measure(made_up: list[ComparedBatch], own: list[ComparedBatch]) -> tuple[float, str]:
    """The worst deviation on made-up batches and on the job's own rows, and the words that report it."""
    worst = max(deviation(made_up), deviation(own, like=made_up if len(own) < _ENOUGH_ROWS else ()))
    inputs = f"made-up inputs and {len(own)} of the rows" if own else "made-up inputs"
    return worst, f"largest deviation from eager torch {worst:.1e} of the largest output per row, on {inputs}"


@dataclass(frozen=True)
class Accuracy:
    errors: list[float]
    """For each row that the engine answered: the L2 norm of its error, over the norm of its float32 output."""
    same_labels: list[bool]
    """For each of those rows, whether its top class stayed the same. Empty unless the model gives class scores."""

    @classmethod
    def of(cls, predict: Predict, cases: Sequence[Case]) -> Accuracy:
        """Measures ``predict`` on the cases.

        A row's error is that of its worst output, so that a large output cannot hide a small one's error.
        """
        errors, same_labels = [], []
        for batch, expected in cases:
            with contextlib.suppress(HandedBack):
                outputs = list(_paired(expected, predict(copied(batch))).values())
                errors += np.max([_relative_errors(*pair) for pair in outputs], axis=0).tolist()
                if scores := [pair for pair in outputs if _may_be_class_scores(pair[0])]:
                    are_same = [wanted.argmax(axis=1) == got.argmax(axis=1) for wanted, got in scores]
                    same_labels += np.all(are_same, axis=0).tolist()
        return cls(errors, same_labels)

    @property
    def worst(self) -> float:
        return max(self.errors, default=math.inf)

    @property
    def changed_labels(self) -> float:
        return self.same_labels.count(False) / max(len(self.same_labels), 1)

    def __str__(self) -> str:
        labels = f", the same top class in {np.mean(self.same_labels):.0%}" if self.same_labels else ""
        return f"relative error at most {self.worst:.2g} on {len(self.errors)} of the rows{labels}"


@dataclass(frozen=True)
class Allowance:
    """What a ``tolerance`` permits: the largest relative error of a row, and a share of changed labels."""

    error: float
    changed_labels: float = 0.05

    def require(self, accuracy: Accuracy, cases: Sequence[Case]) -> None:
        """Raises ``ValueError``, with the reason, unless what was measured on the cases is within the allowance."""
        if 2 * len(accuracy.errors) < sum(rows_in(batch) for batch, _ in cases):
            raise ValueError("it would hand most of the rows back to torch")
        if not accuracy.worst <= self.error or accuracy.changed_labels > self.changed_labels:
            raise ValueError(str(accuracy))

    def less(self, error: float, changed_labels: float) -> Allowance:
        return Allowance(self.error - error, self.changed_labels - changed_labels)


def _relative_errors(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Returns each row's relative L2 error. A wrong integer, or a NaN, counts as an infinite error."""
    wanted, got = _as_rows(wanted), _as_rows(got)
    is_same = (got == wanted).all(axis=1)
    if wanted.dtype.kind != "f":
        return np.where(is_same, 0, math.inf)
    with np.errstate(all="ignore"):
        ratios = np.linalg.norm(got - (exact := wanted.astype(float)), axis=1) / np.linalg.norm(exact, axis=1)
    return np.where(is_same, 0, np.where(np.isnan(ratios), math.inf, ratios))


def _may_be_class_scores(output: np.ndarray) -> bool:
    """Whether the rows may be class scores. An embedding, with unit length and some negative entries, is not."""
    if output.ndim != 2 or output.shape[1] < 2:
        return False
    return not (np.allclose(np.linalg.norm(output, axis=1), 1, atol=1e-3) and (output < 0).any())


def is_finite(output: Any) -> bool:
    return output.dtype.kind != "f" or bool(np.isfinite(output).all())


def seconds_per_call(predicts: Sequence[Predict], batch: Tensors) -> list[float]:
    """The best of three calls of each function, taken in turns and on one thread, as a Spark task runs them."""
    import torch

    def once(predict: Predict) -> float:
        copy, started, cpu_started = copied(batch), time.perf_counter(), time.thread_time()
        predict(copy)
        # On a busy driver the wall clock would decide by chance, but CPU time is too coarse for a short call.
        cpu_seconds = time.thread_time() - cpu_started
        return cpu_seconds if cpu_seconds > 0.02 else time.perf_counter() - started

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return np.min([[once(predict) for predict in predicts] for _ in range(3)], axis=0).tolist()
    finally:
        torch.set_num_threads(threads)
