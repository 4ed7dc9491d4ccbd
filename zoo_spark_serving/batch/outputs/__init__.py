"""Where a batch job's rows go. This file chooses the kind of output, checks it, and claims it for the run.

``base.py`` has the steps that every output offers. ``files.py`` and ``tables.py`` implement them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pyspark.sql import SparkSession

from ...core.errors import ConfigError
from ...spark.session import is_connect
from ...spark.table_folders import read_delta, table_at, table_folder_of
from ...storage.hadoop import HadoopLocation
from .base import INNER_WORK_FOLDER, Destination, Target, open_workspace, work_folder_name
from .catalog import TableName, describe_table
from .files import LOST_AND_FOUND, FileOutput, ParquetTable
from .sources import place_of
from .tables import CommittedOutput, ConnectOutput
from .writer import format_by_name


@contextlib.contextmanager
def open_output(spark: SparkSession, target: Target, read: Sequence[str] = ()) -> Iterator[Destination]:
    """Yields the output that ``target`` names, checked and claimed for this run.

    An output that overlaps one of the paths that the job is going to ``read`` is refused. Under Spark Connect there
    is no claim, and ``read`` is not checked.
    """
    output = _at_path(spark, target, target.path) if target.path else _in_catalog(spark, target)
    if isinstance(output, ConnectOutput):
        with contextlib.closing(output):
            output.check()
            yield output
        return
    output.check_apart_from(place_of(spark, path) for path in read)
    with open_workspace(_work_folder(output), target.name) as output.workspace:
        output.check()
        yield output


def _at_path(spark: SparkSession, target: Target, path: str) -> Destination:
    if path.endswith((".gz", ".bz2")):
        raise ConfigError(f"the output is not compressed, so it cannot be called {target.name}; use Parquet")
    location = None if is_connect(spark) else HadoopLocation(spark, path).resolved()
    if location is not None and not location.name:
        raise ConfigError(f"the output must be a file or folder under {target.name}, not the root itself")
    path = str(location or path)
    is_delta = table_at(spark, path) == "delta"
    format = target.format or (
        "delta" if is_delta else format_by_name(target.path or "") or target.default_format
    )
    if not (is_delta and format == "delta") and (table := table_folder_of(spark, path)):
        raise ConfigError(
            f"the output {target.name} belongs to a table of format {table.format}, so it cannot be written as "
            f"{format} files; give the table's own folder without a format, or its name"
        )
    if target.key and format not in ("parquet", "delta"):
        raise ConfigError(
            f"a job with a key reads its output back, so {target.name} must be Parquet or Delta, not {format}"
        )
    if format == "delta":
        return _delta_folder(spark, target, path, location, is_delta)
    if location is None:
        return ConnectOutput(spark, target, TableName((format, path)), format, None)
    return FileOutput(spark, target, format, location)


def _delta_folder(
    spark: SparkSession, target: Target, path: str, location: HadoopLocation | None, has_log: bool
) -> Destination:
    if location is not None and not has_log and set(location.names()) - {LOST_AND_FOUND}:
        raise ConfigError(f"the output {target.name} exists and is no Delta table; choose a new folder")
    name, facts = TableName(("delta", path)), None
    # A first run that is killed while it publishes leaves a log without a commit.
    if has_log and (location is None or any(each[0].isdigit() for each in (location / "_delta_log").names())):
        read_delta(spark, path)  # This raises a helpful error if the session lacks Delta.
        facts = describe_table(spark, name)
    output = (ConnectOutput if location is None else CommittedOutput)(spark, target, name, "delta", facts)
    output.location = location
    return output


def _in_catalog(spark: SparkSession, target: Target) -> Destination:
    name = TableName.resolved(spark, target.table or "")
    facts = describe_table(spark, name) if spark.catalog.tableExists(str(name)) else None
    format = target.format and target.format.lower().replace("jsonl", "json")
    if facts and format not in (None, facts.format):
        raise ConfigError(
            f"the output {target.name} has the format {facts.format}, and format is {target.format!r}"
        )
    if facts:
        format = facts.format
    elif name.is_in_session_catalog:
        name.check_database(spark)
        format = format or spark.conf.get("spark.sql.sources.default").lower()
    if is_connect(spark):
        return ConnectOutput(spark, target, name, format, facts)
    if name.is_in_session_catalog and format == "parquet" and not (facts and facts.is_bucketed):
        return ParquetTable(spark, target, name, facts)
    return CommittedOutput(spark, target, name, format, facts)


def _work_folder(output: Destination) -> HadoopLocation:
    """Chooses the output's work folder.

    Staged files must be on the output's filesystem, since they are moved into place by renaming. A catalog table that
    Spark commits gets a work folder in the warehouse, since the table's own folder may not exist yet or be protected.
    """
    spark, target, location = output.spark, output.target, output.location
    moves_files = isinstance(output, FileOutput)
    if target.work_folder is None and location is not None:
        is_inside = moves_files and location.is_fixed
        return location / INNER_WORK_FOLDER if is_inside else location.beside(work_folder_name(location.name))
    parent = HadoopLocation(spark, target.work_folder or spark.conf.get("spark.sql.warehouse.dir")).resolved()
    if moves_files and location is not None and not parent.shares_filesystem_with(location):
        raise ConfigError(
            f"work_folder must be on the filesystem of {target.name}, since files are moved from it; "
            "give another, or none"
        )
    folder = parent / work_folder_name(str(location or TableName.resolved(spark, target.table or "")).lower())
    output.check_apart_from([place_of(spark, str(folder))])
    return folder
