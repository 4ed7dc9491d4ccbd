"""What a command needs of its process: a log, and signals."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Stop:
    requested: bool = False


@contextlib.contextmanager
def stop_requests() -> Iterator[Stop]:
    """The first SIGTERM or Ctrl-C asks for a clean stop; a second one interrupts."""
    stop = Stop()

    def handle(*_: object) -> None:
        if stop.requested:
            raise KeyboardInterrupt
        stop.requested = True

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def log_to_stderr(
    name: str = "zoo_spark_serving", format: str = "%(asctime)s %(levelname)s %(message)s"
) -> Iterator[None]:
    logger, handler = logging.getLogger(name), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(format, "%Y-%m-%d %H:%M:%S"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
