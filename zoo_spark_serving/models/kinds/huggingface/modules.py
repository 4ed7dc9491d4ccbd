"""Opens a Hugging Face classifier or encoder as a plain torch module, with our own steps before and after it.

The module takes named tensors and returns one tensor, so that an engine such as ONNX Runtime can convert it.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ....core.errors import ConfigError
from ....processing import Sigmoid, Softmax, Tokenize, TopK, chain
from ...base import Package, Step
from ..torch.module import TorchModule
from .images import image_steps
from .pretrained import (
    load_preprocessor,
    load_pretrained,
    quiet_transformers,
    snapshot,
    token_limit,
    write_pretrained,
)
from .sentences import ModuleSettings, module_settings

TOP_K = 5  # A classifier gives this many labels, unless it is multi-label or a regression.
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_LAYERS_FILE = "layers.safetensors"
_TRIAL_TEXTS = ("It was OK.", " Naïve  café\n東京 42 @you ", "a film, " * 12)


class HeadedModel(torch.nn.Module):
    """A ``transformers`` model, with a dict ``head`` that says what to make of its output.

    A saved folder stores ``head`` in its manifest.
    ``head["task"]`` is text-classification, image-classification, text-features or image-features. A sentence
    embedding also has ``pooling``, the Dense and Normalize ``layers`` that follow, and the ``size`` to cut it to.
    A timm embedding names the model's ``output`` to take, which is otherwise the first.
    """

    def __init__(self, model: Any, head: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.layers = torch.nn.Sequential(*map(_layer, head.get("layers", ())))

    def write(self, folder: Path) -> None:
        write_pretrained(folder, self.model)
        if weights := self.layers.state_dict():
            safetensors.torch.save_file(weights, folder / _LAYERS_FILE)


class ImageModel(HeadedModel):
    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values, return_dict=True)[self.head.get("output", 0)]


class TextModel(HeadedModel):
    @property
    def takes_pairs(self) -> bool:
        return bool(self.head["task"] == "text-classification")

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **types)[0]
        if "pooling" not in self.head:
            return output
        pooled = torch.cat([_pool(mode, output, attention_mask) for mode in self.head["pooling"]], dim=1)
        embedding = self.layers(pooled)
        return embedding[:, : self.head["size"]] if self.head.get("size") else embedding


class _UnitLength(torch.nn.Module):
    def forward(self, vectors: Any) -> Any:
        return torch.nn.functional.normalize(vectors, dim=1)


def _layer(spec: dict[str, Any]) -> torch.nn.Module:
    if spec["kind"] == "normalize":
        return _UnitLength()
    if spec["activation"] not in _ACTIVATIONS:
        raise ConfigError(
            f"its Dense layer has the activation {spec['activation']}; known are {_ACTIVATIONS}"
        )
    linear = torch.nn.Linear(spec["inputs"], spec["outputs"], spec["bias"])
    return torch.nn.Sequential(linear, getattr(torch.nn, spec["activation"])())


def _pool(mode: str, tokens: Any, attention_mask: Any) -> Any:
    """Makes one vector of a text's token vectors, as sentence-transformers does. The padding is on the right."""
    if mode == "cls":
        return tokens[:, 0]
    if mode == "lasttoken":
        last = (attention_mask.sum(dim=1) - 1).clamp(min=0)
        return tokens.gather(1, last[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
    mask = attention_mask.unsqueeze(2).to(tokens.dtype)
    if mode == "max":
        return tokens.masked_fill(mask == 0, -torch.inf).amax(dim=1)
    weights = mask * mask.cumsum(dim=1) if mode == "weightedmean" else mask
    total = weights.sum(dim=1).clamp(min=1e-9)
    return (tokens * weights).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def open_as_module(folder: Path, task: str, trust: bool) -> Package:
    try:
        settings = module_settings(folder, task)
        module, task = _build_module(settings.encoder, settings.head, trust), settings.head["task"]
        for layer, path in zip(module.layers, settings.layer_folders, strict=True):
            if not isinstance(layer, _UnitLength):
                weights = safetensors.torch.load_file(path / "model.safetensors")
                layer[0].load_state_dict(
                    {name.removeprefix("linear."): each for name, each in weights.items()}
                )
        if task.startswith("image"):
            preprocess = image_steps(settings.encoder, trust)
        else:
            preprocess = _text_step(settings, module.model, trust)
        is_classifier = task.endswith("classification")
        postprocess = _label_steps(module.model.config, settings.activation) if is_classifier else None
    except KeyError as error:
        raise ConfigError(f"its configuration lacks {error}") from error
    return Package(snapshot(module), preprocess.inputs, preprocess, postprocess)


def read_module(folder: Path, head: dict[str, Any], trust: bool) -> TorchModule:
    """Reads what ``HeadedModel.write`` wrote."""
    module = _build_module(folder, head, trust)
    if module.layers.state_dict():
        module.layers.load_state_dict(safetensors.torch.load_file(folder / _LAYERS_FILE))
    return snapshot(module)


def _build_module(folder: Path, head: dict[str, Any], trust: bool) -> HeadedModel:
    kind = ImageModel if head["task"].startswith("image") else TextModel
    return kind(load_pretrained(folder, head["task"], trust), head)


def _text_step(settings: ModuleSettings, model: Any, trust: bool) -> Tokenize:
    tokenizer = load_preprocessor(settings.encoder, "tokenizer", trust)
    # A model that gives a vector for each token would give vectors for the padding too.
    may_pad = "pooling" in settings.head or settings.head["task"] != "text-features"
    with quiet_transformers():
        if settings.lower_case:
            from tokenizers.normalizers import Lowercase, Sequence

            backend = tokenizer.backend_tokenizer
            backend.normalizer = Sequence([Lowercase(), *filter(None, [backend.normalizer])])
        types = ["token_type_ids"] if "token_type_ids" in tokenizer.model_input_names else []
        limit = token_limit(model, tokenizer, settings.max_length)
        step = Tokenize(tokenizer, limit, True, ["input_ids", "attention_mask", *types], padding=may_pad)
        _check_same_tokens(step, tokenizer)
    return step if settings.truncate else replace(step, truncate=False)


def _check_same_tokens(step: Tokenize, tokenizer: Any) -> None:
    """Refuses a tokenizer if ``step`` gives other tokens than it does for a few trial texts.

    Some tokenizer classes do part of their work in Python, and ``Tokenize`` runs only the Rust part.
    """
    for text in _TRIAL_TEXTS:
        expected = tokenizer([text], truncation=bool(step.max_length), max_length=step.max_length)
        got = step(np.array([text], object))
        tokens = got[0] if isinstance(got, list) else {name: batch[0] for name, batch in got.items()}
        for name, (values,) in expected.items():
            if name not in tokens or tokens[name].tolist() != values:
                raise ConfigError(
                    f"its {type(tokenizer).__name__} gives {name} that Tokenize does not reproduce; load the "
                    "model with transformers and pass it, with a preprocess function that calls the tokenizer"
                )


def _label_steps(config: Any, activation: str | None) -> Step | None:
    """Gives the scores that a ``transformers`` pipeline would, unless a cross-encoder names its own activation."""
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if activation == "Identity" or (not activation and config.problem_type == "regression"):
        return TopK(len(labels), labels)
    if activation == "Sigmoid" or config.problem_type == "multi_label_classification" or len(labels) == 1:
        # Any number of labels can apply, so all are kept.
        return chain([Sigmoid(), TopK(len(labels), labels)])
    return chain([Softmax(), TopK(TOP_K, labels)])
