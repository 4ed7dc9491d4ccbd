"""Noticing that a model has changed under its old version, through a file or a package that it reads.

A few rows that have an answer are scored again. If an answer differs, they are scored several times more, since a
random model differs from itself too. Such a model counts as changed only if the stored answers lie apart from the
new ones far more often than chance would have it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...checks.comparing import NEAR_ZERO, TOLERANCE
from ...scoring.settings import Settings

SAMPLE_ROWS = 32
"""A change that moves one answer in ten is found 97 times in 100. Each run draws other rows."""
_REPEATS = 4
_FALSE_ALARM = 1e-3
"""The chance that an unchanged random model is taken for a changed one."""
_FLOAT64_ROUNDING = 1e-5
"""Not far below float32's, since a float64 answer may have been computed from float32 values."""
_LOW_PRECISION_ROUNDING = 0.05
_UNLIKE = 1e12
"""The distance between answers with other labels, shapes or nulls."""

_Path = tuple[object, ...]
ByRow = Mapping[int, Sequence[Any]]
"""Answers as plain values, by the hash of their input."""


def changed_answers(
    stored: Mapping[int, Any], score: Callable[[int], ByRow], settings: Settings
) -> str | None:
    """What shows that the model has changed, or None. ``score(n)`` answers each row of the sample ``n`` times."""
    measure, first = _Measure.of(list(stored.values()), settings), score(1)
    rows = [row for row in stored if row in first]
    if not (differing := sum(measure.distance(stored[row], first[row][0]) > 0 for row in rows)):
        return None
    more = score(_REPEATS)
    distances = [measure.distances([stored[row], first[row][0], *more.get(row, ())]) for row in rows]
    is_random = any(each[1:, 1:].any() for each in distances)
    if is_random and _chance_of(sum(map(_first_lies_apart, distances)), len(rows)) > _FALSE_ALARM:
        return None
    return f"{differing} of {len(rows)} unchanged rows now get another answer"


def _first_lies_apart(distances: np.ndarray) -> bool:
    totals = distances.sum(axis=1)
    return bool(distances[0, 1:].all() and (totals[0] > totals[1:]).all())


def _chance_of(apart: int, rows: int) -> float:
    """From an unchanged model, the stored answer is as likely to be the odd one out as any other."""
    odds = 1 / (_REPEATS + 2)
    return sum(math.comb(rows, n) * odds**n * (1 - odds) ** (rows - n) for n in range(apart, rows + 1))


@dataclass(frozen=True)
class _Measure:
    """Each field of an answer is measured on its own scale."""

    floors: Mapping[_Path, float]
    rounding: Mapping[_Path, float]

    @classmethod
    def of(cls, answers: Sequence[Any], settings: Settings) -> _Measure:
        fields = defaultdict(list)
        for answer in answers:
            for path, numbers in _split(answer)[1].items():
                fields[path].append(numbers)
        # Another run may choose another engine, which is as far off in the other direction.
        allowed = max(2 * (settings.tolerance or 0), _LOW_PRECISION_ROUNDING * bool(settings.precision))
        floors, rounding = {}, {}
        for path, rows in fields.items():
            floors[path] = NEAR_ZERO * float(np.median([np.abs(row).max() for row in rows]))
            with np.errstate(over="ignore"):
                is_float32 = all((row.astype(np.float32) == row).all() for row in rows)
            rounding[path] = max(allowed, TOLERANCE if is_float32 else _FLOAT64_ROUNDING)
        return cls(floors, rounding)

    def distances(self, answers: Sequence[Any]) -> np.ndarray:
        return np.array([[self.distance(one, other) for other in answers] for one in answers])

    def distance(self, one: Any, other: Any) -> float:
        """0 where they differ by no more than rounding."""
        (rest, numbers), (other_rest, other_numbers) = _split(one), _split(other)
        if rest != other_rest:
            return _UNLIKE
        total = 0.0
        for path, values in numbers.items():
            floor, error = self.floors.get(path, 0), np.abs(values - other_numbers[path])
            size = max(np.abs(values).max(), np.abs(other_numbers[path]).max(), floor)
            if error.max() > self.rounding.get(path, TOLERANCE) * size:
                total += error.mean() / (floor or 1)
        return total


def _split(answer: Any) -> tuple[list[Any], dict[_Path, np.ndarray]]:
    """All that must be equal, and the finite floats of each field."""
    rest, numbers = [], defaultdict(list)
    for path, value in _leaves(answer, ()):
        is_number = isinstance(value, float) and math.isfinite(value)
        rest.append((path, None if is_number else repr(value)))
        if is_number:
            numbers[path].append(value)
    return rest, {path: np.array(values) for path, values in numbers.items()}


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict):
        for name in sorted(value, key=repr):
            yield from _leaves(value[name], (*path, name))
    elif isinstance(value, list):
        yield path, len(value)
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value
