"""``demo --kafka``: a broker, a job, events, a bad message and a live model update, in one command."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.errors import ScoringError, require
from ...spark.java import find_java
from ..process import log_to_stderr
from ..session import spark_session

if TYPE_CHECKING:
    from pyspark.sql.streaming import StreamingQuery

    from .digits import Digits

EVENTS, ANSWERS, DEAD = "scans", "answers", "dead-letters"
_PATIENCE_SECONDS = 180


def run(args: argparse.Namespace) -> int:
    from ...streaming import KafkaSink, KafkaSource, ModelVersions, serve
    from ...streaming.kafka.broker import DevBroker, free_port
    from ...streaming.kafka.connector import with_connector
    from . import digits

    require("confluent_kafka", "kafka")
    find_java()
    with contextlib.ExitStack() as stack:
        stack.enter_context(log_to_stderr())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kafka-demo-")))
        _say("Starting Kafka on loopback, and Spark")
        broker = stack.enter_context(DevBroker(folder / "broker", free_port()))
        broker.create_topics([EVENTS, ANSWERS, DEAD], partitions=1)
        spark = stack.enter_context(spark_session("Kafka demo", with_connector({}), verbose=args.verbose))
        _say("Serving a digit classifier that has had little training")
        first = digits.train(steps=4)
        _publish(first, folder / "models" / "v1")
        query = serve(
            ModelVersions(folder / "models", poll_seconds=0.5),
            KafkaSource(broker.address, EVENTS),
            KafkaSink(broker.address, ANSWERS, dead_letter_topic=DEAD),
            checkpoint=folder / "checkpoint",
            fields="image.pixels",
            keep="scan_id",
            spark=spark,
        )
        stack.callback(query.stop)
        client = stack.enter_context(contextlib.closing(_Client(broker.address, query)))
        _say(f"Sending events such as {_event(0, first.images[0][:3]).decode().replace(']', ', ...]')}")
        _show_round(client, first)
        _show_dead_letter(client)
        _say("Publishing a better version while the stream runs")
        _publish(digits.train(), folder / "models" / "v2")
        _await_version(client, first, "v2")
        _show_round(client, first)
    return 0


class _Client:
    """An application that sends events and waits for what comes of them."""

    def __init__(self, address: str, query: StreamingQuery) -> None:
        kafka = require("confluent_kafka", "kafka")
        settings = {"bootstrap.servers": address, "log_level": 0}
        self._query, self._producer = query, kafka.Producer(settings)
        self._consumer = kafka.Consumer({**settings, "group.id": "demo", "enable.auto.commit": False})
        self._consumer.assign([kafka.TopicPartition(topic, 0, 0) for topic in (ANSWERS, DEAD)])

    def ask(self, values: list[bytes]) -> list[Any]:
        for position, value in enumerate(values):
            self._producer.produce(EVENTS, value, key=str(position))
        self._producer.flush()
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(replies) < len(values):
            if (message := self._consumer.poll(0.2)) is not None and not message.error():
                replies[int(message.key())] = message
            elif not self._query.isActive or time.monotonic() > deadline:
                raise self._query.exception() or ScoringError("the stream gave no answer in time")
        return [replies[position] for position in range(len(values))]

    def close(self) -> None:
        self._consumer.close()


def _publish(trained: Digits, path: Path) -> None:
    from ...processing import Argmax
    from ...scorer import Scorer

    Scorer(trained.model, example=trained.images[0], postprocess=Argmax()).save(path)


def _event(number: int, pixels: Any) -> bytes:
    image = {"width": 8, "pixels": pixels.tolist()}
    return json.dumps({"scan_id": f"scan-{number}", "scanner": "front desk", "image": image}).encode()


def _show_round(client: _Client, data: Digits) -> None:
    replies = client.ask([_event(number, image) for number, image in enumerate(data.images)])
    answers = [json.loads(reply.value()) for reply in replies]
    right = sum(
        answer["predictions"] == [label] for answer, label in zip(answers, data.labels.tolist(), strict=True)
    )
    versions = ", ".join(Counter(answer["model_version"] for answer in answers))
    first = replies[0].value().decode()
    _say(f"{len(answers)} answers from {versions}, {right / len(answers):.1%} right; the first: {first}")


def _show_dead_letter(client: _Client) -> None:
    (letter,) = client.ask([b'{"scan_id": "scan-500", "image": {"width": 8}}'])
    reason = dict(letter.headers())["zs.error.message"].decode()
    _say(f"An event without pixels went to the topic {letter.topic()!r}: {reason}")


def _await_version(client: _Client, data: Digits, version: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while json.loads(client.ask([_event(0, data.images[0])])[0].value())["model_version"] != version:
        if time.monotonic() > deadline:
            raise ScoringError(f"version {version} did not take over in time")
        time.sleep(1)


def _say(text: str) -> None:
    print(f"==> {text}", flush=True)
