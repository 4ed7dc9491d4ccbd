"""The package's exceptions, and the helpers that turn any error into a message that is safe to show.

An exception's class says what it costs: one row, or the job. No message may quote the value of a ``zs.Secret``. The
command's ``--help`` and Spark's worker daemon import this file, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import re
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any
from urllib.parse import quote, quote_plus

from ..requirements import install_command

MAX_MESSAGE_CHARS = 600
"""``describe`` cuts the middle out of a longer message."""
ISOLATE_ADVICE = "With isolate=True (--isolate), a row that does this costs only itself"
HIDDEN = "<secret>"

_BOLD = re.compile(r"\x1b\[[01]m")
"""Keras puts a terminal's codes for bold text into its messages."""
_SHORTEST_HIDDEN = 4
"""A secret with fewer characters is not hidden, since it would match ordinary words."""
_hidden: tuple[str, ...] = ()
"""The values of the ``zs.Secret``s that this process has seen, the longest first."""


class ScoringError(Exception):
    """Base of every error that this package raises."""


class DecodeError(ScoringError, ValueError):
    """A payload cannot be read. It costs one row."""


class InputError(ScoringError, ValueError):
    """A row was read but does not fit the model's signature. It costs one row."""


class ConfigError(ScoringError, ValueError):
    """The job is set up wrongly. It is raised on the driver, before scoring starts."""


class NoSignatureError(ConfigError):
    """The model does not say what it takes, and there are no rows to learn it from."""


class TrustError(ConfigError):
    """Opening the model would run its code or send rows to a host that it names, and the user has not allowed that.

    A caller that has no ``trust`` argument sets ``how_to_trust``, so that the message says how to allow it there.
    """

    how_to_trust = "pass trust=True (--trust on the command line)"
    alternative = ""
    """Another way to go on, which the message offers after ``how_to_trust``."""
    runs_code = True

    def __str__(self) -> str:
        ways = ", ".join(filter(None, (self.how_to_trust, self.alternative)))
        risk = ", and loading that can run any code" * self.runs_code
        return f"{self.args[0]}{risk}. If you trust its author, {ways}"


class ModelError(ScoringError, RuntimeError):
    """The model cannot load or breaks its contract. No row is to blame, so the job fails."""


class MissingSecretError(ConfigError, ModelError):
    """The variable of a ``zs.Secret`` is not set. Wherever that shows, the job fails and no row is blamed."""


class ContractError(ModelError):
    """What the model or a step returned cannot be used.

    In the driver's dry run that fails the job. After it, the model is known to work on other rows, so this row is
    to blame.
    """


class SpoiltProcessError(ModelError):
    """One row has left the process unable to go on, because it ran out of memory or broke the GPU.

    That fails the task. With ``isolate=True`` only the separate scoring process ends, which costs that row alone.
    """

    def __str__(self) -> str:
        return f"{self.args[0]}. {ISOLATE_ADVICE}"


class BudgetError(ModelError):
    """The job has used up an endpoint's ``max_total_tokens``."""

    def __str__(self) -> str:
        advice = (
            "Raise it, or run the job again. A run with a key, or with cache=, has kept what was paid for"
        )
        return self.args[0] if advice in self.args[0] else f"{self.args[0]}. {advice}"


class Retryable(ScoringError):
    """Raise it in a model, step or codec for a failure that is no row's fault, such as a service that is down.

    The call is tried again with back-off for about half a minute. Then the job fails, and no row is blamed.

    Some failures are treated in the same way without your help, if they strike every row. These are refused or cut
    connections, time-outs, the HTTP statuses 408, 429, 502, 503 and 504, and the like codes of gRPC and botocore.
    They are recognised from urllib, requests, httpx, aiohttp, openai and redis too. ``Retry-After`` lengthens the
    waits, up to a limit. Any other status, such as 400 or 500, is the row's error.
    """


class OutageError(Retryable, ModelError):
    """A ``Retryable`` failure outlasted every retry."""


class BadRowsError(ScoringError, RuntimeError):
    """The rows stopped a job that set ``on_error``, ``max_error_rate`` or ``max_drift``, or all of a run's failed."""

    report: Any = None
    """The ``zs.Report`` of a run that was scored to its end, and then not published."""


