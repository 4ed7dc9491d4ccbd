"""One model inside another, as the driver sees it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, InputError, concerning
from ..core.names import match_names
from ..core.tensors import Specs
from ..models.base import ModelInfo, Package
from ..models.kinds import KINDS
from ..models.opening import Opener
from ..models.samples import row_specs, row_table
from ..planning.planner import Planner
from ..scoring.settings import Settings


@dataclass(frozen=True)
class Member:
    name: str
    package: Package
    info: ModelInfo

    @classmethod
    def open(cls, name: str, model: Any, trust: bool) -> Member:
        if getattr(model, "_is_isolated", False):
            advice = "timeout and isolate have no effect on a member; give them to the outer Scorer"
            warnings.warn(f"{label(name)}: {advice}", stacklevel=2)
        if getattr(model, "_has_an_engine", False):
            advice = (
                "engine, precision and tolerance have no effect on a member; give them to the outer Scorer"
            )
            warnings.warn(f"{label(name)}: {advice}", stacklevel=2)
        with concerning(label(name)):
            return cls.of(name, opener(trust).open(model))

    @classmethod
    def of(cls, name: str, package: Package) -> Member:
        if hasattr(package.preprocess, "without_padding"):  # The planner drops padding that would show.
            package = Planner(package, Settings()).as_package(needs_signature=True)
        return cls(name, package, package.recipe.describe())

    @property
    def specs(self) -> Specs | None:
        """What it takes, before its own ``preprocess``, if it says."""
        specs = row_specs(self.package)
        return self.info.inputs if table_in(specs) else specs

    @property
    def gives_labels(self) -> bool:
        return self.info.gives_labels and self.package.postprocess is None

    @property
    def table(self) -> TableSpec | None:
        return row_table(self.package)

    @property
    def row_info(self) -> ModelInfo:
        """What it takes, whether it says or only has parameters."""
        if specs := self.specs:
            floats = [spec.dtype for spec in specs.values() if spec.dtype.startswith("float")]
            return ModelInfo(specs, tuple(specs), len(specs), max(floats, default=None))
        return ModelInfo() if self.package.preprocess else self.info


def opener(trust: bool = False) -> Opener:
    """It knows every kind of model, composed ones too."""
    from .files.kind import ComposedKind

    return Opener((*KINDS, ComposedKind()), trust)


def label(name: str) -> str:
    return f"member {name!r}"


def names_in(given: Sequence[str], info: ModelInfo) -> list[str]:
    """What a member calls the shared inputs, which are in the composed model's order."""
    if not info.input_names or (len(given) > 1 and len(info.input_names) == 1 and not info.inputs):
        return list(given)
    try:
        return match_names(given, info.input_names, info.required_inputs)
    except InputError:
        # (x, mask) and (ids, mask): the names that do match confirm the order.
        by_order = info.input_names[: len(given)]
        fits = len(by_order) == len(given) >= info.required_inputs
        if fits and all(a == b or a not in info.input_names for a, b in zip(given, by_order, strict=True)):
            return list(by_order)
        raise


def by_name(members: Any, kind: str) -> dict[str, Any]:
    """A list's members are called "0", "1", ..."""
    if isinstance(members, list | tuple):
        members = dict(enumerate(members))
    if not isinstance(members, Mapping):
        raise ConfigError(f"{kind} takes a list or dict of models, got {type(members).__name__}")
    if not members:
        raise ConfigError(f"{kind} needs at least one member, got none")
    for name in members:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise ConfigError(
                f"{kind}: a member's name must be a string or an integer, got {name!r}; in YAML, quote it"
            )
    named = {str(name): model for name, model in members.items()}
    if len(named) != len(members):
        raise ConfigError(f"{kind}: two members have the same name as text, in {list(members)}")
    return named


def open_members(members: Any, kind: str, trust: bool) -> list[Member]:
    return [Member.open(name, model, trust) for name, model in by_name(members, kind).items()]


def is_location(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def checked_weights(weights: Any, members: Sequence[Member], kind: str) -> list[float]:
    """One for each member, in their order."""
    names = [member.name for member in members]
    listed = [1.0] * len(names) if weights is None else weights
    if isinstance(weights, Mapping):
        named = {str(name): weight for name, weight in weights.items()}
        listed = [named[name] for name in names] if set(named) == set(names) else None
    if not isinstance(listed, list | tuple | np.ndarray) or len(listed) != len(names):
        raise ConfigError(f"{kind}: expected a weight for each of {names}, got {weights!r}")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in listed) or not any(
        listed
    ):
        raise ConfigError(f"{kind}: weights must be numbers, none negative and not all 0, got {weights!r}")
    return [float(weight) for weight in listed]


def checked_key(key: Any, kind: str) -> str:
    if not isinstance(key, str) or not key:
        raise ConfigError(f"{kind}: key must be the name of a column, got {key!r}")
    return key
