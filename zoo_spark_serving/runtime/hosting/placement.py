"""Choosing the device and the number of threads."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from ...errors import ModelError
from ...models.base import Placement


def place(device: str, threads: int | None = None, task_gpus: Sequence[str] | None = None) -> Placement:
    """``task_gpus`` are the addresses that Spark gave the task; None where it schedules no GPUs."""
    if device == "cpu" or (device == "auto" and (task_gpus == [] or not _gpu_count())):
        return Placement("cpu", threads)
    count = _gpu_count()
    if not count:
        raise ModelError(
            f"device={device!r} was asked for, but torch finds no GPU on this machine; "
            "use device='auto' or 'cpu', or run on executors with GPUs"
        )
    index = int(device.partition(":")[2]) if ":" in device else _index_of(task_gpus[0]) if task_gpus else 0
    if index >= count:
        raise ModelError(f"GPU {index} was asked for, but torch finds only {count} on this machine")
    return Placement(f"cuda:{index}", threads, required=device != "auto")


def _gpu_count() -> int:
    # Importing torch takes seconds, which an ONNX or NumPy model on a plain machine should not pay.
    has_driver = sys.platform != "linux" or any(
        map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))
    )
    if not has_driver and "torch" not in sys.modules:
        return 0
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def _index_of(address: str) -> int:
    """Spark's addresses are the host's, while torch counts the visible devices from 0."""
    visible = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if address in visible:
        return visible.index(address)
    if not address.isdigit():
        raise ModelError(f"Spark gave this task GPU {address!r}, which is not in CUDA_VISIBLE_DEVICES")
    return int(address)
