"""One process for each GPU, which runs the model for all of an executor's tasks and joins their batches.

Each task decodes and preprocesses in a supervised process of its own. There a ``SharedModel`` stands in for the
model, and passes each batch on to the GPU's process, which is a shared sandbox. Images cross as bytes in shared
memory. ``joining.py`` says how the batches of several tasks become calls of the model.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..core import tally
from ..core.errors import ModelError, SpoiltProcessError
from ..models.base import Answer
from ..models.blame import is_out_of_memory, raise_if_fatal, suppress_refusals, without_waiting
from ..models.calling import ListReader
from ..models.loaded import Batch
from ..processing.fused import Pixels
from ..sandbox.channel import Call, ProcessEnded, Tag
from ..sandbox.client import Loaded, Sandbox
from ..sandbox.server import Caller
from ..scoring.cache import Cache
from ..scoring.calls import ModelCall, score_sample
from ..scoring.supervisor import SupervisedJob
from .joining import Joiner

_MOST_DEATHS = 50
"""A task fails when other tasks' rows have ended the GPU's process this often during one of its calls."""

_Counted: TypeAlias = tuple[Answer, Counter[str]]
"""An answer, with what the model counted while it made it. The task adds those counts to its own slice."""

# These two caches are filled in the GPU's process.
_queries = Cache(max_entries=64)
_warmed_up = Cache(max_entries=64)


# The task's side


def shared_as(name: str) -> Callable[[SupervisedJob], SharedModel | None]:
    """Returns a value for ``SupervisedJob.shared_model``. An executor's tasks with one ``name`` share a process."""
    return functools.partial(SharedModel.connect, name)


