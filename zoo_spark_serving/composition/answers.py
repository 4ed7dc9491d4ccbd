"""Putting the members' answers together, in the order of the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import InputError, ModelError
from ..models import outputs
from ..models.base import Answer
from .member import label
from .shadow_answers import ShadowAnswers

Part = tuple[str, np.ndarray, Answer]
"""A member's name, positions in the batch, and its answer for those."""


def take(answer: Answer, positions: np.ndarray) -> Answer:
    return answer.at(positions, outputs.take(answer.outputs, positions))


def named(name: str, answer: Answer, count: int) -> Answer:
    """Records who answered: ``name``, or ``name/inner`` where that model is a router itself."""
    versions = np.full(count, name, object) if answer.versions is None else f"{name}/" + answer.versions
    return Answer(answer.outputs, versions, answer.extras)


def require_agreement(named_outputs: Sequence[tuple[str, Any]], is_dry_run: bool, sizes: bool = True) -> None:
    """Past the dry run the members have agreed once, so it is these rows that make them differ."""
    if found := outputs.disagreement([(label(name), each) for name, each in named_outputs], sizes):
        raise (ModelError if is_dry_run else InputError)(f"the members' outputs disagree: {found}")


def gather(parts: Sequence[Part], is_dry_run: bool = False) -> Answer:
    """One answer, ordered by position. Parts that disagree raise, and bisection then keeps them apart."""
    if len(parts) == 1:
        return parts[0][2]
    require_agreement([(name, answer.outputs) for name, _, answer in parts], is_dry_run)
    answers = [answer for _, _, answer in parts]
    versions = None
    if answers[0].versions is not None:
        versions = np.concatenate([answer.versions for answer in answers])  # type: ignore[arg-type, misc]
    names = {name for answer in answers for name in answer.extras}
    extras = {
        name: _joined([(answer.extras.get(name), len(at)) for _, at, answer in parts]) for name in names
    }
    joined = Answer(outputs.concatenate([answer.outputs for answer in answers]), versions, extras)
    return take(joined, np.argsort(np.concatenate([positions for _, positions, _ in parts])))


def _joined(parts: list[tuple[Any, int]]) -> Any:
    """Joins one extra. Each part has a member's values, or None if it has none, and its number of instances."""
    some = next(extra for extra, _ in parts if extra is not None)
    if isinstance(some, ShadowAnswers):
        return ShadowAnswers.join([extra or ShadowAnswers.absent(count) for extra, count in parts])
    return pa.concat_arrays([extra or pa.nulls(count, some.type) for extra, count in parts])
