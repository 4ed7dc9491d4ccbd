"""``Scorer.transform`` on the driver: planning a job for a DataFrame, and adding the result columns to it."""

from __future__ import annotations

import dataclasses
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_schema

from ..codecs.base import Codec
from ..core.columns.table import table_in
from ..core.errors import ConfigError
from ..core.names import Order, settled_positions
from ..core.tracebacks import warn
from ..planning.first_rows import Cost, FirstRows
from ..planning.job import Job, Setup
from ..planning.planner import Planner
from ..planning.signature import takes_pairs
from ..reading.base import InputColumns
from ..reading.tables import table_source
from ..scoring.observers import Observer
from .failures import unwrapping_spark_errors
from .schema import (
    assembled_names,
    checked_keep,
    column_named,
    find_column,
    input_column,
    own_names,
    require_dataframe,
    result_names,
    spark_struct,
    with_expressions_named,
)
from .session import is_connect
from .shortcuts import behind_a_barrier, packed, starting_a_worker
from .task import Task
from .udfs import MAP_IN_ARROW, fastest_udf_binding, udf_of

_LIGHT_TYPES = (T.NumericType, T.BooleanType, T.StringType, T.DateType, T.TimestampType)
"""These are cheap to send to Python and back, and come back the same on every version of Spark."""
_NARROW = ("Project", "Filter", "Generate", "Union", "Sample", "LocalLimit", "GlobalLimit")
"""The steps of a Spark plan that can give their first rows without computing the rest."""

_checked_for_idle_cores: weakref.WeakSet[Planner] = weakref.WeakSet()


class IdleCoresWarning(UserWarning):
    """A job has fewer partitions than the cluster has cores."""


def transform(
    planner: Planner,
    df: DataFrame,
    input: Any,
    *,
    binding: str | None = None,
    observer: Observer | None = None,
    adjust: Callable[[PlannedTransform], PlannedTransform] = lambda planned: planned,
    **options: Any,
) -> DataFrame:
    """Plans the job and returns ``df`` with the result columns. ``options`` are those of ``plan_transform``.

    ``adjust`` may change the plan, or put the rows into other partitions, before they are scored.
    """
    with unwrapping_spark_errors(), starting_a_worker(df, planner.setup):
        planned = plan_transform(planner, df, input, **options)
        if planner not in _checked_for_idle_cores and not planned.job.plan.info.makes_own_calls:
            _checked_for_idle_cores.add(planner)
            _warn_of_idle_cores(planned.rows)
        planned = adjust(planned)
        task = Task.prepare(df.sparkSession, planner, planned.job, observer=observer)
        return planned.score(planned.rows, task, binding)


