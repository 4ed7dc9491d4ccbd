"""The ``demo`` command."""

from __future__ import annotations

import argparse

from ...core.errors import require_torch

HELP = "train a small model and score payloads on local Spark"
DESCRIPTION = "Train a digit classifier, then score Arrow and JSON payloads, a few of them broken."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kafka", action="store_true", help="score a stream through a local Kafka broker")


def run(args: argparse.Namespace) -> int:
    require_torch()
    from . import batch, kafka

    return (kafka if args.kafka else batch).run(args)
