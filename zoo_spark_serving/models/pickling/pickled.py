"""An object pickled for the workers, with its weights beside it so that they load without copies."""

from __future__ import annotations

import hashlib
import mmap
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.secret import secrets_pickled
from ..libraries import versions_behind
from . import loads, pickler_of
from .classes import without_class_ids

_ALIGNMENT = 64


class Pickled:
    """Lives as long as one application, so the layout needs no version."""

    def __init__(self, value: Any, what: str) -> None:
        buffers: list[pickle.PickleBuffer] = []
        with secrets_pickled() as self.secrets:
            pickler = pickler_of(value, what, buffers)
        self._pickled, self.has_own_code = pickler.pickled, pickler.sends_own_code
        self.holds_a_cache = pickler.holds_a_cache
        """A function with ``functools.cache`` in it arrives with its cache empty."""
        self.libraries = versions_behind(pickler.modules)
        self._parts = [memoryview(self._pickled), *(buffer.raw() for buffer in buffers)]
        content, self.classes = without_class_ids(self._pickled)
        checksum = hashlib.sha256(content)
        for part in self._parts[1:]:
            checksum.update(part)
        self.digest = checksum.hexdigest()
        """Of the very bytes, for the workers' caches. It may change where ``model_version`` does not."""
        self.nbytes = sum(part.nbytes for part in self._parts)

    def mentions(self, word: str) -> bool:
        """Such as the name of a module that it needs."""
        return word.encode() in self._pickled

    def to_bytes(self) -> bytes:
        return b"".join(self._chunks())

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._chunks())

    def _chunks(self) -> Iterator[bytes | memoryview]:
        header = struct.pack(f"<{len(self._parts) + 1}Q", len(self._parts), *(p.nbytes for p in self._parts))
        for part in (memoryview(header), *self._parts):
            yield part
            yield bytes(-part.nbytes % _ALIGNMENT)


def unpickle(data: Any) -> Any:
    if memoryview(data).readonly:  # torch wants memory that is writable and aligned
        copy = mmap.mmap(-1, len(data))
        copy.write(data)
        data = copy
    view = memoryview(data).cast("B")
    (count,) = struct.unpack_from("<Q", view)
    parts, start = [], 0
    for size in (8 * (count + 1), *struct.unpack_from(f"<{count}Q", view, 8)):
        parts.append(view[start : start + size])
        start += size + -size % _ALIGNMENT
    return loads(parts[1], parts[2:])


def map_file(path: str) -> mmap.mmap:
    """Copy-on-write, so the workers of a host share one copy of the weights."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
