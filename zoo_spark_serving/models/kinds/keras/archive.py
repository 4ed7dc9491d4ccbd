"""Making and inspecting ``.keras`` archives, which are the one copy of a model that every backend can make.

An archive names the user's own layers and functions, but does not hold them. They travel beside it, as any other code
of a notebook does.
"""

from __future__ import annotations

import inspect
import io
import json
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import ConfigError, reraised

_CONFIG, _METADATA = "config.json", "metadata.json"
_HARMLESS_MODULES = (
    "keras.layers", "keras.activations", "keras.initializers", "keras.regularizers", "keras.constraints",
    "keras.dtype_policies", "keras.quantizers", "keras.ops", "keras.random", "keras.src.models", "keras.src.layers",
    "keras.src.ops", "keras.src.applications", "keras.src.backend", "keras.src.activations",
)  # fmt: skip
_HARMLESS_CLASSES = ("Sequential", "Functional", "Model", "DTypePolicy", "FloatDTypePolicy")
_WRAPPERS_OF_CODE = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")
_SETTINGS_OF_A_LAMBDA = {"function": "function", "output_shape": "_output_shape", "mask": "mask"}
"""The settings of a Lambda layer that may be functions, and the attribute that holds each."""


def archived(keras: Any, model: Any) -> tuple[np.ndarray, dict[str, Any]]:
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
    own_objects = (
        registered_in(keras, config)
        | _own_code_of(keras, config, layers)
        | _name_the_lambdas(keras, config, layers)
    )
    members[_CONFIG] = json.dumps(config).encode()
    members[_METADATA] = json.dumps({"keras_version": keras.__version__}).encode()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member)
    return np.frombuffer(content.getbuffer(), np.uint8), own_objects


def _own_code_of(keras: Any, config: Any, layers: list[Any]) -> dict[str, Any]:
    """The user's classes of layer, and the user's functions and objects that a layer holds, such as an activation."""
    found: dict[str, Any] = {}
    names = _names_in(config)
    for layer in layers:
        held = [
            each for each in vars(layer).values() if inspect.isfunction(each) or hasattr(each, "get_config")
        ]
        for code in (each if inspect.isfunction(each) else type(each) for each in (layer, *held)):
            name = keras.saving.get_registered_name(code)
            if is_from_keras(code) or name not in names:
                continue
            if found.setdefault(name, code) is not code:
                raise ValueError(f"it uses two different things called {name}, and Keras knows them by name")
    return found


def _name_the_lambdas(keras: Any, config: Any, layers: list[Any]) -> dict[str, Any]:
    """Changes the config so that it refers to each Lambda layer's lambda by a name, and returns them by those names.

    Keras would save only a lambda's bytecode, which then fails on the first global name that it uses, such as ``ops``.
    """
    by_name: dict[str, Any] = {}
    for layer in (each for each in layers if isinstance(each, keras.layers.Lambda)):
        if by_name.setdefault(layer.name, layer) is not layer:
            raise ValueError(f"two Lambda layers are called {layer.name}; give each a name of its own")
    named: dict[str, Any] = {}
    for node in _nodes(config):
        for setting, attribute in _SETTINGS_OF_A_LAMBDA.items() if node.get("class_name") == "Lambda" else ():
            saved, layer = node["config"].get(setting), by_name[node["config"]["name"]]
            if isinstance(saved, dict) and saved.get("class_name") == "__lambda__":
                named[name := f"lambda_{len(named)}"] = getattr(layer, attribute)
                node["config"][setting] = {"module": "builtins", "class_name": "function", "config": name}
    return named


def registered_in(keras: Any, config: Any) -> dict[str, Any]:
    """What the config names of the code that was registered with Keras in this process. A worker has none of it."""
    names, registered = _names_in(config), keras.saving.get_custom_objects()
    return {name: code for name, code in registered.items() if name in names and not is_from_keras(code)}


def unknown_classes(config: Any, known: Collection[str]) -> list[str]:
    """The classes in the config that are neither Keras's own nor ``known``. Keras's error would bury their names."""
    nodes = (node for node in _nodes({**config, "compile_config": None}) if "module" in node)
    own = (node for node in nodes if not str(node["module"]).startswith(("keras", "builtins")))
    return [node["class_name"] for node in own if node.get("registered_name") not in {*known, "function"}]


def _names_in(config: Any) -> set[str]:
    return {value for node in _nodes(config) for value in node.values() if isinstance(value, str)}


def is_from_keras(code: Any) -> bool:
    return bool(code.__module__.partition(".")[0] == "keras")


def config_of(archive: np.ndarray) -> Any:
    with (
        reraised(ConfigError, "this is not a whole .keras file"),
        zipfile.ZipFile(io.BytesIO(archive.data)) as file,
    ):
        return json.loads(file.read(_CONFIG))


def code_in(config: Any) -> str | None:
    """Names a part of the model whose loading could run any code. Keras's ``safe_mode`` alone has missed some."""
    for node in _nodes({**config, "compile_config": None}):
        name, module = str(node.get("class_name", "")), str(node.get("module"))
        is_plain_value = not name or (name.startswith("__") and "module" not in node)
        is_harmless = module.startswith(_HARMLESS_MODULES) or (
            module == "keras" and name in _HARMLESS_CLASSES
        )
        if name in _WRAPPERS_OF_CODE or not (is_plain_value or is_harmless):
            return f"{name} {node.get('config')}" if name == "function" else name
    return None


def _nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every dict in the JSON. The caller may change one before the walk goes into it."""
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nodes(part)
