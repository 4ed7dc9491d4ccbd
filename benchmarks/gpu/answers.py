"""What a Scorer gives on a device, set against plain torch on the CPU."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.jit._script import script  # recent releases do not re-export it

import zoo_spark_serving as zs
from zoo_spark_serving.devices.placement import place
from zoo_spark_serving.devices.sharing import shared_as
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.sandbox.client import SandboxPool
from zoo_spark_serving.sandbox.launch import Executor
from zoo_spark_serving.sandbox.surroundings import Surroundings
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.shipped import ShippedModel
from zoo_spark_serving.scoring.supervisor import SupervisedJob, Supervisor, SupervisorState

Check = Callable[[str], None]

_PICTURES = np.random.default_rng(0).standard_normal((200, 32, 8, 8), np.float32)
_PICTURE = {"x": zs.TensorSpec("float32", _PICTURES.shape[1:])}
_IDS = {"ids": zs.TensorSpec("int64", (2,))}
_VOCABULARY, _BAD_ROW, _ROWS_THAT_FIT = 100, 37, 5


class Skipped(Exception):
    """This machine lacks what the check needs."""


class _Net(nn.Module):
    """``scale`` is neither a parameter nor a buffer, so ``Module.to`` leaves it behind."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 36, 10))
        self.scale = torch.linspace(10, 20, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x) * self.scale


class _Greedy(nn.Module):
    """On a GPU it takes so much memory that only a few rows fit, and gives the size of its batch."""

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        if x.is_cuda:
            row_bytes = torch.cuda.get_device_properties(x.device).total_memory // (_ROWS_THAT_FIT + 1)
            torch.empty(len(x) * row_bytes, dtype=torch.uint8, device=x.device)
        return {"double": 2 * x[:, 0], "batch": torch.full((len(x),), len(x) * x.is_cuda)}


class _Telling(nn.Module):
    """An embedding that says where it ran."""

    def __init__(self) -> None:
        super().__init__()
        self.table = _embedding()

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        facts = {"pid": os.getpid(), "is_cuda": ids.is_cuda}
        return {"y": self.table(ids), **{name: torch.full((len(ids),), fact) for name, fact in facts.items()}}


def a_module(device: str) -> None:
    _compare(zs.Scorer(_Net(), inputs=_PICTURE, device=device))


def a_module_in_this_process(device: str) -> None:
    _compare(zs.Scorer(_Net(), inputs=_PICTURE, device=device, isolate=False))


def a_program_exported_on_the_cpu(device: str) -> None:
    _compare_file(device, "net.pt2", lambda path: _export(path, "cpu"))


def a_program_exported_on_the_device(device: str) -> None:
    _compare_file(device, "net.pt2", lambda path: _export(path, device))


def a_torchscript_file(device: str) -> None:
    _compare_file(device, "net.pt", lambda path: script(_Net().layers).save(path), _Net().layers)


def an_id_out_of_range(device: str) -> None:
    _compare_ids(zs.Scorer(_embedding(), inputs=_IDS, device=device))


def an_id_out_of_range_on_onnx_runtime(device: str) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise Skipped("it needs the onnx extra")
    import onnxruntime

    if device != "cpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise Skipped("it needs onnxruntime-gpu")
    _compare_ids(zs.Scorer(_embedding(), inputs=_IDS, device=device, engine="onnx"))


def a_batch_that_does_not_fit(device: str) -> None:
    if device == "cpu":
        raise Skipped("it needs a GPU")
    values = np.arange(200, dtype=np.float32).reshape(-1, 1)
    got = zs.Scorer(_Greedy(), device=device, batch_size=64).predict(values)["prediction"].to_pylist()
    np.testing.assert_array_equal([row["double"] for row in got], 2 * values[:, 0])
    assert 1 <= max(row["batch"] for row in got) <= _ROWS_THAT_FIT


