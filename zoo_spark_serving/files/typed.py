"""Inputs whose columns have their types already: tables, Parquet, and whole files."""

from __future__ import annotations

import functools
import json

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.errors import ConfigError
from ..spark.schema import column_named, quoted
from ..spark.table_folders import needing_delta, parquet_reader, read_parquet
from .condition import filtered, typed_folders
from .folder_columns import FolderColumns, Types
from .listing import FILE_URI, Listing, sizes_in

_NOT_AMONG_THE_PARQUET = "in a folder that Spark's Parquet reader passes over"


def table_rows(spark: SparkSession, name: str) -> DataFrame:
    try:
        with needing_delta(name):
            rows = spark.table(name)
            _ = rows.columns  # Spark Connect looks only now.
    except (AnalysisException, ParseException) as error:
        why = str(error).strip().splitlines()[0]
        why = "the catalog has no such table or view" if "_NOT_FOUND]" in why else why
        raise ConfigError(f"--input-table {name!r} cannot be read: {why}") from None
    return rows


def parquet_rows(listing: Listing, stored: Types | None) -> tuple[DataFrame, FolderColumns, Listing]:
    """The rows have their folders' columns as text.

    The listing lacks the files that Spark leaves out, since it reads only one layout of folders.
    """
    layouts = {None if file.is_nested else tuple(file.values) for file in listing.files}
    if len(layouts) > 1 or None in layouts:
        read = sizes_in(listing.reader("binaryFile").load(listing.paths))
        listing = listing.without(
            [file for file in listing.files if file.uri not in read], _NOT_AMONG_THE_PARQUET
        )
    if not listing.files:
        raise ConfigError(
            f"the input's files, such as {listing.unwanted[-1].name}, are all {_NOT_AMONG_THE_PARQUET}; "
            "name those folders with a pattern such as 'in/*'"
        )
    parts = [read_parquet(listing.spark, path, **listing.options) for path in listing.paths]
    guessed = _united(parts)
    folders = FolderColumns.of(listing, guessed.schema, stored)
    if not folders.values:
        return guessed, folders, listing
    reader = parquet_reader(listing.spark).options(**listing.options)
    pairs = zip(parts, listing.paths, strict=True)
    rows = _united([reader.schema(folders.as_text(part.schema)).parquet(path) for part, path in pairs])
    # Given a schema, Spark moves a column that is in both the files and the folders to the end.
    return rows.select(*map(quoted, guessed.columns)), folders, listing


def _united(parts: list[DataFrame]) -> DataFrame:
    return functools.reduce(lambda rows, more: rows.unionByName(more), parts)


def file_rows(listing: Listing, condition: str | None) -> DataFrame:
    """A row for each file, with a column for each kind of ``name=value`` folder."""
    rows = listing.load("binaryFile")
    if folders := listing.folder_values(rows.columns):
        known = F.from_json(F.lit(json.dumps(listing.values_by_folder())), "map<string,map<string,string>>")
        values = known[F.regexp_replace(FILE_URI, "/[^/]*$", "")]
        rows = rows.select(*map(column_named, rows.columns), *(values[name].alias(name) for name in folders))
    return filtered(rows, condition, typed_folders(condition, folders)) if condition else rows
