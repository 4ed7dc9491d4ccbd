"""The built-in steps for a model's output. They expect one score for each class, along the last axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.writing import nest
from ..core.errors import ContractError, InputError
from . import arguments
from .steps import by_name


@dataclass(frozen=True)
class Select:
    """Picks one of a model's several outputs, by name or position."""

    output: str | int

    def __post_init__(self) -> None:
        if not isinstance(self.output, str):
            arguments.check_integer(self, "output", lowest=0)

    def __call__(self, outputs: Any) -> Any:
        named = by_name(outputs)
        if isinstance(self.output, int) and self.output < len(named):
            return list(named.values())[self.output]
        if self.output not in named:
            raise ContractError(f"Select: the model has no output {self.output!r}; it has {list(named)}")
        return named[self.output]


@dataclass(frozen=True)
class Softmax:
    """Turns logits into probabilities that add up to 1."""

    def __call__(self, logits: Any) -> np.ndarray:
        values = _floats(_scores(self, logits))
        with np.errstate(invalid="ignore"):
            powers = np.exp(values - values.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Sigmoid:
    """Turns each logit into a probability, for binary and multi-label models."""

    def __call__(self, logits: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.exp(-np.logaddexp(0, -_floats(_only_output(self, logits))))


@dataclass(frozen=True)
class Argmax:
    """Gives the label of the best class, or its index if there are no labels. Ties go to the lower index."""

    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        _check_labels(self)

    def __call__(self, scores: Any) -> np.ndarray:
        best = _rankable(self, scores).argmax(axis=-1)
        return best if self.labels is None else np.array(self.labels, object)[best]

    def __repr__(self) -> str:
        return f"Argmax({_show_labels(self.labels)})"


@dataclass(frozen=True)
class TopK:
    """Gives the ``k`` best classes, best first, as ``array<struct<label, score>>``. Labels default to indices."""

    k: int = 5
    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        arguments.check_integer(self, "k")
        _check_labels(self)

    def __call__(self, scores: Any) -> pa.Array:
        values = _floats(_rankable(self, scores))
        best = np.argsort(-values, axis=-1, kind="stable")[..., : self.k]
        indices = pa.array(best.ravel(), pa.int64())
        labels = indices if self.labels is None else pa.array(self.labels, pa.string()).take(indices)
        picked = pa.array(np.take_along_axis(values, best, axis=-1).ravel())
        return nest(pa.StructArray.from_arrays([labels, picked], ["label", "score"]), best.shape)

    def __repr__(self) -> str:
        return f"TopK(k={self.k}, {_show_labels(self.labels)})"


def _only_output(step: Any, outputs: Any) -> np.ndarray:
    named = by_name(outputs)
    if len(named) != 1:
        raise ContractError(
            f"{type(step).__name__} takes one output, but the model gives {list(named)}; put "
            f"processing.Select({next(iter(named), 0)!r}) or another before it"
        )
    (output,) = named.values()
    if np.ma.is_masked(output):
        raise InputError("expected scores, got a masked value")
    values = np.asarray(output)
    if values.dtype.kind not in "biuf":
        raise ContractError(f"{type(step).__name__} takes numbers, but got {values.dtype}")
    return values


def _scores(step: Any, outputs: Any) -> np.ndarray:
    scores = _only_output(step, outputs)
    if scores.ndim < 2:  # The last axis would be the batch, and rows would compete with each other.
        raise ContractError(
            f"{type(step).__name__} takes a score per class, but the model gives one number a row"
        )
    return scores


def _rankable(step: Argmax | TopK, outputs: Any) -> np.ndarray:
    scores = _scores(step, outputs)
    if step.labels is not None and len(step.labels) != scores.shape[-1]:
        raise ContractError(
            f"{type(step).__name__} has {len(step.labels)} labels, but the model gives "
            f"{scores.shape[-1]} scores"
        )
    if np.isnan(scores).any():
        raise InputError("expected scores to rank, got NaN")
    return scores


def _floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def _check_labels(step: Argmax | TopK) -> None:
    """Checks the step's labels, and stores them as a tuple of strings.

    The labels may be a list, or a dict from each index to its label, as Hugging Face's ``id2label`` is.
    """
    labels: Any = step.labels
    if labels is None:
        return
    if isinstance(labels, Mapping) and set(map(str, labels)) == set(map(str, range(len(labels)))):
        labels = [label for _, label in sorted(labels.items(), key=lambda pair: int(pair[0]))]
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple) or not labels or not all(type(x) in (str, int) for x in labels):
        arguments.refuse(step, "labels", "a list of strings, one for each class")
    arguments.set_field(step, "labels", tuple(map(str, labels)))


def _show_labels(labels: Sequence[str] | None) -> str:
    if labels is None or len(labels) <= 4:
        return f"labels={labels!r}"
    return f"labels=<{len(labels):,}: {labels[0]!r}, {labels[1]!r}, ...>"
