"""MLflow models, from a registry, a run or a folder.

The PyTorch flavour is opened as a torch model. Any other flavour runs through ``mlflow.pyfunc``, and its MLflow
signature becomes ours. Only the driver talks to MLflow's servers: the model's files travel inside the recipe.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...core.columns.ddl import parse_ddl
from ...core.columns.frames import frame_of, in_row_order, python_rows, table_for
from ...core.columns.table import ColumnSpec, TableSpec, is_table, with_fitted_types
from ...core.columns.writing import without_pandas
from ...core.errors import (
    ConfigError,
    ScoringError,
    did_you_mean,
    require,
    require_trust,
    reraised,
    without_secrets,
)
from ...core.tensors import BYTES, STRING, Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict
from ..calling import info_from_batched
from ..files import BundledCode, inside
from ..loaded import LoadedModel, refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model
from ..pickling import own_classes, with_own_code
from .tabular.columns import categories_of
from .tabular.estimator import Estimator, describe_estimator
from .tabular.frameworks import FRAMEWORKS, limit_threads, with_xgboost_checked

_COLUMN_DTYPES = {
    "boolean": "bool", "integer": "int32", "long": "int64", "float": "float32", "double": "float64",
    "string": STRING, "binary": BYTES,
}  # fmt: skip
_REGISTERED = re.compile(r"(?P<model>models:/(?:/[^/]+/)?[^/@]+)(?:@[^/]+|/(?P<version>[^/]+))/?")


class MlflowKind(ModelKind):
    """These are ``models:/`` and ``runs:/`` URIs, and folders with an ``MLmodel`` file. They need the ``mlflow``
    extra.

    Only the driver reads the model, and its requirements are not installed for you. A PyTorch model runs as a torch
    model, and any other runs through ``mlflow.pyfunc``. All but an exported PyTorch model need ``trust=True``.

    The model's signature becomes the Scorer's, and one with columns makes it a table model. As in MLflow, a null in
    a required integer or boolean column is refused. ``params`` sets the signature's parameters. For scikit-learn,
    XGBoost and LightGBM, ``method`` calls the estimator itself. A ``predict`` with a type hint gets a Python value
    for each row.
    """

    uri_prefixes = ("models:/", "runs:/")

    def open_uri(self, uri: str, opener: Opener) -> Package:
        pinned = self.pinned_uri(uri)
        return replace(_open(pinned or uri, opener), version=pinned)

    def pinned_uri(self, uri: str) -> str | None:
        """The URI of the numbered version that an alias, a stage or ``latest`` stands for now."""
        if not (found := _REGISTERED.fullmatch(uri)):
            return None
        if (number := found["version"] or "").isdigit():
            return f"{found['model']}/{number}"
        repositories = require("mlflow.store.artifact.models_artifact_repo", "mlflow")
        registry = without_secrets(require("mlflow", "mlflow").get_registry_uri())
        with reraised(ConfigError, f"MLflow could not read it from the registry {registry}"):
            return f"{found['model']}/{repositories.ModelsArtifactRepository(uri.rstrip('/')).model_version}"

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        return _open(str(path), opener) if (path / "MLmodel").is_file() else None


def _open(uri: str, opener: Opener) -> Package:
    models = require("mlflow.models", "mlflow")
    with reraised(ConfigError, "MLflow could not read it", unless=ScoringError):
        folder = Path(uri) if Path(uri).is_dir() else _download(uri)
        metadata = models.Model.load(str(folder / "MLmodel"))
        if "pytorch" in metadata.flavors:
            return _torch_package(folder, metadata, opener)
        if "python_function" not in metadata.flavors:
            raise ConfigError(
                f"it has the flavours {list(metadata.flavors)}; expected pytorch or python_function"
            )
        require_trust(opener.trust, "an MLflow pyfunc model is Python code")
        if (opener.options.probabilities or opener.options.explain) and _holds_estimator(metadata):
            return _estimator_package(folder, metadata, opener.options)
        if opener.options.method not in (None, "predict") and _holds_estimator(metadata):
            return Package(Estimator.of(_estimator_in(folder)))
        if _has_categories_that_the_signature_refuses(folder, metadata):
            return _estimator_package(folder, metadata, opener.options)
        return Package(_pyfunc_recipe(folder, metadata))


def _has_categories_that_the_signature_refuses(folder: Path, metadata: Any) -> bool:
    """A pyfunc refuses a category column under a column signature, and the boosters refuse any other in its place."""
    schema = metadata.get_input_schema()
    has_columns = schema is not None and not schema.is_tensor_spec()
    return has_columns and _holds_estimator(metadata) and bool(categories_of(_estimator_in(folder)))


def _estimator_package(folder: Path, metadata: Any, options: Model) -> Package:
    """Opens the estimator itself, and keeps what MLflow adds to it: the method to call, and the columns' order."""
    logged = metadata.flavors["python_function"].get("predict_fn")
    recipe = Estimator.of(_estimator_in(folder), None if options.probabilities else logged)
    schema = metadata.get_input_schema()
    has_order = schema is not None and not schema.is_tensor_spec() and schema.has_input_names()
    if has_order and recipe.describe().inputs:  # It was fitted on an array, so only the signature has names.
        return Package(recipe, name_orders=(tuple(map(str, schema.input_names())),))
    return Package(recipe)


