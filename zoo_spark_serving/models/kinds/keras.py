"""Keras 3 models, in memory or as files, on whichever backend Keras has. They run on the CPU.

A model travels as its ``.keras`` archive, since that is the one copy that every backend can make. The user's own
layers and functions travel beside the archive, as any other code of a notebook does.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import inspect
import io
import json
import os
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, ModelError, require, require_trust, reraised
from ...core.tensors import Tensors, TensorSpec
from ..base import ModelInfo, Package, Placement, Predict, Recipe
from ..calling import dense_inputs, info_from_batched
from ..loaded import refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model, check_call
from ..pickling import with_own_code
from ..saved import write_model_file

_CONFIG, _METADATA = "config.json", "metadata.json"
_HARMLESS_MODULES = (
    "keras.layers", "keras.activations", "keras.initializers", "keras.regularizers", "keras.constraints",
    "keras.dtype_policies", "keras.quantizers", "keras.ops", "keras.random", "keras.src.models", "keras.src.layers",
    "keras.src.ops", "keras.src.applications", "keras.src.backend", "keras.src.activations",
)  # fmt: skip
_HARMLESS_CLASSES = ("Sequential", "Functional", "Model", "DTypePolicy", "FloatDTypePolicy")
_WRAPPERS_OF_CODE = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")


class KerasKind(ModelKind):
    suffixes = (".keras",)

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if not isinstance(model, getattr(sys.modules.get("keras"), "Model", ())):
            return None
        if not model.built:
            raise ConfigError("the Keras model has no weights yet; train it, or load them, first")
        with reraised(ConfigError, "Keras cannot save the model, which is how it reaches the workers"):
            archive, own_objects = _archived(model)
        recipe = KerasModel(archive, with_own_code(own_objects))
        recipe._original = weakref.ref(model)
        return recipe

    def open_file(self, path: Path, opener: Opener) -> Recipe | None:
        if path.suffix.lower() in (".h5", ".hdf5"):
            require_trust(opener.trust, "it is in Keras's old format", "or save the model as a .keras file")
            keras = _keras()
            with reraised(ConfigError, "Keras cannot read it as a whole model"):
                model = keras.saving.load_model(path, compile=False, safe_mode=False)
            return self.open_object(model, opener)
        if path.suffix.lower() not in self.suffixes:
            return None
        archive = np.fromfile(path, np.uint8)
        config = _config_of(archive)
        if code := _code_in(config):
            require_trust(opener.trust, f"it has a {code}, which is not one of Keras's plain layers")
        return KerasModel(archive, with_own_code(_registered_in(config)), is_trusted=bool(code))

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        recipe = package.recipe
        if type(recipe) is not KerasModel or _code_in(_config_of(recipe.archive)):
            return None
        return write_model_file(folder, "model.keras", recipe.archive.tofile, recipe.options)


class _Backend(str):
    """The name of a backend. Unpickling it chooses that backend, which must happen before Keras is imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _chosen_backend, (str(self),)


def _chosen_backend(name: str) -> _Backend:
    if "keras" not in sys.modules and importlib.util.find_spec(name):
        os.environ["KERAS_BACKEND"] = name
    return _Backend(name)


def _keras() -> Any:
    """Imports Keras. Its default backend is TensorFlow, so without that and JAX it is told to use torch."""
    if "keras" not in sys.modules and not any(map(importlib.util.find_spec, ("tensorflow", "jax"))):
        os.environ.setdefault("KERAS_BACKEND", "torch")
    return require("keras", "keras")


