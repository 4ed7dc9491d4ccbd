"""The files at a path: those that Spark reads, and those that it passes over without a word."""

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

from ..batch.paths import literal
from ..batch.report import LeftOut
from ..spark.session import is_connect, spark_settings
from ..storage.hadoop import WITHOUT_CHECKSUMS, HadoopLocation
from ..storage.remote import without_secrets
from .job import EXAMPLES, NoRowsError

FILE_URI = "_metadata.file_path"
_MARKER = re.compile(
    r"_SUCCESS|_temporary|_(committed|started).*|_(common_|spark_)?metadata"
    r"|\..*\.crc|\.(scoring|spark-staging).*|\.DS_Store"
)
_HIDDEN = re.compile(r"\..*|_[^=]*")
_AUTHORITY = re.compile(r"^file:(//)?|^[\w+.-]+://[^/]*")
# Hadoop's patterns and its local checksums both take the start of a name such as "a 10:00.csv" for a scheme.
_FOR_COLONS = {"__globPaths__": "false", **WITHOUT_CHECKSUMS}


class File(NamedTuple):
    uri: str
    size: int
    folders: tuple[str, ...]
    """Those between the input's path and the file."""

    @property
    def name(self) -> str:
        return name_of(self.uri)

    @property
    def is_nested(self) -> bool:
        """In a folder that is no ``name=value``."""
        return not all("=" in folder for folder in self.folders)

    @property
    def values(self) -> dict[str, str | None]:
        """Of its ``name=value`` folders, in which Spark escapes single characters."""
        pairs = (
            [unquote(part, "latin-1") for part in each.split("=", 1)]
            for each in self.folders
            if "=" in each[1:]
        )
        return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


