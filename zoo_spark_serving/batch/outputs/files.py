"""Parquet, JSON Lines or CSV at a path. It appears whole or not at all, and replaces only an earlier output."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...core.errors import ConfigError
from ...spark.schema import column_named
from ...storage.hadoop import MARKERS, HadoopLocation
from ..joins import joined, without_keys_of
from ..paths import exact_reader, format_by_name
from ..report import Report
from ..results import ResultColumns
from .base import Destination, write_and_count
from .layout import differences, gained_columns, refuse_differences, settled_partitions
from .small_files import FILE_BYTES, small_files_to_join
from .swap import File, end_swap, files_in, recover, replace, swap
from .target import Target
from .workspace import INSIDE, folder_name_for
from .writer import Writer

LOST_AND_FOUND = "lost+found"
"""A folder that a new volume comes with."""
_OUR_FILES = ("part-", "DS_Store", *MARKERS)
_FAILED_ROWS_IN_A_FILE = 1_000_000


class FileOutput(Destination):
    format: str
    location: HadoopLocation

    def __init__(self, spark: SparkSession, target: Target, format: str, location: HadoopLocation) -> None:
        super().__init__(spark, target)
        self.format, self.location, path = format, location, target.path or ""
        self._is_one_file = (
            format != "parquet" and format_by_name(path) is not None and not path.endswith("/")
        )
        self._depth = location.path.depth()
        self._header: bytes | None = None
        self._existing: DataFrame | None = None
        self._gains_columns = False

    def check(self) -> None:
        if self._is_one_file and self.partition_by:
            raise ConfigError(f"partition_by writes folders, and {self.target.name} is the name of one file")
        self._recover()
        self._check_contents()

    def _recover(self) -> None:
        recover(self.workspace, self.location)
        if self.workspace.folder.name == INSIDE:  # A record of version 1 was kept beside a mount point too.
            end_swap(self.location.beside(folder_name_for(self.location.name)), self.location)
        self._forget_cached_rows()

    def _check_contents(self) -> None:
        if not self.location.exists():
            return
        if self.target.key and not self.target.overwrite:
            self._check_is_ours(self.location)
        else:
            self._check_replaceable(self.location)
        if self.location.is_folder() == self._is_one_file and not self.location.can_be_renamed:
            there, wanted = ("a folder", "one file") if self._is_one_file else ("one file", "a folder")
            raise ConfigError(f"{self.target.name} is {there}, which {wanted} cannot safely replace there")

    def stage(self, scored: DataFrame, results: ResultColumns) -> Report:
        writer = self._writer(results, self._is_one_file)
        self._header = writer.header(results.without_timings(scored).columns) if self._is_one_file else None
        return write_and_count(scored, results, writer, str(self._staged))

    def publish(self) -> None:
        result = rows = self._staged
        if self._header is not None:
            parts = [name for name in rows.names() if name.startswith("part-")]
            parts.sort(key=lambda name: (int(name.split("-")[1]), name))
            (result := rows.beside("joined")).create(
                self._header, followed_by=(rows / name for name in parts)
            )
        with self._changing_files():
            if self._is_one_file or self.location.can_be_renamed:
                # Hadoop would hold the new file against the old one's checksum.
                self.location.beside(f".{self.location.name}.crc").delete()
                replace(self.workspace, self.location, result, self._check_replaceable)
            else:
                self._check_replaceable(self.location)
                swap(self.workspace, self.location, result, files_in(self.location))

    def stored_types(self) -> dict[str, T.DataType]:
        if (found := self._found()) is None:
            return {}
        folders = self._partitions_of(found)
        return {each.name: each.dataType for each in found.schema if each.name not in folders}

    def _found(self) -> DataFrame | None:
        if self.target.overwrite or not self._has_files(self.location):
            return None
        if not self.location.is_folder():
            raise ConfigError(f"the output {self.target.name} is one file, so no rows can be added to it")
        return exact_reader(self.spark).parquet(str(self.location))

    def _partitions_of(self, found: DataFrame) -> list[str]:
        return [unquote(each.partition("=")[0]) for each in self._file_at(found.inputFiles()[0])[:-1]]

    def existing(self, schema: T.StructType, results: ResultColumns) -> DataFrame | None:
        if (found := self._found()) is None:
            return None
        self.partition_by = settled_partitions(self.target, self._partitions_of(found))
        # A reader only guesses the type of a folder's name.
        typed = {each.name: each for each in schema if each.name in self.partition_by}
        stored = T.StructType([typed.get(each.name, each) for each in found.schema])
        gained = gained_columns(stored, schema, results)
        refuse_differences(self.target, differences(T.StructType([*stored, *gained]), schema))
        self._existing = exact_reader(self.spark).schema(schema).parquet(str(self.location))
        self._gains_columns = bool(gained)
        return self._existing.drop(*(each.name for each in gained))

    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        size = int(str(rows._jdf.queryExecution().optimizedPlan().stats().sizeInBytes()))
        if self._existing is None:
            self._write(rows, results, failed, size)
            self.publish()
            return
        sizes, removed = self._files_to_rewrite(self._existing, rows)
        written = rows.where(results.version.isNotNull())
        if sizes:
            old = self._existing.where(F.col("_metadata.file_path").isin(list(sizes)))
            written = written.unionByName(without_keys_of(old, rows, self.target.key))
        self._write(written, results, failed, size + sum(sizes.values()))
        with self._changing_files():
            swap(self.workspace, self.location, self._staged, removed)

    def _files_to_rewrite(self, existing: DataFrame, rows: DataFrame) -> tuple[dict[str, int], list[File]]:
        """The sizes of those whose other rows are written again, and the files that go: these, and empty ones."""
        keys = self.target.key
        stored = existing.select(*map(column_named, keys), F.col("_metadata").alias("_zs_file"))
        marked = joined(stored, rows.withColumn("_zs_changed", F.lit(True)), keys, "left", ["_zs_changed"])
        files = marked.groupBy("_zs_file.file_path", "_zs_file.file_size").agg(F.max("_zs_changed")).collect()
        # Every file must have every column, since a reader takes the schema from any one of them.
        stay = {uri: size for uri, size, is_changed in files if not (is_changed or self._gains_columns)}
        small = small_files_to_join(stay)
        sizes = {uri: size for uri, size, _ in files if uri not in stay or uri in small}
        kept = {self._file_at(uri) for uri in stay if uri not in small}
        return sizes, sorted(set(map(self._file_at, existing.inputFiles())) - kept)

    @contextlib.contextmanager
    def _changing_files(self) -> Iterator[None]:
        self.workspace.confirm_claim()
        try:
            yield
        finally:
            self._forget_cached_rows()

    def _forget_cached_rows(self) -> None:
        """As Spark does after a write of its own."""
        self.spark.catalog.refreshByPath(str(self.location))

    @property
    def _staged(self) -> HadoopLocation:
        return self.workspace.scratch / "rows"

    def _write(self, rows: DataFrame, results: ResultColumns, failed: int, size: int) -> None:
        """Failed rows get files of their own, so that trying them again rewrites no others."""
        bad = rows.where(results.error.isNotNull()).repartition(failed // _FAILED_ROWS_IN_A_FILE + 1)
        good, tasks = (
            rows.where(results.error.isNull()) if failed else rows,
            math.ceil(size / FILE_BYTES) or 1,
        )
        if self.partition_by:  # or each task would write a file into each folder
            good = good.repartitionByRange(tasks, *map(column_named, [*self.partition_by, *self.target.key]))
        else:
            good = good.coalesce(tasks)
        Writer("parquet", results, self.partition_by).write(
            bad.union(good) if failed else good, str(self._staged)
        )

    def _file_at(self, uri: str) -> File:
        return tuple(unquote(urlsplit(uri).path).split("/")[self._depth + 1 :])

    def _has_files(self, location: HadoopLocation) -> bool:
        return any(
            self._has_files(location / name) if "=" in name else not name.startswith((".", LOST_AND_FOUND, *MARKERS))
            for name in location.names()
        ) if location.is_folder() else location.exists()  # fmt: skip

    def _check_replaceable(self, old: HadoopLocation) -> None:
        if self._has_files(old):
            self.target.refuse_existing()
        self._check_is_ours(old)

    def _check_is_ours(self, old: HadoopLocation) -> None:
        for name, is_folder in old.entries().items() if old.is_folder() else ():
            if "=" in name and is_folder:
                self._check_is_ours(old / name)
            elif not (name.lstrip(".").startswith(_OUR_FILES) or name in (INSIDE, LOST_AND_FOUND)):
                raise ConfigError(
                    f"the folder {self.target.name} holds {name!r}, so it is not an earlier output and "
                    "is left alone; choose a new folder"
                )
