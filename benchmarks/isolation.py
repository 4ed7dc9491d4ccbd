"""The cost of a supervised process: ``python -m benchmarks.isolation [kafka|mlp|minilm|resnet|deadly-rows]``."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models.base import Package

from . import datasets
from .deep import IMAGES, MINILM, RESNET, TEXTS
from .harness import PLAIN_PATH, drain, race, report, session, timed
from .stream_jobs import OURS, bench

ROUNDS, TIMEOUT = 5, 1.0
ROWS, DEADLY_ROWS = 100_000, 10
MESSAGES, MAX_BATCH, DEADLY_MESSAGE = 10_000, 1000, 5678
CRASH, HANG = -1.0, -2.0


def _overhead(work: str, model: Any, path: str, rows: int, rounds: int) -> list[dict]:
    def frame(scorer: zs.Scorer) -> Any:
        return scorer.transform(spark.read.parquet(path), "x", keep=["id"])

    scorers = {f"isolate={isolate}": zs.Scorer(model, isolate=isolate) for isolate in (False, True)}
    with session(PLAIN_PATH) as spark:
        frames = {name: functools.partial(frame, scorer) for name, scorer in scorers.items()}
        return race(spark, work, rows, frames, rounds, tolerance=1e-3)


def mlp() -> list[dict]:
    path = datasets.parquet("floats128", rows := 1_800_000, datasets.floats(128))
    return _overhead("MLP", datasets.mlp(128, 64, 10), path, rows, ROUNDS)


def minilm() -> list[dict]:
    path = datasets.parquet("texts", TEXTS, datasets.texts)
    return _overhead("MiniLM", f"hf://{MINILM}", path, TEXTS, 2 * ROUNDS + 1)


def resnet() -> list[dict]:
    path = datasets.parquet("jpegs", IMAGES, datasets.jpegs)
    package = opener().open(f"hf://{RESNET}")
    model = Package(package.recipe, preprocess=package.preprocess)  # logits, and no labels
    return _overhead("ResNet-50", model, path, IMAGES, ROUNDS + 2)


def _deadly_scorer(**options: Any) -> zs.Scorer:
    """The MLP, behind a step that crashes or hangs in native code on a row that starts with CRASH or HANG."""

    def strike(x: np.ndarray) -> np.ndarray:
        if CRASH in x[:, 0]:
            ctypes.string_at(0)
        if HANG in x[:, 0]:
            ctypes.PyDLL(None).sleep(3600)
        return x

    return zs.Scorer(datasets.mlp(128, 64, 10), preprocess=strike, example=[0.5] * 128, **options)


def deadly_rows() -> list[dict]:
    chosen = np.random.default_rng(0).choice(ROWS, 2 * DEADLY_ROWS, replace=False).tolist()
    crashes, hangs = chosen[:DEADLY_ROWS], chosen[DEADLY_ROWS:]
    cases = {"none": ([], []), "crash": (crashes, []), "hang": ([], hangs), "both": (crashes, hangs)}
    path, scorer = datasets.parquet("floats128", ROWS, datasets.floats(128)), _deadly_scorer(timeout=TIMEOUT)

    def scored(crashing: list[int], hanging: list[int]) -> Any:
        first = F.when(F.col("id").isin(crashing), CRASH).when(F.col("id").isin(hanging), HANG)
        x = F.concat(F.array(first.otherwise(F.col("x")[0]).cast("float")), F.slice("x", 2, 127))
        # One task, so that what one row costs is not hidden behind another's.
        return scorer.transform(spark.read.parquet(path).coalesce(1).withColumn("x", x), "x", keep=["id"])

    with session(PLAIN_PATH) as spark:
        clean, got = (scored(*cases[name]).toArrow().sort_by("id") for name in ("none", "both"))
        failed = {at: error["stage"] for at, error in enumerate(got["error"].to_pylist()) if error}
        assert failed == dict.fromkeys(crashes, "crash") | dict.fromkeys(hangs, "timeout"), failed
        others = np.delete(np.arange(ROWS), chosen)
        np.testing.assert_allclose(
            *(each["prediction"].take(others).to_pylist() for each in (got, clean)), atol=1e-5
        )
        seconds = {name: timed(lambda rows=rows: drain(scored(*rows))) for name, rows in cases.items()}
    return [
        {
            "deadly rows": name,
            "seconds": round(took, 1),
            "lost for each": round((took - seconds["none"]) / max(sum(map(len, cases[name])), 1), 2),
        }
        for name, took in seconds.items()
    ]


def kafka() -> list[dict]:
    """Under "auto" the first try of the task dies, and what it had sent by then is sent again."""
    found = []
    with bench(master="local[2,4]") as rig:
        for isolate, is_deadly in [
            (False, False),
            ("auto", False),
            ("auto", True),
            (True, False),
            (True, True),
        ]:
            source, answers, rig.scorer = rig.topic(), rig.topic(), _deadly_scorer(isolate=isolate)
            for number in range(MESSAGES):
                row = [CRASH if is_deadly and number == DEADLY_MESSAGE else 0.5] * 128
                rig.producer.produce(source, orjson.dumps({"instances": [row]}), str(number))
            rig.producer.flush()
            serve = functools.partial(rig.start, OURS, source, answers, MAX_BATCH, until_caught_up=True)
            seconds = timed(lambda: serve().awaitTermination())  # noqa: B023
            good, dead = _keys(rig, answers), _keys(rig, rig.dead_letters)
            assert set(dead) == ({DEADLY_MESSAGE} if is_deadly else set())
            assert set(good) == set(range(MESSAGES)) - set(dead)
            counts = {"dead letters": len(dead), "duplicates": len(good) + len(dead) - MESSAGES}
            found.append(
                {"isolate": str(isolate), "deadly": int(is_deadly), **counts, "seconds": round(seconds, 1)}
            )
    return found[1:]  # the first only warms up the JVM


def _keys(rig: Any, topic: str) -> list[int]:
    keys: list[int] = []
    with rig.consumer(topic) as consumer:
        while messages := consumer.consume(MESSAGES, 3):
            keys += [int(message.key()) for message in messages]
    return keys


WORK: dict[str, Callable[[], list[dict]]] = {
    "kafka": kafka,  # It comes first, since a JVM that has started cannot be given Kafka's connector.
    "mlp": mlp,
    "minilm": minilm,
    "resnet": resnet,
    "deadly-rows": deadly_rows,
}

if __name__ == "__main__":
    for name in sorted(sys.argv[1:] or WORK, key=list(WORK).index):
        report(f"isolation-{name}", WORK[name]())
