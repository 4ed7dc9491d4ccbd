"""This user's cache: downloads, and results that are slow to make."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

CONVERSIONS = "ZOO_SPARK_SERVING_CONVERSIONS"
"""The variable that names their folder. Empty, it turns them off."""
_SUFFIX = ".v1"
_MOST_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 8


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo-spark-serving"


def digest_of(parts: Iterable[Any]) -> str:
    """Of bytes and flat arrays by their content, and of anything else by its ``repr``."""
    digest = hashlib.sha256()
    for part in parts:
        content = memoryview(
            part if isinstance(part, bytes) or hasattr(part, "tobytes") else repr(part).encode()
        )
        digest.update(b"%d:" % content.nbytes)
        digest.update(content)
    return digest.hexdigest()


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    """``key`` is a digest of all that the result depends on. A cache that cannot be used costs only time."""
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
    """Those that were used longest ago make room."""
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
