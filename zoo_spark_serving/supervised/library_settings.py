"""Settings that libraries keep for a whole process, and that change what the user's code answers."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Setting:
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
    """Its default differs between versions, so None stands for it. pandas 3 has kept only some of these options."""

    def has_it(pandas: Any) -> bool:
        return pandas.__version__ >= "2.2" and (pandas.__version__ < "3" or is_in_version_3)

    def read(pandas: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # pandas warns even where one is only read.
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


def changed_settings() -> dict[str, Any]:
    """Those that differ from their defaults, so that no library is imported just to be left as it is."""
    in_use = {name: each for name, each in _SETTINGS.items() if each.module in sys.modules}
    values = {name: each.read(sys.modules[each.module]) for name, each in in_use.items()}
    return {name: value for name, value in values.items() if value != _SETTINGS[name].default}


def apply_settings(wanted: dict[str, Any], before: dict[str, Any]) -> None:
    for name, each in _SETTINGS.items():
        if (value := wanted.get(name, each.default)) != before.get(name, each.default):
            each.write(importlib.import_module(each.module), value)


def follow_the_driver(wanted: dict[str, Any]) -> None:
    """For a Spark worker. It changes only what the driver has changed, so that what a model set as it loaded stays."""
    global _of_the_driver
    apply_settings(wanted, _of_the_driver)
    _of_the_driver = wanted


_of_the_driver: dict[str, Any] = {}