class KerasModel:
    """The bytes of a ``.keras`` file, and the user's own classes and functions by the names that it gives them."""

    runs_on = "keras"
    uses_gpu = False
    options = Model(None)
    _original: Callable[[], Any] | None = None
    """A weak reference to the user's model. It is not pickled, so only the driver has it."""

    def __init__(self, archive: np.ndarray, own_objects: Mapping[str, Any], is_trusted: bool = True) -> None:
        # The backend comes first, because unpickling one of the user's layers imports Keras.
        self.backend = _Backend(_keras().backend.backend())
        self.archive, self.own_objects, self.is_trusted = archive, own_objects, is_trusted
        with reraised(ConfigError, "Keras cannot load the model"):
            self._loaded: Any = self._read()
        self.info = _signature(self._loaded)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_original": None, "_loaded": None}

    def describe(self) -> ModelInfo:
        return self.info

    def with_options(self, options: Model) -> KerasModel:
        options.refuse_all_but("a Keras model", "method", "params")
        recipe = self._with(options=options.over(self.options.method, self.options.params))
        if recipe.options.method or recipe.options.params:
            check_call(self._model(), recipe.options.method or "predict", recipe.options.params or {})
        return recipe

    def plain_route(self, copied: bool) -> Recipe | None:
        if (model := self._original and self._original()) is None:
            return None
        if not copied:
            return self._with(_loaded=model)
        archive, own_objects = _archived(model)
        return self._with(archive=archive, own_objects=own_objects, _loaded=None)

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a Keras model runs on the CPU")
        keras = _keras()
        limit_tensorflow_threads(placement)
        with reraised(ModelError, "Keras cannot load the model"):
            model = self._model()
        method, params = self.options.method or "predict", self.options.params or {}
        # Keras's own predict builds a data pipeline for every call, and draws a progress bar.
        if method == "predict" and not params and _is_from_keras(type(model).predict):
            method = "predict_on_batch"
        call, structure = getattr(model, method), _declared_inputs(model)

        def predict(batch: Tensors) -> Any:
            given: Any = dense_inputs(batch, self.info) if structure is not None else batch
            if structure is not None:
                given = keras.tree.pack_sequence_as(structure, [given[name] for name in self.info.input_names])
            elif len(given) == 1:
                (given,) = given.values()
            with keras.device("cpu"), _without_gradients(keras):
                return _in_numpy(keras, call(given, **params))

        return predict

    def _with(self, **changes: Any) -> KerasModel:
        recipe = copy.copy(self)
        vars(recipe).update(vars(self) | changes)
        return recipe

    def _model(self) -> Any:
        return self._read() if self._loaded is None else self._loaded

    def _read(self) -> Any:
        keras = _keras()
        with tempfile.TemporaryDirectory() as folder, keras.device("cpu"):
            self.archive.tofile(path := Path(folder, "model.keras"))
            return keras.saving.load_model(
                path, dict(self.own_objects), compile=False, safe_mode=not self.is_trusted
            )


def limit_tensorflow_threads(placement: Placement) -> None:
    """TensorFlow would take every core in each worker. It accepts a limit only before its first operation."""
    if placement.threads and (tensorflow := sys.modules.get("tensorflow")):
        with contextlib.suppress(RuntimeError):
            tensorflow.config.threading.set_intra_op_parallelism_threads(placement.threads)


def _without_gradients(keras: Any) -> Any:
    return sys.modules["torch"].no_grad() if keras.backend.backend() == "torch" else contextlib.nullcontext()


def _in_numpy(keras: Any, output: Any) -> Any:
    """To Keras a list always means several outputs, which for us is a tuple."""
    if isinstance(output, Mapping):
        return {name: _in_numpy(keras, part) for name, part in output.items()}
    if isinstance(output, list | tuple):
        parts = tuple(_in_numpy(keras, part) for part in output)
        return parts if all(getattr(part, "ndim", 1) and not np.isscalar(part) for part in parts) else output
    return keras.ops.convert_to_numpy(output) if keras.ops.is_tensor(output) else output


# The signature


def _declared_inputs(model: Any) -> Any:
    """The model's ``keras.Input``s, in the list or dict in which it takes them. A subclass declares none."""
    if isinstance(model, _keras().Sequential):
        model = model._functional
    return model.input if hasattr(model, "inputs") else None


def _signature(model: Any) -> ModelInfo:
    if (structure := _declared_inputs(model)) is None:
        return ModelInfo(input_names=("inputs",), required_inputs=1, float_dtype=model.variable_dtype)
    specs = {}
    for path, tensor in _keras().tree.flatten_with_path(structure):
        name = path[-1] if path and isinstance(path[-1], str) else tensor.name
        if name in specs:
            raise ConfigError(f"two inputs of the Keras model are called {name!r}; give each a name of its own")
        specs[name] = TensorSpec("float32" if tensor.dtype == "bfloat16" else tensor.dtype, tensor.shape)
    return info_from_batched(specs)


# The archive


