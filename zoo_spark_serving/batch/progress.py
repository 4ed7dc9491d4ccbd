"""A progress line on standard error while Spark works."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tqdm import tqdm

from ..spark.shipping import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SECONDS_BETWEEN_LOG_LINES = 15.0
_WITHOUT_TASKS, _WITH_TASKS = "{desc}: {elapsed}", "{desc}: |{bar:20}| {n} of {total} tasks done, {elapsed}"


@contextlib.contextmanager
def progress(spark: SparkSession, activity: str) -> Iterator[None]:
    """A terminal gets a bar; a log gets a new line now and then."""
    terminal, done = sys.stderr.isatty(), threading.Event()
    bar = tqdm(
        desc=activity, bar_format=_WITHOUT_TASKS, leave=False, file=sys.stderr if terminal else io.StringIO()
    )

    def show() -> None:
        # A JVM that died is reported by the job itself.
        with contextlib.suppress(Exception):
            while not done.wait(0.5 if terminal else SECONDS_BETWEEN_LOG_LINES):
                bar.n, bar.total = _tasks(spark)
                bar.bar_format = _WITH_TASKS if bar.total else _WITHOUT_TASKS
                bar.refresh() if terminal else print(bar, file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        bar.close()


def _tasks(spark: SparkSession) -> tuple[int, int]:
    """How many of the running stages' tasks are done, and how many there are."""
    if is_connect(spark):
        return 0, 0
    tracker = spark.sparkContext.statusTracker()
    stages = [info for stage in tracker.getActiveStageIds() if (info := tracker.getStageInfo(stage))]
    return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)
