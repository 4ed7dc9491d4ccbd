"""The worker's loop: input columns go in, and one result comes out for each row.

The rows are cut into slices. Each slice is read into blocks of instances, preprocessed, and given to the model in
batches. The answers are then put back in row order. A row that fails at any step is recorded in the slice's
``Failures``, and the slice goes on without it.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..checks.comparing import TrialOutputs, shortened
from ..codecs.base import DecodeOptions
from ..core.columns.table import is_table
from ..core.columns.writing import as_declared
from ..core.errors import OutageError, Retryable, describe
from ..core.tally import COUNTED, counting
from ..core.tensors import Tensors, show_shape
from ..models.base import Answer, Placement
from ..models.blame import isolate, patiently
from ..models.loaded import Batch, LoadedModel
from ..models.refusals import refused_rows
from ..processing.fused import FusedImageSteps
from ..processing.prompt import Prompt
from ..processing.steps import parts_of
from ..profiles.measuring import Measured
from ..reading.base import (
    MEMORY_BUDGET,
    Block,
    Column,
    Failures,
    has_a_null,
    holds_payloads,
    payloads_of,
    regroup,
    row_at,
    rows_at,
)
from ..reading.events.reader import EventReader, EventSlice
from ..reading.fit import Fitter, needs_many
from ..reading.payloads import Origin
from ..reading.reader import InputReader
from .audit import Audit
from .batching import BatchSizer, shortest_first
from .batching.repeats import RepeatPolicy, Repeats
from .batching.slices import SliceSizer
from .calls import ModelCall, PostprocessError, Predictor, preprocessed, preprocessed_images, score_sample
from .known_good import BlameCheck
from .paid import PaidOnce
from .plan import TIMINGS_TYPE, Plan, Steps
from .replies import Replier, default_answers
from .results import Results, Scored, ScoredSlice, error_column, extra_column

_IMAGE_BLOCK_BYTES = 2**19
"""The built-in image steps take one image at a time, so each should reach them while it is in the CPU's cache."""


class QueryState:
    """What a worker keeps between the tasks of one query, such as the batch size. It holds no model."""

    def __init__(self, plan: Plan, steps: Steps, device: str) -> None:
        signature, info = plan.signature, None if steps.preprocess else plan.info
        fitter = Fitter.of(
            signature.inputs, plan.settings.limits, plan.many or steps.answers_requests, plan.name_orders, info,
            wider=signature.wider, refuses_sparse=signature.refuses_sparse,
        )  # fmt: skip
        is_one_tensor = len(signature.inputs) == 1 and not plan.account
        self.image_steps = FusedImageSteps.of(parts_of(steps.preprocess)) if is_one_tensor else None
        block_bytes = _IMAGE_BLOCK_BYTES if self.image_steps else MEMORY_BUDGET
        self.reader = (
            EventReader(plan.events, steps.codec, fitter)
            if plan.events
            else InputReader(plan.source, steps.codec, fitter, block_bytes=block_bytes)
        )
        self.sizer, self.audit = BatchSizer(plan, device), Audit(plan)
        self.slices, self.repeats = SliceSizer(plan, self.sizer, device), RepeatPolicy(plan, steps)
        self.decoded_row: Sequence[Column] | None = None
        """A recent row that the job's codec could read."""
        self.measured_rows = 0


@dataclass
class _Slice:
    """Consecutive rows that are scored together and leave together."""

    columns: list[Column]
    failures: Failures = field(default_factory=Failures)
    blocks: Iterable[Block] = ()
    """The model's inputs. They are read only as they are needed."""
    origins: dict[int, Origin] = field(default_factory=dict)
    keys: dict[str, np.ndarray] = field(default_factory=dict)
    """Each row's routing keys, by column."""
    events: EventSlice | None = None
    model_seconds: float = 0.0
    start: int = 0
    """The place of its first row in the task."""
    counts: Counter[str] = field(default_factory=Counter)
    """What the model and its steps have counted, such as tokens."""
    measured: list[Measured] = field(default_factory=list)
    repeats: Repeats | None = None

    def __len__(self) -> int:
        return len(self.columns[0])

    def times(self, block: Block) -> int:
        return self.repeats.times(block) if self.repeats else 1


