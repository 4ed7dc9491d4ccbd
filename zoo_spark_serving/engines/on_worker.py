"""Judging inexact ways to run a model on a worker's own first rows.

The driver cannot judge them for a GPU, for a CPU unlike its own, or for a stream. So the worker answers its first
rows in float32 and keeps them. It then tries each candidate on those rows, and goes on with the fastest one that
stays within the tolerance. Whatever a candidate raises later, float32 has the last word on that batch.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..core.errors import describe
from ..core.stages import UNTIMED, doing
from ..core.tensors import Tensors
from ..models.base import Answer, Predict
from ..models.blame import mentions_a_broken_gpu, raise_if_fatal
from ..models.calling import leaves
from ..models.loaded import Batch, LoadedModel
from .base import copied, rows_in
from .comparing import WORTH_SWITCHING, Accuracy, Allowance, Case, HandedBack, is_finite

log = logging.getLogger("zoo_spark_serving")

_MOST_BYTES = 2**28
"""A round is judged on fewer rows than it asks for if their inputs take this much memory."""
_FEWEST_TIMED = 3


@dataclass(frozen=True)
class Round:
    """Some candidates, each by its name with the function that loads it, and when to judge them."""

    candidates: Mapping[str, Callable[[], Predict]]
    rows: int
    after_seconds: float = 0.0
    """The round waits until the model has been busy for this long."""


class JudgedOnRows:
    """Answers with ``exact`` until a candidate has passed. ``running`` names what answers now."""

    def __init__(self, exact: LoadedModel, rounds: Sequence[Round], allowance: Allowance) -> None:
        self._exact, self._rounds, self._allowance = exact, list(rounds), allowance
        self._fastest: Predict = exact
        self.running = "float32"
        self._cases: list[Case] = []
        self._busy_seconds = 0.0

    def answer(self, batch: Batch) -> Answer:
        if batch.is_dry_run:
            return self._exact.answer(batch)
        if self._rounds and self._busy_seconds >= self._rounds[0].after_seconds:
            return self._answer_and_keep(batch)
        started = time.perf_counter()
        try:
            if self._fastest is not self._exact:
                try:
                    return Answer(self._fastest(copied(batch.tensors)))
                except Exception as error:
                    raise_if_fatal(error)
            return self._exact.answer(batch)
        finally:
            self._busy_seconds += time.perf_counter() - started

    def _answer_and_keep(self, batch: Batch) -> Answer:
        inputs, answer = copied(batch.tensors), self._exact.answer(batch)
        if all(is_finite(leaf) for _, leaf in leaves(answer.outputs) if hasattr(leaf, "dtype")):
            self._cases.append((inputs, copy.deepcopy(answer.outputs)))
        rows = sum(rows_in(each) for each, _ in self._cases)
        nbytes = sum(tensor.nbytes for each, _ in self._cases for tensor in each.values())
        if rows >= self._rounds[0].rows or nbytes >= _MOST_BYTES:
            cases, self._cases = self._cases, []
            with doing("loading", UNTIMED):
                self._judge(self._rounds.pop(0), cases)
        return answer

    def _judge(self, round: Round, cases: Sequence[Case]) -> None:
        largest = max((batch for batch, _ in cases), key=rows_in)
        to_beat, notes = _seconds(self._fastest, largest) / WORTH_SWITCHING, []
        for name, load in round.candidates.items():
            try:
                predict = load()
                accuracy = Accuracy.of(predict, cases)
                self._allowance.require(accuracy, cases)
                if (seconds := _seconds(predict, largest)) >= to_beat:
                    raise ValueError("it is no faster")
            except Exception as error:  # Compilers and kernels raise anything.
                if mentions_a_broken_gpu(error):
                    raise
                notes.append(f"{name}: {describe(error).removeprefix('ValueError: ')[:300]}")
            else:
                self._fastest, self.running, to_beat = predict, f"{name}, {accuracy}", seconds
        passed_over = f". Passed over: {'; '.join(notes)}" if notes else ""
        log.warning("engine on this worker: %s%s", self.running, passed_over)


def _seconds(predict: Predict, batch: Tensors) -> float:
    """The best of a few calls. A call returns only when its outputs have left the GPU."""

    def once() -> float:
        inputs, started = copied(batch), time.perf_counter()
        with contextlib.suppress(HandedBack):
            predict(inputs)
        return time.perf_counter() - started

    return min(once() for _ in range(_FEWEST_TIMED))
