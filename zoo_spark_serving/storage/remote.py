"""From a URI to its filesystem, and errors that give no password away."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..core.errors import ConfigError, ScoringError, describe
from .base import RemoteLocation
from .hadoop import HadoopLocation

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def scheme_of(uri: object) -> str | None:
    """In lower case. A Windows drive is none."""
    found = _SCHEME.match(uri) if isinstance(uri, str) else None
    return found[1].lower() if found else None


def location_of(uri: str) -> RemoteLocation:
    uri = uri.rstrip("/")
    if (session := _session_with_jvm()) is not None:
        return HadoopLocation(session, uri)
    from .arrow import ArrowLocation

    try:
        return ArrowLocation.of(uri)
    except (OSError, ValueError) as error:
        raise OSError(f"{error}. Start the SparkSession first to use Spark's own filesystems") from None


def _session_with_jvm() -> Any:
    """Whoever has a session has imported pyspark, and nobody else should pay for it."""
    sessions = getattr(sys.modules.get("pyspark.sql"), "SparkSession", None)
    # The active session is per thread, and a stream looks for new versions on another one.
    session = sessions and (sessions.getActiveSession() or sessions._instantiatedSession)
    return session if "_jsparkSession" in getattr(session, "__dict__", ()) else None


@contextlib.contextmanager
def explained(verb: str, uri: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """A filesystem's failure as one line."""
    try:
        yield
    except ScoringError:
        raise
    except caught as error:
        cause = getattr(error, "java_exception", None)  # Its own text is a whole Java stack trace.
        reason = describe(ScoringError(cause.toString()) if cause is not None else error)
        raise ConfigError(f"cannot {verb} {without_secrets(uri)}: {without_secrets(reason)}") from None


def without_secrets(text: str) -> str:
    """Without the password or signed query that a URI can carry."""
    return re.sub(r"(:/\S*?)\?\S+", r"\1?...", re.sub(r"(?<=://)[^\s/@:]+:[^\s@]+@", "...@", text))
