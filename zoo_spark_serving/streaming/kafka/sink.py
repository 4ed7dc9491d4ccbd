"""The Kafka sink. Answers go to one topic and dead letters to another, in a single write by Spark's connector."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from ...core.errors import ConfigError
from ..base import Output, RecordOutput, Records, Sink, SinkSetup, reply_format
from .admin import KafkaAdmin
from .options import for_spark, for_writing
from .records import MIN_MESSAGE_BYTES, RECORD_SCHEMA, RecordMaker, Topic

log = logging.getLogger(__name__)

_KAFKA_DEFAULT_MESSAGE_BYTES = 2**20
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

    @property
    def topics(self) -> list[str]:
        return [self.topic, self.dead_letter_topic] if self.dead_letter_topic else [self.topic]

    def open(self, setup: SinkSetup) -> Output:
        given, messages = for_writing(for_spark(self.options, self.servers), self.topic), setup.messages
        with KafkaAdmin(setup.spark, self.servers, self.options) as admin:
            admin.require_topics(self.topics)
            topics = [_with_its_limits(admin, name, given) for name in self.topics]
        sizes = [topic.max_message_bytes for topic in topics]
        defaults = {
            "kafka.max.request.size": str(max(sizes)),
            "kafka.buffer.memory": str(max(*sizes, _PRODUCER_BUFFER_BYTES)),
            # The broker's limit applies to a whole batch, and the producer would retry a larger one without end.
            "kafka.batch.size": str(min(*sizes, _PRODUCER_BATCH_BYTES)),
        }
        no_headers = F.lit(None).cast("array<struct<key: string, value: binary>>")
        columns = {
            "key": messages.key,
            "headers": no_headers if messages.headers is None else messages.headers,
            "envelope": F.lit(None).cast("binary") if messages.envelope is None else messages.envelope,
            **{f"source.{name}": column for name, column in messages.origin.items()},
        }
        records = Records(columns, RecordMaker(*topics), RECORD_SCHEMA)
        return RecordOutput(reply_format(self.reply), records, "kafka", defaults | given)

    def check_reachable(self, spark: SparkSession) -> None:
        with KafkaAdmin(spark, self.servers, self.options) as admin:
            admin.require_topics(self.topics)


def _with_its_limits(admin: KafkaAdmin, topic: str, options: Mapping[str, str]) -> Topic:
    """Describes the topic. Its size limit is the lowest of the topic's own and any that the user gave the producer."""
    try:
        settings = admin.settings(topic, ["max.message.bytes", "cleanup.policy"])
    except ConfigError as error:
        log.warning("cannot read the settings of topic %r, so Kafka's defaults are assumed: %s", topic, error)
        settings = {}
    limits = [
        int(options[key]) for key in ("kafka.max.request.size", "kafka.buffer.memory") if key in options
    ]
    limit = min([int(settings.get("max.message.bytes", _KAFKA_DEFAULT_MESSAGE_BYTES)), *limits])
    if limit < MIN_MESSAGE_BYTES:
        raise ConfigError(
            f"messages to topic {topic!r} may have only {limit:,} bytes; a failure's report needs "
            f"{MIN_MESSAGE_BYTES:,} (max.message.bytes, max.request.size)"
        )
    return Topic(topic, limit, needs_key="compact" in settings.get("cleanup.policy", ""))
