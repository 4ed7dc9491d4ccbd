"""The columns that Parquet's ``name=value`` folders give.

Spark guesses their types, and so reads ``zip=01067`` as 1067 and ``version=1.10`` as 1.1. Here such a column is
read as text, and each use of it gets the type that suits that use.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..spark.schema import column_named
from .condition import mentions, typed_folders
from .listing import Listing

Types = Mapping[str, T.DataType]
_TEXT = T.StringType()


@dataclass(frozen=True)
class FolderColumns:
    values: Mapping[str, set[str | None]] = field(default_factory=dict)
    """By column, as the folders spell them."""
    guessed: Types = field(default_factory=dict)
    """The type that Spark would give each."""
    exact: Types = field(default_factory=dict)
    """The same where it changes no value, and otherwise text."""
    kept: Types = field(default_factory=dict)
    """The type in the job's rows, and so in its output."""

    @classmethod
    def of(cls, listing: Listing, schema: T.StructType, stored: Types | None) -> FolderColumns:
        """``schema`` is Spark's guess. ``stored`` has the types in the output of a job with a key.

        With a key, no type may depend on one night's folders. So a column is text, unless the output already
        has it in a type that holds tonight's values.
        """
        spelt: dict[str, set[str | None]] = {}
        for name, found in listing.folder_values(()).items():
            spelt.setdefault(name.lower(), set()).update(found)  # Spark ignores the case of a folder's name.
        guessed = {each.name: each.dataType for each in schema if each.name.lower() in spelt}
        values = {name: spelt[name.lower()] for name in guessed}

        def holding_all(types: Types) -> Types:
            return {name: _if_exact(listing.spark, types.get(name, _TEXT), values[name]) for name in values}

        exact = holding_all(guessed)
        return cls(values, guessed, exact, exact if stored is None else holding_all(stored))

    def as_text(self, schema: T.StructType) -> T.StructType:
        """The schema with which Spark's reader leaves the folders' values as they are."""
        return T.StructType(
            [T.StructField(each.name, _TEXT) if each.name in self.values else each for each in schema]
        )

    def for_condition(self, condition: str) -> dict[str, Column]:
        """A column that looks like numbers is compared as in a text input, and any other as Spark would."""
        types = {name: type for name, type in self.guessed.items() if mentions(condition, name)}
        numeric = {name: self.values[name] for name in types if isinstance(types[name], T.NumericType)}
        others = {name: cast(name, type) for name, type in types.items() if name not in numeric}
        return others | typed_folders(condition, numeric)

    def with_kept_types(self, rows: DataFrame) -> DataFrame:
        """``rows`` has the columns as text."""
        casts = {name: cast(name, type) for name, type in self.kept.items() if type != _TEXT}
        return rows.withColumns(casts) if casts else rows


def cast(name: str, type: T.DataType) -> Column:
    """By way of its text, which every kept type gives back as the folder spells it."""
    return F.lit(None) if type == T.NullType() else column_named(name).cast(_TEXT).cast(type)


def _if_exact(spark: SparkSession, type: T.DataType, values: set[str | None]) -> T.DataType:
    """``type`` if Spark writes each value in it just as its folder spells it, and otherwise text."""
    if type == _TEXT or not isinstance(type, T.AtomicType):
        return _TEXT
    texts = F.explode(F.from_json(F.lit(json.dumps(list(filter(None, values)))), "array<string>"))
    is_changed = f"NOT text <=> cast(try_cast(text AS {type.simpleString()}) AS string)"
    return type if spark.range(0, 1, 1, 1).select(texts.alias("text")).where(is_changed).isEmpty() else _TEXT
