"""How far an engine's raw outputs are from float32's, and the same check on a worker with another CPU."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.tensors import Tensors
from ...models.base import ModelInfo, Placement, Predict
from ...models.outputs import leaves
from .. import cpu
from ..base import copied
from ..comparing import HandedBack
from ..onnx.guarded import GuardedOnnx

Case = tuple[Tensors, Any]
"""A batch of the user's rows, and what eager torch gives for it."""


@dataclass(frozen=True)
class Accuracy:
    errors: list[float]
    """For each row that the engine took: the L2 norm of the difference over that of the float32 output."""
    same_labels: list[bool]
    """For each of them, if the model gives one vector of scores."""

    @property
    def worst(self) -> float:
        return max(self.errors, default=math.inf)

    def __str__(self) -> str:
        labels = f", the same top class in {np.mean(self.same_labels):.0%}" if self.same_labels else ""
        return f"relative error at most {self.worst:.2g} on {len(self.errors)} of the rows{labels}"


def judged(predict: Predict, cases: Sequence[Case]) -> Accuracy:
    errors, same_labels = [], []
    for batch, expected in cases:
        with contextlib.suppress(HandedBack):
            got, wanted = (
                [np.asarray(leaf) for _, leaf in leaves(each)] for each in (predict(copied(batch)), expected)
            )
            errors += np.max([_errors(*pair) for pair in zip(got, wanted, strict=True)], axis=0).tolist()
            if len(wanted) == 1 and _may_be_class_scores(wanted[0]):
                same_labels += (got[0].argmax(axis=1) == wanted[0].argmax(axis=1)).tolist()
    return Accuracy(errors, same_labels)


def _may_be_class_scores(output: np.ndarray) -> bool:
    """A vector for each row, and no embedding of unit length, which has negative entries too."""
    if output.ndim != 2 or output.shape[1] < 2:
        return False
    return not (np.allclose(np.linalg.norm(output, axis=1), 1, atol=1e-3) and (output < 0).any())


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each output counts by itself, so a large one hides no other. Integers are right or wrong."""
    if got.shape != wanted.shape:
        return np.full(len(wanted), math.inf)
    got, wanted = got.reshape(len(got), -1), wanted.reshape(len(wanted), -1)
    is_same = (got == wanted).all(axis=1)
    if wanted.dtype.kind != "f":
        return np.where(is_same, 0, math.inf)
    with np.errstate(all="ignore"):
        ratios = np.linalg.norm(got - (exact := wanted.astype(float)), axis=1) / np.linalg.norm(exact, axis=1)
    return np.where(is_same, 0, np.where(np.isnan(ratios), math.inf, ratios))


@dataclass(frozen=True)
class WithinTolerance:
    """Low precisions round, and may overflow, differently with other instructions."""

    graph: GuardedOnnx
    tolerance: float
    cases: Sequence[Case]
    instructions: frozenset[str]
    """Of the driver, on which ``cases`` passed."""

    def describe(self) -> ModelInfo:
        return self.graph.describe()

    def load(self, placement: Placement) -> Predict:
        if placement.device == "cpu" and cpu.instructions() != self.instructions:
            accuracy = judged(self.graph.load_graph(placement), self.cases)
            if not accuracy.worst <= self.tolerance:
                warnings.warn(f"this worker runs eager torch: its CPU gives a {accuracy}", stacklevel=1)
                return self.graph.load_eager(placement)
        return self.graph.load(placement)
