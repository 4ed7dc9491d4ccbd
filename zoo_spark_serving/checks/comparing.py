"""Comparing a model's answers for the same rows between two runs.

``gaps`` measures the difference, row by row, for every check in the package. Two comparisons are built on it here,
since both the driver and the workers make them. ``examine`` compares a row's answers in different batches, and a
``Reference`` compares a worker's answers with the driver's.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.columns.reading import fields_of, is_list, is_plain_number, leaf_values, lengths_of, null_mask
from ..core.columns.table import NOT_FOR_ARROW, TABLE, is_table
from ..core.errors import ModelError, describe
from ..core.tensors import Tensors

TOLERANCE = 1e-4
"""Two answers agree if they differ by no more than this share of the row's largest output."""
NEAR_ZERO = 0.1
"""An output near 0 is the sum of larger terms, and has their rounding error. So when errors are made relative, an
output counts as at least this share of the median output.
"""
_TINY = float(np.finfo(np.float32).tiny)

Path = tuple[Any, ...]
"""The fields that lead to one of a model's outputs."""


class Difference(NamedTuple):
    """How one of the model's outputs differs. Each row has an entry: its largest error, and its largest value."""

    errors: np.ndarray
    sizes: np.ndarray
    kind: str
    """``NUMBERS``, ``LABELS`` or ``SHAPES``."""


NUMBERS, LABELS, SHAPES = "numbers", "labels", "shapes"


def differences(wanted: pa.Array, got: pa.Array) -> dict[Path, Difference]:
    """How ``got`` differs from ``wanted``, for each output. A key is the output's path, followed by the ``kind``.

    Floats differ by an amount. Labels and integers are right or wrong, and so are lengths and nulls.
    """
    found: dict[Path, Difference] = {}
    for path, kind, owners, errors, sizes in _compared(wanted, got, np.arange(len(wanted)), ()):
        by_row = (_largest_by_row(each, owners, len(wanted)) for each in (errors, sizes))
        found[(*path, kind)] = Difference(next(by_row), next(by_row), kind)
    return found


