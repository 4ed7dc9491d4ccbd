"""ONNX graphs, run by ONNX Runtime. Nothing here imports torch."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import ConfigError, InputError, ModelError, require, reraised
from ....core.names import match_names
from ....core.tensors import STRING, SparseTensor, Tensors, TensorSpec
from ...base import ModelInfo, Package, Placement, Predict
from ...binding import info_from_batched
from ...files import inside
from ...loaded import LoadedModel
from ...opening import ModelKind, Opener
from ...saved.parts import write_model_file
from .index_checks import OUT_OF_RANGE, with_index_checks

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxKind(ModelKind):
    suffixes = (".onnx",)

    def open_file(self, path: Path, opener: Opener) -> OnnxModel | None:
        return OnnxModel.from_file(path) if path.suffix.lower() in self.suffixes else None

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        recipe = package.recipe
        return write_model_file(folder, "model.onnx", recipe.write) if type(recipe) is OnnxModel else None


class OnnxModel:
    """A serialised graph, with the files that hold its weights where the graph does not."""

    runs_on = "onnx"

    def __init__(
        self, model_bytes: bytes | np.ndarray, external: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.graph = np.frombuffer(model_bytes, np.uint8)
        self.external = dict(external or {})
        self.info = _read_signature(_parse(self.graph).graph)

    @classmethod
    def from_file(cls, path: Path) -> OnnxModel:
        graph = np.fromfile(path, np.uint8)
        names = sorted(set(_external_locations(_parse(graph))))
        return cls(graph, {name: _read_external(path, name) for name in names})

    def write(self, path: Path) -> None:
        """Write the graph to ``path`` and its weight files beside it."""
        self.graph.tofile(path)
        for name, content in self.external.items():
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(path.parent / name)

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        session = self._open_session(placement)
        output_names = [each.name for each in session.get_outputs() if not each.name.startswith(OUT_OF_RANGE)]

        def predict(batch: Tensors) -> Any:
            outputs = [_as_array(output) for output in session.run(None, self._feed(batch))]
            if any(outputs[len(output_names) :]):
                raise InputError("an index is out of range")
            return outputs[0] if len(output_names) == 1 else dict(zip(output_names, outputs, strict=False))

        if placement.device == "cpu" or CUDA_PROVIDER in session.get_providers():
            return predict
        model = LoadedModel.of(predict)
        model.stays_on_cpu = True
        return model

    def _feed(self, batch: Tensors) -> dict[str, np.ndarray]:
        given = dict(zip(match_names(list(batch), self.info.input_names), batch.values(), strict=True))
        return {name: t.to_dense() if isinstance(t, SparseTensor) else t for name, t in given.items()}

    def _checked_graph(self) -> np.ndarray:
        return np.frombuffer(with_index_checks(_parse(self.graph)).SerializeToString(), np.uint8)

    def _open_session(self, placement: Placement) -> Any:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # A bad row is reported in its error column, not on stderr.
        if placement.threads is not None:
            options.intra_op_num_threads = placement.threads
        # Spinning threads would take the cores that decoding and the JVM need between batches.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = _providers(runtime, placement)
        with reraised(ModelError, "ONNX Runtime cannot load the model"):
            graph = self.graph if providers == [CPU_PROVIDER] else self._checked_graph()
            if self.external:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    self.write(path := Path(folder, "zoo-graph.onnx"))
                    graph.tofile(path)
                    session = runtime.InferenceSession(str(path), options, providers)
            else:
                session = runtime.InferenceSession(graph.tobytes(), options, providers)
        if providers != [CPU_PROVIDER] and CUDA_PROVIDER not in session.get_providers():
            raise ModelError(f"ONNX Runtime could not start on {placement.device}; check CUDA and cuDNN")
        session.disable_fallback()
        return session


def _providers(runtime: Any, placement: Placement) -> list[Any]:
    kind, _, index = placement.device.partition(":")
    if kind == "cuda" and CUDA_PROVIDER in runtime.get_available_providers():
        # TF32 would round float32 products to 10 bits, unasked.
        return [(CUDA_PROVIDER, {"device_id": int(index or 0), "use_tf32": 0}), CPU_PROVIDER]
    if kind != "cpu":
        message = (
            f"this ONNX Runtime cannot run on {placement.device!r}: for CUDA install onnxruntime-gpu in "
            "place of onnxruntime, or pass device='cpu'"
        )
        if placement.required:
            raise ModelError(message)
        warnings.warn(f"{message}. Running on the CPU", stacklevel=1)
    return [CPU_PROVIDER]


def _as_array(output: Any) -> np.ndarray:
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, list) and all(isinstance(row, dict) for row in output):
        # Classifiers from scikit-learn end in a ZipMap: a {class: probability} per row, sorted by class.
        return np.array([list(row.values()) for row in output], np.float32)
    raise ModelError(f"the ONNX model returns a {type(output).__name__}; only tensors can be predictions")


def _parse(graph: np.ndarray) -> Any:
    onnx = require("onnx", "onnx")
    with reraised(ConfigError, "this is not a whole ONNX model"):
        model = onnx.load_model_from_string(graph.tobytes())
    if not model.graph.output:
        raise ConfigError("this is not a whole ONNX model: it has no graph with outputs")
    return model


def _read_signature(graph: Any) -> ModelInfo:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not all(value.type.tensor_type.HasField("shape") for value in inputs):
        dtypes = {_dtype(value) for value in inputs}
        floats = sorted(dtype for dtype in dtypes if dtype.startswith("float"))
        names = tuple(value.name for value in inputs)
        return ModelInfo(None, names, len(names), floats[0] if floats else None)
    return info_from_batched({value.name: TensorSpec(_dtype(value), _shape(value)) for value in inputs})


def _dtype(value: Any) -> str:
    onnx = require("onnx", "onnx")
    if not value.type.HasField("tensor_type"):
        raise ConfigError(f"ONNX input {value.name!r} is not a tensor; only tensors can be scored")
    code = value.type.tensor_type.elem_type
    return STRING if code == onnx.TensorProto.STRING else onnx.helper.tensor_dtype_to_np_dtype(code).name


def _shape(value: Any) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def _external_locations(message: Any) -> Iterator[str]:
    """Tensors also sit in attributes, subgraphs and functions, so look everywhere."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_locations(child)


def _read_external(model_path: Path, name: str) -> np.ndarray:
    if not inside(model_path.parent, name).is_file():
        raise ConfigError(f"the ONNX model keeps weights in {name!r}, which is not beside it")
    return np.fromfile(inside(model_path.parent, name), np.uint8)
