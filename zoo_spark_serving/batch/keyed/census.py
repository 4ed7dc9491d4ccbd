"""One pass over the keys of the input and the output: whether each stands once, and what is left to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from ...errors import ConfigError
from ...spark.schema import column_named
from .answers import Answers
from .keys import is_null_key

_IF_REPEATED = {
    "input": "drop the duplicates, or give a key of more columns",
    "output": "use the key that it was written with, or start afresh with overwrite=True (--overwrite)",
}


@dataclass(frozen=True)
class Census:
    rows: int
    """Of the input."""
    answered: int
    failed_before: int
    outdated: int
    """Those of them that the output holds: with this version's answer, with its error, or from another version."""
    versions: dict[str, int]
    """The output's rows, as they will be once the job is published."""


def take_census(
    rows: DataFrame, existing: DataFrame | None, keys: Sequence[str], folders: Sequence[str], answers: Answers
) -> Census:
    """Refuses null and repeated keys. ``folders`` are the partition columns."""
    groups = _grouped(_entries(rows, existing, keys, folders, answers)).collect()
    _refuse_unfit(groups, keys, folders)
    total, known = sum(each.rows for each in groups), [each for each in groups if each.input and each.output]
    versions = Counter({answers.version: total})
    for each in groups:
        if not each.input:
            versions[str(each.version)] += each.keys
    return Census(
        rows=total,
        answered=sum(each.rows for each in known if each.good),
        failed_before=sum(each.rows for each in known if each.version == answers.version and not each.good),
        outdated=sum(each.rows for each in known if each.version != answers.version),
        versions=dict(versions.most_common()),
    )


def _entries(
    rows: DataFrame, existing: DataFrame | None, keys: Sequence[str], folders: Sequence[str], answers: Answers
) -> DataFrame:
    """One for each row of either side."""
    key = F.struct(*(column_named(name).alias(f"k{at}") for at, name in enumerate(keys)))
    entries = rows.select(
        key, F.lit(1), F.lit(0), is_null_key(keys, folders), F.lit(False), F.lit(None).cast("string")
    )
    if existing is not None:
        old = existing.select(key, F.lit(0), F.lit(1), F.lit(False), answers.are_good, answers.job_version)
        entries = entries.union(old)
    return entries.toDF("key", "input", "output", "is_null", "good", "version")


def _grouped(entries: DataFrame) -> DataFrame:
    """Keys that fare alike, counted. ``input`` and ``output`` say how often each stands there: 0, 1, or 2 for more."""
    sides, facts = ("input", "output"), ("is_null", "good", "version")
    by_key = entries.groupBy("key").agg(
        F.sum("input").alias("rows"),
        *(F.least(F.sum(side), F.lit(2)).alias(side) for side in sides),
        *(F.max(fact).alias(fact) for fact in facts),
    )
    return by_key.groupBy(*sides, *facts).agg(
        F.count("*").alias("keys"), F.sum("rows").alias("rows"), F.min("key").alias("example")
    )


def _refuse_unfit(groups: list[Row], keys: Sequence[str], folders: Sequence[str]) -> None:
    name = repr(keys[0]) if len(keys) == 1 else repr(list(keys))
    if nulls := sum(each.rows for each in groups if each.is_null):
        empty = " (or empty, which a partition's folder makes null)" * bool(set(keys) & set(folders))
        raise ConfigError(
            f"the key {name} is null{empty} in {nulls:,} of the input's rows; filter them out, or give them one"
        )
    for side, advice in _IF_REPEATED.items():
        if repeated := [each for each in groups if each[side] > 1]:
            count, example = sum(each.keys for each in repeated), tuple(repeated[0].example)
            raise ConfigError(
                f"the key {name} is not unique in the {side}: {count:,} of its values stand more than once, "
                f"such as {example[0] if len(keys) == 1 else example!r:.200}; {advice}"
            )
