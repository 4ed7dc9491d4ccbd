"""OpenVINO's ``.xml`` and ``.bin`` files as models, run by its CPU plug-in. Nothing here imports torch.

The plug-in has no 64-bit integers. It computes them as int32 or as float32, and silently wraps or rounds what
does not fit. So a file's graph is made to check the operands of its int64 operators, and a batch whose numbers
are too large is computed again by OpenVINO's slow but exact reference implementation, or else refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, InputError, ModelError, require, reraised
from ...core.tensors import Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict
from ..calling import dense_inputs, info_from_batched
from ..opening import ModelKind, Opener
from ..saved import write_model_file

_INT32 = np.iinfo(np.int32)
_FIRST_INEXACT = 2**24
"""Below this, int32 and float32 both hold every integer exactly."""
_LARGEST_RESULT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "Subtract"), lambda a, b: a.max() + b.max()),
    "Multiply": lambda a, b: a.max() * b.max(),
    "Power": lambda a, b: _ops().power(a.max(), b.max()),
    "SquaredDifference": lambda a, b: _ops().power(a.max() + b.max(), np.float32(2)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceL1", "CumSum"), lambda a, *axes: a.sum()),
    "ReduceProd": lambda a, axes: a.prod(),
    **dict.fromkeys(
        ("MatMul", "Einsum"), lambda *factors: functools.reduce(_ops().multiply, (a.sum() for a in factors))
    ),
}
"""For each operator that makes numbers grow: a bound on its results, from the magnitudes of its operands."""
_MAY_ROUND = ("Convert", "Divide", "Mod", "FloorMod", "ReduceMax", "ReduceMin", "Select")
"""These operators make no integer larger, but the plug-in may take their operands through float32."""
_WITH_BODIES = ("If", "Loop", "TensorIterator")
_ALL_EXACT = np.float32(_FIRST_INEXACT)
"""The verdict on a batch in which no number was too large. Any other is the position of a watched operator."""


def openvino() -> Any:
    """Imports OpenVINO with its telemetry package hidden, since the import would otherwise report to Intel."""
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
    """An ``.xml`` file with its ``.bin`` needs the ``openvino`` extra, and runs in float32 on the CPU.

    Name the file itself, since most ``.xml`` files are not models. A row with an integer beyond 32 bits is refused.
    Large int64 arithmetic runs more slowly, so that it is exact, or else its row gets an error.
    """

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
    """The bytes of an ``.xml`` file. Without ``weights``, they are the ONNX export of a torch model."""
    weights: np.ndarray | None
    info: ModelInfo
    precision: str = "f32"
    """OpenVINO is always told the precision, since by default it computes in 16 bits on any CPU that supports that."""

    runs_on = "openvino"
    uses_gpu = False

    def describe(self) -> ModelInfo:
        return self.info

    def write(self, path: Path) -> None:
        assert self.weights is not None
        self.graph.tofile(path)
        self.weights.tofile(path.with_suffix(".bin"))

    def load(self, placement: Placement) -> Predict:
        with reraised(ModelError, "OpenVINO cannot load the model"):
            model = _read(self.graph, self.weights)
            count, exact = len(model.outputs), model.clone()
            # A torch model's export is not watched, since the engine has compared it with torch on large integers.
            watched = [] if self.weights is None else _watch_int64(model)
        request, lock = self._compiled(model, placement), threading.Lock()
        names = _output_names(request.model_outputs[:count])

        def predict(batch: Tensors) -> Any:
            nonlocal request
            given = dense_inputs(batch, self.info)
            for name, array in given.items():
                if not _fits_int32(array):
                    raise InputError(
                        f"input {name!r}: expected integers that fit in 32 bits, in which OpenVINO computes"
                    )
            inputs = [given[name] for name in self.info.input_names]
            with lock:
                # After an error, OpenVINO's infer request holds a mix of two batches' shapes. So we keep the request
                # only if its call succeeds.
                running, request = request or self._compiled(model, placement), None
                outputs = _run(running, inputs)
                request = running
                if watched and outputs[-1].item() != _ALL_EXACT:
                    outputs = _run_exactly(exact, inputs, outputs[:count], watched[int(outputs[-1].item())])
            return outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=False))

        return predict

    def _compiled(self, model: Any, placement: Placement) -> Any:
        # With pinning, every worker of a machine would take the same core.
        settings: dict[str, Any] = {"ENABLE_CPU_PINNING": False, "PERFORMANCE_HINT": "LATENCY"}
        settings["INFERENCE_PRECISION_HINT"] = self.precision if has_bf16() else "f32"
        settings |= {"INFERENCE_NUM_THREADS": placement.threads} if placement.threads else {}
        with reraised(ModelError, "OpenVINO cannot load the model"):
            return openvino().Core().compile_model(model, "CPU", settings).create_infer_request()


def _run(request: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    for state in request.query_state():  # A stateful graph would carry one batch into the next.
        state.reset()
    # On one thread, infer() swallows an operator's error and gives the outputs of the batch before.
    request.start_async(inputs)
    request.wait()
    return [tensor.data.copy() for tensor in request.output_tensors]


def _fits_int32(array: np.ndarray) -> bool:
    return (
        array.dtype.kind not in "iu"
        or not array.size
        or _INT32.min <= array.min() <= array.max() <= _INT32.max
    )


def _ops() -> Any:
    return openvino().opset13


class _Magnitudes:
    """Adds nodes to a graph that sum up the absolute values of a tensor, in float32. The tensor may be empty."""

    def __init__(self, port: Any) -> None:
        ops = _ops()
        flat = ops.reshape(ops.abs(ops.convert(port, np.float32)), [-1], False)
        self._values = ops.concat([flat, ops.constant(np.zeros(1, np.float32))], 0)

    def max(self) -> Any:
        return _ops().reduce_max(self._values, [0], True)

    def sum(self) -> Any:
        return _ops().reduce_sum(self._values, [0], True)

    def prod(self) -> Any:
        return _ops().reduce_prod(_ops().maximum(self._values, np.float32(1)), [0], True)


def _watch_int64(model: Any) -> list[str]:
    """Names the risky int64 operators. If there are any, the model gets a last output with its verdict on them.

    Arithmetic on shapes alone is not watched.
    """
    watched: list[str] = []
    if verdicts := _verdicts(model, watched):
        _add_verdict(model, verdicts)
    return watched


def _verdicts(graph: Any, watched: list[str], within: str = "", clamped: Collection[str] = ()) -> list[Any]:
    """Adds a verdict for each risky operator of a model or a body, and appends the operators to ``watched``.

    ``clamped`` names the parameters through which a body gets a constant that does not fit in int32.
    """
    ops, from_rows, verdicts = _ops(), set(), []

    def watch(operator: str, bounds: list[Any], limit: int = _FIRST_INEXACT) -> None:
        is_exact = ops.less(functools.reduce(ops.maximum, bounds), np.float32(limit))
        verdicts.append(ops.select(is_exact, _ALL_EXACT, np.float32(len(watched))))
        watched.append(operator)

    for node in graph.get_ordered_ops():
        operator = node.get_type_name()
        has_row_values = any(each.get_node().get_name() in from_rows for each in node.input_values())
        if operator in ("Parameter", *_WITH_BODIES) or (has_row_values and operator != "ShapeOf"):
            from_rows.add(node.get_name())
        results = [] if operator == "Result" else list(filter(_is_int64, node.outputs()))
        if operator in _WITH_BODIES:
            verdicts += _verdicts_of_bodies(node, watched, within or f" inside its {operator}", clamped)
            if results:  # A body may hand on a clamped constant without computing anything.
                largest = [_Magnitudes(port).max() for port in results]
                watch(f"result{within or f' inside its {operator}'}", largest, _INT32.max)
        elif results and node.get_name() in from_rows and (bounds := _bounds(node, results, clamped)):
            watch(operator + within, bounds)
    return verdicts


def _bounds(node: Any, results: list[Any], clamped: Collection[str]) -> list[Any]:
    """Nodes whose values all stay below ``_FIRST_INEXACT`` if the operator's are exact. A safe operator has none."""
    if (operator := node.get_type_name()) in (*_LARGEST_RESULT, *_MAY_ROUND):
        operands = [_Magnitudes(port) for port in node.input_values()]
        grown = [_LARGEST_RESULT[operator](*operands)] if operator in _LARGEST_RESULT else []
        return [*grown, *(each.max() for each in operands)]
    # The plug-in clamps a constant, such as a table of ids, to int32. A clamped value is still large, so we can find
    # it by watching the results of an operator that reads such a constant.
    if any(_is_clamped(port, clamped) for port in node.input_values()):
        return [_Magnitudes(port).max() for port in results]
    return []


