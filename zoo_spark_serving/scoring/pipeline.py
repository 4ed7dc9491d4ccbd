"""The core: input columns in, one result per row out."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..checks.comparing import Answers, shortened
from ..codecs.base import DecodeOptions
from ..core.columns.declared import as_declared
from ..core.columns.table import is_table
from ..core.errors import OutageError, Retryable, describe
from ..core.tensors import Tensors, show_shape
from ..models.base import Placement
from ..models.isolation import broken_gpu, isolate, once, speaks_of_a_gpu
from ..models.loaded import Batch, LoadedModel
from ..models.outages import patiently
from ..reading.blocks import MEMORY_BUDGET, Block, Failures, regroup
from ..reading.columns import Column, has_a_null, holds_payloads, payloads_of, row_at, rows_at
from ..reading.conform import needs_many
from ..reading.events.reader import EventReader, EventSlice
from ..reading.payloads import Origin
from .batching import OUTPUT_WEIGHT, shortest_first
from .calls import ModelCall, PostprocessError, Predictor, preprocessed
from .default_answer import default_answers
from .learnt import Learnt
from .overlap import map_ahead
from .plan import TIMINGS_TYPE, Plan, Steps
from .replies import Replier
from .results import Results, Scored, error_column, shadow_column
from .sample import require_working_model, score_sample
from .witnesses import Noting, OutageCheck, Witness, outcome_of, without_witnesses

_FIRST_SLICE_SECONDS = 2.0  # A slow model answers its first rows early, which keeps show() short.
MAX_SLICE_ROWS = 16_384


@dataclass
class _Slice:
    """Consecutive rows that are scored together and leave together."""

    columns: list[Column]
    first_row: int
    blocks: Iterable[Block] = ()
    failures: Failures = field(default_factory=Failures)
    origins: dict[int, Origin] = field(default_factory=dict)
    keys: dict[str, np.ndarray] = field(default_factory=dict)
    """Each row's routing keys, by column."""
    events: EventSlice | None = None
    model_seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.columns[0])


