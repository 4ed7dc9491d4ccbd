"""Answers to one Kafka topic and dead letters to another, in a single write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ...codecs.base import Codec
from ...core.errors import ConfigError
from ...scoring.plan import Reply
from ..base import Messages, Output, Records, Sink, SinkSetup, reply_format
from .cluster import Cluster
from .options import for_writing
from .records import MIN_MESSAGE_BYTES, RECORD_SCHEMA, RecordMaker, Topic

_PRODUCER_BATCH_BYTES = 256 * 1024
_PRODUCER_BUFFER_BYTES = 32 * 2**20


@dataclass(frozen=True)
class KafkaSink(Sink):
    """Sends each answer to a Kafka topic, at least once, with its request's key and headers.

    Args:
        servers: The brokers, as ``"host:port,host:port"``.
        topic: For the answers.
        dead_letter_topic: Gets each bad message as it came. Without it, a failure is answered on ``topic``.
        reply: None for ``{"predictions": [...], "model_version": "..."}``, ``"auto"`` for the request's own
            protocol, or a format's name.
        options: Kafka client properties.
    """

    servers: str
    topic: str
    _: KW_ONLY
    dead_letter_topic: str | None = None
    reply: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    chosen_by = "output_topic"
    needs_kafka_connector = True

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> KafkaSink:
        more = {"dead_letter_topic": job["dead_letter_topic"], "options": job["kafka_option"]}
        return cls(job["kafka"], job["output_topic"], reply=job["reply"] or None, **more)

    def open(self, setup: SinkSetup) -> Output:
        cluster = Cluster(self.servers, self.options)
        reply = reply_format(self.reply)
        answers = _topic(cluster, setup.spark, self.topic)
        dead = _topic(cluster, setup.spark, self.dead_letter_topic) if self.dead_letter_topic else None
        sizes = [to.max_message_bytes for to in (answers, dead) if to]
        options = {
            "kafka.max.request.size": str(max(sizes)),
            "kafka.buffer.memory": str(max(*sizes, _PRODUCER_BUFFER_BYTES)),
            # The broker's limit is on a whole batch, and the producer retries a larger one without end.
            "kafka.batch.size": str(min(*sizes, _PRODUCER_BATCH_BYTES)),
            **for_writing(cluster.spark_options(), self.topic),
        }
        return _KafkaOutput(reply, _records(setup.messages, answers, dead), options)

    def trouble(self, spark: SparkSession) -> str | None:
        return Cluster(self.servers, self.options).trouble(
            spark, [self.topic, self.dead_letter_topic or self.topic]
        )


def _topic(cluster: Cluster, spark: SparkSession, topic: str) -> Topic:
    rules = cluster.rules(spark, topic)
    options = cluster.spark_options()
    own_limits = [
        int(options[key]) for key in ("kafka.max.request.size", "kafka.buffer.memory") if key in options
    ]
    limit = min([rules.max_message_bytes, *own_limits])
    if limit < MIN_MESSAGE_BYTES:
        raise ConfigError(
            f"messages to topic {topic!r} may have only {limit:,} bytes; a failure's report needs "
            f"{MIN_MESSAGE_BYTES:,} (max.message.bytes, max.request.size)"
        )
    return Topic(topic, limit, rules.needs_key)


def _records(messages: Messages, answers: Topic, dead: Topic | None) -> Records:
    envelope = F.lit(None).cast("binary") if messages.envelope is None else messages.envelope
    no_headers = F.lit(None).cast("array<struct<key: string, value: binary>>")
    headers = no_headers if messages.headers is None else messages.headers
    make = RecordMaker(tuple(messages.origin), messages.holds_requests, answers, dead)
    return Records([messages.key, headers, envelope, *messages.origin.values()], make, RECORD_SCHEMA)


class _KafkaOutput(Output):
    def __init__(self, reply: Codec | Reply | str, records: Records, options: dict[str, str]) -> None:
        self.reply, self.records, self.options = reply, records, options

    def stream(self, scored: DataFrame) -> DataStreamWriter:
        return scored.writeStream.format("kafka").options(**self.options)

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        scored.write.format("kafka").options(**self.options).mode("append").save()
