"""Dealing rows into tasks, each of which is committed on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...spark.schema import column_named
from ...spark.transform import PlannedTransform

_WORTH_SORTING_SECONDS = 1e-3
"""For one row. Ranges cost another pass over the input, to sample it."""


def in_small_tasks(rows: DataFrame, count: int, planned: PlannedTransform, keys: Sequence[str]) -> DataFrame:
    plan, by_key = planned.job.plan, list(map(column_named, keys))
    tasks = task_count(count, plan.signature.seconds, rows.sparkSession.sparkContext.defaultParallelism)
    first, alike = planned.inputs[0], []
    if plan.info.model_per_key:  # or every task would load every model
        alike.append(planned.inputs[len(plan.source.columns)])
    if plan.signature.seconds > _WORTH_SORTING_SECONDS and isinstance(
        rows.select(first).schema[0].dataType, T.StringType
    ):
        alike.append(F.octet_length(first).desc())  # A small task has too few texts to batch them by length.
    return rows.repartitionByRange(tasks, *alike, *by_key) if alike else rows.repartition(tasks, *by_key)


def task_count(rows: int, seconds_each: float, cores: int) -> int:
    """Enough that the running tasks are a small share of the job, while each is worth starting.

    ``seconds_each`` is the driver's time for one row alone, which is a rough guide.
    """
    seconds = rows * seconds_each
    by_rows, by_seconds, by_minutes = (
        min(rows / 200, 50 * cores),
        min(seconds, 200 * cores),
        min(seconds / 60, 50_000),
    )
    return max(1, min(math.ceil(max(by_rows, by_seconds, by_minutes, cores)), math.ceil(rows / 8)))
