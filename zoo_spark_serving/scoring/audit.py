"""Scoring a few rows again while a job runs, alone and in another order, to see that neighbours change no answer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from ..checks.comparing import TOLERANCE, Score, TrialOutputs, examine
from ..core.errors import ModelError
from .plan import Plan

_FIRST_ROWS = 1024
"""The first audit comes after this many rows, which is about as many as the driver has checked."""
_LONGEST_INTERVAL = 2**20
"""The interval between audits grows with the rows scored so far, up to this many rows."""
_SHARE, _ALLOWANCE_SECONDS = 0.01, 0.01
"""All audits together may take ``_SHARE`` of the time that the worker has been busy, plus ``_ALLOWANCE_SECONDS``."""
_LONGEST_WAIT_SECONDS = 0.05
"""A pause between slices counts as work up to this length, since Spark reads and writes rows in it."""
_MOST_ROWS, _CALL_SECONDS = 128, 0.002
"""An audit picks as many rows as the model scores in ``_CALL_SECONDS``, but at least 2 and at most ``_MOST_ROWS``."""


class Audit:
    """Decides when a worker audits the rows of one query, and raises if a row's answer depends on other rows."""

    def __init__(self, plan: Plan) -> None:
        signature = plan.signature
        is_alone = (plan.settings.fixed_batch_size or signature.max_batch or plan.info.max_batch) == 1
        self._is_on = plan.traits.may_be_compared and not is_alone and signature.rounding < math.inf
        self._allowed = max(TOLERANCE, min(10 * signature.rounding, 0.1))
        self._counts_labels = not plan.info.is_half_precision
        self._rows, self._next_at, self._doubts = 0, _FIRST_ROWS, 0
        self._scoring_seconds, self._busy_seconds, self._own_seconds = 0.0, 0.0, 0.0
        self._last_at = time.perf_counter()
        self._random = np.random.default_rng()

    def is_due(self, rows: int, seconds: float) -> bool:
        """Counts a slice that has been scored, and says whether to audit it."""
        self._rows, self._scoring_seconds = self._rows + rows, self._scoring_seconds + seconds
        before, self._last_at = self._last_at, time.perf_counter()
        self._busy_seconds += min(self._last_at - before, seconds + _LONGEST_WAIT_SECONDS)
        least_cost = 3 * self._scoring_seconds / self._rows
        is_paid_for = self._own_seconds + least_cost <= _ALLOWANCE_SECONDS + _SHARE * self._busy_seconds
        return self._is_on and rows > 1 and self._rows >= self._next_at and is_paid_for

    def run(
        self, score: Score, answers: TrialOutputs, has_null: np.ndarray, batch_size: int,
        show: Callable[[int], str],
    ) -> None:  # fmt: skip
        """Scores some rows again, and compares with their ``answers``. Rows with a null are tried first."""
        started = time.perf_counter()
        good = np.flatnonzero(answers.predictions.is_valid())
        ranked = self._random.permutation(good)
        ranked = ranked[np.argsort(~has_null[ranked], kind="stable")]
        if len(good) > 1:
            first = max(int(np.searchsorted(good, ranked[0])) - batch_size // 2, 0)
            batch = good[first : first + max(batch_size, 2)]
            picked = np.searchsorted(batch, ranked[np.isin(ranked, batch)][: self._rows_at_once(len(batch))])
            finding = examine(
                lambda rows: score(batch[rows]), answers[batch], picked, [int(picked[0])], self._allowed
            )
            self._is_on = finding.rounding < math.inf
            for each in finding.dependences:
                # One changed label may have been a tie, so it takes two of those to stop the job.
                self._doubts += 2 if each.is_in_numbers else self._counts_labels
                if self._doubts >= 2:
                    raise ModelError(
                        f"the model mixes rows: the row {show(batch[each.row])} {each}. Look for a mean, a rank, a "
                        "sort or a filling of nulls over the whole batch. To score each row alone, pass "
                        "batch_size=1. If it is meant so, pass zs.Model(model, deterministic=False)"
                    )
        self._next_at = self._rows + min(self._rows // 2, _LONGEST_INTERVAL)
        self._own_seconds += time.perf_counter() - started

    def _rows_at_once(self, batch_size: int) -> int:
        by_time = _CALL_SECONDS * self._rows / max(self._scoring_seconds, 1e-9)
        return int(max(2, min(by_time, _MOST_ROWS, batch_size // 2)))
