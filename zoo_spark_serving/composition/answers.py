"""Putting the members' answers together, in the order of the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ..core.errors import InputError, ModelError
from ..models import outputs
from ..models.base import Versioned
from ..scoring.calls import with_outputs
from .member import label
from .shadow_answers import ShadowAnswers

Part = tuple[str, np.ndarray, Versioned]
"""A member's name, positions in the batch, and its answer for those."""


def take(answer: Versioned, positions: np.ndarray) -> Versioned:
    return with_outputs(answer, outputs.take(answer.outputs, positions), positions)


def named(name: str, answer: Versioned, count: int) -> Versioned:
    """Records who answered: ``name``, or ``name/inner`` where that model is a router itself."""
    versions = np.full(count, name, object) if answer.versions is None else f"{name}/" + answer.versions
    return Versioned(answer.outputs, versions, answer.shadow)


def require_agreement(named_outputs: Sequence[tuple[str, Any]], is_dry_run: bool, sizes: bool = True) -> None:
    """Past the dry run the members have agreed once, so it is these rows that make them differ."""
    if found := outputs.disagreement([(label(name), each) for name, each in named_outputs], sizes):
        raise (ModelError if is_dry_run else InputError)(f"the members' outputs disagree: {found}")


def gather(parts: Sequence[Part], is_dry_run: bool = False) -> Versioned:
    """One answer, ordered by position. Parts that disagree raise, and bisection then keeps them apart."""
    if len(parts) == 1:
        return parts[0][2]
    require_agreement([(name, answer.outputs) for name, _, answer in parts], is_dry_run)
    answers = [answer for _, _, answer in parts]
    versions = shadow = None
    if answers[0].versions is not None:
        versions = np.concatenate([answer.versions for answer in answers])  # type: ignore[arg-type, misc]
    if any(answer.shadow is not None for answer in answers):
        shadows = [answer.shadow or ShadowAnswers.absent(len(at)) for _, at, answer in parts]
        shadow = ShadowAnswers.join(cast(list[ShadowAnswers], shadows))
    joined = Versioned(outputs.concatenate([answer.outputs for answer in answers]), versions, shadow)
    return take(joined, np.argsort(np.concatenate([positions for _, positions, _ in parts])))
