"""The caller's side of a supervised process: ``Sandbox.call``, and the starts and restarts behind it."""

from __future__ import annotations

import inspect
import json
import os
import select
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ModelError
from ..core.tracebacks import warn
from .channel import Call, Channel, ProcessEnded, Tag
from .launch import Executor, connect_to_keeper, modules_to_preload
from .server import Caller, load_and_keep, serve_one_caller
from .stopwatch import NO_LIMIT, TimeLimit
from .surroundings import Surroundings

_TRIES_TO_START = 5
_SECONDS_TO_END = 60
"""How long to wait for the keeper to say how a process ended. Freeing a GPU or many gigabytes takes a while."""


class Loaded:
    """As the first argument of ``Sandbox.call``, it stands for the result of ``function(*args)``, such as a model.

    The process computes that result once and keeps it. It is computed again after a restart, and after the
    process has been used with another ``Loaded``.
    """

    def __init__(self, function: Callable[..., Any], *args: Any, limit: TimeLimit = NO_LIMIT) -> None:
        self.function, self.args, self.limit = function, args, limit


@dataclass(frozen=True)
class SandboxPool:
    """Holds idle processes, which keep what they have loaded. They end when the pool is dropped."""

    idle: list[_Process] = field(default_factory=list)


@dataclass(eq=False)
class Sandbox:
    """Runs functions in one supervised process. It starts that at the first call, and again after it has ended.

    It takes an idle process from its ``pool`` if there is one, and puts its process there when a ``with`` block ends.
    """

    surroundings: Callable[[], Surroundings | None]
    """The process takes these over before each load, and before each call that has no ``Loaded``.

    They may be None where none of the user's code runs.
    """
    libraries: Sequence[str] = ()
    """The modules that the calls will need, and that are slow to import."""
    pool: SandboxPool = field(default_factory=SandboxPool)
    executor: Executor = field(default_factory=Executor.here)
    shared_as: str | None = None
    """An executor's sandboxes that give the same name share one process. Their ``main`` must serve several callers."""
    main: Callable[[Iterator[Caller]], None] = serve_one_caller
    """The main loop of the supervised process. It gets each caller as that caller connects."""

    def __post_init__(self) -> None:
        self._process: _Process | None
        try:
            self._process = self.pool.idle.pop()
        except IndexError:
            self._process = None

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self.pool.idle.append(self._process)
        self._process = None

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        limit: TimeLimit = NO_LIMIT,
        total_seconds: float | None = None,
        lend: bool = False,
    ) -> Any:
        """Gives the result of ``function(*args)``, or for a generator function its items as they come.

        Raises what the function raises, or ``ProcessEnded``. The function must be importable by its name.
        ``limit`` applies to each call that the function makes of the user's code. ``total_seconds`` limits each wait
        for a message from the process, whatever the process is doing. With ``lend``, large arrays cross in shared
        memory that the next call overwrites, so the function must not keep them.
        """
        if args and isinstance(args[0], Loaded):
            process, call = self.load(args[0]), Call(function, [Tag.LOADED, *args[1:]], limit)
        else:
            process, call = self._running(function), Call(function, list(args), limit, self.surroundings())
        results = process.results(call, total_seconds, lend)
        if inspect.isgeneratorfunction(function):
            return results
        (result,) = results
        return result

    def load(self, loaded: Loaded, may_retry: bool = True) -> _Process:
        """Loads the value unless the process has it. Raises ``ModelError`` if loading hangs, or crashes twice."""
        process = self._running(loaded.function)
        if process.loaded is None or process.loaded() is not loaded:
            process.loaded = None
            call = Call(load_and_keep, [loaded.function, *loaded.args], loaded.limit, self.surroundings())
            try:
                list(process.results(call))
            except ProcessEnded as ended:
                if not ended.in_own_call:
                    raise
                if may_retry and not ended.timed_out:
                    return self.load(loaded, may_retry=False)
                raise ModelError(f"the model could not be loaded, and no row is to blame: {ended}") from None
            process.loaded = weakref.ref(loaded)  # An idle process must not keep the job's pickles in memory.
        return process

    def _running(self, function: Callable[..., Any]) -> _Process:
        if self._process is not None and self._process.is_usable():
            return self._process
        order = {
            "owner": self.executor.owner,
            "main": f"{self.main.__module__}:{self.main.__name__}",
            "preload": modules_to_preload([function.__module__, *self.libraries]),
            "shared_as": self.shared_as,
        }
        for attempt in range(_TRIES_TO_START):
            try:
                self._process = _Process(connect_to_keeper(self.executor), order)
                return self._process
            except OSError as error:  # A keeper may be just starting or just ending.
                failure = repr(error)
                time.sleep(0.05 * attempt)
        raise ModelError(
            f"a supervised process could not be started ({failure}); standard error may say why, "
            "and isolate=False does without one"
        )


