"""What a job asks of a Kafka cluster before it starts, and when it waits."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import SparkSession

from ...core.errors import ConfigError, did_you_mean
from .admin import PATIENCE_SECONDS, Admin, TopicFacts
from .options import for_spark, note

log = logging.getLogger(__name__)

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
    """Kafka's client properties, and the connector's own options."""

    def spark_options(self) -> dict[str, str]:
        return for_spark(self.options, self.servers)

    def admin(self, spark: SparkSession) -> Admin:
        return Admin(spark, self.spark_options(), self._explain)

    def topics(
        self, spark: SparkSession, names: Sequence[str], pattern: str | None = None
    ) -> dict[str, TopicFacts]:
        """Raises ``ConfigError`` within seconds unless they can be reached."""
        with contextlib.closing(self.admin(spark)) as admin:
            self._point_out_unknown_properties(admin)
            known = admin.topic_names(pattern)
            if pattern is not None and not known:
                raise ConfigError(
                    f"no topic on {self.servers} that this user may see matches {pattern!r} as a whole"
                )
            for topic in sorted(set(names) - set(known)):
                raise ConfigError(
                    f"the topic {topic!r} does not exist on {self.servers}, or this user may not see it; "
                    + did_you_mean(topic, known, "create it first")
                )
            return admin.describe(list(dict.fromkeys(names)) or known)

    def rules(self, spark: SparkSession, topic: str) -> TopicRules:
        self.topics(spark, [topic])
        try:
            with contextlib.closing(self.admin(spark)) as admin:
                settings = admin.settings(topic, ["max.message.bytes", "cleanup.policy"])
        except ConfigError as error:
            log.warning(
                "cannot read the settings of topic %r, so Kafka's defaults are assumed: %s", topic, error
            )
            return TopicRules()
        size = int(settings.get("max.message.bytes", KAFKA_DEFAULT_MESSAGE_BYTES))
        return TopicRules(size, "compact" in settings.get("cleanup.policy", ""))

    def trouble(self, spark: SparkSession, names: Sequence[str]) -> str | None:
        try:
            self.topics(spark, names)
        except ConfigError as error:
            return str(error)
        return None

    def _point_out_unknown_properties(self, admin: Admin) -> None:
        """A plug-in may have properties of its own, so they are passed on."""
        given = {name.removeprefix("kafka.") for name in self.spark_options() if name.startswith("kafka.")}
        for name in sorted(given - (known := admin.known_properties())):
            # A line that has slipped in a properties file may be a password.
            shown = name if re.fullmatch(r"[a-z]+(\.[a-z]+)+", name) else "an option"
            note(
                logging.WARNING,
                f"Kafka's client does not know {shown}; {did_you_mean(name, known, 'it may be ignored')}",
            )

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
