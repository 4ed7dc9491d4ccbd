"""Opens a model folder of DJL (Deep Java Library).

Such a folder holds ``serving.properties`` and a PyTorch or ONNX model. The properties may name a "translator",
which is DJL's word for the code before and after the model. Java cannot run here, so the translator for image
classification is rebuilt from our own steps, and any other must be written in Python.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ...core.errors import ConfigError, require_trust, reraised
from ...core.text import decode_text
from ...processing import CenterCrop, Normalize, PadToSquare, Resize, Softmax, TopK, chain
from ..base import Package, Step
from ..files import BundledCode, folder_marked_by, inside, only_model_file
from ..opening import ModelKind, Opener
from ..pickling import with_own_code
from .onnx import OnnxKind
from .torch import TorchKind

_PROPERTIES = "serving.properties"
_SUFFIXES_BY_ENGINE = {
    "": TorchKind.suffixes + OnnxKind.suffixes,
    "pytorch": TorchKind.suffixes,
    "onnxruntime": OnnxKind.suffixes,
}
_IMAGE_CLASSIFICATION = "ai.djl.modality.cv.translator.ImageClassificationTranslator"
_NO_TRANSLATOR = ("ai.djl.translate.NoopServingTranslatorFactory", "ai.djl.translate.NoopTranslator")
_DEFAULT_FACTORY = "ai.djl.translate.ServingTranslatorFactory"  # Naming this factory is like naming none.
_TEXT_APPLICATIONS = (
    "fill_mask", "question_answer", "question_answering", "text_classification", "text_embedding",
    "token_classification",
)  # fmt: skip
_JAVA_ADVICE = (
    "Java cannot run here. Write it in Python and name it with translator=file.py:Class, or pass the model "
    "file itself with preprocess= and postprocess="
)
_PATH_KEYS = ("option.modelName", "synsetFileName", "translator", "translatorFactory")
_BACKSLASH = re.compile(r"\\(?:u[0-9a-fA-F]{4}|[\\:= \r\n])?")
_IMAGENET_STATISTICS = "0.485,0.456,0.406,0.229,0.224,0.225"
# For each value of ``range``, DJL divides the pixels by the first number and subtracts the second.
_RANGES = {"": (1, 0), "0,1": (255, 0), "-1,1": (128, 1)}
_COLORS = {"color": "RGB", "grayscale": "GRAY"}
_BOOLEANS = {"true": True, "false": False}


class DjlKind(ModelKind):
    """A folder with ``serving.properties`` opens as it is, if its ``engine`` is ``PyTorch``, ``OnnxRuntime`` or
    absent.

    The model is the file that ``option.modelName`` names, or else the one named like the folder, ``model``, or the
    only one. Server settings such as ``batch_size`` are ignored. Text files must be UTF-8 or UTF-16.

    Image classification:
        This translator is built in, and gives ``array<struct<label, score>>``. It reads ``width``, ``height``,
        ``flag``, ``pad``, ``resize``, ``resizeShort``, ``centerCrop``, ``centerFit``, ``toTensor``, ``normalize``,
        ``range``, ``applySoftmax``, ``topK``, ``synset`` and ``synsetFileName`` as DJL does. ``synsetUrl`` is not
        fetched, so put the labels in ``synset.txt``. Images are turned upright, and resized pixels can differ from
        DJL's by one level.

    Python translators:
        Any other translator must be Python, and needs ``trust=True``. Name it as ``translator=file.py:Class``, as
        ``module.Class``, or as ``file.py`` for top-level functions. It may have the whole-batch steps
        ``preprocess`` and ``postprocess``, and the attributes ``inputs`` and ``format``. Its constructor may take
        the folder's properties as a dict of strings.
    """

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if (folder := folder_marked_by(_PROPERTIES, path)) is None:
            return None
        properties = _read_properties(folder / _PROPERTIES)
        model_file = _model_file(folder, properties)
        arguments = {key: value for key, value in properties.items() if not key.startswith("option.")}
        name = _translator_name(folder, arguments)
        if name is None or name in _NO_TRANSLATOR:
            return Package(opener.open_file(model_file))
        if name.removesuffix("Factory") == _IMAGE_CLASSIFICATION:
            translator = _image_classification(folder, arguments)
        else:
            translator = _python_translator(folder, name, arguments, opener.trust)
        preprocess, postprocess = chain(translator.get("preprocess")), chain(translator.get("postprocess"))
        if not (preprocess or postprocess):
            raise ConfigError(f"its translator {name} has neither preprocess nor postprocess")
        inputs = translator.get("inputs") or getattr(preprocess, "inputs", None)
        recipe = opener.open_file(model_file)
        return Package(recipe, inputs, preprocess, postprocess, translator.get("format", "auto"))


def _read_properties(path: Path) -> dict[str, str]:
    import javaproperties

    lines = decode_text(path.read_bytes(), path.name).splitlines(keepends=True)
    try:
        pairs = javaproperties.loads("".join(map(_with_literal_backslashes, lines)))
    except ValueError as error:
        raise ConfigError(f"{_PROPERTIES} cannot be read: {error}") from None
    return {key: value.strip() for key, value in pairs.items()}


def _with_literal_backslashes(line: str) -> str:
    r"""Doubles each lone backslash in a Windows path, since Java's rules would see a line break in labels\new.txt."""
    if not line.lstrip().startswith(_PATH_KEYS):
        return line
    return _BACKSLASH.sub(lambda found: found[0] if len(found[0]) > 1 else "\\\\", line)


