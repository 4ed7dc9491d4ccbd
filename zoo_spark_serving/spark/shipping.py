"""Sending a pickle from the driver to the workers: inside the task, as a broadcast, or as a file."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from ..models.pickling import Pickled
from ..sandbox.channel import PickleHandle
from ..storage.local_folders import ScratchFolder
from .session import is_connect

LARGEST_BROADCAST = 128 * 2**20
"""A larger pickle is sent as a file. A broadcast passes through the JVM's heap, and every worker gets its own
copy. A file does neither, but it stays on the executors until the application ends."""
_LARGEST_INLINE = 2**16
"""Steps or a sample of up to this many bytes travel inside each task."""

_sent = weakref.WeakKeyDictionary[Any, "weakref.WeakValueDictionary[str, SparkPickle]"]()
"""For each SparkContext or Connect session, the pickles that are still in use, by digest."""


@dataclass(frozen=True, eq=False)
class SparkPickle(PickleHandle):
    """A small handle that travels with each task. The pickle is read only if the worker lacks it."""

    digest: str
    nbytes: int
    data: bytes | None = None
    broadcast: Any = None
    suffix: str = ""
    """Makes a temporary file's name unique, so that emptying the file harms no other handle of the same pickle."""

    @property
    def file_name(self) -> str:
        return f"zoo-spark-serving-{self.digest}{self.suffix}.bin"

    def content(self) -> Any:
        if self.data is not None:
            return self.data
        if self.broadcast is None:
            from pyspark import SparkFiles

            path = Path(SparkFiles.get(self.file_name))
            if not path.exists():  # A stream under Connect has its files in a folder of its session.
                path = next(path.parent.glob(f"*/{self.file_name}"), path)
            return path
        data = self.broadcast.value
        if hasattr(self.broadcast, "_path"):
            del self.broadcast._value  # Spark can read it again, so we need not hold the weights twice.
        return data


def ship(
    spark: SparkSession, pickled: Pickled, inline_if_small: bool = False, is_passing: bool = False
) -> SparkPickle:
    """Sends a pickle to the workers and returns its handle. It is not sent again while the caller keeps the handle.

    ``is_passing`` says that no query will need the pickle once the handle is dropped, as with a stream's old model
    versions. If the pickle is large enough to travel as a file, that file is emptied when the handle is dropped.
    """
    if is_passing and pickled.nbytes > LARGEST_BROADCAST:
        return _send_temporary_file(spark, pickled)
    if inline_if_small and pickled.nbytes <= _LARGEST_INLINE:
        return SparkPickle(pickled.digest, pickled.nbytes, data=pickled.to_bytes())
    owner = spark if is_connect(spark) else spark.sparkContext
    known = _sent.setdefault(owner, weakref.WeakValueDictionary())
    shipped = known.get(pickled.digest)
    if shipped is None:
        shipped = known[pickled.digest] = _send(spark, pickled)
    return shipped


def _send_temporary_file(spark: SparkSession, pickled: Pickled) -> SparkPickle:
    from pyspark import SparkFiles

    shipped = _send(spark, pickled, suffix=f"-{uuid.uuid4().hex}")
    copies = [outbox().path / shipped.file_name, Path(SparkFiles.get(shipped.file_name))]
    weakref.finalize(shipped, _empty, copies)
    return shipped


def _empty(paths: list[Path]) -> None:
    """Replaces each file with an empty one, since a worker may still have the old one mapped into memory.

    The files cannot be deleted. Spark never forgets a file, and each new executor asks for them all.
    """
    for path in filter(Path.exists, paths):
        with contextlib.suppress(OSError):
            (empty := path.with_suffix(".empty")).touch()
            empty.replace(path)


def _send(spark: SparkSession, pickled: Pickled, suffix: str = "") -> SparkPickle:
    if not is_connect(spark) and pickled.nbytes <= LARGEST_BROADCAST:
        broadcast = spark.sparkContext.broadcast(pickled.to_bytes())
        return SparkPickle(pickled.digest, pickled.nbytes, broadcast=broadcast)
    shipped = SparkPickle(pickled.digest, pickled.nbytes, suffix=suffix)
    path = outbox().path / shipped.file_name
    if not path.exists():
        pickled.write(path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    if is_connect(spark):
        spark.addArtifacts(str(path), file=True)
    else:
        spark.sparkContext.addFile(str(path))
    return shipped


@functools.cache
def outbox() -> ScratchFolder:
    """The driver's folder for the files that it gives to Spark."""
    return ScratchFolder()
