"""The driver's trials in a sandbox, so that a first row which hangs or crashes does not take the driver down.

``DeadlyRowFilter`` tries the codec on the first rows before the driver decodes them itself. ``SupervisedRun`` is
the ``DryRun`` whose calls of the steps and of the model are made in the sandbox.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ..checks.comparing import TrialOutputs
from ..checks.encoders import Unknown
from ..checks.probes import rows_of
from ..codecs.base import Codec, DecodeOptions
from ..core.errors import ModelError
from ..core.tensors import Specs, Tensors
from ..models.base import ModelInfo, Placement
from ..models.blame import is_connection_failure
from ..models.pickling import Pickled
from ..reading.base import ONE_COLUMN, Block, Column, holds_payloads, payloads_of, spread_positions, unpack
from ..reading.payloads import is_envelope, is_payload, read_value
from ..sandbox.channel import ProcessEnded
from ..sandbox.client import Loaded, Sandbox, SandboxPool
from ..sandbox.stopwatch import TimeLimit
from ..sandbox.surroundings import Surroundings
from ..scoring.dry_run import DryRun
from ..scoring.plan import Steps
from ..scoring.shipped import LocalPickle, ShippedModel
from ..scoring.supervisor import Rows

FIRST_CALL_GRACE = 20
"""The extra seconds for a first call, in which the model may finish loading."""
_MOST_DEATHS, _MOST_TIME_OUTS = 24, 4
"""Planning gives up when the process has ended, or timed out, this often before any row has been scored."""
_ROWS_ASKED = 8
"""The number of rows that it takes to show that a failure is not the fault of a row.

