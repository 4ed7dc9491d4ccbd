"""``hf://owner/name[@revision]``. Only the driver downloads: workers get the model as they get any other."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ....core.errors import ConfigError, describe, require
from ...base import Package
from ...options import Model
from .folder import folder_task, open_huggingface_folder

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


def open_hub_model(name: str, options: Model, trust: bool) -> Package:
    repository, _, revision = name.strip("/").partition("@")
    folder = _download(repository, revision or None, _SETTINGS + ["*.py"] * trust)
    folder_task(folder, options.task)  # Refuse before fetching gigabytes.
    commit = folder.name  # The branch could move between two calls.
    _download(repository, commit, ["model*.safetensors", "*/model*.safetensors"])
    if not any(folder.rglob("*.safetensors")):
        if not trust:
            raise ConfigError("it has no safetensors weights; pass trust=True to load its pickled ones")
        _download(repository, commit, ["*pytorch_model*.bin"])
    package = open_huggingface_folder(folder, options, trust)
    return dataclasses.replace(package, version=f"{repository}@{commit[:12]}")


def pinned_name(name: str) -> str:
    repository, _, revision = name.strip("/").partition("@")
    return f"{repository}@{_download(repository, revision or None, _SETTINGS).name}"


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
