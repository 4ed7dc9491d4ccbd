"""Running one member on the shared batch, as a Scorer of its own would run it."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import TypeVar, cast

import numpy as np

from ..codecs.base import Layout
from ..core.columns.ddl import parse_ddl
from ..core.columns.declared import as_declared
from ..core.columns.frames import frame_of
from ..core.columns.table import TABLE, Table, TableSpec, is_table
from ..core.columns.writing import to_arrow
from ..core.errors import InputError, ModelError, OutageError, SpoiltProcessError, describe
from ..core.tensors import Limits, SparseTensor, Specs, Tensor, Tensors, TensorSpec, dtype_of
from ..models.base import Answer, ModelInfo, Placement
from ..models.blame import is_out_of_memory, raise_if_fatal
from ..models.loaded import Batch, load_model
from ..models.outages import suppress_refusals
from ..models.outputs import disagreement, owned
from ..reading.blocks import Block, Failures
from ..reading.conform import Fitter
from ..scoring.calls import ModelCall, preprocessed
from .answers import gather, take
from .member import Member, label, names_in

T = TypeVar("T")

_NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)  # The Scorer's own have been applied.


@contextlib.contextmanager
def blaming(name: str, is_dry_run: bool = False) -> Iterator[None]:
    """Names the member in an error, which goes on costing what it did: the row, the batch size or the job."""
    try:
        yield
    except Exception as error:
        try:
            raise_if_fatal(error, is_dry_run)
        except ModelError as fatal:
            kind = type(fatal) if isinstance(fatal, OutageError | SpoiltProcessError) else ModelError
            raise kind(f"{label(name)}: {fatal.args[0] if kind is SpoiltProcessError else fatal}") from error
        if is_out_of_memory(error):
            raise
        raise InputError(f"{label(name)} failed: {describe(error)}") from error


def in_order(batch: dict[str, T], info: ModelInfo) -> dict[str, T]:
    """Members with other names bind by order, which must not depend on how the user listed the columns."""
    return {name: batch[name] for name in (*info.input_names, *batch) if name in batch}


class LoadedMember:
    def __init__(self, member: Member, placement: Placement) -> None:
        self.name, self._package, self._info = member.name, member.package, member.info
        self._specs, self._row_info = member.specs, member.row_info
        self._min_batch, self._tried_alone = (
            member.info.min_batch,
            member.info.max_batch == 1 or member.package.traits.costly,
        )
        self._takes_table = member.table is not None
        self._type = parse_ddl(self._package.output_type) if self._package.output_type else None
        with blaming(self.name):
            model = load_model(self._package.recipe, placement)
        declared = {} if self._package.preprocess else self._specs or {}
        self._call, self.close = ModelCall(model, self._package.postprocess, declared), model.close

    def __call__(self, batch: Batch) -> Answer:
        with blaming(self.name, batch.is_dry_run):
            return self.answer(batch)

    def answer(self, batch: Batch) -> Answer:
        # The driver knew of every key column, except those of a model that is opened on the worker.
        for column in set(self._info.key_columns) - set(batch.keys):
            raise ModelError(
                f"it routes on the column {column!r}, but the first of the models per key does not"
            )
        parts = []
        for block in self.model_inputs(batch.tensors):
            size = self._info.max_batch or len(block)
            for part in (block[start : start + size] for start in range(0, len(block), size)):
                keys = {column: batch.keys[column][part.rows] for column in self._info.key_columns}
                own = Batch(part.tensors, keys, batch.is_dry_run, batch.raw_outputs)
                is_first_alone = len(part) == self._min_batch == 1 and not self._tried_alone
                answer = self._first_call_alone(own) if is_first_alone else self._run(own, self._min_batch)
                parts.append((self.name, part.rows, answer))
        return gather(parts, batch.is_dry_run)

    def model_inputs(self, given: Tensors) -> list[Block]:
        if is_table(given) and self._takes_table:
            block, step = Block.of_rows(np.arange(len(given[TABLE])), given), self._package.preprocess
            return [block] if step is None else preprocessed(step, block, {TABLE: TableSpec()}, self._info)
        if is_table(given):  # a shadow of a table model
            given = {"0": frame_of(cast(Table, given[TABLE])).to_numpy(float, na_value=np.nan)}
        tensors = dict(zip(names_in(list(given), self._row_info), given.values(), strict=True))
        specs = self._specs or {name: self._spec_for(tensor) for name, tensor in tensors.items()}
        block = _fitted(tensors, specs, () if self._package.preprocess else self._info.kept_dtypes)
        if self._package.preprocess is not None:
            return preprocessed(self._package.preprocess, block, specs, self._info)
        if self._info.inputs and self._info.inputs != specs:  # A saved signature may differ from its file's.
            return [_fitted(block.tensors, self._info.inputs, self._info.kept_dtypes)]
        return [block]

    def _spec_for(self, tensor: Tensor) -> TensorSpec:
        dtype = self._row_info.float_dtype if tensor.dtype.kind == "f" else None
        return TensorSpec(
            dtype or dtype_of(tensor), tensor.shape[1:], sparse=isinstance(tensor, SparseTensor)
        )

    def _first_call_alone(self, batch: Batch) -> Answer:
        """A router can leave a member one row of any batch, and ``squeeze()`` then drops the batch axis."""
        in_pair = alone = None
        with suppress_refusals():
            in_pair = self._run(batch, 2)
        with suppress_refusals() if in_pair else contextlib.nullcontext():
            alone = self._run(batch, 1)
        self._tried_alone = True
        if in_pair and (alone is None or disagreement([("", in_pair.outputs), ("", alone.outputs)])):
            self._run(batch, 3)  # a transposed output of width 2 passes for a pair too
            self._min_batch = 2
            return in_pair
        assert alone is not None
        return alone

    def _run(self, batch: Batch, min_batch: int) -> Answer:
        padded, size = self._call.padded_answer(batch, min_batch)
        padded.require_success()
        outputs = (
            padded.outputs if self._type is None else as_declared(to_arrow(padded.outputs, size), self._type)
        )
        answer = dataclasses.replace(padded, outputs=owned(outputs, size, "the output"))
        answer = take(answer, np.arange(len(batch))) if size > len(batch) else answer
        if self._package.postprocess is None:  # The call notes only what goes into a step.
            batch.note_raw_output(answer.outputs)
        return answer


def _fitted(tensors: Tensors, specs: Specs, kept_dtypes: tuple[str, ...]) -> Block:
    failures = Failures()
    rows = np.arange(len(Batch(tensors)))
    block = Fitter(specs, _NO_LIMITS, False, failures, kept_dtypes=kept_dtypes).fit(
        Block.of_rows(rows, tensors), Layout.INSTANCES
    )
    for _, message in failures.by_row.values():
        raise InputError(message)
    assert block is not None
    return block
