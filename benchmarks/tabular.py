"""Small models, where moving and decoding the data is the cost: ``python -m benchmarks.tabular [WORK ...]``."""

from __future__ import annotations

import sys
from typing import Any

from pyspark.sql import functions as F

import zoo_spark_serving as zs

from . import datasets
from .baseline import baseline_udf, scored_by, zoo_arrow_decoder, zoo_json_decoder
from .harness import drain, race, report, session, with_best_batch

ROUNDS = 3
BASELINE, KEPT = "predict_batch_udf", "transform, keep"
PEER_BATCHES = 1024, 4096, 10_000
"""The last is all the rows that Spark sends at once."""


def transformed(scorer: zs.Scorer, spark: Any, path: str, input: Any = "x") -> Any:
    """The two lines as the README has them."""
    return scorer.transform(spark.read.parquet(path), input).select("id", "prediction")


def kept(scorer: zs.Scorer, spark: Any, path: str, input: Any = "x") -> Any:
    return scorer.transform(spark.read.parquet(path), input, keep=["id"])


def tuned_peer(spark: Any, model: Any, path: str, *inputs: Any, **options: Any) -> Any:
    def score(udf: Any) -> Any:
        return spark.read.parquet(f"{path}/part-00[01].parquet").select("id", udf(*inputs or ["x"]))

    return with_best_batch(
        spark, lambda size: baseline_udf(spark, model, size, **options), score, PEER_BATCHES
    )


def tensors(spark: Any, rows: int) -> list[dict[str, Any]]:
    path, model = datasets.parquet("floats128", rows, datasets.floats(128)), datasets.mlp(128, 64, 10)
    peer, scorer = tuned_peer(spark, model, path, shape=[128]), zs.Scorer(model, example=[0.5] * 128)
    udf = scorer.udf()
    frames = {
        BASELINE: lambda: scored_by(peer, spark, path),
        "transform": lambda: transformed(scorer, spark, path),
        KEPT: lambda: kept(scorer, spark, path),
        "score_parquet": lambda: scorer.score_parquet(spark, path, "x").select("id", "prediction"),
        "udf": lambda: spark.read.parquet(path).select("id", udf("x")["prediction"].alias("prediction")),
    }
    return race(
        spark,
        "128 floats",
        rows,
        frames,
        ROUNDS,
        others={"the scan alone": lambda: drain(spark.read.parquet(path))},
    )


def columns(spark: Any, rows: int) -> list[dict[str, Any]]:
    names, model = [f"x{number}" for number in range(32)], datasets.mlp(32, 64, 10)
    path, scorer = (
        datasets.parquet("doubles32", rows, datasets.scalars(names)),
        zs.Scorer(model, example=[0.5] * 32),
    )
    features = [F.col(name).cast("float") for name in names]
    peer = tuned_peer(spark, model, path, *features, columns=len(names))
    frames = {
        BASELINE: lambda: spark.read.parquet(path).select("id", peer(*features).alias("prediction")),
        "transform": lambda: transformed(scorer, spark, path, names),
        KEPT: lambda: kept(scorer, spark, path, names),
    }
    return race(spark, "32 columns", rows, frames, ROUNDS)


def wide(spark: Any, rows: int) -> list[dict[str, Any]]:
    path, model = datasets.parquet("floats16", rows, datasets.floats(16)), datasets.mlp(16, 64, 768)
    peer, scorer = tuned_peer(spark, model, path, shape=[16]), zs.Scorer(model, example=[0.5] * 16)
    frames = {
        BASELINE: lambda: scored_by(peer, spark, path),
        "transform": lambda: transformed(scorer, spark, path),
    }
    return race(spark, "768 floats out", rows, frames, ROUNDS)


def _payloads(spark: Any, format: str, make_decoder: Any, rows: int) -> list[dict[str, Any]]:
    clean = datasets.parquet(format, rows, datasets.payloads(format))
    spoilt = datasets.parquet(f"{format}-spoilt", rows, datasets.payloads(format, spoilt=True))
    model = datasets.mlp(128, 64, 10)
    peer, scorer = (
        tuned_peer(spark, model, clean, make_decoder=make_decoder),
        zs.Scorer(model, example=[0.5] * 128),
    )
    frames = {
        BASELINE: lambda: scored_by(peer, spark, clean),
        "transform": lambda: transformed(scorer, spark, clean),
        "transform, 1% bad": lambda: transformed(scorer, spark, spoilt),
        KEPT: lambda: kept(scorer, spark, clean),
    }
    return race(spark, format, rows, frames, ROUNDS)


WORK = {
    "tensors": (tensors, 1_800_000),
    "columns": (columns, 1_800_000),
    "wide": (wide, 120_000),
    "json": (lambda spark, rows: _payloads(spark, "zoo-json", zoo_json_decoder, rows), 600_000),
    "arrow": (lambda spark, rows: _payloads(spark, "zoo-arrow", zoo_arrow_decoder, rows), 600_000),
}


def main(names: list[str]) -> None:
    for name in names or WORK:
        work, rows = WORK[name]
        with session() as spark:
            report(f"tabular-{name}", work(spark, rows))


if __name__ == "__main__":
    main(sys.argv[1:])
