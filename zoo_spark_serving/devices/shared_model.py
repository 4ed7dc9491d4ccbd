"""A task's side of the process that runs the model for all the tasks on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from ..core.errors import ModelError
from ..models.base import Answer
from ..models.loaded import Batch
from ..sandbox.child import leave
from ..sandbox.process import Death, Verdict
from ..supervised.assignment import Assignment
from ..supervised.host import Errand, Host
from ..supervised.link import Link
from ..supervised.messages import Died
from .sharing import SHARED_MAIN, Attach, RunBatch

_MOST_DEATHS = 50

_links: dict[str, Link] = {}


class SharedModel:
    """A ``Predictor``. It lives in the task's own supervised process, which decodes and preprocesses."""

    def __init__(self, assignment: Assignment, host: Host) -> None:
        assert assignment.share is not None
        self._assignment, self._host = assignment, host
        self._link = _links.setdefault(assignment.share, Link(assignment.home, SHARED_MAIN, assignment.share))
        self._runs_there = True

    def attach(self) -> bool:
        """False for a model that turns out to stay on the CPU."""
        self._despite_others(lambda alone: None)
        return self._runs_there

    def predictions(self, batch: Batch, min_batch: int) -> Answer:
        limit = self._host.stopwatch.limit
        answer: Answer = self._despite_others(lambda alone: RunBatch(batch, min_batch, limit, alone))
        return answer

    def _despite_others(self, errand: Callable[[bool], Errand | None]) -> Any:
        """When the process ends in another task's batch, or a joined one, asks again, and to be served alone."""
        for deaths in range(_MOST_DEATHS):
            is_attached = False
            try:
                is_attached = self._attached()
                return (request := errand(deaths > 0)) and self._link.ask(request)
            except Death as death:
                if (verdict := death.verdict).ran_alone and is_attached:
                    self._report(verdict)
                if verdict.ran_alone and (deaths or verdict.timed_out):
                    break
        raise ModelError(
            f"the model's process on {self._assignment.placement.device} keeps ending: {verdict}"
        )

    def _attached(self) -> bool:
        if not self._link.is_prepared_for(self):
            work = dataclasses.replace(self._assignment, cargo=self._link.offer(self._assignment.cargo))
            self._runs_there = self._link.prepare_for(self, Attach(work))
        return True

    def _report(self, verdict: Verdict) -> NoReturn:
        """The task's supervisor then looks for the row, as if this process had ended in that way."""
        self._host.tell(Died(verdict))
        leave(1)
