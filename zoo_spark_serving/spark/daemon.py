"""Spark's worker daemon with the libraries already imported: ``spark.python.daemon.module``.

Spark drops a worker after ``show()``, an error or a minute's rest. A new one is forked from the daemon, and so
skips the seconds that importing takes. Nothing here may start a thread or touch a GPU before the fork.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import runpy
import sys

from ..runtime.hosting.seeds import reseed

_THREADS = "/proc/self/task"
_TORCH_ONLY = "ZOO_SPARK_SERVING_PRELOAD_TORCH_ONLY"
_ARROW_MODULES = (
    "pyarrow.parquet",
    "pandas",
    "pyspark.worker",
    "zoo_spark_serving.spark.parquet.direct",
    "zoo_spark_serving.spark.bindings.packing.unpacking",
    "zoo_spark_serving.models.kinds.torch.module",
)


def preload() -> None:
    _import("torch")
    if _TORCH_ONLY in os.environ or not os.path.isdir(_THREADS):
        return
    # The one thread that importing pyarrow starts. It serves an allocator that Arrow does not use by default.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    threads = len(os.listdir(_THREADS))
    _import(*_ARROW_MODULES)
    if len(os.listdir(_THREADS)) > threads:  # an import cannot be taken back, so start again without them
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _TORCH_ONLY: "1"})


def _import(*modules: str) -> None:
    for module in modules:
        # The JVM reads the daemon's port from standard output. A worker that needs a broken library says so.
        with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Exception):
            importlib.import_module(module)


if __name__ == "__main__":
    preload()
    daemon = os.getpid()
    os.register_at_fork(after_in_child=lambda: reseed() if os.getppid() == daemon else None)
    gc.freeze()
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
