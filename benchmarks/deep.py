"""Real models, where the model is the cost: ``python -m benchmarks.deep [resnet-jpegs|minilm]``.

The variable ``PHOTOS`` may name a folder of varied photographs, on which the share of kept labels says more.
"""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

import zoo_spark_serving as zs
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models.base import Package
from zoo_spark_serving.processing import Resize, chain
from zoo_spark_serving.processing.steps import parts_of
from zoo_spark_serving.scorer import planner_of

from . import datasets
from .baseline import baseline_udf, image_decoder, scored_by
from .harness import race, report, session, timed, with_best_batch
from .tabular import transformed

ROUNDS = 3
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
IMAGES, TEXTS = 128, 1500
_PHOTOS = os.environ.get("PHOTOS")


def text_decoder() -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def decode(batch: np.ndarray) -> list[np.ndarray]:
        tokens = tokenizer(list(batch), padding=True, truncation=True, max_length=256, return_tensors="np")
        return [tokens["input_ids"], tokens["attention_mask"], tokens["token_type_ids"]]

    return decode


def labels_kept(got: np.ndarray, expected: np.ndarray) -> str:
    return f"keeps {np.mean(got.argmax(axis=1) == expected.argmax(axis=1)):.1%} of the top labels"


def lowest_cosine(got: np.ndarray, expected: np.ndarray) -> str:
    lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(expected, axis=1)
    return f"has a lowest cosine of {((got * expected).sum(axis=1) / lengths).min():.5f}"


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    data: tuple[str, int, datasets.Maker]
    make_decoder: Any
    peer_batches: tuple[int, ...]
    tolerances: tuple[float, ...]
    accuracy: Any
    rounding: float = 1e-3
    """How far the float32 answers may be from the peer's."""


WORK = {
    "resnet-jpegs": Work(
        "ResNet-50, JPEGs",
        RESNET,
        ("photos", IMAGES, datasets.crops_of(_PHOTOS)) if _PHOTOS else ("jpegs", IMAGES, datasets.jpegs),
        image_decoder,
        (1, 4, 16),
        (0.05,),
        labels_kept,
        5e-2,  # A rare pixel of our resize differs from Pillow's by one level.
    ),
    "minilm": Work(
        "MiniLM",
        MINILM,
        ("texts", TEXTS, datasets.texts),
        text_decoder,
        (1, 2, 4, 32),
        (0.044,),
        lowest_cosine,
    ),
}


def compare(spark: Any, work: Work) -> list[dict[str, Any]]:
    path, package = datasets.parquet(*work.data), opener().open(f"hf://{work.model}")
    name, rows, maker = work.data
    few = datasets.parquet(name, rows // 4, maker)
    peer = with_best_batch(
        spark,
        lambda size: baseline_udf(spark, package.recipe.module, size, make_decoder=work.make_decoder),
        lambda udf: scored_by(udf, spark, few),
        work.peer_batches,
    )
    # The peer resizes with Pillow, so the Scorers start from the same pixels.
    steps = [
        Resize(**vars(each)) if isinstance(each, Resize) else each for each in parts_of(package.preprocess)
    ]
    raw = Package(package.recipe, preprocess=chain(steps))
    inexact = {f"tolerance={each}": zs.Scorer(raw, engine="auto", tolerance=each) for each in work.tolerances}
    scorers = {"engine=auto": zs.Scorer(raw, engine="auto"), **inexact}
    frames = {"predict_batch_udf": lambda: scored_by(peer, spark, path)}
    for label, scorer in scorers.items():
        frames[label] = functools.partial(transformed, scorer, spark, path)
        print(
            f"{label}: {timed(frames[label]):.0f} s to choose",
            planner_of(scorer).describe().engine,
            flush=True,
        )
    return race(
        spark, work.title, rows, frames, ROUNDS, work.rounding, inexact=dict.fromkeys(inexact, work.accuracy)
    )


def main(names: list[str]) -> None:
    for name in names or WORK:
        with session() as spark:
            report(f"deep-{name}", compare(spark, WORK[name]))


if __name__ == "__main__":
    main(sys.argv[1:])