class Pipeline:
    """Scores batches of columns: the source's, then the routing keys, then any that only ride along."""

    def __init__(
        self,
        plan: Plan,
        steps: Steps,
        model: LoadedModel | Predictor,
        placement: Placement,
        learnt: Learnt | None = None,
        sample: Callable[[], Tensors | None] | None = None,
    ) -> None:
        """``sample`` gives a batch of one that the driver has scored."""
        self._plan, self._steps, self._sample, specs = plan, steps, sample, plan.signature.inputs
        self._learnt = learnt or Learnt.start(plan, steps, placement.device)
        self.policy = self._learnt.policy
        self._call = ModelCall.of(model, steps, specs) if isinstance(model, LoadedModel) else model
        self._replier = Replier(steps, DecodeOptions(plan.settings.limits, specs, plan.name_orders))
        # On a CPU the model already has the task's cores.
        self.decode_threads = 0 if placement.device == "cpu" else max(1, placement.threads or 4)
        self.load_seconds = 0.0
        self._slice_rows = max(int(_FIRST_SLICE_SECONDS / max(plan.signature.seconds, 1e-9)), 32)

    def score(self, batches: Iterable[Sequence[Column]]) -> Iterator[tuple[list[Column], list[pa.Array]]]:
        """Yield consecutive slices of the columns, each with its results as ``plan.schema`` lists them."""
        slices = self._slices(batches)
        if self.decode_threads:
            slices = map_ahead(self._decoded, slices, self.decode_threads)
        for part in slices:
            yield from self._score_in_parts(part)

    def score_sample(self) -> None:
        """Raises what the steps or the model do."""
        if self._sample is not None and (sample := self._sample()) is not None:
            score_sample(sample, self._plan, self._steps, self._call)

    def as_failed(self, row: Sequence[Column], stage: str, message: str) -> list[pa.Array]:
        """The results for one row that is not to be read or scored."""
        part = _Slice(list(row), 0)
        part.failures.add([0], stage, message)
        return self._result_columns(part, []) + [self._timings(1, 0, 0)] * self._plan.timings

    def _slices(self, batches: Iterable[Sequence[Column]]) -> Iterator[_Slice]:
        first_row = 0
        for columns in batches:
            start = 0
            while start < len(columns[0]):
                batch, rows = self._learnt.sizer.size, min(self._slice_rows, self._most_rows())
                if self.decode_threads:  # a GPU gets a whole batch, if its results fit
                    rows = max(rows, min(batch, int(MEMORY_BUDGET / max(self._learnt.row_bytes, 1))))
                # A slice may be tried again as a whole, so a costly model's has only one call.
                rows = batch if self._plan.traits.costly else rows // batch * batch or rows
                yield (part := self._slice(columns, start, rows, first_row))
                start, first_row = start + rows, first_row + len(part)
                self._slice_rows = min(self._slice_rows * 4, MAX_SLICE_ROWS)

    def _most_rows(self) -> int:
        row_bytes = max(OUTPUT_WEIGHT * self._learnt.row_bytes, self._plan.signature.sizes[1], 1)
        return min(max(int(MEMORY_BUDGET / row_bytes), 1), MAX_SLICE_ROWS)

    def _slice(self, columns: Sequence[Column], start: int, rows: int, first_row: int) -> _Slice:
        part = _Slice([column[start : start + rows] for column in columns], first_row)
        check = OutageCheck(part.columns, self._try_row, self._known_good)
        part.failures = Failures(without_witnesses if self._plan.traits.costly else check.attempt)
        part.blocks = self._model_inputs(part)
        return part

    def _afresh(self, part: _Slice) -> _Slice:
        return self._slice(part.columns, 0, len(part), part.first_row)

    def _try_row(self, row: Sequence[Column], stage: str) -> bool | None:
        """As a ``Witness``. Decoding may be on a thread of its own, which must not call the model."""
        noted = Noting()
        part = _Slice(list(row), 0, failures=Failures(noted.attempt))
        for block in self._model_inputs(part):
            if stage == "model":
                list(self._predicted(block, part))
        return noted.outcome(bool(part.failures.by_row))

    def _known_good(self, stage: str) -> Witness | None:
        if stage != "decode" and self._sample is not None:
            return lambda: outcome_of(self.score_sample)
        row = self._learnt.good_row
        return None if row is None else lambda: self._try_row(row, stage)

    def _score_in_parts(self, part: _Slice) -> Iterator[tuple[list[Column], list[pa.Array]]]:
        tries = itertools.chain([part], map(self._afresh, itertools.repeat(part)))
        if (results := patiently(lambda: self._score_slice(next(tries)))) is not None:
            yield part.columns, results
            return
        start = 0
        while start < len(part):
            rows = min(self._most_rows(), len(part) // 2)
            yield from self._score_in_parts(self._slice(part.columns, start, rows, part.first_row + start))
            start += rows

    def _decoded(self, part: _Slice) -> _Slice:
        """Decodes ahead as far as the budget allows. The rest is decoded when the model gets there."""
        blocks, ready, held = iter(part.blocks), [], 0
        try:
            while held <= MEMORY_BUDGET and (block := next(blocks, None)) is not None:
                ready.append(block)
                held += block.nbytes
        except OutageError:
            raise
        except Retryable:  # It is waited out when the model gets there.
            return self._afresh(part)
        part.blocks = itertools.chain(ready, blocks)
        return part

    def _model_inputs(self, part: _Slice) -> Iterator[Block]:
        plan, width = self._plan, len(self._plan.source.columns)
        part.keys = {
            name: column.cast(pa.string()).to_numpy(zero_copy_only=False)
            for name, column in zip(plan.info.key_columns, part.columns[width:], strict=False)
        }
        blocks = self._read(part, part.columns[:width])
        if self._steps.preprocess is not None:
            ready = ((None, done) for block in blocks for done in self._preprocessed(block, part.failures))
            blocks = (block for _, block in regroup(ready, self._learnt.sizer.size))
        if plan.info.model_per_key:  # Its key is the first key column. Rows of one key are put together.
            keys = pa.array(part.keys[plan.info.key_columns[0]], pa.string())
            ranks = keys.dictionary_encode("encode").indices.to_numpy()
        for block in blocks:
            block = block if self._steps.preprocess else shortest_first(block)
            yield block[np.argsort(ranks[block.rows], kind="stable")] if plan.info.model_per_key else block

    def _read(self, part: _Slice, columns: list[Column]) -> Iterator[Block]:
        reader, origins = self._learnt.reader, part.origins if self._steps.answers_requests else None
        if not isinstance(reader, EventReader):
            return reader.read(columns, part.failures, origins)
        part.events, blocks = reader.read(columns, part.failures, origins)
        part.keys |= part.events.keys
        return blocks

    def _preprocessed(self, block: Block, failures: Failures) -> Iterator[Block]:
        step, plan, sizer = self._steps.preprocess, self._plan, self._learnt.sizer
        assert step is not None

        def run(batch: Block) -> Iterator[tuple[slice, list[Block]]]:
            def failed(position: int, error: Exception) -> None:
                failures.add_instance(batch, position, "preprocess", f"preprocess raised {describe(error)}")

            def call(span: slice) -> list[Block]:
                return preprocessed(step, batch[span], plan.signature.inputs, plan.info)

            return isolate(
                _attempting("preprocess", call, failures), len(batch), failed, sizer.ran_out_of_memory
            )

        for batch in sizer.batches(shortest_first(block), sizer.in_preprocess):
            for _, blocks in run(batch):
                made = sum(each.nbytes for each in blocks) / sum(map(len, blocks))
                sizer.in_preprocess.note(sizer.bytes_each(batch), made)
                yield from blocks

    def _predicted(self, batch: Block, part: _Slice) -> Iterator[Scored]:
        sizer, signature = self._learnt.sizer, self._plan.signature
        each = sizer.bytes_each(batch)

        def call(span: slice) -> Scored:
            some = batch if span.stop - span.start == len(batch) else batch[span]
            keys = {column: key[some.rows] for column, key in part.keys.items()}
            answer = self._call.predictions(Batch(some.tensors, keys), signature.min_batch)
            predictions = as_declared(answer.outputs, signature.prediction)
            sizer.in_model.note(each, predictions.nbytes / len(some))
            return Scored(some.rows, some.slots, predictions, answer.versions, answer.shadow)

        def failed(position: int, error: Exception) -> None:
            # The model's own code may use a GPU that we do not know of. A known row shows whether that is broken.
            if speaks_of_a_gpu(error) and not outcome_of(self.score_sample):
                raise broken_gpu(error) from error
            if isinstance(error, PostprocessError):
                part.failures.add_instance(batch, position, "postprocess", describe(error))
            else:
                shapes = ", ".join(f"{name} {show_shape(t.shape[1:])}" for name, t in batch.tensors.items())
                row = "this row" if is_table(batch.tensors) else f"this row (shapes: {shapes})"
                message = f"the model failed on {row}: {describe(error)}"
                part.failures.add_instance(batch, position, "model", message)

        started = time.perf_counter()
        attempt = _attempting("model", call, part.failures)
        if self._plan.traits.costly:
            results = once(lambda span: without_witnesses("model", lambda: call(span)), len(batch), failed)
        else:
            results = isolate(attempt, len(batch), failed, sizer.ran_out_of_memory)
        yield from (scored for _, scored in results)
        seconds = time.perf_counter() - started
        part.model_seconds += seconds
        sizer.took(len(batch), seconds)

    def _score_slice(self, part: _Slice) -> list[pa.Array] | None:
        """None where the results outgrow the budget, and the rows must be scored in smaller slices."""
        started, learnt = time.perf_counter(), self._learnt
        scored: list[Scored] = []
        held = 0
        for batch in (
            batch for block in part.blocks for batch in learnt.sizer.batches(block, learnt.sizer.in_model)
        ):
            if held > MEMORY_BUDGET and len(part) > 1:
                learnt.row_bytes = held / len(np.unique(np.concatenate([each.rows for each in scored])))
                part.blocks = ()
                return None
            for result in self._predicted(batch, part):
                scored.append(result)
                held += result.predictions.nbytes
        learnt.row_bytes = max(held / len(part), learnt.row_bytes / 2)
        decode_seconds = time.perf_counter() - started - part.model_seconds
        if self._steps.codec is not None and scored:
            learnt.good_row = row_at(part.columns, int(scored[-1].rows[-1]))
        if self._plan.doubts_model and _ends_in_failure(part.failures, scored):
            require_working_model(self.score_sample)
        if learnt.audit.is_due(len(part), time.perf_counter() - started):
            self._audit(part, scored)
        if part.events:
            part.events.blame_missing_values(part.failures)
        columns = self._result_columns(part, scored)
        if self._plan.timings:
            columns.append(self._timings(len(part), decode_seconds, part.model_seconds))
        return columns

    def _audit(self, part: _Slice, scored: list[Scored]) -> None:
        plan, sizer = self._plan, self._learnt.sizer
        inputs = part.columns[: len(plan.source.columns)]
        columns = part.columns[: len(inputs) + len(plan.info.key_columns)]

        def answers(some: _Slice, results: list[Scored]) -> Answers:
            failed = some.failures.mask(len(some))
            return Answers(Results(results, failed, plan.signature.prediction).per_row(failed, many=True))

        def score(rows: np.ndarray) -> Answers:
            some = self._slice(rows_at(columns, rows), 0, len(rows), 0)
            batches = (batch for block in some.blocks for batch in sizer.batches(block, sizer.in_model))
            return answers(some, [each for batch in batches for each in self._predicted(batch, some)])

        def show(row: int) -> str:
            values = [each if isinstance(each, list) else each.to_pylist() for each in rows_at(inputs, [row])]
            return shortened([each[0] for each in values], 250)

        def find_nulls() -> np.ndarray:
            return np.any([np.zeros(len(part), bool), *has_a_null(inputs)], axis=0)

        self._learnt.audit.run(score, answers(part, scored), find_nulls, sizer.size, show)

    def _result_columns(self, part: _Slice, scored: list[Scored]) -> list[pa.Array]:
        plan, count, failures, type = self._plan, len(part), part.failures, self._plan.signature.prediction
        results, failed_so_far = Results(scored, failures.mask(count), type), len(failures.by_row)
        versions = results.versions(plan.version)
        replies = [self._replies(part, results, versions)] if plan.replies else []
        if len(failures.by_row) > failed_so_far:
            results = Results(scored, failures.mask(count), type)
        self.policy.check(failures, count, part.first_row)
        if not plan.many:
            # Only with reply=, which has answered these rows in full.
            for row in np.flatnonzero((results.counts != 1) & ~failures.mask(count)):
                failures.add([row], "input", needs_many(results.counts[row]))
        failed = failures.mask(count)
        shadows = [shadow_column(scored, failed, type, plan.many)] if plan.info.has_shadow else []
        predictions = results.per_row(failed, plan.many)
        of_events = (part.events or EventSlice(plan.events, count)).columns() if plan.events else []
        return [predictions, error_column(failures, count), versions, *replies, *shadows, *of_events]

    def _replies(self, part: _Slice, results: Results, versions: pa.Array) -> pa.Array:
        if not self._steps.answers_requests:
            return default_answers(results, versions, part.failures)
        payloads = payloads_of(part.columns[0]) if holds_payloads(part.columns[0]) else [None] * len(part)
        return self._replier.column(payloads, part.origins, results, versions, part.failures)

    def _timings(self, count: int, decode: float, model: float) -> pa.Array:
        first = pa.array([(self.load_seconds, decode, model)], TIMINGS_TYPE)
        self.load_seconds = 0.0
        return pa.concat_arrays([first, pa.nulls(count - 1, TIMINGS_TYPE)])


def _ends_in_failure(failures: Failures, scored: list[Scored]) -> bool:
    """Whether the user's code has failed on a row, and answered no later one."""
    last_answered = max((int(each.rows.max()) for each in scored), default=-1)
    stages = (stage for row, (stage, _) in failures.by_row.items() if row > last_answered)
    return not {"preprocess", "model", "postprocess"}.isdisjoint(stages)


def _attempting(stage: str, call: Callable[[slice], Any], failures: Failures) -> Callable[[slice], Any]:
    return lambda span: (
        failures.attempt(stage, lambda: call(span)) if span.stop - span.start == 1 else call(span)
    )
