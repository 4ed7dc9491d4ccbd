"""A ``Task`` is made on the driver, travels inside a UDF, and scores a partition in Spark's Python worker."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa
from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import SparkSession

from ..core.columns.table import table_in
from ..core.errors import ConfigError, ScoringError, hiding_secrets
from ..core.tracebacks import shorten_traceback
from ..devices.placement import device_for, identity_of, place
from ..devices.sharing import shared_as
from ..models.base import Placement
from ..models.costly.account import Account
from ..models.costly.network import LOOPBACK, PORT_SETTING, Address, listen
from ..reading.base import Column, InputColumns, type_of
from ..sandbox.client import SandboxPool
from ..sandbox.surroundings import changed_settings, follow_the_driver
from ..scoring.cache import Cache
from ..scoring.observers import ErrorPolicy, Observer
from ..scoring.pipeline import Pipeline, QueryState
from ..scoring.plan import Plan
from ..scoring.results import ScoredSlice
from ..scoring.shipped import ShippedModel
from ..scoring.supervisor import SupervisedJob, Supervisor, SupervisorState
from .session import is_connect, runs_here
from .shipping import ship
from .surroundings import surroundings, this_executor, while_wanted

if TYPE_CHECKING:  # A worker needs none of the planning.
    from ..planning.job import Job
    from ..planning.planner import Planner

log = logging.getLogger(__name__)

BY_POSITION = InputColumns("column", ())
"""The source of a UDF's plan, whose columns are not known until it is called."""
SHARED_DEVICES = ("cuda",)
"""The kinds of device on which an executor's tasks share one model."""
_MICRO_BATCH = ("sql.streaming.queryId", "streaming.sql.batchId")
"""The properties that Spark sets in the tasks of a stream."""

# A worker keeps these from one task to the next.
_queries = Cache(max_entries=32)
_sandboxes = SandboxPool()

# The driver keeps these. Holding a Scorer's latest task keeps its broadcasts alive for the next one.
_latest: weakref.WeakKeyDictionary[Planner, Task] = weakref.WeakKeyDictionary()
_accumulators: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()

Scores = Iterator[ScoredSlice]


class Work(Protocol):
    """What a UDF runs: a ``Task``, or something built on one, as a stream has."""

    @property
    def schema(self) -> pa.Schema: ...

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores: ...


