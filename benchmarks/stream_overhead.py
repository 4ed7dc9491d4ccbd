"""What scoring adds to a micro-batch of 200 rows: ``python -m benchmarks.stream_overhead``."""

from __future__ import annotations

import statistics
import tempfile
import time
from typing import Any

import numpy as np
from pyspark.sql import functions as F

import zoo_spark_serving as zs

from . import datasets
from .baseline import baseline_udf
from .harness import collected, predictions_by_id, report, session, use_pool

ROWS, ROUNDS, BATCHES, WARM_UP = 200, 3, 30, 5
NOTHING, BASELINE = "no UDF", "predict_batch_udf"


def with_features(numbers: Any) -> Any:
    features = "transform(sequence(1, 128), i -> CAST(sin(value + i) AS FLOAT)) AS x"
    return numbers.selectExpr("value AS id", features)


def batch_milliseconds(frame: Any) -> list[int]:
    with tempfile.TemporaryDirectory() as checkpoint:
        query = frame.writeStream.format("noop").option("checkpointLocation", checkpoint).start()
        while query.isActive and (query.lastProgress or {"batchId": 0})["batchId"] < WARM_UP + BATCHES:
            time.sleep(0.5)
        assert query.isActive, query.exception()
        query.stop()
        return [progress["durationMs"]["triggerExecution"] for progress in query.recentProgress[WARM_UP:]]


def main() -> None:
    model = datasets.mlp(128, 64, 10)
    with session({"spark.log.level": "OFF"}) as spark:
        peer, scorer = baseline_udf(spark, model, 4096, [128]), zs.Scorer(model, example=[0.5] * 128)
        contenders = {
            NOTHING: lambda frame: frame,
            BASELINE: lambda frame: frame.select("id", peer("x").alias("prediction")),
            "transform": lambda frame: scorer.transform(frame, "x", keep=["id"]),
        }

        def built(name: str, numbers: Any) -> Any:
            use_pool(spark, name)
            return contenders[name](with_features(numbers))

        sample = spark.range(ROWS).select(F.col("id").alias("value"))
        theirs, ours = (predictions_by_id(collected(built(name, sample))) for name in (BASELINE, "transform"))
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        stream = (
            spark.readStream.format("rate-micro-batch").options(rowsPerBatch=ROWS, numPartitions=2).load()
        )
        times: dict[str, list[int]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name in contenders:
                times[name] += batch_milliseconds(built(name, stream))
    median = {name: statistics.median(values) for name, values in times.items()}
    added = {name: value - median[NOTHING] for name, value in median.items()}
    rows = [
        {"query": name, "ms a batch": median[name], "ms added": ms, "ratio": round(ms / added[BASELINE], 2)}
        for name, ms in added.items()
    ]
    report("stream-overhead", rows)


if __name__ == "__main__":
    main()
