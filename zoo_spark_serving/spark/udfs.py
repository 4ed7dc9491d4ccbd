"""A Scorer as a UDF, whose columns are not known until it is called."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, InputError
from ..planning.planner import Planner
from .bindings.crossing import barrier_argument, has_columnar_input, takes_shortcuts
from .schema import call_name, column_named
from .task import BY_POSITION, Scores, Task
from .transform import fastest_udf_binding, udf_of


def make_udf(planner: Planner, spark: SparkSession | None, binding: str, many: bool) -> Callable[..., Column]:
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
    udf = _quick_when_called(spark, task, binding if table is None else fastest_udf_binding())
    return udf if table is None else _binding_by_name(udf, table, len(job.plan.info.key_columns))


def _quick_when_called(spark: SparkSession, task: Task, binding: str) -> Callable[..., Column]:
    """SQL gets the UDF of ``binding`` as it is. A call from Python can do without pandas, and add a barrier."""
    plain = udf_of(task, binding)
    if not takes_shortcuts(spark):
        return plain
    has_barrier = has_columnar_input(spark)
    quick = udf_of(_LastIgnored(task) if has_barrier else task, fastest_udf_binding())

    @functools.wraps(plain)
    def score(*columns: Any) -> Column:
        if not has_barrier:
            return quick(*columns)
        return quick(*columns, barrier_argument()).alias(call_name(columns))

    score.asNondeterministic = lambda: score  # type: ignore[attr-defined]
    return score


@dataclass(frozen=True)
class _LastIgnored:
    task: Task

    @property
    def schema(self) -> pa.Schema:
        return self.task.schema

    def score(self, batches: Iterable[Sequence[Any]]) -> Scores:
        return self.task.score(columns[:-1] for columns in batches)


def _binding_by_name(udf: Callable[..., Column], table: TableSpec, keys: int) -> Callable[..., Column]:
    """Arguments that have the model's names go as one struct, so their order cannot matter."""

    @functools.wraps(udf)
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

    score.asNondeterministic = lambda: score  # type: ignore[attr-defined]
    return score


def _as_column(argument: Any, table: TableSpec) -> Column:
    if not isinstance(argument, str):
        return argument
    return column_named(argument) if table.find([argument]) else F.col(argument)


def _name_of(argument: Any, table: TableSpec) -> str:
    """Its alias, or the one column of the model's that it mentions, as ``t.age`` or ``coalesce(age, 0)`` does."""
    text = str(argument).removeprefix("Column<'").removesuffix("'>").replace("`", "")
    if table.find([text]):
        return text
    if alias := re.search(r" AS ([^()]+)$", text):
        return alias[1]
    # Not a function's name, a cast's type or a table's alias.
    mentioned = [
        name
        for name in table.names
        if re.search(rf"(?<!\w)(?<! AS ){re.escape(name)}(?![\w(.])", text, re.IGNORECASE)
    ]
    if len(mentioned) > 1:
        raise ConfigError(f"the argument {text} could be any of {mentioned}; name it with .alias(...)")
    return mentioned[0] if mentioned else text
