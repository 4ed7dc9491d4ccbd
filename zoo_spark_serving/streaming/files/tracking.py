"""Finding the files that Spark's stream passes over without a word.

Spark knows a file by its path, and never reads a path twice. Its log has each file's modification time, and our
ledger adds the size. An audit compares both with what the folder holds now. It runs beside the batches, so they
do not wait for it.
"""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from urllib.parse import unquote, urlsplit

from ...core.errors import ConfigError
from ...storage.hadoop import MARKERS, HadoopLocation
from ..base import Tracker
from ..checkpoint import Checkpoint
from .listing import SINK_LOG, FileState, FolderContents, list_files, partitions_of, usual_partitions

log = logging.getLogger(__name__)

_GONE = -1
"""The size on record for a file that had gone when its batch was replayed. It is unread if it comes back."""
_MOST_NAMED = 10
_FORGOTTEN_SECONDS = 3600
"""A hidden file that has not changed for this long is hardly still being written."""
_BOOKKEEPING = (".", *MARKERS)
_CHANGED = (
    "changed after the job had taken a file of that name, and a name is read only once. To score such a file "
    "whole, give it a name that has not been used. If all that it holds is scored already, move it out of the folder"
)
_EMPTY = "empty, so there is no request to answer. Delete such a file, and send its content under a new name"
_MISPLACED = (
    "outside the partitions {}, which are all that Spark reads here. To score such a file, move it into one of them. "
    "If it is scored already, move it out of the folder"
)


class FileTracker(Tracker):
    def __init__(self, folder: HadoopLocation, kind: str, checkpoint: Checkpoint) -> None:
        self._folder, self._kind, self._checkpoint = folder, kind, checkpoint
        self._prefix = folder.qualified().local_path.rstrip("/") + "/"
        self._lock, self._is_closed = threading.Lock(), False
        self._taken: dict[str, tuple[int, int]] = {}
        """For each path in Spark's log, its modification time and its offset there."""
        self._last_offset = -1
        has_run = checkpoint.last_planned_batch() >= 0
        record = checkpoint.file_sizes.latest() if has_run else None
        self._sizes: dict[str, int] = (record or {}).get("sizes", {})
        self._times: dict[str, int] = (record or {}).get("times", {})
        """Modification times that stand in place of those in Spark's log."""
        self._warned: set[str] = set()
        self._java_reads_unicode = False
        self._read_log()
        listing = list_files(folder)
        self._partitions = usual_partitions(listing.visible) if kind == "parquet" else ""
        if record is None:
            self._accept_a_copy(listing)
        self._check(listing)
        self._note_gone(listing)

    def audit(self) -> None:
        with self._lock:
            if not self._is_closed:
                # In this order, each state in the listing is at least as recent as the one in the log.
                self._read_log()
                self._check(list_files(self._folder))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _read_log(self) -> None:
        """Reads what is new. A file such as ``9.compact`` has the entries of all the offsets up to its own."""
        names = {
            name.removesuffix(".compact"): name for name in list_files(self._checkpoint.source_log).visible
        }
        new = sorted(
            (int(at), name) for at, name in names.items() if at.isdigit() and int(at) > self._last_offset
        )
        start = max((at for at, name in new if name.endswith(".compact")), default=-1)
        for offset, name in new:
            if offset >= start:
                for line in (self._checkpoint.source_log / name).read_text().split("\n")[1:]:
                    self._take(json.loads(line) if line else {})
                self._last_offset = offset

    def _take(self, entry: dict) -> None:
        if (path := unquote(urlsplit(entry.get("path", "")).path)).startswith(self._prefix):
            self._taken[path.removeprefix(self._prefix)] = entry["timestamp"], entry["batchId"]

    def _accept_a_copy(self, listing: FolderContents) -> None:
        """A checkpoint without our ledger is from a release that let a job's folder be copied with new times."""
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
        self._note_sizes(sizes)
        self._warn_of_forgotten(listing)
        if faults:
            raise _refusal(self._folder, faults)

    def _fault_of(self, path: str, state: FileState, has_sink_log: bool) -> str | None:
        """Why Spark has not read this file as it is now, and never will."""
        if self._partitions and partitions_of(path) != self._partitions:
            return _MISPLACED.format(self._partitions)
        if path in self._taken:
            if state != (self._times.get(path, self._taken[path][0]), self._sizes.get(path, state.size)):
                return _CHANGED
            return _EMPTY if not state.size and self._kind != "lines" else None
        if has_sink_log and not path.rpartition("/")[2].startswith("part-"):
            return (
                f"not written by the Spark stream whose {SINK_LOG} lists all that is read here. Move such a file "
                "to a folder that has a job of its own"
            )
        if self._folder.is_local and not path.isascii() and self._is_invisible_to_java(path):
            return "a name that Java cannot read. Rename such a file in ASCII, or use UTF-8 names and a UTF-8 locale"
        return None

    def _is_invisible_to_java(self, path: str) -> bool:
        """Java leaves out of a listing the names that its locale cannot spell. One that it finds settles the locale."""
        if path.encode(errors="replace").decode() != path:
            return True
        self._java_reads_unicode = self._java_reads_unicode or (self._folder / path).exists()
        return not self._java_reads_unicode and os.path.exists(self._prefix + path)

    def _note_gone(self, listing: FolderContents) -> None:
        """Spark replays an unfinished batch without those of its files that are missing."""
        batch = self._checkpoint.last_committed_batch()
        done = ((batch >= 0 and self._checkpoint.offsets_after(batch)) or {}).get("logOffset", -1)
        if gone := [
            path for path, (_, at) in self._taken.items() if at > done and path not in listing.visible
        ]:
            log.warning(
                "the unfinished batch goes on without files that have left %s: %s", self._folder, _named(gone)
            )
            self._note_sizes(dict.fromkeys(gone, _GONE))

    def _note_sizes(self, sizes: dict[str, int]) -> None:
        if sizes:
            self._checkpoint.file_sizes.save({"sizes": self._sizes | sizes, "times": self._times})
            self._sizes |= sizes

    def _warn_of_forgotten(self, listing: FolderContents) -> None:
        before = (time.time() - _FORGOTTEN_SECONDS) * 1000
        forgotten = {
            path
            for path, state in listing.hidden.items()
            if state.size and state.modified < before and not path.rpartition("/")[2].startswith(_BOOKKEEPING)
        }
        if new := forgotten - self._warned:
            log.warning(
                "files in %s have names that mark them as unfinished, and are scored only once renamed: %s",
                self._folder, _named(new),
            )  # fmt: skip
        self._warned = forgotten


def check_partitions(folder: HadoopLocation, paths: Collection[str], partitions: str) -> None:
    if misplaced := [path for path in paths if partitions_of(path) != partitions]:
        raise _refusal(folder, {_MISPLACED.format(partitions): misplaced})


def _refusal(folder: HadoopLocation, faults: dict[str, list[str]]) -> ConfigError:
    told = " ".join(f"{_named(paths)}: {fault}." for fault, paths in faults.items())
    return ConfigError(f"files in {folder} would go unscored. {told} Then start the job again")


def _named(paths: Collection[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(map(repr, sorted(paths)[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")
