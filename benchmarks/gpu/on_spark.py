"""``transform`` beside ``predict_batch_udf`` on every core of this machine, with the card's memory and busy share."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import zoo_spark_serving as zs

from .. import datasets
from ..baseline import baseline_udf, image_decoder, scored_by
from ..harness import collected, drain, predictions_by_id, report, session, timed, use_pool, with_best_batch
from . import models
from .tasks import STEPS

_TOLERANCE, _ROUNDS = 0.02, 2


def measure(device: str, images: int | None) -> None:
    images, cores = images or (16 if device == "cpu" else 32_000), len(os.sched_getaffinity(0))
    sizes = (4,) if device == "cpu" else (64, 256)
    # Each core gets one task, and the peer's workers each hold a copy of the model on the card.
    settings = {"spark.master": f"local[{cores}]", "spark.driver.memory": "16g"}
    with session(settings) as spark, tempfile.TemporaryDirectory() as folder:
        module, path = models.resnet(), datasets.parquet("jpegs", images, datasets.jpegs, cores)
        make = functools.partial(baseline_udf, spark, _OnDevice(module, device), make_decoder=image_decoder)
        scorer = functools.partial(zs.Scorer, module, preprocess=STEPS, device=device, engine="torch")
        rows = _race(spark, "ResNet-50", path, images, make, sizes, scorer)
        encoder, path = (
            models.minilm(Path(folder)),
            datasets.parquet("texts", 10 * images, datasets.texts, cores),
        )
        scorer = functools.partial(zs.Scorer, encoder, device=device, engine="torch")
        rows += _race(
            spark, "MiniLM", path, 10 * images, functools.partial(_encoding, encoder, device), sizes, scorer
        )
    report("gpu-spark", rows)


class _OnDevice(torch.nn.Module):
    """The peer's model. On a GPU it runs in half precision and the channels-last layout."""

    def __init__(self, inner: torch.nn.Module, device: str) -> None:
        super().__init__()
        self.inner, self.device, self.is_there = inner, device, False

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if self.device == "cpu" else torch.float16
        if not self.is_there:
            self.inner, self.is_there = (
                self.inner.to(self.device, dtype, memory_format=torch.channels_last),
                True,
            )
        return self.inner(images.to(self.device).to(dtype, memory_format=torch.channels_last)).float().cpu()


def _encoding(path: str, device: str, size: int) -> Any:
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import ArrayType, FloatType

    def make() -> Callable[[np.ndarray], np.ndarray]:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(path, device=device)
        model = model if device == "cpu" else model.half()
        return lambda texts: model.encode(list(texts), batch_size=size).astype(np.float32)

    # encode sorts what it is given by length, so it gets many texts at once.
    return predict_batch_udf(make, return_type=ArrayType(FloatType()), batch_size=10_000)


def _race(
    spark: Any, work: str, path: str, count: int, make_peer: Any, sizes: tuple[int, ...], make_scorer: Any
) -> list[dict[str, Any]]:
    peer = with_best_batch(spark, make_peer, lambda udf: scored_by(udf, spark, path), sizes)
    scorers = {"transform": make_scorer(), f"tolerance={_TOLERANCE}": make_scorer(tolerance=_TOLERANCE)}
    frames = {
        name: lambda scorer=scorer: scorer.transform(spark.read.parquet(path), "x").select("id", "prediction")
        for name, scorer in scorers.items()
    } | {"predict_batch_udf": lambda: scored_by(peer, spark, path)}
    rows, expected = [], None
    for name, frame in frames.items():
        use_pool(spark, f"{work}: {name}")
        got = predictions_by_id(collected(frame()))
        expected = got if expected is None else expected
        error = (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        assert error < 2 * _TOLERANCE, f"{name} is off by {error}"
        with _watching_the_card() as card:
            seconds = statistics.median(timed(lambda frame=frame: drain(frame())) for _ in range(_ROUNDS))
        rows.append(
            {"work": work, "contender": name, "rows/s": round(count / seconds, 1), "error": f"{error:.1e}"}
            | card
        )
    return [row | {"ratio": round(row["rows/s"] / rows[-1]["rows/s"], 2)} for row in rows]


@contextlib.contextmanager
def _watching_the_card() -> Iterator[dict[str, Any]]:
    """Fills in the first card's mean busy share and its peak memory. That includes what earlier contenders hold."""
    figures: dict[str, Any] = {"card busy": "-", "card MB": "-"}
    if not shutil.which("nvidia-smi"):
        yield figures
        return
    query = "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(["nvidia-smi", "--id=0", *query, "--loop-ms=200"], stdout=log) as watcher:
            try:
                yield figures
            finally:
                watcher.terminate()
        log.seek(0)
        busy, megabytes = np.genfromtxt(log, delimiter=",", ndmin=2, invalid_raise=False).T
    figures |= {"card busy": f"{np.nanmean(busy):.0f}%", "card MB": int(np.nanmax(megabytes))}
