"""What a supervised process says in answer to a request."""

from __future__ import annotations

import builtins
import traceback
from dataclasses import dataclass
from typing import Any

from ..core import errors
from ..models.blame import is_out_of_memory
from ..models.outages import is_connection_failure
from ..sandbox.process import Verdict
from ..scoring.calls import PostprocessError


@dataclass(frozen=True)
class Portion:
    """Some of the answer. More follows."""

    value: Any


@dataclass(frozen=True)
class Done:
    value: Any = None


@dataclass(frozen=True)
class Need:
    """Asks for a parcel's content."""

    digest: str


@dataclass(frozen=True)
class Warned:
    text: str
    category: type[Warning]

    @classmethod
    def of(cls, message: object, category: type[Warning]) -> Warned:
        return cls(
            errors.redacted(str(message)), next(kind for kind in category.__mro__ if _is_built_in(kind))
        )


@dataclass(frozen=True)
class Died:
    """The shared process behind this one ended, while it worked for this one alone."""

    verdict: Verdict


@dataclass(frozen=True)
class Raised:
    """An exception as text. The user's own classes stay in the supervised process."""

    name: str
    kind: type[Exception]
    """What it is treated as."""
    text: str
    trace: str
    could_not_connect: bool

    @classmethod
    def of(cls, error: Exception) -> Raised:
        text, trace = errors.redacted(str(error)), errors.redacted("".join(traceback.format_exception(error)))
        return cls(type(error).__name__, _kind_of(error), text, trace, is_connection_failure(error))

    def rebuilt(self) -> Exception:
        is_exact = self.name == self.kind.__name__
        error = (self.kind if is_exact else type(self.name, (self.kind,), {}))(self.text)
        cause = ConnectionError if self.could_not_connect else Exception
        error.__cause__ = cause(f"in the supervised process:\n{self.trace}")
        return error


def _kind_of(error: Exception) -> type[Exception]:
    if isinstance(error, errors.ScoringError):
        ours = (kind for kind in type(error).__mro__ if vars(errors).get(kind.__name__) is kind)
        return PostprocessError if isinstance(error, PostprocessError) else next(ours)
    if is_out_of_memory(error):
        return MemoryError
    return ImportError if isinstance(error, ImportError) else Exception


def _is_built_in(kind: type) -> bool:
    return getattr(builtins, kind.__name__, None) is kind
