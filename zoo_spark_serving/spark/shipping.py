"""Getting a pickle to the workers, once."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from ..models.pickling.pickled import Pickled
from ..storage.scratch import ScratchFolder

# A broadcast passes through the JVM's heap, and every worker gets its own copy. A file does neither, but stays
# on the executors until the application ends.
LARGEST_BROADCAST = 128 * 2**20
_LARGEST_INLINE = 2**16

_shipped: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[str, Shipped]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True, eq=False)
class Shipped:
    """A small handle that travels with each task. The pickle is read only if the worker lacks it."""

    digest: str
    nbytes: int
    data: bytes | None = None
    broadcast: Any = None
    suffix: str = ""

    @property
    def file_name(self) -> str:
        return f"zoo-spark-serving-{self.digest}{self.suffix}.bin"

    def content(self) -> Any:
        if self.data is not None:
            return self.data
        if self.broadcast is None:
            from pyspark import SparkFiles

            path = Path(SparkFiles.get(self.file_name))
            if not path.exists():  # a stream through Connect gets its files in a folder of its session's own
                path = next(path.parent.glob(f"*/{self.file_name}"), path)
            return path
        data = self.broadcast.value
        if hasattr(self.broadcast, "_path"):
            del self.broadcast._value  # it can be read again, so do not hold the weights twice
        return data


def is_connect(spark: SparkSession) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def ship(
    spark: SparkSession, pickled: Pickled, inline_if_small: bool = False, is_passing: bool = False
) -> Shipped:
    """The caller keeps the handle for as long as it wants the pickle to be reused.

    ``is_passing``: no plan will need the pickle once the handle has gone, as with a stream's old model versions.
    """
    if is_passing and pickled.nbytes > LARGEST_BROADCAST:
        return _send_for_a_while(spark, pickled)
    if inline_if_small and pickled.nbytes <= _LARGEST_INLINE:
        return Shipped(pickled.digest, pickled.nbytes, data=pickled.to_bytes())
    known = _shipped.setdefault(
        spark if is_connect(spark) else spark.sparkContext, weakref.WeakValueDictionary()
    )
    shipped = known.get(pickled.digest)
    if shipped is None:
        shipped = known[pickled.digest] = _send(spark, pickled)
    return shipped


def _send_for_a_while(spark: SparkSession, pickled: Pickled) -> Shipped:
    from pyspark import SparkFiles

    shipped = _send(spark, pickled, suffix=f"-{uuid.uuid4().hex}")
    weakref.finalize(
        shipped, _empty, [outbox().path / shipped.file_name, Path(SparkFiles.get(shipped.file_name))]
    )
    return shipped


def _empty(paths: list[Path]) -> None:
    """Spark cannot forget a file, and each new executor asks for them all. A worker may still map the old content."""
    for path in filter(Path.exists, paths):
        with contextlib.suppress(OSError):
            (empty := path.with_suffix(".empty")).touch()
            empty.replace(path)


def _send(spark: SparkSession, pickled: Pickled, suffix: str = "") -> Shipped:
    if not is_connect(spark) and pickled.nbytes <= LARGEST_BROADCAST:
        return Shipped(
            pickled.digest, pickled.nbytes, broadcast=spark.sparkContext.broadcast(pickled.to_bytes())
        )
    shipped = Shipped(pickled.digest, pickled.nbytes, suffix=suffix)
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
    return ScratchFolder()
