"""One call to the user's code, with its contract checked. The dry run and the workers both come here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ..core.columns.table import is_table
from ..core.columns.writing import check_batch_axis, to_arrow
from ..core.errors import InputError, describe
from ..core.tensors import SparseTensor, Specs, Tensors, as_batch_of_one
from ..models.activity import doing
from ..models.base import ModelInfo, Step, Versioned
from ..models.binding import input_names_for
from ..models.isolation import blaming_content, is_out_of_memory, raise_if_fatal
from ..models.loaded import Batch, LoadedModel
from ..models.outages import patiently
from ..models.outputs import ListReader
from ..processing.steps import run_preprocess
from ..reading.blocks import Block, regroup
from ..reading.casts import cast_tensor
from .plan import Steps


class PostprocessError(InputError):
    """Tells the ``postprocess`` stage from the model's, since the two are retried together."""


def materialise(tensors: Tensors, specs: Specs) -> Tensors:
    """Dense or sparse as declared, and a copy: code that works in place must not spoil a retry."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        wants_sparse = name in specs and specs[name].sparse
        if isinstance(tensor, SparseTensor):
            result[name] = tensor.copy() if wants_sparse or name not in specs else tensor.to_dense()
        else:
            result[name] = SparseTensor.from_dense(tensor) if wants_sparse else tensor.copy()
    return result


def preprocessed(step: Step, block: Block, specs: Specs, info: ModelInfo) -> list[Block]:
    """The model's inputs, in a block for each shape."""

    def run() -> Any:
        tensors = materialise({name: block.tensors[name] for name in specs}, specs)
        with blaming_content(block.tensors), doing("preprocess", len(block)):
            return run_preprocess(step, tensors, may_give_table=info.table is not None)

    result = patiently(run)
    if isinstance(result, list):
        check_batch_axis(result, len(block), "what preprocess returned")
        singles = (
            (None, Block(block.rows[at : at + 1], block.slots[at : at + 1], as_batch_of_one(instance)))
            for at, instance in enumerate(result)
        )
        blocks = [joined for _, joined in regroup(singles, len(block))]
    else:
        blocks = [block.with_tensors(result)]
    for part in blocks:
        for name, tensor in part.tensors.items():
            check_batch_axis(tensor, len(part), f"preprocess output {name!r}")
    return (
        blocks
        if is_table(blocks[0].tensors)
        else [part.with_tensors(_for_model(part.tensors, info)) for part in blocks]
    )


def dry_batch(block: Block, info: ModelInfo, raw_outputs: list[pa.Array | None] | None = None) -> Batch:
    """For a trial, which has no routing keys."""
    keys = {column: np.full(len(block), None, object) for column in info.key_columns}
    return Batch(block.tensors, keys, is_dry_run=True, raw_outputs=raw_outputs)


class Predictor(Protocol):
    """A ``ModelCall``, here or in another process."""

    def predictions(self, batch: Batch, min_batch: int) -> Versioned: ...


@dataclass(frozen=True)
class ModelCall:
    """Pads a batch to the least that the model takes, predicts, and runs ``postprocess``."""

    model: LoadedModel
    postprocess: Step | None
    specs: Specs
    """What ``materialise`` goes by: empty after a preprocess step, whose results are taken as they are."""
    _lists: ListReader = field(default_factory=ListReader)

    @classmethod
    def of(cls, model: LoadedModel, steps: Steps, specs: Specs, lists: ListReader | None = None) -> ModelCall:
        return cls(model, steps.postprocess, {} if steps.preprocess else specs, lists or ListReader())

    def predictions(self, batch: Batch, min_batch: int) -> Versioned:
        """With the outputs as one Arrow array."""
        answer, size = self.padded_answer(batch, min_batch)
        output = answer.outputs
        predictions = to_arrow(output, size).slice(0, len(batch))
        if predictions.null_count and not isinstance(output, np.ma.MaskedArray | pa.Array | pa.ChunkedArray):
            raise InputError("expected a prediction, got None")
        return with_outputs(answer, predictions, slice(len(batch)))

    def padded_answer(self, batch: Batch, min_batch: int) -> tuple[Versioned, int]:
        """The answer, and how many instances it is for. The batch's own come first."""
        size = max(len(batch), min_batch)
        answer = self._answer(batch, size)
        outputs = self._lists.read(answer.outputs, size, lambda other: self._answer(batch, other).outputs)
        if (shadow := answer.shadow) and self.postprocess:
            with doing("postprocess", size):
                shadow = shadow.after(self.postprocess)
        return Versioned(outputs, answer.versions, shadow), size

    def _answer(self, batch: Batch, size: int) -> Versioned:
        batch = batch if size == len(batch) else batch[np.arange(size) % len(batch)]
        with doing("model", size):
            return patiently(lambda: self._postprocessed(batch))

    def _postprocessed(self, batch: Batch) -> Versioned:
        with blaming_content(batch.tensors):
            answer = self.model.answer(batch.with_tensors(materialise(batch.tensors, self.specs)))
        if self.postprocess is None:
            return answer
        batch.note_raw_output(answer.outputs)
        try:
            with blaming_content(batch.tensors), doing("postprocess", len(batch)):
                return Versioned(self.postprocess(answer.outputs), answer.versions, answer.shadow)
        except Exception as error:
            raise_if_fatal(error, batch.is_dry_run)
            if is_out_of_memory(error):
                raise
            raise PostprocessError(f"postprocess raised {describe(error)}") from error


def with_outputs(answer: Versioned, outputs: Any, positions: np.ndarray | slice) -> Versioned:
    """``outputs``, which are those at ``positions`` of the answer, with their versions and shadow."""
    versions = None if answer.versions is None else answer.versions[positions]
    return Versioned(outputs, versions, answer.shadow and answer.shadow[positions])


def _for_model(tensors: Tensors, info: ModelInfo) -> Tensors:
    result = {}
    for name, tensor in zip(input_names_for(list(tensors), info), tensors.values(), strict=True):
        declared = (info.inputs or {}).get(name)
        dtype = declared.dtype if declared else info.float_dtype if tensor.dtype.kind == "f" else None
        result[name], refused = cast_tensor(tensor, dtype, name) if dtype else (tensor, {})
        if refused:
            raise InputError(next(iter(refused.values())))
    return result
