"""Inside a supervised process: taking a client's requests, and carrying them out."""

from __future__ import annotations

import contextlib
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from ..core.errors import SpoiltProcessError
from ..core.stages import watch_with
from ..sandbox.channel import Channel
from ..sandbox.child import leave, next_client
from ..sandbox.stopwatch import Stopwatch
from .messages import Done, Need, Raised, Warned

MAIN = f"{__name__}:serve"

_warnings: list[Warned] = []
_asking: list[Channel] = []
"""The channel of the client whose request is being carried out."""


class Errand(Protocol):
    """A request. It is made in the client, and run in the supervised process."""

    def run(self, host: Host) -> Any: ...


@dataclass(frozen=True)
class Claim:
    """Stands for a parcel that the client holds."""

    digest: str
    nbytes: int

    def content(self) -> Any:
        _asking[-1].send(Need(self.digest))
        return _asking[-1].receive()


class Host:
    """One client's side of the process."""

    def __init__(self, ticket: int, connection: socket.socket, stopwatch: Stopwatch) -> None:
        self.ticket, self.channel, self.stopwatch = ticket, Channel(connection), stopwatch
        self.state: Any = None
        """What one request leaves for the next."""

    def answer(self, work: Callable[[], Any]) -> None:
        """Raises ``EOFError`` if the client has gone."""
        reply: Done | Raised
        with self.being_asked():  # also while it ends, so that the keeper knows whose work that was
            try:
                reply = Done(work())
            except SpoiltProcessError as error:
                self.end(error)
            except Exception as error:
                reply = Raised.of(error)
        self.tell(reply)

    def tell(self, message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):  # the process may be killed at any time from here on
            with contextlib.suppress(Exception):
                stream.flush()
        while _warnings:
            self.channel.send(_warnings.pop(0))
        self.channel.send(message)

    def end(self, error: SpoiltProcessError) -> NoReturn:
        self.stopwatch.give_reason(error.args[0])
        leave(1)

    @contextlib.contextmanager
    def being_asked(self, alone: bool = True) -> Iterator[None]:
        self.stopwatch.serve(self.ticket if alone else 0)
        _asking.append(self.channel)
        try:
            yield
        finally:
            _asking.pop()
            self.stopwatch.serve(0)


def settle_in(stopwatch: Stopwatch) -> None:
    watch_with(stopwatch.doing)
    warnings.showwarning = lambda message, category, *_, **__: _warnings.append(Warned.of(message, category))


def serve(door: socket.socket, stopwatch: Stopwatch) -> None:
    """The whole life of a process that has one client."""
    settle_in(stopwatch)
    host = Host(*next_client(door), stopwatch)
    with contextlib.suppress(EOFError):
        while True:
            errand: Errand = host.channel.receive()
            host.answer(lambda: errand.run(host))  # noqa: B023
            del errand  # it holds a batch
