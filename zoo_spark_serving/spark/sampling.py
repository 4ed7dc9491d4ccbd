"""What the driver looks at in a batch DataFrame before scoring it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame

from ..planning.first_rows import Cost, FirstRows
from .shipping import is_connect

_NARROW = ("Project", "Filter", "Generate", "Union", "Sample", "LocalLimit", "GlobalLimit")


class IdleCoresWarning(UserWarning):
    """A job has fewer partitions than the cluster has cores."""


def first_rows(df: DataFrame, columns: Sequence[Column], with_nulls: bool = False) -> FirstRows:
    names = [f"c{position}" for position in range(len(columns))]

    def fetch(size: int) -> list[pa.Array]:
        chosen = df.select(*columns).toDF(*names)
        # This is one condition. A chain with a link for each column would overflow the JVM's stack.
        present = f"NOT array_contains(array({', '.join(f'{name} IS NULL' for name in names)}), true)"
        table = _to_arrow((chosen if with_nulls else chosen.where(present)).limit(size))
        return [column.combine_chunks() for column in table.columns]

    def has_null(position: int, is_field: bool) -> bool:
        chosen = df.select(*columns).toDF(*names)
        chosen = chosen.where("c0 IS NOT NULL").select("c0.*") if is_field else chosen
        numbered = chosen.toDF(*(f"c{at}" for at in range(len(chosen.columns))))
        return not numbered.where(f"c{position} IS NULL").isEmpty()

    return FirstRows(fetch, lambda: _cost_of_a_look(df), has_null)


def _cost_of_a_look(df: DataFrame) -> Cost:
    if is_connect(df.sparkSession):  # whose optimised plan is out of reach
        return Cost.AN_OBSERVATION if getattr(df._plan, "observations", True) else Cost.WORK
    execution = df._jdf.queryExecution()
    if "CollectMetrics" in execution.analyzed().toString():
        return Cost.AN_OBSERVATION
    return Cost.LITTLE if _is_narrow(execution.optimizedPlan()) else Cost.WORK


def _is_narrow(plan: Any) -> bool:
    name, children = plan.nodeName(), plan.children()
    is_coalesce = name == "Repartition" and not plan.shuffle()
    if children.size() and not (is_coalesce or name in _NARROW):
        return False
    return all(_is_narrow(children.apply(at)) for at in range(children.size()))


def _to_arrow(df: DataFrame) -> pa.Table:
    if hasattr(type(df), "toArrow"):
        return df.toArrow()
    from pyspark.sql.pandas.types import to_arrow_schema

    return pa.Table.from_pylist(
        [row.asDict(recursive=True) for row in df.collect()], to_arrow_schema(df.schema)
    )


def warn_of_idle_cores(df: DataFrame) -> None:
    if df.isStreaming or is_connect(df.sparkSession):
        return
    spark, partitions = df.sparkSession, _partitions_of(df)
    cores = int(spark.sparkContext.defaultParallelism / float(spark.conf.get("spark.task.cpus", "1")))
    if 0 < partitions < cores:
        warnings.warn(
            f"the DataFrame has {partitions} partition(s) for {cores} cores, so some will be idle; "
            "repartition it first",
            IdleCoresWarning,
            stacklevel=4,
        )


def _partitions_of(df: DataFrame) -> int:
    """0 where only running the query would tell."""
    execution = df._jdf.queryExecution()
    if execution.executedPlan().nodeName() == "AdaptiveSparkPlan":
        return int(execution.sparkPlan().outputPartitioning().numPartitions())
    return int(execution.toRdd().getNumPartitions())
