"""Scoring a DataFrame through the fastest binding that fits."""

from __future__ import annotations

import dataclasses
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ..codecs.base import Codec
from ..core.columns.table import table_in
from ..core.errors import ConfigError
from ..core.names import Order, settled_positions
from ..planning.job import Job, Setup
from ..planning.planner import Planner
from ..reading.columns import InputColumns
from ..reading.pairs import takes_pairs
from ..reading.tables import table_source
from ..scoring.observers import Observer
from .bindings.arrow import arrow_udf, has_arrow_udf, map_in_arrow
from .bindings.crossing import Crossing, behind_a_barrier, packed
from .bindings.warm_up import starting_a_worker
from .sampling import first_rows, warn_of_idle_cores
from .schema import (
    assembled_names,
    checked_keep,
    column_named,
    find_column,
    input_column,
    own_names,
    result_names,
    with_expressions_named,
)
from .task import Task, Work

MAP_IN_ARROW, ARROW_UDF, PANDAS_UDF = "mapInArrow", "arrow_udf", "pandas_udf"

# Types that are cheap to send to Python and back, and come back the same on every Spark.
_LIGHT_TYPES = (T.NumericType, T.BooleanType, T.StringType, T.DateType, T.TimestampType)
_checked_for_idle_cores: weakref.WeakSet[Planner] = weakref.WeakSet()


def transform(
    planner: Planner,
    df: DataFrame,
    input: Any,
    *,
    slot: str | None = None,
    binding: str | None = None,
    observer: Observer | None = None,
    **options: Any,
) -> DataFrame:
    """``options`` are those of ``plan_transform``."""
    with starting_a_worker(df, planner.setup):
        planned = plan_transform(planner, df, input, **options)
        if planner not in _checked_for_idle_cores:
            _checked_for_idle_cores.add(planner)
            warn_of_idle_cores(planned.rows)
        task = Task.prepare(df.sparkSession, planner, planned.job, slot, observer)
        return planned.score(planned.rows, task, binding)


@dataclass(frozen=True)
class PlannedTransform:
    job: Job
    source: InputColumns
    rows: DataFrame
    """The DataFrame, with the columns ``added`` for the expressions in its input."""
    added: list[str]
    inputs: list[Column]
    types: Sequence[pa.DataType]
    kept: list[tuple[Column, T.StructField]] | None
    names: list[str]
    """Of the result columns."""

    def score(self, df: DataFrame, task: Task, binding: str | None = None) -> DataFrame:
        """``df`` is ``rows``, or some of them."""
        binding = binding or _fastest_binding(self.kept, self.source)
        if binding != MAP_IN_ARROW:
            return self._through_udf(df, task, binding)
        every = [find_column(df, name, "keep") for name in df.columns] if self.kept is None else self.kept
        way = self._packed(df, task) or Crossing(df, self.inputs, task)
        scored = map_in_arrow(way.work, way.rows, way.inputs, len(self.inputs), every, self.names)
        return scored.drop(*self.added) if self.added else scored

    def _packed(self, df: DataFrame, task: Task) -> Crossing | None:
        return packed(df, self.inputs, self.types, task)

    def _through_udf(self, df: DataFrame, task: Task, binding: str) -> DataFrame:
        way = self._packed(df, task) or Crossing(behind_a_barrier(df), self.inputs, task)
        holder = f"scored_{uuid.uuid4().hex}"
        scored = udf_of(way.work, binding)(*way.inputs).alias(holder)
        pairs = zip(task.schema.names, self.names, strict=True)
        results = [column_named(holder)[field].alias(name) for field, name in pairs]
        columns = ["*"] if self.kept is None else [column for column, _ in self.kept]
        return way.rows.select(*columns, scored).select("*", *results).drop(holder, *self.added, *way.added)


