"""One model process for the tasks on a device. Threads stand in for tasks, and the CPU for the device."""

import math
import os
import socket
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

import zoo_spark_serving as zs
from tests.isolation import deadly
from tests.isolation.deadly import INPUTS, expected, outcomes, rows
from tests.models.packaging import encoded
from zoo_spark_serving.devices.joining import Joiner
from zoo_spark_serving.devices.sharing import shared_as
from zoo_spark_serving.models.base import Answer, Placement
from zoo_spark_serving.models.loaded import Batch
from zoo_spark_serving.processing import CenterCrop, Normalize, Tokenize
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.sandbox.channel import Channel
from zoo_spark_serving.sandbox.client import SandboxPool
from zoo_spark_serving.sandbox.launch import Executor
from zoo_spark_serving.sandbox.surroundings import Surroundings
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.shipped import ShippedModel
from zoo_spark_serving.scoring.supervisor import SupervisedJob, Supervisor, SupervisorState

DEVICE = f"stand-in {uuid.uuid4()}"


def run_tasks(model, *partitions, inputs=INPUTS, **options):
    """The rows of each, scored at the same time."""
    job = planner_of(zs.Scorer(model, inputs=inputs, **options)).plan(ONE_COLUMN)
    shipped = ShippedModel.pack(job.recipe, job.pickled(), job.steps, job.instance)
    work = SupervisedJob(
        job.plan, shipped, Placement("cpu", 1), Surroundings.here(), Executor.here(), shared_as(DEVICE)
    )

    def task(values):
        batches = ([pa.array(values[start : start + 10])] for start in range(0, len(values), 10))
        scores = Supervisor(work, SandboxPool(), SupervisorState.start(job.plan)).score(batches)
        return pa.Table.from_batches(
            [pa.RecordBatch.from_pydict(each.results, job.plan.schema) for each in scores]
        )

    with ThreadPoolExecutor(len(partitions)) as threads:
        return list(threads.map(task, partitions))