def _download(uri: str) -> Path:
    folder = tempfile.mkdtemp(prefix="zoo-mlflow-")
    # The folder stays until the process ends, since the model's own code is imported from it.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(require("mlflow.artifacts", "mlflow").download_artifacts(artifact_uri=uri, dst_path=folder))


def _torch_package(folder: Path, metadata: Any, opener: Opener) -> Package:
    exported = inside(folder, metadata.flavors["pytorch"]["model_data"]) / "model.pt2"
    if exported.is_file():  # Opening it checks it for code, as with any other model file.
        recipe = opener.open_file(exported)
    else:
        require_trust(opener.trust, "this MLflow model is a pickled module")
        code, pytorch = _code_in(folder), require("mlflow.pytorch", "mlflow")
        with code.visible():
            with own_classes():
                module = pytorch.load_model(str(folder), map_location="cpu")
            recipe = opener.open(with_own_code(module, may_import=code.names)).recipe
    if (schema := metadata.get_input_schema()) is None:
        return Package(recipe)
    if schema.is_tensor_spec():
        return Package(recipe, None if recipe.describe().inputs else _tensor_info(schema).inputs)
    # A module takes a table's columns as one vector, so the signature only gives their order.
    has_order = schema.has_input_names() and len(schema.inputs) > 1
    return Package(recipe, name_orders=(tuple(map(str, schema.input_names())),) if has_order else ())


