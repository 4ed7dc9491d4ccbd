"""How far each feature has moved between two profiles, as a population stability index (PSI).

The PSI is the sum over some bins of ``(now - before) * ln(now / before)``, where those are the bin's shares. The bins
are the baseline's deciles or the common categories, and one more holds the nulls. Few rows give a large PSI by chance
alone, so a feature has drifted only if a likelihood-ratio test also rules chance out.
"""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..core.errors import ConfigError, printable
from .summary import (
    FEWEST_VALUES,
    INFINITY,
    AnyFeature,
    CategoryFeature,
    NumberFeature,
    Profile,
    feature_name,
)

USUAL_LIMIT = 0.25
"""By custom a PSI above this is a large shift. A report points it out where the job has no ``max_drift``."""
_LEAST_SHARE = 1e-4
"""An empty bin counts as this share, as in Evidently, since the logarithm of 0 is infinite."""
_BINS, _FEWEST_BINS, _ROWS_IN_A_BIN = 10, 4, 20
_OWN_BIN = ((0.05, 10), (0.005, 30))
"""A category has a bin of its own if, in either profile, it has one of these shares and that many rows."""
_FEWEST_TO_SPLIT = 200
"""From this many rows on, the other categories get two bins: one for those that the baseline has, and one for new."""
_CHANCE = 1e-4
"""The chance of a false alarm that is allowed for all of a job's features together."""

MaxDrift: TypeAlias = float | Mapping[str, float]


@dataclass(frozen=True)
class Shift:
    """How far one feature has moved."""

    column: str
    part: str
    psi: float
    is_beyond_chance: bool

    @property
    def is_large_by_chance(self) -> bool:
        return self.psi > USUAL_LIMIT and not self.is_beyond_chance

    def __str__(self) -> str:
        return printable(f"{feature_name(self.column, self.part)} {self.psi:.2f}")


def pairs_of(baseline: Profile, profile: Profile) -> list[tuple[AnyFeature, AnyFeature]]:
    """Each of the profile's features that can be compared, after its like in the baseline."""
    names = {profile.output: baseline.output}
    inputs = [[name for name in each.columns if name != each.output] for each in (profile, baseline)]
    if len(inputs[0]) == len(inputs[1]) == 1:  # A stream's message is what a batch job had in a column.
        names[inputs[0][0]] = inputs[1][0]
    known = {(each.column, each.part, type(each)): each for each in baseline.features}
    pairs = ((known.get((names.get(f.column, f.column), f.part, type(f))), f) for f in profile.features)
    return [
        (before, now) for before, now in pairs if before and min(before.count, now.count) >= FEWEST_VALUES
    ]


def shifts_between(baseline: Profile, profile: Profile) -> tuple[Shift, ...]:
    """The largest comes first."""
    pairs, shifts = pairs_of(baseline, profile), []
    for before, now in pairs:
        shares, sizes = _binned(before, now), np.array([[_worth(before)], [_worth(now)]])
        # In a small sample, a bin is often empty by chance. It then counts as half a row.
        floored = np.where(shares > 0, shares, np.maximum(_LEAST_SHARE, 0.5 / sizes))[:, shares.any(axis=0)]
        psi = float(np.sum((floored[1] - floored[0]) * np.log(floored[1] / floored[0])))
        shifts.append(Shift(now.column, now.part, psi, _chance(shares * sizes) * len(pairs) < _CHANCE))
    return tuple(sorted(shifts, key=lambda shift: -shift.psi))


def drift_by_column(shifts: Sequence[Shift]) -> dict[str, float]:
    """A column's PSI is that of its part that has moved most."""
    found: dict[str, float] = {}
    for shift in shifts:
        found.setdefault(shift.column, shift.psi)
    return found


def drifted(shifts: Sequence[Shift], max_drift: MaxDrift) -> tuple[Shift, ...]:
    """For each column that is over its limit and beyond chance, the part that has moved most."""
    found: dict[str, Shift] = {}
    for shift in shifts:
        limit = max_drift.get(shift.column, math.inf) if isinstance(max_drift, Mapping) else max_drift
        if shift.is_beyond_chance and shift.psi > limit:
            found.setdefault(shift.column, shift)
    return tuple(found.values())


