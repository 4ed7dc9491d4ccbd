"""Members that a worker opens only when it needs them."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..core.errors import concerning
from ..core.secret import Secret
from ..models.files import MANIFEST, weights_beside
from ..models.opening import existing_path, fetch
from ..models.pickling import dumps, loads
from ..models.pickling.content import content_digest
from ..models.saved.manifest import secrets_named_in
from ..models.saved.parts import is_saving
from ..storage.remote import explained, location_of
from .member import Member, label, opener


class Sealed:
    """Travels as a pickle within the pickle, so what unpickling it costs, or raises, waits for ``open``."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def open(self) -> Member:
        return self._member

    def _version_parts(self) -> dict[str, Any]:
        return {"member": self._member}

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

    def _version_parts(self) -> dict[str, Any]:
        """A member that cannot be unpickled here must fail only when it is needed."""
        with contextlib.suppress(Exception):
            return {"member": self.open()}
        return vars(self)


@dataclass(frozen=True)
class Stored:
    """Stays where it is, so the workers must be able to read it there."""

    name: str
    location: str
    trust: bool
    stamp: str
    """Changes with the model's content, and with nothing else. It counts for the version and the workers' caches."""
    secrets: tuple[Secret, ...] = ()
    """Those of a saved folder. The driver does not open it, and must still send their values."""

    @classmethod
    def at(cls, name: str, location: str | os.PathLike[str], trust: bool) -> Stored:
        text, models = os.fspath(location), opener(trust)
        with concerning(label(name)):
            if kind := models.kind_of_uri(text):
                pinned = kind.pinned_uri(text)  # Otherwise an alias could move between two workers' loads.
                return cls(name, pinned or text, trust, pinned or content_digest(models.open(text)))
            if not models.is_remote(text):
                with concerning(f"cannot open the model {text}"):
                    path = existing_path(text).absolute()
                return cls._of_files(name, str(path), trust, path)
            with explained("read", text):
                manifest = f"{text.rstrip('/')}/{MANIFEST}"
                is_saved = MANIFEST in location_of(text).names()
            with _fetched(manifest if is_saved else text) as copy:
                return cls._of_files(name, text, trust, copy)

    @classmethod
    def _of_files(cls, name: str, location: str, trust: bool, path: Path) -> Stored:
        """A saved folder's manifest has a digest of each other file, so those need not be read."""
        path = path / MANIFEST if (path / MANIFEST).is_file() else path
        with explained("read", location, OSError):
            secrets = secrets_named_in(path) if trust and path.name == MANIFEST else ()
            return cls(name, location, trust, _digest_of_files(path), tuple(map(Secret, secrets)))

    def open(self) -> Member:
        models = opener(self.trust)
        if not models.is_remote(self.location):
            return Member.of(self.name, models.open(self.location))
        with _fetched(self.location) as copy:
            return Member.of(self.name, models.open(copy))

    def _version_parts(self) -> dict[str, Any]:
        return {"stamp": self.stamp}

    def __reduce__(self) -> tuple[Any, ...]:
        if is_saving():  # A saved function holds this model, and may outlive the member's files.
            return Sealed(self.open()).__reduce__()
        return Stored, (self.name, self.location, self.trust, self.stamp, self.secrets)


@contextlib.contextmanager
def _fetched(uri: str) -> Iterator[Path]:
    copy = fetch(uri)
    try:
        yield copy
    finally:  # A process may fetch thousands in its life.
        shutil.rmtree(copy.parent, ignore_errors=True)


def _digest_of_files(path: Path) -> str:
    if path.is_dir():
        inside = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*"))}
        files = {
            name: file
            for name, file in inside.items()
            if not file.name.startswith(".") and file.suffix != ".pyc"
        }
    else:
        weights = weights_beside(path)
        files = {"model": path} | ({"weights": path.with_name(weights)} if weights else {})
    digest = xxhash.xxh3_128()
    for name, file in files.items():
        if file.is_file():
            digest.update(ascii((name, file.stat().st_size)).encode())
            with file.open("rb") as stream:
                while chunk := stream.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest()
