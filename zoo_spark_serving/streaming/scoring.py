"""The query between source and sink: one plan for a fixed model, or a plan a batch for a changing one."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from pyspark.sql import Observation

from ..scorer import Scorer
from . import metrics
from .base import Messages, Output, SinkSetup
from .stage import stage_for
from .versions.following import Follower, ModelVersions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.streaming import DataStreamWriter


_BATCHES_REMEMBERED = 200
"""More than Spark keeps progress reports for."""


class Scoring(Protocol):
    def writer(self) -> DataStreamWriter: ...

    def version(self, batch_id: int) -> str: ...

    def refusals(self) -> int:
        """How many model versions were refused."""

    def observed(self, batch_id: int) -> dict[str, Any] | None:
        """A batch's metrics, where Spark's progress lacks them."""

    def chores(self) -> list[tuple[float, Callable[[], None]]]:
        """What to call while the query runs, and how many seconds apart."""


class FixedScoring:
    def __init__(self, scorer: Scorer, messages: Messages, output: Output) -> None:
        self._stage, self._messages, self._output = stage_for(scorer, messages, output), messages, output

    def writer(self) -> DataStreamWriter:
        scored = self._stage.score(self._messages.frame)
        return self._output.stream(scored.observe(metrics.NAME, *metrics.aggregates()))

    def version(self, batch_id: int) -> str:
        return self._stage.version

    def refusals(self) -> int:
        return 0

    def observed(self, batch_id: int) -> None:
        return None

    def chores(self) -> list[tuple[float, Callable[[], None]]]:
        return []


class FollowingScoring:
    def __init__(self, follower: Follower, messages: Messages, output: Output) -> None:
        self._follower, self._messages, self._output = follower, messages, output
        self._slot = uuid.uuid4().hex
        self._aggregates = metrics.aggregates()
        # Made here, so that a fault in the set-up is raised now and not in the first batch.
        self._scorer = follower.newest.scorer
        self._stage = stage_for(self._scorer, messages, output, self._slot)
        self._recent: dict[int, tuple[str, dict[str, Any]]] = {}

    def writer(self) -> DataStreamWriter:
        return self._messages.frame.writeStream.foreachBatch(self._run_batch)

    def _run_batch(self, batch: DataFrame, batch_id: int) -> None:
        model, observation = self._follower.for_batch(batch_id), Observation(metrics.NAME)
        if self._scorer is not model.scorer:
            self._stage = stage_for(model.scorer, self._messages, self._output, self._slot)
            self._scorer = model.scorer
        self._output.write_batch(self._stage.score(batch).observe(observation, *self._aggregates), batch_id)
        self._recent[batch_id] = model.name, metrics.result_of(observation)
        self._recent.pop(batch_id - _BATCHES_REMEMBERED, None)

    def version(self, batch_id: int) -> str:
        return self._recent[batch_id][0]

    def refusals(self) -> int:
        return self._follower.refusals

    def observed(self, batch_id: int) -> dict[str, Any] | None:
        return self._recent.get(batch_id, (None, None))[1]

    def chores(self) -> list[tuple[float, Callable[[], None]]]:
        return [(self._follower.poll_seconds, self._follower.poll)]


def scoring_for(model: Any, setup: SinkSetup, output: Output, resources: contextlib.ExitStack) -> Scoring:
    if not isinstance(model, ModelVersions):
        return FixedScoring(model if isinstance(model, Scorer) else Scorer(model), setup.messages, output)
    follower = resources.enter_context(contextlib.closing(Follower(setup.spark, model, setup.checkpoint)))
    return FollowingScoring(follower, setup.messages, output)
