"""The inside of a supervised process: it takes calls, runs them, and sends back their results."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import os
import pkgutil
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from ..core.errors import ScoringError, SpoiltProcessError, redacted
from ..core.stages import watch_with
from ..models.blame import is_connection_failure, is_out_of_memory
from .channel import Call, Channel, ProcessEnded, Tag
from .stopwatch import Stopwatch, TimeLimit
from .surroundings import reseed

_warnings: list[tuple[str, type]] = []
"""The warnings that have not been sent yet."""


class Caller:
    """The process's connection to one caller."""

    current: ClassVar[Caller]
    """The caller whose call is running. A function can use it to change its time limit, or to end the process."""

    def __init__(self, number: int, channel: Channel, stopwatch: Stopwatch) -> None:
        self._number, self.channel, self.stopwatch = number, channel, stopwatch
        self.loaded: Any = None

    def receive(self) -> Call:
        """Waits for the next call. Raises ``EOFError`` once the caller has gone, as ``answer`` and ``send`` do."""
        call: Call = self.channel.receive()
        call.args = [self.loaded if each is Tag.LOADED else each for each in call.args]
        return call

    def answer(self, call: Call) -> None:
        with self.working(call.limit):
            try:
                reply = Tag.RETURNED, self._run(call)
            except SpoiltProcessError as error:
                self.end(ProcessEnded(reason=error.args[0]))
            except Exception as error:
                reply = Tag.RAISED, _PortableError(error)
        self.send(*reply)

    @contextlib.contextmanager
    def working(self, limit: TimeLimit, alone: bool = True) -> Iterator[None]:
        """Tells the keeper that this caller's work is running. ``alone=False`` marks work for several callers."""
        Caller.current, self.stopwatch.limit = self, limit
        self.stopwatch.page.caller = self._number if alone else 0
        yield
        # After SystemExit this line is not reached, so the keeper still sees whose call ended the process.
        self.stopwatch.page.caller = 0

    def send(self, tag: Tag, value: Any) -> None:
        _flush_output()  # The caller may have the process killed as soon as it has its answer.
        while _warnings:
            self.channel.send((Tag.WARNED, _warnings.pop(0)))
        self.channel.send((tag, value))

    def end(self, ended: ProcessEnded) -> NoReturn:
        """Ends this process at once. The caller's ``Sandbox.call`` raises ``ended``."""
        with contextlib.suppress(EOFError):
            self.send(Tag.ENDING, ended)
        os._exit(1)

    def _run(self, call: Call) -> Any:
        if call.surroundings is not None:
            call.surroundings.enter()
        if not inspect.isgeneratorfunction(call.function):
            return call.function(*call.args)
        for item in call.function(*call.args):
            self.send(Tag.YIELDED, item)
        return None


def serve(main: str, inbox: socket.socket, stopwatch: Stopwatch) -> NoReturn:
    """The whole life of the process. ``main`` names a function like ``serve_one_caller``, as ``module:function``."""
    reseed()
    watch_with(stopwatch.doing)
    warnings.showwarning = _keep_warning
    code = 0
    try:
        pkgutil.resolve_name(main)(_callers(inbox, stopwatch))
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    finally:
        _flush_output()
    os._exit(code & 0xFF)


def serve_one_caller(callers: Iterator[Caller]) -> None:
    caller = next(callers)
    with contextlib.suppress(EOFError):
        while True:
            caller.answer(caller.receive())


def load_and_keep(function: Callable[..., Any], *args: Any) -> None:
    Caller.current.loaded = None  # The old value goes first, so that both are never in memory together.
    Caller.current.loaded = function(*args)


def _callers(inbox: socket.socket, stopwatch: Stopwatch) -> Iterator[Caller]:
    while True:
        number, descriptors, *_ = socket.recv_fds(inbox, 8, 1)
        if not descriptors:  # The keeper has gone.
            os._exit(1)
        os.set_inheritable(descriptors[0], False)
        yield Caller(int.from_bytes(number, "big"), Channel(socket.socket(fileno=descriptors[0])), stopwatch)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The user's code may have closed or replaced the stream.
            stream.flush()


def _keep_warning(message: object, category: type, *_: Any, **__: Any) -> None:
    built_in = next(kind for kind in category.__mro__ if getattr(builtins, kind.__name__, None) is kind)
    _warnings.append((redacted(str(message)), built_in))


class _PortableError:
    """Unpickles as an exception with the same name, text and traceback, but without the user's own classes."""

    def __init__(self, error: Exception) -> None:
        trace = f"in the supervised process:\n{redacted(''.join(traceback.format_exception(error)))}"
        cause = ConnectionError(trace) if is_connection_failure(error) else Exception(trace)
        self._fields = type(error).__name__, _kind_of(error), redacted(str(error)), cause

    def __reduce__(self) -> Any:
        return _rebuilt_error, self._fields


def _kind_of(error: Exception) -> type[Exception]:
    """The nearest class that both processes have, and that decides how the caller treats the error."""
    if isinstance(error, ScoringError):
        return next(filter(_is_ours, type(error).__mro__))
    if is_out_of_memory(error):
        return MemoryError
    return ImportError if isinstance(error, ImportError) else Exception


def _is_ours(kind: Any) -> bool:
    """Whether this package defines the class. All its error classes can be made from a message alone."""
    module = sys.modules.get(kind.__module__) if kind.__module__.startswith("zoo_spark_serving.") else None
    return getattr(module, kind.__name__, None) is kind


def _rebuilt_error(name: str, kind: type[Exception], text: str, cause: Exception) -> Exception:
    error = (kind if name == kind.__name__ else type(name, (kind,), {}))(text)
    error.__cause__ = cause
    return error
