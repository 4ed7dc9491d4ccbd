"""When bad rows stop the job: ``on_error="fail"`` and ``max_error_rate``."""

from __future__ import annotations

import re
from collections import Counter

from ..core.errors import BadRowsError
from ..reading.blocks import Failures
from .settings import Settings

MEANINGFUL_ROWS = FEW_ROWS = 100
WINDOW_ROWS = 100_000  # so that months of good rows cannot hide a stream that has gone bad


class ErrorPolicy:
    """One worker's tally for one query."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start_afresh()

    def check(self, failures: Failures, count: int, first_row: int) -> None:
        if failures.by_row and self._settings.on_error == "fail":
            row, (stage, message) = min(failures.by_row.items())
            raise BadRowsError(
                f"row {first_row + row} of its partition failed at stage {stage!r}: {message} "
                '(on_error="record" keeps going)'
            )
        if (limit := self._settings.max_error_rate) is not None:
            self._count(failures, count)
            # Short of that, good rows may yet make up for them.
            if self._rows >= MEANINGFUL_ROWS and self._causes.total() > limit * max(self._rows, WINDOW_ROWS):
                self._stop()
            if self._rows >= WINDOW_ROWS:
                self._start_afresh()

    def judge(self, is_whole_input: bool) -> None:
        """After a task's last row. Other tasks may make up for a few adjacent bad rows, so those are excused."""
        limit = self._settings.max_error_rate
        excused = 0 if is_whole_input else min(self._longest_run, FEW_ROWS)
        if (
            limit is not None
            and self._rows >= MEANINGFUL_ROWS
            and self._causes.total() - excused > limit * self._rows
        ):
            self._stop()

    def _start_afresh(self) -> None:
        self._rows = self._run = self._longest_run = 0
        self._last_failed = -1
        self._causes: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], str] = {}

    def _count(self, failures: Failures, count: int) -> None:
        for row, (stage, message) in sorted(failures.by_row.items()):
            cause = (stage, re.sub(r"\d+", "0", message))
            self._causes[cause] += 1
            self._examples.setdefault(cause, message)
            self._run = self._run + 1 if self._rows + row == self._last_failed + 1 else 1
            self._last_failed, self._longest_run = self._rows + row, max(self._longest_run, self._run)
        self._rows += count

    def _stop(self) -> None:
        cause, times = self._causes.most_common(1)[0]
        raise BadRowsError(
            f"{self._causes.total():,} of {self._rows:,} rows failed, over "
            f"max_error_rate={self._settings.max_error_rate}. "
            f"The commonest cause ({times:,} rows, stage {cause[0]!r}): {self._examples[cause]}"
        )
