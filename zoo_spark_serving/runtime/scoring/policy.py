"""When bad rows stop the job: ``on_error="fail"`` and ``max_error_rate``."""

from __future__ import annotations

import re
from collections import Counter

from ...errors import BadRowsError
from ..blocks import Failures
from ..settings import Settings

MEANINGFUL_ROWS = 100
WINDOW_ROWS = 100_000  # so that months of good rows cannot hide a stream that has gone bad


class ErrorPolicy:
    """One worker's tally for one query."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rows = 0
        self._causes: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], str] = {}

    def check(self, failures: Failures, count: int, first_row: int) -> None:
        if failures.by_row and self._settings.on_error == "fail":
            row, (stage, message) = min(failures.by_row.items())
            raise BadRowsError(
                f"row {first_row + row} of its partition failed at stage {stage!r}: {message} "
                '(on_error="record" keeps going)'
            )
        if self._settings.max_error_rate is not None:
            self._check_rate(failures, count, self._settings.max_error_rate)

    def _check_rate(self, failures: Failures, count: int, limit: float) -> None:
        self._rows += count
        for stage, message in failures.by_row.values():
            cause = (stage, re.sub(r"\d+", "0", message))
            self._causes[cause] += 1
            self._examples.setdefault(cause, message)
        failed = self._causes.total()
        if self._rows >= MEANINGFUL_ROWS and failed > limit * self._rows:
            cause, times = self._causes.most_common(1)[0]
            raise BadRowsError(
                f"{failed:,} of {self._rows:,} rows failed, over max_error_rate={limit}. "
                f"The commonest cause ({times:,} rows, stage {cause[0]!r}): {self._examples[cause]}"
            )
        if self._rows >= WINDOW_ROWS:
            self._rows = 0
            self._causes.clear()
            self._examples.clear()