class MissingExtraError(ScoringError, ImportError):
    """An optional dependency is not installed."""


@contextlib.contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Puts ``subject`` before the message of a ``ConfigError``, which keeps its class and fields."""
    try:
        yield
    except ConfigError as error:
        error.args = (f"{subject}: {', '.join(map(str, error.args))}",)
        raise


@contextlib.contextmanager
def reraised(kind: type[ScoringError], what: str, unless: Any = ()) -> Iterator[None]:
    """Raises an error from the block again as a ``kind``, whose message begins with ``what``.

    Errors of the classes in ``unless`` pass through unchanged.
    """
    try:
        yield
    except unless:
        raise
    except Exception as error:
        raise kind(f"{what}: {describe(error)}") from error


def require_trust(trust: bool, reason: str, alternative: str = "", runs_code: bool = True) -> None:
    """Raises ``TrustError`` unless ``trust`` is set. Call it before running code or a pickle from a model's files."""
    if not trust:
        error = TrustError(reason)
        error.alternative, error.runs_code = alternative, runs_code
        raise error


def did_you_mean(name: object, known: Iterable[str], otherwise: str | None = None) -> str:
    """Suggests the closest of ``known``. If none is close it returns ``otherwise``, or by default lists them all."""
    import difflib

    by_lower = {each.lower(): each for each in known}
    if close := difflib.get_close_matches(str(name).lower(), by_lower, n=1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"the choices are {', '.join(by_lower.values()) or 'none'}" if otherwise is None else otherwise


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed here; install it with: {install_command(extra)}"
        ) from None


def require_torch(extra: str | None = None) -> None:
    """Imports torch, or says how to install it. It is a dependency, but may have been left out for its size."""
    try:
        importlib.import_module("torch")
    except ModuleNotFoundError as error:
        also = f" && {install_command(extra)}" if extra else ""
        raise MissingExtraError(
            f"{error.name} is not installed here; install it with: pip install torch{also}"
        ) from None


def describe(error: BaseException) -> str:
    """Returns the error as one short, printable line without secrets, for the ``error`` column or a log."""
    text = str(error) if isinstance(error, ScoringError) else f"{type(error).__name__}: {error}"
    text = _BOLD.sub("", text)
    text = " ".join(redacted(text).split()) if str(error) else type(error).__name__
    if len(text) > MAX_MESSAGE_CHARS:
        # The end is kept too, since tracebacks from TorchScript put the cause last.
        half = MAX_MESSAGE_CHARS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return printable(text)


def hide(value: str) -> None:
    """Keeps a secret's value out of our messages, also as Python, JSON or a URL would quote it."""
    global _hidden
    if len(value) >= _SHORTEST_HIDDEN and value not in _hidden:
        raw = value.encode(errors="surrogateescape")
        quoted = repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1], quote(raw), quote_plus(raw)
        forms = {*_hidden, value, value.strip() or value, *quoted}
        _hidden = tuple(sorted(forms, key=lambda form: (-len(form), form)))


def hidden_values() -> tuple[str, ...]:
    return _hidden


def redacted(text: str) -> str:
    for value in _hidden:
        text = text.replace(value, HIDDEN)
    return text


def without_secrets(text: str) -> str:
    """Removes the password and the signed query from any URI in the text."""
    return re.sub(r"(:/\S*?)\?\S+", r"\1?...", re.sub(r"(?<=://)[^\s/@:]+:[^\s@]+@", "...@", text))


@contextlib.contextmanager
def hiding_secrets() -> Iterator[None]:
    """Removes secrets from an error on its way out of the package, and from the causes that its traceback shows."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error)) if _hidden else ""
        if redacted(trace) == trace:
            raise
        if not isinstance(error, ScoringError):
            raise ModelError(describe(error)) from Exception(redacted(trace))
        error.args = tuple(redacted(each) if isinstance(each, str) else each for each in error.args)
        raise error from Exception(redacted(trace))


def printable(text: str) -> str:
    """Escapes control characters and lone surrogates, which a row's data can bring into a log or an Arrow string."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
