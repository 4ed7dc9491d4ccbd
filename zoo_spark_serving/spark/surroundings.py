"""What Spark gives the user's code, for a supervised process to give it too."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import psutil

from ..sandbox.process import Home
from ..supervised.surroundings import Surroundings


@dataclass(frozen=True)
class _SparkState:
    task: dict[str, Any] | None
    files: str | None
    broadcasts: dict[int, dict[str, Any]]
    """Each one's file, or its value where Spark keeps no readable file."""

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
    """Of this process, be it a worker, a driver, or a program without Spark."""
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


def executor_home() -> Home:
    """In a worker. Its parent is Spark's daemon, which ends with the JVM and with the SparkContext."""
    parent = psutil.Process(os.getppid())
    jvm = next((each for each in (parent, *parent.parents()) if each.name() == "java"), parent)
    return Home.of(jvm.pid, parent.pid)


def _readable(broadcasts: dict[int, Any]) -> dict[int, dict[str, Any]]:
    def has_plain_file(broadcast: Any) -> bool:
        return hasattr(broadcast, "_path") and not getattr(broadcast._sc, "_encryption_enabled", False)

    return {
        number: {"_path": each._path} if has_plain_file(each) else {"_value": each.value}
        for number, each in broadcasts.items()
    }
