"""Choosing rows by their keys. Unlike a join on names, these leave the columns in their order."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..spark.schema import column_named


def with_keys_of(rows: DataFrame, other: DataFrame, keys: Sequence[str]) -> DataFrame:
    return joined(rows, other, keys, "left_semi")


def without_keys_of(rows: DataFrame, other: DataFrame, keys: Sequence[str]) -> DataFrame:
    return joined(rows, other, keys, "left_anti")


def joined(
    rows: DataFrame, other: DataFrame, keys: Sequence[str], how: str, taken: Sequence[str] = ()
) -> DataFrame:
    """``rows``, followed by the columns that are ``taken`` from ``other``."""
    aliases = {f"_zs_key{position}": column_named(key) for position, key in enumerate(keys)}
    other = other.select(*(key.alias(alias) for alias, key in aliases.items()), *map(column_named, taken))
    return rows.join(other, [key == F.col(alias) for alias, key in aliases.items()], how).drop(*aliases)
