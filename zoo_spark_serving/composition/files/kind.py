"""Composed models as a kind of model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...models.base import Package, Recipe
from ...models.files import MANIFEST
from ...models.opening import ModelKind, Opener
from ..base import Composed
from .folder import read_composed, write_composed


class ComposedKind(ModelKind):
    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if path.suffix.lower() not in (".yaml", ".yml", ".json") or path.name == MANIFEST or path.is_dir():
            return None
        from .spec import open_spec_file  # which imports pydantic

        return open_spec_file(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        return (
            write_composed(package.recipe, package, folder) if isinstance(package.recipe, Composed) else None
        )

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        return read_composed(entry, folder, opener) if entry["kind"] == "composed" else None
