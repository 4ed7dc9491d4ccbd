"""When failures stop a stream: a model that fails nearly everything, or more bad messages than the user allows."""

from __future__ import annotations

import math
from collections import deque

from ...core.errors import BadRowsError, ModelError
from ...core.tally import MEANINGFUL_ROWS, MODEL_STAGES, Tally, too_many_bad_rows

NEARLY_ALL = 0.9
WINDOW_MESSAGES = 10_000
"""For ``max_error_rate``. Months of good messages must not hide a stream that has gone bad."""
_EXPECTED_FAILURES = 10
"""A window is long enough to allow so many, however small the rate."""


def fails_nearly_all(tally: Tally, max_error_rate: float | None) -> bool:
    """Of the messages that reached the model. A user who allows more has the last word."""
    return tally.failed_in_model > max(NEARLY_ALL, max_error_rate or 0) * tally.reached_model


def is_failing(tally: Tally, max_error_rate: float | None) -> bool:
    return tally.reached_model >= MEANINGFUL_ROWS and fails_nearly_all(tally, max_error_rate)


def failing_model(tally: Tally, version: str) -> ModelError:
    return ModelError(
        f"model version {version} failed on {tally.failed_in_model:,} of the last {tally.reached_model:,} messages "
        "that reached it, so the job stops. Mend it and start again; or, if those messages are at fault, let them "
        f"fail with max_error_rate=1 (--max-error-rate 1). One failed at {tally.example(MODEL_STAGES)}"
    )


class Breaker:
    """On the driver, and for as long as the job runs, so no retry of a task or of the query resets it."""

    def __init__(self) -> None:
        self._recent: deque[Tally] = deque()
        self._rows = self._failed = 0
        self._by_version: dict[str, list[Tally]] = {}

    def model_fault(self, tally: Tally, version: str, max_error_rate: float | None) -> ModelError | None:
        """What the version's recent batches come to, with this one."""
        recent = Tally.sum(self._reaching_model(tally, version))
        return (
            failing_model(recent, version)
            if tally.failed_in_model and is_failing(recent, max_error_rate)
            else None
        )

    def judge(self, by_version: list[tuple[str, Tally]], max_error_rate: float | None) -> None:
        """Adds a batch, and raises if the job must stop."""
        for version, tally in by_version:
            if fault := self.model_fault(tally, version, max_error_rate):
                raise fault
        self._by_version = {version: self._reaching_model(tally, version) for version, tally in by_version}
        if max_error_rate is not None:
            self._judge_rate(Tally.sum(tally for _, tally in by_version), max_error_rate)

    def _reaching_model(self, tally: Tally, version: str) -> list[Tally]:
        """As few of the latest batches as are enough to judge by."""
        batches = [*self._by_version.get(version, []), *([tally] if tally.reached_model else [])]
        reached = sum(each.reached_model for each in batches)
        while batches and reached - batches[0].reached_model >= MEANINGFUL_ROWS:
            reached -= batches.pop(0).reached_model
        return batches

    def _judge_rate(self, batch: Tally, limit: float) -> None:
        window = max(WINDOW_MESSAGES, math.ceil(_EXPECTED_FAILURES / limit) if limit else 0)
        self._recent.append(Tally(batch.rows, batch.failed))
        self._rows, self._failed = self._rows + batch.rows, self._failed + batch.failed
        while self._rows - self._recent[0].rows >= window:
            oldest = self._recent.popleft()
            self._rows, self._failed = self._rows - oldest.rows, self._failed - oldest.failed
        verdict = too_many_bad_rows(Tally(self._rows, self._failed), limit)
        if verdict and batch.failed and self._rows >= MEANINGFUL_ROWS:
            raise BadRowsError(f"among the latest messages, {verdict}. One failed at {batch.example()}")
