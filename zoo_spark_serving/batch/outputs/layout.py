"""Whether new rows fit an output that exists."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import types as T

from ...errors import ConfigError
from .target import Target


def differences(old: T.StructType, new: T.StructType, untyped: Sequence[str] = ()) -> list[str]:
    """In names and types. The ``untyped`` columns are folder names, whose type a reader only guesses."""
    was, now = ({field.name: field.dataType.simpleString() for field in schema} for schema in (old, new))
    found = [f"it has {name!r} and this run has not" for name in was if name not in now]
    found += [f"it lacks {name!r}" for name in now if name not in was]
    changed = [name for name in now if was.get(name, now[name]) != now[name] and name not in untyped]
    return found + [f"its {name!r} is {was[name]} and this run's is {now[name]}" for name in changed]


def refuse_differences(target: Target, found: Sequence[str], advice: str | None = None) -> None:
    if found:
        advice = advice or "write to a new output, or start afresh with overwrite=True (--overwrite)"
        raise ConfigError(f"the output {target.name} has other columns: {'; '.join(found[:5])}; {advice}")


def settled_partitions(target: Target, existing: Sequence[str]) -> tuple[str, ...]:
    """An output keeps its partition columns, so they need not be given again."""
    if target.partition_by and target.partition_by != tuple(existing):
        raise ConfigError(
            f"the output {target.name} is partitioned by {list(existing) or 'nothing'}, "
            f"and partition_by is {list(target.partition_by)}"
        )
    return tuple(existing)
