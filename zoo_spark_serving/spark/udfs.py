"""A Scorer as a UDF, whose columns are not known until it is called."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from ..columns.table import TableSpec, table_in
from ..errors import ConfigError, InputError
from ..runtime.planning.planner import Planner
from .schema import column_named
from .task import BY_POSITION, Task
from .transform import fastest_udf_binding, udf_of


def make_udf(planner: Planner, spark: SparkSession | None, binding: str, many: bool) -> Callable[..., Column]:
    job = planner.plan(BY_POSITION, None, many=many)
    inputs = list(job.plan.signature.inputs)
    own = [name for name in planner.setup.info.input_names if name in inputs]
    if len(own) == len(inputs) and own != inputs and job.steps.preprocess is None:
        warnings.warn(
            f"the UDF takes its arguments in the order {inputs}, as inputs= or example= lists them, although "
            f"the model's own order is {own}",
            stacklevel=3,
        )
    spark = spark or SparkSession.active()
    task, table = Task.prepare(spark, planner, job), table_in(job.plan.signature.inputs)
    if table is None:
        return udf_of(task, binding)
    return _binding_by_name(udf_of(task, fastest_udf_binding()), table, len(job.plan.info.key_columns))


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
