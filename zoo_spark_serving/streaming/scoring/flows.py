"""The two ways from source to sink: one Spark plan for the whole stream, or one for each micro-batch."""

from __future__ import annotations

import contextlib
import functools
import logging
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ...core.errors import ModelError, OutageError, describe
from ...core.tally import INPUT_STAGES, MODEL_STAGES, Tally
from ...scorer import Scorer
from ...spark.failures import errors_from_workers
from ..base import Output
from ..versions.canary import rows_by_version
from ..versions.following import Follower
from ..versions.lineup import Version
from .breaker import NEARLY_ALL, Breaker
from .selection import Selection
from .stage import Stage, stage_for
from .tally import COLUMN, METRICS

log = logging.getLogger(__name__)

METRICS_NAME, DETAILS_NAME = "scoring", "scoring_details"
"""Keys in a progress report's ``observedMetrics``."""
_BATCHES_REMEMBERED = 200
"""More than Spark keeps progress reports for."""


@dataclass(frozen=True)
class Outcome:
    """Of one micro-batch."""

    version: str
    tally: Tally
    was_read_once: bool = True
    """Otherwise Spark's own count of its input is too high."""


class Flow:
    writer: DataStreamWriter
    counted_fields: list[str]

    def outcome(self, progress: dict[str, Any]) -> Outcome:
        raise NotImplementedError

    def judge(self, outcome: Outcome) -> None:
        """After a batch has committed. Raises if the job must stop."""


def flow_for(model: Scorer | Follower, selection: Selection, output: Output, breaker: Breaker) -> Flow:
    """A fault in the set-up is raised here, and not in the first batch."""
    if isinstance(model, Follower):
        return _Following(model, selection, output, breaker)
    stage = stage_for(model, selection, output)
    scored = stage.score(selection.messages.frame, is_guarded=True)
    output.check(scored.drop(COLUMN))
    if (writer := output.stream(_observed(scored).drop(COLUMN))) is not None:
        return _WholeStream(writer, stage, breaker)
    return _BatchByBatch(stage, selection, output, breaker)


def _observed(scored: DataFrame) -> DataFrame:
    totals = (F.expr(f"coalesce(sum({COLUMN}.{name}), 0) AS {name}") for name in METRICS)
    texts = F.expr(f"concat_ws('\\n', collect_list({COLUMN}.json)) AS tallies")
    return scored.observe(METRICS_NAME, *totals).observe(DETAILS_NAME, texts)


class _WholeStream(Flow):
    """The quicker way. Each task checks its own results before they leave, and the driver each batch after it."""

    def __init__(self, writer: DataStreamWriter, stage: Stage, breaker: Breaker) -> None:
        self.writer, self.counted_fields, self._stage, self._breaker = (
            writer,
            stage.counted_fields,
            stage,
            breaker,
        )

    def outcome(self, progress: dict[str, Any]) -> Outcome:
        texts = progress.get("observedMetrics", {}).get(DETAILS_NAME, {}).get("tallies", "")
        return Outcome(self._stage.version, Tally.sum(map(Tally.from_json, texts.splitlines())))

    def judge(self, outcome: Outcome) -> None:
        self._breaker.judge([(outcome.version, outcome.tally)], self._stage.max_error_rate)


@dataclass(frozen=True)
class _Scored:
    stage: Stage
    rows: DataFrame
    tally: Tally


class _BatchByBatch(Flow):
    """Scores a batch into Spark's cache, judges it, and only then writes it."""

    def __init__(self, stage: Stage, selection: Selection, output: Output, breaker: Breaker) -> None:
        self._selection, self._output, self._breaker = selection, output, breaker
        self._stage_of_fixed_model: Stage | None = stage
        self._outcomes: dict[int, Outcome] = {}
        self._readings = 0
        self.counted_fields = stage.counted_fields
        self.writer = selection.messages.frame.writeStream.foreachBatch(self._run)

    def outcome(self, progress: dict[str, Any]) -> Outcome:
        return self._outcomes.get(progress["batchId"]) or Outcome("unknown", Tally(), was_read_once=False)

    def _run(self, batch: DataFrame, batch_id: int) -> None:
        self._readings = 0
        with contextlib.ExitStack() as cached:
            parts = self._parts(batch, batch_id, functools.partial(self._scored, cached))
            self._breaker.judge(
                [(each.stage.version, each.tally) for each in parts], parts[0].stage.max_error_rate
            )
            self._output.write_batch(
                functools.reduce(DataFrame.union, (each.rows for each in parts)), batch_id
            )
        version = ",".join(dict.fromkeys(each.stage.version for each in parts))
        self._outcomes[batch_id] = Outcome(
            version, Tally.sum(each.tally for each in parts), self._readings == 1
        )
        self._outcomes.pop(batch_id - _BATCHES_REMEMBERED, None)

    def _parts(
        self, batch: DataFrame, batch_id: int, score: Callable[[Stage, DataFrame], _Scored]
    ) -> list[_Scored]:
        assert self._stage_of_fixed_model is not None
        return [score(self._stage_of_fixed_model, batch)]

    def _scored(self, cached: contextlib.ExitStack, stage: Stage, messages: DataFrame) -> _Scored:
        rows = stage.score(messages).persist()
        cached.callback(rows.unpersist)
        self._readings += 1
        tallies = rows.where(f"{COLUMN} IS NOT NULL").select(f"{COLUMN}.json").collect()
        return _Scored(stage, rows.drop(COLUMN), Tally.sum(Tally.from_json(row[0]) for row in tallies))


