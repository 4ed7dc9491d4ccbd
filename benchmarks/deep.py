"""Real models, where the model is the cost: ``python -m benchmarks.deep [resnet-tensors|resnet-jpegs|minilm]``."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import zoo_spark_serving as zs
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models.base import Package, Placement
from zoo_spark_serving.models.pickling.pickled import Pickled, unpickle
from zoo_spark_serving.runtime.reading.columns import InputColumns
from zoo_spark_serving.scorer import planner_of

from . import datasets
from .baseline import baseline_udf, image_decoder, scored_by
from .harness import race, report, session

ROUNDS = 5
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
IMAGES, TEXTS = 128, 1500


def text_decoder() -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def decode(batch: np.ndarray) -> list[np.ndarray]:
        tokens = tokenizer(list(batch), padding=True, truncation=True, max_length=256, return_tensors="np")
        return [tokens["input_ids"], tokens["attention_mask"], tokens["token_type_ids"]]

    return decode


def image_tensors(rows: int, random: np.random.Generator) -> pa.Array:
    (batch,) = image_decoder()(datasets.jpegs(rows, random))
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * batch[0].size, batch.ravel())


class PlainProcesses:
    """The limit: the scorer's engine and steps in two processes, on data already in memory, with nothing checked."""

    def __init__(self, scorer: zs.Scorer, path: str, batch_size: int) -> None:
        job = planner_of(scorer).plan(InputColumns("column", ("x",)))
        pickled, files = (
            Pickled((job.recipe, job.steps), "the model").to_bytes(),
            sorted(Path(path).glob("*.parquet")),
        )
        context, self._pipes = multiprocessing.get_context("spawn"), []
        for half in (files[::2], files[1::2]):
            ours, theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs, pickled, half, batch_size), daemon=True).start()
            self._pipes.append(ours)

    def __call__(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for pipe in self._pipes:
            pipe.recv()


def _serve(pipe: Any, pickled: bytes, files: list[Path], batch_size: int) -> None:
    recipe, steps = unpickle(pickled)
    predict, name = recipe.load(Placement(threads=1)), next(iter(recipe.input_names))
    column = pq.read_table(files)["x"].combine_chunks()
    if pa.types.is_list(column.type):
        rows, prepare = column.flatten().to_numpy().reshape(-1, 3, 224, 224), lambda batch: {name: batch}
    elif pa.types.is_string(column.type):
        rows, prepare = np.array(sorted(column.to_pylist(), key=len), object), steps.preprocess
    else:
        decode = image_decoder()
        rows, prepare = column.to_pylist(), lambda batch: {name: decode(batch)[0]}
    with contextlib.suppress(EOFError):  # the race is over
        while pipe.recv() is None:
            for start in range(0, len(rows), batch_size):
                predict(prepare(rows[start : start + batch_size]))
            pipe.send(None)


def _race(
    spark: Any, work: str, path: str, rows: int, peer: Any, scorer: zs.Scorer, batch: int
) -> list[dict]:
    frames = {
        "predict_batch_udf": lambda: scored_by(peer, spark, path),
        "transform": lambda: scorer.transform(spark.read.parquet(path), "x", keep=["id"]),
        "score_parquet": lambda: scorer.score_parquet(spark, path, "x", keep=["id"]),
    }
    plain = {"two plain processes": PlainProcesses(scorer, path, batch)}
    print(work, planner_of(scorer).describe().engine, flush=True)
    return race(spark, work, rows, frames, ROUNDS, tolerance=1e-3, others=plain)


def resnet(spark: Any, source: str) -> list[dict[str, Any]]:
    package = opener().open(f"hf://{RESNET}")
    module = package.recipe.module
    if source == "tensors":
        path = datasets.parquet("image-tensors", IMAGES, image_tensors)
        peer = baseline_udf(spark, module, 32, shape=[3, 224, 224])
        scorer = zs.Scorer(module, inputs={"x": zs.TensorSpec("float32", (3, 224, 224))}, engine="auto")
    else:
        path = datasets.parquet("jpegs", IMAGES, datasets.jpegs)
        peer = baseline_udf(spark, module, 32, make_decoder=image_decoder)
        scorer = zs.Scorer(Package(package.recipe, preprocess=package.preprocess), engine="auto")
    return _race(spark, f"ResNet-50, {source}", path, IMAGES, peer, scorer, batch=4)


def minilm(spark: Any) -> list[dict[str, Any]]:
    path, package = datasets.parquet("texts", TEXTS, datasets.texts), opener().open(f"hf://{MINILM}")
    peer = baseline_udf(spark, package.recipe.module, 32, make_decoder=text_decoder)
    return _race(spark, "MiniLM", path, TEXTS, peer, zs.Scorer(package, engine="auto"), batch=16)


WORK = {
    "resnet-tensors": lambda spark: resnet(spark, "tensors"),
    "resnet-jpegs": lambda spark: resnet(spark, "JPEGs"),
    "minilm": minilm,
}


def main(names: list[str]) -> None:
    for name in names or WORK:
        # Spark's default of 4,096 rows per read would hold 2.4 GB of image tensors.
        with session(
            {"spark.sql.parquet.columnarReaderBatchSize": "32"} if "tensors" in name else {}
        ) as spark:
            report(f"deep-{name}", WORK[name](spark))


if __name__ == "__main__":
    main(sys.argv[1:])
