"""What a job keeps over every restart of its query."""

from __future__ import annotations

import logging
import time

from ...core.tally import INPUT_STAGES
from ..scoring.breaker import NEARLY_ALL, Breaker
from .endpoint import Endpoint
from .health import Health
from .metrics import BatchReport

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 300


class Monitor:
    def __init__(self, metrics: int | str | None, stall_seconds: float | None, interval: float) -> None:
        self.health, self.breaker = Health(stall_seconds, interval), Breaker()
        self.endpoint = None if metrics is None else Endpoint(metrics, self.health)
        self._warned: dict[object, float] = {}

    def query_started(self) -> None:
        if self.endpoint and self.health.state == "restarting":
            self.endpoint.restarts.inc()
        self.health.query_started()

    def record(self, report: BatchReport) -> None:
        self.health.batch_finished(report.seconds, report.lag)
        if self.endpoint:
            self.endpoint.record(report)
        log.info("%s", report)
        self._point_out_mistakes(report)

    def warn(
        self, topic: object, message: str, *arguments: object, seconds: float = _SECONDS_BETWEEN_WARNINGS
    ) -> None:
        """No more often than every ``seconds``, for each topic."""
        if topic not in self._warned or time.monotonic() - self._warned[topic] > seconds:
            self._warned[topic] = time.monotonic()
            log.warning(message, *arguments)

    def close(self) -> None:
        if self.endpoint:
            self.endpoint.close()

    def _point_out_mistakes(self, report: BatchReport) -> None:
        """Neither stops the job, and either may be a misspelt name."""
        tally = report.tally
        if (bad := tally.failed - tally.failed_in_model) > NEARLY_ALL * tally.rows and bad >= 10:
            advice = (
                ""
                if tally.counts["events"]
                else ". If they are events, name the model's inputs with fields (--fields)"
            )
            self.warn(
                "input",
                "%d of %d messages were bad input, one at %s%s",
                bad,
                tally.rows,
                tally.example(INPUT_STAGES),
                advice,
            )
        for name, count in report.absent.items():
            if count > tally.counts["events"] / 2:
                self.warn(
                    ("absent", name),
                    "%d of %d events lack the field %r",
                    count,
                    tally.counts["events"],
                    name,
                    seconds=float("inf"),
                )
        if report.lost:
            log.warning("%d messages were deleted by retention before they were scored", report.lost)
