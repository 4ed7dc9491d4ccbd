"""A folder of files as a source, and the audit that finds the files which Spark's stream skips in silence.

Spark knows a file by its path, and never reads a path twice. Its log in the checkpoint has each file's modification
time, and we add a record of the sizes. The audit compares both with what the folder holds now.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamReader

from ..core.errors import ConfigError
from ..spark.schema import column_named
from ..storage.hadoop import MARKERS, WITHOUT_CHECKSUMS, HadoopLocation, is_missing
from ..storage.hidden import is_hidden
from .base import Messages, Sink, Source, Tracker
from .checkpoint import Checkpoint
from .tables import SINK_LOG, ParquetSink

log = logging.getLogger(__name__)

_KINDS = ("lines", "whole", "parquet")
_BINARY_FILE_SCHEMA = "path string, modificationTime timestamp, length long, content binary"
_GONE = -1
"""The size that is recorded for a file that was missing when its batch was replayed. No real size matches it."""
_MOST_NAMED = 10
"""A message names this many files, and counts the rest."""
_FORGOTTEN_SECONDS = 3600
"""A hidden file that has not changed for this long gets a warning, since its writer probably forgot to rename it.

There is no warning for an empty file, or for a name that starts with a dot or with one of the ``MARKERS``.
"""
_CHANGED = (
    "changed after the job had taken a file of that name, and a name is read only once. To score such a file "
    "whole, give it a name that has not been used. If all that it holds is scored already, move it out of the folder"
)
_EMPTY = "empty, so there is no request to answer. Delete such a file, and send its content under a new name"
_MISPLACED = (
    "outside the partitions {}, which are all that Spark reads here. To score such a file, move it into one of them. "
    "If it is scored already, move it out of the folder"
)
_NOT_IN_SINK_LOG = (
    f"not written by the Spark stream whose {SINK_LOG} lists all that is read here. Move such a file to a folder "
    "that has a job of its own"
)
_UNSPELLABLE = (
    "a name that Java cannot read. Rename such a file in ASCII, or use UTF-8 names and a UTF-8 locale"
)


@dataclass(frozen=True)
class FileSource(Source):
    """Reads the files that appear in a folder and its subfolders.

    Each name is read once. A file that cannot be read, or that changes afterwards, stops the job.

    Args:
        folder: Write each file under a name that starts with ``.`` or ``_``, then rename it.
        kind: A request is a line (``"lines"``), a file (``"whole"``) or a row (``"parquet"``).
        column: The Parquet column to score. By default, the job scores the columns that the model names, or those
            in the job's ``fields`` option.

    You may delete a file once it is scored, or move it to a subfolder such as ``_done``. Do so in a long job, since
    Spark lists the folder again and again. A change shows in a file's time or size, so keep the times when you copy
    the folder. The checkpoint and the output must be outside it, or under a name that starts with ``_``. A Parquet
    folder needs one file at the start, for the schema.
    """

    folder: str | os.PathLike[str]
    _: KW_ONLY
    kind: str = "lines"
    column: str | None = None

    chosen_by = "input"
    default_max_batch = 100

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> FileSource:
        kind = job["input_kind"] or ("parquet" if job["column"] else "lines")
        return cls(job["input"], kind=kind, column=job["column"])

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        if self.kind not in _KINDS:
            raise ConfigError(
                f"the kind of input files must be one of {', '.join(_KINDS)}, got {self.kind!r}"
            )
        if self.column is not None and self.kind != "parquet":
            raise ConfigError(
                f"only Parquet files have columns, but the kind of input files is {self.kind!r}"
            )
        folder = HadoopLocation(spark, path := os.fspath(self.folder))
        if not folder.is_folder():
            raise ConfigError(f"the input folder {path} does not exist")
        if pattern := re.search(r"[][{}*?\\]", str(folder.qualified())):
            raise ConfigError(
                f"Spark would take the {pattern[0]!r} in the path of {path} for a pattern, and miss its files; "
                "rename the folder, or name a link to it"
            )
        # By default, Spark skips a file that is a week older than the newest one.
        options = {"maxFilesPerTrigger": max_batch, "maxFileAge": "365000d", "recursiveFileLookup": True}
        reader = spark.readStream.options(**options)
        if self.kind == "parquet":
            return self._parquet_rows(spark, reader, folder)
        # Such files often have a time in their names, and Hadoop's checksums cannot take the colons.
        reader = reader.options(**WITHOUT_CHECKSUMS)
        if self.kind == "whole":
            frame = reader.format("binaryFile").schema(_BINARY_FILE_SCHEMA).load(path)
            frame = frame.selectExpr("content AS value", "path AS file")
        else:
            frame = reader.text(path).selectExpr(
                "CAST(value AS BINARY) AS value", "_metadata.file_path AS file"
            )
        return Messages(frame, "value", F.col("file").cast("binary"), {"file": F.col("file")})

    def check_apart(self, spark: SparkSession, sink: Sink, checkpoint: Checkpoint) -> None:
        folder, written = HadoopLocation(spark, os.fspath(self.folder)), {"checkpoint": checkpoint.root}
        if isinstance(sink, ParquetSink):
            written["output"] = HadoopLocation(spark, os.fspath(sink.folder))
        for what, place in written.items():
            spellings = (place.qualified(), folder.qualified()), (place.resolved(), folder.resolved())
            if any(_is_visible_in(inner, outer) for inner, outer in spellings):
                raise ConfigError(
                    f"the {what} {place} lies in the input folder {folder}, so the job would score its own files "
                    "without end; move it out of that folder"
                )

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        return _FileTracker(HadoopLocation(spark, os.fspath(self.folder)), self.kind, checkpoint)

    def _parquet_rows(
        self, spark: SparkSession, reader: DataStreamReader, folder: HadoopLocation
    ) -> Messages:
        path = os.fspath(self.folder)
        if not (files := list_files(folder).visible):
            raise ConfigError(
                f"{path} has no Parquet file yet to take the schema from; one with no rows will do"
            )
        # Spark reads either every subfolder, or only those like day=1, whose names then become columns.
        partitions = _usual_partitions(files)
        if misplaced := [file for file in files if _partitions_of(file) != partitions]:
            raise _refusal(folder, {_MISPLACED.format(partitions): misplaced})
        schema = spark.read.option("recursiveFileLookup", not partitions).parquet(path).schema
        frame = reader.option("recursiveFileLookup", not partitions).schema(schema).parquet(path)
        if self.column is not None and self.column not in frame.columns:
            raise ConfigError(
                f"name the column to score, one of {', '.join(frame.columns)}; got {self.column!r}"
            )
        is_encoded = self.column is not None and dict(frame.dtypes)[self.column] in ("binary", "string")
        carried = tuple(name for name in frame.columns if name != self.column)
        scored = [column_named(self.column)] if self.column else map(column_named, carried)
        return Messages(
            frame.selectExpr("*", "_metadata.file_path AS _file", "_metadata.row_index AS _row"),
            input=self.column,
            key=F.col("_file").cast("binary"),
            envelope=None if is_encoded else F.to_json(F.struct(*scored)).cast("binary"),
            origin={"file": F.col("_file"), "row": F.col("_row")},
            carried=carried,
            named=carried,
            holds_requests=is_encoded,
        )


class _FileTracker(Tracker):
    def __init__(self, folder: HadoopLocation, kind: str, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._folder, self._kind, self._checkpoint = folder, kind, checkpoint
        self._prefix = folder.qualified().local_path.rstrip("/") + "/"
        self._taken: dict[str, tuple[int, int]] = {}
        """Maps each path in Spark's log to its modification time, and to the offset at which Spark took it."""
        self._last_offset = -1
        record = {} if checkpoint.is_new() else checkpoint.file_sizes.read()
        self._sizes: dict[str, int] = record.get("sizes", {})
        self._times: dict[str, int] = record.get("times", {})
        """The modification times of a copied folder, which replace those in Spark's log."""
        self._warned: set[str] = set()
        self._java_reads_unicode = False
        self._read_sparks_log()
        listing = list_files(folder)
        self._partitions = _usual_partitions(listing.visible) if kind == "parquet" else ""
        if not record:
            self._accept_a_copy(listing)
        self._check(listing)
        self._note_gone(listing)

    def audit(self) -> None:
        with self._lock:
            if not self._is_closed:
                # The log is read first, so that each file's state in the listing is at least as recent.
                self._read_sparks_log()
                self._check(list_files(self._folder))

    def _read_sparks_log(self) -> None:
        """Adds the log's new entries to ``_taken``. A file such as ``9.compact`` has all entries up to its offset."""
        source_log = self._checkpoint.source_log
        names = {name.removesuffix(".compact"): name for name in list_files(source_log).visible}
        new = {int(at): name for at, name in names.items() if at.isdigit() and int(at) > self._last_offset}
        start = max((at for at, name in new.items() if name.endswith(".compact")), default=-1)
        for offset in sorted(at for at in new if at >= start):
            _, *lines = (source_log / new[offset]).read_text().split("\n")
            for entry in map(json.loads, filter(None, lines)):
                if (path := unquote(urlsplit(entry["path"]).path)).startswith(self._prefix):
                    self._taken[path.removeprefix(self._prefix)] = entry["timestamp"], entry["batchId"]
            self._last_offset = offset

    def _accept_a_copy(self, listing: FolderContents) -> None:
        """Accepts the files' new modification times if every scored file has one, as after the folder was copied.

        This is done only for a checkpoint that has no record of sizes.
        """
        times = {path: state.modified for path, state in listing.visible.items() if path in self._taken}
        if times and all(now != self._taken[path][0] for path, now in times.items()):
            log.warning(
                "every scored file in %s has a new time, so the folder is taken for a copy. To score one of them "
                "again, rename it: %s", self._folder, _named(times),
            )  # fmt: skip
            self._times = times

    def _check(self, listing: FolderContents) -> None:
        has_sink_log = (self._folder / SINK_LOG).exists()
        faults, sizes = defaultdict(list), {}
        for path, state in listing.visible.items():
            if fault := self._fault_of(path, state, has_sink_log):
                faults[fault].append(path)
            elif path in self._taken and path not in self._sizes:
                sizes[path] = state.size
        self._save_sizes(sizes)
        self._warn_of_forgotten(listing)
        if faults:
            raise _refusal(self._folder, faults)

    def _fault_of(self, path: str, state: FileState, has_sink_log: bool) -> str | None:
        """Says why Spark will never read this file as it is now, if that is so."""
        if self._partitions and _partitions_of(path) != self._partitions:
            return _MISPLACED.format(self._partitions)
        if path in self._taken:
            if state != (self._times.get(path, self._taken[path][0]), self._sizes.get(path, state.size)):
                return _CHANGED
            return _EMPTY if not state.size and self._kind != "lines" else None
        if has_sink_log and not path.rpartition("/")[2].startswith("part-"):
            return _NOT_IN_SINK_LOG
        if self._folder.is_local and not path.isascii() and self._is_invisible_to_java(path):
            return _UNSPELLABLE
        return None

    def _is_invisible_to_java(self, path: str) -> bool:
        """Whether Java misses this file, whose name is not ASCII.

        Java does not list names that its locale cannot spell. If it finds one non-ASCII name, it will find them all.
        """
        if path.encode(errors="replace").decode() != path:  # The name's bytes are not UTF-8.
            return True
        self._java_reads_unicode = self._java_reads_unicode or (self._folder / path).exists()
        return not self._java_reads_unicode and os.path.exists(self._prefix + path)

    def _note_gone(self, listing: FolderContents) -> None:
        """Warns of the unfinished batch's files that have left the folder, and records their size as ``_GONE``.

        Spark replays an unfinished batch without the files that are missing, and will not read them later.
        """
        done = (self._checkpoint.committed_offsets() or {}).get("logOffset", -1)
        if gone := [
            path for path, (_, at) in self._taken.items() if at > done and path not in listing.visible
        ]:
            log.warning(
                "the unfinished batch goes on without files that have left %s: %s", self._folder, _named(gone)
            )
            self._save_sizes(dict.fromkeys(gone, _GONE))

    def _save_sizes(self, sizes: dict[str, int]) -> None:
        if sizes:
            self._checkpoint.file_sizes.save({"sizes": self._sizes | sizes, "times": self._times})
            self._sizes |= sizes

    def _warn_of_forgotten(self, listing: FolderContents) -> None:
        long_ago = (time.time() - _FORGOTTEN_SECONDS) * 1000
        old = (path for path, state in listing.hidden.items() if state.size and state.modified < long_ago)
        forgotten = {path for path in old if not path.rpartition("/")[2].startswith((".", *MARKERS))}
        if new := forgotten - self._warned:
            log.warning(
                "files in %s have names that mark them as unfinished, and are scored only once renamed: %s",
                self._folder, _named(new),
            )  # fmt: skip
        self._warned = forgotten


