"""Marks where the user's code runs, so that a supervised process can time it. Elsewhere a mark does nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

Watch = Callable[[str, int], AbstractContextManager[None]]

UNTIMED = 0
"""In place of a number of rows, for loading and waiting, which are no row's time."""

_UNWATCHED = contextlib.nullcontext()
_watch: Watch | None = None


def doing(stage: str, rows: int) -> AbstractContextManager[None]:
    return _UNWATCHED if _watch is None else _watch(stage, rows)


def watch_with(watch: Watch) -> None:
    """For the rest of this process's life."""
    global _watch
    _watch = watch
