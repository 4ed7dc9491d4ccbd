"""OpenVINO as the engine of a torch model. It runs the ONNX engine's graph, with the same checks inside."""

from __future__ import annotations

import dataclasses

from ..models.base import Recipe
from ..models.kinds.openvino import OpenVinoModel, has_bf16, openvino
from .base import Trials
from .onnx import OnnxRuntime
from .onnx.guarded import GuardedOnnx


class OpenVino(OnnxRuntime):
    name, title = "openvino", "OpenVINO"
    precisions: tuple[str | None, ...] = (None, "bf16")
    only_with_tolerance = True
    """In float32 it is about as fast as ONNX Runtime, so plain ``engine="auto"`` spares the second check."""

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> GuardedOnnx:
        openvino()
        if precision and not has_bf16():
            raise ValueError("this CPU has no bf16 instructions")
        if any(tensor.dtype == "float64" for tensor in trials.made_up[0].values()):
            raise ValueError("it takes float64, and OpenVINO computes in float32")
        return on_openvino(super().convert(recipe, trials, None, cpu_only=True), precision or "f32")

    def runtime_version(self) -> str:
        return str(openvino().__version__)


def on_openvino(guarded: GuardedOnnx, precision: str = "f32") -> GuardedOnnx:
    graph = guarded.graph
    return dataclasses.replace(guarded, graph=OpenVinoModel(graph.graph, None, graph.info, precision))
