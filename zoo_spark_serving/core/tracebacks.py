"""Keeps this package's own frames out of what a user sees of an error or a warning.

Our errors say in their messages what is wrong, and dozens of our frames would bury that. The frames of the user's own
code stay, also in an error's causes. Any other exception may be a fault of ours, so it keeps its whole traceback.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Collection
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

from .errors import ConfigError, ScoringError, did_you_mean

WHOLE_TRACEBACKS = "ZOO_SPARK_SERVING_TRACEBACKS"
"""If this environment variable is set, errors keep our frames."""

_PACKAGE = __name__.partition(".")[0]
_PLUMBING = (_PACKAGE, contextlib.__name__, functools.__name__)
_OWNERS = {
    "Model": "zs.Scorer(zs.Model(model, {}))",
    "Scorer": "zs.Scorer(model, {})",
    "Endpoint": "zs.Endpoint(url, {})",
    "Scorer.transform": "scorer.transform(df, {})",
    "Scorer.run": "scorer.run(df, {})",
    "streaming.serve": "serve(model, source, sink, {})",
    "streaming.KafkaSource": "KafkaSource(servers, {})",
    "streaming.KafkaSink": "KafkaSink(servers, {})",
}
"""The public calls among which users mix up options, and how each is written."""

P = ParamSpec("P")
T = TypeVar("T")


def public_call(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that users call. It shortens tracebacks, and gives advice on an unknown option."""
    known = inspect.signature(function).parameters
    takes_a_model = function.__name__ == "__init__"  # These are Scorer, Model and Endpoint.

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            if unknown := [name for name in kwargs if name not in known]:
                raise ConfigError(_advice_on(unknown[0], known.keys() - {"self"}, takes_a_model))
            return function(*args, **kwargs)
        except (ScoringError, OSError) as error:
            shorten_traceback(error)
            raise error

    return call


def public_class(kind: type[T]) -> type[T]:
    """Does the same for the constructor of a dataclass."""
    kind.__init__ = public_call(kind.__init__)  # type: ignore[method-assign]
    return kind


def _advice_on(option: str, known: Collection[str], takes_a_model: bool) -> str:
    for owner, example in _OWNERS.items():
        with contextlib.suppress(ImportError):  # The streaming calls need pyspark.
            call: Any = functools.reduce(getattr, owner.split("."), sys.modules[_PACKAGE])
            if option in inspect.signature(call).parameters:
                return f"{option}= does not go here, but in {example.format(f'{option}=...')}"
    advice = f"there is no option {option}= here; {did_you_mean(option, sorted(known))}"
    if takes_a_model:
        advice += f"\nIf the model itself takes it, write zs.Model(model, params={{{option!r}: ...}})"
    return advice


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Gives a warning that points to the user's line, however deep in this package it arose."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def wants_whole_tracebacks() -> bool:
    return bool(os.environ.get(WHOLE_TRACEBACKS))


def shorten_traceback(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen and not wants_whole_tracebacks():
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
