"""``tolerance=``: finding the fastest engine and precision whose error on the job's own rows stays within it.

Every candidate is timed, and then they are judged from the fastest down until one passes. Half of the sampled rows
are used to calibrate static int8. The error is measured only on the other half. That is the choice for a CPU. A GPU
makes its own, on its own first rows.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..checks.probes import resized
from ..core.errors import describe
from ..core.tensors import Tensors
from ..models.base import KeptChoice, ModelInfo, Placement, Predict, Recipe
from ..models.kinds.onnx import OnnxModel
from ..models.kinds.openvino import has_bf16
from ..models.loaded import LoadedModel
from ..models.pickling import unpickle
from .base import Choice, Trials, cpu_features, rows_in
from .comparing import WORTH_SWITCHING, Accuracy, Allowance, Case, EnginePair, seconds_per_call
from .on_worker import JudgedOnRows, Round
from .onnx import OnnxRuntime, OpenVino
from .onnx.guarded import GuardedOnnx, ValueRange
from .onnx.quantising import with_static_scales

FEWEST_ROWS = 16
"""With fewer of the job's rows than this, no error is measured and the model stays in float32."""
_ROWS_ON_A_WORKER = 64


def has_enough_rows(trials: Trials) -> bool:
    return len(trials.sample) > 1 and sum(map(rows_in, trials.sample)) >= FEWEST_ROWS


def _values_per_row(batch: Tensors) -> int:
    return sum(math.prod(tensor.shape[1:]) for tensor in batch.values())


@dataclass(frozen=True)
class _Candidate:
    engine: OnnxRuntime
    precision: str
    graph: GuardedOnnx
    speed: float


class ToleranceSearch:
    def __init__(self, recipe: Recipe, trials: Trials, allowance: Allowance) -> None:
        self._recipe, self._trials, self._allowance = recipe, trials, allowance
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
        return Choice(self._recipe, f"torch{self._notes()}", is_notable=True, kept=KeptChoice("torch"))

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
        self._allowance.require(accuracy, self._cases)
        EnginePair(trials.eager, alone).compare_taken(trials.refused)  # This raises if the graph answers one.
        graph = _within_float32s_range(candidate.graph, engine, self._recipe, trials)
        speed, precision = f"{candidate.speed:.2f}x the speed of eager torch", candidate.precision
        report = f"{engine.name} {precision}, {speed}, {accuracy}{self._notes()}"
        kept = KeptChoice(engine.name, precision)
        if precision == "static int8":
            ranges = {name: _finite(vars(each)) for name, each in candidate.graph.ranges.items()}
            kept = replace(kept, graph=graph.model.graph, ranges=ranges)
        recipe = (
            graph
            if precision == "float32"
            else LowPrecision(graph, precision, self._allowance, cpu_features())
        )
        return Choice(recipe, report, candidate.speed, is_notable=precision != "float32", kept=kept)


def as_kept(
    kept: KeptChoice, engines: Sequence[OnnxRuntime], recipe: Recipe, trials: Trials, allowance: Allowance
) -> Choice:
    """Makes a saved folder's choice again, without rows. It raises if that cannot be done on this machine."""
    if kept.engine == "torch":
        return Choice(recipe, "torch, as saved", kept=kept)
    (engine,) = (each for each in engines if each.name == kept.engine)
    if kept.graph is None:
        graph = engine.convert(recipe, trials, None if kept.precision == "float32" else kept.precision, True)
    else:
        ranges = {name: ValueRange(**ends) for name, ends in kept.ranges.items()}
        exported = OnnxRuntime().convert(recipe, trials, None, True)
        graph = engine.adopt(replace(exported, model=OnnxModel(kept.graph), ranges=ranges))
    graph, report = (
        _within_float32s_range(graph, engine, recipe, trials),
        f"{engine.name} {kept.precision}, as saved",
    )
    if kept.precision == "float32":
        return Choice(graph, report, kept=kept)
    report += ", once a worker has judged it on its first rows"
    return Choice(LowPrecision(graph, kept.precision, allowance), report, is_notable=True, kept=kept)


def _within_float32s_range(
    graph: GuardedOnnx, engine: OnnxRuntime, recipe: Recipe, trials: Trials
) -> GuardedOnnx:
    """Values on which the engine differs from torch even in float32 must go to torch in every precision."""
    float32: Any = engine.verify(engine.convert(recipe, trials, None, True), trials, None).recipe
    return graph.limited_to(float32.ranges)


def _finite(ends: dict[str, float]) -> dict[str, float]:
    """JSON has no infinity. The ends that are left out are a ``ValueRange``'s defaults."""
    return {name: end for name, end in ends.items() if math.isfinite(end)}


@dataclass(frozen=True)
class LowPrecision:
    """A graph in a low precision. Another CPU may round or overflow differently, so there a worker judges it again."""

    graph: GuardedOnnx
    precision: str
    allowance: Allowance
    judged_on: frozenset[str] | None = None
    """The ``cpu_features`` of the driver, if it has judged the graph."""

    def describe(self) -> ModelInfo:
        return self.graph.describe()

    def load(self, placement: Placement) -> Predict:
        if cpu_features() == self.judged_on:
            return self.graph.load(placement)
        round = Round({self.precision: lambda: self.graph.load_graph(placement)}, _ROWS_ON_A_WORKER)
        return LoadedModel(JudgedOnRows(self.graph.load_eager(placement), [round], self.allowance).answer)


@dataclass(frozen=True)
class WithinTolerance:
    """The driver's choice for a CPU. On a GPU the torch model inside it runs, in the fastest way that passes there."""

    on_cpu: Recipe
    allowance: Allowance

    def describe(self) -> ModelInfo:
        return self.on_cpu.describe()

    def load(self, placement: Placement) -> Predict:
        if placement.device == "cpu":
            return self.on_cpu.load(placement)
        from .cuda import rounds_for

        recipe = self.on_cpu.graph if isinstance(self.on_cpu, LowPrecision) else self.on_cpu
        recipe = unpickle(recipe.eager) if isinstance(recipe, GuardedOnnx) else recipe
        exact = LoadedModel.around(recipe.load(placement))
        judged = JudgedOnRows(exact, rounds_for(recipe, exact, placement), self.allowance)
        return LoadedModel(judged.answer, takes_pixels=exact.takes_pixels)
