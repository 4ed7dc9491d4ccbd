"""PickleCache, the worker's cache, placement and overlap."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import zoo_spark_serving as zs
from tests.nets import mlp
from zoo_spark_serving.devices import placement
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.models.pickling import Pickled, map_file, unpickle
from zoo_spark_serving.models.pickling.content import is_digest, short_digest
from zoo_spark_serving.reading.base import InputColumns
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.cache import Cache
from zoo_spark_serving.scoring.pipeline import Pipeline


def test_a_pickle_keeps_tied_weights_views_and_odd_dtypes(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.register_buffer("column", torch.arange(12).reshape(3, 4)[:, 1])
    model.register_buffer("brain", torch.ones(3, dtype=torch.bfloat16))
    model.register_buffer("empty", torch.ones(0))
    parcel = Pickled(model, "the model")
    parcel.write(tmp_path / "parcel")
    for loaded in (unpickle(parcel.to_bytes()), unpickle(map_file(tmp_path / "parcel"))):
        assert loaded[0].weight is loaded[1].weight
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_the_digest_is_of_the_content():
    first, again, other = (Pickled(mlp(seed=seed), "the model").digest for seed in (0, 0, 1))
    assert first == again != other


def test_a_timestamp_is_a_name_and_no_digest_looks_like_one():
    assert not is_digest("202601311200")
    assert all(is_digest(short_digest(text)) for text in ("1" * 64, "1" * 20 + "f" * 44, "f" * 64))


@pytest.mark.long
def test_the_cache_loads_once_and_lets_go_of_old_versions():
    class Model:
        def __init__(self):
            self.cycle = self

    cache = Cache(max_entries=3, max_bytes=100, freeze=True)
    try:
        old = weakref.ref(cache.get("v1", Model, slot="stream"))
        assert cache.get("v1", Model, slot="stream") is old()
        cache.get("v2", Model, slot="stream")
        assert old() is None
        for key in "abc":
            cache.get(key, Model)
        assert len(cache) == 3
        cache.get("large", Model, nbytes=101)
        assert len(cache) == 1
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    ("device", "visible", "task_gpus", "expected"),
    [
        ("auto", "", None, "cuda:0"),
        ("auto", "", ["1"], "cuda:1"),
        ("cuda", "4,6", ["6"], "cuda:1"),
        ("cuda:1", "", None, "cuda:1"),
        ("cpu", "", ["1"], "cpu"),
    ],
)
def test_the_gpu_follows_the_tasks_allocation(monkeypatch, device, visible, task_gpus, expected):
    monkeypatch.setattr(placement, "_gpu_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert placement.place(device, 1, task_gpus).device == expected


def test_decoding_overlaps_the_model_and_changes_no_result():
    third_batch_decoded, overlapped = threading.Event(), []

    def preprocess(x):
        if (x == 20).any():
            third_batch_decoded.set()
        return 100 // x if x.all() else 1 / 0

    def model(x):
        if (x == 100 // 2).any():
            overlapped.append(third_batch_decoded.wait(10))
        return x

    scorer = zs.Scorer(model, inputs={"x": zs.TensorSpec("int64")}, preprocess=preprocess, batch_size=10)
    job = planner_of(scorer).plan(InputColumns("column", ("x",)))
    pipeline = Pipeline(job.plan, job.steps, job.load(Placement()), Placement())
    pipeline.decode_threads = 2
    batches = ([list(range(start, start + 10))] for start in range(0, 50, 10))
    got = [value for each in pipeline.score(batches) for value in each.results["prediction"].to_pylist()]
    assert got == [None, *(100 // n for n in range(1, 50))]
    assert overlapped == [True]


def test_tiny_sparse_rows_are_made_dense_a_few_at_a_time():
    row = '{"instances": [{"x": {"shape": [2000000], "data": [1.5], "indices": [[7]]}}]}'  # 8 MB when dense
    scorer = zs.Scorer(lambda x: x[:, 7], inputs={"x": zs.TensorSpec("float32", (None,))})
    tracemalloc.start()
    try:
        table = scorer.predict([row] * 200)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(table["prediction"], [1.5] * 200)
    assert peak < 100 * 2**20
