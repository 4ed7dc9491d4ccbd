"""The scoring between a source and a sink, set up once and then put on any number of batches.

So the workers see one job, and keep their batch size, payload layouts and tally of errors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame

from ..runtime.plan import TIMINGS_TYPE
from ..runtime.reading.columns import InputColumns
from ..scorer import Scorer, planner_of
from ..spark.schema import result_names, spark_struct
from ..spark.task import Task
from ..spark.transform import fastest_udf_binding, plan_for, udf_of
from .base import Messages, Output, Records


@dataclass(frozen=True)
class Stage:
    score: Callable[[DataFrame], DataFrame]
    """For a stream of messages, or one batch of it. What it gives has ``error`` and ``timings``."""
    version: str


def stage_for(scorer: Scorer, messages: Messages, output: Output, slot: str | None = None) -> Stage:
    """Models that share a ``slot`` replace each other in the workers' memory."""
    planner, frame = planner_of(scorer), messages.frame
    options = {"many": messages.holds_requests, "reply": output.reply, "timings": True}
    job, inputs = plan_for(planner, frame, InputColumns.parse(messages.input), **options)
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
