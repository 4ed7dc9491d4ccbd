"""A stream's settings, and the steps from them to a running query."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from ..core.errors import ConfigError, Retryable
from ..scorer import Scorer, planner_of
from ..spark.session import is_connect
from .base import Messages, Sink, SinkSetup, Source
from .checkpoint import Checkpoint
from .query import ServingQuery
from .scoring.flows import flow_for
from .scoring.preparing import Prepare, prepared
from .scoring.selection import Fields, Selection
from .tuning import tuned_for_streams
from .versions.folder import ModelVersions
from .versions.following import Follower
from .watching.monitor import Monitor
from .watching.watch import Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamJob:
    """The arguments of ``serve``, checked as far as that needs no Spark."""

    source: Source
    sink: Sink
    checkpoint: str | os.PathLike[str]
    fields: Fields | None = None
    keep: Fields | None = None
    prepare: Prepare | None = None
    max_batch: int | None = None
    interval: float = 0
    until_caught_up: bool = False
    metrics: int | str | None = None
    stall_seconds: float | None = None
    optional: Fields | None = None

    def __post_init__(self) -> None:
        source, most, stall = self.source, self.max_batch, self.stall_seconds
        for end, base in (source, Source), (self.sink, Sink):
            if not isinstance(end, base):
                kind = base.__name__
                raise ConfigError(
                    f"{kind.lower()} must be a {kind}, such as Kafka{kind}, got {type(end).__name__}"
                )
        if self.until_caught_up and not source.can_catch_up:
            raise ConfigError(
                f"until_caught_up does not work with a {type(source).__name__}, which has no end"
            )
        if place := source.reads(self.sink):
            raise ConfigError(f"the job would read its own messages from {place} without end")
        if not 0 <= self.interval < math.inf:
            raise ConfigError(f"interval must be 0 or more seconds, got {self.interval!r}")
        if self.until_caught_up and self.interval:
            raise ConfigError("until_caught_up runs batches back to back, so it takes no interval")
        if most is not None and (not isinstance(most, int) or most < 1):
            raise ConfigError(f"max_batch must be a whole number of 1 or more, got {most!r}")
        if stall is not None and not (isinstance(stall, numbers.Real) and float(stall) > 0):
            raise ConfigError(f"stall_seconds must be more than 0, got {stall!r}")

    @property
    def needs_kafka_connector(self) -> bool:
        return self.source.needs_kafka_connector or self.sink.needs_kafka_connector

    def monitor(self) -> Monitor:
        return Monitor(self.metrics, self.stall_seconds, self.interval)

    def start(
        self, model: Any, spark: SparkSession, monitor: Monitor, owned: contextlib.ExitStack | None = None
    ) -> ServingQuery:
        """What is ``owned`` becomes the query's once it runs, and is closed when it ends."""
        if is_connect(spark):
            raise ConfigError(
                "serve needs a driver of its own, so run it locally or under spark-submit; over Spark Connect, "
                "call scorer.transform on a streaming DataFrame"
            )
        with owned or contextlib.ExitStack() as resources:
            messages = self.source.open(spark, self.max_batch or self.source.default_max_batch)
            state = Checkpoint(spark, os.fspath(self.checkpoint))
            self.source.check_apart(spark, self.sink, state)
            has_its_claim = resources.enter_context(state.claimed())
            self._check_route(state)
            tracker = resources.enter_context(contextlib.closing(self.source.track(spark, state)))
            _check_registry(messages, state)
            messages = messages if self.prepare is None else prepared(messages, self.prepare)
            model = _opened(model, spark, state, resources)
            follower = model if isinstance(model, Follower) else None
            selection = self._selection(
                messages, follower.newest.versions[0].model.scorer if follower else model
            )
            output = self.sink.open(
                SinkSetup(spark, selection.messages, state, bool(follower), selection.kept())
            )
            flow = flow_for(model, selection, output, monitor.breaker)
            self._note_route(state)
            with tuned_for_streams(spark, state.root.is_local):
                writer = flow.writer.option("checkpointLocation", os.fspath(self.checkpoint))
                query = ServingQuery(writer.trigger(**self._trigger()).start(), flow)
            troubles = [functools.partial(end.trouble, spark) for end in (self.source, self.sink)]
            watch = Watch(
                query, flow, tracker, follower, monitor, troubles, has_its_claim, self.prepare is not None
            )
            watch.start(resources.pop_all())
        return query

    def _selection(self, messages: Messages, scorer: Scorer) -> Selection:
        selection, setup = (
            Selection.of(messages, self.fields, self.keep, self.optional),
            planner_of(scorer).setup,
        )
        format, columns = setup.package.format, setup.table.names if setup.table else []
        may_be_zoos = isinstance(format, str) and (format == "auto" or format.startswith("zoo-"))
        if (
            may_be_zoos
            and self.fields is None
            and {"uri", "data"}.isdisjoint([*columns, *selection.keep.values()])
        ):
            return dataclasses.replace(selection, messages=self.source.unwrapped(messages))
        return selection

    @property
    def _route(self) -> dict[str, str]:
        return {"source": type(self.source).__name__, "sink": type(self.sink).__name__}

    def _check_route(self, state: Checkpoint) -> None:
        """The batches that are done went to the earlier sink, and this one would lack them."""
        before = state.route.latest() if state.last_planned_batch() >= 0 else None
        for end, kind in self._route.items():
            if before and before[end] != kind:
                option = before["source"] == self._route["source"] and self.source.how_to_go_on(state)
                raise ConfigError(
                    f"the checkpoint {state.root} belongs to a job with a {before[end]}, and this one has a {kind}. "
                    f"Give it a new checkpoint{f'; to skip what is done, add {option}' if option else ''}"
                )

    def _note_route(self, state: Checkpoint) -> None:
        if not self._route.items() <= (state.route.latest() or {}).items():
            state.route.save(self._route)

    def _trigger(self) -> dict[str, Any]:
        every = f"{round(self.interval * 1000)} milliseconds"
        return {"availableNow": True} if self.until_caught_up else {"processingTime": every}


def _opened(
    model: Any, spark: SparkSession, state: Checkpoint, resources: contextlib.ExitStack
) -> Scorer | Follower:
    if isinstance(model, ModelVersions):
        return resources.enter_context(contextlib.closing(Follower(spark, model, state)))
    return model if isinstance(model, Scorer) else Scorer(model)


def _check_registry(messages: Messages, state: Checkpoint) -> None:
    """For a new job, a registry that does not answer is most likely a wrong address. Later it is an outage."""
    try:
        if messages.registry:
            messages.registry.check()
    except Retryable as error:
        if state.last_planned_batch() < 0:
            raise ConfigError(str(error)) from None
        log.warning("%s; messages that need it will wait", error)
