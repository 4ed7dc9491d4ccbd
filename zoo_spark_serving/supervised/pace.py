"""How long a call on many rows may take, when one row may take ``timeout``."""

from __future__ import annotations

from dataclasses import dataclass

from ..sandbox.stopwatch import TimeLimit
from .assignment import time_limit

_SLACK = 3
"""A healthy row may take this many times as long as those before it."""


@dataclass
class Pace:
    """It starts from the driver's timing of a few rows, which for a small model is far too slow."""

    timeout: float | None
    seconds: float
    rows: int = 1
    least_allowed: float = 0.0

    @property
    def limit(self) -> TimeLimit:
        return time_limit(self.timeout, self._allowed)

    def note(self, rows: int, seconds: float) -> None:
        self.rows, self.seconds = self.rows + rows, self.seconds + seconds

    def allow_more(self, row_seconds: float) -> None:
        """After a call overran whose rows have all been answered since, in ``row_seconds`` each."""
        self.least_allowed = max(2 * self._allowed, _SLACK * row_seconds)

    @property
    def _allowed(self) -> float:
        return max(self.least_allowed, _SLACK * self.seconds / self.rows)
