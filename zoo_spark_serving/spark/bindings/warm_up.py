"""Starting a local session's first Python worker while the driver plans, since each takes seconds."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from ...planning.job import Setup
from ..session import is_local
from ..shipping import is_connect
from .crossing import takes_shortcuts

_warm: weakref.WeakSet[Any] = weakref.WeakSet()
_MOST_SECONDS = 5


@contextlib.contextmanager
def starting_a_worker(df: DataFrame, setup: Setup) -> Iterator[None]:
    if not (isinstance(df, DataFrame) and _is_first_local_job(df)):
        yield
        return
    spark, runs_on = df.sparkSession, getattr(setup.package.recipe, "runs_on", "torch")
    needs_torch = runs_on == setup.settings.engine == "torch" and "torch" in sys.modules
    _warm.add(spark.sparkContext)
    thread = threading.Thread(target=_import_on_a_worker, args=(spark, needs_torch), daemon=True)
    thread.start()
    yield
    thread.join(_MOST_SECONDS)  # or the job would not find it idle, and start another


def _is_first_local_job(df: DataFrame) -> bool:
    spark = df.sparkSession
    if is_connect(spark) or spark.sparkContext in _warm or not is_local(spark.sparkContext.master):
        return False
    return not df.isStreaming and takes_shortcuts(spark)


def _import_on_a_worker(spark: SparkSession, needs_torch: bool) -> None:
    modules = ["zoo_spark_serving.spark.task", *["torch"] * needs_torch]

    def start(batches: Iterator[Any]) -> Iterator[Any]:
        for module in modules:
            with contextlib.suppress(ImportError):  # The job itself will say so.
                importlib.import_module(module)
        yield from batches

    with contextlib.suppress(Exception):
        spark.range(0, 1, 1, 1).mapInArrow(start, "id long").collect()