That is shown if this many rows each end the process, or if more than this many in turn cannot reach a service.
"""


class TrialProcess:
    """Makes the trial calls of one job. A call that ends the process raises ``ModelError``, like a refused one."""

    def __init__(
        self, pool: SandboxPool, timeout: float | None, surroundings: Callable[[], Surroundings]
    ) -> None:
        self.pool, self.timeout, self.surroundings = pool, timeout, surroundings
        self.tried_alone: set[Hashable] = set()
        """The fingerprints of the rows that have been scored alone, to see whether they hang."""
        self._hanging_rows: set[Hashable] = set()
        self._good_arguments: tuple[Any, ...] | None = None
        """The arguments of the latest call of ``_score_block`` that succeeded."""
        self._deaths = self._time_outs = 0
        self._is_cold = False
        """Whether the process has ended, and its successor has not called the model yet."""
        self._gave_up: str | None = None
        """Why planning has given up, if it has. Every later call raises this message."""

    def call(self, run: SupervisedRun, tensors: Tensors, function: Callable[..., Any], *args: Any) -> Any:
        """Calls ``function`` in the sandbox, with the sandbox's own ``DryRun`` and then ``args``.

        ``tensors`` holds the rows that the call scores. It is used only to recognise and remember rows that hang.
        """
        if self._gave_up:
            raise ModelError(self._gave_up)
        if self._hanging_rows and _fingerprints(tensors) & self._hanging_rows:
            raise ModelError(f"the dry run did not finish within timeout={self.timeout:g} s")
        # Each time-out halves the grace, so that a model which hangs on every row is found out sooner.
        grace = 0 if self._good_arguments else FIRST_CALL_GRACE / 2**self._time_outs
        with Sandbox(self.surroundings, run.shipped.libraries, self.pool) as sandbox:
            try:
                self._warm_up(sandbox, run.loaded)
                result = sandbox.call(function, run.loaded, *args, limit=TimeLimit(self.timeout, grace=grace))
            except ProcessEnded as ended:
                raise self._refusal(ended, tensors) from None
        if function is _score_block:
            self._good_arguments = args
        return result

    def _warm_up(self, sandbox: Sandbox, loaded: Loaded) -> None:
        """Loads the model in the sandbox, and after a restart repeats a call that succeeded before.

        A model's first call is slow, and would otherwise count against the next row's time limit.
        """
        try:
            sandbox.load(loaded)
        except ModelError as error:
            self._gave_up = str(error)
            raise
        if self._is_cold and self._good_arguments:
            limit = TimeLimit(self.timeout, grace=FIRST_CALL_GRACE)
            sandbox.call(_score_block, loaded, *self._good_arguments, limit=limit)
        self._is_cold = False

    def _refusal(self, ended: ProcessEnded, tensors: Tensors) -> ModelError:
        message, self._is_cold = f"the dry run failed on every row that it tried: {ended}", True
        if ended.timed_out and len(rows := _fingerprints(tensors)) == 1:
            self._hanging_rows |= rows
        if self._good_arguments is None:
            self._deaths, self._time_outs = self._deaths + 1, self._time_outs + ended.timed_out
        if self._deaths >= _MOST_DEATHS or self._time_outs >= _MOST_TIME_OUTS:
            self._gave_up = message
        return ModelError(message)


@dataclass(frozen=True, eq=False)
class SupervisedRun(DryRun):
    """A ``DryRun`` that calls the steps and the model in a sandbox.

    Its ``model`` is loaded on the driver only if an engine is to be compared with that model.
    """

    process: TrialProcess = field(kw_only=True)
    pack: Callable[[], ShippedModel] = field(kw_only=True)

    is_in_this_process: ClassVar[bool] = False

    @functools.cached_property
    def shipped(self) -> ShippedModel:
        return self.pack()

    @functools.cached_property
    def loaded(self) -> Loaded:
        has_postprocess = self.steps.postprocess is not None
        return Loaded(_load, self.shipped, has_postprocess, self.info, self.batch_size, self.output_type)

    def model_inputs(self, specs: Specs, batch: Tensors) -> list[Block]:
        if self.steps.preprocess is None:
            return super().model_inputs(specs, batch)
        return self.process.call(self, batch, DryRun.model_inputs, specs, batch)

    def score_block(
        self, specs: Specs, block: Block, min_batch: int = 1, raw_outputs: list[pa.Array | None] | None = None
    ) -> pa.Array:
        raw: Any = None if raw_outputs is None else []
        predictions, raw = self.process.call(self, block.tensors, _score_block, specs, block, min_batch, raw)
        if raw_outputs is not None:
            raw_outputs += raw
        return predictions

    def answers_if_any(self, specs: Specs, batch: Tensors, min_batch: int = 1) -> TrialOutputs | None:
        self._find_hanging_rows(specs, batch, min_batch)
        return super().answers_if_any(specs, batch, min_batch)

    def watched(
        self, specs: Specs, batch: Tensors, min_batch: int = 1
    ) -> tuple[TrialOutputs | None, Unknown]:
        self._find_hanging_rows(specs, batch, min_batch)
        with contextlib.suppress(ModelError):
            return self.process.call(self, batch, DryRun.watched, specs, batch, min_batch)
        return None, {}

    def is_safe(self, specs: Specs, batch: Tensors) -> bool:
        try:
            self.score_block(specs, Block.of_rows(np.arange(_length(batch)), batch))
        except Exception as error:  # A model that merely raises does the driver no harm.
            return not isinstance(error, ModelError)
        return True

    def _find_hanging_rows(self, specs: Specs, batch: Tensors, min_batch: int) -> None:
        """Tries each new row alone. One that hangs then costs one time-out, and not one for each batch it is in."""
        for position in range(_length(batch)) if self.process.timeout else ():
            row = rows_of(batch, [position])
            if not (fingerprint := _fingerprints(row)) <= self.process.tried_alone:
                self.process.tried_alone |= fingerprint
                super().answers_if_any(specs, row, min_batch)


def _load(
    shipped: ShippedModel,
    has_postprocess: bool,
    info: ModelInfo,
    batch_size: int | None,
    output_type: pa.DataType | None,
) -> DryRun:
    """Makes the sandbox's own ``DryRun``.

    ``has_postprocess`` is false for a run that has dropped its ``postprocess`` to see the model's own outputs.
    """
    model, steps = shipped.load(Placement())
    steps = steps if has_postprocess else replace(steps, postprocess=None)
    return DryRun(model, info, steps, batch_size, output_type)


def _score_block(run: DryRun, specs: Specs, block: Block, min_batch: int, raw: Any) -> tuple[pa.Array, Any]:
    """Scores the block in the sandbox, and returns the predictions and ``raw``.

    ``raw`` is the list of raw outputs. It is returned because the sandbox fills only its own copy of the list.
    """
    return run.score_block(specs, block, min_batch, raw), raw


def _length(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def _fingerprints(batch: Tensors) -> set[Hashable]:
    """A hash of each row's values. It ignores shape and dtype, since a row that hangs in one will hang in another."""
    tensors: list[Any] = list(batch.values())
    return {hash(tuple(_flat(each[at : at + 1]) for each in tensors)) for at in range(_length(batch))}


