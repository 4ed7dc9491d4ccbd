"""Messages from Kafka topics."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from ...core.errors import ConfigError, ScoringError
from ...reading.events.registry import Registry
from ..base import Messages, Sink, Source, Tracker
from ..checkpoint import Checkpoint
from .cluster import Cluster
from .options import for_reading, for_registry, note
from .sink import KafkaSink
from .tracking import KafkaTracker

log = logging.getLogger(__name__)

# Only a value that starts like BigDL's {"uri": "...", "data": "..."} is parsed in the JVM.
_ENVELOPE = """
CASE WHEN startswith(value, X'7B') AND substring(value, 1, 32) RLIKE '^[{][ \t\r\n]*"(uri|data|serde)" *: *"'
AND size(array_except(json_object_keys(CAST(value AS STRING)), array('uri', 'data', 'serde'))) = 0
THEN from_json(CAST(value AS STRING), 'uri STRING, data STRING') END
"""


@dataclass(frozen=True)
class KafkaSource(Source):
    """Reads Kafka topics. A new job starts at the earliest offset.

    Args:
        servers: The brokers, as ``"host:port,host:port"``.
        topic: The topic to read.
        topics: Several, in place of ``topic``.
        pattern: A regular expression, in place of ``topic``. Each topic whose whole name matches is read.
        schema_registry: A URL, or the settings of Confluent's ``SchemaRegistryClient``.
        group_id: Offsets are committed for this group after each batch, so that Kafka's tools see the lag.
        options: Kafka client properties (``security.protocol``) and the connector's (``minPartitions``).
    """

    servers: str
    topic: str | Sequence[str] | None = None
    _: KW_ONLY
    topics: Sequence[str] | None = None
    pattern: str | None = None
    schema_registry: str | Mapping[str, Any] | None = field(default=None, repr=False)
    group_id: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    chosen_by = "input_topic"
    needs_kafka_connector = True

    def __post_init__(self) -> None:
        if sum(bool(each) for each in (self.topic, self.topics, self.pattern)) != 1:
            raise ConfigError(
                "a Kafka source takes a topic, several topics, or a pattern: exactly one of these"
            )
        if self.group_id is not None and not (isinstance(self.group_id, str) and self.group_id):
            raise ConfigError(f"group_id must be a name, got {self.group_id!r}")

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> KafkaSource:
        more = {name: job[name] for name in ("schema_registry", "group_id")}
        topic = ",".join(job["input_topic"] or ()) or None
        return cls(job["kafka"], topic, pattern=job["input_pattern"], options=job["kafka_option"], **more)

    @property
    def _names(self) -> list[str]:
        given = self.topic or self.topics or ()
        return list(
            dict.fromkeys(name.strip() for name in (given.split(",") if isinstance(given, str) else given))
        )

    def reads(self, sink: Sink) -> str | None:
        if not isinstance(sink, KafkaSink) or sink.servers != self.servers:
            return None
        for name in filter(None, (sink.topic, sink.dead_letter_topic)):
            with contextlib.suppress(re.error):  # Kafka's client has the last word on a pattern.
                if name in self._names or (self.pattern and re.fullmatch(self.pattern, name)):
                    return f"topic {name!r}"
        return None

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        options, registry = self._spark_options(max_batch), self._registry()
        topics = Cluster(self.servers, self.options).topics(spark, self._names, self.pattern)
        if "minPartitions" not in options:
            _advise_on_partitions(spark, sum(topic.partitions for topic in topics.values()))
        return Messages(
            spark.readStream.format("kafka").options(**options).load().drop("timestampType"),
            input="value",
            key=F.col("key"),
            origin={name: F.col(name) for name in ("topic", "partition", "offset")},
            headers=F.col("headers"),
            carried=("timestamp", "headers"),
            registry=registry,
        )

    def unwrapped(self, messages: Messages) -> Messages:
        """The request and the key are the message's own, or an envelope's ``data`` and ``uri``."""
        is_whole = F.expr("_parsed.uri IS NOT NULL AND _parsed.data IS NOT NULL")
        envelope = F.when(is_whole, F.col("value"))
        columns = {
            "_request": F.when(is_whole, F.col("_parsed.data").cast("binary")).otherwise(F.col("value")),
            "_key": F.when(is_whole, F.col("_parsed.uri").cast("binary")).otherwise(F.col("key")),
            "_envelope": envelope if messages.envelope is None else F.coalesce(messages.envelope, envelope),
        }
        frame = messages.frame.withColumn("_parsed", F.expr(_ENVELOPE)).withColumns(columns).drop("_parsed")
        return dataclasses.replace(
            messages, frame=frame, input="_request", key=F.col("_key"), envelope=F.col("_envelope")
        )

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        cluster = Cluster(self.servers, self.options)
        accepts_loss = cluster.spark_options().get("failOnDataLoss", "").lower() == "false"
        with contextlib.ExitStack() as unless_it_fits:
            admin = unless_it_fits.enter_context(contextlib.closing(cluster.admin(spark)))
            tracker = KafkaTracker(admin, checkpoint, self._names, self.pattern, self.group_id, accepts_loss)
            tracker.check()
            unless_it_fits.pop_all()
        return tracker

    def how_to_go_on(self, checkpoint: Checkpoint) -> str | None:
        offsets = checkpoint.offsets_after(checkpoint.last_committed_batch())
        return offsets and f"the Kafka option startingOffsets={json.dumps(offsets, separators=(',', ':'))}"

    def trouble(self, spark: SparkSession) -> str | None:
        try:
            Cluster(self.servers, self.options).topics(spark, self._names, self.pattern)
            if registry := self._registry():
                registry.check()
        except ScoringError as error:
            return str(error)
        return None

    def _spark_options(self, max_batch: int) -> dict[str, str]:
        wanted = {"subscribePattern": self.pattern} if self.pattern else {"subscribe": ",".join(self._names)}
        given = for_reading(Cluster(self.servers, self.options).spark_options(), wanted)
        if given.get("maxOffsetsPerTrigger", str(max_batch)) != str(max_batch) != str(self.default_max_batch):
            note(logging.WARNING, "max_batch gives way to the Kafka option maxOffsetsPerTrigger")
        defaults = {
            "startingOffsets": "earliest",
            "maxOffsetsPerTrigger": str(max_batch),
            "kafka.isolation.level": "read_committed",
            # Or the consumer would silently make anew a topic that someone deleted.
            "kafka.allow.auto.create.topics": "false",
        }
        return defaults | given

    def _registry(self) -> Registry | None:
        given, shared = self.schema_registry, for_registry(self.options)
        if given is None:
            if shared:
                note(
                    logging.WARNING,
                    "the schema registry's options have no use without schema_registry (--schema-registry)",
                )
            return None
        return Registry.of(shared | (dict(given) if isinstance(given, Mapping) else {"url": given}))


def _advise_on_partitions(spark: SparkSession, partitions: int) -> None:
    if partitions < (cores := spark.sparkContext.defaultParallelism):
        log.info(
            "the input has %d partition(s), so no more than that many of the %d cores will score; add "
            "partitions, or set the Kafka option minPartitions=%d if answers may come in any order",
            *(partitions, cores, cores),
        )
