"""ONNX files as models, run by ONNX Runtime on a CPU or a CUDA GPU.

``engines/onnx/`` also runs its exports of torch models through ``OnnxModel``. Nothing here imports torch.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, InputError, ModelError, require, reraised
from ...core.tensors import STRING, Tensors, TensorSpec
from ...core.tracebacks import warn
from ..base import ModelInfo, Package, Placement, Predict
from ..calling import dense_inputs, info_from_batched
from ..files import inside
from ..loaded import LoadedModel
from ..opening import ModelKind, Opener
from ..saved import write_model_file

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BAD_INDICES = "zs_indices_out_of_range"
"""The outputs that ``with_index_checks`` adds to a graph have names that start with this."""


class OnnxKind(ModelKind):
    """An ``.onnx`` file needs the ``onnx`` extra, and ``onnxruntime-gpu`` for CUDA.

    External weights are read from beside it. From a remote filesystem, ``NAME.onnx.data`` is fetched with it. For
    weights of other names, give the folder.
    """

    suffixes = (".onnx",)

    def open_file(self, path: Path, opener: Opener) -> OnnxModel | None:
        if path.suffix.lower() not in self.suffixes:
            return None
        graph, external = np.fromfile(path, np.uint8), {}
        for name in sorted(set(_weight_files(_parse(graph)))):
            if not (file := inside(path.parent, name)).is_file():
                raise ConfigError(f"the ONNX model keeps weights in {name!r}, which is not beside it")
            external[name] = np.fromfile(file, np.uint8)
        return OnnxModel(graph, external)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        recipe = package.recipe
        return write_model_file(folder, "model.onnx", recipe.write) if type(recipe) is OnnxModel else None


class OnnxModel:
    """The bytes of an ONNX file. ``external`` has the bytes of any separate weight files, by their names."""

    runs_on = "onnx"

    def __init__(
        self, model_bytes: bytes | np.ndarray, external: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.graph = np.frombuffer(model_bytes, np.uint8)
        self.external = dict(external or {})
        self.info = _signature(_parse(self.graph).graph)

    def write(self, path: Path) -> None:
        """Writes the graph to ``path``, and its weight files beside it."""
        self.graph.tofile(path)
        for name, content in self.external.items():
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(path.parent / name)

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        session = self._open_session(placement)
        names = [each.name for each in session.get_outputs() if not each.name.startswith(_BAD_INDICES)]

        def predict(batch: Tensors) -> Any:
            outputs = [_as_array(output) for output in session.run(None, dense_inputs(batch, self.info))]
            if any(outputs[len(names) :]):
                raise InputError("an index is out of range")
            return outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=False))

        if placement.device == "cpu" or _CUDA in session.get_providers():
            return predict
        model = LoadedModel.of(predict)
        model.stays_on_cpu = True
        return model

    def _open_session(self, placement: Placement) -> Any:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # A bad row is reported in its error column, not on stderr.
        if placement.threads is not None:
            options.intra_op_num_threads = placement.threads
        # Spinning threads would take the cores that decoding and the JVM need between batches.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = _providers(runtime, placement)
        on_gpu = providers != [_CPU]
        with reraised(ModelError, "ONNX Runtime cannot load the model"):
            graph = (
                with_index_checks(_parse(self.graph)).SerializeToString() if on_gpu else self.graph.tobytes()
            )
            if self.external:  # ONNX Runtime looks for weight files beside the graph's own file.
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    self.write(path := Path(folder, "zoo-graph.onnx"))
                    path.write_bytes(graph)
                    session = runtime.InferenceSession(str(path), options, providers)
            else:
                session = runtime.InferenceSession(graph, options, providers)
        if on_gpu and _CUDA not in session.get_providers():
            raise ModelError(f"ONNX Runtime could not start on {placement.device}; check CUDA and cuDNN")
        session.disable_fallback()
        return session


def _providers(runtime: Any, placement: Placement) -> list[Any]:
    kind, _, index = placement.device.partition(":")
    if kind == "cuda" and _CUDA in runtime.get_available_providers():
        # By default CUDA uses TF32, which rounds the factors of a float32 product to 10 bits.
        return [(_CUDA, {"device_id": int(index or 0), "use_tf32": 0}), _CPU]
    if kind != "cpu":
        message = (
            f"this ONNX Runtime cannot run on {placement.device!r}: for CUDA install onnxruntime-gpu in "
            "place of onnxruntime, or pass device='cpu'"
        )
        if placement.required:
            raise ModelError(message)
        warn(f"{message}. Running on the CPU")
    return [_CPU]


def _as_array(output: Any) -> np.ndarray:
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, list) and all(isinstance(row, dict) for row in output):
        # Classifiers from scikit-learn end in a ZipMap, which gives a {class: probability} per row, sorted by class.
        return np.array([list(row.values()) for row in output], np.float32)
    raise ModelError(f"the ONNX model returns a {type(output).__name__}; only tensors can be predictions")


def _parse(graph: np.ndarray) -> Any:
    onnx = require("onnx", "onnx")
    with reraised(ConfigError, "this is not a whole ONNX model"):
        model = onnx.load_model_from_string(graph.tobytes())
    if not model.graph.output:
        raise ConfigError("this is not a whole ONNX model: it has no graph with outputs")
    return model


def _signature(graph: Any) -> ModelInfo:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    specs = {value.name: _batched_spec(value) for value in inputs}
    if all(value.type.tensor_type.HasField("shape") for value in inputs):
        return info_from_batched(specs)
    # At least one input has no declared shape, so the driver will learn the shapes from the rows.
    floats = [spec.dtype for spec in specs.values() if spec.dtype.startswith("float")]
    return ModelInfo(
        None, tuple(specs), len(specs), min(floats, default=None), is_half_precision="float16" in floats
    )


def _batched_spec(value: Any) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        raise ConfigError(f"ONNX input {value.name!r} is not a tensor; only tensors can be scored")
    onnx, tensor = require("onnx", "onnx"), value.type.tensor_type
    is_text = tensor.elem_type == onnx.TensorProto.STRING
    dtype = STRING if is_text else onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return TensorSpec(dtype, [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim])


def _weight_files(message: Any) -> Iterator[str]:
    """Searches the whole protobuf message, since tensors also sit in attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _weight_files(child)


