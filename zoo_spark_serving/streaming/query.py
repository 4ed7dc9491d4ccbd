"""The running query, and the threads that watch it for as long as it runs."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql.streaming import StreamingQuery
from pyspark.sql.streaming.listener import StreamingQueryProgress

from ..errors import describe
from .base import Sink, Source
from .metrics import NAME, BatchReport
from .prometheus import Endpoint
from .scoring import Scoring

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.25
_QUIET_SECONDS = 10
_FINISH_BATCH_SECONDS = 20
"""Under the 30 s that Kubernetes allows between SIGTERM and SIGKILL."""


class ServingQuery(StreamingQuery):
    """Spark's query, with a ``stop`` that lets the batch under way finish.

    Spark leaves what is observed inside ``foreachBatch`` out of a query's progress, so that is put back.
    """

    def __init__(self, query: StreamingQuery, scoring: Scoring, resources: contextlib.ExitStack) -> None:
        super().__init__(query._jsq)
        self._scoring, self._resources = scoring, resources
        self._ended = threading.Event()
        self._reporter: threading.Thread | None = None

    @property
    def lastProgress(self) -> Any:
        progress = self._jsq.lastProgress()
        return _as_spark_gives_it(self._parsed(progress)) if progress else None

    @property
    def recentProgress(self) -> list[Any]:
        return [_as_spark_gives_it(self._parsed(progress)) for progress in self._jsq.recentProgress()]

    def awaitTermination(self, timeout: float | None = None) -> bool | None:
        try:
            return super().awaitTermination(timeout)
        finally:
            if not self.isActive:
                self._wait_for_reports()

    def stop(self) -> None:
        """Stopping in mid-batch loses nothing, but that batch's answers would be sent again."""
        deadline, finished = time.monotonic() + _FINISH_BATCH_SECONDS, self._last_finished()
        while self.isActive and self._is_writing() and self._last_finished() == finished:
            if time.monotonic() > deadline:
                log.warning("stopping in mid-batch; the next start will do that batch again")
                break
            time.sleep(0.002)
        super().stop()
        self._wait_for_reports()

    def _is_writing(self) -> bool:
        return self._jsq.status().message() == "Processing new data"

    def _last_finished(self) -> str | None:
        progress = self._jsq.lastProgress()
        return progress.timestamp() if progress else None

    def _wait_for_reports(self) -> None:
        if self._reporter is not None:
            self._reporter.join(_FINISH_BATCH_SECONDS)

    def _parsed(self, progress: Any) -> dict[str, Any]:
        parsed = json.loads(progress.json())
        if _ran_a_batch(parsed) and (observed := self._scoring.observed(parsed["batchId"])):
            parsed.setdefault("observedMetrics", {})[NAME] = observed
        return parsed

    def _batches_after(self, batch_id: int) -> list[dict[str, Any]]:
        found, recent = [], self._jsq.recentProgress()
        for position in reversed(range(len(recent))):
            progress = self._parsed(recent[position])
            if progress["batchId"] <= batch_id:
                break
            found.append(progress)
        return [progress for progress in reversed(found) if _ran_a_batch(progress)]

    def _every(self, seconds: float, work: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._ended.wait(seconds):
                _never_raising(work)

        threading.Thread(target=repeat, daemon=True).start()


@dataclass
class Watch:
    """Polls the progress. A listener would need a callback server, and a round trip for every field."""

    _query: ServingQuery
    _spark: SparkSession
    _source: Source
    _sink: Sink
    _endpoint: Endpoint | None
    _last_batch: int = -1
    _last_news: float = field(default_factory=time.monotonic)

    def start(self) -> None:
        query = self._query
        query._every(_QUIET_SECONDS, self._explain_silence)
        if follower := query._scoring.follower:
            query._every(follower.poll_seconds, follower.poll)
        query._reporter = threading.Thread(target=self._report_until_the_end, daemon=True)
        query._reporter.start()

    def _report_until_the_end(self) -> None:
        # Whoever waits for the query hears of a JVM that has gone.
        with contextlib.suppress(Exception), self._query._resources:
            self._query._resources.callback(self._query._ended.set)
            while self._query.isActive:
                _never_raising(self._report)
                time.sleep(_REPORT_SECONDS)
            self._report()

    def _report(self) -> None:
        for progress in self._query._batches_after(self._last_batch):
            self._last_batch, self._last_news = progress["batchId"], time.monotonic()
            report = BatchReport(
                progress["batchId"],
                progress["durationMs"]["triggerExecution"] / 1000,
                progress.get("observedMetrics", {}).get(NAME, {}),
                self._source.batch_committed(progress["sources"][0]),
                self._query._scoring.version(progress["batchId"]),
            )
            if self._endpoint is not None:
                self._endpoint.record(report)
            log.info("%s", report)

    def _explain_silence(self) -> None:
        """Clients retry for minutes without a word, and an outage would look like an empty topic."""
        if time.monotonic() - self._last_news > _QUIET_SECONDS / 2:
            trouble = self._source.trouble(self._spark) or self._sink.trouble(self._spark)
            if trouble and not self._query._ended.is_set():
                log.warning("the stream is waiting: %s", trouble)


def _never_raising(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:
        log.warning("watching the stream failed, and goes on: %s", describe(error))


def _ran_a_batch(progress: dict[str, Any]) -> bool:
    return "addBatch" in progress["durationMs"]


def _as_spark_gives_it(progress: dict[str, Any]) -> Any:
    """Spark 4 made the report a dict with attributes; before that it was a plain one."""
    return StreamingQueryProgress.fromJson(progress) if issubclass(StreamingQueryProgress, dict) else progress
