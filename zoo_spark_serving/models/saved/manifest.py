"""The file that makes a folder a saved model: what it holds, and a digest of every other file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import platform
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...core.secret import is_variable_name
from ...version import __version__
from ..digests import short_digest
from ..files import MANIFEST, inside, read_json
from ..libraries import Versions

FORMAT_VERSION = 4
"""2 adds ``name_orders``; 3 adds tables, ``output_type`` and options; 4 adds ``traits``.

A folder gets the lowest that holds it.
"""


def write_manifest(folder: Path, content: dict[str, Any], libraries: Versions) -> None:
    """Call this last: it vouches for the files that are there."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _sha256(path) for path in files}
    writer = {"zoo-spark-serving": __version__, "python": platform.python_version(), "libraries": libraries}
    manifest = {"format_version": _format_of(content), "written_with": writer, **content, "files": digests}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


def _format_of(content: dict[str, Any]) -> int:
    """An older release must refuse what it would read in part."""
    if "traits" in content:
        return 4
    has_table = any("columns" in spec for spec in (content["inputs"] or {}).values())
    if has_table or "output_type" in content or "options" in content["model"]:
        return 3
    return 2 if "name_orders" in content else 1


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, once every file that it lists is found whole."""
    if not (folder / MANIFEST).is_file():
        raise ConfigError(f"it has no {MANIFEST}, so it is not a saved model, or not yet a whole one")
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"it was saved in folder format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade zoo-spark-serving"
        )
    if version not in range(1, FORMAT_VERSION + 1) or not isinstance(manifest.get("files"), dict):
        raise ConfigError(f"{MANIFEST} is damaged: it lacks format_version or files")
    for name, digest in manifest["files"].items():
        if not inside(folder, name).is_file():
            raise ConfigError(f"{name} is missing; the folder is incomplete or still being copied")
        if _sha256(inside(folder, name)) != digest:
            raise ConfigError(f"{name} differs from what was saved; it is damaged or still being copied")
    return manifest


def libraries_in(manifest: dict[str, Any]) -> Versions:
    """Those that wrote the folder. The first release did not record them."""
    return manifest.get("written_with", {}).get("libraries", {})


def secrets_named_in(file: Path) -> list[str]:
    """The variables of the folder's Secrets. A damaged manifest is reported when the folder is opened."""
    with contextlib.suppress(ConfigError, AttributeError, TypeError):
        return list(filter(is_variable_name, read_json(file).get("secrets", ())))
    return []


def manifest_digest(manifest: dict[str, Any]) -> str:
    return short_digest(hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest())


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
