"""What Spark's settings do for throughput: ``python -m benchmarks.settings``.

Two JVMs with equal settings can differ by more than any of these, so all take turns in one. Spark reads them
anew for each task, and each gets workers of its own.
"""

from __future__ import annotations

import functools
from typing import Any

import zoo_spark_serving as zs
from zoo_spark_serving.spark.session import DAEMON

from . import datasets
from .harness import PLAIN_PATH, drain, interleaved, report, session, use_pool

ROUNDS, WARM_UPS = 15, 2
SETTINGS = {
    "defaults": None,
    "defaults, again": None,  # shows the noise
    "pipelined": ("spark.python.udf.pipelined.enabled", "true", "SPARK_PIPELINED_UDF=1"),
    "unix-socket": ("spark.python.unix.domain.socket.enabled", "true", "PYTHON_UNIX_DOMAIN_ENABLED=True"),
    "daemon": ("spark.python.daemon.module", DAEMON, "JE_ARROW_MALLOC_CONF=background_thread:false"),
    "4 MB batches": ("spark.sql.execution.arrow.maxBytesPerBatch", "4m", None),
}
"""Each setting, its value, and what then shows in a worker's environment."""


def under(spark: Any, name: str, work: Any) -> Any:
    use_pool(spark, name)
    if SETTINGS[name] is None:
        return work()
    key, value, _ = SETTINGS[name]
    core = spark.sparkContext._jsc.sc().conf()
    put, remove = (spark.conf.set, spark.conf.unset) if ".sql." in key else (core.set, core.remove)
    put(key, value)
    try:
        return work()
    finally:
        remove(key)


def check_that_they_take_effect(spark: Any) -> None:
    def environment(batches: Any) -> Any:
        import os

        import pyarrow as pa

        for _ in batches:
            yield pa.record_batch({"entry": [f"{name}={value}" for name, value in os.environ.items()]})

    signs = {name: setting[2] for name, setting in SETTINGS.items() if setting and setting[2]}
    for name in SETTINGS:
        rows = under(spark, name, lambda: spark.range(1).mapInArrow(environment, "entry string").collect())
        seen = {other for other, sign in signs.items() if (sign,) in rows}
        assert seen == {name} & signs.keys(), (name, seen)


def main() -> None:
    paths = {
        "128 floats": datasets.parquet("floats128", 200_000, datasets.floats(128)),
        "zoo-json": datasets.parquet("zoo-json", 120_000, datasets.payloads("zoo-json")),
    }
    scorer = zs.Scorer(datasets.mlp(128, 64, 10), example=[0.5] * 128)
    rows = {name: {"setting": name} for name in SETTINGS}
    with session(PLAIN_PATH) as spark:
        check_that_they_take_effect(spark)

        def score(path: str) -> None:
            drain(scorer.transform(spark.read.parquet(path), "x", keep=["id"]))

        for work, path in paths.items():
            runs = {
                name: functools.partial(under, spark, name, functools.partial(score, path))
                for name in SETTINGS
            }
            interleaved(runs, WARM_UPS)
            seconds = interleaved(runs, ROUNDS)
            for name, row in rows.items():
                row[work] = round(seconds["defaults"] / seconds[name], 2)
    report("settings", list(rows.values()))


if __name__ == "__main__":
    main()
