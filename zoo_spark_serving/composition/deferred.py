"""Members that a worker opens only when it needs them."""

from __future__ import annotations

import os
import pickle
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..models.opening import fetch
from ..models.pickling import dumps, loads
from .member import Member, label, opener


class Sealed:
    """Travels as a pickle within the pickle, so what unpickling it costs, or raises, waits for ``open``."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def open(self) -> Member:
        return self._member

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        data = dumps(self._member, label(self._member.name), buffers)
        return _Arrived, (data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


@dataclass(frozen=True)
class _Arrived:
    data: bytes
    buffers: list[np.ndarray]

    def open(self) -> Member:
        return loads(self.data, self.buffers)


@dataclass(frozen=True)
class Stored:
    """Stays where it is, so the workers must be able to read it there."""

    name: str
    location: str
    trust: bool
    stamp: str
    """Changes with the files. Otherwise a worker would answer a new job with the model that it has cached."""

    @classmethod
    def at(cls, name: str, location: str | os.PathLike[str], trust: bool) -> Stored:
        text = os.fspath(location)
        if ":/" in text:
            return cls(name, text, trust, uuid.uuid4().hex)
        path = Path(text).expanduser().absolute()
        if not text or not path.exists():
            raise ConfigError(f"{label(name)}: cannot open the model {text}: it does not exist")
        files = [file.stat() for file in sorted([path, *path.rglob("*")]) if file.is_file()]
        stamp = uuid.uuid5(uuid.NAMESPACE_OID, repr([(file.st_size, file.st_mtime_ns) for file in files]))
        return cls(name, str(path), trust, stamp.hex)

    def open(self) -> Member:
        models = opener(self.trust)
        if not models.is_remote(self.location):
            return Member.of(self.name, models.open(self.location))
        copy = fetch(self.location)
        try:
            return Member.of(self.name, models.open(copy))
        finally:  # A worker may fetch thousands in its life.
            shutil.rmtree(copy.parent, ignore_errors=True)
