"""MLflow, Ray Data and Daft on the same two cores: ``python -m benchmarks.peers [tensors|images]``.

Ray and Daft are for this benchmark only; ``make bench-peers`` installs them apart. They cannot share a process
with Spark, so each contender has its own. A first run checks that all agree, and then they take turns.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from . import datasets
from .apart import in_own_process
from .baseline import baseline_udf, scored_by
from .harness import ARTIFACTS, collected, drain, interleaved, predictions_by_id, report, session
from .tabular import transformed

ROUNDS = 3
ROWS = {"tensors": 1_800_000, "images": 128}
PEERS_LIB = ARTIFACTS / "peers-lib"
PRIVATE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
}

Run = Callable[[str, bool], Any]
"""Scores a folder. Asked to keep the results, it returns a table of ``id`` and ``prediction``."""

_loaded: list[Eager] = []


@dataclass
class Work:
    path: str
    few_rows: str
    width: int
    module: Any
    batch_size: int
    make_decoder: Any = None
    package: Any = None


def work_named(name: str) -> Work:
    data = ("floats128", datasets.floats(128)) if name == "tensors" else ("jpegs", datasets.jpegs)
    paths = [datasets.parquet(data[0], rows, data[1]) for rows in (ROWS[name], 8)]
    if name == "tensors":
        return Work(*paths, 10, datasets.mlp(128, 64, 10), 4096)
    from zoo_spark_serving.composition.member import opener

    from .baseline import image_decoder
    from .deep import RESNET

    package = opener().open(f"hf://{RESNET}")
    # On one thread small batches are the fastest for eager torch.
    return Work(*paths, 1000, package.recipe.module, 4, image_decoder, package)


class Eager:
    """The model as Ray's and Daft's documentation have it: a class that loads once and takes batches."""

    def __init__(self, module: Any, make_decoder: Any) -> None:
        torch.set_num_threads(1)
        self.module, self.decode = module, make_decoder and make_decoder()

    def predict(self, column: Any) -> np.ndarray:
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        batch = (
            self.decode(column.to_pylist())[0]
            if self.decode
            else column.flatten().to_numpy().reshape(len(column), -1)
        )
        with torch.inference_mode():
            return self.module(torch.tensor(batch)).numpy()

    def __call__(self, table: pa.Table) -> pa.Table:
        return pa.table({"id": table["id"], "prediction": _as_lists(self.predict(table["x"]))})


def _as_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


@contextlib.contextmanager
def _on_spark(make: Callable[[Any], Callable[[str], Any]]) -> Iterator[Run]:
    with session() as spark:
        frame = make(spark)
        yield lambda path, keep: (collected if keep else drain)(frame(path))


def ours(work: Work) -> Any:
    import zoo_spark_serving as zs

    options = {"preprocess": work.package.preprocess} if work.package else {"example": [0.5] * 128}
    scorer = zs.Scorer(work.module, **options)
    return _on_spark(lambda spark: functools.partial(transformed, scorer, spark))


def batch_udf(work: Work) -> Any:
    def make(spark: Any) -> Callable[[str], Any]:
        shape = None if work.make_decoder else [128]
        udf = baseline_udf(spark, work.module, work.batch_size, shape, work.make_decoder)
        return functools.partial(scored_by, udf, spark)

    return _on_spark(make)


def mlflow_udf(work: Work) -> Any:
    import mlflow.pyfunc

    module, make_decoder, size = work.module, work.make_decoder, work.batch_size

    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            values, decode = model_input.iloc[:, 0].to_numpy(), make_decoder and make_decoder()
            parts = (values[start : start + size] for start in range(0, len(values), size))
            with torch.inference_mode():
                batches = (decode(part)[0] if decode else np.stack(part) for part in parts)
                return torch.cat([module(torch.from_numpy(batch)) for batch in batches]).numpy()

    def make(spark: Any) -> Callable[[str], Any]:
        folder = Path(os.environ["TMPDIR"], "model")
        mlflow.pyfunc.save_model(folder, python_model=Model(), pip_requirements=[])
        udf = mlflow.pyfunc.spark_udf(spark, str(folder), "array<float>", env_manager="local")
        return functools.partial(scored_by, udf, spark)

    return _on_spark(make)


def _score_on_ray(reference: list[Any], table: pa.Table) -> pa.Table:
    import ray

    if not _loaded:
        _loaded.append(ray.get(reference[0]))
    return _loaded[0](table)


def _score_on_daft(column: Any) -> pa.Array:
    torch.set_num_threads(1)
    return _as_lists(_loaded[0].predict(column.to_arrow()))


@contextlib.contextmanager
def ray_data(work: Work) -> Iterator[Run]:
    import ray

    # Without this file, Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
    os.environ["HOME"] = os.environ["TMPDIR"]
    Path(os.environ["HOME"], "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=2**31)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.use_datasource_v2 = False  # the older Parquet reader is nearly twice as fast here
    model = ray.put(Eager(work.module, work.make_decoder))

    # Tasks, not an actor pool: two actors would leave no core to read, and would start anew for every run.
    score = functools.partial(_score_on_ray, [model])

    def run(path: str, keep: bool) -> Any:
        data = ray.data.read_parquet(path, file_extensions=["parquet"], override_num_blocks=datasets.FILES)
        done = data.map_batches(
            score, batch_size=work.batch_size, batch_format="pyarrow", zero_copy_batch=True
        )
        blocks = done.materialize().to_arrow_refs()
        return pa.concat_tables(ray.get(blocks)) if keep else None

    try:
        yield run
    finally:
        ray.shutdown()


@contextlib.contextmanager
def daft_native(work: Work) -> Iterator[Run]:
    import daft

    # Two threads of one process: torch releases the GIL, and no model is loaded twice.
    _loaded.append(Eager(work.module, work.make_decoder))
    type = daft.DataType.fixed_size_list(daft.DataType.float32(), work.width)

    @daft.func.batch(return_dtype=type, batch_size=work.batch_size)
    def score(column: Any) -> Any:
        return _score_on_daft(column)

    def run(path: str, keep: bool) -> Any:
        done = daft.read_parquet(f"{path}/*.parquet").select("id", score(daft.col("x")).alias("prediction"))
        return done.collect().to_arrow() if keep else done.collect()

    yield run


CONTENDERS = {
    "predict_batch_udf": batch_udf,
    "transform": ours,
    "MLflow spark_udf": mlflow_udf,
    "Ray Data": ray_data,
    "Daft": daft_native,
}


@contextlib.contextmanager
def runs_of(name: str, contender: str) -> Iterator[dict[str, Any]]:
    work = work_named(name)
    with CONTENDERS[contender](work) as run:

        def save() -> str:
            np.save(
                file := f"{os.environ['TMPDIR']}/predictions.npy", predictions_by_id(run(work.path, True))
            )
            return file

        def discard(path: str) -> None:
            run(path, False)

        yield {"save": save, "wake": lambda: discard(work.few_rows), "run": lambda: discard(work.path)}


def _started(name: str, contender: str) -> Any:
    library = {"PYTHONPATH": str(PEERS_LIB)} if contender in ("Ray Data", "Daft") else {}
    return in_own_process(f"{__spec__.name}:runs_of", name, contender, environment={**PRIVATE, **library})


def compare(name: str) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        calls = {contender: stack.enter_context(_started(name, contender)) for contender in CONTENDERS}
        expected, *others = (np.load(call("save")) for call in calls.values())
        for got in others:
            # A rare pixel of our resize differs from Pillow's by one level.
            np.testing.assert_allclose(got, expected, atol=5e-2 if name == "images" else 1e-3)
        runs = {contender: functools.partial(call, "run") for contender, call in calls.items()}
        seconds = interleaved(runs, ROUNDS, wake=lambda contender: calls[contender]("wake"))
    return [
        {
            "work": name,
            "contender": contender,
            "rows/s": round(ROWS[name] / took, 1),
            "ratio": round(seconds["predict_batch_udf"] / took, 2),
        }
        for contender, took in seconds.items()
    ]


def main(names: list[str]) -> None:
    for name in names or ROWS:
        report(f"peers-{name}", compare(name))


if __name__ == "__main__":
    main(sys.argv[1:])
