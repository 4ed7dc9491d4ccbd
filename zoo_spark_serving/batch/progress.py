"""The progress bar of a batch job, which a background thread draws on standard error."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tqdm import tqdm

from ..spark.session import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SECONDS_BETWEEN_LOG_LINES = 15.0
_WITHOUT_TASKS, _WITH_TASKS = "{desc}: {elapsed}", "{desc}: |{bar:20}| {n} of {total} tasks done, {elapsed}"

Announce = Callable[[str], None]
"""A job calls this with the name of each phase that it starts, such as "Scoring"."""


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls ``action`` every so many ``seconds`` on another thread, until the ``with`` block ends."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            # One failed call must not end the later ones. If the JVM has died, the job itself reports that.
            with contextlib.suppress(Exception):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def progress(spark: SparkSession, is_shown: bool = True) -> Iterator[Announce]:
    """Shows a live bar in a terminal or a notebook. Where standard error is a log, it prints a line now and then."""
    if not is_shown:
        yield lambda activity: None
        return
    ipython = sys.modules.get("IPython")
    is_live = sys.stderr.isatty() or hasattr(ipython and ipython.get_ipython(), "kernel")
    bar = tqdm(
        desc="Preparing",
        bar_format=_WITHOUT_TASKS,
        leave=False,
        file=sys.stderr if is_live else io.StringIO(),
    )

    def show() -> None:
        bar.n, bar.total = _tasks(spark)
        bar.bar_format = _WITH_TASKS if bar.total else _WITHOUT_TASKS
        bar.refresh() if is_live else print(bar, file=sys.stderr, flush=True)

    with contextlib.closing(bar), repeating(show, 0.5 if is_live else SECONDS_BETWEEN_LOG_LINES):
        yield bar.set_description_str


def _tasks(spark: SparkSession) -> tuple[int, int]:
    """How many tasks of Spark's running stages are done, and how many there are."""
    if is_connect(spark):
        return 0, 0
    tracker = spark.sparkContext.statusTracker()
    stages = [info for stage in tracker.getActiveStageIds() if (info := tracker.getStageInfo(stage))]
    return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)
