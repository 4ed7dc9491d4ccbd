"""OpenVINO's own ``.xml`` and ``.bin`` files, and running a graph on its CPU plug-in. Nothing here imports torch."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, InputError, ModelError, require, reraised
from ...core.names import match_names
from ...core.tensors import SparseTensor, Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict
from ..binding import info_from_batched
from ..opening import ModelKind, Opener
from ..saved.parts import write_model_file

_INT32 = np.iinfo(np.int32)
_ARITHMETIC = {
    "Add",
    "Subtract",
    "Multiply",
    "Power",
    "MatMul",
    "ReduceSum",
    "ReduceProd",
    "CumSum",
    "Einsum",
}


def openvino() -> Any:
    """Importing it reports to Intel, unless the package that does so seems to be missing."""
    if "openvino" in sys.modules or "openvino_telemetry" in sys.modules:
        return require("openvino", "openvino")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino_telemetry"]


def has_bf16() -> bool:
    return "BF16" in openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoKind(ModelKind):
    """It has no ``suffixes``, since most ``.xml`` files are no models."""

    def holds_model(self, path: Path) -> bool:
        return path.suffix.lower() == ".xml" and path.with_suffix(".bin").is_file()

    def open_file(self, path: Path, opener: Opener) -> OpenVinoModel | None:
        if path.suffix.lower() != ".xml":
            return None
        if not self.holds_model(path):
            raise ConfigError(
                f"an OpenVINO model keeps its weights in {path.stem}.bin, which is not beside it"
            )
        graph, weights = np.fromfile(path, np.uint8), np.fromfile(path.with_suffix(".bin"), np.uint8)
        with reraised(ConfigError, "this is not a whole OpenVINO model"):
            model = _read(graph, weights)
        return OpenVinoModel(graph, weights, _signature(model))

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        recipe = package.recipe
        return write_model_file(folder, "model.xml", recipe.write) if type(recipe) is OpenVinoModel else None


@dataclass(frozen=True, eq=False)
class OpenVinoModel:
    graph: np.ndarray
    """The bytes of an ``.xml`` file or, without ``weights``, of an ONNX one."""
    weights: np.ndarray | None
    info: ModelInfo
    precision: str = "f32"
    """Always given, since OpenVINO's own choice is 16 bits wherever the CPU has them."""

    runs_on = "openvino"
    uses_gpu = False

    def describe(self) -> ModelInfo:
        return self.info

    def write(self, path: Path) -> None:
        assert self.weights is not None
        self.graph.tofile(path)
        self.weights.tofile(path.with_suffix(".bin"))

    def load(self, placement: Placement) -> Predict:
        sound, lock = [self._request(placement)], threading.Lock()
        names = _names(sound[0].model_outputs)
        # An engine's own export has been compared with torch on large integers.
        graph = None if self.weights is None else _read(self.graph, self.weights)
        graph = graph if graph is not None and _computes_wide_integers(graph) else None

        def predict(batch: Tensors) -> Any:
            given = dict(zip(match_names(list(batch), self.info.input_names), batch.values(), strict=True))
            inputs = [_fed(name, given[name]) for name in self.info.input_names]
            with lock:
                # An error leaves the compiled model with the shapes of two batches, so it is compiled anew.
                request = sound.pop() if sound else self._request(placement)
                # A graph with a memory would carry one batch into the next.
                for state in request.query_state():
                    state.reset()
                # Not infer(): on one thread that swallows an operator's error, and gives the last batch's outputs.
                request.start_async(inputs)
                request.wait()
                outputs = [tensor.data.copy() for tensor in request.output_tensors]
                sound.append(request)
                outputs = outputs if graph is None else _in_64_bits(graph, inputs, outputs)
            return outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=True))

        return predict

    def _request(self, placement: Placement) -> Any:
        # Pinned, every worker of a machine would take the same core.
        settings: dict[str, Any] = {"ENABLE_CPU_PINNING": False, "PERFORMANCE_HINT": "LATENCY"}
        settings["INFERENCE_PRECISION_HINT"] = self.precision if has_bf16() else "f32"
        settings |= {"INFERENCE_NUM_THREADS": placement.threads} if placement.threads else {}
        with reraised(ModelError, "OpenVINO cannot load the model"):
            compiled = openvino().Core().compile_model(_read(self.graph, self.weights), "CPU", settings)
            return compiled.create_infer_request()


def _fed(name: str, tensor: Any) -> np.ndarray:
    dense = tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor
    if dense.dtype.kind in "iu" and dense.size and not _INT32.min <= dense.min() <= dense.max() <= _INT32.max:
        raise InputError(f"input {name!r}: expected integers that fit in 32 bits, in which OpenVINO computes")
    return dense


def _computes_wide_integers(model: Any) -> bool:
    """Whether an int64 output comes from arithmetic on the inputs' values, and is not just an index or a size."""
    pending, seen = [(result.input_value(0), False) for result in model.get_results()], set()
    while pending:
        port, is_computed = pending.pop()
        node, dtype = port.get_node(), port.get_element_type().get_type_name()
        kind, is_wide = node.get_type_name(), dtype in ("i64", "u64")
        if (key := (node.get_name(), port.get_index(), is_computed)) in seen:
            continue
        seen.add(key)
        if is_computed and (kind == "Parameter" or not is_wide) and kind != "Constant":
            return True
        if is_wide and kind not in ("ShapeOf", "TopK", "NonZero"):
            for each in node.input_values():
                is_rounded = kind == "Convert" and each.get_element_type().is_real()
                pending.append((each, is_computed or is_rounded or kind in _ARITHMETIC))
    return False


def _in_64_bits(model: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> list[np.ndarray]:
    """The CPU plug-in wraps such results at 32 bits. OpenVINO's reference evaluation is slower, but does not."""
    tensor = openvino().Tensor
    exact = [tensor(each) for each in outputs]
    if not model.evaluate(exact, [tensor(np.array(each)) for each in inputs]):
        raise ModelError(
            "OpenVINO cannot compute this graph's int64 outputs in 64 bits; give the model as ONNX"
        )
    return [each.data.copy() for each in exact]


def _read(graph: np.ndarray, weights: np.ndarray | None) -> Any:
    return openvino().Core().read_model(graph.tobytes(), b"" if weights is None else weights.tobytes())


def _names(ports: Any) -> list[str]:
    names = [port.any_name if port.names else f"output_{position}" for position, port in enumerate(ports)]
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _signature(model: Any) -> ModelInfo:
    specs = {}
    for position, port in enumerate(model.inputs):
        name = port.any_name if port.names else f"input_{position}"
        if port.partial_shape.rank.is_dynamic or (dtype := port.element_type.to_dtype()).kind not in "fiub":
            raise ConfigError(f"the OpenVINO input {name!r} must hold numbers, on a known number of axes")
        specs[name] = TensorSpec(
            dtype.name, [axis.get_length() if axis.is_static else None for axis in port.partial_shape]
        )
    return info_from_batched(specs)
