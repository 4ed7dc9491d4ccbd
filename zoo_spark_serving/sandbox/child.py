"""The first moments of a supervised process, just after the keeper has forked it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pkgutil
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .address import IS_LINUX
from .seeds import reseed
from .stopwatch import Stopwatch

_PR_SET_PDEATHSIG = 1


def become_child(
    keeper: int,
    keepers_files: Sequence[Any],
    descriptors: Sequence[int],
    main: str,
    door: socket.socket,
    stopwatch: Stopwatch,
) -> NoReturn:
    """``main`` names a function of the door and the stopwatch, as ``module:function``."""
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for file in keepers_files:
            file.close()
        _write_to(descriptors)
        _die_cleanly(keeper)
        reseed()
        pkgutil.resolve_name(main)(door, stopwatch)
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        leave(code)


def leave(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code & 0xFF)


def next_client(door: socket.socket) -> tuple[int, socket.socket]:
    """Its ticket and its channel. Ends the process once the keeper has gone."""
    ticket, descriptors, *_ = socket.recv_fds(door, 8, 1)
    if not descriptors:
        leave(1)
    os.set_inheritable(descriptors[0], False)
    return int.from_bytes(ticket, "big"), socket.socket(fileno=descriptors[0])


def _write_to(descriptors: Sequence[int]) -> None:
    """What the user's code prints goes where it would without isolation."""
    for target, source in enumerate(descriptors[1:], start=1):
        os.dup2(source, target)
    for descriptor in descriptors:
        os.close(descriptor)


def _die_cleanly(keeper: int) -> None:
    """With the keeper, with all that it starts, before its neighbours when memory runs out, and with no core file."""
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if IS_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != keeper:
        leave(1)
