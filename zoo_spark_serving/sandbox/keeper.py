"""The keeper: one small process for each executor, which forks the supervised ones, times them and ends them.

A caller connects, and sends an order as JSON with three file descriptors: its channel, standard output and
standard error. The keeper hands the channel to a child, and answers with one byte. When that child ends, the
keeper says how, as JSON. When the caller closes its connection, the keeper kills the child, unless it is shared.

The keeper imports the heavy libraries once, so a restart takes milliseconds.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import itertools
import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from .launch import IS_LINUX, is_our_user, remove_socket_file
from .stopwatch import Stopwatch

_TICK_SECONDS = 0.05
"""The keeper looks at its children's deadlines this often."""
_IDLE_SECONDS = 300
"""The keeper ends when it has had no child for this long."""
_UNUSED_SECONDS = 3600
"""A shared process that has had no caller for this long is killed, which gives its GPU back."""
_ABANDONED_SECONDS = 10
"""A shared process is killed when it has worked this long for a caller that has gone, such as a cancelled task."""
_PR_SET_PDEATHSIG = 1


@dataclass(eq=False)
class _Child:
    pid: int
    inbox: socket.socket
    """The keeper sends each new caller's channel to the child through this socket."""
    stopwatch: Stopwatch
    shared_as: str | None
    callers: dict[socket.socket, int] = field(default_factory=dict)
    """Each caller's connection to the keeper, with the number by which the child knows that caller."""
    wanted_at: float = field(default_factory=time.monotonic)
    """The last time that a shared process had a caller, and was not working for a caller that has gone."""
    timed_out: bool = False

    def kill(self) -> None:
        """Kills the child and the processes that it has started."""
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)

    def is_abandoned(self) -> bool:
        """Whether a shared process has been idle for too long, or is stuck in the row of a cancelled task."""
        is_busy = self.stopwatch.is_in_a_call()
        if self.callers and (not is_busy or self.stopwatch.page.caller in (0, *self.callers.values())):
            self.wanted_at = time.monotonic()
        return time.monotonic() - self.wanted_at > (_ABANDONED_SECONDS if is_busy else _UNUSED_SECONDS)


class Keeper:
    def __init__(self, listener: socket.socket, owner: int) -> None:
        self._owners = {psutil.Process(owner)}
        self._children: list[_Child] = []
        self._caller_numbers = itertools.count(1)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        # The end of a child writes to this pair of sockets, which wakes the loop before its next tick.
        woken, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._selector.register(woken, selectors.EVENT_READ, lambda _: woken.recv(4096))
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        """Serves until all its owners have ended, or until it has been idle for long."""
        needed_at = time.monotonic()
        try:
            while any(map(_is_alive, self._owners)) and time.monotonic() - needed_at < _IDLE_SECONDS:
                for key, _ in self._selector.select(_TICK_SECONDS):
                    key.data(key.fileobj)
                for child in list(self._children):
                    self._check(child)
                    needed_at = time.monotonic()
        finally:
            for child in self._children:
                child.kill()

    def _accept(self, listener: socket.socket) -> None:
        caller, _ = listener.accept()
        descriptors: list[int] = []
        try:
            caller.settimeout(5)
            if not is_our_user(caller):
                raise PermissionError
            text, descriptors, *_ = socket.recv_fds(caller, 2**16, 3)
            self._connect_to_a_child(caller, json.loads(text), descriptors)
        except (OSError, ValueError, psutil.Error):  # The caller has gone, or will ask again.
            caller.close()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _connect_to_a_child(self, caller: socket.socket, order: Any, descriptors: list[int]) -> None:
        self._owners = {*filter(_is_alive, self._owners), psutil.Process(order["owner"])}
        shared = (each for each in self._children if each.shared_as and each.shared_as == order["shared_as"])
        child = next(shared, None) or self._fork(caller, order, descriptors)
        number = next(self._caller_numbers)
        try:
            socket.send_fds(child.inbox, [number.to_bytes(8, "big")], descriptors[:1])
            caller.sendall(b"+")
        except OSError:
            if not child.callers:
                child.kill()
            raise
        child.callers[caller] = number
        self._selector.register(caller, selectors.EVENT_READ, lambda _: self._disconnect(child, caller))

    def _fork(self, caller: socket.socket, order: Any, descriptors: list[int]) -> _Child:
        for module in order["preload"]:
            with contextlib.suppress(Exception):  # A child that needs a broken library will report it.
                importlib.import_module(module)
        gc.freeze()  # Otherwise a child's first garbage collection would copy every page.
        inbox, childs_inbox = socket.socketpair()
        stopwatch, keeper = Stopwatch(), os.getpid()
        if (pid := os.fork()) == 0:
            try:
                self._close_in_a_child(caller, inbox)
                _prepare_child(keeper, descriptors)
                from .server import serve  # It imports NumPy, which on macOS must wait until after the fork.

                serve(order["main"], childs_inbox, stopwatch)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        childs_inbox.close()
        inbox.settimeout(5)
        self._children.append(child := _Child(pid, inbox, stopwatch, order["shared_as"]))
        return child

    def _close_in_a_child(self, *others: socket.socket) -> None:
        """Closes a new child's copies of the keeper's sockets, and undoes the keeper's signal handling.

        While a copy of a socket is open, the other end cannot see that the keeper has closed that socket.
        """
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        files: list[Any] = [key.fileobj for key in self._selector.get_map().values()]
        for file in [*files, self._selector, self._wakeup, *others, *(each.inbox for each in self._children)]:
            file.close()

    def _disconnect(self, child: _Child, caller: socket.socket) -> None:
        self._selector.unregister(caller)
        del child.callers[caller]
        caller.close()
        if not child.shared_as:
            child.kill()

    def _check(self, child: _Child) -> None:
        pid, status = os.waitpid(child.pid, os.WNOHANG)
        if pid:
            self._report_end(child, os.waitstatus_to_exitcode(status))
        elif child.stopwatch.is_overdue() or (child.shared_as and child.is_abandoned()):
            child.timed_out = True
            child.kill()

    def _report_end(self, child: _Child, code: int) -> None:
        """Sends each caller the fields of a ``ProcessEnded``."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        self._children.remove(child)
        child.inbox.close()
        stage, rows = child.stopwatch.activity()
        fields = {"timed_out": child.timed_out, "code": code, "stage": stage, "rows": rows}
        for caller, number in child.callers.items():
            fields["in_own_call"] = not child.shared_as or number == child.stopwatch.page.caller
            with contextlib.suppress(OSError):
                caller.sendall(json.dumps(fields).encode())
            self._selector.unregister(caller)
            caller.close()


def _prepare_child(keeper: int, descriptors: list[int]) -> None:
    # What the user's code prints goes where it would go without isolation.
    for target, source in enumerate(descriptors[1:], start=1):
        os.dup2(source, target)
    for descriptor in descriptors:
        os.close(descriptor)
    os.setpgid(0, 0)  # The keeper can then kill the child together with all that it starts.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash leaves no core file.
    if IS_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # The child dies with the keeper.
        with contextlib.suppress(OSError):  # When memory runs out, the system should kill this process first.
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != keeper:
        os._exit(1)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def main(descriptor: str, owner: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    address = listener.getsockname()
    try:
        keeper = Keeper(listener, int(owner))
        # Up to here a failure shows on the caller's standard error. The keeper must not hold that stream open.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        keeper.run()
    finally:
        remove_socket_file(address)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # An ordinary exit would spend a second on unloading torch.
