"""Hugging Face folders, with their own preprocessing and labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch

from ....errors import ConfigError
from ....processing import Sigmoid, Softmax, TopK, chain
from ...base import Package, Step
from ...files import inside, read_json
from ..torch.module import TorchModule
from . import sentences
from .images import image_steps
from .modules import build_module
from .text import TextSettings, text_step

TOP_K = 5


def open_huggingface_folder(folder: Path, trust: bool) -> Package:
    stages = read_json(folder / "modules.json") if (folder / "modules.json").is_file() else []
    try:
        if not stages:
            return _open_task_model(folder, trust)
        kinds, paths = _kinds_of(stages), [inside(folder, stage["path"]) for stage in stages]
        if len(stages) == 1:
            return _open_lone_transformer(folder, paths[0], trust)
        return _open_sentence_model(folder, kinds, paths, trust)
    except KeyError as error:
        raise ConfigError(f"its configuration lacks {error}") from error


def task_of(config: dict[str, Any], has_image_processor: bool) -> str:
    architecture = (config.get("architectures") or ["Model"])[0]
    if architecture.endswith(("ForImageClassification", "ForImageClassificationWithTeacher")):
        return "image-classification"
    if architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    several_parts = config.get("is_encoder_decoder") or "text_config" in config
    if architecture.endswith("Model") and not architecture.endswith("HeadModel") and not several_parts:
        return "image-features" if has_image_processor else "text-features"
    raise ConfigError(
        f"it is a {architecture}. Image and text classifiers, sentence embeddings and plain encoders open by "
        "name; load any other with transformers and pass it, with preprocess=processing.Tokenize(tokenizer)"
    )


def _task_in(folder: Path) -> str:
    return task_of(read_json(folder / "config.json"), (folder / "preprocessor_config.json").is_file())


def _open_task_model(
    folder: Path, trust: bool, settings: TextSettings | None = None, activation: str | None = None
) -> Package:
    task = _task_in(folder)
    module = build_module(folder, {"task": task}, trust)
    if task.startswith("image"):
        preprocess = image_steps(folder, trust)
    else:
        # A vector per token must not gain rows from its neighbours' lengths.
        padding = task != "text-features"
        preprocess = text_step(folder, module.model, settings or TextSettings(), trust, padding)
    postprocess = _labelling(module.model.config, activation) if task.endswith("classification") else None
    return Package(TorchModule(module), preprocess.inputs, preprocess, postprocess)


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


def _open_lone_transformer(folder: Path, encoder: Path, trust: bool) -> Package:
    """A cross-encoder as sentence-transformers saves it, or an encoder without pooling."""
    task = _task_in(encoder)
    if task.startswith("image"):
        raise ConfigError(
            "it is a sentence-transformers model for images; load it yourself and pass a function"
        )
    settings = sentences.text_settings(encoder, task)
    if task == "text-classification":
        return _open_task_model(encoder, trust, settings, sentences.score_activation(folder))
    if sentences.embedding_size(folder):
        raise ConfigError("it sets truncate_dim, but has no Pooling module to make an embedding")
    return _open_task_model(encoder, trust, settings)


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
    return Package(TorchModule(module), tokenize.inputs, tokenize)
