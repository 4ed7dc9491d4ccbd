"""Small models, where moving and decoding the data is the cost: ``python -m benchmarks.tabular [WORK ...]``.

Each work runs twice: on enough rows to show the cost per row, and as a short job, where starting it counts too.
"""

from __future__ import annotations

import sys
from typing import Any

import zoo_spark_serving as zs

from . import datasets
from .baseline import baseline_udf, scored_by, zoo_arrow_decoder, zoo_json_decoder
from .harness import drain, race, report, session, use_pool

ROUNDS = 5
BASELINE = "predict_batch_udf"


def transformed(scorer: zs.Scorer, spark: Any, path: str) -> Any:
    return scorer.transform(spark.read.parquet(path), "x", keep=["id"])


def ceiling(spark: Any, path: str) -> dict[str, Any]:
    """The most that ``transform`` could reach: Spark sends the column to Python, which only returns the ids."""

    def run() -> None:
        use_pool(spark, "ceiling")
        drain(
            spark.read.parquet(path).mapInArrow(
                lambda batches: (b.select(["id"]) for b in batches), "id long"
            )
        )

    return {"Spark alone, no scoring": run}


def tensors(spark: Any, rows: int) -> list[dict[str, Any]]:
    path, model = datasets.parquet("floats128", rows, datasets.floats(128)), datasets.mlp(128, 64, 10)
    peer, scorer = baseline_udf(spark, model, 4096, [128]), zs.Scorer(model, example=[0.5] * 128)
    udf = scorer.udf()
    frames = {
        BASELINE: lambda: scored_by(peer, spark, path),
        "transform": lambda: transformed(scorer, spark, path),
        "score_parquet": lambda: scorer.score_parquet(spark, path, "x", keep=["id"]),
        "udf": lambda: spark.read.parquet(path).select("id", udf("x").alias("s")).select("id", "s.*"),
    }
    return race(spark, "128 floats", rows, frames, ROUNDS, others=ceiling(spark, path))


def wide(spark: Any, rows: int) -> list[dict[str, Any]]:
    path, model = datasets.parquet("floats16", rows, datasets.floats(16)), datasets.mlp(16, 64, 768)
    peer, scorer = baseline_udf(spark, model, 4096, [16]), zs.Scorer(model, example=[0.5] * 16)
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
        baseline_udf(spark, model, 4096, make_decoder=make_decoder),
        zs.Scorer(model, example=[0.5] * 128),
    )
    frames = {
        BASELINE: lambda: scored_by(peer, spark, clean),
        "transform": lambda: transformed(scorer, spark, clean),
        "transform, 1% bad": lambda: transformed(scorer, spark, spoilt),
        "score_parquet": lambda: scorer.score_parquet(spark, clean, "x", keep=["id"]),
    }
    return race(spark, format, rows, frames, ROUNDS, others=ceiling(spark, clean))


WORK = {
    "tensors": (tensors, 1_800_000, 600_000),
    "wide": (wide, 120_000, 40_000),
    "json": (lambda spark, rows: _payloads(spark, "zoo-json", zoo_json_decoder, rows), 600_000, 120_000),
    "arrow": (lambda spark, rows: _payloads(spark, "zoo-arrow", zoo_arrow_decoder, rows), 600_000, 120_000),
}


def main(names: list[str]) -> None:
    for name in names or WORK:
        work, *sizes = WORK[name]
        with session() as spark:
            full, short = (work(spark, rows) for rows in sizes)
        rows = [{**row, "short job": other["ratio"]} for row, other in zip(full, short, strict=True)]
        report(f"tabular-{name}", rows)


if __name__ == "__main__":
    main(sys.argv[1:])
