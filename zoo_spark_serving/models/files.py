"""Finding, checking and reading the files in a model's folder. Every kind of model shares these helpers."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from ..core.errors import ConfigError
from ..core.text import decode_text
from .pickling import CODE_LOCK

MANIFEST = "zoo-model.json"
"""The file that marks a folder as a model that this package saved."""
WEIGHTS = "weights"
"""The subfolder that holds a saved model's own file.

If that file were at the top, a half-copied folder could open as a bare model without its steps.
"""

_FOREIGN = {
    ".pb": "frozen TensorFlow", ".tflite": "TensorFlow Lite", ".params": "MXNet",
    ".caffemodel": "Caffe", ".prototxt": "Caffe", ".model": "BigDL", ".bigdl": "BigDL",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"


def check_content(path: Path) -> None:
    start = first_bytes(path, len(_LFS_POINTER))
    if not start:
        raise ConfigError(f"{path.name} is empty")
    if start == _LFS_POINTER:
        raise ConfigError(f"{path.name} is a Git LFS pointer, not the model; run git lfs pull")


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            yield chunk


def refuse_foreign(path: Path) -> None:
    """Refuses a file of a framework that this package cannot run, and says what to do instead."""
    if maker := _FOREIGN.get(path.suffix.lower()):
        raise ConfigError(f"{path.name} looks like a {maker} model; convert it to ONNX to score it")


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder without its hidden files, such as Hadoop's checksums and macOS's resource forks."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def only_model_file(folder: Path, suffixes: tuple[str, ...], found: list[Path] | None = None) -> Path:
    """Returns the folder's one model file, and raises if it has none or several.

    If the caller passes the candidates as ``found``, they are used in place of the files with these ``suffixes``.
    """
    entries = visible_entries(folder)
    found = found or [path for path in entries if path.is_file() and path.suffix.lower() in suffixes]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"it holds several models ({', '.join(path.name for path in found)}); name one")
    if (folder / WEIGHTS).is_dir():
        raise ConfigError(f"it has {WEIGHTS}/ but no {MANIFEST}; it is incomplete or still being copied")
    if versions := [path.name for path in entries if (path / MANIFEST).is_file()]:
        raise ConfigError(
            f"it holds saved models ({', '.join(versions[:8])}); name one, serve them as ModelVersions(folder) "
            "(--follow), or choose by a column with zs.PerKey(folder, key=...)"
        )
    for path in entries:
        refuse_foreign(path)
    listing = ", ".join(path.name + "/" * path.is_dir() for path in entries[:8]) or "nothing"
    raise ConfigError(f"it holds no model file ({', '.join(suffixes)}); it holds {listing}")


def weights_beside(file: Path) -> str | None:
    """Returns the name of the file in which an ONNX or OpenVINO model may keep its weights."""
    return {".onnx": f"{file.name}.data", ".xml": f"{file.stem}.bin"}.get(file.suffix)


def folder_marked_by(marker: str, path: Path) -> Path | None:
    """Returns the folder, if ``path`` is a folder with a file called ``marker``, or is that file."""
    return path if (path / marker).is_file() else path.parent if path.name == marker else None


def read_json(path: Path) -> Any:
    text = decode_text(path.read_bytes(), path.name)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{path.name} is not whole JSON: {error}") from None


def inside(folder: Path, name: str) -> Path:
    """Returns the path of a file that a model names, with either kind of slash. It must be inside the folder."""
    relative = PureWindowsPath(name)
    if relative.anchor or ".." in relative.parts:
        raise ConfigError(f"it names the file {name!r}, which lies outside its own folder")
    return folder.joinpath(*relative.parts)


class BundledCode:
    """The Python files in a model's folder, which can be imported only within ``visible``.

    There they hide any other modules of the same names. So two models may each have their own ``features.py``.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder.absolute())
        self._modules: dict[str, ModuleType] = {}
        entries = folder.iterdir() if folder.is_dir() else ()
        self.names = frozenset(entry.stem for entry in entries if _is_importable(entry))
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def visible(self) -> Iterator[None]:
        if not self.names:
            yield
            return
        with CODE_LOCK:
            hidden, writes = self._swap_in(self._modules), sys.dont_write_bytecode
            sys.path.insert(0, self._folder)
            sys.dont_write_bytecode = True  # We must not write __pycache__ into the user's folder.
            try:
                yield
            finally:
                sys.dont_write_bytecode = writes
                sys.path[:] = [entry for entry in sys.path if entry != self._folder]
                self._modules = self._swap_in(hidden)

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Puts ``modules`` into ``sys.modules``, and returns those that it took out to make room."""
        taken = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
        before = {name: sys.modules.pop(name) for name in taken}
        sys.modules.update(modules)
        return before


def _is_importable(entry: Path) -> bool:
    if entry.stem in sys.stdlib_module_names:  # Hiding one of those would break other libraries.
        return False
    return entry.suffix == ".py" or (entry.is_dir() and any(entry.rglob("*.py")))
