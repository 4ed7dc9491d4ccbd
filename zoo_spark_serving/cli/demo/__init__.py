"""The ``demo`` command."""

from __future__ import annotations

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="train a small model and score payloads on local Spark",
        description="Train a digit classifier, then score Arrow and JSON payloads, a few of them broken.",
    )
    parser.add_argument("--kafka", action="store_true", help="score a stream through a local Kafka broker")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from . import batch, kafka

    return (kafka if args.kafka else batch).run(args)
