"""Failures that are no row's fault and may pass: telling them, and waiting them out."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import tenacity

from ..core.errors import OutageError, Retryable, describe
from .activity import UNTIMED, doing

log = logging.getLogger("zoo_spark_serving")

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16)
"""Seconds before each new try."""

# By name, since requests, urllib3, httpx, redis and botocore each have their own, apart from Python's.
_CONNECTION_FAILURES = {
    "ConnectionError", "TimeoutError", "gaierror", "Timeout", "NewConnectionError", "ProtocolError",
    "NetworkError", "TimeoutException", "RemoteProtocolError", "APIConnectionError",
}  # fmt: skip
_TOO_MANY_REQUESTS = 429
_UNAVAILABLE = (_TOO_MANY_REQUESTS, 502, 503, 504)
_DEEPEST_CAUSE = 16

_may_wait = contextvars.ContextVar("may_wait", default=True)


def is_connection_failure(error: BaseException) -> bool:
    """It may be an outage, or a row that names a dead host: only other rows can tell."""
    return not isinstance(error, Retryable) and any(map(_is_about_a_connection, _chain(error)))


def patiently(call: Callable[[], T]) -> T:
    """Tries again for as long as the call raises ``Retryable``, and in the end raises ``OutageError``."""
    try:
        return _within_rate_limit(call)
    except Exception as error:
        if not (_retryable_in(error) and _may_wait.get()):
            raise
        _wait(RETRY_DELAYS[0], error)
    return _retrying()(
        _within_rate_limit, call
    )  # Only now, since setting that up costs more than decoding a row.


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


@contextlib.contextmanager
def suppress_refusals() -> Iterator[None]:
    """For a trial that the model may refuse. An outage says nothing about the model, and so gets through."""
    try:
        yield
    except OutageError:
        raise
    except Exception:
        pass


def _within_rate_limit(call: Callable[[], T]) -> T:
    """Looking for a bad row would send yet more requests. Few waits, since a row's own host may never relent."""
    for seconds in RETRY_DELAYS[:3]:
        try:
            return call()
        except Exception as error:
            is_limited = _TOO_MANY_REQUESTS in map(_status_of, _chain(error)) and not _retryable_in(error)
            if not (is_limited and _may_wait.get()) or isinstance(error, OutageError):
                raise
            _wait(seconds, error)
    return call()


def _retrying() -> tenacity.Retrying:
    def wait(state: tenacity.RetryCallState) -> None:
        _wait(RETRY_DELAYS[state.attempt_number], _error_of(state))

    def give_up(state: tenacity.RetryCallState) -> None:
        cause = _retryable_in(_error_of(state))
        assert cause is not None
        tries = f"{len(RETRY_DELAYS) + 1} tries in {sum(RETRY_DELAYS):g} s"
        raise OutageError(
            f"still failing after {tries}, and no row is to blame: {describe(cause)}"
        ) from cause

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _retryable_in(error) is not None),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS)),
        before_sleep=wait,
        retry_error_callback=give_up,
    )


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _wait(seconds: float, error: BaseException) -> None:
    log.warning("trying again in %g s: %s", seconds, describe(_retryable_in(error) or error))
    with doing("waiting", UNTIMED):
        time.sleep(seconds)


def _retryable_in(error: BaseException) -> BaseException | None:
    """Our own errors name the stage, and keep the user's as their cause."""
    found = next((each for each in _chain(error) if isinstance(each, Retryable)), None)
    return None if isinstance(found, OutageError) else found


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_DEEPEST_CAUSE):
        if error is None:
            return
        yield error
        reason = getattr(error, "reason", None)  # where urllib keeps the cause
        error = error.__cause__ or (reason if isinstance(reason, BaseException) else None)


def _status_of(error: BaseException) -> object:
    response = getattr(error, "response", None)
    is_urllibs = type(error).__module__ == "urllib.error"
    return getattr(error, "code", None) if is_urllibs else getattr(response, "status_code", None)


def _is_about_a_connection(error: BaseException) -> bool:
    return _status_of(error) in _UNAVAILABLE or any(
        kind.__name__ in _CONNECTION_FAILURES for kind in type(error).__mro__
    )
