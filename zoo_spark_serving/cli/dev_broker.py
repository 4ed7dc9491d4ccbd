"""The ``dev-broker`` command, which runs a real Kafka on this machine for trying things out."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from ..core.errors import ConfigError
from ..spark.java import find_java
from .process import log_to_stderr, stop_requests

HELP = "run a single-node Apache Kafka on loopback, for development"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=9092, help="the port on 127.0.0.1 (default: 9092)")
    parser.add_argument(
        "--dir", type=Path, required=True, help="where the topics and the broker's log are kept"
    )
    parser.add_argument(
        "--topics", default="", metavar="A,B", help="topics to create if missing (the kafka extra)"
    )


def run(args: argparse.Namespace) -> int:
    from ..streaming.kafka.broker import DevBroker

    find_java()
    with log_to_stderr(), stop_requests() as stop, DevBroker(args.dir, args.port) as broker:
        if topics := [name.strip() for name in args.topics.split(",") if name.strip()]:
            broker.create_topics(topics)
        print(f"Kafka is ready at {broker.address}; Ctrl-C stops it. Its log is {broker.log}", flush=True)
        while not stop.requested:
            if not broker.running and not stop.requested:  # Ctrl-C reaches the broker too.
                raise ConfigError(f"the Kafka broker ended: {broker.last_error()}")
            time.sleep(0.2)
    return 0
