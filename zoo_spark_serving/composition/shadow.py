"""Trying a model on real rows without letting it answer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.errors import ConfigError, ModelError, describe
from ..models.base import SHADOW, Answer, Package, Placement
from ..models.loaded import Batch, LoadedModel
from ..models.outages import without_waiting
from .base import Composed, refuse_two_shadows
from .deferred import Sealed
from .member import Member
from .running import LoadedMember
from .shadow_answers import ShadowAnswers
from .signature import shared_info, with_routing


class Shadow(Composed):
    """A model that answers as one does, and records another's answer in the column ``shadow``.

    Args:
        main: The model that answers.
        shadow: The model on trial. Its results and errors stay in its ``struct<prediction, error>``.
        share_gpu: By default the shadow runs on the CPU, since one fault on a GPU can break every model
            there.
        trust: Let the members' files run code.
    """

    def __init__(self, main: Any, shadow: Any, *, share_gpu: bool = False, trust: bool = False) -> None:
        if not isinstance(share_gpu, bool):
            raise ConfigError(f"Shadow: share_gpu must be True or False, got {share_gpu!r}")
        both = [Member.open("main", main, trust), Member.open("shadow", shadow, trust)]
        refuse_two_shadows(both, own=True)
        self._main, self._shadow, self._share_gpu = both[0], Sealed(both[1]), share_gpu
        # Rows are read as if the shadow were not there.
        info = shared_info(both[:1])
        super().__init__(
            dataclasses.replace(with_routing(info, both), extras=(*both[0].info.extras, SHADOW)), both[:1]
        )
        if both[1].package.traits.costly and not self._traits.costly:
            raise ConfigError(
                "Shadow: the shadow is costly, so declare the main model costly too, with its output_type"
            )

    @classmethod
    def from_saved(cls, members: Any, **settings: Any) -> Shadow:
        return cls(members["main"], members["shadow"], **settings)

    def load(self, placement: Placement) -> LoadedModel:
        main, closers = LoadedMember(self._main, placement), contextlib.ExitStack()
        closers.callback(main.close)

        @functools.cache
        def shadow() -> LoadedMember | str:
            """The reason, if it does not load: trying again for every batch would hold up the main answer."""
            try:
                where = placement if self._share_gpu else Placement("cpu", placement.threads)
                return closers.enter_context(contextlib.closing(LoadedMember(self._shadow.open(), where)))
            except Exception as error:
                return f"the shadow could not be loaded: {describe(error)}"

        return self._loaded(functools.partial(self._predict, main, shadow), closers.close)

    def __repr__(self) -> str:
        return self._shown(["main", "shadow"])

    def _as_package(self) -> Package:
        return dataclasses.replace(super()._as_package(), version=self._main.package.version)

    def opened_members(self) -> list[Member]:
        return [self._main, self._shadow.open()]

    def _in_memory(self) -> list[Member]:
        return self.opened_members() if isinstance(self._shadow, Sealed) else [self._main]

    def _change_members(self, change: Callable[[Member], Member]) -> None:
        self._main = change(self._main)  # The shadow stays as it is, so that it can fail nothing.

    def settings(self) -> dict[str, Any]:
        return {"share_gpu": self._share_gpu}

    def _predict(self, main: LoadedMember, shadow: Callable[[], LoadedMember | str], batch: Batch) -> Answer:
        answer = main.answer(batch)
        if batch.is_dry_run:
            return answer

        def call(positions: np.ndarray) -> Any:
            if isinstance(loaded := shadow(), str):
                raise ModelError(loaded)
            return loaded.answer(batch[positions]).outputs

        with without_waiting():  # the shadow's outage must not hold up the main answer
            shadowed = ShadowAnswers.attempt(call, len(batch))
        return dataclasses.replace(answer, extras={**answer.extras, SHADOW.name: shadowed})
