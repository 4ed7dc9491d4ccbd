"""``score_parquet``: direct reading that the user asked for, with the row groups shared out evenly."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from ..runtime.planning.planner import Planner
from .parquet.direct import DirectRead
from .parquet.files import share_out
from .parquet.stores import NeedsSpark
from .parquet.table_folders import read_parquet
from .sampling import warn_if_fewer
from .schema import checked_keep, result_names
from .task import Task, Watch
from .transform import source_in, transform

_TASK_BYTES = 512 * 2**20


def score_parquet(
    planner: Planner,
    spark: SparkSession,
    path: Any,
    input: Any,
    *,
    output: str = "prediction",
    keep: Sequence[str] | None = None,
    watch: Watch | None = None,
    **options: Any,
) -> DataFrame:
    """``options`` are ``many``, ``reply`` and ``timings``."""
    df = read_parquet(spark, os.fspath(path))  # Spark decides which files count, and their schema
    keep = checked_keep(keep)
    kept, keys = df.columns if keep is None else keep, planner.setup.info.key_columns
    try:
        source = source_in(df, input, planner.setup)
        files = DirectRead.of(df, source, keys, kept)
    except NeedsSpark as reason:
        scored = transform(planner, df, input, output=output, keep=keep, watch=watch, **options)
        warnings.warn(f"score_parquet is reading through Spark, which is slower: {reason}", stacklevel=3)
        return scored
    job = planner.plan(source, files.first_rows(), files.input_types, **options)
    names = result_names(output, job.plan.schema.names, kept)
    by_size = math.ceil(sum(group.nbytes for group in files.groups) / _TASK_BYTES)
    tasks = min(len(files.groups), max(spark.sparkContext.defaultParallelism, by_size))
    warn_if_fewer(spark, tasks, "write the files with more row groups, or repartition and use transform")
    return files.scored(Task.prepare(spark, planner, job, watch=watch), share_out(files.groups, tasks), names)
