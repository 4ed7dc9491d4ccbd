"""Several models that all score every row."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.columns.reading import group_equal
from ..core.errors import ConfigError, InputError, describe
from ..models.base import Answer
from ..models.blame import isolate
from ..models.loaded import Batch
from ..models.outputs import owned
from .answers import gather, named, require_agreement, take
from .base import OfOpenMembers, refuse_two_shadows
from .combiners import COMBINERS, combine
from .member import checked_weights, open_members
from .running import LoadedMember
from .signature import shared_info, with_routing


class Ensemble(OfOpenMembers):
    """A model that combines the outputs of several.

    Args:
        members: A list or dict of anything that ``Scorer`` takes, or of Scorers.
        combine: ``"mean"``, ``"median"``, ``"vote"``, or a function that gets the members' outputs for a
            batch, as a list or dict like ``members``. By default classifiers vote, and floats are averaged.
        weights: One for each member, for ``"mean"`` and ``"vote"``.
        quorum: A row on which members fail is answered by the others, if this many remain.
        trust: Let the members' files run code.
    """

    _only_routes = False
    _are_labels = False  # Pickles of earlier releases lack it.

    def __init__(
        self,
        members: Sequence[Any] | Mapping[str, Any],
        combine: str | Callable[[Any], Any] | None = None,
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        quorum: int | None = None,
        trust: bool = False,
    ) -> None:
        if not (combine is None or callable(combine)) and not (
            isinstance(combine, str) and combine in COMBINERS
        ):
            raise ConfigError(
                f"Ensemble: combine must be one of {list(COMBINERS)} or a function, got {combine!r}"
            )
        if weights is not None and combine not in (None, "mean", "vote"):
            raise ConfigError("Ensemble: weights go with combine='mean' or 'vote'")
        self._members = opened = open_members(members, "Ensemble", trust)
        self._weights = checked_weights(weights, opened, "Ensemble")
        if not all(self._weights):
            raise ConfigError("Ensemble: a member with weight 0 has no say; leave it out")
        if quorum is not None and (type(quorum) is not int or not 1 <= quorum <= len(opened)):
            raise ConfigError(f"Ensemble: quorum must be from 1 to {len(opened)}, got {quorum!r}")
        refuse_two_shadows(opened)
        self._are_labels = all(member.gives_labels for member in opened)
        combine = "vote" if combine is None and self._are_labels else combine
        self._combine, self._quorum, self._is_weighted = combine, quorum, weights is not None
        self._as_list = not isinstance(members, Mapping)
        info = dataclasses.replace(shared_info(opened), gives_labels=self._are_labels and combine == "vote")
        super().__init__(with_routing(info, opened), opened)

    def settings(self) -> dict[str, Any]:
        weights = self._weights if self._is_weighted else None
        return {"combine": self._combine, "weights": weights, "quorum": self._quorum}

    def _predict(self, members: list[LoadedMember], batch: Batch) -> Answer:
        # In the dry run all must answer, or a signature could be fixed that some member never accepts.
        if self._quorum is None or batch.is_dry_run:
            return self._combined(
                {member.name: member(batch) for member in members}, len(batch), batch.is_dry_run
            )
        return self._with_quorum(members, batch, self._quorum)

    def _with_quorum(self, members: list[LoadedMember], batch: Batch, quorum: int) -> Answer:
        errors: dict[int, list[str]] = {}
        masks, answers = zip(*(_where_it_can(member, batch, errors) for member in members), strict=True)
        for causes in errors.values():
            if (answered := len(members) - len(causes)) < quorum:
                raise InputError(
                    f"{answered} of {len(members)} members answered, and the quorum is {quorum}: {'; '.join(causes)}"
                )
        places, parts = [np.cumsum(mask) - 1 for mask in masks], []
        for rows in group_equal(np.stack(masks, axis=1)):
            present = {
                member.name: take(answer, place[rows])
                for member, mask, answer, place in zip(members, masks, answers, places, strict=True)
                if mask[rows[0]]
            }
            parts.append(("+".join(present), rows, self._combined(present, len(rows))))
        return gather(parts)

    def _combined(self, answers: dict[str, Answer], count: int, is_dry_run: bool = False) -> Answer:
        outputs = {name: answer.outputs for name, answer in answers.items()}
        if not callable(self._combine):
            require_agreement(list(outputs.items()), is_dry_run)
            weights = [
                w for member, w in zip(self._members, self._weights, strict=True) if member.name in answers
            ]
            result = combine(self._combine, list(outputs.values()), weights, self._are_labels)
        else:
            result = self._combine(list(outputs.values()) if self._as_list else outputs)
            result = owned(result, count, "what combine returned")
        # Where several members have the same extra, the first member's counts.
        extras = {
            name: extra for answer in reversed(answers.values()) for name, extra in answer.extras.items()
        }
        return Answer(result, self._who_answered(answers, count), extras)

    def _who_answered(self, answers: dict[str, Answer], count: int) -> np.ndarray | None:
        """Recorded where it can differ from row to row."""
        if self._quorum is None and all(answer.versions is None for answer in answers.values()):
            return None
        names: list[Any] = [named(name, answer, count).versions for name, answer in answers.items()]
        return functools.reduce(lambda joined, name: joined + "+" + name, names)


def _where_it_can(member: LoadedMember, batch: Batch, errors: dict[int, list[str]]) -> tuple[np.ndarray, Any]:
    """A mask of the instances that the member answered, and its answer for those."""
    answered, positions = np.ones(len(batch), bool), np.arange(len(batch))

    def failed(position: int, error: Exception) -> None:
        answered[position] = False
        errors.setdefault(position, []).append(describe(error))

    results = isolate(lambda span: member(batch[span]), len(positions), failed)
    parts = [(member.name, positions[span], answer) for span, answer in results]
    return answered, gather(parts) if parts else None
