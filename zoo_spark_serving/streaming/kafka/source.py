"""The Kafka source, and the tracker that follows a job's position in its topics.

Spark's connector reads the messages. The tracker measures the lag, refuses a checkpoint that no longer fits the
topics, counts what retention has deleted, and commits offsets for Kafka's own tools to see.
"""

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
from pyspark.sql.streaming import StreamingQuery

from ...core.errors import ConfigError
from ...reading.events.registry import Registry
from ..base import Messages, Sink, Source, Tracker
from ..checkpoint import Checkpoint
from .admin import KafkaAdmin, Offsets, TopicFacts, parsed_offsets
from .client_settings import registry_at
from .connector import keep_running_after_a_replay
from .options import for_reading, for_registry, for_spark, log_once
from .sink import KafkaSink

log = logging.getLogger(__name__)

LARGE_FETCHES = {
    "kafka.max.poll.records": "5000",
    "kafka.max.partition.fetch.bytes": str(4 * 2**20),
    "kafka.receive.buffer.bytes": "-1",
    "kafka.fetch.max.wait.ms": "20",
}
"""A task scores nothing while it waits for a fetch, so it makes few. With -1, the system sizes the socket's buffer.

Spark asks only for messages that exist. A fetch that waits for more, at a partition's end, would only hold it up.
"""
_NO_ID = "AAAAAAAAAAAAAAAAAAAAAA"
"""A broker that is too old to have topic ids gives this for every topic."""
# This parses BigDL's {"uri": "...", "data": "..."}. To save time, it skips a value that starts in any other way.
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

    Named topics must exist. Only committed transactions are read. ``startingOffsets`` or ``auto.offset.reset``
    starts a new job elsewhere. The job never reads its ``group_id``'s offsets, since the checkpoint decides. On a
    cluster, a trust store must be on every executor. With a vendor's connector, class names in options need that
    vendor's prefix.

    Schema registry:
        Avro, Protobuf and JSON Schema messages in Confluent's format may mix on a topic, and any other message is
        read as JSON. This needs the ``registry`` extra, and ``protoc`` for a registry that gives Protobuf schemas
        only as text. An old Avro message gets the defaults and aliases of its subject's newest schema. If a
        context's subjects are named for records, end the URL in ``/contexts/.NAME``.

        A login goes in the URL, in the settings, or in ``options`` as Java's clients take it. Mutual TLS with a
        trust store needs confluent-kafka 2.12. While the registry is away, messages wait. A refused login stops the
        job. An unknown schema makes a dead letter, and so does one with rules such as encryption. JSON is not
        validated.

    Debezium:
        Pick the row with ``fields="after"`` for Avro, or ``fields="payload.after"`` for JSON. Decimals and times
        are read by the schema that comes with them. In JSON without a schema they are errors, so set
        ``decimal.handling.mode=double`` there. A ``Timestamp`` has no zone, and is not shifted.

    BigDL's client:
        A value of the form ``{"uri": ..., "data": ...}`` has its ``data`` scored, and its ``uri`` becomes the
        answer's key. Use ``reply="zoo-result"``, the output topic ``cluster-serving_<job name>``, and a dead-letter
        topic.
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
    def names(self) -> list[str]:
        """The topics that are named. The list is empty with a ``pattern``."""
        given = self.topic or self.topics or ()
        names = given.split(",") if isinstance(given, str) else given
        return list(dict.fromkeys(name.strip() for name in names))

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        options, registry = self._spark_options(max_batch), self._registry(spark)
        partitions = sum(topic.partitions for topic in self._require_topics(spark).values())
        if "minPartitions" not in options and partitions < (cores := spark.sparkContext.defaultParallelism):
            log.info(
                f"the input has {partitions} partition(s), so no more than that many of the {cores} cores will score; "
                f"add partitions, or set the Kafka option minPartitions={cores} if answers may come in any order"
            )
        return Messages(
            spark.readStream.format("kafka").options(**options).load().drop("timestampType"),
            input="value",
            key=F.col("key"),
            origin={name: F.col(name) for name in ("topic", "partition", "offset")},
            headers=F.col("headers"),
            carried=("timestamp", "headers"),
            registry=registry,
        )

    def check_apart(self, spark: SparkSession, sink: Sink, checkpoint: Checkpoint) -> None:
        for name in sink.topics if isinstance(sink, KafkaSink) and sink.servers == self.servers else ():
            with contextlib.suppress(re.error):  # Java takes some patterns that Python does not.
                if name in self.names or (self.pattern and re.fullmatch(self.pattern, name)):
                    raise ConfigError(f"the job would read its own messages from topic {name!r} without end")

    def check_reachable(self, spark: SparkSession) -> None:
        self._require_topics(spark)
        if registry := self._registry(spark):
            registry.check()

    def unwrapped(self, messages: Messages) -> Messages:
        """In BigDL's envelope, ``data`` is the request and ``uri`` the key. Other messages stay as they are."""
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
        with contextlib.ExitStack() as on_failure:
            admin = on_failure.enter_context(KafkaAdmin(spark, self.servers, self.options))
            tracker = _KafkaTracker(self, admin, checkpoint)
            on_failure.pop_all()
        return tracker

    def how_to_go_on(self, checkpoint: Checkpoint) -> str | None:
        offsets = checkpoint.committed_offsets() or checkpoint.starting_offsets()
        return offsets and f"the Kafka option startingOffsets={json.dumps(offsets, separators=(',', ':'))}"

    def _require_topics(self, spark: SparkSession) -> dict[str, TopicFacts]:
        with KafkaAdmin(spark, self.servers, self.options) as admin:
            return admin.require_topics(self.names, self.pattern)

    def _spark_options(self, max_batch: int) -> dict[str, str]:
        wanted = {"subscribePattern": self.pattern} if self.pattern else {"subscribe": ",".join(self.names)}
        given = for_reading(for_spark(self.options, self.servers), wanted)
        if max_batch != self.default_max_batch and given.get("maxOffsetsPerTrigger") not in (
            None,
            str(max_batch),
        ):
            log_once(logging.WARNING, "max_batch gives way to the Kafka option maxOffsetsPerTrigger")
        defaults = {
            "startingOffsets": "earliest",
            "maxOffsetsPerTrigger": str(max_batch),
            "kafka.isolation.level": "read_committed",
            # Otherwise the consumer would silently create a topic again after someone has deleted it.
            "kafka.allow.auto.create.topics": "false",
        }
        return defaults | LARGE_FETCHES | given

    def _registry(self, spark: SparkSession) -> Registry | None:
        if self.schema_registry is not None:
            return registry_at(spark, self.schema_registry, self.options)
        if for_registry(self.options):
            unused = "the schema registry's options have no use for reading without schema_registry (--schema-registry)"
            log_once(logging.WARNING, unused)
        return None


