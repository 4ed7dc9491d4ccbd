"""Giving a supervised process what the user's code expects of Spark: its task, its files and its broadcasts.

A program without Spark imports this file too, so it must not import pyspark at the top.
"""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import psutil

from ..sandbox.launch import Executor
from ..sandbox.surroundings import Surroundings


@dataclass(frozen=True)
class _SparkState:
    """A copy of PySpark's globals in the calling process. Calling it in the supervised process sets them up there."""

    task: dict[str, Any] | None
    files: str | None
    broadcasts: dict[int, dict[str, Any]]
    """By id, each broadcast's file, or its value if Spark keeps no file that we can read."""

    def __call__(self) -> None:
        from pyspark import Broadcast, SparkFiles, TaskContext

        if self.task is not None:
            vars(TaskContext._getOrCreate()).update(self.task)
        SparkFiles._root_directory, SparkFiles._is_running_on_worker = self.files, True
        registry = importlib.import_module(Broadcast.__module__)._broadcastRegistry
        for number in registry.keys() - self.broadcasts.keys():
            del registry[number]
        for number in self.broadcasts.keys() - registry.keys():
            registry[number] = Broadcast(path="")
            vars(registry[number]).update(self.broadcasts[number])


def surroundings() -> Surroundings:
    """The surroundings of this process, which may be a worker, a driver, or a program without Spark."""
    pyspark = sys.modules.get("pyspark")
    if pyspark is None or not hasattr(pyspark, "SparkContext"):
        return Surroundings.here()
    if (task := pyspark.TaskContext.get()) is not None:
        registry = sys.modules[pyspark.Broadcast.__module__]._broadcastRegistry
        files = pyspark.SparkFiles._root_directory
        return Surroundings.here(_SparkState(dict(vars(task)), files, _readable(registry)))
    if (context := pyspark.SparkContext._active_spark_context) is not None:
        used = {each._jbroadcast.id(): each for each in context._pickled_broadcast_vars}
        return Surroundings.here(_SparkState(None, pyspark.SparkFiles.getRootDirectory(), _readable(used)))
    return Surroundings.here()


def this_executor() -> Executor:
    """Returns the process ids of the executor's JVM and of this worker's parent. It must be called in a worker.

    A worker's parent is Spark's daemon, which ends with the JVM or the SparkContext.
    """
    parent = psutil.Process(os.getppid())
    jvm = next((each for each in (parent, *parent.parents()) if each.name() == "java"), parent)
    return Executor(jvm.pid, parent.pid)


def _readable(broadcasts: dict[int, Any]) -> dict[int, dict[str, Any]]:
    def has_plain_file(broadcast: Any) -> bool:
        return hasattr(broadcast, "_path") and not getattr(broadcast._sc, "_encryption_enabled", False)

    return {
        number: {"_path": each._path} if has_plain_file(each) else {"_value": each.value}
        for number, each in broadcasts.items()
    }
