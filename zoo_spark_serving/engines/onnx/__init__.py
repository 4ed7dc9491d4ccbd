"""ONNX Runtime as the engine of a torch model. The other files here import torch, or are for the workers."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter

import numpy as np

from ...core.errors import require
from ...models.base import Placement, Recipe
from ...storage.cache import digest_of, remembered
from ..base import Trials, Verified
from ..comparing import TOLERANCE, Comparison, EnginePair, HandedBack, measure
from ..cpu import instructions
from .guarded import GuardedOnnx, Span
from .quantising import with_dynamic_scales


class OnnxRuntime:
    name, title = "onnx", "ONNX"
    precisions: tuple[str | None, ...] = (None, "int8")

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> GuardedOnnx:
        from .converting import to_onnx

        trials.exported = trials.exported or to_onnx(recipe, [*trials.made_up, *trials.own])
        graph = dataclasses.replace(trials.exported, gpu_goes_to_torch=cpu_only)
        return with_dynamic_scales(graph) if precision == "int8" else graph

    def runtime_version(self) -> str:
        return str(require("onnxruntime", "onnx").__version__)

    def verify(self, graph: GuardedOnnx, trials: Trials, precision: str | None) -> Verified:
        # Without the fallback, which would only agree with itself.
        pair = EnginePair(trials.eager, graph.load_graph(Placement(threads=1)), trials.answers)
        pair.compare_taken(trials.refused)  # raises if the graph answers one
        made_up, own = pair.compare_taken(trials.made_up), pair.compare_taken(trials.own)
        if len(taken := made_up + own) < 2:
            raise ValueError(f"the graph takes next to no batches, since {_why_handed_back(pair, trials)}")
        worst, measured = measure(made_up, own)
        if not (precision or worst <= TOLERANCE):
            raise ValueError(f"its outputs disagree: {measured}")
        spans = {} if precision else self._spans(graph, pair, taken)
        for name, span in spans.items():
            measured += f"; torch takes rows whose largest {name} is outside {span.low:g} to {span.high:g}"
        kept = sum(all(span.covers(row.batch[name]) for name, span in spans.items()) for row in own)
        graph = dataclasses.replace(graph, spans=graph.spans | spans)
        return Verified(graph, measured, pair.other, taken[0].batch, kept >= len(trials.own) / 2)

    def _spans(self, graph: GuardedOnnx, pair: EnginePair, usual: list[Comparison]) -> dict[str, Span]:
        from .extremes import agreeing_spans

        def search() -> bytes:
            spans = agreeing_spans(pair, usual, graph.values_set_sizes)
            return json.dumps({name: (span.low, span.high) for name, span in spans.items()}).encode()

        # What counts as near zero depends on the usual outputs.
        sizes = np.concatenate([size for each in usual for size in each.sizes.values()])
        scale = np.frexp(np.median(sizes))[1] // 2
        key = digest_of([graph.digest, self.name, self.runtime_version(), sorted(instructions()), int(scale)])
        return {name: Span(*ends) for name, ends in json.loads(remembered(key, search)).items()}


def _why_handed_back(pair: EnginePair, trials: Trials) -> str:
    reasons: Counter[str] = Counter()
    for batch in (*trials.own, *trials.made_up):
        try:
            pair.other(batch)
        except HandedBack as reason:
            reasons[str(reason)] += 1
    return reasons.most_common(1)[0][0] if reasons else "the model refuses them"
