"""What a folder holds, and which of its files Spark takes for data."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from py4j.protocol import Py4JJavaError

from ...storage.hadoop import HadoopLocation, is_missing

SINK_LOG = "_spark_metadata"
"""The folder in which a Spark stream lists the files that it has written."""


class FileState(NamedTuple):
    modified: int
    """In milliseconds since 1970, as Spark's log has it."""
    size: int


@dataclass
class FolderContents:
    """Files by their paths below the folder. Hidden subfolders are left out."""

    visible: dict[str, FileState] = field(default_factory=dict)
    hidden: dict[str, FileState] = field(default_factory=dict)


def is_hidden(name: str) -> bool:
    """This is Spark's rule. ``_day=1`` may be a partition, and ``._COPYING_`` ends an upload by ``hadoop fs``."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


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


def usual_partitions(paths: Iterable[str]) -> str:
    """The way in which most of the partitioned files are partitioned. It is empty if none is."""
    counts = Counter(filter(None, map(partitions_of, paths)))
    return max(sorted(counts), key=counts.__getitem__, default="")


def partitions_of(path: str) -> str:
    """For ``eu/day=1/hour=9/a.parquet`` this is ``eu/day=*/hour=*``. It is empty for a file in no partition."""
    head, equals, _ = path.rpartition("/")[0].rpartition("=")
    return re.sub("=[^/]*", "=*", head + equals) if equals else ""


def _local_entries(folder: HadoopLocation, prefix: str) -> Iterator[tuple[str, FileState | None]]:
    """A subfolder has no state. Python lists a local folder far more quickly than calls to the JVM would."""
    with (
        contextlib.suppress(FileNotFoundError),
        os.scandir(f"{folder.local_path}/{prefix}") as found,
    ):
        for entry in found:
            with contextlib.suppress(FileNotFoundError):  # It was renamed or deleted a moment ago.
                facts = entry.stat()
                yield (
                    entry.name,
                    None if entry.is_dir() else FileState(facts.st_mtime_ns // 10**6, facts.st_size),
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
