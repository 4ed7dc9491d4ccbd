"""Finding and checking the files of a model, whatever its kind."""

from __future__ import annotations

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from ..core.errors import ConfigError

MANIFEST = "zoo-model.json"
"""The file that makes a folder a model that we saved."""
WEIGHTS = "weights"
"""One level down in such a folder, so that half a copy cannot pass for a bare model and score without its steps."""

_FOREIGN = {
    ".pb": "TensorFlow", ".h5": "Keras", ".keras": "Keras", ".tflite": "TensorFlow Lite", ".params": "MXNet",
    ".caffemodel": "Caffe", ".prototxt": "Caffe", ".model": "BigDL", ".bigdl": "BigDL",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"


def check_content(path: Path) -> None:
    start = first_bytes(path, len(_LFS_POINTER))
    if not start:
        raise ConfigError(f"{path.name} is empty")
    if path.suffix.lower() == ".keras":  # It is a zip archive, as torch's files are.
        refuse_foreign(path)
    if start == _LFS_POINTER:
        raise ConfigError(f"{path.name} is a Git LFS pointer, not the model; run git lfs pull")


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def refuse_foreign(path: Path) -> None:
    if maker := _FOREIGN.get(path.suffix.lower()):
        raise ConfigError(f"{path.name} looks like a {maker} model; convert it to ONNX to score it")


def visible_entries(folder: Path) -> list[Path]:
    """Without Hadoop's checksum files and macOS's resource forks."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def only_model_file(folder: Path, suffixes: tuple[str, ...], found: list[Path] | None = None) -> Path:
    entries = visible_entries(folder)
    found = found or [path for path in entries if path.is_file() and path.suffix.lower() in suffixes]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"it holds several models ({', '.join(path.name for path in found)}); name one")
    if (folder / WEIGHTS).is_dir():
        raise ConfigError(f"it has {WEIGHTS}/ but no {MANIFEST}; it is incomplete or still being copied")
    for path in entries:
        refuse_foreign(path)
    listing = ", ".join(path.name + "/" * path.is_dir() for path in entries[:8]) or "nothing"
    raise ConfigError(f"it holds no model file ({', '.join(suffixes)}); it holds {listing}")


def weights_beside(file: Path) -> str | None:
    """The name of the file in which exporters put this model's weights, if they keep them apart."""
    return {".onnx": f"{file.name}.data", ".xml": f"{file.stem}.bin"}.get(file.suffix)


def folder_marked_by(marker: str, path: Path) -> Path | None:
    """The folder, if ``path`` is one that holds a file of this name, or is that file."""
    return path if (path / marker).is_file() else path.parent if path.name == marker else None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"{path.name} is not whole JSON: {error}") from None


def inside(folder: Path, name: str) -> Path:
    """A file that a model names, with either kind of slash. It may not lie outside the model's folder."""
    relative = PureWindowsPath(name)
    if relative.anchor or ".." in relative.parts:
        raise ConfigError(f"it names the file {name!r}, which lies outside its own folder")
    return folder.joinpath(*relative.parts)
