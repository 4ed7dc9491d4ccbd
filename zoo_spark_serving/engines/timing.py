"""Timing engines on one thread, as a Spark task runs them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..core.tensors import Tensors
from ..models.base import Predict
from .base import copied

WORTH_SWITCHING = 1.1
_COARSE_SECONDS = 0.02


def seconds_per_call(predicts: Sequence[Predict], batch: Tensors) -> list[float]:
    import torch

    def once(predict: Predict) -> float:
        copy, started, cpu_started = copied(batch), time.perf_counter(), time.thread_time()
        predict(copy)
        # A busy driver would decide by chance on the wall clock. The thread's own can be coarse.
        cpu_seconds = time.thread_time() - cpu_started
        return cpu_seconds if cpu_seconds > _COARSE_SECONDS else time.perf_counter() - started

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [min(times) for times in zip(*([once(p) for p in predicts] for _ in range(3)), strict=True)]
    finally:
        torch.set_num_threads(threads)
