"""A message for when a row ends the command's own process, in the driver's trial runs."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import threading
from collections.abc import Iterator

from ..core.errors import ISOLATE_ADVICE
from ..core.stages import watch_with

# No Python runs after a segfault, so a shell waits for the pipe to close, and looks at the last count.
_WATCHER = 'while read rows; do last=$rows; done; [ "${last:-0}" = 0 ] || echo "$0" >&2'


class _RowsUnderWay:
    def __init__(self, message: str) -> None:
        self._message, self._count, self._lock = message, 0, threading.Lock()

    @functools.cached_property
    def _watcher(self) -> subprocess.Popen[bytes]:
        command = ["/bin/sh", "-c", _WATCHER, self._message]
        return subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )

    @contextlib.contextmanager
    def watch(self, stage: str, rows: int) -> Iterator[None]:
        self._add(rows)
        try:
            yield
        finally:
            self._add(-rows)

    def _add(self, rows: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._count += rows
            assert self._watcher.stdin is not None
            self._watcher.stdin.write(b"%d\n" % self._count)


def explain_a_crash(program: str) -> None:
    """For the rest of this process's life."""
    if os.name == "posix":
        message = (
            f"{program}: error: the process died while it tried the model on the first rows. {ISOLATE_ADVICE}"
        )
        watch_with(_RowsUnderWay(message).watch)
