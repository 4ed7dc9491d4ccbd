"""Keras 3 models, in memory or as files, on whichever backend Keras has. They run on the CPU.

A model travels as its ``.keras`` archive, which ``archive.py`` makes and inspects.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import ConfigError, ModelError, require, require_trust, reraised
from ....core.tensors import Tensors, TensorSpec
from ...base import ModelInfo, Package, Placement, Predict, Recipe
from ...calling import dense_inputs, info_from_batched
from ...loaded import refuse_gpu
from ...opening import ModelKind, Opener
from ...options import Model, check_call
from ...pickling import with_own_code
from ...saved import write_model_file
from .archive import archived, code_in, config_of, is_from_keras, registered_in, unknown_classes


class KerasKind(ModelKind):
    """These are Keras 3 models, in memory or as ``.keras`` files. They need the ``keras`` extra, and run on the CPU.

    The answers are those of ``model.predict``. Named inputs find the columns of their names. Several outputs become
    a struct, whose fields have a dict's keys, or ``0``, ``1`` and so on for a list. Workers use the driver's
    backend, which is torch where neither TensorFlow nor JAX is installed. The JAX backend is untested.

    Your own layers and lambdas travel with a model that is in memory. A file with such code needs ``trust=True``,
    and its classes must be registered with Keras first. An old ``.h5`` file always needs ``trust=True``.
    """

    suffixes = (".keras",)

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        keras = sys.modules.get("keras")  # Without that import, no Keras model can exist.
        if keras is None or not isinstance(model, keras.Model):
            return None
        if not model.built:
            raise ConfigError("the Keras model has no weights yet; train it, or load them, first")
        with reraised(ConfigError, "Keras cannot save the model, which is how it reaches the workers"):
            archive, own_objects = archived(_keras(), model)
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
        config = config_of(archive)
        if code := code_in(config):
            require_trust(opener.trust, f"it has a {code}, which is not one of Keras's plain layers")
        own_objects = registered_in(_keras(), config)
        if unknown := unknown_classes(config, own_objects):
            raise ConfigError(
                f"it uses the class {unknown[0]}, which is not registered with Keras here. Import the module that "
                "defines it, or load the model yourself and pass that. For a command, save the Scorer, and give that "
                "folder"
            )
        return KerasModel(archive, with_own_code(own_objects), is_trusted=bool(code))

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        recipe = package.recipe
        if type(recipe) is not KerasModel or code_in(config_of(recipe.archive)):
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
        archive, own_objects = archived(_keras(), model)
        return self._with(archive=archive, own_objects=own_objects, _loaded=None)

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a Keras model runs on the CPU")
        keras = _keras()
        limit_tensorflow_threads(placement)
        with reraised(ModelError, "Keras cannot load the model"):
            model = self._model()
        method, params = self.options.method or "predict", self.options.params or {}
        # Keras's own predict builds a data pipeline for every call, and draws a progress bar.
        if method == "predict" and not params and is_from_keras(type(model).predict):
            method = "predict_on_batch"
        call, structure = getattr(model, method), _declared_inputs(model)

        def predict(batch: Tensors) -> Any:
            given: Any = dense_inputs(batch, self.info) if structure is not None else batch
            if structure is not None:
                given = keras.tree.pack_sequence_as(
                    structure, [given[name] for name in self.info.input_names]
                )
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
            raise ConfigError(
                f"two inputs of the Keras model are called {name!r}; give each a name of its own"
            )
        specs[name] = TensorSpec("float32" if tensor.dtype == "bfloat16" else tensor.dtype, tensor.shape)
    return info_from_batched(specs)