def plan_transform(
    planner: Planner,
    df: DataFrame,
    input: Any,
    *,
    output: str = "prediction",
    keep: Sequence[str] | None = None,
    many: bool = False,
    reply: str | Codec | None = None,
    timings: bool = False,
) -> PlannedTransform:
    if not hasattr(df, "isStreaming"):
        raise ConfigError(
            f"transform takes a Spark DataFrame, got {type(df).__name__}; without Spark, use predict"
        )
    given = input
    df, input, added = with_expressions_named(df, input)
    keep, source = checked_keep(keep), source_in(df, input, planner.setup)
    if source.kind == "features" and given is not None:
        source = dataclasses.replace(source, inputs=own_names(df, given))
    kept = None if keep is None else [find_column(df, name, "keep") for name in keep]
    job, inputs, types = plan_for(planner, df, source, many=many, reply=reply, timings=timings)
    names = result_names(
        output, job.plan.schema.names, df.columns if kept is None else [f.name for _, f in kept]
    )
    return PlannedTransform(job, source, df, added, inputs, types, kept, names)


def source_in(df: DataFrame, input: Any, setup: Setup) -> InputColumns:
    """Without ``input``, the columns that the model names."""
    available = [name for name in df.columns if name not in setup.info.key_columns]
    if setup.table is not None:
        named = df.columns if setup.table.columns and not setup.table.is_open else available
        return dataclasses.replace(table_source(input, setup.table, named), local_times=True)
    if input is not None:
        source = InputColumns.parse(input)
        is_pair = source.is_list and len(source.columns) == 2 and takes_pairs(setup.package.recipe)
        return InputColumns("named", source.columns, source.columns, is_list=True) if is_pair else source
    names = list(setup.declared_inputs or setup.info.input_names[: setup.info.required_inputs])
    fitted = () if setup.package.preprocess else setup.info.column_names
    if fitted or (
        names and set(names) <= set(available) and (setup.declared_inputs or not setup.package.preprocess)
    ):
        return InputColumns.parse(
            list(fitted) or (names[0] if len(names) == 1 else dict(zip(names, names, strict=True)))
        )
    takes = f"takes {names}" if names else "does not name its inputs"
    raise ConfigError(f"say which columns to score: the model {takes}, and the DataFrame has {df.columns}")


def plan_for(
    planner: Planner, df: DataFrame, source: InputColumns, **options: Any
) -> tuple[Job, list[Column], Sequence[pa.DataType]]:
    """The job, the columns that it reads (the inputs, then the routing keys), and the inputs' types."""
    columns, types = zip(*(input_column(df, name) for name in source.columns), strict=True)
    source.check_types(types)
    keys = [find_column(df, name, "routing key")[0].cast("string") for name in planner.setup.info.key_columns]
    with_nulls = source.for_table and source.kind != "column"
    rows = None if df.isStreaming else first_rows(df, columns, with_nulls)
    job = planner.plan(source, rows, types, **options)
    if source.kind == "column":
        table = table_in(job.plan.signature.inputs)
        orders = [tuple(table.names)] if table else job.plan.name_orders
        _check_assembled_order(assembled_names(df, source.columns[0]), orders)
    return job, [*columns, *keys], types


def _check_assembled_order(names: Sequence[str], orders: Sequence[Order]) -> None:
    positions = settled_positions(names, orders) or []
    if positions != sorted(positions):
        expected = [name for _, name in sorted(zip(positions, names, strict=True))]
        raise ConfigError(
            f"the model takes the columns {expected}, but the vector was assembled from {list(names)}; "
            "assemble it in the model's order, or pass the list of columns"
        )


def fastest_udf_binding() -> str:
    return ARROW_UDF if has_arrow_udf() else PANDAS_UDF


def _fastest_binding(kept: Sequence[tuple[Column, T.StructField]] | None, source: InputColumns) -> str:
    """``mapInArrow`` moves data fastest, but every kept column must go through Python with it."""
    inputs = set(source.columns)
    is_light = kept is not None and all(
        isinstance(field.dataType, _LIGHT_TYPES)
        and field.name not in inputs
        and "spark.watermarkDelayMs" not in field.metadata
        for _, field in kept
    )
    return MAP_IN_ARROW if is_light else fastest_udf_binding()


def udf_of(task: Work, binding: str) -> Callable[..., Column]:
    if binding == ARROW_UDF:
        return arrow_udf(task)
    from .bindings.pandas import pandas_udf

    return pandas_udf(task)
