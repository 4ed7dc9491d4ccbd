"""Whether a row's answer depends on the other rows of its batch. The driver and the workers both ask this.

Scoring a row alone or in another order only raises a suspicion, since a batch of another shape also rounds in another
way, and a tree or an argmax can turn that into a large difference. The proof is a batch of the same shape, in which
the row stands at the same place among copies of itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .comparing import TOLERANCE, Answers

Score = Callable[[np.ndarray], Answers | None]
"""Answers the rows at these positions in one batch, or gives None where the model refuses that batch."""

_RANDOM = 1e-3
_BEYOND_ROUNDING = 3e-2  # in half precision too
_MOST_SUSPECTS = 3
_REPEATS = 4


@dataclass(frozen=True)
class Dependence:
    row: int
    among_others: str
    by_itself: str
    is_in_numbers: bool
    """More than a label has changed, so it is no tie that rounding has tipped."""

    def __str__(self) -> str:
        return f"gets {self.among_others} among other rows, and {self.by_itself} by itself"


@dataclass(frozen=True)
class Finding:
    dependences: tuple[Dependence, ...] = ()
    rounding: float = 0.0
    """The largest difference that was not due to a row's neighbours. It is infinite for a random model."""


def examine(
    score: Score, together: Answers, reordered: np.ndarray, alone: Sequence[int], allowed: float = TOLERANCE
) -> Finding:
    """``together`` answers all the rows. Those in ``reordered`` are scored in that order, and others ``alone``."""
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
    # The batch's size or a row's place in it would show in every row, and not among copies.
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


def _repeated(score: Score, count: int) -> tuple[Answers | None, float]:
    """The answers for all the rows, and how far they move when the very same batch is scored again."""
    first, noise = score(np.arange(count)), 0.0
    for _ in range(_REPEATS if count < 16 else 1):
        if first is None or (again := score(np.arange(count))) is None:
            return None, math.inf
        noise = max(noise, float(first.gaps(again).max()))
    return first, noise
