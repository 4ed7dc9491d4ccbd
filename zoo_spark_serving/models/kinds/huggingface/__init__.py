"""Hugging Face models, by name or from a folder. The other files here import torch."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ...base import Package, Recipe
from ...files import WEIGHTS, inside, read_json
from ...opening import ModelKind, Opener


class HuggingFaceKind(ModelKind):
    uri_prefixes = ("hf://",)

    def open_uri(self, uri: str, opener: Opener) -> Package:
        from .download import open_hub_model

        return open_hub_model(uri.removeprefix("hf://"), opener.trust)

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        # config.json is a common name, so look inside.
        config = read_json(path / "config.json") if (path / "config.json").is_file() else None
        if (
            not (isinstance(config, dict) and "model_type" in config)
            and not (path / "modules.json").is_file()
        ):
            return None
        from .folder import open_huggingface_folder

        return open_huggingface_folder(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if "torch" not in sys.modules:
            return None
        from .modules import HeadedModel, TorchModule

        if type(package.recipe) is not TorchModule or not isinstance(package.recipe.module, HeadedModel):
            return None
        head = package.recipe.module.write(folder / WEIGHTS)
        return {"kind": "huggingface", "folder": WEIGHTS, "head": head}

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        if entry["kind"] != "huggingface":
            return None
        from .modules import read_module

        return read_module(inside(folder, entry["folder"]), entry["head"], opener.trust)
