"""Scoring through a supervised process, and finding the row when that process ends."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..core.errors import ModelError, Retryable
from ..models.outages import patiently
from ..reading.blocks import MEMORY_BUDGET
from ..reading.columns import Column, row_at, spread_positions
from ..sandbox.process import Death, Verdict
from ..scoring.pipeline import MAX_SLICE_ROWS
from ..scoring.plan import Plan
from ..scoring.results import ScoredSlice
from .assignment import Assignment
from .inside import Answered, Fail, Open, Score, ScoreSample
from .link import Link, Pool
from .pace import Pace
from .rows import Rows

_PIECES = 128
"""A death costs a reload or a time-out, and a call next to nothing. Two such cuts bring any chunk down to a row."""
_SUSPICIOUS_RUN = 8
_FEW_ROWS = 64
"""So many may all be deadly, as in a stream's small batch, where the driver's sample gets through."""
_MOST_STALLS = 3
"""A row after which the service stalls so often is what stalls it."""
_CAP_SECONDS = 300


@dataclass
class Lessons:
    """What a worker keeps between the supervised tasks of one query."""

    pace: Pace
    good_row: Rows | None = None
    blamed_in_a_row: int = 0
    _cap: int = MAX_SLICE_ROWS
    _capped_until: float = 0.0

    @classmethod
    def start(cls, plan: Plan) -> Lessons:
        return cls(Pace(plan.settings.timeout, plan.signature.seconds))

    @property
    def largest_batch(self) -> int | None:
        """It lapses, since it may have been a neighbour that took the memory."""
        return self._cap if time.monotonic() < self._capped_until else None

    def learn_from(self, false_alarm: Verdict, row_seconds: float) -> None:
        """The rows of a call that ended the process have all been answered since, in ``row_seconds`` each."""
        if false_alarm.timed_out:
            self.pace.allow_more(row_seconds)
        elif false_alarm.was_killed and false_alarm.rows > 1:
            self._cap = min(self.largest_batch or MAX_SLICE_ROWS, false_alarm.rows // 2)
            self._capped_until = time.monotonic() + _CAP_SECONDS


class Supervisor:
    """Scores as a ``Pipeline`` does. A row is blamed only once it has ended a process all by itself."""

    def __init__(self, assignment: Assignment, pool: Pool, lessons: Lessons) -> None:
        self._assignment, self._pool, self._lessons = assignment, pool, lessons
        self._plan = assignment.plan
        self._blamed = 0
        self._was_answering = False
        """Whether a row has got through since the last death."""

    def score(self, batches: Iterable[Sequence[Column]]) -> Iterator[ScoredSlice]:
        width = len(self._plan.source.columns) + len(self._plan.info.key_columns)
        with self._pool.borrowed(self._assignment.home) as self._link:
            for chunk in (chunk for columns in batches for chunk in _chunks(Rows(columns), width)):
                self._chunk, start = Rows(chunk.columns[:width]), 0  # the others only ride along
                for answered in self._scored(self._chunk):
                    answered.count_in(self._lessons.pace)
                    yield ScoredSlice(
                        chunk[start : start + len(answered)].columns, answered.results, answered.failures
                    )
                    start += len(answered)

    def _scored(self, rows: Rows, is_suspect: bool = False) -> Iterator[Answered]:
        done = 0
        try:
            for answered in self._ask(rows):
                self._note_survivors(rows[done:], answered)
                done += len(answered)
                yield answered
            return
        except Death as death:
            verdict = death.verdict
        was_answering, self._was_answering = self._was_answering, False
        if len(rows) == 1 and not done:
            yield self._judged(rows, verdict, is_proven=verdict.timed_out and is_suspect and was_answering)
        elif done < len(rows):
            yield from self._in_pieces(rows[done:], verdict)

    def _in_pieces(self, rows: Rows, verdict: Verdict) -> Iterator[Answered]:
        size, blamed_before, seconds = math.ceil(len(rows) / _PIECES), self._blamed, 0.0
        for start in range(0, len(rows), size):
            for answered in self._scored(rows[start : start + size], is_suspect=True):
                seconds += answered.seconds
                yield answered
        if self._blamed == blamed_before:
            self._lessons.learn_from(verdict, seconds / len(rows))

    def _judged(self, row: Rows, verdict: Verdict, is_proven: bool) -> Answered:
        """It takes two deaths. After a crash, the second is in a new process, which no earlier row has harmed."""
        if verdict.timed_out:
            is_proven &= not self._waited_out_a_stall()
        for _ in range(_MOST_STALLS):
            if is_proven:
                break
            try:
                (answered,) = self._ask(row)
                self._note_survivors(row, answered)
                return answered
            except Death as death:
                verdict = death.verdict
            is_proven = not (verdict.timed_out and self._waited_out_a_stall())
        self._blamed += 1
        self._lessons.blamed_in_a_row += 1
        if self._lessons.blamed_in_a_row >= self._tolerated_run(verdict):
            self._require_a_survivor(verdict)
        return self._failed(row, verdict)

    def _waited_out_a_stall(self) -> bool:
        """A service that has stopped answering makes good rows time out too."""
        stalls: list[Verdict] = []

        def ask_a_witness() -> None:
            good_row = self._lessons.good_row
            try:
                list(self._ask(good_row)) if good_row else self._ready().ask(
                    ScoreSample(self._lessons.pace.limit)
                )
            except Death as death:
                if death.verdict.timed_out:
                    stalls.append(death.verdict)
                    raise Retryable(f"for a row that passed before, {self._told(death.verdict)}") from None

        patiently(ask_a_witness)
        return bool(stalls)

    def _tolerated_run(self, verdict: Verdict) -> int:
        sample_vouches = self._assignment.cargo.sample is not None and verdict.stage not in (
            "decode",
            "reply",
        )
        return _FEW_ROWS + 1 if sample_vouches and len(self._chunk) <= _FEW_ROWS else _SUSPICIOUS_RUN

    def _require_a_survivor(self, verdict: Verdict) -> None:
        spread = (
            self._chunk[at : at + 1] for at in reversed(spread_positions(len(self._chunk), _SUSPICIOUS_RUN))
        )
        for row in filter(None, (self._lessons.good_row, *spread)):
            try:
                if not any(answered.failures for answered in list(self._ask(row))):
                    self._lessons.good_row, self._lessons.blamed_in_a_row = Rows(row_at(row.columns, 0)), 0
                    return
            except Death:
                continue
        raise ModelError(f"no row gets through, so none is to blame. For each, {self._told(verdict)}")

    def _failed(self, row: Rows, verdict: Verdict) -> Answered:
        stage, message = "timeout" if verdict.timed_out else "crash", self._told(verdict)
        # A reply looks at its request, and that may be the very thing that kills.
        for request in (row, Rows([[None]] * len(row.columns))):
            try:
                answered: Answered = self._ready().ask(
                    Fail(request, stage, message, self._lessons.pace.limit)
                )
                return answered
            except Death as death:
                verdict = death.verdict
        raise ModelError(f"a row's error could not be written: {self._told(verdict)}")

    def _note_survivors(self, rows: Rows, answered: Answered) -> None:
        good = next((at for at in range(len(answered)) if at not in answered.failures), None)
        if good is not None:
            self._was_answering = True
            self._lessons.good_row, self._lessons.blamed_in_a_row = Rows(row_at(rows.columns, good)), 0

    def _told(self, verdict: Verdict) -> str:
        timeout = self._plan.settings.timeout
        if verdict.timed_out and timeout is not None:
            return f"{verdict.where} did not finish within timeout={timeout:g} s"
        return str(verdict)

    def _ask(self, rows: Rows) -> Iterator[Answered]:
        return self._ready().portions(Score(rows, self._lessons.pace, self._lessons.largest_batch))

    def _ready(self) -> Link:
        link, deaths = self._link, 0
        while not link.is_prepared_for(self):
            try:
                cargo = link.offer(self._assignment.cargo)
                link.prepare_for(self, Open(dataclasses.replace(self._assignment, cargo=cargo)))
            except Death as death:
                deaths += 1
                if deaths > 1 or death.verdict.timed_out:
                    raise ModelError(
                        f"the model's process ends before it gets any row, so none is to blame: {death.verdict}"
                    ) from None
        return link


def _chunks(rows: Rows, width: int) -> Iterator[Rows]:
    """What crosses at one time."""
    nbytes = sum(column.nbytes for column in rows.columns[:width] if not isinstance(column, list))
    size = max(1, min(MAX_SLICE_ROWS, len(rows) * MEMORY_BUDGET // max(nbytes, 1)))
    return (rows[start : start + size] for start in range(0, len(rows), size))