class _Following(_BatchByBatch):
    """Where a version fails messages that the last good one answers, the version is at fault."""

    def __init__(self, follower: Follower, selection: Selection, output: Output, breaker: Breaker) -> None:
        self._follower, self._selection, self._output = follower, selection, output
        self._slots = [uuid.uuid4().hex for _ in range(2)]
        self._stages: weakref.WeakKeyDictionary[Version, tuple[Stage, str]] = weakref.WeakKeyDictionary()
        first = self._stage(follower.newest.versions[0], ())
        output.check(first.score(selection.messages.frame).drop(COLUMN))
        super().__init__(first, selection, output, breaker)
        self._stage_of_fixed_model = None

    def _parts(
        self, batch: DataFrame, batch_id: int, score: Callable[[Stage, DataFrame], _Scored]
    ) -> list[_Scored]:
        lineup = self._follower.for_batch(batch_id)

        def scored_by(version: Version, rows: DataFrame) -> _Scored:
            return score(self._stage(version, lineup.versions), rows)

        return [
            self._answered(version, functools.partial(scored_by, rows=rows), batch_id)
            for version, rows in rows_by_version(batch, self._selection.messages, lineup)
        ]

    def _stage(self, version: Version, serving: tuple[Version, ...]) -> Stage:
        """A worker holds a canary's two versions, and otherwise drops the old one for the new."""
        if version not in self._stages:
            taken = {self._stages[other][1] for other in serving if other in self._stages}
            slot = next((slot for slot in self._slots if slot not in taken), self._slots[0])
            self._stages[version] = stage_for(version.model.scorer, self._selection, self._output, slot), slot
        return self._stages[version][0]

    def _answered(self, version: Version, score: Callable[[Version], _Scored], batch_id: int) -> _Scored:
        try:
            own = score(version)
        except Exception as error:
            if (fault := _model_fault_in(error)) is None or not (other := self._stand_in(version, score, 0)):
                raise
            self._follower.roll_back(version, batch_id, describe(fault))
            return other
        tally = own.tally
        fault = self._breaker.model_fault(tally, own.stage.version, own.stage.max_error_rate)
        is_suspect = fault or (version.is_on_trial and tally.failed > NEARLY_ALL * tally.rows)
        if not (is_suspect and (other := self._stand_in(version, score, tally.answered))):
            version.answered += tally.answered
            return own
        version.missed += other.tally.answered - tally.answered
        example = tally.example(MODEL_STAGES if tally.failed_in_model else INPUT_STAGES)
        reason = (
            f"it failed {version.missed:,} message(s) that {other.stage.version} answers, one at {example}"
        )
        if fault or version.has_failed_its_trial:
            self._follower.roll_back(version, batch_id, reason)
        else:
            log.warning("model version %s is in doubt: %s", version.model.name, reason)
        return other

    def _stand_in(
        self, version: Version, score: Callable[[Version], _Scored], answered: int
    ) -> _Scored | None:
        """The last good version's results, if it does far better with the same messages."""
        other = self._follower.stand_in_for(version)
        scored = other and score(other)
        return scored if scored and answered < (1 - NEARLY_ALL) * scored.tally.answered else None


def _model_fault_in(error: Exception) -> ModelError | None:
    ours = (each for each in errors_from_workers(error) if not isinstance(each, OutageError))
    return next((each for each in ours if isinstance(each, ModelError)), None)