@dataclass(frozen=True)
class PyfuncModel:
    """A pyfunc that takes tensors. The recipe holds its files, since a loaded pyfunc cannot always be pickled."""

    files: dict[str, np.ndarray]
    info: ModelInfo

    runs_on: ClassVar[str] = "mlflow"
    uses_gpu: ClassVar[bool] = False

    def with_options(self, options: Model) -> PyfuncModel:
        return PyfuncCall(self.files, self.info).with_options(options)

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a pyfunc model chooses its own device")
        folder = Path(tempfile.mkdtemp(prefix="zoo-mlflow-"))

        def predict(batch: Tensors) -> Any:
            with code.visible():
                return _from_pandas(in_row_order(self._predict(model, batch, categories)))

        remove_files = weakref.finalize(predict, shutil.rmtree, folder, ignore_errors=True)
        for name, content in self.files.items():
            inside(folder, name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(inside(folder, name))
        code = _code_in(folder)
        with code.visible():
            model = _pyfunc_in(folder)
        categories: dict[str, pa.Array] = {}
        with contextlib.suppress(NotImplementedError, AttributeError):  # Not every flavour has a raw model.
            if placement.threads:
                limit_threads(model.get_raw_model(), placement.threads)
            if _holds_estimator(model.metadata):
                categories = categories_of(model.get_raw_model())
        return LoadedModel.of(predict, on_close=remove_files)

    def _predict(self, model: Any, batch: Tensors, categories: Mapping[str, pa.Array]) -> Any:
        return model.predict(_from_tensors(batch, model.metadata.get_input_schema()))


@dataclass(frozen=True)
class PyfuncCall(PyfuncModel):
    """A pyfunc that takes a table or a list, or that is called with ``params``."""

    params: Mapping[str, Any] | None = None
    takes_a_list: bool = False
    """Whether its ``predict`` has a type hint such as ``list[Order]``, and so gets a Python value for each row."""
    from_old_pickle: bool = False
    """Whether release 1fa88b9 or earlier pickled it. A ``preprocess`` step stored with it then expects tensors."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"from_old_pickle": True} | state)

    def with_options(self, options: Model) -> PyfuncCall:
        import yaml

        options.refuse_all_but("an MLflow pyfunc model", "method", "params", "takes")
        options = options.over(None, self.params)
        if options.method not in (None, "predict"):
            raise ConfigError(f"an MLflow pyfunc model has only predict, and no method {options.method!r}")
        signature = yaml.safe_load(self.files["MLmodel"].tobytes()).get("signature") or {}
        known = [param["name"] for param in json.loads(signature.get("params") or "[]")]
        for key in (options.params or {}).keys() - set(known):  # MLflow would only warn, and ignore it.
            raise ConfigError(
                f"params: the model's signature has no parameter {key!r}; {did_you_mean(key, known)}"
            )
        is_table_now = options.takes == "table" and not self.info.table
        info = ModelInfo(table=TableSpec(is_open=True)) if is_table_now else self.info
        return replace(self, info=info, params=options.params)

    def _predict(self, model: Any, batch: Tensors, categories: Mapping[str, pa.Array]) -> Any:
        spec, params = self.info.table, {"params": self.params} if self.params else {}
        if self.takes_a_list:
            answers = model.predict(self._as_list(batch), **params)
            if not isinstance(answers, list):
                return answers
            return [each.model_dump() if hasattr(each, "model_dump") else each for each in answers]
        schema = model.metadata.get_input_schema()
        if spec is None or (self.info.later_columns is not None and not is_table(batch)):
            return model.predict(_from_tensors(batch, schema), **params)
        table = table_for(batch, spec)
        if schema is not None and not schema.is_tensor_spec():
            table = with_fitted_types(table, spec)  # MLflow refuses even a cast that changes no value.
        return model.predict(frame_of(table, categories), **params)

    def _as_list(self, batch: Tensors) -> list[Any]:
        if (spec := self.info.table) is None:
            return list(np.asarray(next(iter(batch.values()))).tolist())
        rows = python_rows(with_fitted_types(table_for(batch, spec), spec))
        # For list[dict], a row whose only column is a map stands for that map.
        if spec.is_open and all(len(row) == 1 and dict in map(type, row.values()) for row in rows):
            return [value for row in rows for value in row.values()]
        optional = {each.name for each in spec.columns if each.optional}
        return [{k: v for k, v in row.items() if v is not None or k not in optional} for row in rows]


def _from_tensors(batch: Tensors, schema: Any) -> Any:
    """The batch in the form that the model's signature asks for: an array, a dict of arrays or a DataFrame."""
    if schema is None or schema.is_tensor_spec():
        named = len(batch) > 1 or (schema is not None and schema.has_input_names())
        return batch if named else next(iter(batch.values()))
    import pandas as pd

    columns = {name: np.asarray(batch[str(name)]) for name in schema.input_names()}
    return pd.DataFrame({name: cells if cells.ndim == 1 else list(cells) for name, cells in columns.items()})


def _from_pandas(output: Any) -> Any:
    """Turns pandas objects into arrays, so that ``postprocess`` gets what any other model would give it."""
    if hasattr(output, "columns"):
        return {str(name): _from_pandas(output[name]) for name in output.columns}
    is_plain = hasattr(output, "iloc") and isinstance(output.dtype, np.dtype) and not output.hasnans
    return output.to_numpy() if is_plain and output.dtype.kind != "M" else without_pandas(output)


def _holds_estimator(metadata: Any) -> bool:
    return any(name in metadata.flavors for name in FRAMEWORKS)


def _estimator_in(folder: Path) -> Any:
    code = _code_in(folder)
    with code.visible():
        return with_own_code(_pyfunc_in(folder).get_raw_model(), may_import=code.names)


def _pyfunc_in(folder: Path) -> Any:
    pyfunc = require("mlflow.pyfunc", "mlflow")
    with own_classes():
        return with_xgboost_checked(lambda: pyfunc.load_model(str(folder)))


def _code_in(folder: Path) -> BundledCode:
    return BundledCode(folder / "code")  # MLflow copies a model's ``code_paths`` there.


def _pyfunc_recipe(folder: Path, metadata: Any) -> PyfuncModel:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in paths}
    schema, is_estimator = metadata.get_input_schema(), _holds_estimator(metadata)
    if getattr(metadata.signature, "_is_signature_from_type_hint", False) and len(schema.inputs) == 1:
        return PyfuncCall(files, _info_from_type_hint(schema), takes_a_list=True)
    # An estimator knows things that no signature says, such as its categories and the columns that it drops.
    fitted = describe_estimator(_estimator_in(folder)) if is_estimator else ModelInfo()
    if schema is None and fitted.table:
        return PyfuncCall(files, fitted)
    if schema is None or schema.is_tensor_spec():
        info = replace(
            ModelInfo() if schema is None else _tensor_info(schema),
            column_names=fitted.column_names,
            takes_missing=fitted.takes_missing,
            may_skip_zeros=fitted.may_skip_zeros and schema is None,
        )
        return PyfuncModel(files, info)
    info = ModelInfo()
    with contextlib.suppress(ConfigError):  # In a composed model that takes tensors, each column is a tensor.
        info = _tensor_info(schema)
    columns = _column_specs(schema.inputs, fitted.table or TableSpec() if is_estimator else None)
    table = TableSpec(columns, by_position=not schema.has_input_names())
    return PyfuncCall(files, replace(info, table=table, takes_missing=is_estimator))


