"""Any filesystem that Spark reads, with the session's connectors and credentials. Only the driver has these."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .base import RemoteLocation


class HadoopLocation(RemoteLocation):
    def __init__(self, spark: Any, path: Any) -> None:
        """``path`` is text or a Java URI. Without a scheme it is on the cluster's default filesystem."""
        self._spark, self._hadoop = spark, spark._jvm.org.apache.hadoop
        self._conf = spark._jsparkSession.sessionState().newHadoopConf()
        # Hadoop would take the start of a name such as run-10:30 for a scheme.
        has_colon = isinstance(path, str) and re.match(r"(?!file:)[^/:]*:[^/]", path)
        self.path = self._hadoop.fs.Path(f"./{path}" if has_colon else path)
        filesystem = self.path.getFileSystem(self._conf)
        self.is_local = filesystem.getUri().getScheme() == "file"
        # The local filesystem would leave .crc files about, and then reject a file that a user edits.
        self.filesystem = filesystem.getRawFileSystem() if self.is_local else filesystem

    def __truediv__(self, name: str) -> HadoopLocation:
        return self._child(self.path, name)

    def __str__(self) -> str:
        return self.path.toString()

    @property
    def name(self) -> str:
        return self.path.getName()

    def beside(self, name: str) -> HadoopLocation:
        return self._child(self.path.getParent(), name)

    def qualified(self) -> HadoopLocation:
        """With its scheme and its full path."""
        return self._at(self.filesystem.makeQualified(self.path))

    def resolved(self) -> HadoopLocation:
        """Qualified, and with local links followed."""
        full = self.qualified()
        if not self.is_local:
            return full
        return self._at(self._hadoop.fs.Path(os.path.realpath(full.path.toUri().getPath()))).qualified()

    def exists(self) -> bool:
        return self.filesystem.exists(self.path)

    def is_folder(self) -> bool:
        return self.filesystem.isDirectory(self.path)

    def names(self) -> list[str]:
        listed = self.filesystem.listStatus(self.path) if self.exists() else ()
        return [status.getPath().getName() for status in listed]

    def files(self) -> list[tuple[str, ...]]:
        """Every file under this folder, as the names that lead to it."""
        found: list[tuple[str, ...]] = []
        for status in self.filesystem.listStatus(self.path):
            name = status.getPath().getName()
            found += [(name, *rest) for rest in (self / name).files()] if status.isDirectory() else [(name,)]
        return found

    def make_folder(self) -> None:
        if self.is_local:  # Hadoop does not say why it failed.
            os.makedirs(self.path.toUri().getPath(), exist_ok=True)
        elif not self.filesystem.mkdirs(self.path):
            raise OSError(f"could not make the folder {self}")

    def write(self, content: bytes) -> None:
        """In place, unlike ``create``."""
        with contextlib.closing(self.filesystem.create(self.path, True)) as stream:
            stream.write(bytearray(content))

    def fingerprint(self) -> tuple[Any, ...]:
        """Changes when any file at or under this path does."""
        status = self.filesystem.getFileStatus(self.path)
        if status.isDirectory():
            return tuple((name, (self / name).fingerprint()) for name in sorted(self.names()))
        return status.getLen(), status.getModificationTime()

    def read_text(self) -> str:
        with contextlib.closing(self.filesystem.open(self.path)) as stream:
            return bytes(self._spark._jvm.org.apache.commons.io.IOUtils.toByteArray(stream)).decode()

    def create(self, content: bytes, followed_by: Iterable[HadoopLocation] = ()) -> None:
        """A new file, which appears whole or not at all."""
        partial = self.beside(f"{self.name}.partial")
        with contextlib.closing(self.filesystem.create(partial.path, True)) as stream:
            stream.write(bytearray(content))
            for part in followed_by:
                with contextlib.closing(part.filesystem.open(part.path)) as source:
                    self._hadoop.io.IOUtils.copyBytes(source, stream, 2**20, False)
        partial.rename(self)

    def rename(self, target: HadoopLocation, last: str = "") -> None:
        if not self.filesystem.rename(self.path, target.path):
            raise OSError(f"could not move {self} to {target}")
        # Hadoop moves into a folder that exists, as mv does.
        if target.is_folder() and (nested := target / self.name).exists():
            self.filesystem.rename(nested.path, self.path)
            raise FileExistsError(f"another writer made the folder {target} first")

    def copy_to(self, target: HadoopLocation) -> None:
        ends = self.filesystem, self.path, target.filesystem, target.path
        if not self._hadoop.fs.FileUtil.copy(*ends, False, self._conf):
            raise OSError(f"could not copy {self} to {target}")

    def download(self, local: Path) -> None:
        self.copy_to(self._on_this_machine(local))

    def upload(self, local: Path) -> None:
        self._on_this_machine(local).copy_to(self)

    def delete(self) -> None:
        if self.exists():
            self.filesystem.delete(self.path, True)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(Exception):  # The filesystem refuses a folder that holds anything.
            os.rmdir(self.path.toUri().getPath()) if self.is_local else self.filesystem.delete(
                self.path, False
            )

    def _on_this_machine(self, local: Path) -> HadoopLocation:
        return HadoopLocation(self._spark, f"file:{local.absolute()}")

    def _child(self, folder: Any, name: str) -> HadoopLocation:
        """Built from parts, so that a colon in the name is not read as a scheme."""
        return self._at(self._hadoop.fs.Path(folder, self._hadoop.fs.Path(None, None, f"./{name}")))

    def _at(self, path: Any) -> HadoopLocation:
        other = copy.copy(self)
        other.path = path
        return other