def usual_size(sizes: np.ndarray) -> float:
    """The lower median, which a few huge rows do not move."""
    return float(np.sort(sizes)[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def gaps(
    wanted: pa.Array,
    got: pa.Array,
    like: pa.Array | None = None,
    ignored: Sequence[str] = (),
    least: float = 0.0,
) -> np.ndarray:
    """Each row's largest error, as a share of its largest value.

    The rows ``like`` give the median output for ``NEAR_ZERO``; by default ``wanted`` does. Differences of the
    ``ignored`` kinds do not count. No value counts as smaller than ``least``.
    """
    usual = {} if like is None else differences(like, like)
    worst = np.zeros(len(wanted))
    for path, (errors, sizes, kind) in differences(wanted, got).items():
        if kind not in ignored and errors.any():
            floor = NEAR_ZERO * usual_size(usual[path].sizes if path in usual else sizes)
            worst = np.maximum(worst, errors / np.maximum(sizes, max(floor, least, _TINY)))
    return worst


def agree(wanted: pa.Array, got: pa.Array, tolerance: float = TOLERANCE) -> bool:
    return len(wanted) == len(got) and bool((gaps(wanted, got) <= tolerance).all())


def _compared(
    wanted: pa.Array, got: pa.Array, owners: np.ndarray, path: Path
) -> Iterator[tuple[Path, str, np.ndarray, np.ndarray, np.ndarray]]:
    """Walks into lists and structs. ``owners`` says which row each entry belongs to."""
    is_null, is_other_null = null_mask(wanted), null_mask(got)
    is_unlike, are_lists = is_null != is_other_null, is_list(wanted.type) and is_list(got.type)
    if are_lists:
        is_unlike |= lengths_of(wanted) != lengths_of(got)
    if is_unlike.any():
        yield path, SHAPES, owners, np.where(is_unlike, math.inf, 0), np.ones(len(owners))
    if not (is_left := ~(is_unlike | is_null)).all():
        wanted, got, owners = wanted.filter(pa.array(is_left)), got.filter(pa.array(is_left)), owners[is_left]
    if are_lists:
        owners = np.repeat(owners, lengths_of(wanted))
        yield from _compared(wanted.flatten(), got.flatten(), owners, (*path, "[]"))
    elif pa.types.is_struct(wanted.type) and pa.types.is_struct(got.type):
        one, other, nulls = fields_of(wanted), fields_of(got), pa.nulls(len(owners))
        for name in one | other:
            yield from _compared(one.get(name, nulls), other.get(name, nulls), owners, (*path, name))
    elif pa.types.is_map(wanted.type) and wanted.type == got.type:
        entries = pa.list_(pa.struct([("key", wanted.type.key_type), ("value", wanted.type.item_type)]))
        as_lists = (pa.array(each.to_pylist(), entries) for each in (wanted, got))
        yield from _compared(next(as_lists), next(as_lists), owners, path)
    elif len(owners):
        yield path, *_of_values(wanted, got, owners)


def _of_values(
    wanted: pa.Array, got: pa.Array, owners: np.ndarray
) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    types = (wanted.type, got.type)
    if not all(map(is_plain_number, types)):
        is_wrong = [one != other for one, other in zip(wanted.to_pylist(), got.to_pylist(), strict=True)]
        return LABELS, owners, np.array(is_wrong, float), np.ones(len(owners))
    one, other = leaf_values(wanted), leaf_values(got)
    if not any(map(pa.types.is_floating, types)):
        return LABELS, owners, (one != other).astype(float), np.ones(len(owners))
    with np.errstate(all="ignore"):
        errors = np.abs(one.astype(float) - other)
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    errors = np.where(is_same, 0, np.where(np.isnan(errors), math.inf, errors))
    return NUMBERS, owners, errors, np.where(np.isfinite(one), np.abs(one.astype(float)), 0)


def _largest_by_row(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    largest = np.zeros(count)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    largest[owners[starts]] = np.maximum.reduceat(values, starts)
    return largest


@dataclass(frozen=True)
class TrialOutputs:
    """What a model gave for some rows in a trial call, kept in order to compare it with another call's."""

    predictions: pa.Array
    outputs: Mapping[Any, pa.Array] = field(default_factory=dict)
    """What each model returned before ``postprocess`` or an ensemble changed it. Padding may change its lengths."""
    ignores_predictions: bool = False
    """Ignore ``predictions``: a built-in step such as argmax hides small differences and enlarges rounding errors."""

    @classmethod
    def joined(cls, parts: Sequence[TrialOutputs], positions: Sequence[np.ndarray]) -> TrialOutputs:
        """Puts the parts together in row order. Each part answers the rows at its ``positions``."""
        outputs = defaultdict(list)
        for key, output in (item for part in parts for item in part.outputs.items()):
            outputs[key].append(output)
        whole = {key: _concatenated(each) for key, each in outputs.items() if len(each) == len(parts)}
        ignores_predictions = all(part.ignores_predictions for part in parts) and bool(whole)
        joined = cls(_concatenated([part.predictions for part in parts]), whole, ignores_predictions)
        return joined[np.argsort(np.concatenate(positions))]

    def __len__(self) -> int:
        return len(self.predictions)

    def __getitem__(self, rows: Any) -> TrialOutputs:
        taken = pa.array(np.asarray(rows), pa.int64())
        outputs = {key: output.take(taken) for key, output in self.outputs.items()}
        return TrialOutputs(self.predictions.take(taken), outputs, self.ignores_predictions)

    def gaps(
        self, got: TrialOutputs, like: TrialOutputs | None = None, labels: bool = True, least: float = 0.0
    ) -> np.ndarray:
        """Applies the function ``gaps`` to the predictions and the outputs. Without ``labels``, only floats count."""
        ignored, worst = [] if labels else [LABELS, SHAPES], np.zeros(len(self))
        if not (self.ignores_predictions and got.ignores_predictions):
            usual = None if like is None else like.predictions
            worst = gaps(self.predictions, got.predictions, usual, ignored, least)
        for key in self.outputs.keys() & got.outputs.keys():
            usual = None if like is None else like.outputs.get(key)
            found = gaps(self.outputs[key], got.outputs[key], usual, [*ignored, SHAPES], least)
            worst = np.maximum(worst, found)
        return worst

    def shown(self, row: int) -> str:
        return shortened(self.predictions[row].as_py())


def shortened(value: Any, length: int = 150) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]} ..."


def _concatenated(arrays: list[pa.Array]) -> pa.Array:
    if all(array.type == arrays[0].type for array in arrays):
        return pa.concat_arrays(arrays)
    try:
        schemas = [pa.schema({"": array.type}) for array in arrays]
        (common,) = pa.unify_schemas(schemas, promote_options="permissive").types
        return pa.concat_arrays([array.cast(common, safe=False) for array in arrays])
    except NOT_FOR_ARROW:
        return pa.array([repr(value) for array in arrays for value in array.to_pylist()])


# Comparing a row's answers in different batches


Score = Callable[[np.ndarray], TrialOutputs | None]
"""Scores the rows at these positions in one batch, or gives None where the model refuses that batch."""

_RANDOM = 1e-3
"""A model counts as random if scoring the same batch again moves an answer by more than this share."""
_BEYOND_ROUNDING = 3e-2
"""No rounding explains a larger gap than this, even in half precision."""
_MOST_SUSPECTS = 3
"""Of the rows whose answers differ, only this many are looked into, the worst first."""
_REPEATS = 4
"""How often a small batch is scored again to see whether the model is random."""


@dataclass(frozen=True)
class Dependence:
    """A row whose answer depends on the other rows of its batch, with both answers as text."""

    row: int
    among_others: str
    by_itself: str
    is_in_numbers: bool
    """Floats differ too. If only a label differs, rounding may have decided a tie."""

    def __str__(self) -> str:
        return f"gets {self.among_others} among other rows, and {self.by_itself} by itself"


@dataclass(frozen=True)
class Finding:
    dependences: tuple[Dependence, ...] = ()
    rounding: float = 0.0
    """The largest finite gap between a row's answers in different batches, or infinity for a random model.

    If there are no ``dependences``, this is the model's rounding error.
    """


def examine(
    score: Score,
    together: TrialOutputs,
    reordered: np.ndarray,
    alone: Sequence[int],
    allowed: float = TOLERANCE,
) -> Finding:
    """Finds out whether a row's answer depends on the other rows of its batch.

    ``together`` holds the answers for all rows in one batch. The rows in ``reordered`` are scored again in that
    order, and each of those in ``alone`` by itself. A difference there only raises a suspicion: a batch of another
    shape rounds in another way, and a tree or an argmax can make that large. So a suspect is then scored in a batch
    of the same shape that holds only copies of it.
    """
    gaps, is_refused = np.zeros(len(together)), np.zeros(len(together), bool)
    for rows in (reordered, *(np.array([row]) for row in alone)):
        if (answers := score(rows)) is None:
            is_refused[rows] = True
        else:
            gaps[rows] = np.maximum(gaps[rows], together[rows].gaps(answers, together))
    rounding = float(gaps.max(initial=0, where=np.isfinite(gaps)))
    suspects = np.flatnonzero((gaps > allowed) | is_refused)
    if not len(suspects):
        return Finding((), rounding)
    again, noise = _repeated(score, len(together))
    if again is None or (noise > _RANDOM and gaps.max() <= 10 * noise):
        return Finding((), math.inf)
    # A model may depend on the batch's size or on a row's position. That changes every row that is scored alone,
    # and a batch of copies would not show it.
    strikes_all = len(alone) > 1 and bool((gaps[list(alone)] > max(_BEYOND_ROUNDING, 10 * noise)).all())
    found = []
    for row in map(int, suspects[np.argsort(-gaps[suspects], kind="stable")][:_MOST_SUSPECTS]):
        other, place = (score(np.array([row])), 0) if strikes_all else (score(np.full(len(again), row)), row)
        if other is None:
            found.append(Dependence(row, again.shown(row), "an error", False))
        elif strikes_all or again[[row]].gaps(other[[place]], again)[0] > max(allowed, 10 * noise):
            is_in_numbers = again[[row]].gaps(other[[place]], again, labels=False)[0] > allowed
            found.append(Dependence(row, again.shown(row), other.shown(place), bool(is_in_numbers)))
    return Finding(tuple(found), math.inf if noise > _RANDOM else rounding)


def _repeated(score: Score, count: int) -> tuple[TrialOutputs | None, float]:
    """The answers for all the rows, and how far they move when the very same batch is scored again."""
    first, noise = score(np.arange(count)), 0.0
    for _ in range(_REPEATS if count < 16 else 1):
        if first is None or (again := score(np.arange(count))) is None:
            return None, math.inf
        noise = max(noise, float(first.gaps(again).max()))
    return first, noise


# Comparing a worker's answers with the driver's


_LEAST_SIZE = 1e-3
"""An output counts as at least this large, since a smaller one may be only rounding, which varies by machine."""
_ON_A_GPU = 1e-2
"""The least tolerance for a worker with a GPU, which rounds differently from the driver's CPU."""
_FRESH_SECONDS = 3600
"""For this long after the driver gave its answers, every worker must reproduce them. See ``Reference.fresh_until``."""


@dataclass(frozen=True)
class Reference:
    """Some rows with the driver's answers. They travel with a job, and each worker must first reproduce them."""

    cases: tuple[tuple[Tensors, TrialOutputs], ...]
    tolerance: float
    compares_labels: bool
    """Whether labels, integers and shapes must match too. Otherwise only floats are compared, as always on a GPU."""
    output_type: pa.DataType | None
    environment: Mapping[str, str]
    """The driver's versions of Python and the libraries, and its time zone."""
    fresh_until: float = field(default_factory=lambda: time.time() + _FRESH_SECONDS)
    """After this time, a worker is compared only if its ``environment`` differs from the driver's.

    The driver's answers may be out of date by then, since a model may read the date or call a service.
    """

    def with_cases(self, cases: Sequence[tuple[Tensors, TrialOutputs]]) -> Reference:
        return replace(self, cases=tuple(cases), fresh_until=time.time() + _FRESH_SECONDS)

    def reproduce(
        self, score: Callable[[Tensors], TrialOutputs], here: Mapping[str, str], on_gpu: bool
    ) -> None:
        """Raises ``ModelError`` if ``score`` gives other answers. ``here`` is this worker's ``environment``."""
        other = [name for name, value in self.environment.items() if here.get(name, value) != value]
        if not other and time.time() > self.fresh_until:
            return
        for batch, wanted in self.cases:
            if found := self._disagreement(score, batch, wanted, on_gpu):
                causes = ", ".join(
                    f"{name} is {here[name]} here and {self.environment[name]} there" for name in other
                )
                cure = (
                    f"{causes}. Give the workers the driver's, as zoo-spark-serving pack does"
                    if other
                    else "Both have the same libraries, so look for a file, a variable or a service that the model "
                    "reads, or a part of it that does not survive pickling"
                )
                raise ModelError(
                    f"a worker does not give the driver's answers: {found}. {cure}. If its answers are meant to "
                    "differ, pass zs.Model(model, deterministic=False)"
                )

    def _disagreement(
        self, score: Callable[[Tensors], TrialOutputs], batch: Tensors, wanted: TrialOutputs, on_gpu: bool
    ) -> str | None:
        tolerance, labels = max(self.tolerance, _ON_A_GPU * on_gpu), self.compares_labels and not on_gpu
        try:
            gaps = wanted.gaps(got := score(batch), labels=labels, least=_LEAST_SIZE)
            # A model that is random only now and then may have looked steady on the driver.
            if gaps.max() <= tolerance or got.gaps(score(batch)).max() > tolerance:
                return None
        except ModelError:
            raise
        except Exception as error:
            return f"on rows that the driver has scored, such as {shown_row(batch, 0)}, it raised {describe(error)}"
        row = int(gaps.argmax())
        return f"the row {shown_row(batch, row)} gets {got.shown(row)}, and got {wanted.shown(row)} on the driver"


def shown_row(batch: Tensors, position: int) -> str:
    """Shows the start of one row of a batch, for an error message."""
    row: dict[str, Any] = {name: tensor[position : position + 1] for name, tensor in batch.items()}
    if is_table(row):
        return shortened(row[TABLE].to_pylist()[0], 250)
    values = {name: getattr(tensor, "values", tensor).ravel()[:8].tolist() for name, tensor in row.items()}
    return shortened(next(iter(values.values())) if len(values) == 1 else values)
