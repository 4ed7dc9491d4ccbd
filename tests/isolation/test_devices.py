"""GPU faults without a GPU: torch's ``meta`` device, forged files and errors as CUDA words them."""

import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import zoo_spark_serving as zs
from tests.isolation.deadly import INPUTS, expected, outcomes, rows
from tests.nets import assert_close, mlp, plain
from zoo_spark_serving.devices import placement
from zoo_spark_serving.models.base import ModelInfo, Placement
from zoo_spark_serving.models.kinds.onnx import with_index_checks
from zoo_spark_serving.models.kinds.torch.module import moved
from zoo_spark_serving.planning import local


class WithPlainTensors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.more = torch.full((2,), 2.0), {"shifts": [torch.zeros(2)]}

    def forward(self, x):
        return x * self.scale + self.more["shifts"][0]


class NamesCuda(torch.nn.Module):
    def forward(self, x):
        x *= 2
        return x.cuda() + torch.zeros(2, device="cuda:0") + torch.zeros(2).to(torch.device("cuda"))


class CpuOnly:
    """A recipe whose model fails as one that was traced on the CPU does."""

    def describe(self):
        return ModelInfo()

    def load(self, where):
        def predict(batch):
            if where.device != "cpu":
                raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu!")
            return batch["x"] * 2

        return predict


def test_plain_tensor_attributes_move_with_their_module():
    module = moved(torch.nn.Sequential(WithPlainTensors()), torch.device("meta"))
    assert module(torch.ones(3, 2, device="meta")).is_meta and module[0].more["shifts"][0].is_meta


def test_a_forward_that_names_cuda_runs_on_a_cpu():
    assert outcomes(zs.Scorer(NamesCuda(), device="cpu").predict(rows(5, {}))) == expected(5, {})


def test_a_program_exported_on_a_gpu_opens_on_a_cpu(tmp_path):
    model, batch = mlp(), ({0: torch.export.Dim("n")},)
    torch.export.save(
        torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=batch), file := io.BytesIO()
    )
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as forged:
        for name in source.namelist():
            on_gpu = re.sub(
                rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 0', source.read(name)
            )
            forged.writestr(name, on_gpu)
    assert b'"type": "cuda"' in (tmp_path / "gpu.pt2").read_bytes()
    got = outcomes(zs.Scorer(tmp_path / "gpu.pt2", device="cpu").predict([[1.0, 2.0, 3.0, 4.0]]))
    assert_close(got[0], plain(model, [1.0, 2.0, 3.0, 4.0]))


@pytest.fixture
def gpus(monkeypatch):
    """Two, as far as the choice of a device is concerned."""
    monkeypatch.setattr(placement, "_gpu_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("isolate", [False, "auto"])
def test_a_model_that_cannot_run_on_the_device_blames_no_row(gpus, isolate):
    with pytest.raises(zs.ModelError, match="runs on the driver's CPU, but not on cuda:0"):
        zs.Scorer(CpuOnly(), inputs=INPUTS, device="cuda", isolate=isolate).predict(rows(5, {}))
    with pytest.warns(UserWarning, match="on the same device.*Running on the CPU"):
        assert outcomes(
            zs.Scorer(CpuOnly(), inputs=INPUTS, isolate=isolate).predict(rows(5, {}))
        ) == expected(5, {})


BROKEN = [
    "CUDA error: device-side assert triggered",
    "CUDA failure 700: an illegal memory access was encountered",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
]


@pytest.mark.parametrize("words", BROKEN)
def test_a_row_that_breaks_the_context_costs_that_row_and_a_restart(words):
    class Device:
        is_broken = False

        def __call__(self, x):
            self.is_broken |= 30 in x  # from then on every call fails, as on a GPU
            if self.is_broken:
                raise RuntimeError(words)
            return x * 2

    got = outcomes(zs.Scorer(Device(), isolate=True).predict(rows(60, {})))
    assert got == ["crash" if n == 30 else [2.0 * n, 2.0] for n in range(60)]
    with pytest.raises(zs.ModelError, match="the GPU cannot be used any more"):
        zs.Scorer(Device(), inputs=INPUTS, isolate=False).predict(rows(600, {}))


def test_tasks_take_turns_where_spark_schedules_no_gpu(gpus):
    assert [placement.place("auto", turn=n).device for n in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert placement.place("auto", task_gpus=[]) == Placement("cpu")


@pytest.mark.parametrize(
    ("visible", "addresses"), [("1,2", "01"), ("1,2", "12"), ("2,3", "01"), ("3,2", "23"), ("1,0", "01")]
)
def test_two_addresses_never_meet_on_one_gpu(gpus, monkeypatch, visible, addresses):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert {placement.place("auto", task_gpus=[each]).device for each in addresses} == {"cuda:0", "cuda:1"}


def test_tasks_that_each_see_only_their_own_gpu_do_not_share_a_process(monkeypatch):
    names = set()
    for visible in "0", "1":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        names.add(placement.identity_of("cuda:0"))
    assert len(names) == 2


def test_a_function_stays_off_the_gpu(gpus, monkeypatch):
    monkeypatch.setattr(local, "Supervisor", None)
    assert outcomes(zs.Scorer(lambda x: x * 2).predict(rows(3, {}))) == expected(3, {})


@pytest.mark.parametrize("ids", [[0, 4], [-5, -1], [5, 0], [-6, 7]])
def test_a_graph_counts_the_indices_that_cudas_gather_would_answer_with_zeros(ids):
    """The CPU's Gather would raise, so once the checks are in, it is given safe indices."""
    table = numpy_helper.from_array(np.ones((5, 3), np.float32), "table")
    safe = numpy_helper.from_array(np.int64([0]), "safe")
    given = helper.make_tensor_value_info("ids", TensorProto.INT64, [None])
    found = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 3])
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["y"])], "g", [given], [found], [table, safe]
    )
    model = with_index_checks(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    )
    model.graph.node[0].input[1] = "safe"
    _, count = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"ids": np.int64(ids)})
    assert count == sum(not -5 <= each < 5 for each in ids)


@pytest.mark.slow
def test_the_gpu_check_runs_without_spark_or_java():
    program = (
        "import sys; sys.modules['pyspark'] = None; from benchmarks.gpu.__main__ import main; exit(main())"
    )
    command = [sys.executable, "-c", program, "--device", "cpu", "--images", "4"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env={"PATH": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok       tasks that share a model" in done.stdout and "Scorer.predict" in done.stdout