@dataclass(frozen=True)
class Task:
    plan: Plan
    shipped: ShippedModel
    device: str
    shared_devices: tuple[str, ...]
    warnings: bytes | None
    """A pickled accumulator that takes warnings to the driver.

    It is unpickled only when there is a warning, since an unpickled accumulator reports after every task.
    """
    observer: Observer | None = None
    """Sees each scored slice. A task with an observer leaves ``max_error_rate`` to it, and does not apply it itself."""
    unpack: Callable[[Sequence[Column]], Sequence[Column]] | None = None
    """Where a shortcut has changed the columns that Spark sends, this turns them back into the plan's."""
    library_settings: dict[str, Any] = field(default_factory=changed_settings)

    @classmethod
    def prepare(
        cls,
        spark: SparkSession,
        planner: Planner,
        job: Job,
        slot: str | None = None,
        observer: Observer | None = None,
    ) -> Task:
        """Ships the job's model. Models that share a ``slot`` replace each other in the workers' memory."""
        plan = job.plan
        device = "cpu" if plan.only_reads else device_for(job.recipe, plan.settings.device)
        if runs_here(spark):
            place(device)  # This raises now if the GPU is missing, and not in the first task.
        send = functools.partial(ship, spark, is_passing=slot is not None)
        shipped = ShippedModel.pack(
            job.recipe, job.pickled(), job.steps, job.sample, send, slot, job.reference()
        )
        shipped = replace(shipped, owner=planner.id, generation=planner.generation)
        if plan.account:
            plan = replace(plan, account=_account_on_spark(plan.account, spark))
        if observer:
            plan = replace(plan, settings=replace(plan.settings, max_error_rate=None))
        task = _latest[planner] = cls(plan, shipped, device, SHARED_DEVICES, _accumulator_of(spark), observer)
        return task

    @property
    def schema(self) -> pa.Schema:
        return self.plan.schema

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores:
        self.shipped.secrets.receive()
        follow_the_driver(self.library_settings)
        batches = (columns for columns in batches if len(columns[0]))
        scores = self._scores(map(self.unpack, batches) if self.unpack else batches)
        try:
            with hiding_secrets():
                yield from self.observer(scores) if self.observer else scores
        except ScoringError as error:
            shorten_traceback(error)
            raise error

    def _scores(self, batches: Iterator[Sequence[Column]]) -> Scores:
        if (first := next(batches, None)) is None:  # An empty partition loads no model.
            return
        batches = itertools.chain([first], batches)
        plan = self.plan if self.plan.source.columns else _with_source_for(first, self.plan)
        if other := self.shipped.other_versions:
            advice = "zoo-spark-serving pack gives the workers the driver's versions"
            _warn_once(self.warnings, f"{other}, on a worker. {advice}")
        context = TaskContext.get()
        placement = self._placement(context)
        is_shared = placement.device.partition(":")[0] in self.shared_devices
        plan = replace(plan, account=_account_in_task(plan.account, context)) if plan.account else plan
        if plan.settings.isolates(on_gpu=is_shared, is_retry=context.attemptNumber() > 0):
            scores = self._supervisor(plan, placement, is_shared).score(batches)
        else:
            scores = self._in_this_process(plan, placement, batches)
        policy = _queries.get((plan.run, plan.source, ErrorPolicy), lambda: ErrorPolicy(plan.settings))
        with plan.account.as_a_task() if plan.account else contextlib.nullcontext():
            if (
                plan.account and not plan.timings
            ):  # A run and a stream, which ask for timings, read all their rows.
                tasks = _queries.get((plan.run, plan.account.stage), itertools.count)
                scores = while_wanted(scores, is_first_task=not next(tasks))
            yield from policy(scores)

    def _in_this_process(
        self, plan: Plan, placement: Placement, batches: Iterable[Sequence[Column]]
    ) -> Scores:
        started = time.perf_counter()
        model, steps = self.shipped.load(placement, plan)
        state = _queries.get((plan.run, plan.source), lambda: QueryState(plan, steps, placement.device))
        pipeline = Pipeline(plan, steps, model, placement, state, self.shipped.open_sample)
        pipeline.load_seconds = time.perf_counter() - started
        with model.in_use():
            yield from pipeline.score(batches)

    def _supervisor(self, plan: Plan, placement: Placement, is_shared: bool) -> Supervisor:
        # Spark Connect keeps each session's files and modules apart, so sessions must not share a process.
        session = os.environ.get("SPARK_JOB_ARTIFACT_UUID", "")
        shared = shared_as(f"{identity_of(placement.device)} {session}") if is_shared else None
        job = SupervisedJob(plan, self.shipped, placement, surroundings(), this_executor(), shared)
        state = _queries.get((plan.run, plan.source, SupervisorState), lambda: SupervisorState.start(plan))
        return Supervisor(job, _sandboxes, state)

    def _placement(self, context: TaskContext) -> Placement:
        gpus = (context.resources() or {}).get("gpu")
        # A worker that holds the model itself must keep to one GPU, whichever partition it gets.
        turn = os.getpid() if self.plan.settings.isolate is False else context.partitionId()
        return place(self.device, max(1, int(context.cpus())), gpus and list(gpus.addresses), turn)


