"""Parquet, JSON Lines or CSV at a path. It appears whole or not at all, and replaces only an earlier output."""

from __future__ import annotations

from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...errors import ConfigError
from ...spark.schema import column_named
from ...storage.base import publish
from ...storage.hadoop import HadoopLocation
from ..joins import with_keys_of, without_keys_of
from ..paths import exact_reader, format_by_name
from ..report import Report
from ..results import ResultColumns
from .base import Destination, write_and_count
from .layout import differences, refuse_differences, settled_partitions
from .swap import begin_swap, finish_swap
from .target import Target
from .writer import Writer

_OUR_FILES = ("part-", "_SUCCESS", "DS_Store")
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
        self._header: bytes | None = None
        self._existing: DataFrame | None = None

    def check(self) -> None:
        if self._is_one_file and self.partition_by:
            raise ConfigError(f"partition_by writes folders, and {self.target.name} is the name of one file")
        finish_swap(self.workspace, self.location)
        if not self.location.exists():
            return
        if self.target.key and not self.target.overwrite:
            self._check_is_ours(self.location)
        else:
            self._check_replaceable(self.location)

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
        self.workspace.confirm_claim()
        publish(result, self.location, self._check_replaceable)
        # Hadoop would hold the new file against the old one's checksum.
        self.location.beside(f".{self.location.name}.crc").delete()
        self._forget_cached_rows()

    def existing(self, schema: T.StructType) -> DataFrame | None:
        if self.target.overwrite or not self._has_files(self.location):
            return None
        if not self.location.is_folder():
            raise ConfigError(f"the output {self.target.name} is one file, so no rows can be added to it")
        self._forget_cached_rows()
        found = exact_reader(self.spark).parquet(str(self.location))
        folders = self._names_to(found.inputFiles()[0])[:-1]
        self.partition_by = settled_partitions(
            self.target, [unquote(each.partition("=")[0]) for each in folders]
        )
        refuse_differences(self.target, differences(found.schema, schema, self.partition_by))
        self._existing = exact_reader(self.spark).schema(schema).parquet(str(self.location))
        return self._existing

    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        if self._existing is None:
            self._write(rows, results, failed)
            self.publish()
            return
        keys, file = self.target.key, F.col("_metadata.file_path")
        replaced = with_keys_of(self._existing.withColumn("_zs_file", file), rows, keys)
        files = [row[0] for row in replaced.select("_zs_file").distinct().collect()]
        if files:
            rows = rows.unionByName(without_keys_of(self._existing.where(file.isin(files)), rows, keys))
        self._write(rows, results, failed)
        self.workspace.confirm_claim()
        begin_swap(self.workspace, self._staged, list(map(self._names_to, files)))
        finish_swap(self.workspace, self.location)
        self._forget_cached_rows()

    def _forget_cached_rows(self) -> None:
        """As Spark does after a write of its own."""
        self.spark.catalog.refreshByPath(str(self.location))

    @property
    def _staged(self) -> HadoopLocation:
        return self.workspace.scratch / "rows"

    def _write(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        """Failed rows get files of their own, so that trying them again rewrites no others."""
        bad = rows.where(results.error.isNotNull()).repartition(failed // _FAILED_ROWS_IN_A_FILE + 1)
        good = rows.where(results.error.isNull()) if failed else rows
        if self.partition_by:  # or each task would write a file into each folder
            good = good.repartitionByRange(*map(column_named, [*self.partition_by, *self.target.key]))
        Writer("parquet", results, self.partition_by).write(
            bad.union(good) if failed else good, str(self._staged)
        )

    def _names_to(self, uri: str) -> list[str]:
        """From the output's folder to one of its files."""
        depth = self.location.path.depth()
        return HadoopLocation(self.spark, unquote(uri)).path.toUri().getPath().split("/")[depth + 1 :]

    def _has_files(self, location: HadoopLocation) -> bool:
        return any(
            self._has_files(location / name) if "=" in name else not name.startswith((".", "_SUCCESS"))
            for name in location.names()
        ) if location.is_folder() else location.exists()  # fmt: skip

    def _check_replaceable(self, old: HadoopLocation) -> None:
        if self._has_files(old):
            self.target.refuse_existing()
        self._check_is_ours(old)

    def _check_is_ours(self, old: HadoopLocation) -> None:
        for name in old.names() if old.is_folder() else ():
            if "=" in name and (old / name).is_folder():
                self._check_is_ours(old / name)
            elif not name.lstrip(".").startswith(_OUR_FILES):
                raise ConfigError(
                    f"the folder {self.target.name} holds {name!r}, so it is not an earlier output and "
                    "is left alone; choose a new folder"
                )
