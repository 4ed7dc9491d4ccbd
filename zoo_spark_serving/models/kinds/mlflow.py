"""MLflow models: the PyTorch flavour as a torch model, and any other through ``pyfunc``."""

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

from ...core.columns.cells import with_fitted_types
from ...core.columns.ddl import parse_ddl
from ...core.columns.frames import frame_of, in_row_order, python_rows, table_for
from ...core.columns.table import ColumnSpec, TableSpec, is_table
from ...core.columns.writing import without_pandas
from ...core.errors import ConfigError, ScoringError, did_you_mean, require, require_trust, reraised
from ...core.tensors import BYTES, STRING, Specs, Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict, Recipe
from ..binding import info_from_batched
from ..files import inside
from ..loaded import LoadedModel, refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model
from ..pickling import with_own_code
from ..pickling.bundled import BundledCode
from ..pickling.classes import own_classes
from .tabular.describing import categories_of, describe_estimator
from .tabular.estimator import Estimator
from .tabular.misreading import with_xgboost_checked
from .tabular.threads import limit_threads

_COLUMN_DTYPES = {
    "boolean": "bool", "integer": "int32", "long": "int64", "float": "float32", "double": "float64",
    "string": STRING, "binary": BYTES,
}  # fmt: skip
_ESTIMATORS = {"sklearn", "xgboost", "lightgbm", "catboost"}
_REGISTERED = re.compile(r"(?P<model>models:/(?:/[^/]+/)?[^/@]+)(?:@[^/]+|/(?P<version>[^/]+))/?")


class MlflowKind(ModelKind):
    uri_prefixes = ("models:/", "runs:/")

    def open_uri(self, uri: str, opener: Opener) -> Package:
        pinned = self.pinned_uri(uri)
        return replace(_open(pinned or uri, opener), version=pinned)

    def pinned_uri(self, uri: str) -> str | None:
        """The numbered version behind an alias, a stage or ``latest``."""
        if not (found := _REGISTERED.fullmatch(uri)):
            return None
        if (number := found["version"] or "").isdigit():
            return f"{found['model']}/{number}"
        repositories = require("mlflow.store.artifact.models_artifact_repo", "mlflow")
        with reraised(ConfigError, "MLflow could not read it"):
            return f"{found['model']}/{repositories.ModelsArtifactRepository(uri.rstrip('/')).model_version}"

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        return _open(str(path), opener) if (path / "MLmodel").is_file() else None


def _open(uri: str, opener: Opener) -> Package:
    """``uri`` is ``models:/...``, ``runs:/...`` or a local folder. Only the driver talks to MLflow's servers."""
    models = require("mlflow.models", "mlflow")
    with reraised(ConfigError, "MLflow could not read it", unless=ScoringError):
        folder = Path(uri) if Path(uri).is_dir() else _download(uri)
        model = models.Model.load(str(folder / "MLmodel"))
        schema = model.get_input_schema()
        if "pytorch" in model.flavors:
            recipe = _torch_recipe(folder, model.flavors["pytorch"], opener)
            declares = schema is not None and schema.is_tensor_spec() and not recipe.describe().inputs
            has_columns = schema is not None and not schema.is_tensor_spec() and schema.has_input_names()
            orders = (
                (tuple(map(str, schema.input_names())),) if has_columns and len(schema.inputs) > 1 else ()
            )
            return Package(recipe, _info_of(schema).inputs if declares else None, name_orders=orders)
        if "python_function" not in model.flavors:
            raise ConfigError(
                f"it has the flavours {list(model.flavors)}; expected pytorch or python_function"
            )
        require_trust(opener.trust, "an MLflow pyfunc model is Python code")
        if opener.options.method not in (None, "predict") and _ESTIMATORS & model.flavors.keys():
            return Package(Estimator.of(_estimator_in(folder)))
        return Package(_pyfunc_recipe(folder, model))


@dataclass(frozen=True)
class PyfuncModel:
    """Carries the model's files to the workers, since a loaded pyfunc need not pickle."""

    files: dict[str, np.ndarray]
    info: ModelInfo

    steps_get_tensors: ClassVar[bool] = True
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
        with contextlib.suppress(NotImplementedError, AttributeError):
            if placement.threads:
                limit_threads(model.get_raw_model(), placement.threads)
            if _ESTIMATORS & model.metadata.flavors.keys():
                categories = categories_of(model.get_raw_model())
        return LoadedModel.of(predict, on_close=remove_files)

    def _predict(self, model: Any, batch: Tensors, categories: Mapping[str, pa.Array]) -> Any:
        return model.predict(_as_expected(batch, model.metadata.get_input_schema()))


