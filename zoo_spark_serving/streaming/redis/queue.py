"""The source and the sink that Zoo's ``InputQueue`` and ``OutputQueue`` talk to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ...codecs.base import Codec
from ...core.errors import ConfigError
from ...scoring.plan import Reply
from ..base import FOR_ZOO_CLIENTS, Messages, Output, Records, Sink, SinkSetup, Source, Tracker, reply_format
from ..checkpoint import Checkpoint
from .client import Queue
from .tracking import RedisTracker

DEFAULT_NAME = "serving_stream"
_RESULT_SCHEMA = pa.schema(
    {
        "key": pa.binary(),
        "value": pa.binary(),
        "reason": pa.string(),
        "model_version": pa.string(),
        "keep": pa.binary(),
        "shadow": pa.binary(),
    }
)


@dataclass(frozen=True)
class RedisSource(Source):
    """Takes Zoo's requests from a Redis stream.

    An entry is removed once its batch has committed, and every other job and consumer group is done with it.

    Args:
        url: ``host:port``, or a ``redis://`` or ``rediss://`` URL.
        name: The stream.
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
        kind = _prepare(spark, Queue(self.url, self.name))
        frame = (
            spark.readStream.format(kind).options(url=self.url, queue=self.name, max_batch=max_batch).load()
        )
        # A batch arrives as one partition, which would leave every core but one idle.
        if (cores := spark.sparkContext.defaultParallelism) > 1:
            frame = frame.repartition(cores, "key")
        origin = {"stream": F.lit(self.name), "id": F.col("id")}
        return Messages(frame, "value", F.col("key"), origin)

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        return RedisTracker(Queue(self.url, self.name), checkpoint)

    def trouble(self, spark: SparkSession) -> str | None:
        return Queue(self.url, self.name).trouble()


@dataclass(frozen=True)
class RedisSink(Sink):
    """Stores each answer as the field ``value`` of the hash ``cluster-serving_<name>:<key>``.

    Args:
        url, name: As for ``RedisSource``.
        reply: The answers' format. By default, an answer that Zoo's client cannot read fails its request.
        expire_seconds: How long an answer waits for its client. By default, for ever.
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
        kind = _prepare(setup.spark, Queue(self.url, self.name))
        options = {"url": self.url, "queue": self.name, "expire_seconds": int(self.expire_seconds or 0)}
        return _RedisOutput(reply_format(self.reply), setup.messages, kind, options)

    def trouble(self, spark: SparkSession) -> str | None:
        return Queue(self.url, self.name).trouble()


def _prepare(spark: SparkSession, queue: Queue) -> str:
    """Returns the data source's name."""
    if not hasattr(spark, "dataSource"):
        raise ConfigError(
            f"serving Redis needs the Python data sources of Spark 4; this is Spark {spark.version}"
        )
    if trouble := queue.trouble():
        raise ConfigError(trouble)
    from .data_source import ZooRedis

    spark.dataSource.register(ZooRedis)
    return ZooRedis.name()


def _results(input: pa.Array, columns: list[pa.Array], results: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """The sink's ``Records.make``."""
    reason = pc.binary_join_element_wise(*results["error"].flatten(), ": ")
    extras = {name: results.get(name, pa.nulls(len(reason), pa.binary())) for name in ("keep", "shadow")}
    made = {
        "key": columns[0].cast(pa.binary()),
        "value": results["reply"].fill_null(b"NaN"),
        "reason": reason,
    }
    return made | extras


def _results_for_zoo(
    input: pa.Array, columns: list[pa.Array], results: dict[str, pa.Array]
) -> dict[str, pa.Array]:
    """Zoo's client decodes the name of every result as UTF-8, so other bytes in a key are written as escapes."""
    made = _results(input, columns, results)
    keys = [key.decode(errors="backslashreplace") for key in made["key"].to_pylist()]
    return made | {"key": pa.array(keys, pa.binary())}


class _RedisOutput(Output):
    def __init__(
        self, reply: Codec | Reply | str, messages: Messages, kind: str, options: dict[str, Any]
    ) -> None:
        self.reply, self._kind, self._options = reply, kind, options
        make = _results_for_zoo if reply == FOR_ZOO_CLIENTS else _results
        self.records = Records([messages.key_or_place()], make, _RESULT_SCHEMA)

    def stream(self, scored: DataFrame) -> DataStreamWriter:
        return scored.writeStream.format(self._kind).options(**self._options)

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        scored.write.format(self._kind).options(**self._options).mode("append").save()
