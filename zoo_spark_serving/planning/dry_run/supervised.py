"""The dry run in a supervised process, so that a first row which hangs or crashes does not take the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...checks.comparing import Answers
from ...checks.encoders import Unknown
from ...checks.probes import rows_of
from ...core.errors import ModelError
from ...core.tensors import Specs, Tensors
from ...models.base import ModelInfo, Placement
from ...reading.blocks import Block
from ...sandbox.process import Death, Home, Verdict
from ...sandbox.stopwatch import TimeLimit
from ...scoring.dry_run import DryRun
from ...scoring.shipped import ShippedModel
from ...supervised.assignment import time_limit
from ...supervised.host import Host
from ...supervised.link import Link, Pool
from ...supervised.surroundings import Surroundings

FIRST_CALL_GRACE = 20
"""Seconds more for a first call, which may load what the model put off."""
_MOST_CRASHES, _MOST_TIME_OUTS = 24, 4


@dataclass(frozen=True)
class _Load:
    cargo: ShippedModel
    surroundings: Surroundings
    fields: tuple[ModelInfo, int | None, pa.DataType | None]

    def run(self, host: Host) -> None:
        self.surroundings.enter()
        (model, steps), (info, batch_size, output_type) = self.cargo.load(Placement()), self.fields
        host.state = DryRun(model, info, steps, batch_size, output_type)


@dataclass(frozen=True)
class _Try:
    method: str
    arguments: tuple[Any, ...]
    limit: TimeLimit = TimeLimit()  # noqa: RUF009

    def run(self, host: Host) -> tuple[Any, Any]:
        """With the raw outputs, where ``score_block`` has collected them."""
        host.stopwatch.limit = self.limit
        result = getattr(host.state, self.method)(*self.arguments)
        return result, self.arguments[-1] if self.method == "score_block" else None


class TrialProcess:
    """For one job's planning. A call that ends the process raises ``ModelError``, and counts as a refusal."""

    def __init__(self, pool: Pool, timeout: float | None, surroundings: Callable[[], Surroundings]) -> None:
        self.pool, self.timeout, self.surroundings = pool, timeout, surroundings
        self._good: _Try | None = None
        self._deaths: list[Verdict] = []
        """Those before any call has come through."""
        self._hanging: set[Hashable] = set()
        self.tried_alone: set[Hashable] = set()
        self._given_up: str | None = None
        self._has_restarted = False

    def call(self, run: SupervisedRun, request: _Try, tensors: Tensors) -> Any:
        if self._given_up:
            raise ModelError(self._given_up)
        if self._hanging and _values_of(tensors) & self._hanging:
            raise ModelError(f"the dry run did not finish within timeout={self.timeout:g} s")
        with self.pool.borrowed(Home.here()) as link:
            try:
                answer = self._ask(link, run, request)
            except Death as death:
                if death.verdict.timed_out and len(rows := _values_of(tensors)) == 1:
                    self._hanging |= rows  # as they would in any other shape or dtype
                raise self._refusal(death.verdict) from None
        self._good = request if request.method == "score_block" else self._good
        return answer

    def _ask(self, link: Link, run: SupervisedRun, request: _Try) -> Any:
        if not link.is_prepared_for(run):
            self._load(link, run)
        grace = 0 if self._good else FIRST_CALL_GRACE / 2 ** sum(each.timed_out for each in self._deaths)
        return link.ask(dataclasses.replace(request, limit=time_limit(self.timeout, math.inf, grace)))

    def _load(self, link: Link, run: SupervisedRun) -> None:
        cargo, fields = link.offer(run.cargo), (run.info, run.batch_size, run.output_type)
        try:
            link.prepare_for(run, _Load(cargo, self.surroundings(), fields))
        except (Death, ModelError) as error:
            self._given_up = (
                f"the model could not be loaded: {error}" if isinstance(error, Death) else str(error)
            )
            raise ModelError(self._given_up) from error
        if self._good and self._has_restarted:  # so that the next call is not a first one
            limit = time_limit(self.timeout, math.inf, FIRST_CALL_GRACE)
            link.ask(dataclasses.replace(self._good, limit=limit))
        self._has_restarted = False

    def _refusal(self, verdict: Verdict) -> ModelError:
        what = (
            f"{verdict.where} did not finish within timeout={self.timeout:g} s"
            if verdict.timed_out
            else verdict
        )
        message, self._has_restarted = f"the dry run failed on every row that it tried: {what}", True
        self._deaths += [verdict] * (self._good is None)
        if (
            len(self._deaths) >= _MOST_CRASHES
            or sum(each.timed_out for each in self._deaths) >= _MOST_TIME_OUTS
        ):
            self._given_up = message
        return ModelError(message)


