"""The folders that this package keeps for itself on each machine.

The user's cache folder is kept between runs, and holds downloads and converted models. A ``ScratchFolder`` lasts only
as long as the process that made it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

CONVERSIONS = "ZOO_SPARK_SERVING_CONVERSIONS"
"""The environment variable that names the folder for ``remembered`` results. If it is empty, none are kept."""
_SUFFIX = ".v1"
_MOST_BYTES = 4 * 2**30
"""When the remembered results take more than this, those that were used longest ago are deleted."""
_CHECKSUM_BYTES = 8

_SCRATCH_PREFIX = "zoo-spark-serving-scratch-"
_LOCK = "in-use"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo-spark-serving"


def digest_of(parts: Iterable[Any]) -> str:
    """Makes a key for ``remembered``. Bytes and flat arrays count by their content, and the rest by ``repr``."""
    digest = hashlib.sha256()
    for part in parts:
        is_buffer = isinstance(part, bytes) or hasattr(part, "tobytes")
        content = memoryview(part if is_buffer else repr(part).encode())
        digest.update(b"%d:" % content.nbytes)
        digest.update(content)
    return digest.hexdigest()


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the cached result for ``key``, which is a digest of all that it depends on, or else makes and caches
    it.

    A cache that is damaged or cannot be written costs only time.
    """
    if not (folder := os.environ.get(CONVERSIONS, str(cache_folder() / "conversions"))):
        return make()
    path = Path(folder, key + _SUFFIX)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if xxhash.xxh64_digest(content := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
            with contextlib.suppress(OSError):
                path.touch()
            return content
    content = make()
    with contextlib.suppress(OSError):
        _store(path, xxhash.xxh64_digest(content) + content)
    return content


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    unfinished = path.with_name(f"{uuid.uuid4().hex * 2}{_SUFFIX}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    room, ours = _MOST_BYTES, path.parent.glob("[0-9a-f]" * 64 + _SUFFIX)
    for each in sorted(ours, key=lambda each: -each.stat().st_mtime):
        if (room := room - each.stat().st_size) < 0:
            each.unlink()


class ScratchFolder:
    """A temporary folder that is removed even if its process is killed.

    The owner holds a file lock, which the system frees however the owner ends. Making a new scratch folder
    removes any others that are no longer locked.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        home = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
        self.path = home / "files"
        self.path.mkdir()
        lock = os.open(home / "locking", os.O_CREAT | os.O_RDWR)
        # The file gets its name only once it is locked, or another process could take the folder for abandoned.
        if _try_lock(lock):
            (home / "locking").rename(home / _LOCK)
        self.remove = weakref.finalize(self, _remove, home, lock, os.getpid())


def _try_lock(lock: int) -> bool:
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
    if os.getpid() == owner:  # A forked child must leave its parent's folder alone.
        shutil.rmtree(home, ignore_errors=True)


def _remove_abandoned() -> None:
    for home in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError), open(home / _LOCK, "r+b") as lock:
            if _try_lock(lock.fileno()):
                shutil.rmtree(home, ignore_errors=True)
