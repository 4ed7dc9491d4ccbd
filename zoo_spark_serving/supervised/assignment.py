"""All that a supervised process needs in order to score."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..models.base import Placement
from ..sandbox.process import Home
from ..sandbox.stopwatch import TimeLimit
from ..scoring.plan import Plan
from ..scoring.shipped import ShippedModel
from .surroundings import Surroundings

_WARM_UP_SECONDS = 60


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    cargo: ShippedModel
    placement: Placement
    surroundings: Surroundings
    home: Home
    share: str | None = None
    """The name of the process that runs the model for every task of the executor."""

    @property
    def warm_up_limit(self) -> TimeLimit:
        """A first call may compile, or load what the model put off."""
        return time_limit(self.plan.settings.timeout, math.inf, _WARM_UP_SECONDS)


def time_limit(timeout: float | None, row_seconds: float, grace: float = 0) -> TimeLimit:
    """For a call: one row may take all of ``timeout``, while the others take ``row_seconds`` each."""
    return (
        TimeLimit()
        if timeout is None
        else TimeLimit(float(timeout) + grace, min(row_seconds, float(timeout)))
    )
