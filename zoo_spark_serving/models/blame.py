"""What an exception from the user's code costs: one row, a wait, or the job.

An exception usually costs one row, which ``isolate`` finds by halving the batch. It costs the job if it shows that
the machine or the set-up is at fault, which ``raise_if_fatal`` tests.

A temporary failure, such as a service that is down, is waited out by ``patiently``.

Two kinds of exception could be either the row's or the machine's: a failed connection, and an
error that mentions a GPU. ``scoring/known_good.py`` settles those by trying a row that is known to work.
"""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import email.utils
import errno
import logging
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..core import tally
from ..core.columns.table import Table
from ..core.errors import (
    ContractError,
    InputError,
    ModelError,
    OutageError,
    Retryable,
    SpoiltProcessError,
    describe,
)
from ..core.stages import UNTIMED, doing
from ..core.tensors import Tensors

log = logging.getLogger("zoo_spark_serving")

T = TypeVar("T")

# torch and ONNX Runtime raise a plain RuntimeError for these failures, so only their words tell them apart.
_OUT_OF_MEMORY = (
    "out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc", "_status_alloc_failed",
)  # fmt: skip
_BROKEN_GPU = (
    "cuda error", "cuda failure", "cudnn error", "cudnn failure", "cublas failure", "device-side assert",
)  # fmt: skip

_uses_a_gpu = False


def note_use_of_a_gpu() -> None:
    """Until this is called, an error that mentions CUDA is treated like any other in this process."""
    global _uses_a_gpu
    _uses_a_gpu = True


def raise_if_fatal(error: Exception, is_dry_run: bool = False) -> None:
    """Raises if no row can be to blame for ``error``, so that it must fail the job or be tried again."""
    if isinstance(error, ModelError) and (is_dry_run or not isinstance(error, ContractError)):
        raise error
    if isinstance(error, Retryable):
        raise error
    if isinstance(error, ImportError):
        raise ModelError(f"the model needs a package that is missing here: {describe(error)}") from error
    # A function may have chosen a GPU for itself, which only torch then knows of.
    torch = sys.modules.get("torch")
    if mentions_a_broken_gpu(error) and (_uses_a_gpu or (torch and torch.cuda.is_initialized())):
        # Every later call would fail too, and good rows would take the blame.
        raise broken_gpu(error) from error


def is_out_of_memory(error: BaseException) -> bool:
    return _is_memory_error(error) or _engine_says(error, _OUT_OF_MEMORY)


def mentions_a_broken_gpu(error: BaseException) -> bool:
    return _engine_says(error, _BROKEN_GPU) and not is_out_of_memory(error)


def broken_gpu(error: BaseException) -> SpoiltProcessError:
    return SpoiltProcessError(f"the GPU cannot be used any more: {describe(error)}")


@contextlib.contextmanager
def blaming_content(batch: Tensors) -> Iterator[None]:
    """Raises an ``InputError`` for an error that looks like the machine's, but that a row's content has caused."""
    try:
        yield
    except Retryable:
        raise
    except Exception as error:
        if _quotes_a_row(error, batch) or _asks_for_more_than_all_memory(error):
            raise InputError(describe(error)) from error
        raise


def isolate(
    call: Callable[[slice], T],
    count: int,
    on_failure: Callable[[int, Exception], None],
    on_out_of_memory: Callable[[int], None] = lambda size: None,
    times: int = 1,
) -> Iterator[tuple[slice, T]]:
    """Yields the results of ``call`` for spans that cover ``range(count)``, and reports the positions that fail.

    A span on which the call raises is halved, until single positions are left. Each position stands for ``times``
    equal instances, and a text that is cut counts that often.
    """

    def keep(counts: Counter[str]) -> None:
        tally.count({name: number * (times if name == "cut_texts" else 1) for name, number in counts.items()})

    pending = [slice(0, count)] if count else []
    while pending:
        span = pending.pop()
        size = span.stop - span.start
        try:
            with tally.counting(Counter()) as counts:
                result = call(span)
        except Exception as error:
            raise_if_fatal(error)
            if is_out_of_memory(error):
                if size == 1:
                    raise SpoiltProcessError(f"out of memory at batch size 1: {describe(error)}") from error
                on_out_of_memory(size)
            if size > 1:
                middle = span.start + size // 2
                pending += [slice(middle, span.stop), slice(span.start, middle)]
            else:  # Only a span's last try is counted, or halving would count its rows again and again.
                keep(counts)
                for position in range(span.start, span.stop):
                    on_failure(position, error)
        else:
            keep(counts)
            yield span, result