class SharedModel:
    """A ``Predictor`` whose model is in the GPU's process."""

    def __init__(self, name: str, job: SupervisedJob) -> None:
        self._job, self._loaded = job, Loaded(_load, job, limit=job.warm_up_limit)
        self._one_at_a_time = threading.Lock()
        """A decoding thread may try the driver's sample while the main thread waits for an answer."""
        self._sandbox = Sandbox(
            lambda: job.surroundings,
            job.shipped.libraries,
            executor=job.executor,
            shared_as=name,
            main=_serve,
        )

    @classmethod
    def connect(cls, name: str, job: SupervisedJob) -> SharedModel | None:
        """Gives None if the model turns out not to run on the GPU."""
        model = cls(name, job)
        return None if model._call(_stays_on_cpu) else model

    def predictions(self, batch: Batch, min_batch: int) -> Answer:
        plan = self._job.plan
        is_size_fixed = plan.settings.fixed_batch_size or plan.signature.max_batch or plan.info.max_batch
        function = _predict if is_size_fixed or batch.is_dry_run or batch.account else _predict_or_join
        answer, counts = self._call(function, batch, min_batch)
        tally.count(counts)
        return answer

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs ``function`` in the GPU's process, and returns its result.

        If that process ends during another task's batch or a joined batch, the call is sent again. It is then not
        joined with other calls.
        """
        supervisor = Caller.current
        for _ in range(_MOST_DEATHS):
            try:
                with self._one_at_a_time:
                    limit = supervisor.stopwatch.limit
                    return self._sandbox.call(function, self._loaded, *args, limit=limit, lend=True)
            except ProcessEnded as ended:
                if ended.in_own_call:  # The supervisor then looks for the row, as if we had crashed.
                    supervisor.end(ended)
                last = str(ended)
            function = _predict if function is _predict_or_join else function
        raise ModelError(f"the model's process on {self._job.placement.device} keeps ending: {last}")


# The functions that run in the GPU's process


@dataclass
class _Query:
    """What the tasks of one query have in common here."""

    joiner: Joiner
    lists: ListReader = field(default_factory=ListReader)


def _query_of(job: SupervisedJob) -> _Query:
    return _queries.get(job.plan.run, lambda: _Query(Joiner(job.shipped.load_steps().preprocess)))


def _model_call(job: SupervisedJob) -> ModelCall:
    """Makes the job's ``ModelCall``. The model is fetched each time, since another query's may have evicted it."""
    model, steps = job.shipped.load(job.placement, job.plan)
    return ModelCall.for_job(model, job.plan, steps, _query_of(job).lists)


@dataclass(frozen=True)
class _LoadedJob:
    job: SupervisedJob
    takes_pixels: bool


def _load(job: SupervisedJob) -> _LoadedJob:
    call = _model_call(job)

    def warm_up() -> None:
        if (sample := job.shipped.open_sample()) is not None:
            with suppress_refusals():
                score_sample(sample, job.plan, job.shipped.load(job.placement)[1], call)

    _warmed_up.get(job.shipped.identity, warm_up)
    return _LoadedJob(job, call.model.takes_pixels and not call.model.stays_on_cpu)


def _stays_on_cpu(loaded: _LoadedJob) -> bool:
    return _model_call(loaded.job).model.stays_on_cpu


def _predict(loaded: _LoadedJob, batch: Batch, min_batch: int) -> _Counted:
    try:
        call = _model_call(loaded.job)
        with tally.counting(Counter()) as counts:
            return call.predictions(batch, min_batch), counts
    except Exception as error:
        raise_if_fatal(error, batch.is_dry_run)  # Only this process can tell whether its GPU is broken.
        raise


def _predict_or_join(loaded: _LoadedJob, batch: Batch, min_batch: int) -> _Counted:
    """Does the same as ``_predict``, but tells ``_serve`` that it may join this call with other waiting ones."""
    return _predict(loaded, batch, min_batch)


# The main loop of the GPU's process


@dataclass(eq=False)
class _Waiting:
    caller: Caller
    call: Call
    answered: threading.Event = field(default_factory=threading.Event)

    @property
    def batch(self) -> Batch:
        return self.call.args[1]

    @property
    def joiner(self) -> Joiner:
        return _query_of(self.caller.loaded.job).joiner

    @functools.cached_property
    def kind(self) -> Hashable:
        """A value that is equal for calls that may be joined."""
        is_joinable = self.call.function is _predict_or_join
        return (self.caller.loaded.job.plan.run, self.joiner.kind_of(self.batch)) if is_joinable else self


def _serve(callers: Iterator[Caller]) -> None:
    """Answers the tasks' calls for as long as the process lives.

    A thread for each caller receives its next batch, and copies its images to the GPU, while the GPU works on
    another. Models run only on the main thread.
    """
    arrivals: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()

    def accept() -> None:
        for caller in callers:
            threading.Thread(target=_listen, args=(caller, arrivals), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    waiting: list[_Waiting] = []
    while True:
        while not waiting or not arrivals.empty():
            waiting.append(arrivals.get())
        _answer(_next_group(waiting))
        waiting = [each for each in waiting if not each.answered.is_set()]


def _listen(caller: Caller, arrivals: queue.SimpleQueue[_Waiting]) -> None:
    with contextlib.closing(caller.channel), contextlib.suppress(EOFError):
        while True:
            arrivals.put(waiting := _Waiting(caller, _uploaded(caller.receive())))
            waiting.answered.wait()  # Until then, the main thread may use the channel.
            del waiting  # It holds a batch.


def _uploaded(call: Call) -> Call:
    """Puts the images of a call's batch on the model's device."""
    if call.function in (_predict, _predict_or_join) and (loaded := call.args[0]).takes_pixels:
        batch, device = call.args[1], loaded.job.placement.device
        # If this fails, as when the GPU is full, the model's own call copies them and meets the error.
        with contextlib.suppress(Exception):
            tensors = {
                name: t.on(device) if isinstance(t, Pixels) else t for name, t in batch.tensors.items()
            }
            call.args[1] = batch.with_tensors(tensors)
    return call


def _next_group(waiting: list[_Waiting]) -> list[_Waiting]:
    """The call that has waited longest, and those that can join it. No call is held back to wait for others."""
    alike = [each for each in waiting if each.kind == waiting[0].kind]
    return alike[: waiting[0].joiner.how_many([each.batch for each in alike])] if len(alike) > 1 else alike


def _answer(group: list[_Waiting]) -> None:
    answers = _joined_answers(group) if len(group) > 1 else None
    for position, each in enumerate(group):
        with contextlib.suppress(EOFError):  # Its task was cancelled.
            if answers is None:
                each.caller.answer(each.call)
            else:
                each.caller.send(Tag.RETURNED, answers[position])
        each.answered.set()


def _joined_answers(group: list[_Waiting]) -> list[_Counted] | None:
    """Runs the group's batches together, and returns an answer for each batch, or None if a call fails.

    After a failure, ``_answer`` runs each batch alone, so that an error reaches only its own task. The calls'
    counts cannot be told apart by batch, so they all go to the first. The query's totals are the same.
    """
    (loaded, _, min_batch), joiner, counts = group[0].call.args, group[0].joiner, Counter[str]()
    batches = [each.batch for each in group]

    def predict(batch: Batch) -> Answer:
        answer, more = _predict(loaded, batch, min_batch)
        counts.update(more)
        return answer

    limit = max((each.call.limit for each in group), key=lambda limit: limit.row_seconds)
    with group[0].caller.working(limit, alone=False), without_waiting():
        try:
            answers = joiner.answers(batches, predict)
            return [(answer, Counter() if position else counts) for position, answer in enumerate(answers)]
        except SpoiltProcessError:  # Each task will send its batch again, to a new process.
            os._exit(1)
        except Exception as error:
            if is_out_of_memory(error):
                joiner.ran_out_of_memory(batches)
            return None
