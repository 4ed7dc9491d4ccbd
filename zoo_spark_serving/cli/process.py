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
def sigterm_as_ctrl_c() -> Iterator[None]:
    """So that a job that is told to stop cancels its tasks and tidies up. The exit status stays SIGTERM's."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    stop, exit = Stop(), SystemExit(128 + signal.SIGTERM)

    def handle(*_: object) -> None:
        stop.requested = True
        signal.signal(signal.SIGTERM, before)  # A second one ends the process at once.
        with contextlib.suppress(KeyboardInterrupt, Exception):
            signal.raise_signal(signal.SIGINT)  # on which pyspark cancels its jobs
        raise exit

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    except Exception:
        if (
            stop.requested
        ):  # The exit was raised in a finalizer, which swallows it, and the cancelled job failed.
            raise exit from None
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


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
