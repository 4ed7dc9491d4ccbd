"""TensorFlow's SavedModel folders, which are called through one of their signatures, on the CPU."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, ModelError, did_you_mean, require, require_trust, reraised
from ...core.tensors import BYTES, Tensors, TensorSpec
from ...storage.local_folders import ScratchFolder
from ..base import ModelInfo, Package, Placement, Predict, Recipe
from ..calling import dense_inputs, info_from_batched
from ..files import WEIGHTS, folder_marked_by, inside
from ..loaded import LoadedModel, refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model
from .keras import limit_tensorflow_threads

_GRAPH, _DEFAULT_SIGNATURE = "saved_model.pb", "serving_default"
_IS_A_PROGRAM = "a TensorFlow SavedModel is a program that may read and write files"


class TensorFlowKind(ModelKind):
    """A SavedModel folder needs the ``tensorflow`` extra and ``trust=True``, and runs on the CPU.

    Its signature ``serving_default`` is called, unless ``zs.Model`` names another as ``method``. Convert a frozen
    graph, a TensorFlow Lite file, or a Caffe or MXNet model to ONNX.
    """

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        folder = folder_marked_by(_GRAPH, path)
        return Package(_opened(folder, opener.options.method, opener.trust)) if folder else None

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if type(recipe := package.recipe) is not SavedModel:
            return None
        recipe.write(folder / WEIGHTS)
        return {
            "kind": "tensorflow",
            "folder": WEIGHTS,
            "signature": recipe.signature,
            "reason": _IS_A_PROGRAM,
        }

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        if entry["kind"] != "tensorflow":
            return None
        return _opened(inside(folder, entry["folder"]), entry["signature"], opener.trust)


def _opened(folder: Path, signature: str | None, trust: bool) -> SavedModel:
    require_trust(trust, _IS_A_PROGRAM)
    paths = [folder / _GRAPH, *sorted(folder.glob("variables/**/*")), *sorted(folder.glob("assets/**/*"))]
    files = {
        path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in paths if path.is_file()
    }
    return SavedModel(files, signature)


class SavedModel:
    """The bytes of a SavedModel's files, by their paths in its folder, and the signature to call."""

    runs_on = "tensorflow"
    uses_gpu = False

    def __init__(self, files: Mapping[str, np.ndarray], signature: str | None) -> None:
        self.files, tensorflow, scratch = files, require("tensorflow", "tensorflow"), ScratchFolder()
        try:
            with reraised(ConfigError, "TensorFlow cannot load it"):
                functions = dict(self._read(tensorflow, scratch).signatures)
        finally:
            scratch.remove()
        if not functions:
            raise ConfigError("it has no signature to call; save it with model.export, or with signatures=")
        default = _DEFAULT_SIGNATURE if len(functions) > 1 else next(iter(functions))
        self.signature = signature or default
        if self.signature not in functions:
            raise ConfigError(
                f"it has no signature {self.signature!r}; name one with zs.Model(..., method=): "
                f"{did_you_mean(self.signature, functions)}"
            )
        self.info = _signature(tensorflow, functions[self.signature])

    def write(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(folder / name)

    def describe(self) -> ModelInfo:
        return self.info

    def with_options(self, options: Model) -> SavedModel:
        options.refuse_all_but("a SavedModel", "method")
        return copy.copy(self) if options.method == self.signature else SavedModel(self.files, options.method)

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a SavedModel runs on the CPU")
        tensorflow, scratch = require("tensorflow", "tensorflow"), ScratchFolder()
        limit_tensorflow_threads(placement)
        with reraised(ModelError, "TensorFlow cannot load the model"):
            model = self._read(tensorflow, scratch)

        def predict(batch: Tensors) -> Any:
            # A signature holds its variables only weakly, so this function must hold the whole model.
            function = model.signatures[self.signature]
            specs = function.structured_input_signature[1]
            with tensorflow.device("CPU"):
                given = dense_inputs(batch, self.info).items()
                outputs = function(
                    **{name: tensorflow.constant(each, specs[name].dtype) for name, each in given}
                )
            arrays = {name: outputs[name].numpy() for name in sorted(outputs)}
            return next(iter(arrays.values())) if len(arrays) == 1 else arrays

        return LoadedModel.of(predict, scratch.remove)  # The graph may read its assets at any time.

    def _read(self, tensorflow: Any, scratch: ScratchFolder) -> Any:
        self.write(scratch.path)
        with tensorflow.device("CPU"):
            return tensorflow.saved_model.load(str(scratch.path))


def _signature(tensorflow: Any, function: Any) -> ModelInfo:
    specs = dict(sorted(function.structured_input_signature[1].items()))
    if any(
        spec.shape.rank is None for spec in specs.values()
    ):  # The driver will learn the shapes from the rows.
        return ModelInfo(None, tuple(specs), len(specs))
    # TensorFlow's strings are bytes, which may hold a text, an image file or a serialised Example.
    dtypes = {
        name: BYTES if spec.dtype == tensorflow.string else spec.dtype.name for name, spec in specs.items()
    }
    return info_from_batched(
        {name: TensorSpec(dtypes[name], spec.shape.as_list()) for name, spec in specs.items()}
    )
