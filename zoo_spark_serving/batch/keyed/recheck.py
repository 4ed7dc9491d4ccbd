"""Notices that a model has changed while its version has not, as when it reads a file that was replaced.

A keyed job scores a few answered rows again. If an answer differs, the rows are scored several times more, since a
random model differs from itself too. A random model counts as changed only if the stored answer is the outlier in
far more rows than chance would explain.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...checks.comparing import NEAR_ZERO, NUMBERS, TOLERANCE, differences, usual_size
from ...scoring.plan import Settings

SAMPLE_ROWS = 32
"""How many rows are scored again. A change that moves one answer in ten is then found in 97 runs of 100."""
_REPEATS = 4
"""How many more times the rows are scored if an answer differs."""
_FALSE_ALARM = 1e-3
"""The chance that we allow of taking an unchanged random model for a changed one."""
_FLOAT64_ROUNDING = 1e-5
"""The relative error allowed in a float64 answer. It is this large since the model may compute in float32."""
_LOW_PRECISION_ROUNDING = 0.05
"""The relative error allowed in a model that runs with ``precision=``."""
_UNLIKE = 1e12
"""The distance between answers that differ in a label, a shape or a null. It is finite so that sums compare."""

AnswersByRow = Mapping[int, Sequence[Any]]
"""Answers as plain Python values, by the hash of their input."""


def changed_answers(
    stored: Mapping[int, Any],
    score: Callable[[int], AnswersByRow],
    settings: Settings,
    type: pa.DataType | None = None,
) -> str | None:
    """A sentence that says how the model has changed, or None. ``score(n)`` answers each row ``n`` times."""
    first = score(1)
    if not (rows := [row for row in stored if row in first]):
        return None
    answers = [_column([stored[row] for row in rows], type), _column([first[row][0] for row in rows], type)]
    # With a tolerance, two runs may choose engines that are each that far off, in opposite directions.
    allowed = max(2 * (settings.tolerance or 0), _LOW_PRECISION_ROUNDING * bool(settings.precision))
    if not (differing := np.count_nonzero(_distances(answers[0], answers[1], answers[0], allowed))):
        return None
    more = score(_REPEATS)
    for turn in range(_REPEATS):
        answers.append(_column([more[row][turn] if row in more else first[row][0] for row in rows], type))
    # The axes are one answer, another answer, and the row. Answer 0 is the stored one.
    distances = np.array(
        [[_distances(one, other, answers[0], allowed) for other in answers] for one in answers]
    )
    totals = distances.sum(axis=1)
    is_outlier = distances[0, 1:].all(axis=0) & (totals[0] > totals[1:]).all(axis=0)
    is_random = distances[1:, 1:].any()
    if is_random and _chance_of_outliers(int(is_outlier.sum()), len(rows)) > _FALSE_ALARM:
        return None
    return f"{differing} of {len(rows)} unchanged rows now get another answer"


def _column(answers: list[Any], type: pa.DataType | None) -> pa.Array:
    """The answers as an Arrow array.

    A map becomes a struct with a field for each key, so that each key's values are measured on their own scale.
    """

    def with_fields(value: Any) -> Any:
        if isinstance(value, dict):
            return {repr(key): with_fields(part) for key, part in value.items()}
        return list(map(with_fields, value)) if isinstance(value, list) else value

    return pa.array(with_fields(answers)) if "map<" in str(type) else pa.array(answers, type)


def _chance_of_outliers(outliers: int, rows: int) -> float:
    """The chance that the stored answer is the outlier in at least ``outliers`` of the ``rows``.

    This assumes an unchanged model, for which each of a row's answers is equally likely to be the outlier.
    """
    odds = 1 / (_REPEATS + 2)
    return sum(math.comb(rows, n) * odds**n * (1 - odds) ** (rows - n) for n in range(outliers, rows + 1))


def _distances(one: pa.Array, other: pa.Array, stored: pa.Array, allowed: float) -> np.ndarray:
    """How far apart each row's two answers are, or 0 if only by rounding. ``stored`` gives each field its scale."""
    usual, total = differences(stored, stored), np.zeros(len(one))
    for path, (errors, sizes, kind) in differences(one, other).items():
        if kind != NUMBERS:
            total += np.where(errors > 0, _UNLIKE, 0)
            continue
        stored_sizes = usual[path].sizes if path in usual else sizes
        floor = NEAR_ZERO * usual_size(stored_sizes)
        with np.errstate(over="ignore"):
            is_float32 = (stored_sizes.astype(np.float32) == stored_sizes).all()
            rounding = max(allowed, TOLERANCE if is_float32 else _FLOAT64_ROUNDING)
            total += np.where(errors > rounding * np.maximum(sizes, floor), errors / (floor or 1), 0)
    return np.minimum(total, _UNLIKE)
