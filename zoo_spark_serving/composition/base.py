"""What every composed model shares."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..core.names import Order
from ..engines.base import Choice, Trials
from ..models.base import SHADOW, Answer, ModelInfo, Package, Placement, Traits, uses_gpu
from ..models.loaded import Batch, LoadedModel
from ..models.outputs import disagreement
from ..processing.saving import is_built_in
from ..processing.steps import parts_of
from .answers import gather, named, require_agreement, take
from .engines import Choose, MemberEngines
from .member import Member, label
from .running import LoadedMember, in_order
from .signature import shared_name_orders


class Composed(abc.ABC):
    """A recipe made of members. ``known`` are those that the driver has opened and that must succeed."""

    _name_orders: tuple[Order, ...] = ()  # Pickles of earlier releases may lack these.
    _traits = Traits()
    _output_type: str | None = None
    _only_routes = True
    """Its answer for a row is one member's, and so of that member's type."""

    def __init__(self, info: ModelInfo, known: Sequence[Member]) -> None:
        packages = [member.package for member in known]
        formats = [package.format for package in packages if package.format != "auto"]
        self._info = info
        self._format = formats[0] if formats and all(each == formats[0] for each in formats) else "auto"
        self._samples = [sample for package in packages for sample in package.samples][:8]
        self._name_orders = shared_name_orders(known)
        self._traits = Traits.of_all([package.traits for package in packages])
        types = {package.output_type for package in packages}
        self._output_type = (
            types.pop() if self._traits.costly and len(types) == 1 and self._only_routes else None
        )
        self._splits: list[tuple[str | None, str]] = [
            split for package in packages for split in getattr(package.recipe, "_splits", ())
        ]

    @property
    def holds_live_code(self) -> bool:
        packages = [member.package for member in self._in_memory()]
        steps = (
            step for each in packages for step in (*parts_of(each.preprocess), *parts_of(each.postprocess))
        )
        return (
            any(getattr(package.recipe, "holds_live_code", False) for package in packages)
            or not all(map(is_built_in, steps))
            or any(map(callable, self.settings().values()))
        )

    @property
    def uses_gpu(self) -> bool:
        """Members that are opened on the workers are taken to be like those that the driver knows."""
        return any([uses_gpu(member.package.recipe) for member in self._in_memory()] or [True])

    def _version_parts(self) -> dict[str, Any]:
        changes_no_answer = ("_samples", "_max_loaded", "_tried", "_share_gpu", "_traits", "_output_type")
        return {name: part for name, part in vars(self).items() if name not in changes_no_answer}

    def _in_memory(self) -> Iterable[Member]:
        return self.opened_members()

    def describe(self) -> ModelInfo:
        return self._info

    @abc.abstractmethod
    def load(self, placement: Placement) -> LoadedModel: ...

    def with_engines(self, choose: Choose, make_trials: Callable[[], Trials]) -> Choice | None:
        """A copy whose members run on the engines that ``choose`` gives them. None if it has no torch member."""
        changed, engines = copy.copy(self), MemberEngines(choose, make_trials)
        changed._change_members(engines)
        return engines.choice(changed)

    def plain_route(self, copied: bool) -> Composed | None:
        """As a ``Recipe``'s. None where no member is a copy of the user's object."""
        changed, found = copy.copy(self), []

        def with_own_object(member: Member) -> Member:
            recipe: Any = member.package.recipe
            found.append(own := recipe.plain_route(copied) if hasattr(recipe, "plain_route") else None)
            return replace(member, package=replace(member.package, recipe=own or recipe))

        changed._change_members(with_own_object)
        return changed if any(found) else None

    @abc.abstractmethod
    def _change_members(self, change: Callable[[Member], Member]) -> None: ...

    @classmethod
    def from_saved(cls: Any, members: Any, **settings: Any) -> Composed:
        """The reverse of ``opened_members`` and ``settings``."""
        return cls(members, **settings)

    def _loaded(self, predict: Callable[[Batch], Answer], on_close: Callable[[], Any]) -> LoadedModel:
        return LoadedModel(
            lambda batch: predict(batch.with_tensors(in_order(batch.tensors, self._info))), on_close
        )

    @abc.abstractmethod
    def opened_members(self) -> Iterable[Member]: ...

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, other than the members."""

    def _as_package(self) -> Package:
        return Package(
            self,
            format=self._format,
            samples=self._samples,
            name_orders=self._name_orders,
            output_type=self._output_type,
            traits=self._traits,
        )

    def _shown(self, names: Iterable[str]) -> str:
        listed = list(names)
        members = listed if len(listed) <= 8 else f"<{len(listed):,} members>"
        settings = (f", {name}={value!r}" for name, value in self.settings().items() if value is not None)
        return f"{type(self).__name__}({members}{''.join(settings)})"


class OfOpenMembers(Composed):
    """Its members are all opened on the driver, and all loaded together."""

    _members: list[Member]

    def load(self, placement: Placement) -> LoadedModel:
        members = [LoadedMember(member, placement) for member in self._members]
        return self._loaded(
            functools.partial(self._predict, members), lambda: [each.close() for each in members]
        )

    def __repr__(self) -> str:
        return self._shown(member.name for member in self._members)

    def opened_members(self) -> list[Member]:
        return self._members

    def _change_members(self, change: Callable[[Member], Member]) -> None:
        self._members = list(map(change, self._members))

    @abc.abstractmethod
    def _predict(self, members: list[LoadedMember], batch: Batch) -> Answer: ...


def try_branches(members: Iterable[LoadedMember], batch: Batch, sizes: bool = True) -> Answer:
    """A router's dry run. The answer is the first member's, in types wide enough for all of them."""
    count = len(batch)
    answers = {member.name: named(member.name, member(batch), count) for member in members}
    require_agreement([(name, answer.outputs) for name, answer in answers.items()], True, sizes)
    parts = [
        (name, np.arange(count) + at * count, answer) for at, (name, answer) in enumerate(answers.items())
    ]
    first = parts[0][2].outputs
    alike = [part for part in parts if not disagreement([("", first), ("", part[2].outputs)])]
    return take(gather(alike, is_dry_run=True), np.arange(count))


def refuse_two_shadows(members: Iterable[Member], own: bool = False) -> None:
    shadowed = [label(member.name) for member in members if SHADOW in member.info.extras]
    if len(shadowed) + own > 1:
        raise ConfigError(f"a row can have one shadow, but there is another in {shadowed[-1]}")