def _verdicts_of_bodies(node: Any, watched: list[str], within: str, clamped: Collection[str]) -> list[Any]:
    """Watches the bodies of a loop or a branch. If they have risky operators, gives a new output with the verdict."""
    ops, is_branch, found = _ops(), node.get_type_name() == "If", []
    for which in [(0,), (1,)] if is_branch else [()]:
        body = node.get_function(*which)
        clamped_inside = [
            body.get_parameters()[link.body_parameter_index].get_name()
            for link in node.get_input_descriptions(*which)
            if _is_clamped(node.input_value(link.input_index), clamped)
        ]
        found.append((body, _verdicts(body, watched, within, clamped_inside)))
    if not any(verdicts for _, verdicts in found):
        return []
    all_exact = np.full(1, _ALL_EXACT)
    if is_branch:
        results = [_add_verdict(body, verdicts or [ops.constant(all_exact)]) for body, verdicts in found]
        return [node.set_output(*results)]
    ((body, verdicts),) = found
    body.add_parameters(
        [so_far := ops.parameter([1], np.float32)]
    )  # Each round hands its verdict to the next.
    result = _add_verdict(body, [so_far, *verdicts]).output(0)
    node.set_merged_input(so_far, ops.constant(all_exact).output(0), result)
    return [node.get_iter_value(result, -1)]