def _is_memory_error(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _engine_says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    from_engine = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return from_engine and any(words in str(error).lower() for words in phrases)


def _quotes_a_row(error: Exception, batch: Tensors) -> bool:
    """Whether the words that make the error look fatal, such as "out of memory", come from a row's own text."""
    said = [words for words in (*_OUT_OF_MEMORY, *_BROKEN_GPU) if words in str(error).lower()]
    if not said or _is_memory_error(error) or isinstance(error, ImportError):
        return False
    tensors: list[Any] = list(batch.values())
    texts: list[Any] = [t.flat for t in tensors if isinstance(t, np.ndarray) and t.dtype == object]
    texts += [table.to_pylist() for table in tensors if isinstance(table, Table)]
    return any(words in str(text).lower() for flat in texts for text in flat for words in said)


def _asks_for_more_than_all_memory(error: Exception) -> bool:
    """Whether the failed allocation exceeds the machine's memory. If so, the model has used a row's value as a size."""
    if not is_out_of_memory(error) or not hasattr(os, "sysconf"):
        return False
    if hasattr(error, "shape") and hasattr(
        error, "dtype"
    ):  # NumPy's error has the array that it was asked for.
        wanted = math.prod(error.shape) * error.dtype.itemsize
    else:
        found = re.search(r"tried to allocate (\d+) bytes", str(error))  # These are torch's words on a CPU.
        wanted = int(found[1]) if found else 0
    return bool(wanted > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


# Temporary failures

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16)
"""The seconds to wait before each new try, unless the service asks for more."""
_LONGEST_OUTAGE = 600
"""``Retry-After`` lengthens the waits for one outage until they come to this many seconds."""
_RATE_LIMIT_RETRIES = 3
"""A rate limit gets only a few tries, since it may come from a host that one row names and that never relents."""

# These are matched by class name, since every client library defines its own.
_CONNECTION_FAILURES = {
    "ConnectionError", "TimeoutError", "gaierror", "Timeout", "NewConnectionError", "ProtocolError", "ProxyError",
    "NetworkError", "TimeoutException", "RemoteProtocolError", "APIConnectionError", "ClientConnectionError",
    "ClientPayloadError", "ConnectionClosedError", "ResponseStreamingError", "IncompleteRead", "IncompleteReadError",
}  # fmt: skip
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_TOO_LARGE, _TOO_MANY_REQUESTS = 413, 429
_UNAVAILABLE = (408, _TOO_MANY_REQUESTS, 502, 503, 504)
# AWS sends most of these with the status 400.
_AWS_THROTTLING = re.compile(
    "throttl|slowdown|toomanyrequests|throughputexceeded|^(request|bandwidth)?limitexceeded(exception)?$"
    "|priorrequestnotcomplete|transactioninprogress",
    re.IGNORECASE,
)
# These are the equivalents that google/rpc/code.proto gives.
_GRPC_STATUSES = {
    "INVALID_ARGUMENT": 400, "FAILED_PRECONDITION": 400, "OUT_OF_RANGE": 400, "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403, "NOT_FOUND": 404, "ALREADY_EXISTS": 409, "ABORTED": 409, "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499, "UNKNOWN": 500, "INTERNAL": 500, "DATA_LOSS": 500, "UNIMPLEMENTED": 501, "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}  # fmt: skip
_DEEPEST_CAUSE = 16

_may_wait = contextvars.ContextVar("may_wait", default=True)


class _Patience:
    """The seconds that this process may still spend on rate limits that could be one row's own.

    Waits that end in failure use them up, and waits that end in success give them back. They also grow back at a
    tenth of the clock's pace, so that a host which never relents takes a small share of the job's time.
    """

    _MOST, _GROWTH = 180.0, 0.1

    def __init__(self) -> None:
        self._seconds, self._since = self._MOST, time.monotonic()

    def left(self) -> float:
        return min(self._MOST, self._seconds + self._GROWTH * (time.monotonic() - self._since))

    def add(self, seconds: float) -> None:
        self._seconds, self._since = self.left() + seconds, time.monotonic()


_patience = _Patience()


def is_connection_failure(error: BaseException) -> bool:
    """Whether the error comes from a failed connection, or from a service that is busy or unavailable.

    Such an error may be an outage, or come from a row that names a dead host. Only other rows can tell.
    """
    return not isinstance(error, Retryable) and any(
        _own_status(cause) in _UNAVAILABLE
        or (isinstance(cause, OSError) and cause.errno in _NO_ROUTE)
        or not _CONNECTION_FAILURES.isdisjoint(_class_names(cause))
        for cause in _causes(error)
    )


def status_of(error: BaseException) -> int | None:
    """The HTTP status of the error or its causes. gRPC's codes and AWS's throttling get their nearest equivalent."""
    return next(filter(None, map(_own_status, _causes(error))), None)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask us to wait, or None. A date that has passed gives 0."""
    values = {str(name).lower(): value for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("grpc-retry-pushback-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if 0 <= (seconds := float(values[name]) / per_second) < math.inf:
                return seconds
    with contextlib.suppress(Exception):  # What the parser raises for junk differs between Python's releases.
        date = email.utils.parsedate_to_datetime(values["retry-after"])
        return max(0.0, date.replace(tzinfo=date.tzinfo or datetime.timezone.utc).timestamp() - time.time())
    return None


def retry_after_of(error: BaseException) -> float | None:
    """The seconds that the reply behind the error or its causes asks us to wait, or None."""
    asked = (retry_after(_own_headers(cause)) for cause in _causes(error))
    return next((seconds for seconds in asked if seconds is not None), None)


def patiently(call: Callable[[], T]) -> T:
    """Calls again after each ``Retryable``, and raises ``OutageError`` once the delays are used up.

    A rate limit is waited out too, since halving the batch to look for a bad row would send yet more requests.
    Either wait lasts at least as long as ``Retry-After`` asks, within ``_LONGEST_OUTAGE`` and ``_Patience``.
    """
    outages: list[float] = []
    rate_limits: list[float] = []
    while True:
        try:
            result = call()
        except Exception as error:
            retryable = next((each for each in _causes(error) if isinstance(each, Retryable)), None)
            if not _may_wait.get() or isinstance(retryable, OutageError):
                raise
            if retryable is not None:
                outages.append(seconds := _outage_delay(retryable, outages))
                rate_limits.clear()
            elif seconds := _rate_limit_delay(error, rate_limits):
                rate_limits.append(seconds)
            else:
                raise
            _wait(seconds, retryable or error)
        else:
            if outages or rate_limits:
                _patience.add(sum(outages) + sum(rate_limits))
            return result


def may_wait() -> bool:
    return _may_wait.get()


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
    """Ignores an error from a trial call, which the model may refuse.

    An outage says nothing about the model, so it is still raised.
    """
    try:
        yield
    except OutageError:
        raise
    except Exception:
        pass


def _outage_delay(error: Retryable, waited: list[float]) -> float:
    if len(waited) == len(RETRY_DELAYS):
        raise OutageError(
            f"still failing after {len(waited) + 1} tries in {sum(waited):g} s, and no row is to blame: "
            f"{describe(error)}"
        ) from error
    return max(RETRY_DELAYS[len(waited)], min(retry_after_of(error) or 0, _LONGEST_OUTAGE - sum(waited)))


def _rate_limit_delay(error: Exception, waited: list[float]) -> float:
    """The seconds to wait before the same call is made again, or 0 if it is not to be made again."""
    asked = retry_after_of(error) or 0
    if status_of(error) != _TOO_MANY_REQUESTS and not (asked and is_connection_failure(error)):
        return 0
    if len(waited) < _RATE_LIMIT_RETRIES:
        seconds = max(RETRY_DELAYS[len(waited)], asked)
        if sum(waited) + seconds <= _patience.left():
            return seconds
    _patience.add(-sum(waited))
    return 0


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
        # urllib keeps the cause in ``reason``, requests in the first argument, and a task group in ``exceptions``.
        links = [error.__cause__, _at(error, "reason"), _at(error, "args", 0), _at(error, "exceptions", 0)]
        if isinstance(error, Retryable) and not error.__suppress_context__:
            links.append(error.__context__)  # It was raised in an ``except`` block, without ``from``.
        error = next((each for each in links if isinstance(each, BaseException)), None)


def _own_status(error: BaseException) -> int | None:
    if "RpcError" in _class_names(error):
        status = _GRPC_STATUSES.get(_at(error, "code", (), "name"))
        # gRPC gives an oversized message the code of a rate limit, but no wait would help it.
        is_large = status == _TOO_MANY_REQUESTS and "larger than max" in str(_at(error, "details", ()))
        return _TOO_LARGE if is_large else status
    if _AWS_THROTTLING.search(str(_at(error, "response", "Error", "Code"))):
        return _TOO_MANY_REQUESTS
    if (
        type(error).__module__ == "urllib3.exceptions"
    ):  # Once its own retries are used up, only the text tells.
        found = re.fullmatch(r"too many (\d{3}) error responses", str(error))
        return int(found[1]) if found else None
    statuses = (
        _at(error, "response", "status_code"),  # requests, httpx and openai
        _at(error, "response", "ResponseMetadata", "HTTPStatusCode"),  # botocore
        _at(error, "status"),  # urllib and aiohttp
    )
    return next((int(each) for each in statuses if isinstance(each, int) and 100 <= each < 600), None)


def _own_headers(error: BaseException) -> dict[str, str]:
    for headers in (
        _at(error, "response", "headers"),
        _at(error, "response", "ResponseMetadata", "HTTPHeaders"),
        _at(error, "headers"),
        _at(error, "trailing_metadata", (), "__iter__", ()),  # In grpc.aio, ``items`` gives lists of values.
    ):
        with contextlib.suppress(
            Exception
        ):  # It may be None, or anything else that a user's class keeps there.
            return dict(headers.items() if hasattr(headers, "items") else headers)
    return {}


def _class_names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def _at(value: Any, *path: str | int | tuple[()]) -> Any:
    """Follows attributes, keys and positions, and makes a call for ``()``. Gives None if any step fails."""
    try:
        for step in path:
            if isinstance(step, tuple):
                value = value()
            else:
                value = (
                    value[step] if isinstance(step, int) or isinstance(value, dict) else getattr(value, step)
                )
    except Exception:
        return None
    return value
