"""Running the model on one instance on the driver, to learn what it returns."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ....columns.declared import as_declared
from ....errors import InputError, ModelError, OutageError
from ....models.base import ModelInfo
from ....models.isolation import is_out_of_memory
from ....models.loaded import LoadedModel
from ....models.outages import is_connection_failure
from ....tensors import Specs, Tensors
from ...blocks import MEMORY_BUDGET, Block
from ...plan import Signature, Steps
from ...scoring.calls import ModelCall, dry_batch, preprocessed


@dataclass(frozen=True)
class DryRun:
    """An ``instance`` here is a batch of one that already fits ``specs``."""

    model: LoadedModel
    info: ModelInfo
    steps: Steps
    batch_size: int | None
    output_type: pa.DataType | None = None

    def model_inputs(self, specs: Specs, batch: Tensors) -> list[Block]:
        block = Block.of_rows(np.arange(len(next(iter(batch.values())))), batch)
        step = self.steps.preprocess
        return [block] if step is None else preprocessed(step, block, specs, self.info)

    def score(self, specs: Specs, batch: Tensors, min_batch: int = 1) -> pa.Array:
        """The predictions for the batch's first instance, and for those that ``preprocess`` gives its shape."""
        return self.score_block(specs, self.model_inputs(specs, batch)[0], min_batch)

    def score_block(
        self, specs: Specs, block: Block, min_batch: int = 1, raw_outputs: list[pa.Array | None] | None = None
    ) -> pa.Array:
        """``block`` is one of ``model_inputs``. ``raw_outputs`` is as in ``Batch``."""
        call, batch = ModelCall.of(self.model, self.steps, specs), dry_batch(block, self.info, raw_outputs)
        predictions = call.predictions(batch, max(min_batch, self.info.min_batch)).outputs
        return predictions if self.output_type is None else as_declared(predictions, self.output_type)

    def is_safe(self, specs: Specs, batch: Tensors) -> bool:
        """Whether these model inputs may be given to ``model``, in this process."""
        return True

    def signature(self, specs: Specs, instance: Tensors, one_at_a_time: bool = False) -> Signature:
        """Raises whatever the model does. Several batch sizes, so that no axis passes for the batch by chance."""
        largest = 1 if one_at_a_time else min(3, self.most_at_once(instance))
        runs = [self._timed(specs, instance, count) for count in range(largest, 1, -1)]
        min_batch = self.info.min_batch
        try:
            runs.append(self._timed(specs, instance, 1))
            if runs[-1][0].type != runs[0][0].type:
                raise ModelError("the output's type changes with the batch size")
        except Exception as error:
            if largest == 1 or isinstance(error, OutageError) or is_connection_failure(error):
                raise
            # Typically squeeze(), which drops the batch axis too. Such a model gets a lone row twice.
            runs, min_batch = runs[: largest - 1], max(min_batch, 2)
            if largest == 2 and self.info.max_batch != 2:
                self._timed(specs, instance, 3)  # a transposed output of width 2 passes for a pair too
        first = runs[0][0]
        _check_type(first.type)
        inputs = sum(block.nbytes for block in self.model_inputs(specs, instance))
        seconds = min(seconds / len(predictions) for predictions, seconds in runs)
        sizes = sum(tensor.nbytes for tensor in instance.values()), inputs, first.nbytes // len(first)
        return Signature(specs, first.type, min_batch, seconds, sizes)

    def most_at_once(self, instance: Tensors) -> int:
        """How many such instances the driver may put in one batch."""
        nbytes = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in instance.values())
        by_memory = max(MEMORY_BUDGET // max(nbytes, 1), 1 + (nbytes <= MEMORY_BUDGET))
        return min(by_memory, self.batch_size or by_memory, self.info.max_batch or by_memory)

    def _timed(self, specs: Specs, instance: Tensors, count: int) -> tuple[pa.Array, float]:
        started = time.perf_counter()
        predictions = self.score(specs, repeated(instance, count))
        return predictions, time.perf_counter() - started


def repeated(instance: Tensors, count: int) -> Tensors:
    return {name: tensor[np.zeros(count, np.int64)] for name, tensor in instance.items()}


def is_contract_breach(error: Exception) -> bool:
    return isinstance(error, ModelError | ImportError) or is_out_of_memory(error)


def _check_type(type: pa.DataType) -> None:
    if pa.types.is_null(type):
        raise InputError(
            "the output is None or an empty list here, so its type cannot be told; "
            "declare it with zs.Model(model, output_type=...)"
        )
    for position in range(type.num_fields):
        _check_type(type.field(position).type)


def is_close(one: object, other: object, tolerance: float) -> bool:
    """Compares two predictions as Python values. Only floats may differ."""
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(
            is_close(a, b, tolerance) for a, b in zip(one, other, strict=True)
        )
    if isinstance(one, float) and isinstance(other, float):
        return (
            one == other or abs(one - other) <= tolerance * (1 + abs(one)) or (one != one and other != other)
        )
    return one == other
