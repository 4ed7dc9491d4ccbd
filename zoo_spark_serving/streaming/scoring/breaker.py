"""When failures stop a stream: a model that fails nearly everything, or more bad messages than the user allows."""

from __future__ import annotations

import math
from collections import deque

from ...core.errors import BadRowsError, ModelError
from ...scoring.policy import MEANINGFUL_ROWS
from .tally import Tally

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
        f"fail with max_error_rate=1 (--max-error-rate 1). One failed at {tally['model_error']}"
    )


class Breaker:
    """On the driver, and for as long as the job runs, so no retry of a task or of the query resets it."""

    def __init__(self) -> None:
        self._recent: deque[Tally] = deque()
        self._total = Tally()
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
        self._recent.append(Tally(rows=batch["rows"], failed=batch.failed))
        total = self._total = Tally.sum([self._total, self._recent[-1]])
        while total["rows"] - self._recent[0]["rows"] >= window:
            for name, count in self._recent.popleft().items():
                total[name] -= count
        if batch.failed and total["rows"] >= MEANINGFUL_ROWS and total["failed"] > limit * total["rows"]:
            side = "model" if 2 * batch.failed_in_model > batch.failed else "input"
            raise BadRowsError(
                f"{total['failed']:,} of the last {total['rows']:,} messages failed, over max_error_rate={limit}. "
                f"One failed at {batch[f'{side}_error']}"
            )
