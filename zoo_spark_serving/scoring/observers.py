"""Observers see each scored slice, with its inputs and its results, before it leaves the worker.

An observer is a generator that passes the slices on. It may count them, hold them back, or raise to fail the task.
The one in this file applies ``on_error="fail"`` and ``max_error_rate``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..core.errors import BadRowsError
from ..core.tally import MEANINGFUL_ROWS, Tally, too_many_bad_rows
from .plan import Settings
from .results import ScoredSlice

Observer = Callable[[Iterator[ScoredSlice]], Iterator[ScoredSlice]]

WINDOW_ROWS = 100_000
"""The count starts afresh after this many rows, so that months of good rows cannot hide input that has gone bad."""
_MOST_EXCUSED = 100
"""At the end of a task, the longest stretch of consecutive bad rows is not counted, up to this many rows."""


class ErrorPolicy:
    """An observer that stops a job for its bad rows. A worker keeps one for all the tasks of a query."""

    def __init__(self, settings: Settings, sees_whole_input: bool = False) -> None:
        self._settings, self._sees_whole_input = settings, sees_whole_input
        self._start_afresh()

    def __call__(self, slices: Iterator[ScoredSlice]) -> Iterator[ScoredSlice]:
        first_row, has_limit = 0, self._settings.max_error_rate is not None
        for scored in slices:
            if scored.failures and self._settings.on_error == "fail":
                row, (stage, message) = min(scored.failures.items())
                raise BadRowsError(
                    f"row {first_row + row} of its partition failed at stage {stage!r}: {message} "
                    '(on_error="record" keeps going)'
                )
            if has_limit:
                self._count(scored)
                # Within a task, the rest of the window may yet make up for the bad rows.
                self._judge(among=max(self._tally.rows, WINDOW_ROWS))
                if self._tally.rows >= WINDOW_ROWS:
                    self._start_afresh()
            first_row += len(scored)
            yield scored
        if has_limit:
            # Bad rows often sit together, and other tasks may make up for them. So one short stretch is excused.
            self._judge(excused=0 if self._sees_whole_input else min(self._longest_stretch, _MOST_EXCUSED))

    def _start_afresh(self) -> None:
        self._tally = Tally()
        self._stretch = self._longest_stretch = 0
        self._last_failed = -1

    def _count(self, scored: ScoredSlice) -> None:
        for row in (self._tally.rows + position for position in sorted(scored.failures)):
            self._stretch = self._stretch + 1 if row == self._last_failed + 1 else 1
            self._last_failed, self._longest_stretch = row, max(self._longest_stretch, self._stretch)
        self._tally += Tally.of(len(scored), scored.failures.values())

    def _judge(self, among: int | None = None, excused: int = 0) -> None:
        tally, limit = self._tally, self._settings.max_error_rate
        verdict = too_many_bad_rows(tally, limit, among=among, excused=excused)
        if verdict and tally.rows >= MEANINGFUL_ROWS:
            cause = tally.causes[0]
            raise BadRowsError(
                f"{verdict}. The commonest cause ({cause.rows:,} rows, stage {cause.stage!r}): {cause.message}"
            )
