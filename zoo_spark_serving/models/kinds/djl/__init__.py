"""DJL model folders: ``serving.properties``, a PyTorch or ONNX model, and a translator."""

from __future__ import annotations

import re
from pathlib import Path

from ....core.errors import ConfigError
from ...base import Package
from ...files import folder_marked_by, inside, only_model_file
from ...opening import ModelKind, Opener
from ..onnx import OnnxKind
from ..torch import TorchKind
from .images import classification_steps, read_text
from .translator import python_translator

PROPERTIES = "serving.properties"
_ENGINES = {
    "": TorchKind.suffixes + OnnxKind.suffixes,
    "pytorch": TorchKind.suffixes,
    "onnxruntime": OnnxKind.suffixes,
}
_IMAGE_CLASSIFICATION = "ai.djl.modality.cv.translator.ImageClassificationTranslator"
_NO_TRANSLATOR = ("ai.djl.translate.NoopServingTranslatorFactory", "ai.djl.translate.NoopTranslator")
_DETECTING_FACTORY = "ai.djl.translate.ServingTranslatorFactory"
_TEXT_APPLICATIONS = (
    "fill_mask", "question_answer", "question_answering", "text_classification", "text_embedding",
    "token_classification",
)  # fmt: skip
_JAVA_ADVICE = (
    "Java cannot run here. Write it in Python and name it with translator=file.py:Class, or pass the model "
    "file itself with preprocess= and postprocess="
)
_PATH_KEYS = ("option.modelName", "synsetFileName", "translator", "translatorFactory")
_LONE_BACKSLASH = re.compile(r"\\(?:u[0-9a-fA-F]{4}|[\\:= \r\n])?")


class DjlKind(ModelKind):
    def open_path(self, path: Path, opener: Opener) -> Package | None:
        folder = folder_marked_by(PROPERTIES, path)
        return _open_folder(folder, opener) if folder else None


def _open_folder(folder: Path, opener: Opener) -> Package:
    properties = read_properties(folder / PROPERTIES)
    model_file = _model_file(folder, properties)
    arguments = {key: value for key, value in properties.items() if not key.startswith("option.")}
    translator = _translator_name(folder, arguments)
    if translator is None or translator in _NO_TRANSLATOR:
        return Package(opener.open_file(model_file))
    if translator.removesuffix("Factory") == _IMAGE_CLASSIFICATION:
        preprocess, postprocess = classification_steps(folder, arguments)
        return Package(opener.open_file(model_file), preprocess.inputs, preprocess, postprocess)
    if translator.startswith("ai.djl."):
        raise ConfigError(f"its translator {translator} is not built in, and {_JAVA_ADVICE}")
    parts = python_translator(folder, translator, arguments, opener.trust)
    if parts is None:
        raise ConfigError(
            f"its translator {translator} is no Python file or module that can be found. {_JAVA_ADVICE}"
        )
    return Package(opener.open_file(model_file), **parts)


def read_properties(path: Path) -> dict[str, str]:
    import javaproperties

    text = read_text(path)
    try:
        pairs = javaproperties.loads("".join(map(_with_literal_backslashes, text.splitlines(keepends=True))))
    except ValueError as error:
        raise ConfigError(f"{PROPERTIES} cannot be read: {error}") from None
    return {key: value.strip() for key, value in pairs.items()}


def _with_literal_backslashes(line: str) -> str:
    """In labels\\new.txt Java would read a line break. Escaped paths and \\uXXXX stay as they are."""
    if not line.lstrip().startswith(_PATH_KEYS):
        return line
    return _LONE_BACKSLASH.sub(lambda found: found[0] if len(found[0]) > 1 else "\\\\", line)


def _model_file(folder: Path, properties: dict[str, str]) -> Path:
    engine = properties.get("engine", "")
    if engine.lower() not in _ENGINES:
        raise ConfigError(f"its engine is {engine}; expected PyTorch or OnnxRuntime")
    suffixes = _ENGINES[engine.lower()]
    named = properties.get("option.modelName")
    for stem in [named] if named else [folder.resolve().name, "model"]:
        for suffix in ("", *suffixes):
            if (path := inside(folder, stem + suffix)).is_file():
                return path
    if named:
        raise ConfigError(f"option.modelName is {named!r}, but there is no such file ({', '.join(suffixes)})")
    return only_model_file(folder, suffixes)


def _translator_name(folder: Path, arguments: dict[str, str]) -> str | None:
    """In DJL's order: the factory, the named class, a class under libs, then the application's."""
    factory = arguments.get("translatorFactory")
    if named := (factory != _DETECTING_FACTORY and factory) or arguments.get("translator"):
        return named
    for path in (path for name in ("libs", "lib") for path in sorted((folder / name).rglob("*"))):
        if path.suffix in (".jar", ".class", ".java"):
            raise ConfigError(f"{path.name} may hold its translator, and {_JAVA_ADVICE}")
    application = arguments.get("application") or arguments.get("task", "")
    task = application.lower().replace("-", "_").rpartition("/")[2]
    if task in _TEXT_APPLICATIONS:
        raise ConfigError(f"its application {application} needs one of DJL's translators, and {_JAVA_ADVICE}")
    return _IMAGE_CLASSIFICATION if task == "image_classification" else None
