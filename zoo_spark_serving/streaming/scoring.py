"""The scoring between source and sink: one Spark plan for a fixed model, or one a batch for a changing one."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql.streaming import DataStreamWriter

from ..runtime.plan import TIMINGS_TYPE
from ..scorer import Scorer, planner_of
from ..spark.schema import result_names, spark_struct
from ..spark.task import Task
from ..spark.transform import fastest_udf_binding, plan_for, source_in, udf_of
from . import metrics
from .base import Messages, Output, Records, SinkSetup
from .versions.following import Follower, ModelVersions

_BATCHES_REMEMBERED = 200
"""More than Spark keeps progress reports for."""


class Scoring:
    """``follower`` is None where the model is fixed."""

    def __init__(self, model: Any, setup: SinkSetup, output: Output, resources: contextlib.ExitStack) -> None:
        self._messages, self._output, self._aggregates = setup.messages, output, metrics.aggregates()
        self.follower, self._slot = None, None
        if isinstance(model, ModelVersions):
            self.follower = Follower(setup.spark, model, setup.checkpoint)
            resources.callback(self.follower.close)
            model, self._slot = self.follower.newest.scorer, uuid.uuid4().hex
        self._scorer = model if isinstance(model, Scorer) else Scorer(model)
        # Made here, so that a fault in the set-up is raised now and not in the first batch.
        self._stage = stage_for(self._scorer, self._messages, output, self._slot)
        self._recent: dict[int, tuple[str, dict[str, Any]]] = {}

    def writer(self) -> DataStreamWriter:
        if self.follower:
            return self._messages.frame.writeStream.foreachBatch(
                functools.partial(self._run_batch, self.follower)
            )
        return self._output.stream(
            self._stage.score(self._messages.frame).observe(metrics.NAME, *self._aggregates)
        )

    def version(self, batch_id: int) -> str:
        return self._recent[batch_id][0] if self.follower else self._stage.version

    def observed(self, batch_id: int) -> dict[str, Any] | None:
        """A batch's metrics, where Spark's progress lacks them."""
        return self._recent.get(batch_id, (None, None))[1]

    def refusals(self) -> int:
        """How many model versions were refused."""
        return self.follower.refusals if self.follower else 0

    def _run_batch(self, follower: Follower, batch: DataFrame, batch_id: int) -> None:
        model, observation = follower.for_batch(batch_id), Observation(metrics.NAME)
        if self._scorer is not model.scorer:
            self._stage = stage_for(model.scorer, self._messages, self._output, self._slot)
            self._scorer = model.scorer
        self._output.write_batch(self._stage.score(batch).observe(observation, *self._aggregates), batch_id)
        self._recent[batch_id] = model.name, metrics.result_of(observation)
        self._recent.pop(batch_id - _BATCHES_REMEMBERED, None)


@dataclass(frozen=True)
class Stage:
    """Set up once for each model, so the workers see one job and keep their batch size, layouts and error tally."""

    score: Callable[[DataFrame], DataFrame]
    """For a stream of messages, or one batch of it. What it gives has ``error`` and ``timings``."""
    version: str


def stage_for(scorer: Scorer, messages: Messages, output: Output, slot: str | None = None) -> Stage:
    """Models that share a ``slot`` replace each other in the workers' memory."""
    planner, frame = planner_of(scorer), messages.frame
    options = {"many": messages.holds_requests, "reply": output.reply, "timings": True}
    job, inputs = plan_for(planner, frame, source_in(frame, messages.input, planner.setup), **options)
    task = Task.prepare(frame.sparkSession, planner, job, slot)
    if output.records:
        return Stage(_as_records(task, inputs, output.records), job.plan.version)
    result_names("prediction", job.plan.schema.names, frame.columns)  # refuses names that clash
    results = udf_of(task, fastest_udf_binding())(*inputs)
    return Stage(
        lambda batch: batch.withColumn("_scored", results).selectExpr("*", "_scored.*"), job.plan.version
    )


def _as_records(task: Task, inputs: list[Column], records: Records) -> Callable[[DataFrame], DataFrame]:
    sent = [column.alias(f"c{position}") for position, column in enumerate([*inputs, *records.columns])]
    width, make, schema = len(inputs), records.make, records.schema.append(pa.field("timings", TIMINGS_TYPE))
    spark_schema = spark_struct(schema)

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns, arrays in task.score(batch.columns for batch in batches):
            results = dict(zip(task.plan.schema.names, arrays, strict=True))
            made = results | make(columns[0], columns[width:], results)
            yield pa.RecordBatch.from_arrays([made[name] for name in schema.names], schema=schema)

    return lambda batch: batch.select(*sent).mapInArrow(score, spark_schema)