def with_index_checks(model: Any) -> Any:
    """Changes the model so that it has one more output for each Gather, which counts the indices out of range.

    On a CPU, ONNX Runtime refuses such an index. On CUDA it silently answers zeros. Only the main graph is
    checked, and not the bodies of loops, branches and functions.
    """
    onnx, graph = require("onnx", "onnx"), model.graph
    if any(each.domain in ("", "ai.onnx") and each.version < 9 for each in model.opset_import):
        return model  # Before opset 9, Less takes no integers.
    constants = {each.name for each in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{_BAD_INDICES}_{len(graph.node)}"
        graph.node.append(onnx.helper.make_node(operator, list(inputs), [output], **attributes))
        return output

    def number(value: int) -> str:
        return add("Constant", value=onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [value]))

    for node in list(graph.node):
        if node.op_type in ("Gather", "GatherElements") and node.input[1] not in constants:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            size = add("Gather", add("Shape", node.input[0]), number(axis))
            indices = add("Cast", node.input[1], to=onnx.TensorProto.INT64)
            too_low = add("Less", indices, add("Sub", number(0), size))
            is_bad = add("Or", too_low, add("Not", add("Less", indices, size)))
            count = add("ReduceSum", add("Cast", is_bad, to=onnx.TensorProto.FLOAT), keepdims=0)
            graph.output.append(onnx.helper.make_tensor_value_info(count, onnx.TensorProto.FLOAT, []))
    return model
