"""The Redis source and sink, which speak the protocol of Zoo's ``InputQueue`` and ``OutputQueue``."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from ...core.errors import ConfigError
from ..base import (
    FOR_ZOO_CLIENTS,
    Messages,
    Output,
    RecordOutput,
    Records,
    Sink,
    SinkSetup,
    Source,
    Tracker,
    reply_format,
)
from ..checkpoint import Checkpoint
from .client import Queue
from .tracking import RedisTracker

DEFAULT_NAME = "serving_stream"
_RESULT_SCHEMA = pa.schema({"key": pa.binary(), "fields": pa.map_(pa.string(), pa.binary())})


@dataclass(frozen=True)
class RedisSource(Source):
    """Takes Zoo's requests from a Redis stream.

    An entry is removed once its batch has committed, and every other job and consumer group is done with it.

    Args:
        url: ``host:port``, or a ``redis://`` or ``rediss://`` URL.
        name: The stream.

    It needs the ``redis`` extra, Spark 4, and a primary of Redis 6.2 or later that is not in cluster mode. The
    job's user needs ``XGROUP``, ``XINFO``, ``XPENDING`` and ``XTRIM``. A reader that uses plain ``XREAD`` cannot be
    seen, so give it a group. When you retire a reader or discard a checkpoint, remove its group with
    ``XGROUP DESTROY``, or Redis will fill.
    """

    url: str = field(repr=False)
    name: str = DEFAULT_NAME

    chosen_by = "redis"
    can_catch_up = False
    default_max_batch = 1_000

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> RedisSource:
        return cls(job["redis"], job["redis_name"])

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        reader = spark.readStream.format(_data_source(spark, Queue(self.url, self.name)))
        frame = reader.options(url=self.url, queue=self.name, max_batch=max_batch).load()
        # A batch arrives as one partition, which would leave every core but one idle.
        if (cores := spark.sparkContext.defaultParallelism) > 1:
            frame = frame.repartition(cores, "key")
        origin = {"stream": F.lit(self.name), "id": F.col("id")}
        return Messages(frame, "value", F.col("key"), origin)

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        return RedisTracker(Queue(self.url, self.name), checkpoint)

    def check_reachable(self, spark: SparkSession) -> None:
        Queue(self.url, self.name).check_usable()


@dataclass(frozen=True)
class RedisSink(Sink):
    """Stores each answer as the field ``value`` of the hash ``cluster-serving_<name>:<key>``.

    Args:
        url, name: As for ``RedisSource``.
        reply: The answers' format. By default, an answer that Zoo's client cannot read fails its request.
        expire_seconds: How long an answer waits for its client. By default, for ever.

    The hash also has ``model_version``. A failure has the value ``NaN``, and its reason in ``error``. Zoo's client
    reads only numbers, so map labels to numbers, or read ``reply="zoo-result:text"`` with a client of your own. It
    drops leading axes of length one, and its ``dequeue()`` cuts a name at the first colon. The client itself needs
    pyarrow 12 and NumPy 1.24.
    """

    url: str = field(repr=False)
    name: str = DEFAULT_NAME
    _: KW_ONLY
    reply: Any = "zoo-result"
    expire_seconds: int | None = None

    chosen_by = "redis"

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> RedisSink:
        reply = job["reply"] or cls.reply
        return cls(job["redis"], job["redis_name"], reply=reply, expire_seconds=job["redis_expire"])

    def open(self, setup: SinkSetup) -> Output:
        if self.expire_seconds is not None and self.expire_seconds < 1:
            raise ConfigError(f"expire_seconds must be 1 or more, got {self.expire_seconds!r}")
        format, reply = _data_source(setup.spark, Queue(self.url, self.name)), reply_format(self.reply)
        options = {"url": self.url, "queue": self.name, "expire_seconds": int(self.expire_seconds or 0)}
        make = functools.partial(_hashes, escapes_keys=reply == FOR_ZOO_CLIENTS)
        records = Records({"key": setup.messages.key_or_place()}, make, _RESULT_SCHEMA)
        return RecordOutput(reply, records, format, options)

    def check_reachable(self, spark: SparkSession) -> None:
        Queue(self.url, self.name).check_usable()


def _data_source(spark: SparkSession, queue: Queue) -> str:
    """Checks the server, registers our data source with Spark, and returns its format name."""
    if not hasattr(spark, "dataSource"):
        raise ConfigError(
            f"serving Redis needs the Python data sources of Spark 4; this is Spark {spark.version}"
        )
    queue.check_usable()
    from .data_source import ZooRedis

    spark.dataSource.register(ZooRedis)
    return ZooRedis.name()


def _hashes(
    columns: dict[str, pa.Array], extras: dict[str, pa.Array], escapes_keys: bool
) -> dict[str, pa.Array]:
    """The Redis sink's ``Records.make``. It gives each message's key, and the fields of its result."""
    fields = {
        "value": columns["reply"].fill_null(b"NaN"),
        "error": pc.binary_join_element_wise(*columns["error"].flatten(), ": "),
        "model_version": columns["model_version"],
        **extras,
    }
    rows = zip(*(values.cast(pa.binary()).to_pylist() for values in fields.values()), strict=True)
    hashes = [[pair for pair in zip(fields, row, strict=True) if pair[1] is not None] for row in rows]
    keys = columns["key"].cast(pa.binary())
    # Zoo's client decodes the name of every result as UTF-8, and other bytes would crash it.
    if escapes_keys:
        keys = pa.array([key.decode(errors="backslashreplace") for key in keys.to_pylist()], pa.binary())
    return {"key": keys, "fields": pa.array(hashes, _RESULT_SCHEMA.field("fields").type)}