def _info_from_type_hint(schema: Any) -> ModelInfo:
    """Says what a model takes whose ``predict`` has the type hint ``list[X]``.

    If X is a pydantic class, its fields are the columns. If X is a dict, any columns will do. Another X is a tensor.
    """
    element = schema.inputs[0].type
    if hasattr(element, "properties"):
        return ModelInfo(table=TableSpec(_column_specs(element.properties, None)))
    with contextlib.suppress(ConfigError):
        return _tensor_info(schema)
    return ModelInfo(table=TableSpec(is_open=True))


def _tensor_info(schema: Any) -> ModelInfo:
    """Reads a signature as one tensor for each of its inputs. Raises ``ConfigError`` if one cannot be a tensor."""
    names = schema.input_names() if schema.has_input_names() else range(len(schema.inputs))
    specs = map(_tensor_spec if schema.is_tensor_spec() else _column_as_tensor, schema.inputs)
    return info_from_batched(dict(zip(map(str, names), specs, strict=True)))


def _tensor_spec(tensor: Any) -> TensorSpec:
    return TensorSpec({"U": STRING, "O": STRING, "S": BYTES}.get(tensor.type.kind, tensor.type), tensor.shape)


def _column_as_tensor(column: Any) -> TensorSpec:
    type, shape = column.type, [None]
    while hasattr(type, "dtype"):  # MLflow's Array has the type of its elements as ``dtype``.
        type, shape = type.dtype, [*shape, None]
    if getattr(type, "name", None) not in _COLUMN_DTYPES:
        raise ConfigError(
            f"its input {column.name!r} is {column.type}; expected numbers, strings, bytes or arrays"
        )
    return TensorSpec(_COLUMN_DTYPES[type.name], shape)


def _column_specs(declared: Any, fitted: TableSpec | None) -> list[ColumnSpec]:
    """Returns a ``ColumnSpec`` for each column of a signature, or each field of a pydantic class.

    ``fitted`` has the columns that the model was fitted on. It is None unless the model is an estimator.
    """
    columns, known = [], {column.name: column for column in fitted.columns} if fitted else {}
    for position, column in enumerate(declared):
        name = str(position if column.name is None else column.name)
        type = _arrow_type(getattr(column, "type", None) or column.dtype)
        own = known.get(name, ColumnSpec(name))
        # MLflow refuses a null in a required integer or boolean column, since NumPy cannot hold one there.
        lacks_null = type is not None and (pa.types.is_integer(type) or type == pa.bool_())
        # MLflow calls a column optional if it once held a null, but an estimator needs every column that it uses.
        is_optional = not column.required and (fitted is None or own.optional)
        columns.append(
            replace(own, type=type, optional=is_optional, nullable=not (column.required and lacks_null))
        )
    return columns


def _arrow_type(type: Any) -> pa.DataType | None:
    """Returns the Arrow type for an MLflow type, or None for objects and maps, which MLflow checks itself."""
    if hasattr(type, "dtype"):
        return None if (element := _arrow_type(type.dtype)) is None else pa.list_(element)
    name = getattr(type, "name", None)
    return pa.timestamp("us") if name == "datetime" else parse_ddl(name) if name in _COLUMN_DTYPES else None
