"""How fast JPEGs reach a model that takes no time: ``python -m benchmarks.feed [core|spark]``.

``core`` needs no Spark, and goes by CPU time. ``spark`` also sends the images through a device's shared process, for
which the CPU stands in.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch

import zoo_spark_serving as zs
from zoo_spark_serving.processing import CenterCrop, Normalize, Resize
from zoo_spark_serving.spark import task

from . import datasets
from .apart import in_own_process
from .baseline import MEAN, STD, baseline_udf, image_decoder, scored_by
from .harness import race, report, session, with_best_batch
from .tabular import transformed

ROUNDS, ON_ONE_CORE, ON_SPARK = 5, 800, 3000
STEPS = [Resize(256, "bicubic"), CenterCrop(224), Normalize(MEAN, STD)]
BY_HAND = {f"Pillow by hand, batches of {size}": size for size in (1, 4, 32)}
OURS = {"Scorer": None, "with a tolerance": 0.05}
_ONE_LEVEL = 1 / 255 / min(STD)


def idle_model() -> torch.nn.Module:
    """It gives 49 pixels of each channel, so that the contenders' answers can be compared."""
    return torch.nn.Sequential(torch.nn.AvgPool2d(1, 32), torch.nn.Flatten()).eval()


@contextlib.contextmanager
def on_one_core(contender: str) -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)
    files, model = pq.read_table(datasets.parquet("jpegs", ON_ONE_CORE, datasets.jpegs))["x"], idle_model()
    listed, decode, size = files.to_pylist(), image_decoder(), BY_HAND.get(contender)
    scorer = zs.Scorer(model, preprocess=STEPS, tolerance=OURS.get(contender))

    def answers() -> np.ndarray:
        if size is None:
            return scorer.predict(files)["prediction"].combine_chunks().flatten().to_numpy()
        batches = (decode(listed[start : start + size])[0] for start in range(0, len(listed), size))
        return np.concatenate([model(torch.from_numpy(batch)).numpy().ravel() for batch in batches])

    def seconds() -> float:
        started = time.process_time()
        answers()
        return time.process_time() - started

    yield {"answers": lambda: answers().tolist(), "seconds": seconds}


def core() -> list[dict[str, Any]]:
    datasets.parquet("jpegs", ON_ONE_CORE, datasets.jpegs)
    with contextlib.ExitStack() as stack:
        target = f"{__spec__.name}:on_one_core"
        calls = {name: stack.enter_context(in_own_process(target, name)) for name in (*BY_HAND, *OURS)}
        expected, *others = (call("answers") for call in calls.values())
        for got in others:
            np.testing.assert_allclose(got, expected, atol=2.01 * _ONE_LEVEL)
        turns = [{name: call("seconds") for name, call in calls.items()} for _ in range(ROUNDS)]
    rates = {name: ON_ONE_CORE / statistics.median(turn[name] for turn in turns) for name in calls}
    best = max(rates[name] for name in BY_HAND)
    return [
        {"contender": name, "JPEGs/s": round(rate), "ratio": round(rate / best, 2)}
        for name, rate in rates.items()
    ]


def on_spark() -> list[dict[str, Any]]:
    path, few = (datasets.parquet("jpegs", rows, datasets.jpegs) for rows in (ON_SPARK, ON_ONE_CORE))
    model = idle_model()
    plain, quick = (zs.Scorer(model, preprocess=STEPS, tolerance=each) for each in OURS.values())

    def shared(scorer: zs.Scorer) -> Any:
        with mock.patch.object(task, "SHARED_DEVICES", ("cpu",)):
            return transformed(scorer, spark, path)

    with session() as spark:
        peer = with_best_batch(
            spark,
            lambda size: baseline_udf(spark, model, size, make_decoder=image_decoder),
            lambda udf: scored_by(udf, spark, few),
            (1, 4, 32),
        )
        frames = {
            "predict_batch_udf": lambda: scored_by(peer, spark, path),
            "transform": lambda: transformed(plain, spark, path),
            "through the shared process": lambda: shared(plain),
            "with a tolerance": lambda: transformed(quick, spark, path),
            "with both": lambda: shared(quick),
        }
        return race(spark, "JPEGs", ON_SPARK, frames, 3, tolerance=2.01 * _ONE_LEVEL)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("core", "spark"):
        report(f"feed-{name}", {"core": core, "spark": on_spark}[name]())
