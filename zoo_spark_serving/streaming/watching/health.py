"""Whether a job is well. An idle one and a stalled one both finish no batch, but only one has work waiting."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

STALL_SECONDS = 120
_SLOWEST_BATCH_TIMES = 5

STATES = ("starting", "working", "idle", "waiting", "restarting", "stalled")
_READY = ("working", "idle")


class Health:
    """It lasts as long as the job, over every restart of the query."""

    def __init__(self, stall_seconds: float | None, interval: float) -> None:
        self._stall_seconds, self._interval = stall_seconds, interval
        self._batch_seconds: deque[float] = deque([0.0], maxlen=20)
        self._without_query: str | None = "starting"
        self._work_since: float | None = None
        self._heard = time.monotonic()
        self.lag: int | None = None
        self.trouble: str | None = None
        """Why the source, the sink or the schema registry cannot be used."""

    def query_started(self) -> None:
        self._without_query, self._work_since, self._heard, self.trouble = None, None, time.monotonic(), None

    def query_ended(self) -> None:
        self._without_query, self.lag = "restarting", None

    def batch_finished(self, seconds: float, lag: int | None) -> None:
        self._batch_seconds.append(seconds)
        self._work_since, self.lag, self.trouble = None, lag, None

    def query_heard(self, is_in_a_batch: bool) -> None:
        self._heard = time.monotonic()
        self._work_since = (self._work_since or self._heard) if is_in_a_batch or self.lag else None

    @property
    def waited_seconds(self) -> float:
        """For how long work has waited without a batch finishing, or Spark has not answered."""
        return 0.0 if self._without_query else time.monotonic() - (self._work_since or self._heard)

    @property
    def state(self) -> str:
        if self._without_query:
            return self._without_query
        if self.trouble:
            return "waiting"
        usual = max(STALL_SECONDS, _SLOWEST_BATCH_TIMES * max(self._batch_seconds.copy()))
        if self.waited_seconds > (self._stall_seconds or usual) + self._interval:
            return "stalled"
        return "working" if self._work_since else "idle"

    def page(self, asks_readiness: bool) -> tuple[bool, dict[str, Any]]:
        """Whether all is well, and the details. A new process would not end an outage, so that is no ill health."""
        state = self.state
        details = {"state": state, "lag": self.lag, "waited_seconds": round(self.waited_seconds, 1)}
        is_well = state in _READY if asks_readiness else state != "stalled"
        return is_well, details | ({"reason": self.trouble} if state == "waiting" else {})
