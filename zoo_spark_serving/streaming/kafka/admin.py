"""Kafka's admin client in the JVM: the connector's own, so that one set of options serves."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from ...core.errors import ConfigError
from .connector import require_connector

PATIENCE_SECONDS = 8

Offsets = dict[tuple[str, int], int]
"""By topic and partition."""


@dataclass(frozen=True)
class TopicFacts:
    id: str
    """A topic that is deleted and made again gets another."""
    partitions: int


class Admin:
    """Every method raises ``ConfigError`` within seconds if the cluster cannot answer."""

    def __init__(
        self, spark: SparkSession, options: Mapping[str, str], explain: Callable[[Any], str]
    ) -> None:
        """``explain`` puts a Java exception into words."""
        self._kafka = functools.reduce(getattr, require_connector(spark).split("."), spark._jvm)
        self._java, self._explain = spark._jvm.java, explain
        self._isolation = options.get("kafka.isolation.level", "read_committed")
        properties = self._java.util.Properties()
        for name, value in options.items():
            if name.startswith("kafka."):
                properties.setProperty(name.removeprefix("kafka."), value)
        for name in ("request.timeout.ms", "default.api.timeout.ms"):
            properties.setProperty(name, str(PATIENCE_SECONDS * 1000))
        with self._explained():
            self._client = self._kafka.clients.admin.AdminClient.create(properties)
        self._partition = self._kafka.common.TopicPartition  # Each such lookup is several calls to the JVM.

    def close(self) -> None:
        self._client.close(self._java.time.Duration.ZERO)

    def known_properties(self) -> set[str]:
        clients = self._kafka.clients
        kinds = (
            clients.consumer.ConsumerConfig,
            clients.producer.ProducerConfig,
            clients.admin.AdminClientConfig,
        )
        return {
            name for kind in kinds for name in self._java.lang.String.join(" ", kind.configNames()).split()
        }

    def topic_names(self, pattern: str | None = None) -> list[str]:
        """``pattern`` is matched as Spark matches it."""
        with self._explained():
            names = self._client.listTopics().names().get()
            if pattern is not None:
                names = self._java.util.ArrayList(names)
                names.removeIf(
                    self._java.util.regex.Pattern.compile(f"^(?:{pattern})$").asPredicate().negate()
                )
            return self._java.lang.String.join(" ", names).split()

    def describe(self, topics: list[str]) -> dict[str, TopicFacts]:
        with self._explained():
            found = self._client.describeTopics(topics).allTopicNames().get()
            return {
                t: TopicFacts(found[t].topicId().toString(), found[t].partitions().size()) for t in topics
            }

    def settings(self, topic: str, names: Iterable[str]) -> dict[str, str]:
        with self._explained():
            resources = self._kafka.common.config.ConfigResource
            resource = resources(resources.Type.TOPIC, topic)
            config = self._client.describeConfigs([resource]).all().get().get(resource)
            return {name: entry.value() for name in names if (entry := config.get(name))}

    def offsets(
        self, partitions: Iterable[tuple[str, int]], end: str, isolation: str | None = None
    ) -> Offsets:
        """``end`` is "earliest" or "latest". What counts as the latest depends on the isolation level."""
        with self._explained():
            admin, asked = self._kafka.clients.admin, self._java.util.HashMap()
            spec, keys = (
                getattr(admin.OffsetSpec, end)(),
                {each: self._partition(*each) for each in partitions},
            )
            for key in keys.values():
                asked.put(key, spec)
            options = admin.ListOffsetsOptions(
                self._kafka.common.IsolationLevel.valueOf((isolation or self._isolation).upper())
            )
            found = self._client.listOffsets(asked, options).all().get()
            return {each: found.get(key).offset() for each, key in keys.items()}

    def members_of(self, group: str) -> int:
        with self._explained():
            try:
                return self._client.describeConsumerGroups([group]).all().get().get(group).members().size()
            except Py4JJavaError as error:
                if "GroupIdNotFoundException" in str(error):
                    return 0
                raise

    def commit(self, group: str, offsets: Offsets) -> None:
        with self._explained():
            committed, position = self._java.util.HashMap(), self._kafka.clients.consumer.OffsetAndMetadata
            for each, offset in offsets.items():
                committed.put(self._partition(*each), position(offset))
            self._client.alterConsumerGroupOffsets(group, committed).all().get()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # PySpark turns some Java exceptions into classes of its own.
            cause = (
                error.java_exception if isinstance(error, Py4JJavaError) else getattr(error, "_origin", None)
            )
            if cause is None:
                raise
            raise ConfigError(self._explain(cause)) from None
