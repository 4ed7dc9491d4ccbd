"""``hf://owner/name[@revision]``. Only the driver downloads: workers get the model as they get any other."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ....errors import ConfigError, describe, require
from ...base import Package
from ...files import read_json
from .folder import open_huggingface_folder, task_of

_SETTINGS = ["*.json", "*.txt", "*.model"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


def open_hub_model(name: str, trust: bool) -> Package:
    repository, _, revision = name.strip("/").partition("@")
    folder = _download(repository, revision or None, _SETTINGS + ["*.py"] * trust)
    if not (folder / "modules.json").is_file():  # Refuse before fetching gigabytes.
        if not (folder / "config.json").is_file():
            raise ConfigError("it has no config.json, so it is not a transformers model")
        task_of(read_json(folder / "config.json"), has_image_processor=False)
    commit = folder.name  # The branch could move between two calls.
    _download(repository, commit, ["model*.safetensors", "*/model*.safetensors"])
    if not any(folder.rglob("*.safetensors")):
        if not trust:
            raise ConfigError("it has no safetensors weights; pass trust=True to load its pickled ones")
        _download(repository, commit, ["*pytorch_model*.bin"])
    return dataclasses.replace(open_huggingface_folder(folder, trust), version=f"{repository}@{commit[:12]}")


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "hf")
    try:
        folder = hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
        )
    except Exception as error:
        raise ConfigError(
            f"the download failed ({describe(error)}). Check the name (hf://owner/name), and set HF_TOKEN "
            "for a private model"
        ) from error
    return Path(folder)
