"""The threads that watch a query for as long as it runs."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import ConfigError, ScoringError, describe
from ..base import Tracker
from ..query import ServingQuery
from ..scoring.flows import Flow, Outcome
from ..versions.following import Follower
from .metrics import BatchReport
from .monitor import Monitor

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.25
_LAG_SECONDS = 2
_QUIET_SECONDS = 10
_AUDIT_SECONDS = 2
_AUDIT_REST = 20
"""After an audit, the watch rests this many times as long as it took. So a large source costs the batches little."""


@dataclass
class Watch:
    """Polls the progress. A listener would need a callback server, and a round trip for every field."""

    query: ServingQuery
    flow: Flow
    tracker: Tracker
    follower: Follower | None
    monitor: Monitor
    troubles: Sequence[Callable[[], str | None]]
    """Each says why something that the job needs cannot be used."""
    has_its_claim: Callable[[], bool]
    counts_left_out: bool
    _last_batch: int = -1
    _last_news: float = field(default_factory=time.monotonic)
    _versions_counted: tuple[int, int] = (0, 0)
    _ended: threading.Event = field(default_factory=threading.Event)

    def start(self, resources: contextlib.ExitStack) -> None:
        """``resources`` are closed when the query ends."""
        self.monitor.query_started()
        resources.callback(self.monitor.health.query_ended)
        resources.callback(self._ended.set)
        self._every(_LAG_SECONDS, self._check_source)
        self._every(_AUDIT_SECONDS, self._audit_and_rest)
        self._every(_QUIET_SECONDS, self._explain_silence)
        if self.follower:
            self._every(self.follower.poll_seconds, self.follower.poll)
        self.query._reporter = threading.Thread(
            target=self._report_until_the_end, args=(resources,), daemon=True
        )
        self.query._reporter.start()

    def _every(self, seconds: float, work: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._ended.wait(seconds):
                self._never_raising(work)

        threading.Thread(target=repeat, daemon=True).start()

    def _never_raising(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not self._ended.is_set():
                log.warning("watching the stream failed, and goes on: %s", describe(error))

    def _report_until_the_end(self, resources: contextlib.ExitStack) -> None:
        # Whoever waits for the query hears of a JVM that has gone.
        with contextlib.suppress(Exception), resources:
            while self.query.isActive:
                self._never_raising(self._report)
                self.monitor.health.query_heard(self.query._is_writing())
                time.sleep(_REPORT_SECONDS)
            self._report()
            if not self.query._has_failed():
                self._audit_for_the_last_time()

    def _audit_and_rest(self) -> None:
        started = time.monotonic()
        try:
            self.tracker.audit()
        except ConfigError as error:
            self.query._halt(error)
        finally:
            self._ended.wait(_AUDIT_REST * (time.monotonic() - started))

    def _audit_for_the_last_time(self) -> None:
        """No audit follows this one, so the query has not succeeded unless it passes."""
        try:
            self.tracker.audit()
        except ConfigError as error:
            self.query._halt(error)
        except Exception as error:
            self.query._halt(
                ScoringError(f"could not check that no message was passed over: {describe(error)}")
            )

    def _report(self) -> None:
        for progress in self.query._batches_after(self._last_batch):
            self._last_batch, self._last_news = progress["batchId"], time.monotonic()
            outcome = self.flow.outcome(progress)
            try:
                self.flow.judge(outcome)
            except ScoringError as error:
                self.query._halt(error)
            self.monitor.record(self._report_of(progress, outcome))
        self._count_versions()

    def _report_of(self, progress: dict[str, Any], outcome: Outcome) -> BatchReport:
        source, tally, lost_before = dict(progress["sources"][0]), outcome.tally, self.tracker.lost
        if not outcome.was_read_once:
            source["numInputRows"] = None
        lag = self.tracker.batch_committed(source)
        absent = {name: tally.counts[f"absent_{at}"] for at, name in enumerate(self.flow.counted_fields)}
        left_out = max((source["numInputRows"] or 0) - tally.rows, 0) if self.counts_left_out else 0
        seconds, lost = progress["durationMs"]["triggerExecution"] / 1000, self.tracker.lost - lost_before
        return BatchReport(progress["batchId"], seconds, tally, outcome.version, lag, absent, left_out, lost)

    def _count_versions(self) -> None:
        if self.follower and (endpoint := self.monitor.endpoint):
            before, self._versions_counted = (
                self._versions_counted,
                (self.follower.refusals, self.follower.rollbacks),
            )
            endpoint.refusals.inc(self._versions_counted[0] - before[0])
            endpoint.rollbacks.inc(self._versions_counted[1] - before[1])

    def _check_source(self) -> None:
        try:
            if not self.has_its_claim() and not self._ended.is_set():
                raise ConfigError(
                    "this job's claim on its checkpoint is gone, so another job may be using it"
                )
            lag = self.tracker.lag()
        except ConfigError as error:
            return self.query._halt(error)
        if not self._ended.is_set():
            self.monitor.health.lag = lag

    def _explain_silence(self) -> None:
        """Clients retry for minutes without a word, and an outage would look like an empty topic."""
        health = self.monitor.health
        if time.monotonic() - self._last_news < _QUIET_SECONDS / 2:
            return
        trouble = next(filter(None, (ask() for ask in self.troubles)), None)
        if self._ended.is_set():
            return
        health.trouble = trouble
        if trouble:
            log.warning("the stream is waiting: %s", trouble)
        elif health.state == "stalled":
            self.monitor.warn(
                "stalled", "the stream is stalled: messages wait, and no batch has finished for %d s. If one of them "
                "hangs the model, timeout (--timeout) fails it alone; if the model is just slow, lower max_batch",
                health.waited_seconds,
            )  # fmt: skip
