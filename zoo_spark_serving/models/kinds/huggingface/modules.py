"""A ``transformers`` model as a plain module: named tensors in, one tensor out, pooling inside."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ....core.errors import ConfigError, ScoringError, require, require_trust, reraised
from ...files import read_json
from ..torch.module import TorchModule
from .choice import is_t5, is_timm
from .copies import snapshot
from .versions import check_version, renamed_settings, write_trial

AUTO_CLASSES = {
    "image-classification": "AutoModelForImageClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "image-features": "AutoModel",
    "text-features": "AutoModel",
    "token-classification": "AutoModelForTokenClassification",
    "zero-shot-classification": "AutoModelForSequenceClassification",
    "object-detection": "AutoModelForObjectDetection",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "automatic-speech-recognition": "AutoModelForSpeechSeq2Seq",
}
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_LAYERS_FILE = "layers.safetensors"


class HeadedModel(torch.nn.Module):
    """``head`` is plain data: ``task``, and for embeddings ``pooling``, ``layers`` and ``size``."""

    def __init__(self, model: Any, head: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.layers = torch.nn.Sequential(*map(_layer, head.get("layers", ())))

    def write(self, folder: Path) -> dict[str, Any]:
        """Save the weights as safetensors, and return the head."""
        write_pretrained(folder, self.model)
        if weights := self.layers.state_dict():
            safetensors.torch.save_file(weights, folder / _LAYERS_FILE)
        return self.head


class ImageModel(HeadedModel):
    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values, return_dict=True)[0]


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


def build_module(folder: Path, head: dict[str, Any], trust: bool) -> HeadedModel:
    kind = ImageModel if head["task"].startswith("image") else TextModel
    return kind(load_pretrained(folder, head["task"], trust), head)


def read_module(folder: Path, head: dict[str, Any], trust: bool) -> TorchModule:
    """The reverse of ``HeadedModel.write``."""
    module = build_module(folder, head, trust)
    if module.layers.state_dict():
        module.layers.load_state_dict(safetensors.torch.load_file(folder / _LAYERS_FILE))
    return snapshot(module)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and load reports, and with its failures as ours."""
    library = require("transformers", "hf")
    logging = library.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with reraised(ConfigError, "transformers failed", unless=ScoringError), _naming_timm():
            yield library
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _naming_timm() -> Iterator[None]:
    """Many image models use it or torchvision for a part, which their config.json does not say."""
    try:
        yield
    except ImportError as error:
        for name in ("timm", "torchvision"):
            if name in str(error).lower():
                require(name, "timm")
        raise


def write_pretrained(folder: Path, model: Any) -> None:
    with quiet_transformers():
        # Saving changes the configuration, and with it the digest of the model in use.
        written = copy.copy(model)
        written.config = copy.deepcopy(model.config)
        if generation := copy.deepcopy(vars(model).get("generation_config")):
            # The library checks a changed one more strictly than many published ones would pass.
            generation._original_object_hash, written.generation_config = hash(generation), generation
        written.save_pretrained(folder)
        write_trial(folder, model)


def load_pretrained(folder: Path, task: str, trust: bool) -> Any:
    has_safetensors = any(folder.glob("model*.safetensors*"))
    with quiet_transformers() as library:
        _check_trust(folder, has_safetensors, trust)
        model, report = getattr(
            library, _auto_class(read_json(folder / "config.json"), task)
        ).from_pretrained(
            folder,
            local_files_only=True,
            trust_remote_code=trust,
            use_safetensors=has_safetensors,
            output_loading_info=True,
            **{"torch_dtype" if library.__version__.startswith("4.") else "dtype": torch.float32},
            **renamed_settings(folder, library),
            **_timm_settings(read_json(folder / "config.json")),
        )
        check_version(folder, model, library.__version__)
    missing = sorted(report["missing_keys"])
    if task.endswith("features") and any(key.startswith("pooler.") for key in missing):
        model.pooler, missing = None, [key for key in missing if not key.startswith("pooler.")]  # never used
    if missing:
        raise ConfigError(
            f"it lacks the weights {', '.join(missing[:4])}, which would be random; train it first"
        )
    for part in model.modules():  # Where it was read from is no part of the model, nor of its digest.
        if hasattr(part, "name_or_path"):
            part.name_or_path = part.config.name_or_path = ""
    return model


def _auto_class(config: dict[str, Any], task: str) -> str:
    if task == "text-features" and is_t5(config):
        return "AutoModelForTextEncoding"
    is_ctc = (config.get("architectures") or [""])[0].endswith("ForCTC")
    return "AutoModelForCTC" if is_ctc else AUTO_CLASSES[task]


def _timm_settings(config: dict[str, Any]) -> dict[str, Any]:
    """timm writes a fine-tuned model's number of classes among its arguments, and transformers passes it twice."""
    arguments = dict(config.get("model_args") or {}) if is_timm(config) else {}
    if "num_classes" not in arguments:
        return {}
    del arguments["num_classes"]
    return {"model_args": arguments}


def _check_trust(folder: Path, has_safetensors: bool, trust: bool) -> None:
    config = read_json(folder / "config.json")
    if "auto_map" in config:
        # Also where the library knows the model type: its own class may not be the author's.
        require_trust(trust, "it brings Python code of its own (auto_map in config.json)")
    if "quantization_config" in config or _names_a_kernel(config):
        require_trust(trust, "its config.json asks for compiled kernels")
    if not has_safetensors and any(folder.glob("pytorch_model*.bin")):
        require_trust(trust, "its weights are a pickle (pytorch_model.bin)", "or save them as safetensors")
    if (folder / "adapter_config.json").exists():
        raise ConfigError("it is an adapter; merge it into its base model and save that")


def _names_a_kernel(config: dict[str, Any]) -> bool:
    """An implementation of the form owner/name is fetched from the Hub and imported."""
    return any(
        "/" in str(value) if "_implementation" in key else isinstance(value, dict) and _names_a_kernel(value)
        for key, value in config.items()
    )


def _layer(spec: dict[str, Any]) -> torch.nn.Module:
    if spec["kind"] == "normalize":
        return _UnitLength()
    if spec["activation"] not in ACTIVATIONS:
        raise ConfigError(f"its Dense layer has the activation {spec['activation']}; known are {ACTIVATIONS}")
    linear = torch.nn.Linear(spec["inputs"], spec["outputs"], spec["bias"])
    return torch.nn.Sequential(linear, getattr(torch.nn, spec["activation"])())


def _pool(mode: str, tokens: Any, attention_mask: Any) -> Any:
    """Padding is on the right."""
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