def _archived(model: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Saves a model in memory, and finds the user's own code in it.

    What changes from one save to the next is left out of the archive, so that ``model_version`` does not change.
    """
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        with zipfile.ZipFile(path) as saved:
            members = {name: saved.read(name) for name in sorted(saved.namelist())}
    config = json.loads(members[_CONFIG])
    numbers: dict[int, int] = {}
    for node in _nodes(config):
        node.pop("compile_config", None)
        if "shared_object_id" in node:  # Keras writes a memory address here.
            node["shared_object_id"] = numbers.setdefault(node["shared_object_id"], len(numbers) + 1)
    layers = model._flatten_layers()
    own_objects = _registered_in(config) | _own_code_of(layers) | _name_the_lambdas(config, layers)
    members[_CONFIG] = json.dumps(config).encode()
    members[_METADATA] = json.dumps({"keras_version": _keras().__version__}).encode()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member)
    return np.frombuffer(content.getbuffer(), np.uint8), own_objects


def _own_code_of(layers: list[Any]) -> dict[str, Any]:
    """The user's classes of layer, and the user's functions and objects that a layer holds, such as an activation."""
    found: dict[str, Any] = {}
    for layer in layers:
        held = [each for each in vars(layer).values() if inspect.isfunction(each) or hasattr(each, "get_config")]
        for code in (each if inspect.isfunction(each) else type(each) for each in (layer, *held)):
            name = _keras().saving.get_registered_name(code)
            if _is_from_keras(code) or "<lambda>" in name:
                continue
            if found.setdefault(name, code) is not code:
                raise ValueError(f"it uses two different things called {name}, and Keras knows them by name")
    return found


def _name_the_lambdas(config: Any, layers: list[Any]) -> dict[str, Any]:
    """Changes the config so that it refers to each lambda by a name, and returns the lambdas by those names.

    Keras would save only a lambda's bytecode, which then fails on the first global name that it uses, such as ``ops``.
    """
    lambdas = {}
    for layer in (each for each in layers if isinstance(each, _keras().layers.Lambda)):
        for setting, saved in layer.get_config().items():
            if isinstance(saved, dict) and saved.get("class_name") == "__lambda__":
                function = getattr(layer, f"_{setting}")
                if lambdas.setdefault((layer.name, setting, saved["config"]["code"]), function) is not function:
                    raise ValueError(f"two Lambda layers are called {layer.name}; give each a name of its own")
    named = {}
    for node in _nodes(config):
        for setting, saved in node.items():
            if isinstance(saved, dict) and saved.get("class_name") == "__lambda__":
                if function := lambdas.get((node.get("name"), setting, saved["config"].get("code"))):
                    named[name := f"lambda_{len(named)}"] = function
                    node[setting] = {"module": "builtins", "class_name": "function", "config": name}
    return named


def _registered_in(config: Any) -> dict[str, Any]:
    """What the config names of the code that was registered with Keras in this process. A worker has none of it."""
    names = {value for node in _nodes(config) for value in node.values() if isinstance(value, str)}
    registered = _keras().saving.get_custom_objects()
    return {name: code for name, code in registered.items() if name in names and not _is_from_keras(code)}


def _is_from_keras(code: Any) -> bool:
    return bool(code.__module__.partition(".")[0] == "keras")


def _config_of(archive: np.ndarray) -> Any:
    with reraised(ConfigError, "this is not a whole .keras file"), zipfile.ZipFile(io.BytesIO(archive)) as file:
        return json.loads(file.read(_CONFIG))


def _code_in(config: Any) -> str | None:
    """Names a part of the model whose loading could run any code. Keras's ``safe_mode`` alone has missed some."""
    for node in _nodes({**config, "compile_config": None}):
        name, module = str(node.get("class_name", "")), str(node.get("module"))
        is_plain_value = not name or name.startswith("__") and "module" not in node
        is_harmless = module.startswith(_HARMLESS_MODULES) or (module == "keras" and name in _HARMLESS_CLASSES)
        if name in _WRAPPERS_OF_CODE or not (is_plain_value or is_harmless):
            return f"{name} {node.get('config')}" if name == "function" else name
    return None


def _nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every dict in the JSON. The caller may change one before the walk goes into it."""
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nodes(part)
