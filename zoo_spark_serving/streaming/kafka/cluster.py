"""Questions to a Kafka cluster, asked by the connector's own Java client so that one set of options serves."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from ...errors import ConfigError, did_you_mean
from .connector import require_connector

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 8
KAFKA_DEFAULT_MESSAGE_BYTES = 2**20
_SECRET_OPTION = re.compile(r"password|secret|jaas|token|\.key$", re.IGNORECASE)


@dataclass(frozen=True)
class TopicRules:
    max_message_bytes: int = KAFKA_DEFAULT_MESSAGE_BYTES
    needs_key: bool = False


@dataclass(frozen=True)
class Cluster:
    servers: str
    options: Mapping[str, Any] = field(repr=False)
    """Kafka's client properties, which are all lower case, and the connector's own, which are not."""

    def spark_options(self) -> dict[str, str]:
        named = {
            f"kafka.{name}" if name.islower() and not name.startswith("kafka.") else name: value
            for name, value in self.options.items()
        }
        texts = {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in named.items()
        }
        return {**texts, "kafka.bootstrap.servers": self.servers}

    def partitions(self, spark: SparkSession, topic: str) -> int:
        """Raises ``ConfigError`` within seconds unless the topic can be reached."""
        with self._admin(spark) as admin:
            known = list(admin.listTopics().names().get())
            if topic not in known:
                raise ConfigError(
                    f"the topic {topic!r} does not exist on {self.servers}, or this user may not see it; "
                    + did_you_mean(topic, known, "create it first")
                )
            return admin.describeTopics([topic]).allTopicNames().get().get(topic).partitions().size()

    def rules(self, spark: SparkSession, topic: str) -> TopicRules:
        self.partitions(spark, topic)
        resources = spark._jvm.org.apache.kafka.common.config.ConfigResource
        try:
            with self._admin(spark) as admin:
                resource = resources(resources.Type.TOPIC, topic)
                config = admin.describeConfigs([resource]).all().get().get(resource)
        except ConfigError as error:
            log.warning(
                "cannot read the settings of topic %r, so Kafka's defaults are assumed: %s", topic, error
            )
            return TopicRules()
        size, policy = config.get("max.message.bytes"), config.get("cleanup.policy")
        return TopicRules(
            int(size.value()) if size else KAFKA_DEFAULT_MESSAGE_BYTES,
            bool(policy) and "compact" in policy.value(),
        )

    def trouble(self, spark: SparkSession, *topics: str | None) -> str | None:
        try:
            for topic in filter(None, topics):
                self.partitions(spark, topic)
        except ConfigError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _admin(self, spark: SparkSession) -> Iterator[Any]:
        require_connector(spark)
        properties = spark._jvm.java.util.Properties()
        for name, value in self.spark_options().items():
            if name.startswith("kafka."):
                properties.setProperty(name.removeprefix("kafka."), value)
        for name in ("request.timeout.ms", "default.api.timeout.ms"):
            properties.setProperty(name, str(PATIENCE_SECONDS * 1000))
        try:
            admin = spark._jvm.org.apache.kafka.clients.admin.AdminClient.create(properties)
            try:
                yield admin
            finally:
                admin.close(spark._jvm.java.time.Duration.ZERO)
        except Exception as error:
            # PySpark turns some Java exceptions into classes of its own.
            cause = (
                error.java_exception if isinstance(error, Py4JJavaError) else getattr(error, "_origin", None)
            )
            if cause is None:
                raise
            raise ConfigError(self._explain(cause)) from None

    def _explain(self, cause: Any) -> str:
        while cause.getCause() is not None:
            cause = cause.getCause()
        if cause.getClass().getSimpleName() == "TimeoutException":
            return (
                f"no Kafka broker answered at {self.servers} within {PATIENCE_SECONDS} s; check the address, "
                "and security.protocol if the broker needs TLS or SASL"
            )
        return f"cannot use Kafka at {self.servers}: {self._without_secrets(str(cause.getMessage()))}"

    def _without_secrets(self, message: str) -> str:
        """Kafka quotes the piece of a JAAS line that it cannot parse, and that may be the password."""
        if "JAAS config" in message and any("jaas" in name for name in self.options):
            return 'sasl.jaas.config cannot be parsed; expected: CLASS required name="value" ... ;'
        for name, value in self.options.items():
            if _SECRET_OPTION.search(name) and value:
                message = message.replace(str(value), "[hidden]")
        return message