@dataclass(frozen=True)
class PlannedTransform:
    """A job that is planned for a DataFrame. ``Scorer.run`` uses one plan to score several subsets of the rows."""

    job: Job
    source: InputColumns
    rows: DataFrame
    """The DataFrame, with the columns ``added`` for the expressions in its input."""
    added: list[str]
    inputs: list[Column]
    """The model's inputs, and then the routing keys."""
    types: Sequence[pa.DataType]
    """The types of the model's inputs, without the routing keys."""
    kept: list[tuple[Column, T.StructField]] | None
    """The columns that ``keep`` names. With None, every column is kept."""
    names: list[str]
    """The names of the result columns."""

    def score(self, df: DataFrame, task: Task, binding: str | None = None) -> DataFrame:
        """Returns the kept columns of ``df`` with the result columns. ``df`` is ``self.rows``, or a subset of it."""
        binding, plan = binding or self._fastest_binding(), task.plan
        if plan.account and plan.info.has_limits and not plan.account.ledger:
            # Tasks that share no ledger cannot share limits. One task alone keeps hundreds of requests in flight.
            plan = dataclasses.replace(plan, account=dataclasses.replace(plan.account, is_one_process=True))
            df, task = df.coalesce(1), dataclasses.replace(task, plan=plan)
        if binding == MAP_IN_ARROW:
            return self._through_map_in_arrow(df, task)
        rows, sent, task = packed(df, self.inputs, self.types, task)
        if task.unpack:  # Packing is a barrier in itself.
            temporary = [*self.added, *rows.columns[len(df.columns) :]]
        else:
            rows, temporary = behind_a_barrier(df), self.added
        holder = f"scored_{uuid.uuid4().hex}"
        scored = udf_of(task, binding)(*sent).alias(holder)
        pairs = zip(task.schema.names, self.names, strict=True)
        results = [column_named(holder)[field].alias(name) for field, name in pairs]
        columns = ["*"] if self.kept is None else [column for column, _ in self.kept]
        return rows.select(*columns, scored).select("*", *results).drop(holder, *temporary)

    def _fastest_binding(self) -> str:
        """Chooses ``mapInArrow`` if the kept columns are cheap and safe to send to Python, and a UDF otherwise.

        ``mapInArrow`` moves data fastest, but every kept column must go through Python with it.
        """
        inputs = set(self.source.columns)
        is_light = self.kept is not None and all(
            isinstance(field.dataType, _LIGHT_TYPES)
            and field.name not in inputs
            and "spark.watermarkDelayMs" not in field.metadata
            for _, field in self.kept
        )
        return MAP_IN_ARROW if is_light else fastest_udf_binding()

    def _through_map_in_arrow(self, df: DataFrame, task: Task) -> DataFrame:
        kept = [find_column(df, name, "keep") for name in df.columns] if self.kept is None else self.kept
        rows, sent, task = packed(df, self.inputs, self.types, task)
        fields = [*(field for _, field in kept), *spark_struct(task.schema, self.names)]
        width, names = len(self.inputs), _numbers_as_names(len(fields))
        pairs = zip(names, fields, strict=True)
        returned = [T.StructField(name, each.dataType, each.nullable, each.metadata) for name, each in pairs]

        def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for scored in task.score(batch.columns for batch in batches):
                columns = [
                    *scored.inputs[width:],
                    *scored.results.values(),
                ]  # The kept columns follow the inputs.
                yield pa.RecordBatch.from_arrays(columns, names=names)

        rows = _numbered(rows, [*sent, *(column for column, _ in kept)])
        result = rows.mapInArrow(score, T.StructType(returned)).toDF(*(field.name for field in fields))
        return result.drop(*self.added) if self.added else result


def _numbered(df: DataFrame, columns: Sequence[Column]) -> DataFrame:
    """Selects the columns as ``c0``, ``c1`` and so on, since two of them may share a name.

    ``toDF`` renames them all in one call. An alias for each would take dozens of calls to the JVM.
    """
    return df.select(*columns).toDF(*_numbers_as_names(len(columns)))


def _numbers_as_names(count: int) -> list[str]:
    return [f"c{position}" for position in range(count)]


# Planning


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
    require_dataframe(df, "transform")
    given = input
    df, input, added = with_expressions_named(df, input)
    keep, source = checked_keep(keep), source_in(df, input, planner.setup)
    if source.kind == "features" and given is not None:
        source = dataclasses.replace(source, inputs=own_names(df, given))
    kept = None if keep is None else [find_column(df, name, "keep") for name in keep]
    job, inputs, types = plan_for(planner, df, source, many=many, reply=reply, timings=timings)
    kept_names = df.columns if kept is None else [field.name for _, field in kept]
    names = result_names(output, job.plan.schema.names, kept_names)
    return PlannedTransform(job, source, df, added, inputs, types, kept, names)


