"""The Kafka sink. Answers go to one topic and dead letters to another, in a single pass.

The Python workers write them where they can (``producer.py``, ``transactions.py``), and else Spark's connector does.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ...core.errors import ConfigError, MissingExtraError, reraised
from ...reading.events.registry import Registry
from ...spark.shortcuts import takes_shortcuts
from ..base import Output, RecordOutput, Records, RecordWriter, Sink, SinkSetup, reply_format
from .admin import KafkaAdmin, client_properties
from .avro_answers import AVRO, AvroAnswers
from .client_settings import client_settings, registry_at
from .exactly_once import exactly_once_writer, note_first_batch
from .options import for_spark, for_writing, log_once
from .producer import AtLeastOnceWriter
from .records import MIN_MESSAGE_BYTES, ORDERED_SCHEMA, RECORD_SCHEMA, RecordMaker, Topic

log = logging.getLogger(__name__)

_KAFKA_DEFAULT_MESSAGE_BYTES = 2**20
_PRODUCER_BATCH_BYTES = 256 * 1024
_PRODUCER_BUFFER_BYTES = 32 * 2**20
_AGAINST_TRANSACTIONS = {"acks": ("0", "1"), "enable.idempotence": ("false",), "retries": ("0",)}


@dataclass(frozen=True)
class KafkaSink(Sink):
    """Sends each answer to a Kafka topic, with its request's key and headers.

    Args:
        servers: The brokers, as ``"host:port,host:port"``.
        topic: For the answers.
        dead_letter_topic: Gets each bad message as it came. Without it, a failure is answered on ``topic``.
        reply: None for ``{"predictions": [...], "model_version": "..."}``, ``"auto"`` for the request's own
            protocol, ``"avro"``, or a format's name.
        exactly_once: Write in Kafka's transactions, so that a ``read_committed`` consumer sees one answer or one dead
            letter for each message. Otherwise some may come again after a failure.
        schema_registry: For ``reply="avro"``, where it is not the source's. It is given as for ``KafkaSource``.
        options: Kafka client properties.

    Headers:
        - ``zs.source.topic``, ``zs.source.partition`` and ``zs.source.offset`` say where the request is. For Redis
          they are ``.stream`` and ``.id``, and for files ``.file`` and ``.row``.
        - ``zs.model_version`` names the version that answered.
        - ``zs.error.stage`` and ``zs.error.message`` describe a failure.
        - ``zs.keep`` and ``zs.shadow`` hold JSON for which the value has no place.
        - ``zs.truncated`` says what was cut from a dead letter that was too large. None is cut if that topic's
          ``max.message.bytes`` is 8 KB above the input's.

        A request's own ``zs.`` headers are dropped. On a compacted topic, a message without a key gets its place as
        one. Size limits are read when the job starts.

    Who writes:
        With the ``kafka`` extra on the driver and the executors, the Python workers write the answers. They log in
        by PLAIN, SCRAM, mutual TLS or OAUTHBEARER. For Kerberos, Amazon's IAM login or a plug-in class, Spark's
        slower connector writes, and the log says why.

    Avro:
        The job registers a schema for its answers under the subject ``TOPIC-value``. It needs a dead-letter topic,
        since the schema has no room for an error.

    Exactly once:
        It needs the ``kafka`` extra, a source in the same cluster, and a login that the workers can make. A
        ``prepare`` must keep the columns ``topic``, ``partition`` and ``offset``. Each input partition commits by
        itself and in order, so after a crash a part of a batch may be visible. Consumers may wait for
        ``transaction.timeout.ms`` then.

        The job's name in Kafka is ``zoo-spark-serving:`` and the output topic, unless the option
        ``transactional.id`` gives another. It keeps its progress in a consumer group of that name, which you must
        not reset or delete. With ACLs, it needs Read on that group, and Write on the transactional ids with that
        prefix. A job that answers old messages again needs a name of its own. So does a second model on the same
        topics, and a job whose checkpoint is lost.

        You may switch it on or off on the same checkpoint. Do not change the model in the same step.
    """

    servers: str
    topic: str
    _: KW_ONLY
    dead_letter_topic: str | None = None
    reply: str | None = None
    exactly_once: bool = False
    schema_registry: str | Mapping[str, Any] | None = field(default=None, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    chosen_by = "output_topic"
    needs_kafka_connector = True

    def __post_init__(self) -> None:
        if not isinstance(self.exactly_once, bool):
            raise ConfigError(f"exactly_once must be True or False, got {self.exactly_once!r}")
        if self.reply == AVRO and not self.dead_letter_topic:
            raise ConfigError(
                f'reply="{AVRO}" needs a dead_letter_topic (--dead-letter-topic), since errors do not fit its schema'
            )

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> KafkaSink:
        more = {name: job[name] for name in ("dead_letter_topic", "exactly_once", "schema_registry")}
        return cls(
            job["kafka"], job["output_topic"], reply=job["reply"] or None, options=job["kafka_option"], **more
        )

    @property
    def topics(self) -> list[str]:
        return [self.topic, self.dead_letter_topic] if self.dead_letter_topic else [self.topic]

    def open(self, setup: SinkSetup) -> Output:
        given = for_writing(for_spark(self.options, self.servers), self.topic)
        name = self._transactional_name(given)
        with KafkaAdmin(setup.spark, self.servers, self.options) as admin:
            ids = {topic: facts.id for topic, facts in admin.require_topics(self.topics).items()}
            topics = [_with_its_limits(admin, topic, given) for topic in self.topics]
            options = _sizes_for(topics) | given
            writer = self._writer(setup, admin, options, topics, name)
        return _KafkaOutput(self, setup, self._records(setup, topics, writer), options, name, ids)

    def check_reachable(self, spark: SparkSession) -> None:
        with KafkaAdmin(spark, self.servers, self.options) as admin:
            admin.require_topics(self.topics)

    def _transactional_name(self, options: Mapping[str, str]) -> str | None:
        """The name of the job's transactions and offsets in Kafka, or None without ``exactly_once``.

        It does not come from the checkpoint, so that a second job with a new checkpoint meets the first one.
        """
        name = options.get("kafka.transactional.id")
        if not self.exactly_once:
            if name is not None:
                raise ConfigError("the Kafka option transactional.id needs exactly_once (--exactly-once)")
            return None
        for option, refused in _AGAINST_TRANSACTIONS.items():
            if (value := options.get(f"kafka.{option}", "").strip().lower()) in refused:
                raise ConfigError(f"exactly_once does not work with the Kafka option {option}={value}")
        return name or f"zoo-spark-serving:{self.topic}"

    def _writer(
        self,
        setup: SinkSetup,
        admin: KafkaAdmin,
        options: Mapping[str, str],
        topics: list[Topic],
        name: str | None,
    ) -> RecordWriter | None:
        """Gives None where Spark's connector is to write."""
        if name is None and not takes_shortcuts(setup.spark):
            return None
        properties = client_properties(options, self.servers)
        try:
            settings = client_settings(setup.spark, properties, admin.producer_property_names(), topics)
        except (ConfigError, MissingExtraError) as error:
            if name is not None:
                raise type(error)(f"exactly_once writes through confluent-kafka, but {error}") from None
            log_once(logging.INFO, f"Spark's connector writes the answers, which is slower, since {error}")
            return None
        if name is None:
            return AtLeastOnceWriter(settings)
        return exactly_once_writer(setup, admin, settings, name, self.topics)

    def _registry(self, setup: SinkSetup) -> Registry:
        if self.schema_registry is not None:
            registry = registry_at(setup.spark, self.schema_registry, self.options)
            if setup.checkpoint.is_new():  # The address is then probably wrong if nothing answers.
                with reraised(ConfigError, "the answers' schema cannot be registered"):
                    registry.check()
            return registry
        if setup.messages.registry is None:
            raise ConfigError(f'reply="{AVRO}" needs a schema_registry (--schema-registry)')
        return setup.messages.registry

    def _records(self, setup: SinkSetup, topics: list[Topic], writer: RecordWriter | None) -> Records:
        messages, answers_for = setup.messages, None
        if self.reply == AVRO:
            answers_for = functools.partial(AvroAnswers.registered, self._registry(setup), self.topic)
        no_headers = F.lit(None).cast("array<struct<key: string, value: binary>>")
        columns = {
            "key": messages.key,
            "headers": no_headers if messages.headers is None else messages.headers,
            "envelope": F.lit(None).cast("binary") if messages.envelope is None else messages.envelope,
            **{f"source.{name}": column for name, column in messages.origin.items()},
        }
        maker = RecordMaker(topics[0], topics[1] if self.dead_letter_topic else None, self.exactly_once)
        schema = ORDERED_SCHEMA if self.exactly_once else RECORD_SCHEMA
        return Records(columns, maker, schema, answers_for, writer)


