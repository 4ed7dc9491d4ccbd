"""The requests by which a supervised process scores rows. This code runs in that process."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from ..core.errors import ModelError, SpoiltProcessError
from ..devices.shared_model import SharedModel
from ..models.base import Placement
from ..models.blame import raise_if_fatal
from ..models.loaded import LoadedModel
from ..sandbox.stopwatch import TimeLimit
from ..scoring.cache import Cache
from ..scoring.calls import Predictor
from ..scoring.pipeline import Pipeline, QueryState
from ..scoring.plan import Steps
from .assignment import Assignment
from .host import Host
from .messages import Portion
from .pace import Pace
from .rows import Rows

_queries = Cache(max_entries=16)
_warm = Cache(max_entries=64)


@dataclass(frozen=True)
class Answered:
    """The results of some consecutive rows."""

    results: dict[str, pa.Array]
    failures: Mapping[int, tuple[str, str]]
    """Those that count for ``on_error`` and ``max_error_rate``."""
    seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.results["error"])

    def count_in(self, pace: Pace) -> None:
        pace.note(len(self) - len(self.failures), self.seconds)


@dataclass(frozen=True)
class _Opened:
    pipeline: Pipeline
    learnt: QueryState


@dataclass(frozen=True)
class Open:
    """Loads, and scores the driver's sample. If the process ends in this, no row is to blame."""

    assignment: Assignment

    def run(self, host: Host) -> None:
        started, work = time.perf_counter(), self.assignment
        host.state, host.stopwatch.limit = None, work.warm_up_limit
        work.surroundings.enter()
        model, steps, placement = self._load(host)
        plan, key = work.plan, (work.plan.run, work.plan.source)
        learnt = _queries.get(key, lambda: QueryState(plan, steps, placement.device))
        pipeline = Pipeline(plan, steps, model, placement, learnt, work.cargo.open_sample)
        _warm.get((work.cargo.identity, placement), lambda: _warm_up(pipeline))
        pipeline.load_seconds = time.perf_counter() - started
        host.state = _Opened(pipeline, learnt)

    def _load(self, host: Host) -> tuple[LoadedModel | Predictor, Steps, Placement]:
        work, placement = self.assignment, self.assignment.placement
        if work.share is not None:
            if (shared := SharedModel(work, host)).attach():
                return shared, work.cargo.load_steps(), placement
            placement = Placement("cpu", placement.threads)  # where each task can have its own core
        return *work.cargo.load(placement, work.plan), placement


def _warm_up(pipeline: Pipeline) -> None:
    try:
        pipeline.score_sample()
    except SpoiltProcessError as error:
        raise ModelError(f"on the sample that the driver has scored: {error.args[0]}") from error
    except Exception as error:
        raise_if_fatal(error)


@dataclass(frozen=True)
class Score:
    """Answers in portions."""

    rows: Rows
    pace: Pace
    largest_batch: int | None

    def run(self, host: Host) -> None:
        opened: _Opened = host.state
        host.stopwatch.limit = self.pace.limit
        opened.learnt.sizer.cap = self.largest_batch
        started = time.perf_counter()
        for scored in opened.pipeline.score([self.rows.columns]):
            answered = Answered(scored.results, scored.failures, time.perf_counter() - started)
            answered.count_in(self.pace)
            host.stopwatch.limit = self.pace.limit
            host.tell(Portion(answered))
            started = time.perf_counter()


@dataclass(frozen=True)
class ScoreSample:
    """Shows whether the model still answers in time."""

    limit: TimeLimit

    def run(self, host: Host) -> None:
        host.stopwatch.limit = self.limit
        _warm_up(host.state.pipeline)


@dataclass(frozen=True)
class Fail:
    """Gives one row an error, and where replies are wanted, the reply that says so."""

    row: Rows
    stage: str
    message: str
    limit: TimeLimit

    def run(self, host: Host) -> Answered:
        opened: _Opened = host.state
        host.stopwatch.limit = self.limit
        scored = opened.pipeline.as_failed(self.row.columns, self.stage, self.message)
        return Answered(scored.results, scored.failures)
