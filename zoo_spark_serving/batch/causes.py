"""Sorting a job's errors by cause, in Spark."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from ..core.tally import Cause
from ..spark.schema import column_named
from .source import PLACE_AND_TEXT

_CAUSES_SHOWN, _KEYS_SHOWN = 10, 3
_PARTICULARS = rf"(?s)((?:column|input) '[^']*')|{PLACE_AND_TEXT}|'[^']*'|\d[\d,]*"
"""What differs between two failures of one cause: where it was, quoted values and numbers. Group 1 stays."""


def as_one_text(error: Column) -> Column:
    return F.concat(error["stage"], F.lit(": "), error["message"])


def causes_in(rows: DataFrame, error: Column, keys: Sequence[str] = ()) -> tuple[Cause, ...]:
    """The commonest ones. ``error`` is ``stage: message``, or null."""
    text, key = F.substring(error, 1, 1000), F.struct(*map(column_named, keys)) if keys else F.lit(0)
    failed = rows.where(error.isNotNull()).select(
        F.regexp_replace(text, _PARTICULARS, "$1").alias("cause"), text.alias("text"), key.alias("key")
    )
    # The example is the message of the first key shown.
    counted = failed.groupBy("cause").agg(
        F.count("*").alias("rows"), F.min(F.struct("key", "text"))["text"].alias("text")
    )
    commonest = counted.orderBy(F.desc("rows"), "text").head(_CAUSES_SHOWN)
    found = _first_keys(failed, [each.cause for each in commonest]) if keys else {}
    return tuple(
        Cause(
            each.text.partition(": ")[0], each.text.partition(": ")[2], each.rows, found.get(each.cause, ())
        )
        for each in commonest
    )


def _first_keys(failed: DataFrame, causes: list[str]) -> dict[str, tuple[object, ...]]:
    place = F.row_number().over(Window.partitionBy("cause").orderBy("key"))
    first = (
        failed.where(F.col("cause").isin(causes))
        .withColumn("place", place)
        .where(F.col("place") <= _KEYS_SHOWN)
    )
    rows = sorted(first.collect(), key=lambda row: row.place)
    return {
        cause: tuple(
            row.key[0] if len(row.key) == 1 else tuple(row.key) for row in rows if row.cause == cause
        )
        for cause in causes
    }
