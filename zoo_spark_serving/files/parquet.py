"""Reads Parquet files for the command, with the columns that their ``name=value`` folders give.

Spark guesses the types of such columns, and so reads ``zip=01067`` as 1067 and ``version=1.10`` as 1.1. Here they are
read as text. The output, ``--where`` and the model then each get the type that suits them.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..core.columns.reading import is_number
from ..core.errors import ConfigError
from ..core.tensors import STRING
from ..planning.planner import Planner
from ..spark.schema import column_named, quoted
from ..spark.table_folders import parquet_reader, read_parquet
from ..spark.transform import source_in
from .condition import mentions, typed_folders
from .listing import Listing, sizes_in
from .selection import Input, ModelNeeds, columns_of, for_transform, vector_columns

Types = Mapping[str, T.DataType]
_TEXT = T.StringType()
_NOT_AMONG_THE_PARQUET = "in a folder that Spark's Parquet reader passes over"


def parquet_rows(listing: Listing, stored: Types | None) -> tuple[DataFrame, FolderColumns, Listing]:
    """The rows, with their folders' columns as text; those columns; and the listing of the files that are read."""
    layouts = {None if file.is_nested else tuple(file.values) for file in listing.files}
    if len(layouts) > 1 or None in layouts:  # Spark reads only one layout of folders.
        read = sizes_in(listing.reader("binaryFile").load(listing.paths))
        listing = listing.without(
            [file for file in listing.files if file.uri not in read], _NOT_AMONG_THE_PARQUET
        )
    if not listing.files:
        raise ConfigError(
            f"the input's files, such as {listing.unwanted[-1].name}, are all {_NOT_AMONG_THE_PARQUET}; "
            "name those folders with a pattern such as 'in/*'"
        )
    parts = {path: read_parquet(listing.spark, path, **listing.options) for path in listing.paths}
    guessed = _united(list(parts.values()))
    folders = FolderColumns.of(listing, guessed.schema, stored)
    if not folders.values:
        return guessed, folders, listing
    reader = parquet_reader(listing.spark).options(**listing.options)
    rows = _united(
        [reader.schema(folders.as_text(part.schema)).parquet(path) for path, part in parts.items()]
    )
    # Given a schema, Spark moves a column that is in both the files and the folders to the end.
    return rows.select(*map(quoted, guessed.columns)), folders, listing


def _united(parts: list[DataFrame]) -> DataFrame:
    return functools.reduce(lambda rows, more: rows.unionByName(more), parts)


@dataclass(frozen=True)
class FolderColumns:
    """The columns that ``name=value`` folders give. Each field is keyed by column name, and is empty for a table."""

    values: Mapping[str, set[str | None]] = field(default_factory=dict)
    """The values as the folders spell them."""
    guessed: Types = field(default_factory=dict)
    """The type that Spark would guess."""
    exact: Types = field(default_factory=dict)
    """Spark's guess if that changes no value, and otherwise text."""
    kept: Types = field(default_factory=dict)
    """The type in the job's rows, and so in its output."""

    @classmethod
    def of(cls, listing: Listing, schema: T.StructType, stored: Types | None) -> FolderColumns:
        """Finds the folders' columns, and decides their types.

        ``schema`` is Spark's guess. ``stored`` has the types in the output of a job with a key.
        With a key, no type may depend on the folders that one run happens to see. So a column is text, unless the
        output already has it in a type that holds this run's values.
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
        """The casts for ``--where``. Numbers follow the same rules as in a CSV input, and other types Spark's guess."""
        types = {name: type for name, type in self.guessed.items() if mentions(condition, name)}
        numeric = {name: self.values[name] for name in types if isinstance(types[name], T.NumericType)}
        others = {name: _cast(name, type) for name, type in types.items() if name not in numeric}
        return others | typed_folders(condition, numeric)

    def with_kept_types(self, rows: DataFrame) -> DataFrame:
        casts = {name: _cast(name, type) for name, type in self.kept.items() if type != _TEXT}
        return rows.withColumns(casts) if casts else rows

    def model_input(self, rows: DataFrame, named: Input | None, planner: Planner) -> Any:
        """The ``input`` of ``transform``, in which ``month=01`` may be a number although it is kept as text.

        ``named`` is None where the model names its own columns.
        """
        input = named or (_own_input(rows, planner) if self.values else [])
        types = self._types_for_model(input, planner)
        casts = {
            name: _cast(name, type).alias(name) for name, type in types.items() if type != self.kept[name]
        }
        if not (named or casts):
            return None
        if casts and isinstance(input, str) and planner.setup.table:
            input = {input: input}  # A table model finds its column by name, and an expression has none.
        return for_transform(rows, input, casts)

    def _types_for_model(self, input: Input, planner: Planner) -> Types:
        """A folder's column is text if the model takes text there, and otherwise has the type that Spark guesses."""
        if not (names := [name for name in columns_of(input) if name in self.values]):
            return {}
        needs = ModelNeeds.of(planner)
        asked = needs.types(input)

        def type_for(name: str) -> T.DataType:
            # The table model names no type for this column, so it gets one that changes no value.
            if name in asked and asked[name] is None:
                return self.exact[name]
            if name in asked:
                takes_text = not (is_number(asked[name]) or pa.types.is_temporal(asked[name]))
            elif isinstance(input, dict):
                takes_text = any(
                    input.get(own) == name for own, spec in needs.specs.items() if spec.dtype == STRING
                )
            else:
                takes_text = needs.text and name not in vector_columns(input)
            return _TEXT if takes_text else self.guessed[name]

        return {name: type_for(name) for name in names}


def _own_input(rows: DataFrame, planner: Planner) -> Input:
    """The columns that ``transform`` would choose without an ``input``."""
    source = source_in(rows, None, planner.setup)
    if source.kind == "named":
        return dict(zip(source.inputs, source.columns, strict=True))
    return list(source.columns) if source.kind == "features" else source.columns[0]


def _cast(name: str, type: T.DataType) -> Column:
    """Casts by way of text. Whichever type the column has by then, that gives the value as its folder spells it."""
    return F.lit(None) if type == T.NullType() else column_named(name).cast(_TEXT).cast(type)


def _if_exact(spark: SparkSession, type: T.DataType, values: set[str | None]) -> T.DataType:
    """``type`` if Spark writes each value in it just as its folder spells it, and otherwise text."""
    if type == _TEXT or not isinstance(type, T.AtomicType):
        return _TEXT
    texts = F.explode(F.from_json(F.lit(json.dumps(list(filter(None, values)))), "array<string>"))
    is_changed = f"NOT text <=> cast(try_cast(text AS {type.simpleString()}) AS string)"
    return type if spark.range(0, 1, 1, 1).select(texts.alias("text")).where(is_changed).isEmpty() else _TEXT
