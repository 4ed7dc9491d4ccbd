"""One call to the user's code, with its contract checked. The dry run and the workers both come here."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import numpy as np
import pyarrow as pa

from ..core.columns.table import is_table
from ..core.columns.writing import check_batch_axis, to_arrow
from ..core.errors import ContractError, InputError, describe
from ..core.stages import doing
from ..core.tensors import SparseTensor, Specs, Tensor, Tensors, as_batch_of_one
from ..models.base import Answer, ModelInfo, Step
from ..models.blame import blaming_content, is_out_of_memory, patiently, raise_if_fatal
from ..models.calling import ListReader, input_names_for, take_outputs, with_gaps
from ..models.loaded import Batch, LoadedModel
from ..processing.fused import FusedImageSteps, Pixels
from ..processing.steps import run_preprocess
from ..reading.base import Block, regroup
from ..reading.fit import cast_tensor
from .plan import Plan, Steps


class PostprocessError(InputError):
    """An error in ``postprocess``. That step is retried together with the model, so only this class shows the stage."""


def materialise(tensors: Tensors, specs: Specs, keeps_pixels: bool = False) -> Tensors:
    """Copies each tensor, dense or sparse as declared. Code that changes a copy in place cannot spoil a retry."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        wants_sparse = name in specs and specs[name].sparse
        if isinstance(tensor, SparseTensor):
            result[name] = tensor.copy() if wants_sparse or name not in specs else tensor.to_dense()
        elif isinstance(tensor, Pixels):
            result[name] = tensor if keeps_pixels else tensor.to_numpy()
        else:
            result[name] = SparseTensor.from_dense(tensor) if wants_sparse else tensor.copy()
    return result


def preprocessed_images(steps: FusedImageSteps, block: Block, info: ModelInfo) -> list[Block]:
    """Like ``preprocessed``, without its copies. A model that takes float32 gets ``Pixels``."""
    (images,) = block.tensors.values()
    with doing("preprocess", len(block)):
        return [block.with_tensors(_for_model({"0": cast(Tensor, steps.deferred(images))}, info))]


def preprocessed(step: Step, block: Block, specs: Specs, info: ModelInfo) -> list[Block]:
    """Runs ``preprocess``, and gives the model's inputs in one block for each shape."""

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
    """A batch for a trial call. Its routing keys are all None."""
    keys = {column: np.full(len(block), None, object) for column in info.key_columns}
    return Batch(block.tensors, keys, is_dry_run=True, raw_outputs=raw_outputs)


def score_sample(sample: Tensors, plan: Plan, steps: Steps, call: Predictor) -> None:
    """Scores the instance that the driver has scored, and raises whatever the steps or the model raise."""
    block = Block.of_rows(np.arange(1), sample)
    if steps.preprocess is not None:
        block = preprocessed(steps.preprocess, block, plan.signature.inputs, plan.info)[0]
    call.predictions(dry_batch(block, plan.info), plan.signature.min_batch).require_success()


class Predictor(Protocol):
    """A ``ModelCall``, or something that passes the batch on to one in another process."""

    def predictions(self, batch: Batch, min_batch: int) -> Answer: ...


