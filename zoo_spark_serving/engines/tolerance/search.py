"""Timing every engine and precision, and then judging them from the fastest down."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...checks.probes import resized
from ...core.errors import describe
from ...core.tensors import Tensors
from ...models.base import Placement, Predict, Recipe
from ...models.kinds.openvino import has_bf16
from .. import cpu
from ..base import Choice, Trials, Verified
from ..comparing import EnginePair
from ..onnx import OnnxRuntime
from ..onnx.guarded import GuardedOnnx, Span
from ..onnx.quantising import calibrated, with_dynamic_scales
from ..openvino import on_openvino
from ..timing import WORTH_SWITCHING, seconds_per_call
from .judging import Case, WithinTolerance, judged

FEWEST_ROWS = 16


@dataclass(frozen=True)
class _Candidate:
    engine: OnnxRuntime
    precision: str
    graph: GuardedOnnx
    speed: float

    @property
    def label(self) -> str:
        return f"{self.engine.name} {self.precision}"


def has_enough_rows(trials: Trials) -> bool:
    return len(trials.sample) > 1 and sum(map(_rows_in, trials.sample)) >= FEWEST_ROWS


class Search:
    """Half of the sample calibrates, and only the other half judges."""

    def __init__(self, recipe: Recipe, trials: Trials, tolerance: float) -> None:
        self._recipe, self._trials, self._tolerance = recipe, trials, tolerance
        self._calibration = trials.sample[::2]
        self._cases: list[Case] = [(batch, trials.answers[id(batch)]) for batch in trials.sample[1::2]]
        self._typical = resized(_of_median_size(self._calibration), trials.usual_rows)
        self._float32: dict[OnnxRuntime, GuardedOnnx] = {}
        self._verified = functools.cache(self._verify)
        self._passed_over: list[str] = []

    def best(self, engines: Sequence[OnnxRuntime]) -> Choice:
        (eager_seconds,) = seconds_per_call([self._trials.eager], self._typical)
        candidates = [each for engine in engines for each in self._timed(engine, eager_seconds)]
        for candidate in sorted(candidates, key=lambda each: -each.speed):
            try:
                return self._if_within_tolerance(candidate)
            except Exception as error:
                self._passed_over.append(f"{candidate.label} ({candidate.speed:.2f}x): {_reason(error)}")
        return Choice(self._recipe, f"torch{self._notes()}", is_notable=True)

    def _timed(self, engine: OnnxRuntime, eager_seconds: float) -> Iterator[_Candidate]:
        try:
            self._float32[engine] = engine.convert(self._recipe, self._trials, None, cpu_only=True)
        except Exception as error:
            self._passed_over.append(f"{engine.name}: {describe(error)}")
            return
        for precision, make in self._precisions(engine).items():
            try:
                graph = make()
                (seconds,) = seconds_per_call([_alone(graph)], self._typical)
                yield _Candidate(engine, precision, graph, eager_seconds / seconds)
            except Exception as error:
                self._passed_over.append(f"{engine.name} {precision}: {_reason(error)}")

    def _precisions(self, engine: OnnxRuntime) -> dict[str, Callable[[], GuardedOnnx]]:
        exported = OnnxRuntime().convert(self._recipe, self._trials, None, cpu_only=True)
        ways: dict[str, Callable[[], GuardedOnnx]] = {"float32": lambda: self._float32[engine]}
        if engine.name == "onnx":
            # A batch shares its dynamic scales, so an outlier would blur its neighbours. Token ids have none.
            if not any(tensor.dtype.kind == "f" for tensor in self._typical.values()):
                ways["int8"] = lambda: with_dynamic_scales(exported)
            return ways | {"static int8": lambda: self._static}
        ways["static int8"] = lambda: on_openvino(self._static)
        return ways | ({"bf16": lambda: on_openvino(exported, "bf16")} if has_bf16() else {})

    @functools.cached_property
    def _static(self) -> GuardedOnnx:
        exported = OnnxRuntime().convert(self._recipe, self._trials, None, cpu_only=True)
        taken = EnginePair(self._trials.eager, _alone(exported)).taken(self._calibration)  # so none has a NaN
        if not taken:
            raise ValueError("the graph takes none of the rows")
        return calibrated(exported, taken)

    def _verify(self, engine: OnnxRuntime) -> Verified:
        return engine.verify(self._float32[engine], self._trials, None)

    def _if_within_tolerance(self, candidate: _Candidate) -> Choice:
        if candidate.speed < WORTH_SWITCHING:
            raise ValueError("too slow")
        alone = _alone(candidate.graph)
        accuracy = judged(alone, self._cases)
        if 2 * len(accuracy.errors) < sum(_rows_in(batch) for batch, _ in self._cases):
            raise ValueError("it would hand most of the rows back to torch")
        if not accuracy.worst <= self._tolerance:
            raise ValueError(str(accuracy))
        EnginePair(self._trials.eager, alone).compare_taken(self._trials.refused)  # raises if it answers one
        # Where the engine parts from torch even in float32, it does in any precision.
        graph = _within(candidate.graph, self._verified(candidate.engine).recipe.spans)  # type: ignore[attr-defined]
        report = (
            f"{candidate.label}, {candidate.speed:.2f}x the speed of eager torch, {accuracy}{self._notes()}"
        )
        if candidate.precision == "float32":
            return Choice(graph, report, candidate.speed)
        recipe = WithinTolerance(graph, self._tolerance, self._cases, cpu.instructions())
        return Choice(recipe, report, candidate.speed, is_notable=True)

    def _notes(self) -> str:
        return f". Passed over: {'; '.join(self._passed_over)}" if self._passed_over else ""


def _alone(graph: GuardedOnnx) -> Predict:
    return graph.load_graph(Placement(threads=1))


def _within(graph: GuardedOnnx, spans: dict[str, Span]) -> GuardedOnnx:
    narrowed = {name: span & graph.spans.get(name, Span()) for name, span in spans.items()}
    return dataclasses.replace(graph, spans=graph.spans | narrowed)


def _of_median_size(batches: Sequence[Any]) -> Tensors:
    by_size = sorted(batches, key=lambda batch: sum(t.size for t in batch.values()) / _rows_in(batch))
    return by_size[len(by_size) // 2]


def _rows_in(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def _reason(error: Exception) -> str:
    return describe(error).removeprefix("ValueError: ")[:200]
