"""The state of a whole process that the user's code can see, and copying it to another process.

A supervised process takes over all of its caller's ``Surroundings``. A Spark worker takes over only the
driver's library settings, such as torch's default dtype.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
import warnings
import zipimport
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_entered: Surroundings | None = None
"""What this supervised process has last taken over."""
_drivers_settings: dict[str, Any] = {}
"""What this Spark worker has last taken over."""


@dataclass(frozen=True)
class Surroundings:
    path: list[str]
    environment: dict[str, str] = field(repr=False)
    folder: str | None
    settings: dict[str, Any]
    extra: Callable[[], None] | None
    """A function that sets up state which the sandbox does not know of, such as Spark's ``TaskContext``."""

    @classmethod
    def here(cls, extra: Callable[[], None] | None = None) -> Surroundings:
        folder = None
        with contextlib.suppress(FileNotFoundError):  # The working directory may have been deleted.
            folder = os.getcwd()
        return cls(list(sys.path), dict(os.environ), folder, changed_settings(), extra)

    def enter(self) -> None:
        """Makes this process take over these surroundings.

        Only the differences from the last surroundings are applied. So anything else that a model set while it loaded
        stays as it is.
        """
        global _entered
        before = _entered or Surroundings.here()
        if self.path != before.path:
            sys.path[:] = [*self.path, *(each for each in sys.path if each not in {*before.path, *self.path})]
            # importlib.invalidate_caches would also read Spark's zips again, which takes half a second.
            for entry, finder in list(sys.path_importer_cache.items()):
                if not isinstance(finder, zipimport.zipimporter):
                    del sys.path_importer_cache[entry]
        for name in before.environment.keys() - self.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(self.environment.items() - before.environment.items())
        time.tzset()
        _apply_settings(self.settings, before.settings)
        if self.folder not in (None, before.folder):
            with contextlib.suppress(FileNotFoundError):
                os.chdir(str(self.folder))
        if self.extra is not None:
            self.extra()
        _entered = self


def reseed() -> None:
    """Reseeds NumPy and torch. Without this, a forked process would draw the same random numbers as its siblings."""
    if (random := sys.modules.get("numpy.random")) is not None:
        random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.seed()


def changed_settings() -> dict[str, Any]:
    """The library settings that differ from their defaults. The others are left out, so they cause no import."""
    in_use = {name: each for name, each in _SETTINGS.items() if each.module in sys.modules}
    values = {name: each.read(sys.modules[each.module]) for name, each in in_use.items()}
    return {name: value for name, value in values.items() if value != _SETTINGS[name].default}


def follow_the_driver(settings: dict[str, Any]) -> None:
    """Applies the driver's ``changed_settings`` in a Spark worker, as far as they are new."""
    global _drivers_settings
    _apply_settings(settings, _drivers_settings)
    _drivers_settings = settings


def _apply_settings(wanted: dict[str, Any], before: dict[str, Any]) -> None:
    for name, each in _SETTINGS.items():
        if (value := wanted.get(name, each.default)) != before.get(name, each.default):
            each.write(importlib.import_module(each.module), value)


@dataclass(frozen=True)
class _Setting:
    """A setting that changes answers. ``read`` and ``write`` are given the imported module."""

    module: str
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


def _set_decimals(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _of_sklearn(name: str, default: Any) -> _Setting:
    return _Setting(
        "sklearn", default, lambda sklearn: sklearn.get_config()[name],
        lambda sklearn, value: sklearn.set_config(**{name: value}),
    )  # fmt: skip


def _of_pandas(name: str, is_in_version_3: bool = False) -> _Setting:
    """The setting for a pandas option. Its value is None for the default, which differs between versions.

    pandas 3 has dropped the option unless ``is_in_version_3``.
    """

    def has_it(pandas: Any) -> bool:
        return pandas.__version__ >= "2.2" and (pandas.__version__ < "3" or is_in_version_3)

    def read(pandas: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # pandas warns even on reading the option.
            is_changed = has_it(pandas) and pandas.get_option(name) != (pandas.__version__ >= "3")
            return pandas.get_option(name) if is_changed else None

    def write(pandas: Any, value: Any) -> None:
        if has_it(pandas):
            pandas.set_option(name, pandas.__version__ >= "3" if value is None else value)

    return _Setting("pandas", None, read, write)


_SETTINGS = {
    "float errors": _Setting(
        "numpy", {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda np: np.geterr(), lambda np, value: np.seterr(**value),
    ),
    "decimals": _Setting(
        "decimal", (28, "ROUND_HALF_EVEN"),
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding), _set_decimals,
    ),
    "default dtype": _Setting(
        "torch", "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "gradients": _Setting(
        "torch", True, lambda torch: torch.is_grad_enabled(), lambda torch, value: torch.set_grad_enabled(value)
    ),
    "matmul precision": _Setting(
        "torch", "highest",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, name: torch.set_float32_matmul_precision(name),
    ),
    "transform output": _of_sklearn("transform_output", "default"),
    "assume finite": _of_sklearn("assume_finite", False),
    "metadata routing": _of_sklearn("enable_metadata_routing", False),
    "strings": _of_pandas("future.infer_string", is_in_version_3=True),
    "copy on write": _of_pandas("mode.copy_on_write"),
    "downcasting": _of_pandas("future.no_silent_downcasting"),
}  # fmt: skip