@dataclass(frozen=True)
class ModelCall:
    """Pads a batch to the least size that the model takes, predicts, and runs ``postprocess``."""

    model: LoadedModel
    postprocess: Step | None
    specs: Specs
    """These say which inputs are sparse. They are empty after ``preprocess``, whose results are left as they are."""
    prediction_type: pa.DataType | None = None
    """This is None in a trial call, where the type is not yet known. Such a call gives no extras."""
    _lists: ListReader = field(default_factory=ListReader)

    @classmethod
    def for_trial(cls, model: LoadedModel, steps: Steps, specs: Specs) -> ModelCall:
        return cls(model, steps.postprocess, {} if steps.preprocess else specs)

    @classmethod
    def for_job(
        cls, model: LoadedModel, plan: Plan, steps: Steps, lists: ListReader | None = None
    ) -> ModelCall:
        call = cls.for_trial(model, steps, plan.signature.inputs)
        return replace(call, prediction_type=plan.signature.prediction, _lists=lists or call._lists)

    def predictions(self, batch: Batch, min_batch: int) -> Answer:
        """The answer for the batch's own instances, with the outputs and each extra as an Arrow array."""
        answer, size = self.padded_answer(batch, min_batch)
        predictions = to_arrow(answer.outputs, size).slice(0, len(batch))
        may_hold_nulls = isinstance(answer.outputs, np.ma.MaskedArray | pa.Array | pa.ChunkedArray)
        if predictions.null_count and not may_hold_nulls:
            failed = [position for position, _ in answer.failures()]
            if not np.isin(np.flatnonzero(predictions.is_null()), failed).all():
                raise InputError("expected a prediction, got None")
        extras = {
            name: extra if isinstance(extra, pa.Array) else extra.to_arrow(self.prediction_type)
            for name, extra in answer.extras.items()
            if self.prediction_type is not None
        }
        answer = Answer(predictions, answer.versions, extras, answer.errors)
        return answer if size == len(batch) else answer.at(np.arange(len(batch)), predictions)

    def padded_answer(self, batch: Batch, min_batch: int) -> tuple[Answer, int]:
        """The answer, and the number of instances that it is for. The batch's own instances come first."""
        size = max(len(batch), min_batch)
        answer = self._answer(batch, size)
        outputs = answer.outputs
        if (
            answer.errors is None
        ):  # A model that gives an error for each instance means its lists in the same way.
            outputs = self._lists.read(outputs, size, lambda other: self._answer(batch, other).outputs)
        extras = dict(answer.extras)
        for name, extra in extras.items():
            if self.postprocess and not isinstance(extra, pa.Array):
                with doing("postprocess", size):
                    extras[name] = extra.after(self.postprocess)
        return Answer(outputs, answer.versions, extras, answer.errors), size

    def _answer(self, batch: Batch, size: int) -> Answer:
        batch = batch if size == len(batch) else batch[np.arange(size) % len(batch)]
        with doing("model", size):
            return patiently(lambda: self._postprocessed(batch))

    def _postprocessed(self, batch: Batch) -> Answer:
        with blaming_content(batch.tensors):
            answer = self.model.answer(
                batch.with_tensors(materialise(batch.tensors, self.specs, self.model.takes_pixels))
            )
        for name, part in {"errors": answer.errors, **answer.extras}.items():
            if isinstance(part, Sized) and len(part) != len(batch):
                raise ContractError(f"expected {len(batch)} entries in the answer's {name}, got {len(part)}")
        if self.postprocess is None:
            return answer
        batch.note_raw_output(answer.outputs)
        try:
            with blaming_content(batch.tensors), doing("postprocess", len(batch)):
                if answer.errors is None or not answer.failures():
                    return replace(answer, outputs=self.postprocess(answer.outputs))
                good, outputs = np.flatnonzero([error is None for error in answer.errors]), None
                if len(good):
                    outputs = to_arrow(self.postprocess(take_outputs(answer.outputs, good)), len(good))
                return replace(answer, outputs=with_gaps(outputs, answer.errors))
        except Exception as error:
            raise_if_fatal(error, batch.is_dry_run)
            if is_out_of_memory(error):
                raise
            raise PostprocessError(f"postprocess raised {describe(error)}") from error


def _for_model(tensors: Tensors, info: ModelInfo) -> Tensors:
    result = {}
    for name, tensor in zip(input_names_for(list(tensors), info), tensors.values(), strict=True):
        declared = (info.inputs or {}).get(name)
        dtype = declared.dtype if declared else info.float_dtype if tensor.dtype.kind == "f" else None
        if isinstance(tensor, Pixels) and dtype not in (None, "float32"):
            tensor = tensor.to_numpy()
        result[name], refused = cast_tensor(tensor, dtype, name) if dtype else (tensor, {})
        if refused:
            raise InputError(next(iter(refused.values())))
    return result