def tasks_that_share_a_model(device: str) -> None:
    """One of the tasks has a bad id."""
    scorer = zs.Scorer(_Telling(), inputs=_IDS, device=device)
    clean = [row for rows in scored_in_tasks(scorer, device, [_ids().tolist()] * 4) for row in rows]
    unlucky, *others = scored_in_tasks(scorer, device, [_ids(_BAD_ROW).tolist(), *[_ids().tolist()] * 3])
    ((pid, is_cuda),) = {(row["pid"], row["is_cuda"]) for row in clean}
    assert pid != os.getpid() and is_cuda == (device != "cpu")
    _assert_only_the_bad_row_failed([row and row["y"] for row in unlucky])
    for rows in others:
        np.testing.assert_array_equal(np.float32([row["y"] for row in rows]), _plain(_embedding(), _ids()))


CHECKS: tuple[Check, ...] = (
    a_module,
    a_module_in_this_process,
    a_program_exported_on_the_cpu,
    a_program_exported_on_the_device,
    a_torchscript_file,
    an_id_out_of_range,
    an_id_out_of_range_on_onnx_runtime,
    a_batch_that_does_not_fit,
    tasks_that_share_a_model,
)


def needs(module: str) -> Any:
    if not importlib.util.find_spec(module):
        raise Skipped(f"it needs {module}")
    return importlib.import_module(module)


def scored_in_tasks(scorer: zs.Scorer, device: str, partitions: list[list[Any]]) -> list[list[Any]]:
    """The predictions for each partition, through the device's shared process. Threads stand in for Spark's tasks."""
    job = planner_of(scorer).plan(ONE_COLUMN)
    shipped = ShippedModel.pack(job.recipe, job.pickled(), job.steps, job.instance)
    work = SupervisedJob(
        job.plan, shipped, place(device, 1), Surroundings.here(), Executor.here(), shared_as(device)
    )

    def task(rows: list[Any]) -> list[Any]:
        scores = Supervisor(work, SandboxPool(), SupervisorState.start(job.plan)).score([[pa.array(rows)]])
        return [row for each in scores for row in each.results["prediction"].to_pylist()]

    with ThreadPoolExecutor(len(partitions)) as threads:
        return list(threads.map(task, partitions))


def _export(path: Path, device: str) -> None:
    net, batch = _Net().to(device), ({0: torch.export.Dim("n", max=4096)},)
    net.scale = net.scale.to(device)
    example = torch.from_numpy(_PICTURES[:2]).to(device)
    torch.export.save(torch.export.export(net, (example,), dynamic_shapes=batch), path)


def _compare_file(
    device: str, name: str, save: Callable[[Path], Any], plain: nn.Module | None = None
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, name))
        _compare(zs.Scorer(path, example=_PICTURES[0], device=device, trust=True), plain)


def _compare(scorer: zs.Scorer, plain: nn.Module | None = None) -> None:
    """The tolerance is too tight for TF32."""
    got, expected = scorer.predict(_PICTURES)["prediction"].to_pylist(), _plain(plain or _Net(), _PICTURES)
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def _embedding() -> nn.Module:
    torch.manual_seed(0)
    return nn.Embedding(_VOCABULARY, 4)


def _ids(bad_row: int | None = None) -> np.ndarray:
    ids = np.random.default_rng(0).integers(_VOCABULARY, size=(200, 2))
    if bad_row is not None:
        ids[bad_row, 1] = _VOCABULARY
    return ids


def _compare_ids(scorer: zs.Scorer) -> None:
    _assert_only_the_bad_row_failed(scorer.predict(_ids(_BAD_ROW))["prediction"].to_pylist())


def _assert_only_the_bad_row_failed(got: list[Any]) -> None:
    assert (failed := [at for at, row in enumerate(got) if row is None]) == [_BAD_ROW], f"{failed} failed"
    expected = np.delete(_plain(_embedding(), _ids()), _BAD_ROW, axis=0)
    np.testing.assert_array_equal(np.float32([row for row in got if row is not None]), expected)


@torch.inference_mode()
def _plain(module: nn.Module, batch: np.ndarray) -> np.ndarray:
    return module(torch.from_numpy(batch)).numpy()
