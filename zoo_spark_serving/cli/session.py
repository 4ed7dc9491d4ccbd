"""Starts the SparkSession of a command: a quiet local one, or else whatever spark-submit or Spark Connect offers."""

import collections
import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..spark.session import is_local, launch_jvm, start_session, under_spark_submit
from .options import Options, Pairs, Text, option

if TYPE_CHECKING:
    from pyspark import SparkConf
    from pyspark.sql import SparkSession

LASTING_CATALOG = {"spark.sql.catalogImplementation": "hive"}
"""The setting for a job with tables. Spark's default catalog starts empty, and is gone when the command ends."""
_TASK_ATTEMPTS = 4
_LOCAL_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}


@dataclass(frozen=True)
class SparkOptions(Options):
    master: Text | None = option(
        "Spark's master URL, or sc://HOST:PORT for Spark Connect; local[*] unless given", metavar="URL"
    )
    spark: Pairs = option("a Spark setting; may be repeated")

    def spark_settings(self) -> dict[str, str]:
        return self.spark | ({"spark.master": self.master} if self.master else {})


@contextlib.contextmanager
def spark_session(
    name: str,
    settings: Mapping[str, str] | None = None,
    defaults: Mapping[str, str] | None = None,
    *,
    verbose: bool = False,
) -> Iterator["SparkSession"]:
    """Starts Spark, and stops it afterwards. If the process has a session already, that is used as it is.

    ``settings`` are the user's. ``defaults`` apply only where Spark's own configuration has no value.
    """
    from pyspark.sql import SparkSession

    if (running := SparkSession.getActiveSession()) is not None:
        yield running
        return
    if not verbose:
        _quieten_python()
    settings = dict(settings or {})
    if settings.get("spark.master", "").startswith("sc://"):
        settings["spark.remote"] = settings.pop("spark.master")
    if "spark.remote" in settings or "SPARK_REMOTE" in os.environ:
        spark = SparkSession.builder.config(map=settings).getOrCreate()
    else:
        spark = _start(name, settings, dict(defaults or {}), verbose)
    try:
        yield spark
    finally:
        # After a crash of the JVM, stopping fails too and would hide the cause.
        with contextlib.suppress(Exception):
            spark.stop()


def _start(name: str, settings: dict[str, str], defaults: dict[str, str], verbose: bool) -> "SparkSession":
    conf = _launch_jvm(settings, verbose)
    for key, value in settings.items():
        if conf.get(key, value) != value:
            print(f"note: spark-submit's {key} wins over the job's", file=sys.stderr)
    if is_local(conf.get("spark.master", None)):
        os.environ["PYSPARK_PYTHON"] = sys.executable
        defaults.update(_LOCAL_SETTINGS)
    if not verbose:
        # Under spark-submit the log is the cluster's record, so warnings stay.
        defaults["spark.log.level"] = "WARN" if under_spark_submit() else "OFF"
    if not under_spark_submit():
        conf.setAppName(settings.get("spark.app.name", name))
    if is_local(master := conf.get("spark.master", settings.get("spark.master"))):
        conf.setMaster(_with_retries(master or "local[*]"))
    conf.set("spark.ui.showConsoleProgress", "false")
    return start_session(conf, defaults | settings)


def _with_retries(master: str) -> str:
    """Lets local mode retry tasks. A retry runs the model in a supervised process, and so survives a crashing row."""
    master = "local[1]" if master == "local" else master
    return master if "," in master else f"{master[:-1]},{_TASK_ATTEMPTS}]"


def _launch_jvm(settings: Mapping[str, str], verbose: bool) -> "SparkConf":
    if under_spark_submit():
        return launch_jvm({})
    # In local mode the driver also holds the executors' Arrow batches, and Spark's 1 GB is tight.
    os.environ.setdefault("SPARK_DRIVER_MEMORY", "4g")
    log: collections.deque[str] = collections.deque(maxlen=200)
    try:
        with contextlib.nullcontext() if verbose else _children_write_to(log):
            return launch_jvm(settings)
    except RuntimeError as error:
        causes = [line for line in list(log) if "Error" in line or "Exception" in line] or [str(error)]
        raise ConfigError(f"Spark did not start: {causes[0].strip()} (--verbose shows its log)") from error


@contextlib.contextmanager
def _children_write_to(log: collections.deque[str]) -> Iterator[None]:
    """Sends the output of processes that the block starts to ``log``, since no setting silences the JVM's start."""
    reading, writing = os.pipe()
    pipe = os.fdopen(reading, errors="replace")
    threading.Thread(target=log.extend, args=(pipe,), daemon=True).start()
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(writing, descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
        os.close(writing)


def _quieten_python() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    warnings.filterwarnings("ignore", category=FutureWarning, module="pyspark")
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    # These print each failed query as JSON, Java trace included.
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        loggers = getattr(sys.modules.get("pyspark.logger"), "PySparkLogger", logging)
        loggers.getLogger(name).disabled = True
