"""What runs in Spark's Python worker, whichever binding calls it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession

from ..core.columns.table import table_in
from ..core.errors import ConfigError, hiding_secrets
from ..devices.placement import device_for, place
from ..models.base import Placement
from ..reading.columns import Column, InputColumns
from ..reading.tables import type_of
from ..scoring.cache import Cache
from ..scoring.observers import ErrorPolicy, Observer
from ..scoring.pipeline import Pipeline, QueryState
from ..scoring.plan import Plan
from ..scoring.results import ScoredSlice
from ..scoring.shipped import ShippedModel
from ..supervised.assignment import Assignment
from ..supervised.library_settings import changed_settings, follow_the_driver
from ..supervised.link import Pool
from ..supervised.supervisor import Lessons, Supervisor
from .notices import Notices
from .session import is_local
from .shipping import is_connect, ship
from .surroundings import executor_home, surroundings

if TYPE_CHECKING:  # A worker needs none of the planning.
    from ..planning.job import Job
    from ..planning.planner import Planner

BY_POSITION = InputColumns("column", ())
"""For a UDF, whose columns are not known until it is called."""

SHARED_DEVICES = ("cuda",)
"""The kinds of device on which an executor's tasks share one model."""

_queries = Cache(max_entries=32)
_supervised = Pool()
_latest: weakref.WeakKeyDictionary[Planner, Task] = weakref.WeakKeyDictionary()
"""On the driver. Holding a Scorer's latest task keeps its broadcasts for the next."""

Scores = Iterator[ScoredSlice]


class Work(Protocol):
    """What a UDF runs: a ``Task``, or something built on one."""

    @property
    def schema(self) -> pa.Schema: ...

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores: ...


@dataclass(frozen=True)
class Task:
    plan: Plan
    cargo: ShippedModel
    device: str
    shared_devices: tuple[str, ...]
    notices: Notices
    observer: Observer | None = None
    """It sees the task's results pass, and judges ``max_error_rate`` in place of the worker."""
    library_settings: dict[str, Any] = dataclasses.field(default_factory=changed_settings)

    @classmethod
    def prepare(
        cls,
        spark: SparkSession,
        planner: Planner,
        job: Job,
        slot: str | None = None,
        observer: Observer | None = None,
    ) -> Task:
        """Models that share a ``slot`` replace each other in the workers' memory."""
        device = device_for(job.recipe, job.plan.settings.device)
        if not is_connect(spark) and is_local(spark.sparkContext.master):
            place(device)  # the workers are this machine, so a missing GPU is known now
        send = functools.partial(ship, spark, is_passing=slot is not None)
        cargo = ShippedModel.pack(
            job.recipe, job.pickled(), job.steps, job.sample, send, slot, job.reference()
        )
        cargo, plan = dataclasses.replace(cargo, owner=planner.id, generation=planner.generation), job.plan
        if observer:
            plan = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, max_error_rate=None))
        task = _latest[planner] = cls(plan, cargo, device, SHARED_DEVICES, Notices.of(spark), observer)
        return task

    @property
    def schema(self) -> pa.Schema:
        return self.plan.schema

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores:
        self.cargo.secrets.receive()
        follow_the_driver(self.library_settings)
        with hiding_secrets():
            yield from self.observer(self._scores(batches)) if self.observer else self._scores(batches)

    def _scores(self, batches: Iterable[Sequence[Column]]) -> Scores:
        batches = (columns for columns in batches if len(columns[0]))
        first = next(batches, None)
        if first is None:  # an empty partition loads nothing
            return
        plan = self.plan if self.plan.source.columns else _with_source_for(first, self.plan)
        if other := self.cargo.other_versions:
            self.notices.warn(
                f"{other}, on a worker. zoo-spark-serving pack gives the workers the driver's versions"
            )
        context = TaskContext.get()
        placement = self._placement(context)
        is_shared = placement.device.partition(":")[0] in self.shared_devices
        batches = itertools.chain([first], batches)
        if plan.settings.isolates(on_gpu=is_shared, is_retry=context.attemptNumber() > 0):
            scores = self._supervisor(plan, placement, is_shared).score(batches)
        else:
            scores = self._in_this_process(plan, placement, batches)
        yield from _queries.get((plan.run, plan.source, ErrorPolicy), lambda: ErrorPolicy(plan.settings))(
            scores
        )

    def _in_this_process(
        self, plan: Plan, placement: Placement, batches: Iterable[Sequence[Column]]
    ) -> Scores:
        started = time.perf_counter()
        model, steps = self.cargo.load(placement, plan)
        learnt = _queries.get((plan.run, plan.source), lambda: QueryState(plan, steps, placement.device))
        pipeline = Pipeline(plan, steps, model, placement, learnt, self.cargo.open_sample)
        pipeline.load_seconds = time.perf_counter() - started
        with model.in_use():
            yield from pipeline.score(batches)

    def _supervisor(self, plan: Plan, placement: Placement, is_shared: bool) -> Supervisor:
        # Spark Connect keeps each session's files and modules apart, and so must we.
        share = f"{placement.device} {os.environ.get('SPARK_JOB_ARTIFACT_UUID', '')}" if is_shared else None
        assignment = Assignment(plan, self.cargo, placement, surroundings(), executor_home(), share)
        lessons = _queries.get((plan.run, plan.source, Lessons), lambda: Lessons.start(plan))
        return Supervisor(assignment, _supervised, lessons)

    def _placement(self, context: TaskContext) -> Placement:
        gpus = (context.resources() or {}).get("gpu")
        # A worker that holds the model itself keeps to one GPU.
        turn = os.getpid() if self.plan.settings.isolate is False else context.partitionId()
        return place(self.device, max(1, int(context.cpus())), gpus and list(gpus.addresses), turn)


def _with_source_for(columns: Sequence[Column], plan: Plan) -> Plan:
    table, keys = table_in(plan.signature.inputs), plan.info.key_columns
    inputs = tuple(table.names if table else plan.signature.inputs)
    names = tuple(f"argument {position + 1}" for position in range(len(columns) - len(keys)))
    if not names or (len(names) > 1 and len(inputs) not in (1, len(names))):
        raise ConfigError(f"expected one column for each of {[*inputs, *keys]}, got {len(columns)} arguments")
    if len(names) == 1:
        source = InputColumns("column", names)
    elif len(inputs) == 1:  # a UDF's arguments have positions and no names
        source = InputColumns("features", names, ("",) * len(names))
    else:
        source = InputColumns("named", names, inputs)
    source = dataclasses.replace(
        source, for_table=bool(table), local_times=True, text_is_literal=plan.source.text_is_literal
    )
    source.check_types(list(map(type_of, columns[: len(names)])))
    return dataclasses.replace(plan, source=source)