class _Process:
    """The sockets to one supervised process and to its keeper. Dropping them ends the process, unless it is shared."""

    def __init__(self, keeper: socket.socket, order: dict[str, Any]) -> None:
        ours, theirs = socket.socketpair()
        self._keeper, self._channel = keeper, Channel(ours)
        self.close = weakref.finalize(self, _close_all, ours, keeper)
        self._caller_pid, self._is_shared = os.getpid(), bool(order["shared_as"])
        self.loaded: weakref.ref[Loaded] | None = None
        keeper.settimeout(None)
        with theirs:
            socket.send_fds(keeper, [json.dumps(order).encode()], [theirs.fileno(), 1, 2])
        if not keeper.recv(1):
            raise ConnectionError("the keeper has gone")

    def is_usable(self) -> bool:
        """False once the process has ended, and in a fork of the caller that started it."""
        return self._caller_pid == os.getpid() and self.close.alive and not _readable([self._keeper], 0)

    def results(self, call: Call, seconds: float | None = None, lend: bool = False) -> Iterator[Any]:
        """Yields the items of a generator, or else the function's one result."""
        try:
            self._channel.send(call, lend)
            while True:
                tag, value = self._receive(seconds)
                if tag is Tag.YIELDED:
                    yield value
                elif tag is Tag.WARNED:
                    warn(value[0], value[1])
                elif tag is Tag.WANTS_PICKLE:
                    self._channel.send_content(value)
                else:
                    break
        except EOFError:
            raise self._wait_for_the_end(call.limit) from None
        except BaseException:  # After Ctrl-C, or when the reader stops early, the process is still at work.
            self.close()
            raise
        if tag is Tag.ENDING:
            self._wait_for_the_end(call.limit)  # The next process may need the memory that this one holds.
        if tag is not Tag.RETURNED:
            raise value
        if not inspect.isgeneratorfunction(call.function):
            yield value

    def _receive(self, seconds: float | None) -> Any:
        readable = _readable([self._channel.socket, self._keeper], seconds)
        if not readable:
            raise ProcessEnded(timed_out=True, stage="loading")
        if (
            self._channel.socket.fileno() not in readable
        ):  # The keeper writes only when the process has ended.
            raise EOFError
        return self._channel.receive()

    def _wait_for_the_end(self, limit: TimeLimit) -> ProcessEnded:
        try:
            self._keeper.settimeout(_SECONDS_TO_END)
            return ProcessEnded(**json.loads(self._keeper.recv(4096)), timeout=limit.timeout)
        except (OSError, ValueError):
            return ProcessEnded(reason="the process was ended from outside", in_own_call=not self._is_shared)
        finally:
            self.close()


def _readable(sockets: Sequence[socket.socket], seconds: float | None) -> set[int]:
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(None if seconds is None else 1000 * seconds)}


def _close_all(*sockets: socket.socket) -> None:
    for each in sockets:
        each.close()