@pytest.fixture
def telling(tmp_path):
    """Slow enough for the other tasks' batches to queue up. It leaves a file where a batch has several tasks' rows."""

    def model(x):
        time.sleep(0.03)
        if x[:, 0].min() >= 1000 and len(set(x[:, 0] // 1000)) > 1:
            (tmp_path / "joined").touch()
        return {"x": x[:, 0], "model": np.full(len(x), os.getpid())}

    return model


PARTITIONS = [[[1000.0 * task + n, 1.0] for n in range(100)] for task in range(1, 5)]


@pytest.mark.long
def test_tasks_share_one_process_that_joins_their_batches_and_outlives_them(telling, tmp_path):
    answers = [outcomes(table) for table in run_tasks(telling, *PARTITIONS)]
    assert [[row["x"] for row in task] for task in answers] == [[x for x, _ in task] for task in PARTITIONS]
    assert (tmp_path / "joined").exists()
    (later,) = outcomes(*run_tasks(telling, [[1.0, 1.0]]))
    assert {row["model"] for task in answers for row in task} == {later["model"]} != {os.getpid()}


def test_each_task_preprocesses_in_a_process_of_its_own():
    tables = run_tasks(lambda x: x, *[rows(3, {})] * 3, preprocess=lambda x: np.full(len(x), os.getpid()))
    assert len({outcomes(table)[0] for table in tables}) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    "way", [deadly.BROKEN_GPU, deadly.NO_MEMORY, deadly.SEGFAULT, deadly.SLEEP, deadly.RAISE]
)
def test_one_tasks_deadly_row_costs_the_other_tasks_nothing(way):
    ways = [{25: way}, {}, {}]
    model = lambda x: time.sleep(0.005) or deadly.double(x)  # noqa: E731
    tables = run_tasks(model, *(rows(80, each) for each in ways), timeout=0.5)
    assert list(map(outcomes, tables)) == [expected(80, each) for each in ways]


def test_sys_exit_in_the_shared_process_costs_one_row():
    (table,) = run_tasks(lambda x: sys.exit(3) if 25 in x else x * 2, rows(40, {}))
    assert outcomes(table) == expected(40, {25: deadly.EXIT})


def test_a_joined_batch_that_does_not_fit_is_taken_apart():
    def small_device(x):
        time.sleep(0.01)
        if len(x) > 10:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return x * 2

    assert list(map(outcomes, run_tasks(small_device, *[rows(80, {})] * 3))) == [expected(80, {})] * 3


@pytest.mark.long
def test_a_batch_size_that_the_user_set_is_kept(telling, tmp_path):
    assert list(map(len, run_tasks(telling, *PARTITIONS, batch_size=10))) == [100] * 4
    assert not (tmp_path / "joined").exists()


class Summing(torch.nn.Module):
    """Answers with a sum of its input, slowly enough for other tasks' batches to queue up."""

    def forward(self, input_ids, attention_mask=None):
        x = input_ids
        time.sleep(0.02)
        values = x if attention_mask is None else (x * torch.arange(1, x.shape[1] + 1)) * attention_mask
        return values.flatten(1).double().sum(dim=1)


def test_images_cross_as_bytes_in_shared_memory_and_keep_their_rows():
    images = np.random.default_rng(0).integers(256, size=(3, 30, 160, 160, 3), dtype=np.uint8)
    steps, partitions = [CenterCrop(150), Normalize()], [list(map(encoded, each)) for each in images]
    tables = run_tasks(Summing(), *partitions, preprocess=steps, inputs=None, example=images[0, 0])
    wanted = images[:, :, 5:155, 5:155].sum(axis=(2, 3, 4)) / 255
    np.testing.assert_allclose(list(map(outcomes, tables)), wanted, rtol=1e-6)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_a_lent_array_takes_no_room_in_the_socket_and_the_memory_grows():
    sender, receiver = map(Channel, socket.socketpair())
    sender.socket.settimeout(5)  # Nobody reads meanwhile, so a send through the socket would block.
    for size in 20_000_001, 70_000, 50_000_000:
        arrays = [np.arange(size).astype(np.uint8), np.ones(3), np.arange(20_000.0)]
        sender.send(arrays, lend=True)
        for got, sent in zip(receiver.receive(), arrays, strict=True):
            assert got.flags.writeable and got.flags.aligned and np.array_equal(got, sent)


def test_the_texts_of_all_tasks_are_batched_by_their_tokens():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 1, "b": 2, "[PAD]": 7}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    step, random, shapes = Tokenize(tokenizer), np.random.default_rng(0), []
    tasks = [
        [" ".join(random.choice(["a", "b"], n)) for n in random.integers(1, most, 200)]
        for most in (9, 40, 900)
    ]
    batches = [Batch(step(np.array(texts, object))) for texts in tasks]

    def predict(batch):
        ids, mask = batch.tensors.values()
        shapes.append(ids.shape)
        assert ((ids == 7) == (mask == 0)).all()
        return Answer(pa.array([" ".join(" ab"[each] for each in row if each != 7) for row in ids]))

    joiner = Joiner(step)
    assert len(set(map(joiner.kind_of, batches))) == 1
    assert [answer.outputs.to_pylist() for answer in joiner.answers(batches, predict)] == tasks
    tokens = sum(len(text.split()) for texts in tasks for text in texts)
    assert max(map(math.prod, shapes)) <= 2**15 and sum(map(math.prod, shapes)) < 1.5 * tokens
    assert max(rows for rows, _ in shapes) > 200

    tables = run_tasks(Summing(), *(texts[:30] for texts in tasks), preprocess=step, inputs=None)
    for table, texts in zip(tables, tasks, strict=True):
        weighted = [sum(at * " ab".index(word) for at, word in enumerate(t.split(), 1)) for t in texts[:30]]
        assert outcomes(table) == weighted
