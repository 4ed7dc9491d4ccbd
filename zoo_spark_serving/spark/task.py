"""What runs in Spark's Python worker, whichever binding calls it."""

from __future__ import annotations

import dataclasses
import itertools
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession

from ..columns.table import table_in
from ..errors import ConfigError
from ..models.base import Placement
from ..models.loaded import LoadedModel, failing_the_job, load_model
from ..models.pickling.pickled import Pickled
from ..runtime.hosting.cache import Cache
from ..runtime.hosting.placement import place
from ..runtime.plan import Plan, Steps
from ..runtime.reading.columns import Column, InputColumns
from ..runtime.reading.tables import type_of
from ..runtime.scoring.pipeline import Learnt, Pipeline
from .session import is_local
from .shipping import Shipped, is_connect, ship

if TYPE_CHECKING:  # A worker needs none of the planning.
    from ..runtime.planning.job import Job
    from ..runtime.planning.planner import Planner

BY_POSITION = InputColumns("column", ())
"""For a UDF, whose columns are not known until it is called."""

_models = Cache(max_entries=8, max_bytes=4 * 2**30, freeze=True, on_drop=lambda loaded: loaded[0].close())
_steps = Cache(max_entries=8, max_bytes=2**30)
_queries = Cache(max_entries=16)
_latest: weakref.WeakKeyDictionary[Planner, Task] = weakref.WeakKeyDictionary()
"""On the driver. Holding a Scorer's latest task keeps its broadcasts for the next."""


@dataclass(frozen=True)
class Task:
    plan: Plan
    model: Shipped
    steps: Shipped | None
    """None where they share a class with the model, and so travel in its pickle."""
    slot: str | None = None

    @classmethod
    def prepare(cls, spark: SparkSession, planner: Planner, job: Job, slot: str | None = None) -> Task:
        """Models that share a ``slot`` replace each other in the workers' memory."""
        if not is_connect(spark) and is_local(spark.sparkContext.master):
            place(job.plan.settings.device)  # the workers are this machine, so a missing GPU is known now
        model, steps = job.pickled(), Pickled(job.steps, "preprocess, postprocess or the codec")
        if model.classes & steps.classes:
            task = cls(job.plan, ship(spark, Pickled((job.recipe, job.steps), "the model")), None, slot)
        else:
            task = cls(job.plan, ship(spark, model), ship(spark, steps, inline_if_small=True), slot)
        _latest[planner] = task
        return task

    def score(self, batches: Iterable[Sequence[Column]]) -> Iterator[tuple[list[Column], list[pa.Array]]]:
        batches = (columns for columns in batches if len(columns[0]))
        first = next(batches, None)
        if first is None:  # an empty partition loads nothing
            return
        started = time.perf_counter()
        plan = self.plan if self.plan.source.columns else _with_source_for(first, self.plan)
        placement = _task_placement(plan.settings.device)
        key = (self.model.digest, placement)
        model, steps = _models.get(key, lambda: self._load_model(placement), self.model.nbytes, self.slot)
        steps = steps or self._load_steps()
        learnt = _queries.get((plan.run, plan.source), lambda: Learnt.start(plan, steps, placement.device))
        pipeline = Pipeline(plan, steps, model, placement, learnt)
        pipeline.load_seconds = time.perf_counter() - started
        with model.in_use():
            yield from pipeline.score(itertools.chain([first], batches))

    def _load_model(self, placement: Placement) -> tuple[LoadedModel, Steps | None]:
        with failing_the_job("the model"):
            recipe, steps = (self.model.open(), None) if self.steps else self.model.open()
        return load_model(recipe, placement), steps

    def _load_steps(self) -> Steps:
        assert self.steps is not None
        with failing_the_job("processing"):
            return _steps.get(self.steps.digest, self.steps.open, self.steps.nbytes, self.slot)


def _task_placement(device: str) -> Placement:
    context = TaskContext.get()
    gpus = (context.resources() or {}).get("gpu")
    return place(device, max(1, int(context.cpus())), gpus and list(gpus.addresses))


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
    source = dataclasses.replace(source, for_table=bool(table), local_times=True)
    source.check_types(list(map(type_of, columns[: len(names)])))
    return dataclasses.replace(plan, source=source)