class _KafkaOutput(RecordOutput):
    def __init__(
        self,
        sink: KafkaSink,
        setup: SinkSetup,
        records: Records,
        options: dict[str, str],
        name: str | None,
        topic_ids: dict[str, str],
    ) -> None:
        reply = reply_format(None if sink.reply == AVRO else sink.reply)
        super().__init__(reply, records, *(("noop", {}) if records.writer else ("kafka", options)))
        self._name, self._topic_ids = name, topic_ids
        self._sink, self._setup = sink, setup

    def stream(self, scored: DataFrame) -> DataStreamWriter | None:
        """With ``exactly_once`` there is no shortcut, since each batch is judged before it is written."""
        return None if self._sink.exactly_once else super().stream(scored)

    def starting(self) -> None:
        note_first_batch(self._setup.checkpoint, self._name)

    def audit(self) -> None:
        """Java's producer has the broker make a deleted topic again, and cannot be told not to."""
        try:
            with KafkaAdmin(self._setup.spark, self._sink.servers, self._sink.options) as admin:
                topics = admin.describe(self._sink.topics)
        except ConfigError:  # A broker or a topic that is away is reported elsewhere.
            return
        if changed := [name for name, facts in topics.items() if facts.id != self._topic_ids[name]]:
            raise ConfigError(
                f"the topic {changed[0]!r} was deleted and made again while this job wrote to it, perhaps with the "
                "broker's default settings. Check those, and start the job again"
            )


def _sizes_for(topics: list[Topic]) -> dict[str, str]:
    sizes = [topic.max_message_bytes for topic in topics]
    return {
        "kafka.max.request.size": str(max(sizes)),
        "kafka.buffer.memory": str(max(*sizes, _PRODUCER_BUFFER_BYTES)),
        # The broker's limit applies to a whole batch, and the producer would retry a larger one without end.
        "kafka.batch.size": str(min(*sizes, _PRODUCER_BATCH_BYTES)),
    }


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
