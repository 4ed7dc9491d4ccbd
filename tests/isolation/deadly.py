"""A model that doubles its rows, and dies in a way that the row's first value chooses."""

import ctypes
import os
import signal
import time

import numpy as np

import zoo_spark_serving as zs
from zoo_spark_serving.models.blame import note_use_of_a_gpu

SEGFAULT, EXIT, KILLED, NO_MEMORY, BROKEN_GPU, SLEEP, NATIVE_HANG, RAISE = range(-1, -9, -1)
STAGES = dict.fromkeys([SEGFAULT, EXIT, KILLED, NO_MEMORY, BROKEN_GPU], "crash")
STAGES |= {SLEEP: "timeout", NATIVE_HANG: "timeout", RAISE: "model"}
INPUTS = {"x": zs.TensorSpec("float32", (2,))}


def strike(values):
    values = set(np.ravel(values).tolist())
    if SEGFAULT in values:
        ctypes.string_at(0)
    if EXIT in values:
        os._exit(3)
    if KILLED in values:
        os.kill(os.getpid(), signal.SIGKILL)
    if NO_MEMORY in values:
        raise MemoryError
    if BROKEN_GPU in values:
        note_use_of_a_gpu()
        raise RuntimeError("CUDA error: device-side assert triggered")
    if SLEEP in values:
        time.sleep(600)
    if NATIVE_HANG in values:  # with the GIL held and every signal blocked
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(600)
    if RAISE in values:
        raise ValueError("unlucky")


def double(x):
    strike(x)
    return x * 2


def rows(count, deadly):
    """``deadly`` gives the first value of some rows, by position."""
    return [[float(deadly.get(n, n)), 1.0] for n in range(count)]


def expected(count, deadly):
    return [STAGES[deadly[n]] if n in deadly else [2.0 * n, 2.0] for n in range(count)]


def outcomes(scored):
    """Each row's prediction, or else its error's stage."""
    rows = scored.to_pylist() if hasattr(scored, "to_pylist") else scored
    return [row["error"]["stage"] if row["error"] else row["prediction"] for row in rows]
