"""Whether new rows fit an output that exists."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pyspark.sql import types as T

from ...core.errors import ConfigError
from ..results import ResultColumns
from .target import Target


def differences(old: T.StructType, new: T.StructType, format: str | None = None) -> list[str]:
    """In names and types."""
    was, now = (_types(schema, format) for schema in (old, new))
    found = [f"it has {name!r} and this run has not" for name in was if name not in now]
    found += [f"it lacks {name!r}" for name in now if name not in was]
    changed = [name for name in now if was.get(name, now[name]) != now[name]]
    return found + [f"its {name!r} is {was[name]} and this run's is {now[name]}" for name in changed]


def gained_columns(old: T.StructType, new: T.StructType, results: ResultColumns) -> list[T.StructField]:
    """Those that an output may take on. A table that lacks a result column is not this job's output at all."""
    names = set(old.names)
    may_come = (each for each in new if each.name == results.input_hash or not results.is_result(each.name))
    return [T.StructField(each.name, each.dataType) for each in may_come if each.name not in names]


def refuse_differences(target: Target, found: Sequence[str], advice: str | None = None) -> None:
    if found:
        advice = advice or "write to a new output, or start afresh with overwrite=True (--overwrite)"
        raise ConfigError(f"the output {target.name} has other columns: {'; '.join(found[:5])}; {advice}")


def _types(schema: T.StructType, format: str | None) -> dict[str, str]:
    """Iceberg has no integers of fewer than 32 bits, and gives them back as int."""
    types = {field.name: field.dataType.simpleString() for field in schema}
    if format == "iceberg":
        return {name: re.sub(r"\b(tiny|small)int\b", "int", type) for name, type in types.items()}
    return types


def settled_partitions(target: Target, existing: Sequence[str]) -> tuple[str, ...]:
    """An output keeps its partition columns, so they need not be given again."""
    if target.partition_by and target.partition_by != tuple(existing):
        raise ConfigError(
            f"the output {target.name} is partitioned by {list(existing) or 'nothing'}, "
            f"and partition_by is {list(target.partition_by)}"
        )
    return tuple(existing)
