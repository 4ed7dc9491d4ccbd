"""Requests from a Kafka topic."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..base import Messages, Source
from .cluster import Cluster

log = logging.getLogger(__name__)

# Only a value that starts like BigDL's {"uri": "...", "data": "..."} is parsed in the JVM.
_ENVELOPE = """
CASE WHEN startswith(value, X'7B') AND substring(value, 1, 32) RLIKE '^[{][ \t\r\n]*"(uri|data|serde)" *: *"'
THEN from_json(CAST(value AS STRING), 'uri STRING, data STRING') END
"""


@dataclass(frozen=True)
class KafkaSource(Source):
    """``options`` are Kafka client properties (``security.protocol``) and the connector's (``minPartitions``)."""

    servers: str
    topic: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, kw_only=True)

    chosen_by = "input_topic"
    needs_kafka_connector = True
    default_max_batch = 10_000

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> KafkaSource:
        return cls(job["kafka"], job["input_topic"], options=job["kafka_option"])

    def places(self) -> set[tuple[str, str]]:
        return {(self.servers, f"topic {self.topic!r}")}

    def open(self, spark: SparkSession, max_batch: int) -> Messages:
        cluster = Cluster(self.servers, self.options)
        self._advise_on_partitions(spark, cluster.partitions(spark, self.topic))
        options = {
            "startingOffsets": "earliest",
            "maxOffsetsPerTrigger": max_batch,
            # Or the consumer would silently make anew a topic that someone deleted.
            "kafka.allow.auto.create.topics": "false",
            **cluster.spark_options(),
            "subscribe": self.topic,
            "includeHeaders": True,
        }
        frame = spark.readStream.format("kafka").options(**options).load()
        return Messages(
            _unwrap_envelopes(frame.drop("timestampType")),
            input="_request",
            key=F.col("_key"),
            envelope=F.col("_envelope"),
            origin={name: F.col(name) for name in ("topic", "partition", "offset")},
            headers=F.col("headers"),
            carried=("timestamp", "headers"),
        )

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        latest, done = ((progress.get(name) or {}).get(self.topic) for name in ("latestOffset", "endOffset"))
        if not latest or not done:
            return None
        return sum(max(offset - done.get(partition, 0), 0) for partition, offset in latest.items())

    def trouble(self, spark: SparkSession) -> str | None:
        return Cluster(self.servers, self.options).trouble(spark, self.topic)

    def _advise_on_partitions(self, spark: SparkSession, partitions: int) -> None:
        cores = spark.sparkContext.defaultParallelism
        if partitions < cores and "minPartitions" not in self.options:
            log.info(
                "topic %r has %d partition(s), so no more than that many of the %d cores will score; add "
                "partitions, or set the Kafka option minPartitions=%d if answers may come in any order",
                *(self.topic, partitions, cores, cores),
            )


def _unwrap_envelopes(frame: DataFrame) -> DataFrame:
    """``_request`` and ``_key`` are the value and the key, or an envelope's ``data`` and ``uri``."""
    whole = "_parsed.uri IS NOT NULL AND _parsed.data IS NOT NULL"
    return frame.withColumn("_parsed", F.expr(_ENVELOPE)).selectExpr(
        *(f"`{name}`" for name in frame.columns),
        f"IF({whole}, CAST(_parsed.data AS BINARY), value) AS _request",
        f"IF({whole}, CAST(_parsed.uri AS BINARY), key) AS _key",
        f"IF({whole}, value, NULL) AS _envelope",
    )
