"""What may serve as a key."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...core.errors import ConfigError
from ...core.tally import Cause
from ...spark.schema import column_named
from ..gate import judge
from ..report import LeftOut, Report
from ..source import InputRows


def is_null_key(keys: Sequence[str], folders: Sequence[str] = ()) -> Column:
    """A folder's name cannot tell an empty string from null."""
    nulls = [column_named(key).isNull() for key in keys]
    empties = [column_named(key).cast("string") == "" for key in keys if key in folders]
    return functools.reduce(operator.or_, [*nulls, *empties])


def refuse_made_up_keys(rows: DataFrame, keys: Sequence[str]) -> None:
    for key in keys:
        if isinstance(type := rows.schema[key].dataType, T.MapType | T.UserDefinedType | T.NullType):
            raise ConfigError(
                f"the key {key!r} is {type.simpleString()}; a key is a number, a string, a date or the like"
            )
    plan = rows.select(*map(column_named, keys))._jdf.queryExecution().optimizedPlan().toString()
    if made_up := re.search(r"\b(monotonically_increasing_id|uuid)\(", plan.partition("InMemoryRelation")[0]):
        raise ConfigError(
            f"the key {list(keys)} rests on {made_up[1]}(), which gives a row another key in the next run; "
            "use a column that is stored with the rows"
        )


def without_keyless_records(
    source: InputRows, keys: Sequence[str], limit: float | None, deletes_missing: bool
) -> InputRows:
    """A record of a text file that is so broken that it has no key cannot stand in the output. It is named."""
    if source.problem is None:
        return source
    is_keyless = column_named(source.problem).isNotNull() & is_null_key(keys)
    problem = F.when(is_keyless, F.substring(source.problem, 1, 200))
    rows, count, example = source.rows.agg(F.count("*"), F.count(problem), F.min(problem)).first()
    if not count:
        return source
    if deletes_missing:
        raise ConfigError(
            f"{count:,} records are too broken to have a key ({example}), so delete_missing cannot tell "
            "which keys are missing; mend them, or run without it"
        )
    left_out = LeftOut("unreadable, and so without a key", "rows", count, (example,))
    judge(Report(rows, count, errors=(Cause("decode", example, count),)), rows, count, limit)
    return dataclasses.replace(
        source, rows=source.rows.where(~is_keyless), left_out=(*source.left_out, left_out)
    )


def refuse_changed_keys(scored: DataFrame, keys: Sequence[str]) -> None:
    """The input has been read again since its keys were checked."""
    by_key = scored.groupBy(*map(column_named, keys)).agg(F.count("*").alias("_zs_rows"))
    if not by_key.where((F.col("_zs_rows") > 1) | is_null_key(keys)).isEmpty():
        raise ConfigError(
            "the input changed during the run, and now has null or repeated keys; nothing was published"
        )
