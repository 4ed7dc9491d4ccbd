"""Spark's worker daemon with the libraries already imported: ``spark.python.daemon.module``.

Spark drops a worker after ``show()``, an error or a minute's rest. A new one is forked from the daemon, and so
skips the seconds that importing takes. The daemon imports torch only once one of its workers does.
Nothing here may start a thread or touch a GPU before the fork.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import runpy
import signal
import sys
from typing import Any

from ..sandbox.surroundings import reseed

_THREADS = "/proc/self/task"
_NUMPY_ONLY = "ZOO_SPARK_SERVING_PRELOAD_NUMPY_ONLY"
"""The daemon sets this environment variable when it restarts itself because an import has started a thread."""
_ARROW_MODULES = ("pandas", "pyspark.worker", "zoo_spark_serving.spark.shortcuts")


def preload() -> None:
    _import("numpy")
    if _NUMPY_ONLY in os.environ or not os.path.isdir(_THREADS):
        return
    # Importing pyarrow would start a thread, for an allocator that Arrow does not use by default.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    threads = len(os.listdir(_THREADS))
    _import(*_ARROW_MODULES)
    if len(os.listdir(_THREADS)) > threads:  # An import cannot be undone, so restart with NumPy alone.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _NUMPY_ONLY: "1"})


def _import(*modules: str) -> None:
    for module in modules:
        # An import must not print to standard output, from which the JVM reads the daemon's port.
        # A failed import is ignored, since a worker that needs the library will report the error.
        with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Exception):
            importlib.import_module(module)


def _preload_torch(*_: Any) -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _import("torch")
    gc.freeze()


class _TorchWatch:
    """An import hook in a worker. It finds no module, but tells the daemon when torch is being imported."""

    def __init__(self, daemon: int) -> None:
        self._daemon = daemon

    def find_spec(self, name: str, *_: Any) -> None:
        # Many libraries look up "torch" itself only to see if it is installed.
        if name == "torch._C" and os.getppid() == self._daemon:
            os.kill(self._daemon, signal.SIGUSR1)


def _after_a_fork(daemon: int) -> None:
    if os.getppid() == daemon:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        sys.meta_path.insert(0, _TorchWatch(daemon))
        reseed()


if __name__ == "__main__":
    preload()
    daemon = os.getpid()
    signal.signal(signal.SIGUSR1, _preload_torch)
    os.register_at_fork(after_in_child=lambda: _after_a_fork(daemon))
    gc.freeze()
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
