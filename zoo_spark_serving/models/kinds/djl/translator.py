"""A user's Python translator, named in ``serving.properties``."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ....core.errors import ConfigError, require_trust, reraised
from ....processing import chain
from ...files import inside
from ...pickling import with_own_code
from ...pickling.bundled import BundledCode

_SEARCHED = ("", "libs", "lib")


def python_translator(
    folder: Path, name: str, arguments: dict[str, str], trust: bool
) -> dict[str, Any] | None:
    """The ``Package`` fields that it sets, or None where ``name`` is no Python file or module."""
    source, attribute = _split(name)
    file = _find_file(folder, source)
    if file is None and not _is_installed(source):
        return None
    require_trust(trust, f"its translator {name} is Python code")
    with reraised(ConfigError, f"its translator {name} cannot be loaded"):
        if file:
            translator = _from_file(file, attribute, arguments)
        else:
            translator = _made(importlib.import_module(source), attribute, arguments)
    steps = {stage: chain(translator.get(stage)) for stage in ("preprocess", "postprocess")}
    if not any(steps.values()):
        raise ConfigError(f"its translator {name} has neither preprocess nor postprocess")
    inputs = translator.get("inputs") or getattr(steps["preprocess"], "inputs", None)
    return {**steps, "inputs": inputs, "format": translator.get("format", "auto")}


def _split(name: str) -> tuple[str, str]:
    """``file.py``, ``file.py:Class``, ``module:Class`` or ``module.Class``."""
    if name.endswith(".py") or not {":", "."} & set(name):
        return name, ""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    return source, attribute


def _find_file(folder: Path, source: str) -> Path | None:
    relative = source if source.endswith(".py") else source.replace(".", "/") + ".py"
    return next(filter(Path.is_file, (inside(folder / place, relative) for place in _SEARCHED)), None)


def _is_installed(source: str) -> bool:
    top = source.partition(".")[0]  # Looking any deeper would import it.
    return not source.endswith(".py") and top.isidentifier() and importlib.util.find_spec(top) is not None


def _from_file(file: Path, attribute: str, arguments: dict[str, str]) -> dict[str, Any]:
    """The translator takes along all the code that it needs, so two versions of it cannot clash."""
    code, module = BundledCode(file.parent), ModuleType(f"zoo_translator_{file.stem}")
    module.__file__ = str(file)
    with code.visible():
        sys.modules[module.__name__] = module  # dataclasses look their module up
        try:
            exec(compile(file.read_bytes(), file.name, "exec", dont_inherit=True), vars(module))
            parts: dict[str, Any] = with_own_code(_made(module, attribute, arguments), may_import=code.names)
        finally:
            del sys.modules[module.__name__]
    return parts


def _made(module: ModuleType, attribute: str, arguments: dict[str, str]) -> dict[str, Any]:
    translator = getattr(module, attribute) if attribute else module
    if callable(translator):
        translator = translator(arguments) if inspect.signature(translator).parameters else translator()
    names = ("preprocess", "postprocess", "inputs", "format")
    return {name: getattr(translator, name) for name in names if hasattr(translator, name)}
