"""One Kafka-to-Kafka job, written with ``serve`` and with ``predict_batch_udf``."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import confluent_kafka as kafka
import numpy as np
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from zoo_spark_serving.streaming import KafkaSink, KafkaSource, serve
from zoo_spark_serving.streaming.kafka.broker import DevBroker, free_port
from zoo_spark_serving.streaming.kafka.connector import with_connector
from zoo_spark_serving.streaming.tuning import tuned_for_streams

from . import datasets
from .baseline import baseline_udf, zoo_json_decoder
from .harness import session, use_pool

BASELINE, OURS = CONTENDERS = "predict_batch_udf", "serve"
PARTITIONS = 2


def requests(count: int) -> list[str]:
    return datasets.payloads("zoo-json")(count, np.random.default_rng(0)).to_pylist()


class Bench:
    def __init__(self, spark: Any, broker: DevBroker) -> None:
        model = datasets.mlp(128, 64, 10)
        self._spark, self._broker, self._numbers = spark, broker, itertools.count()
        self._peer = baseline_udf(spark, model, 4096, make_decoder=zoo_json_decoder)
        self.scorer = zs.Scorer(model, example=[0.5] * 128)
        self._client = {"bootstrap.servers": broker.address, "log_level": 0}
        self.producer = kafka.Producer({**self._client, "queue.buffering.max.messages": 10**6})

    def topic(self) -> str:
        name = f"topic-{next(self._numbers)}"
        self._broker.create_topics([name], PARTITIONS)
        return name

    def consumer(self, topic: str) -> Any:
        consumer = kafka.Consumer({**self._client, "group.id": "unused", "enable.auto.commit": False})
        consumer.assign([kafka.TopicPartition(topic, partition, 0) for partition in range(PARTITIONS)])
        return contextlib.closing(consumer)

    def start(self, name: str, source: str, target: str, max_batch: int, until_caught_up: bool) -> Any:
        use_pool(self._spark, name)
        address, checkpoint = self._broker.address, str(self._broker.folder / f"checkpoint-{target}")
        if name == OURS:
            self.dead_letters = self.topic()
            route = (
                KafkaSource(address, source),
                KafkaSink(address, target, dead_letter_topic=self.dead_letters),
            )
            return serve(
                self.scorer,
                *route,
                checkpoint=checkpoint,
                max_batch=max_batch,
                until_caught_up=until_caught_up,
            )
        servers = {"kafka.bootstrap.servers": address}
        reading = {"startingOffsets": "earliest", "maxOffsetsPerTrigger": max_batch, "includeHeaders": True}
        messages = (
            self._spark.readStream.format("kafka").options(**servers, **reading, subscribe=source).load()
        )
        predictions = F.array(self._peer(F.col("value").cast("string"))).alias("predictions")
        value = F.to_json(F.struct(predictions, F.lit("1").alias("model_version"))).alias("value")
        writing = {"kafka.batch.size": 256 * 1024, "topic": target, "checkpointLocation": checkpoint}
        writer = (
            messages.select("key", "headers", value).writeStream.format("kafka").options(**servers, **writing)
        )
        with tuned_for_streams(self._spark, local_checkpoint=True):  # as serve does
            return (writer.trigger(availableNow=True) if until_caught_up else writer).start()


@contextlib.contextmanager
def bench(master: str = "local[2]") -> Iterator[Bench]:
    with (
        tempfile.TemporaryDirectory() as folder,
        DevBroker(Path(folder), free_port()) as broker,
        session(with_connector({"spark.log.level": "OFF", "spark.master": master})) as spark,
    ):
        yield Bench(spark, broker)
