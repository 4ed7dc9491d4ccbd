"""Scoring in a sandbox, so that a row which hangs or crashes the process costs only that row.

The ``Supervisor`` sends rows to a ``Pipeline`` in a supervised process. When that process ends, it sends the
unanswered rows again in small pieces, until one row has ended a process all by itself. It then asks, as
``known_good.py`` does for exceptions, whether the row or the machine is at fault.
"""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from ..core.errors import ModelError, Retryable, SpoiltProcessError
from ..models.base import Placement
from ..models.blame import patiently, raise_if_fatal
from ..models.loaded import LoadedModel
from ..reading.base import MEMORY_BUDGET, Column, row_at, spread_positions
from ..sandbox.channel import ProcessEnded
from ..sandbox.client import Loaded, Sandbox, SandboxPool
from ..sandbox.launch import Executor
from ..sandbox.server import Caller
from ..sandbox.stopwatch import TimeLimit
from ..sandbox.surroundings import Surroundings
from .batching.slices import MAX_SLICE_ROWS
from .cache import Cache
from .calls import Predictor
from .pipeline import Pipeline, QueryState
from .plan import Plan
from .results import ScoredSlice
from .shipped import ShippedModel

_PIECES = 128
"""After a process has ended, its unanswered rows are sent again in this many pieces.

The number is large because a call costs far less than another restart or time-out.
"""
_SUSPICIOUS_RUN = 8
"""When this many rows have been blamed one after another, the job fails unless some other row gets through."""
_SMALL_BATCH = 64
"""In a batch of up to this many rows, as a stream has, every row may really crash or hang the process.

For such a batch, more rows than this must be blamed one after another before the machine is suspected.
"""
_MOST_RETRIES = 3
"""The most further tries for a row. If an outage follows each of them, the row is blamed for stalling the service."""
_SLACK = 3
"""A healthy row may take this many times as long as the rows before it."""
_WARM_UP_SECONDS = 60
"""The extra time for a process's first call of the model."""
_CAP_SECONDS = 300
"""Batches stay halved for this long after a kill for memory. It may have been another task that took the memory."""

# These two caches are filled in the supervised process.
_queries = Cache(max_entries=16)
_warmed_up = Cache(max_entries=64)


@dataclass(frozen=True)
class SupervisedJob:
    """All that a supervised process needs in order to score."""

    plan: Plan
    shipped: ShippedModel
    placement: Placement
    surroundings: Surroundings
    executor: Executor
    shared_model: Callable[[SupervisedJob], Predictor | None] | None = None
    """Connects to the process that runs the model for all tasks on a GPU. It gives None if the model needs the CPU."""

    @property
    def warm_up_limit(self) -> TimeLimit:
        return TimeLimit(self.plan.settings.timeout, grace=_WARM_UP_SECONDS)


@dataclass
class RowTiming:
    """How long rows have taken so far, which sets the time limit for a call on many rows.

    The average starts from the driver's time for one row. For a small model that time is far too long, but real
    rows soon outweigh it.
    """

    timeout: float | None
    seconds: float
    rows: int = 1
    least_allowed: float = 0.0
    """The limit allows each further row at least this many seconds, however low the average is."""

    @property
    def limit(self) -> TimeLimit:
        return TimeLimit(self.timeout, max(self.least_allowed, _SLACK * self.seconds / self.rows))

    def note(self, rows: int, seconds: float) -> None:
        self.rows, self.seconds = self.rows + rows, self.seconds + seconds

    def allow_more(self, row_seconds: float) -> None:
        """Lengthens the limit after a time-out whose rows all passed on a retry, taking ``row_seconds`` each."""
        self.least_allowed = max(2 * self.limit.row_seconds, _SLACK * row_seconds)


