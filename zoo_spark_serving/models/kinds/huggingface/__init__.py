"""Hugging Face models, by name, from a folder or as live objects. Most other files here import torch."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....core.errors import require_torch
from ...base import Package, Recipe
from ...files import WEIGHTS, inside, read_json
from ...opening import ModelKind, Opener, with_options
from ...options import Model
from .choice import EMBEDDING, RANKING, is_timm


class HuggingFaceKind(ModelKind):
    uri_prefixes = ("hf://",)

    def open_object(self, model: Any, opener: Opener) -> Package | None:
        classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(model).__mro__}
        if ("transformers", "Pipeline") in classes:
            from .pipelines import open_live_pipeline

            return open_live_pipeline(model, opener.options)
        for name, task in (("SentenceTransformer", EMBEDDING), ("CrossEncoder", RANKING)):
            if ("sentence_transformers", name) in classes and opener.options.method != "forward":
                from .encoders import open_live_encoder

                return open_live_encoder(model, task, opener.options)
        return None

    def open_uri(self, uri: str, opener: Opener) -> Package:
        require_torch("hf")
        from .download import open_hub_model

        return open_hub_model(uri.removeprefix("hf://"), opener.options, opener.trust)

    def pinned_uri(self, uri: str) -> str:
        from .download import pinned_name

        return f"hf://{pinned_name(uri.removeprefix('hf://'))}"

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if not _is_model_folder(path, opener):
            return None
        require_torch("hf")
        from .folder import open_huggingface_folder

        return open_huggingface_folder(path, opener.options, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if "torch" not in sys.modules:
            return None
        from .encoders import SentenceModel
        from .modules import HeadedModel, TorchModule
        from .pipelines import PipelineModel

        if isinstance(package.recipe, PipelineModel | SentenceModel):
            options = package.recipe.write(folder / WEIGHTS)
            return {"kind": "huggingface", "folder": WEIGHTS, "options": options} if options else None
        if type(package.recipe) is not TorchModule or not isinstance(package.recipe.module, HeadedModel):
            return None
        head = package.recipe.module.write(folder / WEIGHTS)
        return {"kind": "huggingface", "folder": WEIGHTS, "head": head}

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        if entry["kind"] != "huggingface":
            return None
        require_torch("hf")
        from .folder import open_with_library
        from .modules import read_module

        if "options" in entry:
            options = Model(None, **entry["options"])
            package = open_with_library(inside(folder, entry["folder"]), options, opener.trust)
            return with_options(replace(package, task=options.task), options).recipe
        return read_module(inside(folder, entry["folder"]), entry["head"], opener.trust)


def _is_model_folder(path: Path, opener: Opener) -> bool:
    # config.json is a common name, so look inside.
    config = read_json(path / "config.json") if (path / "config.json").is_file() else None
    if (isinstance(config, dict) and "model_type" in config) or (path / "modules.json").is_file():
        return True
    is_named_in_refusal = any((path / name).is_file() for name in ("adapter_config.json", "model_index.json"))
    return (is_timm(config) or is_named_in_refusal) and not opener.model_files(path)  # An export comes first.
