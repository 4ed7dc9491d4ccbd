"""Keeps this package's own frames out of what a user sees of an error or a warning.

Our errors say in their messages what is wrong, and dozens of our frames would bury that. The frames of the user's own
code stay, also in an error's causes. Any other exception may be a fault of ours, so it keeps its whole traceback.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from .errors import ScoringError

WHOLE_TRACEBACKS = "ZOO_SPARK_SERVING_TRACEBACKS"
"""If this environment variable is set, errors keep our frames."""

_PACKAGE = __name__.partition(".")[0]
_PLUMBING = (_PACKAGE, contextlib.__name__, functools.__name__)

P = ParamSpec("P")
T = TypeVar("T")


def with_short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that users call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (ScoringError, OSError) as error:
            if not os.environ.get(WHOLE_TRACEBACKS):
                _drop_our_frames(error)
            raise error

    return call


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Gives a warning that points to the user's line, however deep in this package it arose."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def _drop_our_frames(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _without_our_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        if not _is_ours(entry.tb_frame):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
