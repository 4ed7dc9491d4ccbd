"""MLflow models: the PyTorch flavour as a torch model, and any other through ``pyfunc``."""

from __future__ import annotations

import atexit
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ConfigError, ModelError, ScoringError, require, require_trust, reraised
from ...tensors import BYTES, STRING, Specs, Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict, Recipe
from ..binding import fitted_columns, info_from_batched
from ..files import inside
from ..loaded import LoadedModel
from ..opening import ModelKind, Opener
from ..pickling import with_own_code
from ..pickling.bundled import BundledCode
from ..pickling.classes import own_classes

_COLUMN_DTYPES = {
    "boolean": "bool", "integer": "int32", "long": "int64", "float": "float32", "double": "float64",
    "string": STRING, "binary": BYTES,
}  # fmt: skip
_ESTIMATORS = {"sklearn", "xgboost", "lightgbm"}


class MlflowKind(ModelKind):
    uri_prefixes = ("models:/", "runs:/")

    def open_uri(self, uri: str, opener: Opener) -> Package:
        return _open(uri, opener)

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        return _open(str(path), opener) if (path / "MLmodel").is_file() else None


def _open(uri: str, opener: Opener) -> Package:
    """``uri`` is ``models:/...``, ``runs:/...`` or a local folder. Only the driver talks to MLflow's servers."""
    models = require("mlflow.models", "mlflow")
    with reraised(ConfigError, "MLflow could not read it", unless=ScoringError):
        folder = Path(uri) if Path(uri).is_dir() else _download(uri)
        model = models.Model.load(str(folder / "MLmodel"))
        schema = model.get_input_schema()
        version = uri if uri.startswith("models:/") and uri.rpartition("/")[2].isdigit() else None
        if "pytorch" in model.flavors:
            recipe = _torch_recipe(folder, model.flavors["pytorch"], opener)
            declares = schema is not None and schema.is_tensor_spec() and not recipe.describe().inputs
            return Package(recipe, _info_of(schema).inputs if declares else None, version=version)
        if "python_function" not in model.flavors:
            raise ConfigError(
                f"it has the flavours {list(model.flavors)}; expected pytorch or python_function"
            )
        require_trust(opener.trust, "an MLflow pyfunc model is Python code")
        info = _info_of(schema)
        if (schema is None or schema.is_tensor_spec()) and _ESTIMATORS & model.flavors.keys():
            info = replace(info, column_names=_fitted_columns(folder))
        return Package(PyfuncModel(_files_of(folder), info), version=version)


@dataclass(frozen=True)
class PyfuncModel:
    """Carries the model's files to the workers, since a loaded pyfunc need not pickle."""

    files: dict[str, np.ndarray]
    info: ModelInfo

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        if placement.device != "cpu" and placement.required:
            raise ModelError(
                f"a pyfunc model chooses its own device, but device={placement.device!r} was asked for"
            )
        pyfunc, folder = require("mlflow.pyfunc", "mlflow"), Path(tempfile.mkdtemp(prefix="zoo-mlflow-"))

        def predict(batch: Tensors) -> Any:
            with code.visible():
                return _from_pandas(model.predict(_as_expected(batch, schema)))

        remove_files = weakref.finalize(predict, shutil.rmtree, folder, ignore_errors=True)
        for name, content in self.files.items():
            inside(folder, name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(inside(folder, name))
        code = _code_in(folder)
        with code.visible(), own_classes():
            model = pyfunc.load_model(str(folder))
        schema = model.metadata.get_input_schema()
        return LoadedModel.of(predict, on_close=remove_files)


def _fitted_columns(folder: Path) -> tuple[str, ...]:
    """Without a signature, only the estimator itself knows its columns."""
    with _code_in(folder).visible(), own_classes():
        return fitted_columns(require("mlflow.pyfunc", "mlflow").load_model(str(folder)))


def _code_in(folder: Path) -> BundledCode:
    return BundledCode(folder / "code")  # where MLflow puts ``code_paths``


def _download(uri: str) -> Path:
    folder = tempfile.mkdtemp(prefix="zoo-mlflow-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # The model's own code is read from here.
    return Path(require("mlflow.artifacts", "mlflow").download_artifacts(artifact_uri=uri, dst_path=folder))


def _files_of(folder: Path) -> dict[str, np.ndarray]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in files}


def _torch_recipe(folder: Path, flavour: dict[str, Any], opener: Opener) -> Recipe:
    exported = inside(folder, flavour["model_data"]) / "model.pt2"
    if exported.is_file():  # This is checked for code like any other model file.
        return opener.open_file(exported)
    require_trust(opener.trust, "this MLflow model is a pickled module")
    code, pytorch = _code_in(folder), require("mlflow.pytorch", "mlflow")
    with code.visible():
        with own_classes():
            module = pytorch.load_model(str(folder), map_location="cpu")
        return opener.open(with_own_code(module, may_import=code.names)).recipe


def _info_of(schema: Any) -> ModelInfo:
    if schema is None:
        return ModelInfo()
    names = (
        map(str, schema.input_names()) if schema.has_input_names() else map(str, range(len(schema.inputs)))
    )
    spec_of = _tensor_spec if schema.is_tensor_spec() else _column_spec
    batched: Specs = {name: spec_of(each) for name, each in zip(names, schema.inputs, strict=True)}
    return info_from_batched(batched)


def _tensor_spec(tensor: Any) -> TensorSpec:
    return TensorSpec({"U": STRING, "O": STRING, "S": BYTES}.get(tensor.type.kind, tensor.type), tensor.shape)


def _column_spec(column: Any) -> TensorSpec:
    type, shape = column.type, [None]
    while hasattr(type, "dtype"):  # an Array
        type, shape = type.dtype, [*shape, None]
    if getattr(type, "name", None) not in _COLUMN_DTYPES:
        raise ConfigError(
            f"its input {column.name!r} is {column.type}; expected numbers, strings, bytes or arrays"
        )
    return TensorSpec(_COLUMN_DTYPES[type.name], shape)


def _as_expected(batch: Tensors, schema: Any) -> Any:
    if schema is None or schema.is_tensor_spec():
        named = len(batch) > 1 or (schema is not None and schema.has_input_names())
        return batch if named else next(iter(batch.values()))
    import pandas as pd

    columns = (np.asarray(batch[str(name)]) for name in schema.input_names())
    values = (column if column.ndim == 1 else list(column) for column in columns)
    return pd.DataFrame(dict(zip(schema.input_names(), values, strict=True)))


def _from_pandas(output: Any) -> Any:
    if hasattr(output, "columns"):
        return {str(name): _from_pandas(output[name]) for name in output.columns}
    return output.to_numpy() if hasattr(output, "iloc") else output