def _model_file(folder: Path, properties: dict[str, str]) -> Path:
    engine = properties.get("engine", "")
    if (suffixes := _SUFFIXES_BY_ENGINE.get(engine.lower())) is None:
        raise ConfigError(f"its engine is {engine}; expected PyTorch or OnnxRuntime")
    named = properties.get("option.modelName")
    for stem in [named] if named else [folder.resolve().name, "model"]:
        for suffix in ("", *suffixes):
            if (path := inside(folder, stem + suffix)).is_file():
                return path
    if named:
        raise ConfigError(f"option.modelName is {named!r}, but there is no such file ({', '.join(suffixes)})")
    return only_model_file(folder, suffixes)


def _translator_name(folder: Path, arguments: dict[str, str]) -> str | None:
    """Returns the name of the folder's translator, or None if it has none.

    It looks where DJL does, in DJL's order: the factory, the named class, Java code under libs, the application.
    """
    factory = arguments.get("translatorFactory")
    if named := (factory != _DEFAULT_FACTORY and factory) or arguments.get("translator"):
        return named
    for path in (path for name in ("libs", "lib") for path in sorted((folder / name).rglob("*"))):
        if path.suffix in (".jar", ".class", ".java"):
            raise ConfigError(f"{path.name} may hold its translator, and {_JAVA_ADVICE}")
    application = arguments.get("application") or arguments.get("task", "")
    task = application.lower().replace("-", "_").rpartition("/")[2]
    if task in _TEXT_APPLICATIONS:
        raise ConfigError(f"its application {application} needs one of DJL's translators, and {_JAVA_ADVICE}")
    return _IMAGE_CLASSIFICATION if task == "image_classification" else None


def _python_translator(folder: Path, name: str, arguments: dict[str, str], trust: bool) -> dict[str, Any]:
    """Loads the translator that ``name`` spells as file.py, file.py:Class, module:Class or module.Class."""
    if name.startswith("ai.djl."):
        raise ConfigError(f"its translator {name} is not built in, and {_JAVA_ADVICE}")
    source, attribute = name, ""
    if not name.endswith(".py") and {":", "."} & set(name):
        source, _, attribute = name.rpartition(":" if ":" in name else ".")
    relative = source if source.endswith(".py") else source.replace(".", "/") + ".py"
    file = next(
        filter(Path.is_file, (inside(folder / place, relative) for place in ("", "libs", "lib"))), None
    )
    if file is None and not _is_installed(source):
        raise ConfigError(
            f"its translator {name} is no Python file or module that can be found. {_JAVA_ADVICE}"
        )
    require_trust(trust, f"its translator {name} is Python code")
    with reraised(ConfigError, f"its translator {name} cannot be loaded"):
        if file is None:
            return _members(importlib.import_module(source), attribute, arguments)
        return _members_from_file(file, attribute, arguments)


def _is_installed(source: str) -> bool:
    # To find a submodule, Python would run its package before trust is checked.
    top = source.partition(".")[0]
    return not source.endswith(".py") and top.isidentifier() and importlib.util.find_spec(top) is not None


def _members_from_file(file: Path, attribute: str, arguments: dict[str, str]) -> dict[str, Any]:
    """Runs a translator's file, and returns the translator's members by name.

    The members carry a copy of all the code that they need, so two models may have files of the same name.
    """
    code, module = BundledCode(file.parent), ModuleType(f"zoo_translator_{file.stem}")
    module.__file__ = str(file)
    with code.visible():
        sys.modules[module.__name__] = module  # Defining a dataclass looks its module up there.
        try:
            exec(compile(file.read_bytes(), file.name, "exec", dont_inherit=True), vars(module))
            return with_own_code(_members(module, attribute, arguments), may_import=code.names)
        finally:
            del sys.modules[module.__name__]


def _members(module: ModuleType, attribute: str, arguments: dict[str, str]) -> dict[str, Any]:
    """Makes the translator, and returns those of its members that we use, by name."""
    translator = getattr(module, attribute) if attribute else module
    if callable(translator):
        translator = translator(arguments) if inspect.signature(translator).parameters else translator()
    names = ("preprocess", "postprocess", "inputs", "format")
    return {name: getattr(translator, name) for name in names if hasattr(translator, name)}


