"""Hugging Face folders, with their own preprocessing and labels."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch

from ....core.errors import ConfigError
from ....processing import Sigmoid, Softmax, TopK, chain
from ...base import Package, Step
from ...files import inside, read_json
from ...options import Model
from . import sentences
from .choice import EMBEDDING, FEATURES, RANKING, task_in
from .copies import snapshot
from .encoders import open_encoder
from .images import image_steps
from .modules import build_module
from .pipelines import open_pipeline
from .tasks.labels import TOP_K
from .text import TextSettings, text_step

_CLASSIFIERS = ("text-classification", "image-classification")


def open_huggingface_folder(folder: Path, options: Model, trust: bool) -> Package:
    """Classifiers and encoders become a module with our own steps, unless the options need their library."""
    task, is_plain = folder_task(folder, options.task), not (options.params or options.method)
    has_prompt = sentences.has_default_prompt(folder)
    if has_prompt and task not in (EMBEDDING, RANKING):
        raise ConfigError(f'it puts a default prompt before every text; pass zs.Model(..., task="{RANKING}")')
    is_embedding = task == EMBEDDING and len(_stages(folder)) > 1 and not has_prompt
    if task == FEATURES or (is_plain and (is_embedding or task in _CLASSIFIERS)):
        package = _open_module(folder, trust, task, options.long_text == "cut")
    else:
        package = open_with_library(folder, replace(options, task=task), trust)
    return replace(package, task=options.task)


def open_with_library(folder: Path, options: Model, trust: bool) -> Package:
    """For a task that the folder is known to have."""
    task = str(options.task)
    if task in (EMBEDDING, RANKING):
        _open_module(folder, trust, task)  # for its checks of trust, weights and settings
        return open_encoder(folder, task, trust).as_package()
    if _stages(folder):  # A pipeline would not read its settings.
        raise ConfigError(f'it is a cross-encoder; to give it options, pass zs.Model(..., task="{RANKING}")')
    return open_pipeline(folder, task, options, trust).as_package()


def folder_task(folder: Path, asked: str | None) -> str:
    """Needs only the folder's settings, and no weights."""
    stages = _stages(folder)
    if len(stages) > 1:
        if asked not in (None, EMBEDDING, FEATURES):
            raise ConfigError(f"it makes sentence embeddings, and cannot do {asked}; leave task= out")
        return EMBEDDING
    encoder = inside(folder, stages[0].get("path", "")) if stages else folder
    if not (encoder / "config.json").is_file():
        raise ConfigError(f"it has no config.json, so it is {_not_transformers(folder)}")
    return task_in(encoder, asked)


def _not_transformers(folder: Path) -> str:
    if (folder / "adapter_config.json").is_file():
        return "an adapter alone; merge it into its base model and save that"
    if (folder / "model_index.json").is_file():
        return "a diffusers pipeline; load it with diffusers and pass a function that calls it"
    return "not a transformers or timm model; download its ONNX or torch file and pass that"


def _stages(folder: Path) -> list[dict[str, Any]]:
    return read_json(folder / "modules.json") if (folder / "modules.json").is_file() else []


def _open_module(folder: Path, trust: bool, task: str, cuts: bool = False) -> Package:
    stages = _stages(folder)
    try:
        if not stages:
            return _open_task_model(folder, _head_of(folder, task), trust, TextSettings(cuts=cuts))
        kinds, paths = _kinds_of(stages), [inside(folder, stage["path"]) for stage in stages]
        if len(stages) == 1:
            return _open_lone_transformer(folder, paths[0], _head_of(paths[0], task), trust)
        return _open_sentence_model(folder, kinds, paths, trust)
    except KeyError as error:
        raise ConfigError(f"its configuration lacks {error}") from error


def _head_of(folder: Path, task: str) -> str:
    if task in (FEATURES, EMBEDDING):
        return "image-features" if (folder / "preprocessor_config.json").is_file() else "text-features"
    return "text-classification" if task == RANKING else task


def _open_task_model(
    folder: Path, task: str, trust: bool, settings: TextSettings, activation: str | None = None
) -> Package:
    module = build_module(folder, {"task": task}, trust)
    if task.startswith("image"):
        preprocess = image_steps(folder, trust)
    else:
        # A vector per token must not gain rows from its neighbours' lengths.
        padding = task != "text-features"
        preprocess = text_step(folder, module.model, settings, trust, padding)
    postprocess = _labelling(module.model.config, activation) if task.endswith("classification") else None
    return Package(snapshot(module), preprocess.inputs, preprocess, postprocess)


def _labelling(config: Any, activation: str | None) -> Step | None:
    """The scores that transformers' pipelines give, unless a cross-encoder names its own activation."""
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if activation == "Identity" or (not activation and config.problem_type == "regression"):
        return TopK(len(labels), labels)
    if activation == "Sigmoid" or config.problem_type == "multi_label_classification" or len(labels) == 1:
        return chain([Sigmoid(), TopK(len(labels), labels)])  # Any number of them can apply.
    return chain([Softmax(), TopK(TOP_K, labels)])


def _kinds_of(stages: list[dict[str, Any]]) -> list[str]:
    kinds = [stage["type"].rpartition(".")[2] for stage in stages]
    own_code = not all(stage["type"].startswith("sentence_transformers.") for stage in stages)
    starts_well = kinds[:2] in (["Transformer"], ["Transformer", "Pooling"])
    if own_code or not starts_well or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ConfigError(
            f"its modules are {', '.join(stage['type'] for stage in stages)}; expected "
            "sentence-transformers' Transformer and Pooling, then any of Dense and Normalize"
        )
    return kinds


def _open_lone_transformer(folder: Path, encoder: Path, task: str, trust: bool) -> Package:
    """A cross-encoder as sentence-transformers saves it, or an encoder without pooling."""
    if task.startswith("image"):
        raise ConfigError(
            "it is a sentence-transformers model for images; load it yourself and pass a function"
        )
    settings = sentences.text_settings(encoder, task)
    if task == "text-classification":
        return _open_task_model(encoder, task, trust, settings, sentences.score_activation(folder))
    if sentences.embedding_size(folder):
        raise ConfigError("it sets truncate_dim, but has no Pooling module to make an embedding")
    return _open_task_model(encoder, task, trust, settings)


def _open_sentence_model(folder: Path, kinds: list[str], paths: list[Path], trust: bool) -> Package:
    encoder, pooling, *rest = paths
    size, settings = sentences.embedding_size(folder), sentences.text_settings(encoder, "text-features")
    layers = [sentences.layer_spec(kind, path) for kind, path in zip(kinds[2:], rest, strict=True)]
    head = {"task": "text-features", "pooling": sentences.poolings(pooling), "layers": layers, "size": size}
    module = build_module(encoder, head, trust)
    for kind, path, layer in zip(kinds[2:], rest, module.layers, strict=True):
        if kind == "Dense":
            weights = safetensors.torch.load_file(path / "model.safetensors")
            layer[0].load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    tokenize = text_step(encoder, module.model, settings, trust)
    return Package(snapshot(module), tokenize.inputs, tokenize)
