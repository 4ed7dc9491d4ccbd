"""The keeper: one small process for each executor, which forks the supervised ones, times them and ends them.

It imports the heavy libraries once, so a restart takes milliseconds. It runs none of the user's code, starts
no thread and touches no GPU, which is what makes forking from it safe.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from . import address
from .child import become_child
from .stopwatch import Stopwatch

_TICK_SECONDS = 0.05
_IDLE_SECONDS = 300
_UNUSED_SECONDS = 3600
"""After this, a shared process without clients gives its device back."""
_ABANDONED_SECONDS = 10
"""How long a shared process may stay busy for a client that has gone, as when Spark cancels a task."""


@dataclass(eq=False)
class _Child:
    pid: int
    door: socket.socket
    """New clients' channels go in through it."""
    stopwatch: Stopwatch
    share: str | None
    clients: dict[socket.socket, int] = field(default_factory=dict)
    """Each one's connection to the keeper, and its ticket."""
    wanted_at: float = field(default_factory=time.monotonic)
    timed_out: bool = False

    def kill(self) -> None:
        """With all that it started."""
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)

    def is_abandoned(self) -> bool:
        """For a shared process, which would otherwise stay stuck in a cancelled task's row."""
        ticket, is_in_a_call = self.stopwatch.ticket, self.stopwatch.activity()[1] > 0
        if self.clients and (not is_in_a_call or ticket in (0, *self.clients.values())):
            self.wanted_at = time.monotonic()
        return time.monotonic() - self.wanted_at > (_ABANDONED_SECONDS if is_in_a_call else _UNUSED_SECONDS)


class Keeper:
    def __init__(self, listener: socket.socket, owner: int) -> None:
        self._owners = {psutil.Process(owner)}
        self._children: list[_Child] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._alarm, self._bell = socket.socketpair()  # rings when a child ends
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ, lambda alarm: alarm.recv(4096))
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        """Until those whom it serves have gone, however they went."""
        needed_at = time.monotonic()
        try:
            while any(map(_is_alive, self._owners)) and time.monotonic() - needed_at < _IDLE_SECONDS:
                for key, _ in self._selector.select(_TICK_SECONDS):
                    key.data(key.fileobj)
                for child in list(self._children):
                    self._look_at(child)
                    needed_at = time.monotonic()
        finally:
            for child in self._children:
                child.kill()

    def _accept(self, listener: socket.socket) -> None:
        client, _ = listener.accept()
        descriptors: list[int] = []
        try:
            client.settimeout(5)
            if not address.is_our_user(client):
                raise PermissionError
            text, descriptors, *_ = socket.recv_fds(client, 2**16, 3)
            self._admit(client, json.loads(text), descriptors)
        except (OSError, ValueError, psutil.Error):  # The client has gone, or will ask again.
            client.close()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _admit(self, client: socket.socket, order: dict[str, Any], descriptors: list[int]) -> None:
        """``descriptors`` are the client's channel, standard output and standard error."""
        self._owners = {*filter(_is_alive, self._owners), psutil.Process(order["owner"])}
        shared = (each for each in self._children if order["share"] and each.share == order["share"])
        child = next(shared, None) or self._fork(order, descriptors, client)
        try:
            socket.send_fds(child.door, [order["ticket"].to_bytes(8, "big")], descriptors[:1])
            _tell(client, pid=child.pid)
        except OSError:
            if not child.clients:
                child.kill()
            raise
        child.clients[client] = order["ticket"]
        self._selector.register(client, selectors.EVENT_READ, lambda _: self._let_go(child, client))

    def _fork(self, order: dict[str, Any], descriptors: list[int], client: socket.socket) -> _Child:
        for module in order["preload"]:
            with contextlib.suppress(Exception):  # a child that needs a broken library says so
                importlib.import_module(module)
        gc.freeze()  # or a child's first collection would copy every page
        door, inner_door = socket.socketpair()
        stopwatch, keeper = Stopwatch(), os.getpid()
        if (pid := os.fork()) == 0:
            ours = [key.fileobj for key in self._selector.get_map().values()]
            ours += [self._selector, self._bell, client, door, *(each.door for each in self._children)]
            become_child(keeper, ours, descriptors, order["main"], inner_door, stopwatch)
        inner_door.close()
        door.settimeout(5)
        self._children.append(child := _Child(pid, door, stopwatch, order["share"]))
        return child

    def _let_go(self, child: _Child, client: socket.socket) -> None:
        self._selector.unregister(client)
        del child.clients[client]
        client.close()
        if child.share is None:
            child.kill()

    def _look_at(self, child: _Child) -> None:
        pid, status = os.waitpid(child.pid, os.WNOHANG)
        if pid:
            self._bury(child, os.waitstatus_to_exitcode(status))
        elif child.stopwatch.is_overdue() or (child.share and child.is_abandoned()):
            child.timed_out = True
            child.kill()

    def _bury(self, child: _Child, code: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        self._children.remove(child)
        child.door.close()
        watch, (stage, rows) = child.stopwatch, child.stopwatch.activity()
        for client, ticket in list(child.clients.items()):
            with contextlib.suppress(OSError):
                _tell(
                    client, timed_out=child.timed_out, code=code, stage=stage, rows=rows, reason=watch.reason,
                    ran_alone=ticket == watch.ticket,
                )  # fmt: skip
            self._selector.unregister(client)
            client.close()


def _tell(client: socket.socket, **facts: Any) -> None:
    client.sendall(json.dumps(facts).encode() + b"\n")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def main(descriptor: str, owner: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    name = listener.getsockname()
    try:
        keeper = Keeper(listener, int(owner))
        # Up to here a failure shows on the client's standard error, which the keeper must not hold open.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        keeper.run()
    finally:
        address.forget(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # unloading torch takes a second
