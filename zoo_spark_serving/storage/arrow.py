"""Object stores through pyarrow, for a process that has no JVM."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs as arrow_fs

from .base import RemoteLocation


@dataclass(frozen=True)
class ArrowLocation(RemoteLocation):
    filesystem: Any
    path: str

    @classmethod
    def of(cls, uri: str) -> ArrowLocation:
        scheme, _, rest = uri.partition(":")
        return cls(*arrow_fs.FileSystem.from_uri(f"{'s3' if scheme in ('s3a', 's3n') else scheme}:{rest}"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def beside(self, name: str) -> ArrowLocation:
        return ArrowLocation(self.filesystem, f"{self.path.rpartition('/')[0]}/{name}")

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != arrow_fs.FileType.NotFound

    def names(self) -> list[str]:
        if self.filesystem.get_file_info(self.path).is_file:
            return [self.name]
        listed = self.filesystem.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return [info.base_name for info in listed]

    def download(self, local: Path) -> None:
        for name in [""] if self.filesystem.get_file_info(self.path).is_file else self._files():
            if ".." in Path(name).parts or Path(name).is_absolute():  # An object's key can be any text.
                raise OSError(f"the folder lists {name!r}, which lies outside it")
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            source = f"{self.path}/{name}".rstrip("/")
            _copy_file(self.filesystem, source, arrow_fs.LocalFileSystem(), str(local / name))

    def upload(self, local: Path) -> None:
        for file in filter(Path.is_file, local.rglob("*")):
            target = self._new_file(file.relative_to(local).as_posix())
            _copy_file(arrow_fs.LocalFileSystem(), str(file), self.filesystem, target)

    def rename(self, target: ArrowLocation, last: str = "") -> None:
        try:
            self.filesystem.move(self.path, target.path)
        except (OSError, NotImplementedError):  # Object stores move only files.
            if target.exists():
                raise
            for name in sorted(self._files(), key=lambda name: name == last):
                self.filesystem.move(f"{self.path}/{name}", target._new_file(name))
            self.delete()

    def delete(self) -> None:
        if self.exists():
            self.filesystem.delete_dir(self.path)

    def _files(self) -> list[str]:
        found = self.filesystem.get_file_info(arrow_fs.FileSelector(self.path, recursive=True))
        return [info.path[len(self.path) + 1 :] for info in found if info.is_file]

    def _new_file(self, name: str) -> str:
        """Its path, once its folder exists."""
        path = f"{self.path}/{name}"
        self.filesystem.create_dir(path.rpartition("/")[0])
        return path


def _copy_file(origin: Any, source: str, destination: Any, target: str) -> None:
    arrow_fs.copy_files(source, target, source_filesystem=origin, destination_filesystem=destination)
