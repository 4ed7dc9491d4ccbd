"""Finding the instances on which a whole-batch call fails."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..core.columns.table import Table
from ..core.errors import ContractError, InputError, ModelError, Retryable, SpoiltProcessError, describe
from ..core.tensors import Tensors

T = TypeVar("T")

_OUT_OF_MEMORY = (
    "out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc", "_status_alloc_failed",
)  # fmt: skip
# As torch and ONNX Runtime word them.
_BROKEN_GPU = (
    "cuda error",
    "cuda failure",
    "cudnn error",
    "cudnn failure",
    "cublas failure",
    "device-side assert",
)


_uses_a_gpu = False


def note_use_of_a_gpu() -> None:
    """In a process that has put no model on a GPU, an error that speaks of CUDA is one like any other."""
    global _uses_a_gpu
    _uses_a_gpu = True


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return _engine_says(error, _OUT_OF_MEMORY)


def _may_have_broken_a_gpu() -> bool:
    """A function may have chosen a GPU for itself."""
    torch = sys.modules.get("torch")
    return _uses_a_gpu or bool(torch and torch.cuda.is_initialized())


def _engine_says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    from_engine = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return from_engine and any(words in str(error).lower() for words in phrases)


def raise_if_fatal(error: Exception, is_dry_run: bool = False) -> None:
    """Re-raise what no row is to blame for."""
    if isinstance(error, ModelError) and (is_dry_run or not isinstance(error, ContractError)):
        raise error
    if isinstance(error, Retryable):
        raise error
    if isinstance(error, ImportError):
        raise ModelError(f"the model needs a package that is missing here: {describe(error)}") from error
    if speaks_of_a_gpu(error) and _may_have_broken_a_gpu():
        # After this every later call fails too, and good rows would take the blame.
        raise broken_gpu(error) from error


def speaks_of_a_gpu(error: BaseException) -> bool:
    return _engine_says(error, _BROKEN_GPU) and not is_out_of_memory(error)


def broken_gpu(error: BaseException) -> SpoiltProcessError:
    return SpoiltProcessError(f"the GPU cannot be used any more: {describe(error)}")


@contextlib.contextmanager
def blaming_content(batch: Tensors) -> Iterator[None]:
    """Turns an error that only looks like the machine's fault into a row's."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Retryable):
            raise
        if _quotes_a_row(error, batch) or _exceeds_the_machine(error):
            raise InputError(describe(error)) from error
        raise


def _quotes_a_row(error: Exception, batch: Tensors) -> bool:
    """Engines report a lack of memory in words alone, and a row's text may hold the same words."""
    said = [words for words in (*_OUT_OF_MEMORY, *_BROKEN_GPU) if words in str(error).lower()]
    if not said or isinstance(error, MemoryError | ImportError) or type(error).__name__ == "OutOfMemoryError":
        return False
    texts: list[Any] = [t.flat for t in batch.values() if isinstance(t, np.ndarray) and t.dtype == object]
    tensors: list[Any] = list(batch.values())
    texts += [table.to_pylist() for table in tensors if isinstance(table, Table)]
    return any(words in str(text).lower() for flat in texts for text in flat for words in said)


def _exceeds_the_machine(error: Exception) -> bool:
    """One allocation larger than all memory comes from a value that was taken for a size."""
    if not is_out_of_memory(error) or not hasattr(os, "sysconf"):
        return False
    if hasattr(error, "shape") and hasattr(error, "dtype"):  # NumPy's
        wanted = math.prod(error.shape) * error.dtype.itemsize
    else:
        found = re.search(r"tried to allocate (\d+) bytes", str(error))  # torch's, on the CPU
        wanted = int(found[1]) if found else 0
    return bool(wanted > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def once(
    call: Callable[[slice], T], count: int, on_failure: Callable[[int, Exception], None]
) -> Iterator[tuple[slice, T]]:
    """As ``isolate``, for a costly model: no instance is sent again, so a call that raises fails them all."""
    try:
        result = call(slice(0, count))
    except Exception as error:
        raise_if_fatal(error)
        for position in range(count):
            on_failure(position, error)
    else:
        yield slice(0, count), result


def isolate(
    call: Callable[[slice], T],
    count: int,
    on_failure: Callable[[int, Exception], None],
    on_out_of_memory: Callable[[int], None] = lambda size: None,
) -> Iterator[tuple[slice, T]]:
    """Yield ``call``'s results over ``range(count)``, halving each part on which it raises."""
    pending = [slice(0, count)] if count else []
    while pending:
        part = pending.pop()
        size = part.stop - part.start
        try:
            result = call(part)
        except Exception as error:
            raise_if_fatal(error)
            if is_out_of_memory(error):
                if size == 1:
                    raise SpoiltProcessError(f"out of memory at batch size 1: {describe(error)}") from error
                on_out_of_memory(size)
            if size == 1:
                on_failure(part.start, error)
            else:
                middle = part.start + size // 2
                pending += [slice(middle, part.stop), slice(part.start, middle)]
        else:
            yield part, result
