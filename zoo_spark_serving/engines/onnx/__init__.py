"""ONNX Runtime as the engine of a torch model. The other files here import torch, or are for the workers."""

from __future__ import annotations

import dataclasses
from collections import Counter

from ...models.base import Placement, Recipe
from ..base import Trials, Verified
from ..comparing import TOLERANCE, EnginePair, HandedBack, measure
from .guarded import GuardedOnnx


class OnnxRuntime:
    name, title = "onnx", "ONNX"
    precisions: tuple[str | None, ...] = (None, "int8")

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> GuardedOnnx:
        from .converting import to_onnx

        return to_onnx(recipe, [*trials.made_up, *trials.own], precision == "int8", cpu_only)

    def verify(self, graph: GuardedOnnx, trials: Trials, precision: str | None) -> Verified:
        from .extremes import agreeing_spans

        # Without the fallback, which would only agree with itself.
        pair = EnginePair(trials.eager, graph.load_graph(Placement(threads=1)))
        pair.compare_taken(trials.refused)  # raises if the graph answers one
        made_up, own = pair.compare_taken(trials.made_up), pair.compare_taken(trials.own)
        if len(taken := made_up + own) < 2:
            raise ValueError(f"the graph takes next to no batches, since {_why_handed_back(pair, trials)}")
        worst, measured = measure(made_up, own)
        if not (precision or worst <= TOLERANCE):
            raise ValueError(f"its outputs disagree: {measured}")
        spans = {} if precision else agreeing_spans(pair, taken, graph.values_set_sizes)
        for name, span in spans.items():
            measured += f"; torch takes rows whose largest {name} is outside {span.low:g} to {span.high:g}"
        kept = sum(all(span.covers(row.batch[name]) for name, span in spans.items()) for row in own)
        graph = dataclasses.replace(graph, spans=spans)
        return Verified(graph, measured, pair.other, taken[0].batch, kept >= len(trials.own) / 2)


def _why_handed_back(pair: EnginePair, trials: Trials) -> str:
    reasons: Counter[str] = Counter()
    for batch in (*trials.own, *trials.made_up):
        try:
            pair.other(batch)
        except HandedBack as reason:
            reasons[str(reason)] += 1
    return reasons.most_common(1)[0][0] if reasons else "the model refuses them"
