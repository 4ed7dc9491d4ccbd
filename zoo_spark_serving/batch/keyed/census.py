"""One pass over the input and the output: whether each key stands once, and what the run has to do for it."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...core.errors import ConfigError
from ...spark.schema import column_named
from ..joins import with_keys_of
from ..outputs.base import Destination
from .answers import StoredAnswers
from .hashing import kept_hash
from .keys import is_null_key

_IF_REPEATED = {
    "input": "drop the duplicates, or give a key of more columns",
    "output": "use the key that it was written with, or start afresh with overwrite=True (--overwrite)",
}
_MOST_KEYS_TO_BROADCAST = 200_000


class KeyState(enum.Enum):
    NEW = "new"
    """Only the input has the key."""
    MISSING = "missing"
    """Only the output has it."""
    OUTDATED = "outdated"
    """Its answer is from another version of the model."""
    CHANGED = "changed"
    """Its input has changed, or the output does not say what its input was."""
    FAILED = "failed"
    """This version gave an error for this input."""
    UPDATED = "updated"
    """Its answer stands, and a kept column has changed."""
    SAME = "same"


IN_INPUT = frozenset(KeyState) - {KeyState.MISSING}
ANSWERED = frozenset({KeyState.UPDATED, KeyState.SAME})


@dataclass(frozen=True)
class Census:
    keys: Sequence[str]
    states: DataFrame
    """Each key of either side, with its state."""
    counts: Counter[KeyState]
    changed: int
    """The keys whose input is known to have changed, whichever version answered them."""
    missing_versions: Counter[str]
    """The versions that answered the missing keys."""

    def count(self, states: Collection[KeyState]) -> int:
        return sum(self.counts[state] for state in states)

    def keys_in(self, states: Collection[KeyState]) -> DataFrame:
        chosen = self.states.where(F.col("state").isin([state.value for state in states]))
        return chosen.select(*(F.col(f"key.k{at}").alias(name) for at, name in enumerate(self.keys)))

    def rows_in(self, rows: DataFrame, states: Collection[KeyState]) -> DataFrame:
        """Spark cannot tell how few the keys are, and would shuffle all the ``rows``."""
        keys = self.keys_in(states)
        is_few = self.count(states) <= _MOST_KEYS_TO_BROADCAST
        return with_keys_of(rows, F.broadcast(keys) if is_few else keys, self.keys)


def take_census(
    rows: DataFrame,
    existing: DataFrame | None,
    kept: Sequence[T.StructField],
    output: Destination,
    answers: StoredAnswers,
) -> Census:
    """Refuses null and repeated keys."""
    keys, folders = output.target.key, output.partition_by
    states = _states(_entries(rows, existing, kept, output, answers), answers.version)
    if existing is not None:  # It is read again for each kind of work.
        states = output.workspace.stored(states, "states")
    facts = "state", "input", "output", "is_null", "is_changed", "version"
    totals = F.count("*").alias("keys"), F.sum("rows").alias("rows"), F.min("key").alias("example")
    groups = states.groupBy(*facts).agg(*totals).collect()
    _refuse_unfit(groups, keys, folders)
    counts, missing_versions = Counter[KeyState](), Counter[str]()
    for group in groups:
        counts[KeyState(group.state)] += group.keys
        if not group.input:
            missing_versions[str(group.version)] += group.keys
    return Census(
        keys, states, counts, sum(each.keys for each in groups if each.is_changed), missing_versions
    )


def _entries(
    rows: DataFrame,
    existing: DataFrame | None,
    kept: Sequence[T.StructField],
    output: Destination,
    answers: StoredAnswers,
) -> DataFrame:
    """One for each row of either side. The hashes of what is not there to compare are null."""
    keys, folders, results = output.target.key, output.partition_by, answers.results
    key = F.struct(*(column_named(name).alias(f"k{at}") for at, name in enumerate(keys)))
    input, others = column_named(results.input_hash), kept_hash(kept, folders)
    nothing = F.lit(None).cast("long")
    new = (nothing, nothing) if existing is None else (input, others)
    no_answer = F.lit(False), F.lit(None).cast("string")
    entries = rows.select(
        key, F.lit(1), F.lit(0), is_null_key(keys, folders), *new, nothing, nothing, *no_answer
    )
    if existing is not None:
        names = set(existing.columns)
        old = (
            input if results.input_hash in names else nothing,
            others if names.issuperset(each.name for each in kept) else nothing,
        )
        answer = results.error.isNotNull(), answers.job_version
        entries = entries.union(
            existing.select(key, F.lit(0), F.lit(1), F.lit(False), nothing, nothing, *old, *answer)
        )
    hashes = "new_input", "new_kept", "old_input", "old_kept"
    return entries.toDF("key", "input", "output", "is_null", *hashes, "has_failed", "version")


def _states(entries: DataFrame, version: str) -> DataFrame:
    """``input`` and ``output`` say how often a key stands there: 0, 1, or 2 for more."""

    def differs(what: str) -> Column:
        return ~F.col(f"new_{what}").eqNullSafe(F.col(f"old_{what}"))

    sides = "input", "output"
    by_key = entries.groupBy("key").agg(
        F.sum("input").alias("rows"),
        *(F.least(F.sum(side), F.lit(2)).alias(side) for side in sides),
        *(F.max(fact).alias(fact) for fact in entries.columns[3:]),
    )
    state = (
        F.when(F.col("output") == 0, KeyState.NEW.value)
        .when(F.col("input") == 0, KeyState.MISSING.value)
        .when(~F.col("version").eqNullSafe(version), KeyState.OUTDATED.value)
        .when(differs("input"), KeyState.CHANGED.value)
        .when(F.col("has_failed"), KeyState.FAILED.value)
        .when(differs("kept"), KeyState.UPDATED.value)
        .otherwise(KeyState.SAME.value)
    )
    is_changed = F.col("new_input") != F.col("old_input")
    return by_key.select(
        "key", "rows", *sides, "is_null", "version", state.alias("state"), is_changed.alias("is_changed")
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