def source_in(df: DataFrame, input: Any, setup: Setup) -> InputColumns:
    """Reads the user's ``input`` argument. Without one, it takes the columns that the model names."""
    available = [name for name in df.columns if name not in setup.info.key_columns]
    if setup.table is not None:
        named = df.columns if setup.table.columns and not setup.table.is_open else available
        return dataclasses.replace(table_source(input, setup.table, named), local_times=True)
    if input is not None:
        source = InputColumns.parse(input)
        is_pair = source.is_list and len(source.columns) == 2 and takes_pairs(setup.package.recipe)
        return InputColumns("named", source.columns, source.columns, is_list=True) if is_pair else source
    names = list(setup.declared_inputs or setup.info.input_names[: setup.info.required_inputs])
    if setup.info.column_names and not setup.package.preprocess:
        return InputColumns.parse(list(setup.info.column_names))
    if names and set(names) <= set(available) and (setup.declared_inputs or not setup.package.preprocess):
        return InputColumns.parse(names[0] if len(names) == 1 else dict(zip(names, names, strict=True)))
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
    rows = None if df.isStreaming else _first_rows(df, columns, with_nulls)
    job = planner.plan(source, rows, types, **options)
    if source.kind == "column":
        table = table_in(job.plan.signature.inputs)
        orders = [tuple(table.names)] if table else job.plan.name_orders
        _check_assembled_order(assembled_names(df, source.columns[0]), orders)
    return job, [*columns, *keys], types


def _check_assembled_order(names: Sequence[str], orders: Sequence[Order]) -> None:
    """Refuses a vector that was assembled from the model's columns in another order than the model's."""
    positions = settled_positions(names, orders) or []
    if positions != sorted(positions):
        expected = [name for _, name in sorted(zip(positions, names, strict=True))]
        raise ConfigError(
            f"the model takes the columns {expected}, but the vector was assembled from {list(names)}; "
            "assemble it in the model's order, or pass the list of columns"
        )


# Looking at a batch DataFrame before it is scored


def _first_rows(df: DataFrame, columns: Sequence[Column], with_nulls: bool) -> FirstRows:
    def fetch(size: int) -> list[pa.Array]:
        chosen = _numbered(df, columns)
        if not with_nulls:  # A chain of ANDs, with a link for each column, would overflow the JVM's stack.
            nulls = ", ".join(f"{name} IS NULL" for name in _numbers_as_names(len(columns)))
            chosen = chosen.where(f"NOT array_contains(array({nulls}), true)")
        return [column.combine_chunks() for column in _to_arrow(chosen.limit(size)).columns]

    def has_null(position: int, is_field: bool) -> bool:
        chosen = _numbered(df, columns)
        if is_field:
            chosen = chosen.where("c0 IS NOT NULL").select("c0.*")
            chosen = chosen.toDF(*_numbers_as_names(len(chosen.columns)))
        return not chosen.where(f"c{position} IS NULL").isEmpty()

    return FirstRows(fetch, lambda: _cost_of_a_look(df), has_null)


def _cost_of_a_look(df: DataFrame) -> Cost:
    """Says what fetching the first rows costs. It may repeat a shuffle or a UDF, or use up an ``Observation``."""
    if is_connect(df.sparkSession):  # A Connect client cannot see the optimised plan.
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
        # Spark writes a null struct with nulls in its fields, and then refuses those that are declared not null.
        nullable = df.schema.toNullable()
        has_structs = any("struct<" in field.dataType.simpleString() for field in nullable)
        return (
            df.select(*(df[each.name].cast(each.dataType) for each in nullable)) if has_structs else df
        ).toArrow()
    rows = [row.asDict(recursive=True) for row in df.collect()]
    return pa.Table.from_pylist(rows, to_arrow_schema(df.schema))


def _warn_of_idle_cores(df: DataFrame) -> None:
    if df.isStreaming or is_connect(df.sparkSession):
        return
    spark, partitions = df.sparkSession, _partitions_of(df)
    cores = int(spark.sparkContext.defaultParallelism / float(spark.conf.get("spark.task.cpus", "1")))
    if 0 < partitions < cores:
        warn(
            f"the DataFrame has {partitions} partition(s) for {cores} cores, so some will be idle; "
            "repartition it first",
            IdleCoresWarning,
        )


def _partitions_of(df: DataFrame) -> int:
    """Returns the number of partitions, or 0 where only running the query would tell."""
    execution = df._jdf.queryExecution()
    if execution.executedPlan().nodeName() == "AdaptiveSparkPlan":
        return int(execution.sparkPlan().outputPartitioning().numPartitions())
    return int(execution.toRdd().getNumPartitions())
