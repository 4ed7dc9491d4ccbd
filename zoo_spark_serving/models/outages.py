"""Recognising failures that may pass, such as a service that is down, and waiting for them to end."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..core.errors import OutageError, Retryable, describe
from ..core.stages import UNTIMED, doing

log = logging.getLogger("zoo_spark_serving")

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16)
"""The seconds to wait before each new try."""
_RATE_LIMIT_RETRIES = 3
"""HTTP 429 gets only a few tries, since it may come from a host that one row names and that never relents."""

# These are matched by class name, since requests, urllib3, httpx, redis and botocore each define their own.
_CONNECTION_FAILURES = {
    "ConnectionError", "TimeoutError", "gaierror", "Timeout", "NewConnectionError", "ProtocolError",
    "NetworkError", "TimeoutException", "RemoteProtocolError", "APIConnectionError",
}  # fmt: skip
_TOO_MANY_REQUESTS = 429
_UNAVAILABLE = (_TOO_MANY_REQUESTS, 502, 503, 504)
_DEEPEST_CAUSE = 16

_may_wait = contextvars.ContextVar("may_wait", default=True)


def is_connection_failure(error: BaseException) -> bool:
    """Such an error may be an outage, or come from a row that names a dead host. Only other rows can tell."""
    return not isinstance(error, Retryable) and any(
        _status_of(cause) in _UNAVAILABLE
        or any(k.__name__ in _CONNECTION_FAILURES for k in type(cause).__mro__)
        for cause in _causes(error)
    )


def patiently(call: Callable[[], T]) -> T:
    """Calls again after each ``Retryable``, and raises ``OutageError`` once the delays are used up.

    A rate limit is waited out too, since halving the batch to look for a bad row would send yet more requests.
    """
    outages = rate_limits = 0
    while True:
        try:
            return call()
        except Exception as error:
            retryable = next((each for each in _causes(error) if isinstance(each, Retryable)), None)
            if not _may_wait.get() or isinstance(retryable, OutageError):
                raise
            if retryable is None:
                if rate_limits == _RATE_LIMIT_RETRIES or _TOO_MANY_REQUESTS not in map(
                    _status_of, _causes(error)
                ):
                    raise
                seconds, rate_limits = RETRY_DELAYS[rate_limits], rate_limits + 1
            elif outages < len(RETRY_DELAYS):
                seconds, outages, rate_limits = RETRY_DELAYS[outages], outages + 1, 0
            else:
                raise OutageError(
                    f"still failing after {outages + 1} tries in {sum(RETRY_DELAYS):g} s, and no row is to blame: "
                    f"{describe(retryable)}"
                ) from retryable
            _wait(seconds, retryable or error)


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Inside this block, ``patiently`` calls only once."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


@contextlib.contextmanager
def suppress_refusals() -> Iterator[None]:
    """For a trial call that the model may refuse. An outage says nothing about the model, so it is still raised."""
    try:
        yield
    except OutageError:
        raise
    except Exception:
        pass


def _wait(seconds: float, error: BaseException) -> None:
    log.warning("trying again in %g s: %s", seconds, describe(error))
    with doing("waiting", UNTIMED):
        time.sleep(seconds)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it. Our own errors name the stage, and keep the user's as their cause."""
    for _ in range(_DEEPEST_CAUSE):
        if error is None:
            return
        yield error
        reason = getattr(error, "reason", None)  # urllib keeps the cause here.
        error = error.__cause__ or (reason if isinstance(reason, BaseException) else None)


def _status_of(error: BaseException) -> object:
    if type(error).__module__ == "urllib.error":
        return getattr(error, "code", None)
    return getattr(getattr(error, "response", None), "status_code", None)
