"""The ``demo`` command: trains a digit classifier, and scores a DataFrame or a Kafka stream with it.

Spark, torch and scikit-learn are imported inside the functions, so that ``--help`` stays quick.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import ScoringError, require, require_torch
from ..spark.java import find_java
from .process import log_to_stderr
from .report_files import ReportFiles
from .session import spark_session

HELP = "train a small model and score payloads on local Spark"
DESCRIPTION = (
    "Train a digit classifier, then score Arrow and JSON payloads, a few of them broken, and write a report."
)

_REPEATS = 200
"""To measure the speed, each request is scored this many times."""
_INK = 0.75
"""The job's scans are this much as dark as the first ones, so that its report has drift to show."""
_COLUMNS = "id int, sent_as string, label int, payload binary"
_EVENTS, _ANSWERS, _DEAD = "scans", "answers", "dead-letters"
_TIMEOUT_SECONDS = 180
_AFTER_THE_BATCH = [
    ("Build a nightly job", "docs/tutorial.md"),
    (
        "Score a file with your model",
        "zoo-spark-serving score --model MODEL --input ROWS.csv --output scores/",
    ),
    ("Watch a Kafka stream", "zoo-spark-serving demo --kafka"),
]
_AFTER_THE_STREAM = [
    ("Serve your own model", "docs/guides/kafka.md"),
    ("Start a broker to try it on", "zoo-spark-serving dev-broker"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kafka", action="store_true", help="score a stream through a local Kafka broker")
    parser.add_argument(
        "--report",
        metavar="PATH",
        default="demo-report.html",
        help="where the page goes (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    require_torch()
    if args.kafka:
        _stream_demo(args.verbose)
    else:
        _batch_demo(args.verbose, args.report)
    print("\nWhat to try next:")
    for what, how in _AFTER_THE_STREAM if args.kafka else _AFTER_THE_BATCH:
        print(f"  {what:<32}{how}")
    return 0


class _Digits(NamedTuple):
    """A Scorer that takes the 64 pixels of a handwritten digit, and images that it has not seen in training."""

    scorer: Any
    images: Any
    labels: list[int]


def _train(steps: int = 150) -> _Digits:
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from ..processing import Argmax
    from ..scorer import Scorer

    pixels, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        (pixels / 16).astype("float32"), labels, test_size=500, random_state=0, stratify=labels
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    inputs, targets = torch.from_numpy(seen), torch.from_numpy(seen_labels).long()
    for _ in range(steps):
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return _Digits(
        Scorer(model.eval(), example=seen[0], postprocess=Argmax()), unseen, unseen_labels.tolist()
    )


# Scoring a DataFrame


def _batch_demo(verbose: bool, page: str) -> None:
    from ..reports.run import REPORT_VERSION, totals_line

    files = ReportFiles([page], REPORT_VERSION, {})
    with (
        spark_session("zoo-spark-serving demo", verbose=verbose) as spark,
        tempfile.TemporaryDirectory() as folder,
    ):
        print("Training a 64-64-10 network on scikit-learn's handwritten digits ...", flush=True)
        digits = _train()
        requests = spark.createDataFrame(_requests(digits), _COLUMNS)

        print('Scoring digits that it has not seen: scorer.transform(requests, "payload")\n', flush=True)
        _show_rows(digits.scorer.transform(requests, "payload", keep=["id", "sent_as", "label"]).collect())

        print(
            f"\nA job on fainter scans, each {_REPEATS} times over: scorer.run(..., baseline=requests)",
            flush=True,
        )
        faint = spark.createDataFrame(_requests(digits._replace(images=digits.images * _INK)), _COLUMNS)
        repeated = faint.selectExpr("*", f"explode(sequence(1, {_REPEATS})) AS copy")
        report = digits.scorer.run(
            repeated, "payload", path=f"{folder}/scores", keep=["id"], baseline=requests, progress=False
        )
    print(f"{totals_line(report)}\n{report.verdict}")
    files.write(report)
    print(f"\nOpen the report in a browser: {Path(page).resolve().as_uri()}")


def _requests(digits: _Digits) -> list[tuple[int, str, int | None, bytes | None]]:
    """The rows mix Zoo's Arrow and JSON requests in one column, and end with five broken ones."""
    from ..codecs import encode

    requests: list[tuple[str, int | None, Any]] = []
    for index, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        format = "zoo-json" if index % 2 else "zoo-arrow"
        requests.append((format, label, encode({"pixels": image}, format)))
    image = digits.images[0]
    requests += [
        ("63 pixels", None, encode({"pixels": image[:63]}, "zoo-arrow")),
        ("cut JSON", None, encode({"pixels": image}, "zoo-json")[:100]),
        ("ragged JSON", None, json.dumps({"instances": [{"pixels": [[0.5] * 32, [0.5] * 31]}]})),
        ("a file path", None, "/data/digits/seven.png"),
        ("null", None, None),
    ]
    return [
        (index, sent_as, label, payload.encode() if isinstance(payload, str) else payload)
        for index, (sent_as, label, payload) in enumerate(requests)
    ]


def _show_rows(rows: list[Any]) -> None:
    good, bad = [row for row in rows if row.error is None], [row for row in rows if row.error is not None]
    print(f"{'id':>4}  {'sent as':<12} label  prediction")
    for row in good[:6]:
        print(f"{row.id:>4}  {row.sent_as:<12} {row.label:>5}  {row.prediction:>10}")
    right = sum(row.prediction == row.label for row in good)
    print(f"\nAccuracy: {right / max(len(good), 1):.1%} ({right} of {len(good)})")
    print(f"\n{len(bad)} rows failed, and cost no other row:")
    for row in bad:
        print(f"{row.id:>4}  {row.sent_as:<12} {row.error.stage}: {row.error.message}")


# Scoring a stream, with a bad message and a live model update


def _stream_demo(verbose: bool) -> None:
    from ..streaming import KafkaSink, KafkaSource, ModelVersions, serve
    from ..streaming.kafka.broker import DevBroker, free_port
    from ..streaming.kafka.connector import with_connector

    require("confluent_kafka", "kafka")
    find_java()
    with contextlib.ExitStack() as stack:
        stack.enter_context(log_to_stderr())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kafka-demo-")))
        _say("Starting Kafka on loopback, and Spark")
        broker = stack.enter_context(DevBroker(folder / "broker", free_port()))
        broker.create_topics([_EVENTS, _ANSWERS, _DEAD], partitions=1)
        spark = stack.enter_context(spark_session("Kafka demo", with_connector({}), verbose=verbose))

        _say("Serving a digit classifier that has had little training")
        digits = _train(steps=4)
        digits.scorer.save(folder / "models" / "v1")
        query = serve(
            ModelVersions(folder / "models", poll_seconds=0.5),
            KafkaSource(broker.address, _EVENTS),
            KafkaSink(broker.address, _ANSWERS, dead_letter_topic=_DEAD),
            checkpoint=folder / "checkpoint",
            fields="image.pixels",
            keep="scan_id",
            spark=spark,
        )
        stack.callback(query.stop)
        client = stack.enter_context(contextlib.closing(_Client(broker.address, query)))
        _say(f"Sending events such as {_event(0, digits.images[0][:3]).replace(']', ', ...]')}")
        _send_all_digits(client, digits)

        # A good event goes with the bad one, or the job would warn that most events lack the field.
        letter, _ = client.ask(
            ['{"scan_id": "scan-500", "image": {"width": 8}}', _event(0, digits.images[0])]
        )
        reason = dict(letter.headers())["zs.error.message"].decode()
        _say(f"An event without pixels went to the topic {letter.topic()!r}: {reason}")

        _say("Publishing a better version while the stream runs")
        _train().scorer.save(folder / "models" / "v2")
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while json.loads(client.ask([_event(0, digits.images[0])])[0].value())["model_version"] != "v2":
            if time.monotonic() > deadline:
                raise ScoringError("version v2 did not take over in time")
            time.sleep(1)
        _send_all_digits(client, digits)


class _Client:
    """Plays an application that sends events, and waits for an answer or a dead letter for each."""

    def __init__(self, address: str, query: Any) -> None:
        kafka = require("confluent_kafka", "kafka")
        settings = {"bootstrap.servers": address, "log_level": 0}
        self._query, self._producer = query, kafka.Producer(settings)
        self._consumer = kafka.Consumer({**settings, "group.id": "demo", "enable.auto.commit": False})
        self._consumer.assign([kafka.TopicPartition(topic, 0, 0) for topic in (_ANSWERS, _DEAD)])

    def ask(self, events: list[str]) -> list[Any]:
        for position, event in enumerate(events):
            self._producer.produce(_EVENTS, event, key=str(position))
        self._producer.flush()
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while len(replies) < len(events):
            if (message := self._consumer.poll(0.2)) is not None and not message.error():
                replies[int(message.key())] = message
            elif not self._query.isActive or time.monotonic() > deadline:
                raise self._query.exception() or ScoringError("the stream gave no answer in time")
        return [replies[position] for position in range(len(events))]

    def close(self) -> None:
        self._consumer.close()


def _event(number: int, pixels: Any) -> str:
    image = {"width": 8, "pixels": pixels.tolist()}
    return json.dumps({"scan_id": f"scan-{number}", "scanner": "front desk", "image": image})


def _send_all_digits(client: _Client, digits: _Digits) -> None:
    replies = client.ask([_event(number, image) for number, image in enumerate(digits.images)])
    answers = [json.loads(reply.value()) for reply in replies]
    right = sum(each["predictions"] == [label] for each, label in zip(answers, digits.labels, strict=True))
    versions = ", ".join(dict.fromkeys(answer["model_version"] for answer in answers))
    first = replies[0].value().decode()
    _say(f"{len(answers)} answers from {versions}, {right / len(answers):.1%} right; the first: {first}")


def _say(text: str) -> None:
    print(f"==> {text}", flush=True)
