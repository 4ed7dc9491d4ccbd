"""Choosing the device on which a task, or a call of ``predict``, runs its model."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence

from ..core.errors import ModelError
from ..models.base import Placement, Recipe, uses_gpu
from ..sandbox.launch import may_have_gpu


def place(
    device: str, threads: int | None = None, task_gpus: Sequence[str] | None = None, turn: int = 0
) -> Placement:
    """Turns the ``device`` setting into the CPU or one GPU of this machine.

    ``task_gpus`` are the addresses of the GPUs that Spark gave the task. If Spark does not schedule GPUs, ``turn``
    picks one, modulo their number.
    """
    if device == "cpu" or (device == "auto" and (task_gpus == [] or not _gpu_count())):
        return Placement("cpu", threads)
    count = _gpu_count()
    if not count:
        raise ModelError(
            f"device={device!r} was asked for, but torch finds no GPU on this machine; "
            "use device='auto' or 'cpu', or run on executors with GPUs and torch's CUDA build"
        )
    if ":" in device:
        index = int(device.partition(":")[2])
    elif task_gpus:
        index = _index_of(task_gpus[0])
    else:
        index = turn % count
    if index >= count:
        raise ModelError(f"GPU {index} was asked for, but torch finds only {count} on this machine")
    return Placement(f"cuda:{index}", threads, required=device != "auto")


def device_for(recipe: Recipe, device: str) -> str:
    """Returns ``device``, with "cpu" in place of "auto" for a model that cannot use a GPU.

    That keeps such a model out of the GPU's process, where all tasks would share one core.
    """
    return "cpu" if device == "auto" and not uses_gpu(recipe) else device


def identity_of(device: str) -> str:
    """A name that differs between the GPUs of one host.

    Databricks shows each task only its own GPU, so there ``cuda:0`` is another card in each task.
    """
    return f"{device} of {os.environ.get('CUDA_VISIBLE_DEVICES', 'all')}"


def _gpu_count() -> int:
    # Importing torch takes seconds, which an ONNX or NumPy model on a plain machine should not pay.
    if "torch" not in sys.modules and not (may_have_gpu() and importlib.util.find_spec("torch")):
        return 0
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def _index_of(address: str) -> int:
    """Returns torch's index for the GPU at Spark's ``address``.

    Spark numbers all the GPUs of the host, while torch counts only the visible ones, from 0.
    """
    visible = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if address in visible:
        return visible.index(address)
    if not address.isdigit():
        raise ModelError(f"Spark gave this task GPU {address!r}, which is not in CUDA_VISIBLE_DEVICES")
    # This address is not among the visible GPUs, so it must be a position among them. Two addresses must never
    # get the same GPU. With "1,2" visible, address 1 has got device 0 above, so address 0 takes the one left.
    index = int(address)
    for _ in visible:
        if index < len(visible) and visible[index].isdigit() and int(visible[index]) < len(visible):
            index = int(visible[index])
    return index
