"""One model's place in a stream's plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ...scorer import Scorer, planner_of
from ...scoring.plan import Reply
from ...spark.schema import result_names, spark_struct
from ...spark.task import Task
from ...spark.udfs import fastest_udf_binding, udf_of
from ..base import Output
from .selection import KEPT, Selection
from .task import MessageTask

_TIMESTAMPS = "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX"


@dataclass(frozen=True)
class Stage:
    """Set up once for each model, so the workers see one job and keep their batch size, layouts and schemas."""

    score: Callable[..., DataFrame]
    """Takes a stream of messages or one batch of it, and ``is_guarded``. What it gives has a tally."""
    version: str
    max_error_rate: float | None
    counted_fields: list[str]


def stage_for(scorer: Scorer, selection: Selection, output: Output, slot: str | None = None) -> Stage:
    """Models that share a ``slot`` replace each other in the workers' memory."""
    planner, frame = planner_of(scorer), selection.messages.frame
    job, inputs = selection.plan(planner, output.reply)
    plan, limit, events = job.plan, planner.setup.settings.max_error_rate, job.plan.events
    results = pa.schema(
        field.with_name(KEPT) if field.name == "kept" else field
        for field in plan.schema
        if field.name not in ("timings", "absent")
    )
    own = Task.prepare(frame.sparkSession, planner, job, slot)
    task = MessageTask(own, len(inputs), results, max_error_rate=limit)
    if output.records:
        score = _as_records(task, inputs, selection.kept_columns(), output)
    else:
        result_names("prediction", results.names, frame.columns)  # refuses names that clash
        score = _as_columns(task, inputs)
    return Stage(score, plan.version, limit, events.counted if events else [])


def _as_columns(task: MessageTask, inputs: list[Column]) -> Callable[..., DataFrame]:
    def scored(messages: DataFrame, is_guarded: bool = False) -> DataFrame:
        results = udf_of(dataclasses.replace(task, is_guarded=is_guarded), fastest_udf_binding())(*inputs)
        return messages.withColumn("_scored", results).selectExpr("*", "_scored.*").drop("_scored")

    return scored


def _as_records(
    task: MessageTask, inputs: list[Column], kept: dict[str, Column], output: Output
) -> Callable[..., DataFrame]:
    assert output.records is not None
    riding = list(output.records.columns)
    if kept:
        fields = F.struct(*(column.alias(name) for name, column in kept.items()))
        riding.append(F.to_json(fields, {"ignoreNullFields": "false", "timestampFormat": _TIMESTAMPS}))
    sent = [column.alias(f"c{position}") for position, column in enumerate([*inputs, *riding])]
    task = dataclasses.replace(
        task, results=output.records.schema, make_records=output.records.make, has_kept_columns=bool(kept),
        answers_in_json=output.reply is Reply.PREDICTIONS,
    )  # fmt: skip
    schema = spark_struct(task.schema)

    def scored(messages: DataFrame, is_guarded: bool = False) -> DataFrame:
        work = dataclasses.replace(task, is_guarded=is_guarded)

        def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for each in work.score(batch.columns for batch in batches):
                yield pa.RecordBatch.from_arrays(list(each.results.values()), schema=work.schema)

        return messages.select(*sent).mapInArrow(score, schema)

    return scored