@dataclass(frozen=True)
class PyfuncCall(PyfuncModel):
    """One that takes a table, or has ``params``."""

    params: Mapping[str, Any] | None = None
    takes_a_list: bool = False
    """Its ``predict`` has a type hint, and gets a list with a Python value for each row."""

    def with_options(self, options: Model) -> PyfuncCall:
        options.refuse_all_but("an MLflow pyfunc model", "method", "params", "takes")
        options = options.over(None, self.params)
        if options.method not in (None, "predict"):
            raise ConfigError(f"an MLflow pyfunc model has only predict, and no method {options.method!r}")
        import yaml

        signature = yaml.safe_load(self.files["MLmodel"].tobytes()).get("signature") or {}
        known = [param["name"] for param in json.loads(signature.get("params") or "[]")]
        for key in (options.params or {}).keys() - set(known):  # MLflow would only warn.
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
            is_list = isinstance(answers, list)
            return (
                [each.model_dump() if hasattr(each, "model_dump") else each for each in answers]
                if is_list
                else answers
            )
        if spec is None or (self.info.later_columns is not None and not is_table(batch)):
            return model.predict(_as_expected(batch, model.metadata.get_input_schema()), **params)
        table, schema = table_for(batch, spec), model.metadata.get_input_schema()
        # MLflow refuses even casts that change no value.
        if schema is not None and not schema.is_tensor_spec():
            table = with_fitted_types(table, spec)
        return model.predict(frame_of(table, categories), **params)

    def _as_list(self, batch: Tensors) -> list[Any]:
        if (spec := self.info.table) is None:
            return list(np.asarray(next(iter(batch.values()))).tolist())
        rows = python_rows(with_fitted_types(table_for(batch, spec), spec))
        # A lone map column holds the dicts themselves.
        if spec.is_open and all(len(row) == 1 and dict in map(type, row.values()) for row in rows):
            return [value for row in rows for value in row.values()]
        optional = {each.name for each in spec.columns if each.optional}
        return [{k: v for k, v in row.items() if v is not None or k not in optional} for row in rows]


def _pyfunc_recipe(folder: Path, model: Any) -> PyfuncModel:
    schema, is_estimator = model.get_input_schema(), bool(_ESTIMATORS & model.flavors.keys())
    if getattr(model.signature, "_is_signature_from_type_hint", False) and len(schema.inputs) == 1:
        return PyfuncCall(_files_of(folder), _hinted_info(schema), takes_a_list=True)
    # Without a signature, only the estimator itself knows its columns.
    own = describe_estimator(_estimator_in(folder)) if is_estimator else ModelInfo()
    if schema is not None and not schema.is_tensor_spec():
        info = ModelInfo()
        with contextlib.suppress(ConfigError):  # Beside members that take no table, each column is a tensor.
            info = _info_of(schema)
        columns = _columns_of(schema.inputs, own.table or TableSpec() if is_estimator else None)
        table = TableSpec(columns, by_position=not schema.has_input_names())
        return PyfuncCall(_files_of(folder), replace(info, table=table, takes_missing=is_estimator))
    if schema is None and own.table:
        return PyfuncCall(_files_of(folder), own)
    info = replace(
        _info_of(schema), column_names=own.column_names, takes_missing=own.takes_missing,
        may_skip_zeros=own.may_skip_zeros and schema is None,
    )  # fmt: skip
    return PyfuncModel(_files_of(folder), info)


def _hinted_info(schema: Any) -> ModelInfo:
    """For ``list[...]``: a pydantic class has columns, a dict takes any, and anything else is a tensor."""
    element = schema.inputs[0].type
    if hasattr(element, "properties"):
        return ModelInfo(table=TableSpec(_columns_of(element.properties, None)))
    with contextlib.suppress(ConfigError):
        return _info_of(schema)
    return ModelInfo(table=TableSpec(is_open=True))


def _estimator_in(folder: Path) -> Any:
    code = _code_in(folder)
    with code.visible():
        return with_own_code(_pyfunc_in(folder).get_raw_model(), may_import=code.names)


def _pyfunc_in(folder: Path) -> Any:
    pyfunc = require("mlflow.pyfunc", "mlflow")
    with own_classes():
        return with_xgboost_checked(lambda: pyfunc.load_model(str(folder)))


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


def _columns_of(declared: Any, estimators: TableSpec | None) -> list[ColumnSpec]:
    """For a signature's columns or a class's fields. ``estimators`` is what an estimator inside says of them."""
    columns, known = [], {column.name: column for column in estimators.columns} if estimators else {}
    for position, column in enumerate(declared):
        name = str(position if column.name is None else column.name)
        type, own = (
            _arrow_type(getattr(column, "type", None) or column.dtype),
            known.get(name, ColumnSpec(name)),
        )
        # MLflow refuses a null in a required column whose NumPy type has no mark for it.
        is_nullable = (
            not column.required or type is None or not (pa.types.is_integer(type) or type == pa.bool_())
        )
        # To MLflow a column that held a null is optional, but an estimator needs every column that it uses.
        is_optional = not column.required and (estimators is None or own.optional)
        columns.append(replace(own, type=type, optional=is_optional, nullable=is_nullable))
    return columns


def _arrow_type(type: Any) -> pa.DataType | None:
    """None for objects and maps, which MLflow checks itself."""
    if hasattr(type, "dtype"):  # an Array
        return None if (element := _arrow_type(type.dtype)) is None else pa.list_(element)
    name = getattr(type, "name", None)
    return pa.timestamp("us") if name == "datetime" else parse_ddl(name) if name in _COLUMN_DTYPES else None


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
    """As arrays, so that a step gets what it would get of any model."""
    if hasattr(output, "columns"):
        return {str(name): _from_pandas(output[name]) for name in output.columns}
    is_plain = hasattr(output, "iloc") and isinstance(output.dtype, np.dtype) and not output.hasnans
    return output.to_numpy() if is_plain and output.dtype.kind != "M" else without_pandas(output)
