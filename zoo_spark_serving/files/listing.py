"""Lists the files at the input's path, so that the report can name each file that Spark would skip in silence."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F

from ..batch.gate import SPARK_ERRORS
from ..batch.outputs.writer import format_by_name
from ..core.errors import ConfigError, without_secrets
from ..reports.run import LeftOut
from ..spark.session import is_connect, spark_settings
from ..spark.table_folders import escaped, table_folder_of
from ..storage.hadoop import WITHOUT_CHECKSUMS, HadoopLocation
from ..storage.hidden import is_hidden
from . import EXAMPLES, NoRowsError

FILE_URI = "_metadata.file_path"
_MARKER = re.compile(
    r"_SUCCESS|_temporary|_(committed|started).*|_(common_|spark_)?metadata"
    r"|\..*\.crc|\.(scoring|spark-staging).*|\.DS_Store|(\..*)?_profile\.json"
)
"""The files and folders that Spark, Hadoop and this package write beside data. The report does not mention them."""
_AUTHORITY = re.compile(r"^file:(//)?|^[\w+.-]+://[^/]*")
_FOR_COLONS = {"__globPaths__": "false", **WITHOUT_CHECKSUMS}
"""Reader options for a name with a colon, such as "a 10:00.csv".

Hadoop's pattern matching and checksums would take the text before the colon for a URI scheme.
"""


class File(NamedTuple):
    uri: str
    size: int
    folders: tuple[str, ...]
    """The names of the folders between the input's path and the file."""

    @property
    def name(self) -> str:
        return name_of(self.uri)

    @property
    def is_nested(self) -> bool:
        """Whether the file is in a subfolder that is not a partition such as ``name=value``."""
        return not all("=" in folder for folder in self.folders)

    @property
    def values(self) -> dict[str, str | None]:
        """The columns that the file's ``name=value`` folders give."""
        partitions = (each.split("=", 1) for each in self.folders if "=" in each[1:])
        # Spark escapes one character at a time, as %XX. Latin-1 turns each such code back into that character.
        pairs = ([unquote(part, "latin-1") for part in each] for each in partitions)
        return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files that a job reads, and how to have Spark read just those."""

    spark: SparkSession
    paths: list[str]
    options: dict[str, str]
    """What Spark's readers need to find and open the files."""
    files: tuple[File, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    unwanted: tuple[File, ...] = ()
    """The files that Spark finds at the ``paths``, but that the job must not read."""

    def reader(self, format: str) -> DataFrameReader:
        return self.spark.read.format(format).options(**self.options)

    def load(self, format: str, **options: str) -> DataFrame:
        rows = self.reader(format).load(self.paths, recursiveFileLookup=True, **options)
        uris = ", ".join("'" + file.uri.replace("'", r"\'") + "'" for file in self.unwanted)
        return rows.where(f"{FILE_URI} NOT IN ({uris})") if uris else rows

    def without(self, files: Collection[File], reason: str | None) -> Listing:
        """Leaves these files out. With a ``reason``, the report names them."""
        gone = set(files)
        named = files_left_out(reason, (file.name for file in files)) if reason else ()
        staying = tuple(file for file in self.files if file not in gone)
        return dataclasses.replace(
            self, files=staying, left_out=self.left_out + named, unwanted=(*self.unwanted, *files)
        )

    def values_by_folder(self) -> dict[str, dict[str, str | None]]:
        """``File.values`` by the URI of each folder that holds files."""
        one_each = {file.uri.rpartition("/")[0]: file for file in self.files}
        return {folder: file.values for folder, file in one_each.items()}

    def folder_values(self, taken: Collection[str]) -> dict[str, set[str | None]]:
        """Returns all values of each column that folders give. Columns whose names are in ``taken`` are left out."""
        found: dict[str, set[str | None]] = {}
        for values in self.values_by_folder().values():
            for name, value in values.items():
                found.setdefault(name, set()).add(value)
        return {name: values for name, values in found.items() if name not in taken}


def name_of(uri: str) -> str:
    return _plain(unquote(uri))


def files_left_out(reason: str, names: Iterable[str]) -> tuple[LeftOut, ...]:
    found = sorted(names)
    examples = tuple(map(without_secrets, found[:EXAMPLES]))
    return (LeftOut(reason, "files", len(found), examples),) if found else ()


def sizes_in(files: DataFrame) -> dict[str, int]:
    """The size of each file of a ``binaryFile`` DataFrame, by URI. No file is opened, so a few tasks are enough."""
    with spark_settings(files.sparkSession, {"spark.sql.files.maxPartitionBytes": str(2**60)}):
        return dict(files.select(F.col(FILE_URI), F.col("_metadata.file_size")).collect())


def input_format(spark: SparkSession, path: str) -> str:
    """Returns the input's format. A Delta table is recognised first.

    Otherwise the path's own name decides, or else the names of the files in it, or else those in its subfolders.
    """
    if (table := table_folder_of(spark, path)) and table.format == "delta":
        return "delta"
    if found := format_by_name(path):
        return found
    files = list_files(spark, path).files
    formats = {format_by_name(file.name) for file in [file for file in files if not file.is_nested] or files}
    if len(formats) != 1 or None in formats:
        raise ConfigError(
            f"{path} does not tell its format by its file names; give --input-format parquet, jsonl, csv or files"
        )
    return str(formats.pop())


def list_files(spark: SparkSession, path: str) -> Listing:
    """Lists the files to read at ``path``, and those left out. Raises ``NoRowsError`` if there is nothing to read."""
    listing, roots, everything = (_through_spark if is_connect(spark) else _through_hadoop)(spark, path)
    sizes = sizes_in(listing.load("binaryFile"))
    files = tuple(File(uri, sizes[uri], _below(roots, name_of(uri))[1:-1]) for uri in sorted(sizes))
    unread = {name: _below(roots, name) for name in everything - {file.name for file in files}}
    unread = {name: parts for name, parts in unread.items() if not any(map(_is_marker, parts))}
    hidden = {name for name, parts in unread.items() if any(map(is_hidden, parts[1:] or parts))}
    hidden -= {name for name in hidden if name.endswith("._COPYING_")}  # The reason below would be untrue.
    left_out = files_left_out("hidden by a name that starts with _ or .", hidden)
    left_out += files_left_out("empty, or not listed by Spark", unread.keys() - hidden)
    listing = dataclasses.replace(listing, files=files, left_out=left_out)
    # A pattern may match a job's unfinished work. Spark would read that, since it hides only what is below a match.
    if unfinished := {root for root in roots if _is_marker(root) and os.path.basename(root) not in path}:
        listing = listing.without([file for file in files if _root(roots, file.name) in unfinished], None)
    if not listing.files:
        raise NoRowsError(f"the input has no rows: {without_secrets(path)} is empty or hidden", left_out)
    return listing


def matches_of(location: HadoopLocation) -> tuple[list[str], bool]:
    """The path itself, or what it matches as a pattern. The flag is True if a colon made Hadoop's matching fail."""
    try:
        if location.exists():
            return [str(location)], False
        return _paths_of(location._spark, location.filesystem.globStatus(location.path)), False
    except SPARK_ERRORS as error:
        if not location.is_local or "URISyntaxException" not in str(error):
            raise
        return [f"file:{name}" for name in sorted(glob.glob(_plain(str(location))))], True


def _through_hadoop(spark: SparkSession, path: str) -> tuple[Listing, set[str], set[str]]:
    """Returns a listing that has no files yet, the paths that match (the "roots"), and every file under those."""
    location = HadoopLocation(spark, path).qualified()
    matches, has_colon = matches_of(location)
    roots = set(map(_plain, matches))
    everything = set(_local_files(roots) if location.is_local else _remote_files(spark, location, matches))
    if matches and (has_colon or any(":" in _AUTHORITY.sub("", name) for name in everything)):
        return Listing(spark, matches, _FOR_COLONS), roots, everything
    return Listing(spark, [_as_pattern(path)], {}), roots, everything


def _through_spark(spark: SparkSession, path: str) -> tuple[Listing, set[str], set[str]]:
    """Does what ``_through_hadoop`` does, for Spark Connect, whose client has no Hadoop.

    The files come from Spark's own list, which lacks the hidden ones.
    """
    listing = Listing(spark, [_as_pattern(path)], {})
    everything = set(map(name_of, listing.load("binaryFile").inputFiles()))
    if any(":" in _AUTHORITY.sub("", name) for name in everything):
        listing = dataclasses.replace(listing, options=_FOR_COLONS | {"__globPaths__": "true"})
    parts = os.path.normpath(_AUTHORITY.sub("", path)).strip("/").split("/")
    steps = ("[^/]+" if re.search(r"[*?\[{\\]", part) else re.escape(part) for part in parts if part != "..")
    root = re.compile(f".*?/{'/'.join(steps)}(?=/|$)")
    return listing, {found[0] for name in everything if (found := root.match(name))}, everything


def _as_pattern(path: str) -> str:
    """Spark reads every path as a pattern, but a local file of exactly this name must win over other matches."""
    return escaped(path) if os.path.exists(path) else path


def _local_files(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        if not os.path.isdir(root):
            yield root
        for folder, _, names in os.walk(root, followlinks=True):
            yield from (os.path.join(folder, name) for name in names)


def _remote_files(spark: Any, location: HadoopLocation, matches: list[str]) -> Iterator[str]:
    """Lists each folder with matches once and recursively, which takes few requests on an object store."""
    hadoop, roots = spark._jvm.org.apache.hadoop, set(map(_plain, matches))
    for folder in matches if len(matches) == 1 else {match.rpartition("/")[0] + "/" for match in matches}:
        found = location.filesystem.listFiles(hadoop.fs.Path(folder), True)
        array = _array_of(
            spark, hadoop.fs.FileStatus, hadoop.util.functional.RemoteIterators.toList(found).toArray()
        )
        yield from (name for name in map(_plain, _paths_of(spark, array)) if _root(roots, name))


def _paths_of(spark: Any, statuses: Any) -> list[str]:
    """The paths are joined in the JVM, since fetching each element of a Java array costs a call."""
    if not statuses:
        return []
    java, hadoop = spark._jvm.java, spark._jvm.org.apache.hadoop
    paths = java.util.Arrays.asList(
        _array_of(spark, java.lang.Object, hadoop.fs.FileUtil.stat2Paths(statuses))
    )
    return hadoop.util.StringUtils.join("\0", paths).split("\0")


def _array_of(spark: Any, type: Any, items: Any) -> Any:
    """Copies a Java array into one of another ``type``, since Py4J finds a method only by the exact type."""
    array = spark.sparkContext._gateway.new_array(type, len(items))
    spark._jvm.java.lang.System.arraycopy(items, 0, array, 0, len(items))
    return array


def _plain(path: str) -> str:
    return re.sub("^file:(//)?", "", path)


def _is_marker(path: str) -> bool:
    return bool(_MARKER.fullmatch(os.path.basename(path)))


def _root(roots: set[str], name: str) -> str:
    """The one of the ``roots`` that the name is under, or an empty string."""
    while name and name not in roots and f"{name}/" not in roots:
        name = name.rpartition("/")[0]
    return name


def _below(roots: set[str], name: str) -> tuple[str, ...]:
    """The last part of the name's root, followed by each part of the name below it."""
    return tuple(name[(_root(roots, name) or name).rfind("/") + 1 :].split("/"))