def _refusal(folder: HadoopLocation, faults: dict[str, list[str]]) -> ConfigError:
    told = " ".join(f"{_named(paths)}: {fault}." for fault, paths in faults.items())
    return ConfigError(f"files in {folder} would go unscored. {told} Then start the job again")


def _named(paths: Collection[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(map(repr, sorted(paths)[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")


def _is_visible_in(place: HadoopLocation, folder: HadoopLocation) -> bool:
    inner, outer = (str(each).rstrip("/") + "/" for each in (place, folder))
    return inner.startswith(outer) and not any(map(is_hidden, inner.removeprefix(outer).split("/")))


def _partitions_of(path: str) -> str:
    """For ``eu/day=1/hour=9/a.parquet`` this is ``eu/day=*/hour=*``. It is empty for a file in no partition."""
    head, equals, _ = path.rpartition("/")[0].rpartition("=")
    return re.sub("=[^/]*", "=*", head + equals) if equals else ""


def _usual_partitions(paths: Iterable[str]) -> str:
    """The commonest ``_partitions_of`` among the partitioned files. It is empty if there are none."""
    counts = Counter(filter(None, map(_partitions_of, paths)))
    return max(sorted(counts), key=counts.__getitem__, default="")


class FileState(NamedTuple):
    modified: int
    """The time in milliseconds since 1970, as in Spark's log."""
    size: int


@dataclass
class FolderContents:
    """Files by their paths below the folder. The files in hidden subfolders are left out."""

    visible: dict[str, FileState] = field(default_factory=dict)
    hidden: dict[str, FileState] = field(default_factory=dict)


def list_files(folder: HadoopLocation) -> FolderContents:
    listing, waiting = FolderContents(), [""]
    entries = _local_entries if folder.is_local else _remote_entries
    while waiting:
        prefix = waiting.pop()
        for name, state in entries(folder, prefix):
            if state is not None:
                (listing.hidden if is_hidden(name) else listing.visible)[prefix + name] = state
            elif not is_hidden(name):
                waiting.append(f"{prefix}{name}/")
    return listing


def _local_entries(folder: HadoopLocation, prefix: str) -> Iterator[tuple[str, FileState | None]]:
    """Yields the name and state of each entry in the subfolder ``prefix``. The state of a folder is None.

    Python lists a local folder far faster than calls to the JVM would.
    """
    with contextlib.suppress(FileNotFoundError), os.scandir(f"{folder.local_path}/{prefix}") as found:
        for entry in found:
            with contextlib.suppress(FileNotFoundError):  # The file was renamed or deleted a moment ago.
                stat = entry.stat()
                yield (
                    entry.name,
                    None if entry.is_dir() else FileState(stat.st_mtime_ns // 10**6, stat.st_size),
                )


def _remote_entries(folder: HadoopLocation, prefix: str) -> Iterator[tuple[str, FileState | None]]:
    place = folder / prefix if prefix else folder
    try:
        found = folder.filesystem.listStatus(place.path)
    except Py4JJavaError as error:
        if is_missing(error):
            return
        raise
    for status in found:
        state = None if status.isDirectory() else FileState(status.getModificationTime(), status.getLen())
        yield status.getPath().getName(), state