@dataclasses.dataclass(frozen=True)
class Listing:
    spark: SparkSession
    paths: list[str]
    options: dict[str, str]
    """What Spark's readers need to find and open the files."""
    files: tuple[File, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    unwanted: tuple[File, ...] = ()

    def reader(self, format: str) -> DataFrameReader:
        return self.spark.read.format(format).options(**self.options)

    def load(self, format: str, **options: str) -> DataFrame:
        rows = self.reader(format).load(self.paths, recursiveFileLookup=True, **options)
        uris = ", ".join("'" + file.uri.replace("'", r"\'") + "'" for file in self.unwanted)
        return rows.where(f"{FILE_URI} NOT IN ({uris})") if uris else rows

    def without(self, files: Collection[File], reason: str | None) -> Listing:
        gone = set(files)
        return dataclasses.replace(
            self,
            files=tuple(file for file in self.files if file not in gone),
            left_out=self.left_out
            + (files_left_out(reason, (file.name for file in files)) if reason else ()),
            unwanted=(*self.unwanted, *files),
        )

    def values_by_folder(self) -> dict[str, dict[str, str | None]]:
        """By the URI of each folder that holds files."""
        one_each = {file.uri.rpartition("/")[0]: file for file in self.files}
        return {folder: file.values for folder, file in one_each.items()}

    def folder_values(self, taken: Collection[str]) -> dict[str, set[str | None]]:
        """By column, for the ``name=value`` folders whose name is not ``taken``."""
        found: dict[str, set[str | None]] = {}
        for values in self.values_by_folder().values():
            for name, value in values.items():
                found.setdefault(name, set()).add(value)
        return {name: values for name, values in found.items() if name not in taken}


def name_of(uri: str) -> str:
    return _plain(unquote(uri))


def files_left_out(reason: str, names: Iterable[str]) -> tuple[LeftOut, ...]:
    found = sorted(names)
    return (
        (LeftOut(reason, "files", len(found), tuple(map(without_secrets, found[:EXAMPLES]))),)
        if found
        else ()
    )


def sizes_in(files: DataFrame) -> dict[str, int]:
    """By URI, for a ``binaryFile`` DataFrame. No file is opened, so a few tasks do for any number."""
    with spark_settings(files.sparkSession, {"spark.sql.files.maxPartitionBytes": str(2**60)}):
        return dict(files.select(F.col(FILE_URI), F.col("_metadata.file_size")).collect())


def list_files(spark: SparkSession, path: str) -> Listing:
    """Raises ``NoRowsError`` where there is nothing to read."""
    listing, roots, everything = (_through_spark if is_connect(spark) else _through_hadoop)(spark, path)
    sizes = sizes_in(listing.load("binaryFile"))
    files = tuple(File(uri, sizes[uri], _below(roots, name_of(uri))[1:-1]) for uri in sorted(sizes))
    # A pattern may match a job's unfinished work, which Spark hides only below the paths that it is given.
    unfinished = {root for root in roots if _is_marker(root) and os.path.basename(root) not in path}
    passed = {name: _below(roots, name) for name in everything - {file.name for file in files}}
    passed = {name: parts for name, parts in passed.items() if not any(map(_is_marker, parts))}
    hidden = {name for name, parts in passed.items() if any(map(_HIDDEN.fullmatch, parts[1:] or parts))}
    left_out = files_left_out("hidden by a name that starts with _ or .", hidden)
    left_out += files_left_out("empty, or not listed by Spark", passed.keys() - hidden)
    listing = dataclasses.replace(listing, files=files, left_out=left_out)
    listing = listing.without(
        [file for file in files if unfinished and _root(roots, file.name) in unfinished], None
    )
    if not listing.files:
        raise NoRowsError(f"the input has no rows: {without_secrets(path)} is empty or hidden", left_out)
    return listing


def matches_of(location: HadoopLocation) -> tuple[list[str], bool]:
    """Itself, or else what it matches as a pattern; and whether a colon kept Hadoop from telling."""
    try:
        return [str(location)] if location.exists() else _matches(location), False
    except Exception as error:
        if not location.is_local or "URISyntaxException" not in str(error):
            raise
        return [f"file:{name}" for name in sorted(glob.glob(_plain(str(location))))], True


def _through_hadoop(spark: SparkSession, path: str) -> tuple[Listing, set[str], set[str]]:
    """How to read the path, what it matches, and every file at or under those."""
    location = HadoopLocation(spark, path).qualified()
    matches, needs_care = matches_of(location)
    roots = set(map(_plain, matches))
    everything = set(_local_files(roots) if location.is_local else _remote_files(spark, location, matches))
    if matches and (needs_care or any(":" in _AUTHORITY.sub("", name) for name in everything)):
        return Listing(spark, matches, _FOR_COLONS), roots, everything
    return Listing(spark, [literal(path)], {}), roots, everything


def _through_spark(spark: SparkSession, path: str) -> tuple[Listing, set[str], set[str]]:
    """Spark Connect's client has no Hadoop, and Spark's own list has no hidden files."""
    listing = Listing(spark, [literal(path)], {})
    everything = set(map(name_of, listing.load("binaryFile").inputFiles()))
    if any(":" in _AUTHORITY.sub("", name) for name in everything):
        listing = dataclasses.replace(listing, options=_FOR_COLONS | {"__globPaths__": "true"})
    parts = os.path.normpath(_AUTHORITY.sub("", path)).strip("/").split("/")
    steps = ("[^/]+" if re.search(r"[*?\[{\\]", part) else re.escape(part) for part in parts if part != "..")
    root = re.compile(f".*?/{'/'.join(steps)}(?=/|$)")
    return listing, {found[0] for name in everything if (found := root.match(name))}, everything


def _matches(location: HadoopLocation) -> list[str]:
    return _paths_of(location._spark, location.filesystem.globStatus(location.path))


def _local_files(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        if not os.path.isdir(root):
            yield root
        for folder, _, names in os.walk(root, followlinks=True):
            yield from (os.path.join(folder, name) for name in names)


def _remote_files(spark: Any, location: HadoopLocation, matches: list[str]) -> Iterator[str]:
    """One listing for each folder that holds matches, which on an object store needs few requests."""
    hadoop, roots = spark._jvm.org.apache.hadoop, set(map(_plain, matches))
    for folder in matches if len(matches) == 1 else {match.rpartition("/")[0] + "/" for match in matches}:
        found = location.filesystem.listFiles(hadoop.fs.Path(folder), True)
        array = _array_of(
            spark, hadoop.fs.FileStatus, hadoop.util.functional.RemoteIterators.toList(found).toArray()
        )
        yield from (name for name in map(_plain, _paths_of(spark, array)) if _root(roots, name))


def _paths_of(spark: Any, statuses: Any) -> list[str]:
    """Joined in the JVM, since each element of a Java array costs a call."""
    if not statuses:
        return []
    java, hadoop = spark._jvm.java, spark._jvm.org.apache.hadoop
    paths = java.util.Arrays.asList(
        _array_of(spark, java.lang.Object, hadoop.fs.FileUtil.stat2Paths(statuses))
    )
    return hadoop.util.StringUtils.join("\0", paths).split("\0")


def _array_of(spark: Any, type: Any, items: Any) -> Any:
    """Py4J passes an array only where just its type is wanted."""
    array = spark.sparkContext._gateway.new_array(type, len(items))
    spark._jvm.java.lang.System.arraycopy(items, 0, array, 0, len(items))
    return array


def _plain(path: str) -> str:
    return re.sub("^file:(//)?", "", path)


def _is_marker(path: str) -> bool:
    return bool(_MARKER.fullmatch(os.path.basename(path)))


def _root(roots: set[str], name: str) -> str:
    """Empty where the name is under none."""
    while name and name not in roots and f"{name}/" not in roots:
        name = name.rpartition("/")[0]
    return name


def _below(roots: set[str], name: str) -> tuple[str, ...]:
    """The parts of a name, from the last of its root."""
    return tuple(name[(_root(roots, name) or name).rfind("/") + 1 :].split("/"))
