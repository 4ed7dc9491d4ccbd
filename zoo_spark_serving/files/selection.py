"""From the user's column names and patterns to the ``input`` and ``keep`` of a transform."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType

from ..core.errors import ConfigError, did_you_mean
from ..spark.schema import find_column

Named = Mapping[str, str | list[str]]
"""For each of the model's inputs: its column, or the number columns that make it a vector."""
Input = str | list[str] | Named
Wanted = list[str] | Named


def patterns_of(wanted: Wanted) -> tuple[str, ...]:
    parts = wanted if isinstance(wanted, list) else wanted.values()
    return tuple(name for part in parts for name in ([part] if isinstance(part, str) else part))


def vector_columns(input: Input) -> list[str]:
    """Those that are one number of a vector."""
    if isinstance(input, str | list):
        return [] if isinstance(input, str) else input
    return [name for part in input.values() if isinstance(part, list) for name in part]


def with_vectors(input: Input, column: Callable[[str], Column]) -> Any:
    """As ``transform`` takes it."""
    if isinstance(input, str | list):
        return input
    return {
        name: F.array(*map(column, part)) if isinstance(part, list) else part for name, part in input.items()
    }


def number_column(rows: DataFrame, name: str) -> Column:
    """Spark would cast text in an array to a number, and fail the job on one bad cell."""
    column, field = find_column(rows, name, "input")
    if not isinstance(type := field.dataType, NumericType):
        raise ConfigError(
            f"--column: {name!r} is part of a vector, so it must be a number, got {type.simpleString()}"
        )
    return column


def select_input(wanted: Wanted, columns: Sequence[str]) -> Input:
    if not wanted:
        raise ConfigError(f"give --column, the model's input; the columns are {_some(columns)}")
    if isinstance(wanted, list):
        selected = select(wanted, columns, "--column")
        return selected[0] if len(selected) == 1 else selected
    return {
        name: _one(name, part, columns)
        if isinstance(part, str)
        else [_one(name, each, columns) for each in part]
        for name, part in wanted.items()
    }


def _one(input: str, pattern: str, columns: Sequence[str]) -> str:
    first, *others = selected = select([pattern], columns, "--column")
    if others:
        raise ConfigError(
            f"--column: the input {input!r} takes one column, not {_some(selected)}; to make it a vector, name "
            f"each in the model's order: {input}={first},{input}={others[0]}"
        )
    return first


def columns_of(input: Input) -> list[str]:
    return [input] if isinstance(input, str) else list(patterns_of(input))


def select(patterns: Sequence[str], columns: Sequence[str], flag: str) -> list[str]:
    selected = []
    for pattern in patterns:
        if not (found := matching(pattern, columns)):
            hint = did_you_mean(pattern, columns, f"the columns are {_some(columns)}")
            raise ConfigError(f"{flag}: the input has no column {pattern!r}; {hint}")
        selected += found
    return selected


def _some(columns: Sequence[str]) -> str:
    return ", ".join(map(repr, columns[:20])) + (", ..." if len(columns) > 20 else "")


def matching(pattern: str, columns: Sequence[str]) -> list[str]:
    """The columns that a name or a pattern such as ``pixel_*`` stands for. An exact name wins."""
    if pattern in columns:
        return [pattern]
    same = [name for name in columns if name.casefold() == pattern.casefold()]
    same = same or [name for name in columns if re.sub(r"\s", "_", name) == pattern]  # as LightGBM writes it
    return same if len(same) == 1 else [name for name in columns if fnmatch.fnmatchcase(name, pattern)]
