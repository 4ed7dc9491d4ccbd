"""The versions of a model's libraries, to compare where it was made with where it runs."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata

from ..core.errors import ConfigError, ScoringError, TrustError

Versions = Mapping[str, str]
"""By the name that ``import`` takes."""

_PACKAGE = __name__.partition(".")[0]
_DISTRIBUTIONS = {
    "sklearn": ("scikit-learn",),
    "PIL": ("pillow",),
    "xgboost": ("xgboost", "xgboost-cpu"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "mlflow": ("mlflow", "mlflow-skinny"),
}
_BEHIND_OUR_CLASSES = {
    "models.kinds.torch": ("torch",),
    "models.kinds.huggingface": ("torch", "transformers"),
    "models.kinds.onnx": ("onnxruntime",),
    "models.kinds.openvino": ("openvino",),
    "models.kinds.mlflow": ("mlflow",),
    "processing.text": ("tokenizers",),
}
"""These hold a model as bytes, so a pickle of them does not name its library."""
_OF_NO_ACCOUNT = {_PACKAGE, "cloudpickle", *sys.stdlib_module_names}
_MISREAD_BEFORE = {"xgboost": "3.1"}
"""Earlier versions load a later model without an error, and answer wrongly. XGBoost loses its intercept."""


def release(version: str) -> list[int]:
    """Major and minor, for comparing."""
    return [int(number) for number in re.findall(r"\d+", str(version))[:2]]


def misreads_later_models(name: str) -> bool:
    here = installed(name)
    return here is not None and release(here) < release(_MISREAD_BEFORE[name])


def refuse_misreading(versions: Versions, kind: type[ScoringError] = ConfigError) -> None:
    """``versions`` made the model."""
    for name, since in _MISREAD_BEFORE.items():
        made, here = versions.get(name), installed(name)
        if made and misreads_later_models(name) and release(since) <= release(made):
            raise kind(
                f"the model comes from {name} {made}, and {name} {here} would load it with wrong answers; "
                f"install {name} {since} or later here, or train the model with {here}"
            )


def versions_behind(modules: Iterable[str]) -> dict[str, str]:
    """Of the installed libraries that the ``modules`` of a pickle's classes and functions stand for."""
    names = set()
    for module in modules:
        names.add(module.partition(".")[0])
        for ours, libraries in _BEHIND_OUR_CLASSES.items():
            names.update(libraries if module.startswith(f"{_PACKAGE}.{ours}") else ())
    return {name: version for name in sorted(names - _OF_NO_ACCOUNT) if (version := installed(name))}


def environment(libraries: Iterable[str]) -> dict[str, str]:
    """What could make the same model answer otherwise in another process, by a name to show."""
    names = sorted({*libraries, "numpy", "pandas", "pyarrow", "scipy"})
    versions = {
        _DISTRIBUTIONS.get(name, (name,))[0]: version for name in names if (version := installed(name))
    }
    return versions | {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "the time zone": time.tzname[0],
    }


@functools.cache
def installed(name: str) -> str | None:
    """Imports nothing. A build's own suffix, such as ``+cpu``, is left off."""
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution).partition("+")[0]
    return None


def difference(versions: Versions, whose: str) -> str | None:
    """A sentence on those that are installed here in another version. ``whose`` is its beginning."""
    other = [name for name, version in versions.items() if installed(name) not in (None, version)]
    theirs = ", ".join(f"{_DISTRIBUTIONS.get(name, (name,))[0]} {versions[name]}" for name in other)
    ours = ", ".join(str(installed(name)) for name in other)
    return f"{whose} {theirs}, but this Python has {ours}" if other else None


@contextlib.contextmanager
def suspecting(cause: str | None) -> Iterator[None]:
    """Adds the likely ``cause``, if there is one, to our error from the block."""
    try:
        yield
    except ScoringError as error:
        if cause and not isinstance(error, TrustError):
            error.args = (f"{error.args[0]}. {cause}",)
        raise