def _add_verdict(graph: Any, verdicts: list[Any]) -> Any:
    """Adds a result to the graph, with the first of the verdicts that is against an operator."""
    ops = _ops()
    graph.add_results([result := ops.result(ops.reduce_min(ops.concat(verdicts, 0), [0], True))])
    return result


def _is_int64(port: Any) -> bool:
    return port.get_element_type().get_type_name() in ("i64", "u64")


def _is_clamped(port: Any, clamped: Collection[str]) -> bool:
    source = port.get_node()
    is_constant = source.get_type_name() == "Constant" and _is_int64(port)
    return not _fits_int32(source.get_data()) if is_constant else source.get_name() in clamped


def _run_exactly(
    model: Any, inputs: list[np.ndarray], outputs: list[np.ndarray], operator: str
) -> list[np.ndarray]:
    tensor = openvino().Tensor
    exact = [tensor(each) for each in outputs]
    with contextlib.suppress(RuntimeError):  # The reference implementation lacks some operators.
        if model.evaluate(exact, [tensor(np.array(each)) for each in inputs]):
            return [each.data.copy() for each in exact]
    raise InputError(
        f"the graph's {operator} may reach integers of 2**24 or more, which OpenVINO would round or wrap, and it "
        "cannot run this graph in 64 bits; give the model as ONNX"
    )


def _read(graph: np.ndarray, weights: np.ndarray | None) -> Any:
    return openvino().Core().read_model(graph.tobytes(), b"" if weights is None else weights.tobytes())


def _output_names(ports: Any) -> list[str]:
    names = [port.any_name if port.names else f"output_{at}" for at, port in enumerate(ports)]
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _signature(model: Any) -> ModelInfo:
    specs = {}
    for position, port in enumerate(model.inputs):
        name = port.any_name if port.names else f"input_{position}"
        if port.partial_shape.rank.is_dynamic or (dtype := port.element_type.to_dtype()).kind not in "fiub":
            raise ConfigError(f"the OpenVINO input {name!r} must hold numbers, on a known number of axes")
        shape = [axis.get_length() if axis.is_static else None for axis in port.partial_shape]
        specs[name] = TensorSpec(dtype.name, shape)
    return info_from_batched(specs)