def check_max_drift(given: Any) -> None:
    def is_a_limit(limit: Any) -> bool:
        return isinstance(limit, numbers.Real) and not isinstance(limit, bool) and 0 < float(limit) < math.inf

    limits = list(given.values()) if isinstance(given, Mapping) else [given]
    if given is not None and not (limits and all(map(is_a_limit, limits))):
        raise ConfigError(
            f"max_drift must be a PSI above 0, such as 0.25, or a dict of them by column, got {given!r:.200}"
        )


def _worth(feature: AnyFeature) -> float:
    """The size of a sample whose shares would vary as much as the feature's, with the sketch's own error."""
    sketch = feature.worth if isinstance(feature, NumberFeature) else 0
    return 1 / (1 / feature.count + 1 / sketch) if sketch else feature.count


def _binned(before: Any, now: Any) -> np.ndarray:
    """A row of the bins' shares for each of the two features. The last bin holds the nulls."""
    if isinstance(before, NumberFeature):
        shares = _in_deciles(before, now) if before.values and now.values else np.ones((2, 1))
    else:
        can_tell = min(each.count - each.nulls for each in (before, now)) >= FEWEST_VALUES
        shares = _in_categories(before, now) if can_tell else np.ones((2, 1))
    nulls = np.array([[each.nulls / each.count] for each in (before, now)])
    return np.hstack([np.where(shares > 1e-9, shares, 0) * (1 - nulls), nulls])


def _in_deciles(before: NumberFeature, now: NumberFeature) -> np.ndarray:
    fewest = min(each.count - each.nulls for each in (before, now))
    bins, shares = min(max(fewest // _ROWS_IN_A_BIN, _FEWEST_BINS), _BINS), np.diff([0, *before.at_most])
    edges = {(before.quantile(number / bins), True) for number in range(1, bins)}
    # A value that fills a bin gets one of its own. Otherwise a column of zeros could turn negative unseen.
    fills_a_bin = np.subtract(before.at_most, before.below) >= 1 / bins
    edges |= {(before.values[at], side) for at in np.flatnonzero(fills_a_bin) for side in (False, True)}
    # Where such values are most of the column, the deciles say nothing of the rest, so that gets its own quartiles.
    rest = np.cumsum(np.where(fills_a_bin, 0, shares))
    if (
        rest[-1] < _FEWEST_BINS / bins
        and rest[-1] * fewest >= _FEWEST_BINS * _ROWS_IN_A_BIN
        and fills_a_bin.any()
    ):
        edges |= {
            (before.values[at], True) for at in np.searchsorted(rest, rest[-1] * np.array([0.25, 0.5, 0.75]))
        }
    ordered = sorted(edges | {(-INFINITY, True), (INFINITY, False)})
    return np.diff([[0, *(each.share_up_to(*edge) for edge in ordered), 1] for each in (before, now)])


def _in_categories(*features: CategoryFeature) -> np.ndarray:
    before, now = Counter[int](), Counter[int]()
    for counted, feature in zip((before, now), features, strict=True):
        for category in feature.categories:
            counted[category.id] += category.rows
    ids, totals = list(before + now), np.array([[each.count - each.nulls] for each in features])
    counts = np.array([[counted[id] for id in ids] for counted in (before, now)], float)
    has_own = np.any(
        [(counts >= np.maximum(share * totals, rows)).any(axis=0) for share, rows in _OWN_BIN], axis=0
    )
    binned = counts[:, has_own]
    if totals.min() >= _FEWEST_TO_SPLIT and (counts.sum(axis=1, keepdims=True) == totals).all():
        # A value that the baseline has once would be new to the rest of it. That is how many new ones to expect.
        new = [[counts[0, ~has_own & (counts[0] == 1)].sum()], [counts[1, ~has_own & (counts[0] == 0)].sum()]]
        binned = np.hstack([binned, new])
    return np.hstack([binned, totals - binned.sum(axis=1, keepdims=True)]) / totals


def _chance(counts: np.ndarray) -> float:
    """The p-value of a G-test that both rows of ``counts`` come from one distribution."""
    from scipy.special import chdtrc, rel_entr

    counts = counts[:, counts.any(axis=0)]
    expected = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    return (
        float(chdtrc(counts.shape[1] - 1, 2 * rel_entr(counts, expected).sum()))
        if counts.shape[1] > 1
        else 1.0
    )
