"""Keeping a query running: starting it again after a failure that may pass."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

import tenacity
from py4j.protocol import Py4JError, Py4JNetworkError
from pyspark.sql.streaming import StreamingQuery

from ..core.errors import BadRowsError, ConfigError, ModelError, OutageError, describe
from ..spark.failures import errors_from_workers, explain

log = logging.getLogger(__name__)

RESTART_DELAYS = (1, 5, 15, 30, 60)
"""Seconds before each restart of a failed query. A finished batch starts the list anew."""


def supervise(start: Callable[[], StreamingQuery], should_stop: Callable[[], bool]) -> None:
    """A fault at the first start is the user's to mend. Later ones may pass, so the query starts again."""
    query: StreamingQuery | None = start()
    log.info("serving; SIGTERM or Ctrl-C stops it")
    failures = 0

    def run() -> None:
        nonlocal query
        if query or not should_stop():
            _wait(query := query or start(), should_stop)

    def count_failure(_: object) -> None:
        nonlocal query, failures
        failures = (
            1 if query and any(batch["numInputRows"] for batch in query.recentProgress) else failures + 1
        )
        query = None

    tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        after=count_failure,
        stop=lambda _: failures > len(RESTART_DELAYS),
        wait=lambda _: RESTART_DELAYS[:failures][-1],
        before_sleep=_log_restart,
        sleep=lambda seconds: _sleep(seconds, should_stop),
        reraise=True,
    )(run)


def _wait(query: StreamingQuery, should_stop: Callable[[], bool]) -> None:
    _sleep(float("inf"), lambda: should_stop() or not query.isActive)
    if query.isActive:
        log.info("stopping after the batch under way")
        query.stop()
    else:
        query.awaitTermination()


def _may_pass(error: BaseException) -> bool:
    """Not bad rows that the job chose to stop at, a broken model, a JVM that has gone, or an interrupt."""
    recurs = any(
        isinstance(ours, BadRowsError | ModelError | ConfigError) and not isinstance(ours, OutageError)
        for ours in errors_from_workers(error)
    )
    lost_the_jvm = isinstance(error, ConnectionError) or type(error) in (Py4JError, Py4JNetworkError)
    return isinstance(error, Exception) and not recurs and not lost_the_jvm


def _log_restart(state: Any) -> None:
    error = state.outcome.exception()
    reason = explain(error) or describe(error)
    log.error("the stream failed and starts again in %d s: %s", state.next_action.sleep, reason)


def _sleep(seconds: float, until: Callable[[], bool]) -> None:
    """In short naps, since Python runs a signal's handler only between calls to the JVM."""
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        time.sleep(0.1)