@dataclass
class SupervisorState:
    """What a worker keeps between the supervised tasks of one query."""

    timing: RowTiming
    known_good_row: Rows | None = None
    blamed_in_a_row: int = 0
    """The number of rows that have been blamed since a row last got through."""
    batch_cap: int = MAX_SLICE_ROWS
    capped_until: float = 0.0

    @classmethod
    def start(cls, plan: Plan) -> SupervisorState:
        return cls(RowTiming(plan.settings.timeout, plan.signature.seconds))

    @property
    def largest_batch(self) -> int | None:
        return self.batch_cap if time.monotonic() < self.capped_until else None

    def halve_batches(self, too_many: int) -> None:
        self.batch_cap = min(self.largest_batch or MAX_SLICE_ROWS, too_many // 2)
        self.capped_until = time.monotonic() + _CAP_SECONDS


class Supervisor:
    """Scores as a ``Pipeline`` does, but in a supervised process."""

    def __init__(self, job: SupervisedJob, pool: SandboxPool, state: SupervisorState) -> None:
        self._job, self._pool, self._state = job, pool, state
        self._loaded = Loaded(_load, job, limit=job.warm_up_limit)
        self._blamed = 0
        self._has_passed_a_row = False
        """Whether a row has got through since the process last ended."""

    def score(self, batches: Iterable[Sequence[Column]]) -> Iterator[ScoredSlice]:
        job, width, place = self._job, self._job.plan.width, 0
        with Sandbox(
            lambda: job.surroundings, job.shipped.libraries, self._pool, job.executor
        ) as self._sandbox:
            for chunk in (chunk for columns in batches for chunk in _chunks(Rows(columns), width)):
                # The further columns are only carried along, so they stay in this process.
                self._chunk, start = Rows(chunk.columns[:width], place), 0
                place += len(chunk)
                for scored in self._score_or_search(self._chunk):
                    yield replace(scored, inputs=chunk[start : start + len(scored)].columns)
                    start += len(scored)

    def _score_or_search(self, rows: Rows, is_retry: bool = False) -> Iterator[ScoredSlice]:
        done = 0
        try:
            for scored in self._score(rows):
                done += len(scored)
                yield scored
            return
        except ProcessEnded as error:
            ended = error.with_traceback(None)  # Its frames would keep the rows in memory.
        # A "second death" is the second time that the same rows end a process. On a retry, these rows have already
        # been in a call that ended one. If other rows have passed since, a time-out counts as their second death.
        # A crash does not count, since an earlier row may have harmed the process.
        is_second_death = ended.timed_out and is_retry and self._has_passed_a_row
        self._has_passed_a_row = False
        if len(rows) == 1 and not done:
            yield self._retry_or_blame(rows, ended, is_second_death)
        elif done < len(rows):
            yield from self._score_in_pieces(rows[done:], ended)

    def _score_in_pieces(self, rows: Rows, ended: ProcessEnded) -> Iterator[ScoredSlice]:
        state, size = self._state, math.ceil(len(rows) / _PIECES)
        blamed_before, seconds_before = self._blamed, state.timing.seconds
        for start in range(0, len(rows), size):
            yield from self._score_or_search(rows[start : start + size], is_retry=True)
        if self._blamed > blamed_before:
            return
        # No row was at fault, so the call was too large for its time limit, or for the memory.
        if ended.timed_out:
            state.timing.allow_more((state.timing.seconds - seconds_before) / len(rows))
        elif ended.may_be_out_of_memory and ended.rows > 1:
            state.halve_batches(ended.rows)

    def _retry_or_blame(self, row: Rows, ended: ProcessEnded, is_second_death: bool) -> ScoredSlice:
        for retries_left in range(_MOST_RETRIES, -1, -1):
            was_an_outage = self._check_the_machine(row, ended, is_second_death)
            if (is_second_death and not was_an_outage) or not retries_left:
                break
            try:
                (scored,) = self._score(row)
                return scored
            except ProcessEnded as again:
                ended, is_second_death = again, True
        self._blamed += 1
        self._state.blamed_in_a_row += 1
        return self._as_failed(row, ended)

    def _check_the_machine(self, row: Rows, ended: ProcessEnded, is_second_death: bool) -> bool:
        """Checks whether the machine is at fault, and returns whether there was an outage.

        After a time-out, or after many rows have been blamed one after another, this scores a row that is known to be
        good. If that row times out too, a service is down, and this waits for the outage to end. After many blamed
        rows some row must get through, or the job fails.
        """
        state, chunk, outages = self._state, self._chunk, []
        # The driver's sample has shown that the model works, but it says nothing of a codec.
        is_model_proven = self._job.shipped.sample is not None and ended.stage not in ("decode", "reply")
        longest_run = _SMALL_BATCH + 1 if is_model_proven and len(chunk) <= _SMALL_BATCH else _SUSPICIOUS_RUN
        is_long_run = is_second_death and state.blamed_in_a_row + 1 >= longest_run

        def try_known_good_row() -> bool:
            result = self._try(state.known_good_row)
            if isinstance(result, ProcessEnded) and result.timed_out and ended.timed_out:
                outages.append(result)
                raise Retryable(f"for a row that passed before, {result}")
            return result is True

        has_passed = (ended.timed_out or is_long_run) and patiently(try_known_good_row)
        if is_long_run and not has_passed:
            # A costly model is tried only on rows that are still to come, whose answers are then kept for them.
            chunk = chunk[row.start - chunk.start :] if self._job.plan.account else chunk
            others = reversed(spread_positions(len(chunk), _SUSPICIOUS_RUN))
            if not any(self._try(chunk[at : at + 1]) is True for at in others):
                raise ModelError(f"no row gets through, so none is to blame. For each, {ended}")
        return bool(outages)

    def _try(self, row: Rows | None) -> bool | ProcessEnded:
        """Scores one row. Gives whether it passed, or how the process ended.

        With ``row=None`` the driver's sample is scored. That never gives True, since the sample is not one of the job's
        rows.
        """
        try:
            if row is None:
                self._sandbox.call(_score_sample, self._loaded, limit=self._state.timing.limit)
                return False
            (scored,) = self._score(row)
            return not scored.failures
        except ProcessEnded as ended:
            return ended

    def _score(self, rows: Rows) -> Iterator[ScoredSlice]:
        state, start = self._state, 0
        arguments = rows, state.timing, state.largest_batch
        for scored, timing in self._sandbox.call(_score, self._loaded, *arguments, limit=state.timing.limit):
            good = next((at for at in range(len(scored)) if at not in scored.failures), None)
            if good is not None:
                state.blamed_in_a_row, self._has_passed_a_row = 0, True
                if (
                    not self._job.plan.account
                ):  # A costly model would answer it from its store, which proves nothing.
                    state.known_good_row = Rows(row_at(rows.columns, start + good))
            state.timing, start = timing, start + len(scored)
            yield scored

    def _as_failed(self, row: Rows, ended: ProcessEnded) -> ScoredSlice:
        error, limit = ("timeout" if ended.timed_out else "crash", str(ended)), self._state.timing.limit
        # Writing a reply reads the request, which may be what ends the process. The second try has no request.
        for request in (row, Rows([[None]] * len(row.columns))):
            try:
                return self._sandbox.call(_fail, self._loaded, request, *error, limit=limit)
            except ProcessEnded as again:
                ended = again
        raise ModelError(f"a row's error could not be written: {ended}")


def _chunks(rows: Rows, width: int) -> Iterator[Rows]:
    """Cuts the rows so that the first ``width`` columns of each part fit in the memory budget."""
    nbytes = sum(column.nbytes for column in rows.columns[:width] if not isinstance(column, list))
    size = max(1, min(MAX_SLICE_ROWS, len(rows) * MEMORY_BUDGET // max(nbytes, 1)))
    return (rows[start : start + size] for start in range(0, len(rows), size))


# The functions that run in the supervised process


@dataclass(frozen=True)
class _LoadedJob:
    pipeline: Pipeline
    state: QueryState


def _load(job: SupervisedJob) -> _LoadedJob:
    """Loads the job's pipeline. It also scores the driver's sample, so that no row is timed for the first call."""
    started, plan, placement = time.perf_counter(), job.plan, job.placement
    model: LoadedModel | Predictor | None = job.shared_model(job) if job.shared_model else None
    if model is not None:
        # Whatever the device, the task now prepares large batches while another process runs the model.
        steps, placement = job.shipped.load_steps(), replace(placement, device="shared")
    else:
        # A model that stays on the CPU is not shared, so that each task can run it on its own core.
        placement = Placement("cpu", placement.threads) if job.shared_model else placement
        model, steps = job.shipped.load(placement, plan)
    state = _queries.get((plan.run, plan.source), lambda: QueryState(plan, steps, placement.device))
    loaded = _LoadedJob(Pipeline(plan, steps, model, placement, state, job.shipped.open_sample), state)
    _warmed_up.get((job.shipped.identity, placement), lambda: _score_sample(loaded))
    loaded.pipeline.load_seconds = time.perf_counter() - started
    return loaded


def _score_sample(loaded: _LoadedJob) -> None:
    try:
        loaded.pipeline.score_sample()
    except SpoiltProcessError as error:
        raise ModelError(f"on the sample that the driver has scored: {error.args[0]}") from error
    except Exception as error:  # The rows will meet an ordinary error of the model too, and report it.
        raise_if_fatal(error)


def _score(
    loaded: _LoadedJob, rows: Rows, timing: RowTiming, largest_batch: int | None
) -> Iterator[tuple[ScoredSlice, RowTiming]]:
    loaded.state.sizer.cap = largest_batch
    started = time.perf_counter()
    for scored in loaded.pipeline.score([rows.columns], rows.start):
        timing.note(len(scored) - len(scored.failures), time.perf_counter() - started)
        Caller.current.stopwatch.limit = timing.limit
        yield replace(scored, inputs=[]), timing
        started = time.perf_counter()


def _fail(loaded: _LoadedJob, row: Rows, stage: str, message: str) -> ScoredSlice:
    return replace(loaded.pipeline.as_failed(row.columns, stage, message), inputs=[])


# Sending rows


class Rows:
    """The columns of some consecutive rows. A value that cannot be pickled costs only its own row."""

    def __init__(self, columns: Sequence[Column], start: int = 0) -> None:
        """``start`` is the place of the first row in its task."""
        self.columns, self.start = list(columns), start

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, part: slice) -> Rows:
        return Rows([column[part] for column in self.columns], self.start + part.indices(len(self))[0])

    def __reduce__(self) -> Any:
        return Rows, (
            [list(map(_portable, c)) if isinstance(c, list) else c for c in self.columns],
            self.start,
        )


def _portable(value: Any) -> Any:
    if isinstance(value, memoryview):
        return bytes(value)
    return value if type(value) in (str, bytes, int, float, bool, type(None)) else _PickledApart(value)


@dataclass(frozen=True)
class _PickledApart:
    """Wraps an object that the user has given to ``predict``, so that a failure to pickle it costs only its row.

    Only Python objects are wrapped. The bytes of a payload are never unpickled.
    """

    value: Any

    def __reduce__(self) -> Any:
        try:
            pickled = cloudpickle.dumps(self.value)
        except Exception:
            pickled = b""
        return _unpickled, (pickled, type(self.value).__name__)


def _unpickled(pickled: bytes, type_name: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return type(type_name, (), {})()  # No reader takes this, and the row's error will name the type.
