"""Seconds until the first row, from making the Scorer or UDF: ``python -m benchmarks.first_row``.

Each sample has a new JVM. ``first()`` makes Spark drop the worker, so the calls after it time a reload.
"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import zoo_spark_serving as zs
from zoo_spark_serving.spark.session import DAEMON

from . import datasets
from .apart import in_own_process
from .baseline import baseline_udf, scored_by
from .harness import report, session, timed

SAMPLES, RELOADS = 3, 3
PEER, OURS, PRELOADED = CONTENDERS = "predict_batch_udf", "transform", "transform, with the daemon"


@contextlib.contextmanager
def first_rows(contender: str) -> Iterator[dict[str, Any]]:
    path, model = datasets.parquet("floats128", 200_000, datasets.floats(128)), datasets.mlp(128, 64, 10)
    with session({"spark.python.daemon.module": DAEMON} if contender == PRELOADED else {}) as spark:
        spark.read.parquet(path).first()  # the JVM's own start is the same for all
        made: list[Any] = []

        def first() -> None:
            if not made:
                made.append(
                    baseline_udf(spark, model, 4096, [128]) if contender == PEER else zs.Scorer(model)
                )
            if contender == PEER:
                scored_by(made[0], spark, path).first()
            else:
                made[0].transform(spark.read.parquet(path), "x").select("id", "prediction").first()

        yield {"first": lambda: timed(first)}


def sample(contender: str) -> tuple[float, float]:
    with in_own_process(f"{__spec__.name}:first_rows", contender) as call:
        return call("first"), statistics.median(call("first") for _ in range(RELOADS))


def main() -> None:
    turns = [{name: sample(name) for name in CONTENDERS} for _ in range(SAMPLES)]
    rows = [
        {
            "contender": name,
            "first row, s": round(statistics.median(turn[name][0] for turn in turns), 1),
            "after a dropped worker, s": round(statistics.median(turn[name][1] for turn in turns), 1),
        }
        for name in CONTENDERS
    ]
    report("first-row", rows)


if __name__ == "__main__":
    main()
