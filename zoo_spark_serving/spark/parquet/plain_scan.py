"""Telling that a DataFrame is nothing but some columns of Parquet files, and how Spark would share them out."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

from ...errors import describe
from ...runtime.planning.first_rows import FirstRows
from ...runtime.reading.columns import InputColumns
from ..bindings.crossing import is_worth_a_shortcut
from ..task import Task
from .direct import DirectRead
from .files import RowGroup
from .stores import NeedsSpark, path_of

log = logging.getLogger(__name__)

_SOURCES = "org.apache.spark.sql.execution.datasources"
_HARMLESS_OPTIONS = {"path", "paths", "mergeschema"}
_MAX_FILES = 2000
"""``transform`` is expected to return at once, and the driver reads each file's footer."""


@dataclass(frozen=True)
class PlainScan:
    files: DirectRead
    shares: list[list[RowGroup]]

    @classmethod
    def of(
        cls, df: DataFrame, source: InputColumns, keys: Sequence[str], keep: Sequence[str]
    ) -> PlainScan | None:
        """None unless the workers can read the files themselves, for the same rows in the same order."""
        if not is_worth_a_shortcut(df):
            return None
        try:
            from_folders = _partition_columns(df)
            files = DirectRead.of(df, source, keys, keep)
            if files.groups[0].partition.keys() != files.types.keys() & from_folders:
                raise NeedsSpark("Spark takes other columns from the folders' names")
            files.first_rows().sample()  # An encrypted column shows only now.
            return cls(files, _shares(df, files.groups))
        except (
            Exception
        ) as reason:  # A vendor's Spark may have other classes. Spark will report a real fault.
            log.debug("Spark reads the rows, since %s", describe(reason))
            return None

    def first_rows(self) -> FirstRows:
        return self.files.first_rows([group for share in self.shares for group in share])

    def scored(self, task: Task, result_names: list[str]) -> DataFrame:
        return self.files.scored(task, self.shares, result_names)


def _partition_columns(df: DataFrame) -> list[str]:
    """Raises ``NeedsSpark`` unless the rows are the files' own. A cached DataFrame has another plan."""
    plan = df._jdf.queryExecution().optimizedPlan()
    if plan.nodeName() == "Project" and _only_picks_columns(plan):
        plan = plan.child()
    if not (_is(plan, "LogicalRelation") and _is(files := plan.relation(), "HadoopFsRelation")):
        raise NeedsSpark("it is more than a scan of files")
    if not (
        _is(files.fileFormat(), "parquet.ParquetFileFormat") and _is(files.location(), "InMemoryFileIndex")
    ):
        raise NeedsSpark("its files are not plain Parquet, or a log says which of them count")
    if plan.catalogTable().isDefined() or files.bucketSpec().isDefined():
        raise NeedsSpark("it is a catalog's table")
    if options := set(files.options().keys().mkString("\n").lower().split()) - _HARMLESS_OPTIONS:
        raise NeedsSpark(f"it is read with the options {sorted(options)}")
    if len(files.inputFiles()) > _MAX_FILES:
        raise NeedsSpark(f"it has more than {_MAX_FILES:,} files")
    return list(files.partitionSchema().fieldNames())


def _shares(df: DataFrame, groups: Sequence[RowGroup]) -> list[list[RowGroup]]:
    """Spark's own partitions, so the rows keep their order. A split has the row groups whose middle is in it."""
    by_path = defaultdict(list)
    for group in groups:
        by_path[group.path].append(group)
    shares = [
        [
            group
            for path, span in map(_split, partition.files())
            for group in by_path[path]
            if group.middle in span
        ]
        for partition in df._jdf.queryExecution().toRdd().partitions()
    ]
    if sorted(id(group) for share in shares for group in share) != sorted(map(id, groups)):
        raise NeedsSpark("Spark does not read each row group once")
    return shares


def _split(file: Any) -> tuple[str, range]:
    start = file.start()
    return path_of(file.urlEncodedPath()), range(start, start + file.length())


def _only_picks_columns(project: Any) -> bool:
    return bool(project.outputSet().subsetOf(project.child().outputSet()))


def _is(value: Any, name: str) -> bool:
    """Not a subclass, as Delta's and Hudi's are."""
    return value.getClass().getName() == f"{_SOURCES}.{name}"
