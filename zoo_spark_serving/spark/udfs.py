"""Making Spark UDFs: out of a task, and for ``Scorer.udf`` and ``Scorer.register``."""

# No postponed annotations here: Spark reads a UDF's kind from its type hints.

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, InputError
from ..planning.planner import Planner
from .schema import call_name, column_named, has_arrow_udf, spark_struct, text_of, wraps_udf
from .shortcuts import barrier_argument, has_columnar_input, takes_shortcuts
from .task import BY_POSITION, Task, Work

MAP_IN_ARROW, ARROW_UDF, PANDAS_UDF = "mapInArrow", "arrow_udf", "pandas_udf"
"""The bindings, which are the ways in which Spark can hand columns to Python."""


def fastest_udf_binding() -> str:
    return ARROW_UDF if has_arrow_udf() else PANDAS_UDF


def udf_of(task: Work, binding: str) -> Callable[..., Column]:
    """A UDF that returns the task's result columns as one struct."""
    if binding != ARROW_UDF:
        from .pandas_udf import pandas_udf

        return pandas_udf(task)
    fields = list(task.schema)

    def score(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for scored in task.score(batch if isinstance(batch, tuple) else (batch,) for batch in batches):
            yield pa.StructArray.from_arrays(list(scored.results.values()), fields=fields)

    # If it were deterministic, a filter on the result would make Spark score every row twice.
    return F.arrow_udf(score, spark_struct(task.schema)).asNondeterministic()


def make_udf(planner: Planner, spark: SparkSession | None, binding: str, many: bool) -> Callable[..., Column]:
    """A Scorer as a UDF. It is planned without rows, since its columns are not known until it is called."""
    job = planner.plan(BY_POSITION, None, many=many)
    inputs = list(job.plan.signature.inputs)
    own = [name for name in planner.setup.info.input_names if name in inputs]
    if len(own) == len(inputs) and own != inputs and job.steps.preprocess is None:
        raise ConfigError(
            f"a UDF takes its arguments by position, and inputs= or example= lists them as {inputs}, where the "
            f"model's own order is {own}; list them in the model's order"
        )
    spark = spark or SparkSession.active()
    task, table = Task.prepare(spark, planner, job), table_in(job.plan.signature.inputs)
    udf = _with_shortcuts(spark, task, binding if table is None else fastest_udf_binding())
    return udf if table is None else _binding_by_name(udf, table, len(job.plan.info.key_columns))


def _with_shortcuts(spark: SparkSession, task: Task, binding: str) -> Callable[..., Column]:
    """Makes a UDF that takes the shortcuts when it is called from Python.

    Such a call uses the fastest binding, which may do without pandas, and adds a barrier if Spark needs one. When
    the UDF is registered for SQL, it is the plain UDF of ``binding``.
    """
    plain = udf_of(task, binding)
    if not takes_shortcuts(spark):
        return plain
    if has_barrier := has_columnar_input(spark):
        task = dataclasses.replace(task, unpack=lambda columns: columns[:-1])
    quick = udf_of(task, fastest_udf_binding())

    @wraps_udf(plain)
    def score(*columns: Any) -> Column:
        if not has_barrier:
            return quick(*columns)
        return quick(*columns, barrier_argument()).alias(call_name(columns))

    return score


def _binding_by_name(udf: Callable[..., Column], table: TableSpec, keys: int) -> Callable[..., Column]:
    """Sends a table model's arguments as one struct if they have its columns' names. Their order then cannot matter."""

    @wraps_udf(udf)
    def score(*arguments: Any) -> Column:
        inputs, routing = arguments[: len(arguments) - keys], arguments[len(arguments) - keys :]
        names = [_name_of(each, table) for each in inputs]
        if len(names) < 2 or table.by_position or not table.find(names):
            return udf(*arguments)
        try:
            found = table.positions(names)
        except InputError as error:
            raise ConfigError(
                f"{error}; give each expression its column's name inside F.struct(...)"
            ) from None
        columns = [_as_column(each, table) for each in inputs]
        return udf(F.struct(*(columns[position].alias(name) for name, position in found.items())), *routing)

    return score


def _as_column(argument: Any, table: TableSpec) -> Column:
    if not isinstance(argument, str):
        return argument
    return column_named(argument) if table.find([argument]) else F.col(argument)


def _name_of(argument: Any, table: TableSpec) -> str:
    """The argument's alias, or else the one column of the model that it mentions, as ``coalesce(age, 0)`` does."""
    text = text_of(argument).replace("`", "")
    if table.find([text]):
        return text
    if alias := re.search(r" AS ([^()]+)$", text):
        return alias[1]
    # The pattern passes over a function's name, a cast's type and a table's alias.
    mentioned = [
        name
        for name in table.names
        if re.search(rf"(?<!\w)(?<! AS ){re.escape(name)}(?![\w(.])", text, re.IGNORECASE)
    ]
    if len(mentioned) > 1:
        raise ConfigError(f"the argument {text} could be any of {mentioned}; name it with .alias(...)")
    return mentioned[0] if mentioned else text