class Pipeline:
    """Scores batches of columns. The model's input columns come first, then the routing keys, then any others."""

    def __init__(
        self,
        plan: Plan,
        steps: Steps,
        model: LoadedModel | Predictor,
        placement: Placement,
        state: QueryState | None = None,
        sample: Callable[[], Tensors | None] | None = None,
    ) -> None:
        """``sample`` gives the instance that the driver has scored, as a batch of one."""
        self._plan, self._steps, self._sample = plan, steps, sample
        self._state = state or QueryState(plan, steps, placement.device)
        self._call: Predictor = (
            ModelCall.for_job(model, plan, steps) if isinstance(model, LoadedModel) else model
        )
        if plan.account and not plan.info.makes_own_calls:
            self._call = PaidOnce(self._call, plan.signature.prediction)
        options = DecodeOptions(plan.settings.limits, plan.signature.inputs, plan.name_orders)
        self._replier = Replier(steps, options)
        # Decoding ahead pays only on a GPU. On a CPU the model already has the task's cores.
        self.decode_threads = 0 if placement.device == "cpu" else max(1, placement.threads or 4)
        self.load_seconds = 0.0
        self._sizes = self._state.slices.growing_sizes()

    def score(self, batches: Iterable[Sequence[Column]], start: int = 0) -> Iterator[ScoredSlice]:
        """``start`` is the place of the first row in its task."""
        slices = itertools.starmap(
            self._slice, self._state.slices.cut(self._plan, batches, start, self._sizes)
        )
        for part in self._decoded_ahead(slices) if self.decode_threads else slices:
            yield from self._score_within_budget(part)

    def score_sample(self) -> None:
        """Scores the driver's sample, and raises whatever the steps or the model raise."""
        if self._sample is not None and not self._plan.only_reads and (sample := self._sample()) is not None:
            score_sample(sample, self._plan, self._steps, self._call)

    def as_failed(self, row: Sequence[Column], stage: str, message: str) -> ScoredSlice:
        """The results for one row that must not be read or scored, such as one that has crashed a process."""
        part = _Slice(list(row))
        part.failures.add([0], stage, message)
        return self._finished(part, [], decode_seconds=0)

    # Reading slices

    def _slice(self, columns: list[Column], start: int = 0, may_share_answers: bool = True) -> _Slice:
        part = _Slice(columns, Failures(self._blame_check(columns).attempt), start=start)
        part.repeats = self._state.repeats.for_slice() if may_share_answers and len(part) > 1 else None
        part.blocks = self._model_inputs(part)
        return part

    def _decoded_ahead(self, slices: Iterator[_Slice]) -> Iterator[_Slice]:
        """Decodes the next slices on threads, while the model works on this one."""
        pending: deque[Future[_Slice]] = deque()
        pool = ThreadPoolExecutor(self.decode_threads, thread_name_prefix="zs-decode")
        try:
            for part in slices:
                pending.append(pool.submit(self._decoded, part))
                if len(pending) > self.decode_threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _decoded(self, part: _Slice) -> _Slice:
        """Decodes as much as the memory budget allows. The rest is decoded when the model gets there."""
        blocks, ready, held = iter(part.blocks), [], 0
        try:
            with counting(part.counts):
                while held <= MEMORY_BUDGET and (block := next(blocks, None)) is not None:
                    ready.append(block)
                    held += block.nbytes
        except OutageError:
            raise
        except Retryable:  # The main thread will meet the outage again, and wait for it to end.
            return self._slice(part.columns, part.start)
        part.blocks = itertools.chain(ready, blocks)
        return part

    # Scoring one slice

    def _score_within_budget(self, part: _Slice) -> Iterator[ScoredSlice]:
        """Starts the slice again after an outage, and cuts it smaller if its results take too much memory."""
        tries = itertools.chain([part], (self._slice(part.columns, part.start) for _ in itertools.count()))
        if (scored := patiently(lambda: self._score(next(tries)))) is not None:
            yield scored
            return
        start = 0
        while start < len(part):
            stop = start + min(self._state.slices.most_rows(), len(part) // 2)
            smaller = self._slice([column[start:stop] for column in part.columns], part.start + start)
            yield from self._score_within_budget(smaller)
            start = stop

    def _score(self, part: _Slice) -> ScoredSlice | None:
        """Scores one slice. Gives None if the results outgrow the memory budget."""
        if self._plan.only_reads:
            deque(part.blocks, maxlen=0)
            nulls = {each.name: pa.nulls(len(part), each.type) for each in self._plan.schema}
            return ScoredSlice(part.columns, nulls, measured=part.measured)
        started, state = time.perf_counter(), self._state
        scored: list[Scored] = []
        held = 0
        with counting(part.counts):
            for result in self._answers(part):
                if held > MEMORY_BUDGET and len(part) > 1:
                    state.slices.row_bytes = held / len(
                        np.unique(np.concatenate([each.rows for each in scored]))
                    )
                    part.blocks = ()
                    return None
                scored.append(result)
                held += result.predictions.nbytes
        state.slices.row_bytes = max(held / len(part), state.slices.row_bytes / 2)
        decode_seconds = time.perf_counter() - started - part.model_seconds
        if self._steps.codec is not None and scored:
            state.decoded_row = row_at(part.columns, int(scored[-1].rows[-1]))
        if self._plan.doubts_model and _ends_in_failure(part.failures, scored):
            self._blame_check(part.columns).require_working_model()
        if state.audit.is_due(len(part), time.perf_counter() - started):
            self._audit(part, scored)
        if part.events:
            part.events.explain(part.failures)
        return self._finished(part, scored, decode_seconds)

    def _answers(self, part: _Slice) -> Iterator[Scored]:
        sizer, started, own = self._state.sizer, time.perf_counter(), list[Scored]()
        for batch in (batch for block in part.blocks for batch in sizer.batches(block, sizer.in_model)):
            for result in self._predicted(batch, part):
                own.append(result)
                yield result
        self._state.repeats.took(sum(len(each.rows) for each in own), time.perf_counter() - started)
        if part.repeats:
            yield from part.repeats.copies_of(own, part.failures)

    def _model_inputs(self, part: _Slice) -> Iterator[Block]:
        plan, width = self._plan, len(self._plan.source.columns)
        part.keys = {
            name: column.cast(pa.string()).to_numpy(zero_copy_only=False)
            for name, column in zip(plan.info.key_columns, part.columns[width:], strict=False)
        }
        blocks = self._measured(self._read(part, part.columns[:width]), part)
        if plan.only_reads:
            yield from blocks
            return
        blocks = part.repeats.distinct(blocks, part.keys) if part.repeats else blocks
        if self._steps.preprocess is not None:
            ready = (
                (part.times(block), done) for block in blocks for done in self._preprocessed(block, part)
            )
            blocks = (block for _, block in regroup(ready, self._state.sizer.size))
        # Rows with the same key, which is the first key column, are put together.
        if plan.info.model_per_key:
            keys = pa.array(part.keys[plan.info.key_columns[0]], pa.string())
            ranks = keys.dictionary_encode("encode").indices.to_numpy()
        for block in blocks:
            block = block if self._steps.preprocess else shortest_first(block)
            yield block[np.argsort(ranks[block.rows], kind="stable")] if plan.info.model_per_key else block

    def _read(self, part: _Slice, columns: list[Column]) -> Iterator[Block]:
        reader, origins = self._state.reader, part.origins if self._steps.answers_requests else None
        if not isinstance(reader, EventReader):
            return reader.read(columns, part.failures, origins)
        part.events, blocks = reader.read(columns, part.failures, origins)
        part.keys |= part.events.keys
        return blocks

    def _measured(self, blocks: Iterator[Block], part: _Slice) -> Iterator[Block]:
        for block in blocks:
            if measures := self._plan.measures:
                part.measured += measures.of_inputs(
                    block.tensors, self._plan.signature.inputs, self._state.measured_rows
                )
                self._state.measured_rows += len(block)
            yield block

    def _preprocessed(self, block: Block, part: _Slice) -> Iterator[Block]:
        step, plan, sizer = self._steps.preprocess, self._plan, self._state.sizer
        is_dense = isinstance(next(iter(block.tensors.values())), np.ndarray)
        assert step is not None

        def run(batch: Block) -> Iterator[Any]:
            def call(span: slice) -> list[Block]:
                if self._state.image_steps and is_dense:
                    return preprocessed_images(self._state.image_steps, batch[span], plan.info)
                return preprocessed(step, batch[span], plan.signature.inputs, plan.info)

            def failed(position: int, error: Exception) -> None:
                part.failures.add_instance(
                    batch, position, "preprocess", f"preprocess raised {describe(error)}"
                )

            return self._isolated("preprocess", call, batch, failed, part)

        block = shortest_first(block, is_for_a_prompt=isinstance(parts_of(step)[0], Prompt))
        for batch in sizer.batches(block, sizer.in_preprocess):
            for blocks in run(batch):
                made = sum(each.nbytes for each in blocks) / sum(map(len, blocks))
                sizer.in_preprocess.note(sizer.bytes_each(batch), made)
                yield from blocks

    def _predicted(self, batch: Block, part: _Slice) -> Iterator[Scored]:
        started = time.perf_counter()
        yield from self._model_calls(batch, part)
        seconds = time.perf_counter() - started
        part.model_seconds += seconds
        self._state.sizer.took(len(batch), seconds)

    def _model_calls(self, batch: Block, part: _Slice) -> Iterator[Scored]:
        sizer, signature = self._state.sizer, self._plan.signature
        bytes_each, refused = sizer.bytes_each(batch), dict[int, Exception]()
        may_try_again = self._plan.traits.may_be_compared and signature.min_batch == 1

        def answer_for(some: Block) -> Answer:
            keys = {column: key[some.rows] for column, key in part.keys.items()}
            given = Batch(some.tensors, keys, account=self._plan.account, ids=self._ids(some, part))
            return self._call.predictions(given, signature.min_batch)

        def call(span: slice) -> Scored | None:
            some = batch if span.stop - span.start == len(batch) else batch[span]
            try:
                answer = answer_for(some)
            except Exception as error:
                if some is batch and may_try_again:
                    with counting(Counter()):
                        refused.update(refused_rows(error, lambda rows: answer_for(batch[rows]), len(batch)))
                if refused:
                    return None
                raise
            predictions = as_declared(answer.outputs, signature.prediction)
            sizer.in_model.note(bytes_each, predictions.nbytes / len(some))
            for position, message in answer.failures():
                part.failures.add_instance(some, position, "model", message)
            return Scored(some.rows, some.slots, predictions, answer.versions, answer.extras)  # type: ignore[arg-type]

        failed = functools.partial(_note_model_failure, part.failures, batch)
        yield from filter(None, self._isolated("model", call, batch, failed, part))
        if refused:
            for position in sorted(refused):
                failed(position, refused[position])
            yield from self._model_calls(batch[np.delete(np.arange(len(batch)), list(refused))], part)

    def _ids(self, block: Block, part: _Slice) -> np.ndarray | None:
        """The ``ids`` of a costly model's batch."""
        if (plan := self._plan).account is None:
            return None
        if plan.has_row_ids:
            task, rows = "key", part.columns[plan.width - 1].to_numpy()[block.rows]
        else:
            task, rows = plan.account.task, block.rows + part.start
        return np.array(
            [f"{task}:{row}.{slot}" for row, slot in zip(rows.tolist(), block.slots.tolist(), strict=True)]
        )

    # Finding the row to blame

    def _isolated(
        self, stage: str, call: Callable[[slice], Any], batch: Block, failed: Callable[[int, Exception], None],
        part: _Slice,
    ) -> Iterator[Any]:  # fmt: skip
        """Yields the results of ``call``, and halves a batch that fails until the bad instances are found.

        The last try for an instance goes through the slice's ``BlameCheck``.
        """

        def attempt(span: slice) -> Any:
            is_alone = span.stop - span.start == 1
            return part.failures.attempt(stage, lambda: call(span)) if is_alone else call(span)

        results = isolate(attempt, len(batch), failed, self._state.sizer.ran_out_of_memory, part.times(batch))
        return (result for _, result in results)

    def _blame_check(self, columns: Sequence[Column]) -> BlameCheck:
        def run_row(row: Sequence[Column], stage: str, failures: Failures) -> None:
            part = _Slice(list(row), failures)
            for block in self._model_inputs(part):
                # An earlier stage may be running on a decoding thread, which must not call the model.
                if stage == "model":
                    list(self._predicted(block, part))

        sample = self.score_sample if self._sample and not self._plan.only_reads else None
        return BlameCheck(columns, run_row, sample, self._state.decoded_row, self._plan.traits.costly)

    def _audit(self, part: _Slice, scored: list[Scored]) -> None:
        plan = self._plan
        inputs = part.columns[: len(plan.source.columns)]
        columns = part.columns[: len(inputs) + len(plan.info.key_columns)]

        def answers(some: _Slice, results: list[Scored]) -> TrialOutputs:
            failed = some.failures.mask(len(some))
            return TrialOutputs(
                Results(results, failed, plan.signature.prediction).per_row(failed, many=True)
            )

        def score(rows: np.ndarray) -> TrialOutputs:
            some = self._slice(rows_at(columns, rows), may_share_answers=False)
            return answers(some, list(self._answers(some)))

        def show(row: int) -> str:
            values = [each if isinstance(each, list) else each.to_pylist() for each in rows_at(inputs, [row])]
            return shortened([each[0] for each in values], 250)

        has_null = np.any([np.zeros(len(part), bool), *has_a_null(inputs)], axis=0)
        self._state.audit.run(score, answers(part, scored), has_null, self._state.sizer.size, show)

    # Writing the results

    def _finished(self, part: _Slice, scored: list[Scored], decode_seconds: float) -> ScoredSlice:
        plan, count, failures = self._plan, len(part), part.failures
        results = Results(scored, failures.mask(count), plan.signature.prediction)
        columns = {"model_version": results.versions(plan.version)}
        if plan.replies:
            failed_before = len(failures.by_row)
            columns["reply"] = self._replies(part, results, columns["model_version"])
            if len(failures.by_row) > failed_before:
                results = Results(scored, failures.mask(count), plan.signature.prediction)
        counted = dict(failures.by_row)
        if not plan.many:
            # A request with several instances has its whole answer in the reply, but no single prediction. It
            # gets an error that says so, which does not count against the job.
            for row in np.flatnonzero((results.counts != 1) & ~failures.mask(count)):
                failures.add([row], "input", needs_many(results.counts[row]))
        failed = failures.mask(count)
        columns |= {"prediction": results.per_row(failed, plan.many), "error": error_column(failures, count)}
        columns |= {extra.name: extra_column(extra, scored, failed, plan.many) for extra in plan.extras}
        if plan.events:
            names = (name for name, _ in plan.events.results)
            columns.update(zip(names, (part.events or EventSlice(plan.events, count)).columns(), strict=True))
        if plan.timings:
            counts = [part.counts[name] for name in COUNTED] if part.counts else None
            first = pa.array(
                [(self.load_seconds, decode_seconds, part.model_seconds, counts, None)], TIMINGS_TYPE
            )
            columns["timings"] = pa.concat_arrays([first, pa.nulls(count - 1, TIMINGS_TYPE)])
            self.load_seconds = 0.0
        if plan.measures:
            part.measured += plan.measures.of_predictions(
                results.instances(), self._state.measured_rows - count
            )
        return ScoredSlice(
            part.columns, {name: columns[name] for name in plan.schema.names}, counted, part.measured
        )

    def _replies(self, part: _Slice, results: Results, versions: pa.Array) -> pa.Array:
        if not self._steps.answers_requests:
            return default_answers(results, versions, part.failures)
        payloads = payloads_of(part.columns[0]) if holds_payloads(part.columns[0]) else [None] * len(part)
        return self._replier.column(payloads, part.origins, results, versions, part.failures)


def _note_model_failure(failures: Failures, batch: Block, position: int, error: Exception) -> None:
    if isinstance(error, PostprocessError):
        failures.add_instance(batch, position, "postprocess", describe(error))
        return
    shapes = ", ".join(f"{name} {show_shape(tensor.shape[1:])}" for name, tensor in batch.tensors.items())
    row = "this row" if is_table(batch.tensors) else f"this row (shapes: {shapes})"
    failures.add_instance(batch, position, "model", f"the model failed on {row}: {describe(error)}")


def _ends_in_failure(failures: Failures, scored: list[Scored]) -> bool:
    """Whether the user's code has failed on a row, and has answered no later one."""
    if not failures.by_row:
        return False
    rows = np.concatenate([np.empty(0, np.int64), *(each.rows for each in scored)])
    last_answered = rows[~np.isin(rows, list(failures.by_row))].max(initial=-1)
    stages = (stage for row, (stage, _) in failures.by_row.items() if row > last_answered)
    return not {"preprocess", "model", "postprocess"}.isdisjoint(stages)