@dataclass(frozen=True, eq=False)
class SupervisedRun(DryRun):
    """``model`` is loaded here only if an engine is to be compared with it."""

    process: TrialProcess = dataclasses.field(kw_only=True)
    pack: Callable[[], ShippedModel] = dataclasses.field(kw_only=True)

    is_in_this_process: ClassVar[bool] = False

    @functools.cached_property
    def cargo(self) -> ShippedModel:
        return self.pack()

    def model_inputs(self, specs: Specs, batch: Tensors) -> list[Block]:
        if self.steps.preprocess is None:
            return super().model_inputs(specs, batch)
        blocks: list[Block] = self.process.call(self, _Try("model_inputs", (specs, batch)), batch)[0]
        return blocks

    def score_block(
        self, specs: Specs, block: Block, min_batch: int = 1, raw_outputs: list[pa.Array | None] | None = None
    ) -> pa.Array:
        request = _Try("score_block", (specs, block, min_batch, None if raw_outputs is None else []))
        predictions, raw = self.process.call(self, request, block.tensors)
        if raw_outputs is not None:
            raw_outputs += raw
        return predictions

    def answers_if_any(self, specs: Specs, batch: Tensors, min_batch: int = 1) -> Answers | None:
        self._find_hanging_rows(specs, batch, min_batch)
        return super().answers_if_any(specs, batch, min_batch)

    def watched(self, specs: Specs, batch: Tensors, min_batch: int = 1) -> tuple[Answers | None, Unknown]:
        self._find_hanging_rows(specs, batch, min_batch)
        with contextlib.suppress(ModelError):
            found: tuple[Answers | None, Unknown]
            found, _ = self.process.call(self, _Try("watched", (specs, batch, min_batch)), batch)
            return found
        return None, {}

    def _find_hanging_rows(self, specs: Specs, batch: Tensors, min_batch: int) -> None:
        """A row that has hung alone is remembered, and so costs one time-out and not one for each batch."""
        for position in range(len(next(iter(batch.values())))) if self.process.timeout else ():
            if not (values := _values_of(row := rows_of(batch, [position]))) <= self.process.tried_alone:
                self.process.tried_alone |= values
                super().answers_if_any(specs, row, min_batch)

    def is_safe(self, specs: Specs, batch: Tensors) -> bool:
        try:
            self.score_block(specs, Block.of_rows(np.arange(len(next(iter(batch.values())))), batch))
        except Exception as error:
            return not isinstance(error, ModelError)
        return True


def _values_of(tensors: Tensors) -> set[Hashable]:
    """Each different instance, whatever its shape and dtype."""
    arrays: Sequence[Any] = list(tensors.values())
    return {hash(tuple(_flat(each[at : at + 1]) for each in arrays)) for at in range(len(arrays[0]))}


def _flat(instance: Any) -> Hashable:
    if not isinstance(instance, np.ndarray):
        return repr(instance.to_pylist() if hasattr(instance, "to_pylist") else vars(instance))
    with np.errstate(all="ignore"):
        return tuple(instance.flat) if instance.dtype == object else instance.astype(np.float32).tobytes()
