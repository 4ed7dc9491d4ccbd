"""How many instances go into one call.

``slices.py`` decides how many rows are scored together, and ``repeats.py`` which of them need no call of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.columns.table import TABLE, Table, table_in
from ...core.tensors import SparseTensor
from ...reading.base import MEMORY_BUDGET, Block
from ..plan import Plan

_SMALLEST, _LARGEST = 4, 4096
# pandas and scikit-learn spend so long on each call, whatever its size, that timing would keep batches tiny.
_SMALLEST_TABLE, _LARGEST_TABLE = 4096, 16_384
_CALL_SECONDS = 0.1  # Past this, a larger batch saves no overhead and only spills out of the CPU's caches.
_CACHED_BYTES = 2**22  # On a CPU a batch grows only while its input fits the cache.

OUTPUT_WEIGHT = 4
"""An output byte counts this many times against the memory budget, since it is copied and fragments the heap."""


class Growth:
    """Learns how many bytes of output a call makes from one instance of a given size.

    Instances are grouped by the power of two of their size in bytes. Each group keeps its largest output.
    """

    def __init__(self, given: float, made: float) -> None:
        self._seen: dict[int, tuple[float, float]] = {}
        self.note(given, made)

    def note(self, given: float, made: float) -> None:
        like = int(given).bit_length()
        if made >= self._seen.get(like, (0, 0))[1]:
            self._seen = {**self._seen, like: (max(given, 1), made)}  # Another thread may read the old dict.

    def expected(self, given: float) -> float:
        """The bytes of output to expect from an instance of ``given`` bytes.

        Beyond a size that has been seen, the output is assumed to grow with the square of the input, as attention maps
        do.
        """
        like = self._seen.get(int(given).bit_length())
        return min(
            made * max(given / seen, 1) ** 2 for seen, made in ([like] if like else self._seen.values())
        )


class BatchSizer:
    """Chooses how many instances go into one call.

    The size starts from the dry run's timing. It doubles while calls are quick, and halves when a call is slow or runs
    out of memory.
    """

    def __init__(self, plan: Plan, device: str) -> None:
        fixed, signature = plan.settings.fixed_batch_size, plan.signature
        if plan.account and plan.info.makes_own_calls:  # It keeps to the user's batch size in its own calls.
            fixed = None
            signature = replace(signature, min_batch=_LARGEST)
        table = table_in(
            signature.inputs
        )  # A prompt's table becomes texts. Estimators of arrays count as tables.
        is_table = (table and not table.is_for_a_prompt) or plan.info.takes_missing
        smallest, largest = (_SMALLEST_TABLE, _LARGEST_TABLE) if is_table else (_SMALLEST, _LARGEST)
        self._ceiling = min(fixed or signature.max_batch or largest, plan.info.max_batch or math.inf)
        self._budget = math.inf if fixed else MEMORY_BUDGET * (1 if device == "cpu" else 4)
        least = max(smallest, signature.min_batch, plan.info.efficient_batch)
        self._floor = min(self._ceiling, fixed or least)
        if device == "cpu":
            self._ceiling = min(self._ceiling, max(self._floor, _CACHED_BYTES // max(signature.sizes[1], 1)))
        self._kept_sparse = {name for name, spec in signature.inputs.items() if spec.sparse}
        by_time = 2 ** math.floor(math.log2(_CALL_SECONDS / max(signature.seconds, 1e-9)))
        self.size = int(max(self._floor, min(self._ceiling, by_time)))
        self.cap: int | None = None
        """An upper bound that the supervisor sets after a larger batch has got the process killed."""
        row, model_input, prediction = signature.sizes
        self.in_preprocess, self.in_model = Growth(row, model_input), Growth(model_input, prediction)

    def batches(self, block: Block, growth: Growth) -> Iterator[Block]:
        """Cuts a block into batches, so that neither a call's input nor its output exceeds the memory budget."""
        each, start = self.bytes_each(block), 0
        while start < len(block):
            fitting = min(self._budget / max(each, OUTPUT_WEIGHT * growth.expected(each), 1), len(block))
            stop = start + max(1, min(self.size, self.cap or self.size, int(fitting)))
            yield block if start == 0 and stop >= len(block) else block[start:stop]
            start = stop

    def took(self, count: int, seconds: float) -> None:
        if count >= self.size and seconds < _CALL_SECONDS / 3:
            self.size = int(min(self.size * 2, self._ceiling))
        elif seconds > _CALL_SECONDS * 3:
            self.size = int(min(max(self.size // 2, self._floor), self._ceiling))

    def ran_out_of_memory(self, count: int) -> None:
        self._ceiling = self.size = max(1, min(self.size, count // 2))

    def bytes_each(self, block: Block) -> float:
        return sum(
            math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
            if isinstance(tensor, SparseTensor) and name not in self._kept_sparse
            else tensor.nbytes / len(block)
            for name, tensor in block.tensors.items()
        )


def shortest_first(block: Block, is_for_a_prompt: bool = False) -> Block:
    """Sorts the instances by the length of their texts, so that a tokenizer adds little padding to a batch."""
    texts = [
        t for t in block.tensors.values() if isinstance(t, np.ndarray) and t.dtype == object and t.ndim == 1
    ]
    if is_for_a_prompt and isinstance(table := block.tensors.get(TABLE), Table):
        columns = table.columns.values()
        texts = [
            np.array([x if isinstance(x, str) else "" for x in each.tolist()], object) for each in columns
        ]
    if not texts or len(block) < 2:
        return block
    lengths = sum(np.fromiter(map(len, tensor), np.int64, len(block)) for tensor in texts)
    return block[np.argsort(lengths, kind="stable")]
