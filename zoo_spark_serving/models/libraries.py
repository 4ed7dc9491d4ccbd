"""The versions of a model's libraries, for comparing the place where it was made with the place where it runs."""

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
"""Each library's version, by the name that ``import`` takes."""

_PACKAGE = __name__.partition(".")[0]
_DISTRIBUTIONS = {
    "sklearn": ("scikit-learn",),
    "PIL": ("pillow",),
    "xgboost": ("xgboost", "xgboost-cpu"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "mlflow": ("mlflow", "mlflow-skinny"),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
}
"""The names that pip knows a library by, where those are not its import name."""
_BEHIND_OUR_CLASSES = {
    "models.kinds.torch": ("torch",),
    "models.kinds.huggingface": ("torch", "transformers"),
    "models.kinds.keras": ("keras",),
    "models.kinds.tensorflow": ("tensorflow",),
    "models.kinds.onnx": ("onnxruntime",),
    "models.kinds.openvino": ("openvino",),
    "models.kinds.mlflow": ("mlflow",),
    "processing.text": ("tokenizers",),
}
"""The classes in these modules of ours hold a model as bytes, so their pickles do not name its library."""
_NOT_RECORDED = {_PACKAGE, "cloudpickle", *sys.stdlib_module_names}
_MISREAD_BEFORE = {"xgboost": "3.1"}
"""For each library: the first version whose models lose their intercept, without an error, in earlier versions."""


def release(version: str) -> list[int]:
    """Returns the major and minor numbers, for comparing."""
    return [int(number) for number in re.findall(r"\d+", str(version))[:2]]


def misreads_later_models(name: str) -> bool:
    here = installed(name)
    return here is not None and release(here) < release(_MISREAD_BEFORE[name])


def refuse_misreading(versions: Versions, kind: type[ScoringError] = ConfigError) -> None:
    """Raises if a library here would misread a model that was made with ``versions``."""
    for name, since in _MISREAD_BEFORE.items():
        made, here = versions.get(name), installed(name)
        if made and misreads_later_models(name) and release(since) <= release(made):
            raise kind(
                f"the model comes from {name} {made}, and {name} {here} would load it with wrong answers; "
                f"install {name} {since} or later here, or train the model with {here}"
            )


def versions_behind(modules: Iterable[str]) -> dict[str, str]:
    """Returns the versions of the libraries that a pickle needs, given the ``modules`` that it names."""
    names = set()
    for module in modules:
        names.add(module.partition(".")[0])
        for ours, libraries in _BEHIND_OUR_CLASSES.items():
            names.update(libraries if module.startswith(f"{_PACKAGE}.{ours}") else ())
    return {name: version for name in sorted(names - _NOT_RECORDED) if (version := installed(name))}


def environment(libraries: Iterable[str]) -> dict[str, str]:
    """Returns what could make the same model answer differently in another process, by the names to show a user."""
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
    """Returns the library's version without importing it. A build's suffix, such as ``+cpu``, is left off."""
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution).partition("+")[0]
    return None


def difference(versions: Versions, whose: str) -> str | None:
    """Returns a sentence that begins with ``whose`` and names the libraries that have another version here."""
    other = [name for name, version in versions.items() if installed(name) not in (None, version)]
    theirs = ", ".join(f"{_DISTRIBUTIONS.get(name, (name,))[0]} {versions[name]}" for name in other)
    ours = ", ".join(str(installed(name)) for name in other)
    return f"{whose} {theirs}, but this Python has {ours}" if other else None


@contextlib.contextmanager
def suspecting(cause: str | None) -> Iterator[None]:
    """Adds the likely ``cause``, if there is one, to the message of any error of ours from the block."""
    try:
        yield
    except ScoringError as error:
        if cause and not isinstance(error, TrustError):
            error.args = (f"{error.args[0]}. {cause}",)
        raise
