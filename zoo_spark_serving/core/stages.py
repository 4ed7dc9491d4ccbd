"""Marks around the user's code, which say what stage is running and on how many rows.

A sandbox process reads the marks, to time each call and to name the stage in which it crashed. In any other
process they do nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

StageTimer = Callable[[str, int], AbstractContextManager[None]]

UNTIMED = 0
"""Given as the number of rows for loading and waiting, whose time counts against no row."""

_NOT_TIMED = contextlib.nullcontext()
_timer: StageTimer | None = None


def doing(stage: str, rows: int) -> AbstractContextManager[None]:
    """Returns a context manager that marks its block as running ``stage`` on this many rows."""
    return _NOT_TIMED if _timer is None else _timer(stage, rows)


def watch_with(timer: StageTimer) -> None:
    """Sends every later mark in this process to ``timer``."""
    global _timer
    _timer = timer
