"""The running query, as ``serve`` returns it."""

from __future__ import annotations

import json
import logging
import threading
import time
from typing import Any

from pyspark.errors import StreamingQueryException
from pyspark.sql.streaming import StreamingQuery
from pyspark.sql.streaming.listener import StreamingQueryProgress

from ..core.errors import ScoringError
from .scoring.flows import METRICS_NAME, Flow
from .scoring.tally import metrics_of

log = logging.getLogger(__name__)

_FINISH_BATCH_SECONDS = 20
"""Under the 30 s that Kubernetes allows between SIGTERM and SIGKILL."""


class ServingQuery(StreamingQuery):
    """Spark's query, with a ``stop`` that lets the batch under way finish.

    Its progress has our metrics whichever way the batches run, and it fails when the driver stops it for a fault.
    """

    def __init__(self, query: StreamingQuery, flow: Flow) -> None:
        super().__init__(query._jsq)
        self._flow = flow
        self._reporter: threading.Thread | None = None
        self._failure: StreamingQueryException | None = None

    @property
    def lastProgress(self) -> Any:
        progress = self._jsq.lastProgress()
        return _as_spark_gives_it(self._parsed(progress)) if progress else None

    @property
    def recentProgress(self) -> list[Any]:
        return [_as_spark_gives_it(self._parsed(progress)) for progress in self._jsq.recentProgress()]

    def awaitTermination(self, timeout: float | None = None) -> bool | None:
        try:
            has_ended = super().awaitTermination(timeout)
        finally:
            if not self.isActive:
                self._wait_for_reports()
        if timeout is None and self._reporter is not None:
            self._reporter.join()  # The last audit of a large source may take long, and it may fail the query.
        if self._failure:
            raise self._failure
        return has_ended

    def processAllAvailable(self) -> None:
        super().processAllAvailable()
        if self._failure:
            raise self._failure

    def exception(self) -> StreamingQueryException | None:
        if not self.isActive:
            self._wait_for_reports()
        return self._failure or super().exception()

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

    def _halt(self, error: ScoringError) -> None:
        """At once, and with the error spelt as it is when a worker raises it."""
        if self._failure is None:
            self._failure = StreamingQueryException(
                f"{type(error).__module__}.{type(error).__name__}: {error}"
            )
            self._failure.__cause__ = error
            log.error("the stream stops: %s", error)
            super().stop()

    def _has_failed(self) -> bool:
        return self._failure is not None or self._jsq.exception().isDefined()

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
        if _ran_a_batch(parsed):
            tally = self._flow.outcome(parsed).tally
            parsed.setdefault("observedMetrics", {}).setdefault(METRICS_NAME, metrics_of(tally))
        return parsed

    def _batches_after(self, batch_id: int) -> list[dict[str, Any]]:
        found, recent = [], self._jsq.recentProgress()
        for position in reversed(range(len(recent))):
            progress = self._parsed(recent[position])
            if progress["batchId"] <= batch_id:
                break
            found.append(progress)
        return [progress for progress in reversed(found) if _ran_a_batch(progress)]


def _ran_a_batch(progress: dict[str, Any]) -> bool:
    return "addBatch" in progress["durationMs"]


def _as_spark_gives_it(progress: dict[str, Any]) -> Any:
    """Spark 4 made the report a dict with attributes; before that it was a plain one."""
    return StreamingQueryProgress.fromJson(progress) if issubclass(StreamingQueryProgress, dict) else progress
