"""Finds where a DataFrame's rows are stored, so that no job writes over its own input.

A "place" is a normalised path, or a table's name written as a path, as in ``table:/catalog/db/name``. A table also
has the place of its files, so it is recognised under any of its names.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from ...core.errors import ConfigError
from ...spark.session import is_connect
from ...storage.hadoop import HadoopLocation
from ...storage.remote import scheme_of
from .catalog import TableName, describe_table

_TABLE_IN_A_PLAN = re.compile(r"\bRelationV2\[.*\] (\S+)(?: \S+)?$|\bRelation (\S+?)\[", re.MULTILINE)
_PATH_IN_A_PLAN = re.compile(r"^\s*Location: \w+ ?(?:\(\d+ paths\))?\[(.+?)(?:, .*)?\]$", re.MULTILINE)


def places_read(rows: DataFrame, with_subqueries: bool) -> list[str]:
    spark = rows.sparkSession
    found = _in_explained_plan(rows) if is_connect(spark) else _in_analyzed_plan(rows, with_subqueries)
    folder_of = functools.cache(functools.partial(place_of, spark))
    parts = (unquote(each).rstrip("/").rpartition("/") for each in found)
    return [f"{folder_of(folder)}/{name}" for folder, _, name in parts]


def partitioned_folders_read(rows: DataFrame) -> list[str]:
    """The folders that ``rows`` reads as partitioned files. Under Spark Connect none are found."""
    spark = rows.sparkSession
    leaves = () if is_connect(spark) else _leaves(rows, with_subqueries=False)
    relations = (leaf.relation() for leaf in leaves if leaf.nodeName() == "LogicalRelation")
    return [
        place_of(spark, root.toString())
        for each in relations
        if _is_a(spark, each, "datasources.HadoopFsRelation") and each.partitionSchema().size()
        for root in _items(each.location().rootPaths())
    ]


def place_of(spark: SparkSession, uri: str) -> str:
    """Normalises a path or a URI into a place.

    Links are followed only in local paths, since Hadoop may have no filesystem for a table's remote files.
    """
    if scheme_of(uri) in (None, "file") and not is_connect(spark):
        uri = str(HadoopLocation(spark, uri or "/").resolved())
    elif uri.startswith("/"):
        uri = f"file:{uri}"
    uri = re.sub(r"^file:/+", "file:/", re.sub(r"^s3[an]:", "s3:", uri))
    return re.sub(r"(?<=://)[^/@:]+:[^@]+@", "", uri).rstrip("/")


def place_of_table(parts: Sequence[str]) -> str:
    return "table:/" + "/".join(parts).lower()


def overlap(outputs: Iterable[str], read: Iterable[str]) -> str | None:
    """The first place that is ``read`` and lies in one of the ``outputs``, or holds one."""
    written = [f"{unquote(output)}/" for output in outputs]
    for place in read:
        used = f"{unquote(place).rstrip('/')}/"
        if any(used.startswith(output) or output.startswith(used) for output in written):
            return place
    return None


def _leaves(rows: DataFrame, with_subqueries: bool) -> Iterator[Any]:
    plan = rows._jdf.queryExecution().analyzed()
    for each in (plan, *(_items(plan.subqueriesAll()) if with_subqueries else ())):
        yield from _items(each.collectLeaves())


def _in_analyzed_plan(rows: DataFrame, with_subqueries: bool) -> Iterator[str]:
    """The files, folders and tables that ``rows`` reads, found in the JVM's plan.

    ``DataFrame.inputFiles`` is not enough, since it misses Iceberg's and Hive's tables and all that is cached.
    """
    for leaf in _leaves(rows, with_subqueries):
        kind = leaf.nodeName()
        if kind == "LogicalRelation" and _is_a(rows.sparkSession, leaf.relation(), "FileRelation"):
            yield from leaf.relation().inputFiles()
        elif kind == "HiveTableRelation":
            yield leaf.tableMeta().location().toString()
        elif kind == "DataSourceV2Relation":
            yield from _of_v2_table(rows.sparkSession, leaf)
        elif kind == "LogicalRDD":
            yield from _scanned_by(leaf.rdd())


def _scanned_by(rdd: Any) -> Iterator[str]:
    """The files behind a DataFrame that was made from another DataFrame's ``rdd``."""
    waiting, seen = [rdd], set()
    while waiting:
        if (number := (rdd := waiting.pop()).id()) in seen:
            continue
        seen.add(number)
        if rdd.getClass().getName().endswith(".FileScanRDD"):
            yield from (
                file.urlEncodedPath() for part in _items(rdd.filePartitions()) for file in part.files()
            )
        waiting += [dependency.rdd() for dependency in _items(rdd.dependencies())]


def _of_v2_table(spark: SparkSession, relation: Any) -> Iterator[str]:
    if _is_a(spark, table := relation.table(), "datasources.v2.FileTable"):
        yield from table.fileIndex().inputFiles()
    elif location := table.properties().get("location"):
        yield location
    if relation.catalog().isDefined() and relation.identifier().isDefined():
        name = relation.identifier().get()
        yield place_of_table([relation.catalog().get().name(), *name.namespace(), name.name()])


def _is_a(spark: SparkSession, value: Any, kind: str) -> bool:
    return spark._jvm.java.lang.Class.forName(f"org.apache.spark.sql.execution.{kind}").isInstance(value)


def _items(sequence: Any) -> list[Any]:
    """A Scala sequence as a Python list."""
    return [sequence.apply(position) for position in range(sequence.size())]


def _in_explained_plan(rows: DataFrame) -> Iterator[str]:
    """The files, folders and tables that ``rows`` reads under Spark Connect.

    A client can get a plan only as text. The text names tables, and the files behind a cache.
    """
    yield from rows.inputFiles()
    with contextlib.redirect_stdout(text := io.StringIO()):
        rows.explain("extended")
        rows.explain("formatted")
    yield from (path for path in _PATH_IN_A_PLAN.findall(text.getvalue()) if not path.endswith("..."))
    for written in {v2 or v1 for v2, v1 in _TABLE_IN_A_PLAN.findall(text.getvalue())}:
        if "/" in written:
            yield written
            continue
        with contextlib.suppress(AnalysisException, ConfigError):  # Not every relation is a catalog's table.
            name = TableName.resolved(rows.sparkSession, written)
            yield place_of_table(name.parts)
            yield from filter(None, [describe_table(rows.sparkSession, name).location])