def _image_classification(folder: Path, arguments: dict[str, str]) -> dict[str, Any]:
    """The steps that DJL's ``ImageClassificationTranslator`` takes with these arguments, in its order."""
    read, step = functools.partial(_argument, arguments), functools.partial(_optional_step, arguments)
    width, height = (read(key, "224", _size, "a positive number") for key in ("width", "height"))
    preprocess = [
        step("pad", "0", lambda fill: PadToSquare(int(float(fill))), "a fill value"),
        step("resize", f"{width},{height}", _resize, "width[,height[,interpolation]]"),
        step("resizeShort", str(max(width, height)), _resize_short, "short[,long[,interpolation]]"),
        CenterCrop((height, width), pad=False) if read("centerCrop", "false") else None,
        CenterCrop((height, width)) if read("centerFit", "false") else None,
        _normalize(arguments),
    ]
    top = TopK(read("topK", "5", _size, "a positive number"), _labels(folder, arguments))
    postprocess = [Softmax() if read("applySoftmax", "false") else None, top]
    return {"preprocess": preprocess, "postprocess": postprocess}  # ``chain`` leaves out each None.


def _argument(
    arguments: dict[str, str],
    key: str,
    default: str,
    parse: Callable[[str], Any] = _BOOLEANS.__getitem__,
    expected: str = "true or false",
) -> Any:
    value = arguments.get(key, default)
    try:
        return parse(value.lower().replace(" ", ""))
    except (ValueError, TypeError, LookupError, OverflowError):  # A TypeError means too many numbers.
        raise ConfigError(f"{_PROPERTIES}: {key} must be {expected}, got {value!r}") from None


def _optional_step(
    arguments: dict[str, str], key: str, if_true: str, build: Callable[..., Any], expected: str
) -> Any:
    """Reads an argument that is false, true, or values between commas, which are passed to ``build``."""

    def parse(value: str) -> Any:
        return None if value == "false" else build(*(if_true if value == "true" else value).split(","))

    return _argument(arguments, key, "false", parse, f"true, false or {expected}")


def _size(text: str) -> int:
    if (size := int(float(text))) < 1:
        raise ValueError(text)
    return size


def _resize(width: str, height: str = "", interpolation: str = "bilinear") -> Step:
    return Resize((_size(height or width), _size(width)), interpolation, antialias=False)


def _resize_short(short: str, long: str = "-1", interpolation: str = "bilinear") -> Step:
    limit = _size(long) if float(long) > 0 else None
    # A negative ``short`` means that only the longer side is set. We then ask for a shorter side of length ``long``,
    # and ``max_size`` scales that down until the longer side has this length.
    return Resize(_size(long if float(short) < 0 else short), interpolation, antialias=False, max_size=limit)


def _means_and_deviations(*numbers: str) -> np.ndarray:
    return np.array(numbers, float).reshape(2, 3)


def _normalize(arguments: dict[str, str]) -> Step:
    """DJL's toTensor, normalize and range are all linear, so one step does the three."""
    color = _argument(arguments, "flag", "COLOR", _COLORS.__getitem__, "COLOR or GRAYSCALE")
    divisor, shift = _argument(arguments, "range", "", _RANGES.__getitem__, "0,1 or -1,1")
    given = _optional_step(arguments, "normalize", _IMAGENET_STATISTICS, _means_and_deviations, "six numbers")
    if given is not None and color == "GRAY":
        raise ConfigError(f"{_PROPERTIES}: normalize is for three channels, but flag is GRAYSCALE")
    mean, std = (0, 1) if given is None else given
    scale, layout = (1 / 255, "CHW") if _argument(arguments, "toTensor", "true") else (1, "HWC")
    return Normalize(mean + shift * divisor * std, std * divisor, scale, color, layout)


def _labels(folder: Path, arguments: dict[str, str]) -> list[str]:
    """Returns the model's labels. DJL calls this list a synset."""
    if "synsetFileName" not in arguments and "synsetUrl" in arguments:
        # We never fetch the URL, since the folder's author should not choose what the driver connects to.
        if not (folder / "synset.txt").is_file():
            raise ConfigError(
                f"its labels are at {arguments['synsetUrl']}; download them into it as synset.txt"
            )
    elif "synsetFileName" not in arguments and "synset" in arguments:
        return arguments["synset"].split(",")
    name = arguments.get("synsetFileName", "synset.txt")
    if not (path := inside(folder, name)).is_file():
        raise ConfigError(f"its labels, {name}, are missing")
    return re.split(r"\r\n|\n|\r", decode_text(path.read_bytes(), name).rstrip("\r\n"))