def _with_source_for(columns: Sequence[Column], plan: Plan) -> Plan:
    """Matches a UDF's arguments to the model's inputs, now that their number and types are known."""
    table, keys = table_in(plan.signature.inputs), plan.info.key_columns
    inputs = tuple(table.names if table else plan.signature.inputs)
    names = tuple(f"argument {position + 1}" for position in range(len(columns) - len(keys)))
    if not names or (len(names) > 1 and len(inputs) not in (1, len(names))):
        raise ConfigError(f"expected one column for each of {[*inputs, *keys]}, got {len(columns)} arguments")
    if len(names) == 1:
        source = InputColumns("column", names)
    elif len(inputs) == 1:  # A UDF's arguments have positions, but no names.
        source = InputColumns("features", names, ("",) * len(names))
    else:
        source = InputColumns("named", names, inputs)
    source = replace(
        source, for_table=bool(table), local_times=True, text_is_literal=plan.source.text_is_literal,
        names_files=plan.source.names_files,
    )  # fmt: skip
    source.check_types(list(map(type_of, columns[: len(names)])))
    return replace(plan, source=source)


# Filling in a costly model's account: where the driver's ledger is, and which task is running


def _account_on_spark(account: Account, spark: SparkSession) -> Account:
    """Under Spark Connect the workers cannot be expected to reach this process, so there is no shared ledger."""
    account = replace(account, is_on_spark=True, is_one_process=False)
    return account if is_connect(spark) else replace(account, ledger=driver_address(spark))


def driver_address(spark: SparkSession) -> Address:
    """Has the driver listen for its workers, unless it does so already."""
    if not (port := spark.conf.get(PORT_SETTING, None) or "0").isdecimal():
        raise ConfigError(f"{PORT_SETTING} must be the number of a port, got {port!r}")
    if runs_here(spark):
        return listen(LOOPBACK, LOOPBACK, int(port))
    host = spark.conf.get("spark.driver.host").strip("[]")
    return listen((spark.conf.get("spark.driver.bindAddress", None) or host).strip("[]"), host, int(port))


def _account_in_task(account: Account, context: TaskContext) -> Account:
    """The store goes beside the executor's shuffle files, which Spark removes when the executor ends."""
    from pyspark import SparkFiles

    parent = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or SparkFiles.getRootDirectory()
    (folder := Path(parent, "zoo-spark-serving")).mkdir(0o700, parents=True, exist_ok=True)
    micro_batch = "".join(f"/{value}" for name in _MICRO_BATCH if (value := context.getLocalProperty(name)))
    stage, task = str(context.stageId()), str(context.partitionId())
    account = replace(account, store=str(folder / "answers"), micro_batch=micro_batch, stage=stage, task=task)
    if account.is_deterministic:
        return account
    # One task may run the same UDF twice, and each use must draw samples of its own.
    return replace(
        account, task=f"{task}#{account.open_store().turn(f'{account.job} {context.taskAttemptId()}')}"
    )


# Showing a worker's warning on the driver, since few people read an executor's log


def _accumulator_of(spark: SparkSession) -> bytes | None:
    # Connect has no accumulators, and local workers write to the driver's own terminal anyway.
    if is_connect(spark) or runs_here(spark):
        return None
    if (context := spark.sparkContext) not in _accumulators:
        _accumulators[context] = pickle.dumps(context.accumulator(frozenset(), _LogNewTexts()))
    return _accumulators[context]


@functools.cache
def _warn_once(accumulator: bytes | None, text: str) -> None:
    if accumulator:
        pickle.loads(accumulator).add(frozenset([text]))
    else:
        log.warning(text)


class _LogNewTexts(AccumulatorParam):
    """Merges sets of warnings for an accumulator, and logs each warning that is new.

    Spark runs the merge on a worker when a text is added, and again on the driver when the task has ended.
    """

    def zero(self, value: frozenset[str]) -> frozenset[str]:
        return frozenset()

    def addInPlace(self, seen: frozenset[str], texts: frozenset[str]) -> frozenset[str]:
        for text in texts - seen:
            log.warning(text)
        return seen | texts
