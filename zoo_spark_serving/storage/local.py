"""This machine's disk, without Spark."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LocalLocation:
    path: Path

    @classmethod
    def of(cls, path: str) -> LocalLocation:
        return cls(Path(path.removeprefix("file:")).expanduser().resolve())

    @property
    def name(self) -> str:
        return self.path.name

    def beside(self, name: str) -> LocalLocation:
        return LocalLocation(self.path.with_name(name))

    def exists(self) -> bool:
        return self.path.exists()

    def names(self) -> list[str]:
        return os.listdir(self.path) if self.path.is_dir() else [""] * self.exists()

    def rename(self, target: LocalLocation, last: str = "") -> None:
        self.path.rename(target.path)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextlib.contextmanager
    def written_locally(self) -> Iterator[Path]:
        yield self.path
        # Or a power cut after a rename could leave the new name on empty files.
        for path in filter(Path.is_file, self.path.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
