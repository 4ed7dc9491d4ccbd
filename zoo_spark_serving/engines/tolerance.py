"""``tolerance=``: finding the fastest engine and precision whose error on the job's own rows stays within it.

Every candidate is timed, and then they are judged from the fastest down until one passes. Half of the sampled rows
are used to calibrate static int8. The error is measured only on the other half.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..checks.probes import resized
from ..core.errors import describe
from ..core.tensors import Tensors
from ..models.base import ModelInfo, Placement, Predict, Recipe
from ..models.kinds.openvino import has_bf16
from .base import Choice, Trials, cpu_features
from .comparing import WORTH_SWITCHING, Accuracy, Case, EnginePair, seconds_per_call
from .onnx import OnnxRuntime, OpenVino
from .onnx.guarded import GuardedOnnx
from .onnx.quantising import with_static_scales

FEWEST_ROWS = 16
"""With fewer of the job's rows than this, no error is measured and the model stays in float32."""


def has_enough_rows(trials: Trials) -> bool:
    return len(trials.sample) > 1 and sum(map(_rows_in, trials.sample)) >= FEWEST_ROWS


def _rows_in(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def _values_per_row(batch: Tensors) -> int:
    return sum(math.prod(tensor.shape[1:]) for tensor in batch.values())


@dataclass(frozen=True)
class _Candidate:
    engine: OnnxRuntime
    precision: str
    graph: GuardedOnnx
    speed: float


class ToleranceSearch:
    def __init__(self, recipe: Recipe, trials: Trials, tolerance: float) -> None:
        self._recipe, self._trials, self._tolerance = recipe, trials, tolerance
        self._calibration = trials.sample[::2]
        self._cases: list[Case] = [(batch, trials.answers[id(batch)]) for batch in trials.sample[1::2]]
        by_size = sorted(self._calibration, key=_values_per_row)
        self._timing_batch = resized(by_size[len(by_size) // 2], trials.usual_rows)
        self._rejections: list[str] = []

    def best(self, engines: Sequence[OnnxRuntime]) -> Choice:
        (eager_seconds,) = seconds_per_call([self._trials.eager], self._timing_batch)
        candidates = []
        for engine in engines:
            with self._may_be_rejected(engine.name):
                for precision in self._precisions(engine):
                    with self._may_be_rejected(f"{engine.name} {precision}"):
                        graph = self._graph(engine, precision)
                        (seconds,) = seconds_per_call([graph.load_graph()], self._timing_batch)
                        candidates.append(_Candidate(engine, precision, graph, eager_seconds / seconds))
        for each in sorted(candidates, key=lambda each: -each.speed):
            with self._may_be_rejected(f"{each.engine.name} {each.precision} ({each.speed:.2f}x)"):
                return self._judged(each)
        return Choice(self._recipe, f"torch{self._notes()}", is_notable=True)

    @contextlib.contextmanager
    def _may_be_rejected(self, what: str) -> Iterator[None]:
        """If the block raises, the reason goes into the report and the search goes on."""
        try:
            yield
        except Exception as error:  # Exporters and quantisers raise anything.
            self._rejections.append(f"{what}: {describe(error).removeprefix('ValueError: ')[:300]}")

    def _notes(self) -> str:
        return f". Passed over: {'; '.join(self._rejections)}" if self._rejections else ""

    def _precisions(self, engine: OnnxRuntime) -> list[str]:
        self._graph(engine, "float32")  # If the export fails, the report should say so only once.
        if isinstance(engine, OpenVino):
            return ["float32", "static int8", "bf16"] if has_bf16() else ["float32", "static int8"]
        # In dynamic int8 a batch shares one scale, so an outlier would blur its neighbours. Token ids have none.
        has_floats = any(tensor.dtype.kind == "f" for tensor in self._timing_batch.values())
        return ["float32", "static int8"] if has_floats else ["float32", "int8", "static int8"]

    def _graph(self, engine: OnnxRuntime, precision: str) -> GuardedOnnx:
        if precision == "static int8":
            return engine.adopt(self._static_int8)
        return engine.convert(self._recipe, self._trials, None if precision == "float32" else precision, True)

    @functools.cached_property
    def _static_int8(self) -> GuardedOnnx:
        """The static int8 graph. It is calibrated only on batches that the float32 graph takes, which hold no NaN."""
        exported = self._graph(OnnxRuntime(), "float32")
        pair = EnginePair(self._trials.eager, exported.load_graph(), self._trials.answers)
        if not (taken := [each.batch for each in pair.compare_taken(self._calibration)]):
            raise ValueError("the graph takes none of the rows")
        return with_static_scales(exported, taken)

    def _judged(self, candidate: _Candidate) -> Choice:
        """Raises ``ValueError``, with the reason, unless the candidate is fast enough and within the tolerance."""
        engine, trials = candidate.engine, self._trials
        if candidate.speed < WORTH_SWITCHING:
            raise ValueError("too slow")
        alone = candidate.graph.load_graph()
        accuracy = Accuracy.of(alone, self._cases)
        if 2 * len(accuracy.errors) < sum(_rows_in(batch) for batch, _ in self._cases):
            raise ValueError("it would hand most of the rows back to torch")
        if not accuracy.worst <= self._tolerance:
            raise ValueError(str(accuracy))
        EnginePair(trials.eager, alone).compare_taken(trials.refused)  # This raises if the graph answers one.
        # Values on which the engine differs from torch even in float32 must go to torch in every precision.
        float32: Any = engine.verify(self._graph(engine, "float32"), trials, None).recipe
        graph = candidate.graph.limited_to(float32.ranges)
        speed = f"{candidate.speed:.2f}x the speed of eager torch"
        report = f"{engine.name} {candidate.precision}, {speed}, {accuracy}{self._notes()}"
        if candidate.precision == "float32":
            return Choice(graph, report, candidate.speed)
        recipe = WithinTolerance(graph, self._tolerance, self._cases, cpu_features())
        return Choice(recipe, report, candidate.speed, is_notable=True)


@dataclass(frozen=True)
class WithinTolerance:
    """A graph in a low precision. Another CPU may round or overflow differently, so there a worker judges it again."""

    graph: GuardedOnnx
    tolerance: float
    cases: Sequence[Case]
    drivers_cpu: frozenset[str]
    """The ``cpu_features`` of the driver, on which the graph was judged."""

    def describe(self) -> ModelInfo:
        return self.graph.describe()

    def load(self, placement: Placement) -> Predict:
        if placement.device == "cpu" and cpu_features() != self.drivers_cpu:
            predict = self.graph.load_graph(placement)
            try:
                accuracy = Accuracy.of(predict, self.cases)
                problem = None if accuracy.worst <= self.tolerance else f"a {accuracy}"
            except ValueError:  # Rounding has changed how many results there are, as it can in a detector.
                problem = "outputs of other shapes"
            if problem:
                warnings.warn(f"this worker runs eager torch: its CPU gives {problem}", stacklevel=1)
                return self.graph.load_eager(placement)
        return self.graph.load(placement)
