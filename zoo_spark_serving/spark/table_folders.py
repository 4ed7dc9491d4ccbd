"""Reading Parquet files, and refusing those that belong to a Delta, Iceberg or Hudi table.

A table's folder also holds rows that were overwritten or deleted, and only the table's log tells which.
"""

from __future__ import annotations

import contextlib
import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession

from ..core.errors import ConfigError, without_secrets
from ..storage.hadoop import HadoopLocation, is_forbidden, is_missing
from .session import is_connect

_MARKS = {
    "delta": ("_delta_log", "*"),
    "iceberg": ("metadata", "*.metadata.json*"),
    "hudi": (".hoodie", "hoodie.properties"),
}
"""What marks a table of each format: a subfolder, and a pattern for the files in it."""
_PAGE_CHECKSUMS = "parquet.page.verify-checksum.enabled"
_PARTITIONS = re.compile(r"(/[^/]+=[^/]*)+$")


class TableFolder(NamedTuple):
    format: str
    path: str


def escaped(path: str) -> str:
    """Escapes a path's glob characters. Spark reads every path as a pattern, and would miss ``scores [1].csv``."""
    return re.sub(r"([\[\]{}*?\\])", r"\\\1", path)


def parquet_reader(spark: SparkSession) -> DataFrameReader:
    """Returns a reader that verifies the checksums of Parquet pages, unless the session turns that off.

    Hadoop itself finds damage only where a ``.crc`` file is beside the data.
    """
    return spark.read.option(_PAGE_CHECKSUMS, spark.conf.get(f"spark.hadoop.{_PAGE_CHECKSUMS}", "true"))


def read_parquet(spark: SparkSession, path: str, **options: str) -> DataFrame:
    """Like ``spark.read.parquet``, but it refuses the files of a table."""
    _refuse(table_folder_of(spark, re.sub(r"\\(.)", r"\1", path)))
    df = parquet_reader(spark).options(**options).parquet(path)
    # A pattern, or a folder of folders, may lead into tables too.
    folders = {_PARTITIONS.sub("", unquote(file).rpartition("/")[0]) for file in df.inputFiles()}
    _refuse(_first_table(spark, _with_parents(sorted(folders))))
    return df


def read_delta(spark: SparkSession, path: str) -> DataFrame:
    with needing_delta(path):
        return spark.read.format("delta").load(path)


@contextlib.contextmanager
def needing_delta(what: str) -> Iterator[None]:
    """Where Spark fails for lack of Delta Lake, this says what to do. The class of Spark's error varies."""
    try:
        yield
    except Exception as error:
        if not re.search("DATA_SOURCE_NOT_FOUND|DELTA_CONFIGURE_SPARK_SESSION", str(error)):
            raise
        raise ConfigError(
            f"{without_secrets(what)} needs Delta Lake, which this Spark session lacks. Start it with "
            "spark.jars.packages=io.delta:delta-spark_SCALA:VERSION, "
            "spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension and "
            "spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog"
        ) from None


def table_at(spark: SparkSession, path: str) -> str | None:
    """The table's format, if this very folder is a table's."""
    return table.format if (table := _first_table(spark, [path.rstrip("/")])) else None


def table_folder_of(spark: SparkSession, path: str) -> TableFolder | None:
    """The table at this path or above it."""
    if not is_connect(spark):
        path = str(HadoopLocation(spark, path).resolved())
    return _first_table(spark, _with_parents([path.rstrip("/")]))


def _with_parents(folders: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for folder in folders:
        while folder not in found and folder and not folder.endswith((":", "/")):
            found[folder] = None
            folder = folder.rpartition("/")[0]
    return list(found)


def _first_table(spark: SparkSession, folders: list[str]) -> TableFolder | None:
    tables = (TableFolder(format, folder) for folder in folders for format in _MARKS)
    return next((table for table in tables if _is_marked(spark, table)), None)


def _is_marked(spark: SparkSession, table: TableFolder) -> bool:
    """Whether the folder has the marks of this format. Raises if the store gives no clear answer, as in an outage."""
    try:
        return _has_marks(spark, table)
    except Exception as error:  # Py4J, Spark and Connect each raise their own classes.
        if _is_absent(error) or (is_forbidden(error) and not _lists_its_marks(spark, table)):
            return False
        raise


def _is_absent(error: Exception) -> bool:
    """The path does not exist, or it is a name that the store cannot have."""
    return is_missing(error) or isinstance(error, AnalysisException | IllegalArgumentException)


def _has_marks(spark: SparkSession, table: TableFolder) -> bool:
    folder, files = _MARKS[table.format]
    if is_connect(spark):
        pattern = f"{escaped(table.path)}/{folder}/{files}"
        return bool(spark.read.format("binaryFile").load(pattern).inputFiles())
    # Without the last slash, Hadoop cannot name anything in the root of a bucket.
    marks = HadoopLocation(spark, f"{table.path}/") / folder
    # A Delta log is not listed, since it may be long and the name ``_delta_log`` is proof enough.
    return marks.exists() and (files == "*" or bool(fnmatch.filter(marks.names(), files)))


def _lists_its_marks(spark: SparkSession, table: TableFolder) -> bool:
    """Whether a listing of the folder shows this format's subfolder, such as ``_delta_log``.

    This is asked after access to that subfolder was denied. If it is listed, the folder may be a table whose log we
    cannot open. If it is not, or the folder cannot be listed, the folder is not taken for a table.
    """
    try:
        names = [] if is_connect(spark) else HadoopLocation(spark, f"{table.path}/").names()
        return _MARKS[table.format][0] in names
    except Exception as error:
        if _is_absent(error) or is_forbidden(error):
            return False
        raise


def _refuse(table: TableFolder | None) -> None:
    if table:
        raise ConfigError(
            f"{without_secrets(table.path)} is a table of format {table.format}, whose Parquet files also hold "
            f'overwritten and deleted rows. Read it with spark.read.format("{table.format}") or spark.table; '
            f"the command takes {'its folder or ' * (table.format == 'delta')}--input-table"
        )
