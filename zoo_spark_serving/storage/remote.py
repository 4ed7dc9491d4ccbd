"""Reaching a URI such as ``s3a://bucket/model``, with errors that give no password away.

A process with a Spark session and a JVM goes through Hadoop. Any other, such as a worker, goes through ``pyarrow.fs``,
which is imported only then because it is slow to import.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, ScoringError, describe, without_secrets
from .base import RemoteLocation
from .hadoop import HadoopLocation

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def scheme_of(uri: object) -> str | None:
    """Returns the URI's scheme in lower case, or None for a plain path. A Windows drive letter is no scheme."""
    found = _SCHEME.match(uri) if isinstance(uri, str) else None
    return found[1].lower() if found else None


def location_of(uri: str) -> RemoteLocation:
    uri = uri.rstrip("/")
    if (session := _session_with_jvm()) is not None:
        return HadoopLocation(session, uri)
    try:
        return ArrowLocation.of(uri)
    except (OSError, ValueError) as error:
        raise OSError(f"{error}. Start the SparkSession first to use Spark's own filesystems") from None


def _session_with_jvm() -> Any:
    """Returns this process's Spark session if it has a JVM, and None otherwise.

    It does not import pyspark, which is slow. A process that has a session has imported pyspark already.
    """
    sessions = getattr(sys.modules.get("pyspark.sql"), "SparkSession", None)
    # The active session is per thread, and a stream looks for new versions on another one.
    session = sessions and (sessions.getActiveSession() or sessions._instantiatedSession)
    return session if "_jsparkSession" in getattr(session, "__dict__", ()) else None


@contextlib.contextmanager
def explained(verb: str, uri: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """Turns a filesystem's error into a one-line ``ConfigError`` that begins "cannot VERB URI"."""
    try:
        yield
    except ScoringError:
        raise
    except caught as error:
        # The text of py4j's own error is a whole Java stack trace.
        cause = getattr(error, "java_exception", None)
        reason = describe(ScoringError(cause.toString()) if cause is not None else error)
        raise ConfigError(f"cannot {verb} {without_secrets(uri)}: {without_secrets(reason)}") from None


@dataclass(frozen=True)
class ArrowLocation(RemoteLocation):
    """A file or folder on one of pyarrow's filesystems."""

    filesystem: Any
    path: str

    @classmethod
    def of(cls, uri: str) -> ArrowLocation:
        scheme, _, rest = uri.partition(":")
        return cls(*_arrow_fs().FileSystem.from_uri(f"{'s3' if scheme in ('s3a', 's3n') else scheme}:{rest}"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __truediv__(self, name: str) -> ArrowLocation:
        return ArrowLocation(self.filesystem, f"{self.path}/{name}")

    def create(self, content: bytes) -> None:
        """Writes a new file that appears whole or not at all."""
        self.filesystem.create_dir(self.path.rpartition("/")[0])
        with self.filesystem.open_output_stream(
            partial := f"{self.path}.partial", compression=None
        ) as stream:
            stream.write(content)
        self.filesystem.move(partial, self.path)

    def beside(self, name: str) -> ArrowLocation:
        return ArrowLocation(self.filesystem, f"{self.path.rpartition('/')[0]}/{name}")

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != _arrow_fs().FileType.NotFound

    def names(self) -> list[str]:
        if self.filesystem.get_file_info(self.path).is_file:
            return [self.name]
        listed = self.filesystem.get_file_info(_arrow_fs().FileSelector(self.path, allow_not_found=True))
        return [info.base_name for info in listed]

    def download(self, local: Path) -> None:
        for name in [""] if self.filesystem.get_file_info(self.path).is_file else self._files():
            if ".." in Path(name).parts or Path(name).is_absolute():  # An object's key can be any text.
                raise OSError(f"the folder lists {name!r}, which lies outside it")
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            source = f"{self.path}/{name}".rstrip("/")
            _copy_file(self.filesystem, source, _arrow_fs().LocalFileSystem(), str(local / name))

    def upload(self, local: Path) -> None:
        for file in filter(Path.is_file, local.rglob("*")):
            target = self._new_file(file.relative_to(local).as_posix())
            _copy_file(_arrow_fs().LocalFileSystem(), str(file), self.filesystem, target)

    def rename(self, target: ArrowLocation, last: str = "") -> None:
        try:
            self.filesystem.move(self.path, target.path)
        except (OSError, NotImplementedError):  # An object store can move files, but not folders.
            if target.exists():
                raise
            for name in sorted(self._files(), key=lambda name: name == last):
                self.filesystem.move(f"{self.path}/{name}", target._new_file(name))
            self.delete()

    def delete(self) -> None:
        if self.filesystem.get_file_info(self.path).is_file:
            self.filesystem.delete_file(self.path)
        elif self.exists():
            self.filesystem.delete_dir(self.path)

    def _files(self) -> list[str]:
        found = self.filesystem.get_file_info(_arrow_fs().FileSelector(self.path, recursive=True))
        return [info.path[len(self.path) + 1 :] for info in found if info.is_file]

    def _new_file(self, name: str) -> str:
        """Makes the folder for a file under this location, and returns the file's path."""
        path = f"{self.path}/{name}"
        self.filesystem.create_dir(path.rpartition("/")[0])
        return path


def _copy_file(origin: Any, source: str, destination: Any, target: str) -> None:
    _arrow_fs().copy_files(source, target, source_filesystem=origin, destination_filesystem=destination)


def _arrow_fs() -> Any:
    import pyarrow.fs

    return pyarrow.fs
