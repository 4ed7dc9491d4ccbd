"""What ``transform`` does, set up once and then put on any number of batches.

So the workers see one job, and keep their batch size, payload layouts and tally of errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..runtime.source import Source
from ..spark.schema import result_names
from ..spark.task import Task
from ..spark.transform import fastest_udf_binding, plan_for, udf_of

if TYPE_CHECKING:
    from pyspark.sql import Column

    from ..scorer import Scorer
    from .base import Messages, Stage


def prepare(scorer: Scorer, messages: Messages, reply: Any, slot: str | None) -> tuple[Task, list[Column]]:
    """The workers' task, and the columns that it reads."""
    options = {"many": messages.holds_requests, "reply": reply, "timings": True}
    job, inputs = plan_for(scorer._planner, messages.frame, Source.parse(messages.input), **options)
    return Task.prepare(messages.frame.sparkSession, scorer._planner, job, slot), inputs


def result_columns(scorer: Scorer, messages: Messages, reply: Any, slot: str | None) -> Stage:
    """Adds the result columns to those of the source."""
    task, inputs = prepare(scorer, messages, reply, slot)
    result_names("prediction", task.plan.schema.names, messages.frame.columns)
    results = udf_of(task, fastest_udf_binding())(*inputs)
    return lambda frame: frame.withColumn("_scored", results).selectExpr("*", "_scored.*")
