"""The preloading daemon, which the shared session uses, and the choice of it for our own sessions."""

import os
import subprocess
import sys

import pytest
from pyspark import SparkConf

from zoo_spark_serving.spark.session import DAEMON, tune

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the daemon is chosen on Linux only")
KEY = "spark.python.daemon.module"

PRELOAD = """
import os, sys
from zoo_spark_serving.spark import daemon
daemon._ARROW_MODULES += tuple(sys.argv[1:])
daemon.preload()
print(len(os.listdir("/proc/self/task")), "torch" in sys.modules, "pandas" in sys.modules)
"""


@pytest.mark.long
def test_torch_is_preloaded_once_a_worker_needs_it_and_workers_draw_their_own_random_numbers(spark):
    def on_new_workers(function):
        """Spark drops a worker whose results are not read to their end."""
        rows = spark.sparkContext.parallelize(range(2), 2)
        return spark.sparkContext.runJob(rows, lambda _: [function()])

    def score_without_torch():
        import importlib.util

        import zoo_spark_serving as zs

        zs.Scorer(lambda x: x + 1).predict([1])
        return importlib.util.find_spec("torch") and "torch" in sys.modules

    def draw():
        import numpy as np

        return os.getpid(), np.random.random(), sys.modules["torch"].rand(1, dtype=float).item()

    spark.sparkContext.environment["POOL"] = "unused so far"
    try:
        assert on_new_workers(score_without_torch) == on_new_workers(score_without_torch) == [False, False]
        on_new_workers(lambda: __import__("torch").__name__)
        drawn = on_new_workers(draw)
    finally:
        del spark.sparkContext.environment["POOL"]
    assert all(first != second for first, second in zip(*drawn, strict=True))


@pytest.mark.long
@pytest.mark.parametrize(("extra", "expected"), [("missing", "1 False True"), ("threaded", "1 False False")])
def test_no_thread_is_running_at_the_fork(tmp_path, extra, expected):
    (tmp_path / "threaded.py").write_text(
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # as Spark sets it
    said = subprocess.check_output(
        [sys.executable, "-c", PRELOAD, extra], cwd=tmp_path, env=environment, text=True
    )
    assert said.strip() == expected


@pytest.mark.parametrize(
    ("given", "python", "expected"),
    [
        ({}, sys.executable, DAEMON),
        ({"spark.master": "local[2]", KEY: "mine"}, sys.executable, "mine"),
        ({"spark.master": "yarn"}, sys.executable, None),
        ({"spark.master": "local-cluster[1,1,1024]"}, sys.executable, None),
        ({}, "no-such-python", None),
        ({}, "false", None),
    ],
)
def test_it_is_chosen_only_where_it_is_sure_to_start(monkeypatch, given, python, expected):
    monkeypatch.setenv("PYSPARK_PYTHON", python)
    tune(conf := SparkConf(loadDefaults=False).setAll(list(given.items())))
    assert conf.get(KEY, None) == expected