def _flat(instance: Any) -> Hashable:
    if not isinstance(instance, np.ndarray):
        return repr(instance.to_pylist() if hasattr(instance, "to_pylist") else vars(instance))
    with np.errstate(all="ignore"):
        return tuple(instance.flat) if instance.dtype == object else instance.astype(np.float32).tobytes()


@dataclass
class DeadlyRowFilter:
    """Puts null in place of each first row whose payload hangs or crashes its codec."""

    process: TrialProcess
    codec: Codec | None
    options: DecodeOptions
    _gave_up: str | None = None

    def fetching(self, fetch: Callable[[int], Sequence[Column]]) -> Callable[[int], Sequence[Column]]:
        return lambda count: self._filtered(Rows(fetch(count)))

    def _filtered(self, rows: Rows) -> Sequence[Column]:
        if self._gave_up:
            raise ModelError(self._gave_up)
        if not len(rows) or not _payload_columns(rows.columns) or not (death := self._death_by(rows)):
            return rows.columns
        is_deadly = functools.cache(lambda at: bool(self._death_by(rows[at : at + 1])))
        if len(rows) >= _ROWS_ASKED and all(map(is_deadly, spread_positions(len(rows), _ROWS_ASKED))):
            self._gave_up = f"no row can be decoded, so none is to blame. For each, {death}"
            raise ModelError(self._gave_up)
        kept = [None if is_deadly(at) else at for at in range(len(rows))]
        return [_taken(column, kept) for column in rows.columns]

    def _death_by(self, rows: Rows) -> str | None:
        """How the process ended while it decoded the rows, if it did."""
        steps = LocalPickle(Pickled(Steps(codec=self.codec), "the codec"))
        shipped, limit = ShippedModel(steps, steps), TimeLimit(self.process.timeout)
        with Sandbox(self.process.surroundings, pool=self.process.pool) as sandbox:
            try:
                return sandbox.call(_decode, rows, shipped, self.options, limit=limit)
            except ProcessEnded as ended:
                return str(ended)


def _decode(rows: Rows, shipped: ShippedModel, options: DecodeOptions) -> None:
    codec, unreachable = shipped.load_steps().codec, 0
    for value in (value for column in _payload_columns(rows.columns) for value in payloads_of(column)):
        try:
            if is_payload(value) or is_envelope(value) or isinstance(value, bytearray):
                read_value(value, codec, options)
                unreachable = 0
        except ModelError:
            raise
        except Exception as error:  # A row that merely raises does the driver no harm.
            unreachable += is_connection_failure(error)
            if unreachable > _ROWS_ASKED:
                return


def _payload_columns(columns: Sequence[Column]) -> list[Column]:
    return [part for column in columns for part in unpack(ONE_COLUMN, [column])[1] if holds_payloads(part)]


def _taken(column: Column, positions: list[int | None]) -> Column:
    if isinstance(column, list):
        return [None if at is None else column[at] for at in positions]
    return column.take(pa.array(positions, pa.int64()))
