"""Temporary folders that do not pile up when processes are killed."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

_PREFIX = "zoo-spark-serving-scratch-"
_LOCK = "in-use"


class ScratchFolder:
    """Its owner holds a lock, which the system frees however the owner ends. Each new one sweeps those unlocked."""

    def __init__(self) -> None:
        _sweep()
        home = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.path = home / "files"
        self.path.mkdir()
        lock = os.open(home / "locking", os.O_CREAT | os.O_RDWR)
        if _takes(lock):  # It gets its name only now, or another process could sweep it first.
            (home / "locking").rename(home / _LOCK)
        self.remove = weakref.finalize(self, _remove, home, lock, os.getpid())


def _takes(lock: int) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove(home: Path, lock: int, owner: int) -> None:
    os.close(lock)
    if os.getpid() == owner:
        shutil.rmtree(home, ignore_errors=True)


def _sweep() -> None:
    for home in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), open(home / _LOCK, "r+b") as lock:
            if _takes(lock.fileno()):
                shutil.rmtree(home, ignore_errors=True)
