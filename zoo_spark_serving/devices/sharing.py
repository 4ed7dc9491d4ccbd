"""The process that runs models on one device for all of an executor's tasks, and joins their batches."""

from __future__ import annotations

import contextlib
import functools
import queue
import socket
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ..core.errors import SpoiltProcessError
from ..models.base import Answer
from ..models.blame import is_out_of_memory, raise_if_fatal
from ..models.loaded import Batch
from ..models.outages import suppress_refusals, without_waiting
from ..models.outputs import ListReader
from ..reading.blocks import MEMORY_BUDGET, Block
from ..sandbox.child import next_client
from ..sandbox.stopwatch import Stopwatch, TimeLimit
from ..scoring.cache import Cache
from ..scoring.calls import ModelCall, score_sample
from ..supervised.assignment import Assignment
from ..supervised.host import Host, settle_in

SHARED_MAIN = f"{__name__}:serve"

_JOINED_BYTES = 4 * MEMORY_BUDGET

_warm = Cache(max_entries=64)
_queries = Cache(max_entries=64)


@dataclass
class _Query:
    """What the tasks of one query have in common here."""

    lists: ListReader = field(default_factory=ListReader)
    most_joined: int = 16_384


@dataclass(frozen=True)
class Attach:
    """Loads the model unless it is there already. Answers whether it runs on this process's device."""

    assignment: Assignment

    def run(self, host: Host) -> bool:
        work = host.state = self.assignment
        work.surroundings.enter()
        host.stopwatch.limit = work.warm_up_limit
        call = _call_for(work)
        _warm.get(work.cargo.identity, lambda: self._warm_up(call))
        return not call.model.stays_on_cpu

    def _warm_up(self, call: ModelCall) -> None:
        work = self.assignment
        if (sample := work.cargo.open_sample()) is not None:
            with suppress_refusals():
                score_sample(sample, work.plan, work.cargo.load(work.placement)[1], call)


@dataclass(frozen=True)
class RunBatch:
    batch: Batch
    min_batch: int
    limit: TimeLimit
    alone: bool

    def run(self, host: Host) -> Answer:
        host.stopwatch.limit = self.limit
        try:
            return _call_for(host.state).predictions(self.batch, self.min_batch)
        except Exception as error:
            raise_if_fatal(error, self.batch.is_dry_run)
            raise

    @property
    def block(self) -> Block:
        return Block.of_rows(np.arange(len(self.batch)), self.batch.tensors)


@dataclass(eq=False)
class _Waiting:
    host: Host
    errand: Attach | RunBatch
    answered: threading.Event = field(default_factory=threading.Event)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for requests that may go into one call."""
        if not isinstance(self.errand, RunBatch) or self.errand.alone or self.errand.batch.is_dry_run:
            return self
        plan = self.host.state.plan
        is_sized = plan.settings.fixed_batch_size or plan.signature.max_batch or plan.info.max_batch
        return self if is_sized else (plan.run, self.errand.block.kind)

    def answer(self, work: Any) -> None:
        with contextlib.suppress(EOFError):  # its task was cancelled
            self.host.answer(work)
        self.answered.set()


def serve(door: socket.socket, stopwatch: Stopwatch) -> None:
    """Threads take in the next batches while the device works. Models run on this thread alone."""
    settle_in(stopwatch)
    arrivals: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
    threading.Thread(target=_admit, args=(door, stopwatch, arrivals), daemon=True).start()
    waiting: list[_Waiting] = []
    while True:
        while not waiting or not arrivals.empty():
            waiting.append(arrivals.get())
        turn = _next_turn(waiting)
        waiting = [each for each in waiting if each not in turn]
        _serve_turn(turn)
        del turn  # it holds batches


def _admit(door: socket.socket, stopwatch: Stopwatch, arrivals: queue.SimpleQueue[_Waiting]) -> None:
    while True:
        host = Host(*next_client(door), stopwatch)
        threading.Thread(target=_listen, args=(host, arrivals), daemon=True).start()


def _listen(host: Host, arrivals: queue.SimpleQueue[_Waiting]) -> None:
    with contextlib.closing(host.channel), contextlib.suppress(EOFError):
        while True:
            arrivals.put(request := _Waiting(host, host.channel.receive()))
            request.answered.wait()  # until then the channel is the main thread's
            del request


def _next_turn(waiting: list[_Waiting]) -> list[_Waiting]:
    """The request that has waited longest, and those that fit in with it. None waits for company."""
    turn, rows, nbytes = [], 0, 0
    alike = [each for each in waiting if each.kind == waiting[0].kind]
    for each in alike if len(alike) > 1 else ():
        block = cast(RunBatch, each.errand).block
        rows, nbytes = rows + len(block), nbytes + block.nbytes
        if rows <= _query_of(each.host.state).most_joined and nbytes <= _JOINED_BYTES:
            turn.append(each)
    return turn or waiting[:1]


def _serve_turn(turn: list[_Waiting]) -> None:
    answers = _joined_answers(turn) if len(turn) > 1 else None
    for position, each in enumerate(turn):
        if answers is None:
            each.answer(functools.partial(each.errand.run, each.host))
        else:
            each.answer(functools.partial(answers.__getitem__, position))


def _joined_answers(turn: Sequence[_Waiting]) -> list[Answer] | None:
    """None where the call fails. Each batch then runs alone, so that an error reaches only its own task."""
    requests, host = [cast(RunBatch, each.errand) for each in turn], turn[0].host
    ends = np.cumsum([len(each.batch) for each in requests]).tolist()
    host.stopwatch.limit = max((each.limit for each in requests), key=lambda limit: limit.further_row)
    try:
        with host.being_asked(alone=False), without_waiting():
            answer = _call_for(host.state).predictions(_joined(requests), requests[0].min_batch)
            spans = map(np.arange, [0, *ends], ends)
            return [answer.at(at, answer.outputs.take(at)) for at in spans]
    except Exception as error:
        if is_out_of_memory(error):
            _query_of(host.state).most_joined = ends[-1] // 2
        _end_if_spoilt(host, error)
        return None


def _end_if_spoilt(host: Host, error: Exception) -> None:
    try:
        raise_if_fatal(error)
    except SpoiltProcessError as spoilt:
        host.end(spoilt)
    except Exception:  # It is raised again when the batches run alone.
        pass


def _joined(requests: Sequence[RunBatch]) -> Batch:
    keys = {
        name: np.concatenate([each.batch.keys[name] for each in requests]) for name in requests[0].batch.keys
    }
    return Batch(Block.join([each.block for each in requests]).tensors, keys)


def _query_of(work: Assignment) -> _Query:
    query: _Query = _queries.get(work.plan.run, _Query)
    return query


def _call_for(work: Assignment) -> ModelCall:
    model, steps = work.cargo.load(work.placement, work.plan)
    return ModelCall.for_job(model, work.plan, steps, _query_of(work).lists)
