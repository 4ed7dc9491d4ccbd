"""The built-in steps for a model's output. They expect one score for each class, along the last axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.writing import nest
from ..core.errors import ConfigError, ContractError, InputError
from . import arguments
from .steps import Step, by_name, chain, parts_of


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


class _NamingStep:
    """A step that names a class by its label, or else as the classifier does, or else by its index."""

    labels: Sequence[str] | None
    classes: Sequence[Any] | None
    """The classifier's own ``classes_``, which the Scorer fills in. Unlike labels, they keep their type."""

    @property
    def _names(self) -> Sequence[Any] | None:
        return self.labels or self.classes

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out ``classes`` if there are none, so that the step keeps its part in ``model_version``."""
        return {name: value for name, value in vars(self).items() if name != "classes" or value}


@dataclass(frozen=True)
class Argmax(_NamingStep):
    """Gives the best class: its label, or else the classifier's own class, or else its index.

    Ties go to the lower index.
    """

    labels: Sequence[str] | None = None
    classes: Sequence[Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_labels(self)

    def __call__(self, scores: Any) -> np.ndarray:
        best = _rankable(self, scores).argmax(axis=-1)
        if (names := self._names) is None:
            return best
        return np.array(names, object if isinstance(names[0], str) else None)[best]

    def __repr__(self) -> str:
        return f"Argmax({_show_labels(self._names)})"


@dataclass(frozen=True)
class TopK(_NamingStep):
    """Gives the ``k`` best classes, best first, as ``array<struct<label, score>>``.

    Labels default to the classifier's own classes, or else to indices.

    A NaN among the scores is that row's error. The wrong number of labels stops the job on the driver.
    """

    k: int = 5
    labels: Sequence[str] | None = None
    classes: Sequence[Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.check_integer(self, "k")
        _check_labels(self)

    def __call__(self, scores: Any) -> pa.Array:
        values = _floats(_rankable(self, scores))
        best = np.argsort(-values, axis=-1, kind="stable")[..., : self.k]
        indices = pa.array(best.ravel(), pa.int64())
        labels = indices if self._names is None else pa.array(self._names).take(indices)
        picked = pa.array(np.take_along_axis(values, best, axis=-1).ravel())
        return nest(pa.StructArray.from_arrays([labels, picked], ["label", "score"]), best.shape)

    def __repr__(self) -> str:
        return f"TopK(k={self.k}, {_show_labels(self._names)})"


@dataclass(frozen=True, repr=False)
class Probabilities(Argmax):
    """Gives ``struct<label, probabilities>``. ``probabilities=True`` puts it in the place of a model's ``TopK``."""

    def __call__(self, scores: Any) -> Any:
        if (values := _rankable(self, scores)).ndim != 2:
            raise ContractError("probabilities=True needs one score for each class, but a row has several")
        return labelled(super().__call__(values), values, self._names or range(values.shape[1]))

    def __repr__(self) -> str:
        return f"Probabilities({_show_labels(self._names)})"


def labelled(labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[Any]) -> dict[str, Any]:
    """The output under ``probabilities=True``, given an array of rows by classes."""
    if not ((probabilities >= -1e-6) & (probabilities <= 1 + 1e-6)).all():
        raise InputError("expected probabilities from 0 to 1, got other numbers or NaN")
    count, width = probabilities.shape
    keys = pa.array(list(map(str, classes))).take(np.tile(np.arange(width), count))
    offsets = pa.array(np.arange(count + 1) * width, pa.int32())
    values = pa.array(probabilities.astype(float).ravel())
    return {"label": labels, "probabilities": pa.MapArray.from_arrays(offsets, keys, values)}


def as_probabilities(postprocess: Step | None) -> Step | None:
    """Applies ``probabilities=True`` to a model whose own steps end in a softmax and labels, as Hugging Face's do."""
    *before, last = parts_of(postprocess) or [None]
    if isinstance(last, _NamingStep) and last._names and before and isinstance(before[-1], Softmax):
        if len(set(last._names)) < len(last._names):
            raise ConfigError("probabilities=True needs a different label for each class; use TopK instead")
        return chain([*before, Probabilities(last.labels, classes=last.classes)])
    raise ConfigError(
        "probabilities=True is for a classifier that names its classes: an estimator, boosted trees, or the name or "
        "folder of a Hugging Face classifier that chooses one label. For a model that gives a score for each class, "
        "such as a torch module, pass postprocess=[Softmax(), TopK(k, labels)] to the Scorer"
    )


def with_classes(postprocess: Step, find_classes: Callable[[], Sequence[Any]]) -> Step | None:
    """Gives a classifier's classes to an ``Argmax`` or ``TopK`` that has no labels.

    That is done only if no earlier step can have changed the order of the scores.
    """
    steps = list(parts_of(postprocess))
    at = next((at for at, step in enumerate(steps) if type(step) not in (Softmax, Sigmoid)), 0)
    if not isinstance(step := steps[at], Argmax | TopK) or step._names:
        return postprocess
    classes = find_classes()
    if all(type(each) is int and each == index for index, each in enumerate(classes)):
        return postprocess  # The indices say the same, and the model keeps its version.
    steps[at] = replace(step, classes=classes)
    return chain(steps)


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
    if step._names is not None and len(step._names) != scores.shape[-1]:
        raise ContractError(
            f"{type(step).__name__} has {len(step._names)} labels, but the model gives "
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
    if step.classes is not None:
        plain = (each if isinstance(each, str | int | float) else str(each) for each in step.classes)
        arguments.set_field(step, "classes", tuple(plain))
    labels: Any = step.labels
    if labels is None:
        return
    if isinstance(labels, Mapping) and set(map(str, labels)) == set(map(str, range(len(labels)))):
        labels = [label for _, label in sorted(labels.items(), key=lambda pair: int(pair[0]))]
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, list | tuple):
        labels = [each.item() if isinstance(each, np.generic) else each for each in labels]
    if (
        not isinstance(labels, list | tuple)
        or not labels
        or not all(type(x) in (str, int, bool) for x in labels)
    ):
        arguments.refuse(step, "labels", "a list of strings, one for each class")
    arguments.set_field(step, "labels", tuple(map(str, labels)))


def _show_labels(labels: Sequence[str] | None) -> str:
    if labels is None or len(labels) <= 4:
        return f"labels={labels!r}"
    return f"labels=<{len(labels):,}: {labels[0]!r}, {labels[1]!r}, ...>"