class _KafkaTracker(Tracker):
    def __init__(self, source: KafkaSource, admin: KafkaAdmin, checkpoint: Checkpoint) -> None:
        """Raises unless the job can go on from its checkpoint."""
        super().__init__()
        self._source, self._admin, self._checkpoint, self._group = source, admin, checkpoint, source.group_id
        options, record = for_spark(source.options, source.servers), checkpoint.topics.read()
        self._accepts_loss = options.get("failOnDataLoss", "").lower() == "false"
        self._saved_ids: dict[str, str] = {} if checkpoint.is_new() else record.get("ids", {})
        self._ids = self._saved_ids
        self._done = parsed_offsets(checkpoint.committed_offsets())
        self._committed: Offsets = {}
        """What the consumer group was last told. ``_done`` is where the last finished batch ends."""
        self._commit_failed = False
        self._begins_with_a_replay = checkpoint.has_interrupted_batch()
        topics = admin.describe(source.names, source.pattern)
        self._check_ids(topics)
        if not checkpoint.is_new():
            self._check_offsets(topics)
        if self._group and (members := admin.members_of(self._group)):
            raise ConfigError(
                f"the consumer group {self._group!r} has {members} live member(s), whose offsets this job would "
                "overwrite; give it a group_id of its own"
            )

    def query_started(self, spark: SparkSession, query: StreamingQuery) -> None:
        if self._begins_with_a_replay:
            keep_running_after_a_replay(spark, query)

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        end, latest = parsed_offsets(progress["endOffset"]), parsed_offsets(progress.get("latestOffset"))
        if self._accepts_loss:
            start = parsed_offsets(progress["startOffset"] or self._checkpoint.starting_offsets())
            self._count_losses(start, end, progress["numInputRows"])
        self._done = end
        self._save_ids()
        # After a failed commit only lag() tries again, so that a broker that is down delays no batch's log line.
        if not self._commit_failed:
            self._commit()
        return _distance(end, latest) if latest else None

    def lag(self) -> int | None:
        try:
            topics = self._admin.describe(self._source.names, self._source.pattern)
            partitions = [(name, at) for name, topic in topics.items() for at in range(topic.partitions)]
            latest = self._admin.offsets(partitions, "latest")
            if not (position := self._position()):
                return None
            unread = [each for each in partitions if each not in position]
            earliest = self._admin.offsets(unread, "earliest") if unread else {}
        except ConfigError:  # The broker is away. That is reported elsewhere, and must not stop the query.
            return None
        self._check_ids(topics)
        self._save_ids()
        self._commit()
        return _distance(earliest | position | self._done, latest)

    def close(self) -> None:
        self._admin.close()
        super().close()

    def _position(self) -> Offsets:
        return self._done or parsed_offsets(self._checkpoint.starting_offsets())

    def _check_ids(self, topics: dict[str, TopicFacts]) -> None:
        ids = {name: topic.id for name, topic in topics.items() if topic.id != _NO_ID}
        if changed := sorted(name for name in ids if self._ids.get(name, ids[name]) != ids[name]):
            way_out = f"; if it holds the same messages at the same offsets, delete {self._checkpoint.topics.folder}"
            raise self._recreated(changed[0], way_out)
        self._ids = self._ids | ids

    def _save_ids(self) -> None:
        """This is called only once the query runs, so that a job that fails to start leaves nothing behind."""
        with self._lock:
            if (ids := self._ids) != self._saved_ids and not self._is_closed:
                self._checkpoint.topics.save({"ids": ids})
                self._saved_ids = ids

    def _check_offsets(self, topics: dict[str, TopicFacts]) -> None:
        planned = parsed_offsets(self._checkpoint.planned_offsets())
        if not self._accepts_loss and (gone := sorted({topic for topic, _ in planned} - topics.keys())):
            raise ConfigError(
                f"the checkpoint has read the topic {gone[0]!r}, which this job no longer reads. Give the job a new "
                "checkpoint, or start it once with the Kafka option failOnDataLoss=false"
            )
        # Where no id is saved, an offset beyond a topic's end is the only sign that it was made again.
        without_id = [(name, at) for name, at in planned if name in topics and name not in self._saved_ids]
        existing = [(name, at) for name, at in without_id if at < topics[name].partitions]
        latest = self._admin.offsets(existing, "latest", "read_uncommitted")
        if beyond := [each for each in without_id if planned[each] > latest.get(each, -1)]:
            raise self._recreated(beyond[0][0])
        if not self._accepts_loss and (lost := self._deleted_from(self._position())):
            raise ConfigError(
                f"retention has deleted {lost:,} messages that this job had not scored. To go on without them, "
                "start it with the Kafka option failOnDataLoss=false"
            )

    def _recreated(self, topic: str, way_out: str = "") -> ConfigError:
        return ConfigError(
            f"the topic {topic!r} is not the one that the checkpoint {self._checkpoint.root} has read: it was "
            f"deleted and made again, or this is another cluster. Going on would skip messages, so give the job a "
            f"new checkpoint{way_out}"
        )

    def _deleted_from(self, start: Offsets, end: Offsets | None = None) -> int:
        """Counts the offsets from ``start``, and before ``end``, that retention has deleted."""
        earliest = self._admin.offsets(start, "earliest")
        return _distance(
            start, {each: min(first, (end or earliest)[each]) for each, first in earliest.items()}
        )

    def _count_losses(self, start: Offsets, end: Offsets, read: int) -> None:
        """Counts the messages that retention deleted before this batch read them.

        Transaction markers and compaction also leave gaps, so only offsets before the earliest surviving one count.
        """
        start = {each: offset for each, offset in start.items() if each in end}
        if (gap := _distance(start, {each: end[each] for each in start}) - read) > 0:
            with contextlib.suppress(ConfigError):
                self.lost += min(gap, self._deleted_from(start, end))

    def _commit(self) -> None:
        """Only Kafka's tools read these offsets. The job never does, so a failure here does not stop it."""
        with self._lock:
            if not self._group or (position := self._position()) in ({}, self._committed):
                return
            try:
                self._admin.commit(self._group, position)
                self._committed, self._commit_failed = position, False
            except ConfigError as error:
                if not self._commit_failed:
                    log.warning("the offsets of group %r are not up to date: %s", self._group, error)
                self._commit_failed = True


def _distance(start: Offsets, end: Offsets) -> int:
    """Counts the offsets between the two, over the partitions of ``end``."""
    return sum(max(offset - start.get(each, 0), 0) for each, offset in end.items())
