"""Loads and saves the files of ``transformers`` models. Both ``modules.py`` and ``library.py`` load through here.

Nothing here uses the network. Code and pickles in a folder are run only with ``trust=True``.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ....core.errors import ConfigError, ScoringError, require, require_trust, reraised
from ....processing.text import NO_LIMIT
from ...files import read_json
from ..torch.module import TorchModule
from .choice import is_t5, is_timm, optional_json
from .versions import check_version, renamed_settings, write_trial

_AUTO_CLASSES = {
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
# For each kind of preprocessor: the class that loads it, and its files, of which a folder must have one.
_PREPROCESSORS = {
    "tokenizer": ("AutoTokenizer", ("tokenizer.json", "vocab.*", "*.model")),
    "image_processor": ("AutoImageProcessor", ("preprocessor_config.json", "processor_config.json")),
    "feature_extractor": ("AutoFeatureExtractor", ("preprocessor_config.json", "processor_config.json")),
}


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Gives the library with its progress bars and reports turned off, and makes its failures ``ConfigError``."""
    library = require("transformers", "hf")
    logging = library.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with reraised(ConfigError, "transformers failed", unless=ScoringError):
            try:
                yield library
            except ImportError as error:
                # Many image models need one of these two. Only the text of the library's error says which.
                for name in ("timm", "torchvision"):
                    if name in str(error).lower():
                        require(name, "timm")
                raise
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def as_float32(library: Any) -> dict[str, Any]:
    """The argument of ``from_pretrained`` that loads weights as float32. Version 5 renamed it."""
    return {"torch_dtype" if library.__version__.startswith("4.") else "dtype": torch.float32}


def load_pretrained(folder: Path, task: str, trust: bool) -> Any:
    config, has_safetensors = read_json(folder / "config.json"), any(folder.glob("model*.safetensors*"))
    with quiet_transformers() as library:
        _check_trust(folder, config, has_safetensors, trust)
        model, report = getattr(library, _auto_class(config, task)).from_pretrained(
            folder,
            local_files_only=True,
            trust_remote_code=trust,
            use_safetensors=has_safetensors,
            output_loading_info=True,
            **as_float32(library),
            **renamed_settings(folder, library),
            **_timm_settings(config),
        )
        check_version(folder, model, library.__version__)
    missing = sorted(report["missing_keys"])
    if task.endswith("features") and any(key.startswith("pooler.") for key in missing):
        # We take the hidden states from before the pooler, so the model can do without it.
        model.pooler, missing = None, [key for key in missing if not key.startswith("pooler.")]
    if missing:
        raise ConfigError(
            f"it lacks the weights {', '.join(missing[:4])}, which would be random; train it first"
        )
    return model


def _check_trust(folder: Path, config: dict[str, Any], has_safetensors: bool, trust: bool) -> None:
    if "auto_map" in config:
        # We ask for trust even if the library knows the model type, since its class may differ from the author's.
        require_trust(trust, "it brings Python code of its own (auto_map in config.json)")
    if "quantization_config" in config or _names_a_kernel(config):
        require_trust(trust, "its config.json asks for compiled kernels")
    if not has_safetensors and any(folder.glob("pytorch_model*.bin")):
        require_trust(trust, "its weights are a pickle (pytorch_model.bin)", "or save them as safetensors")
    if (folder / "adapter_config.json").exists():
        raise ConfigError("it is an adapter; merge it into its base model and save that")


def _names_a_kernel(config: dict[str, Any]) -> bool:
    """Whether a key such as ``attn_implementation`` is "owner/name". The library fetches that code from the Hub."""
    return any(
        "/" in str(value) if "_implementation" in key else isinstance(value, dict) and _names_a_kernel(value)
        for key, value in config.items()
    )


def _auto_class(config: dict[str, Any], task: str) -> str:
    if task == "text-features" and is_t5(config):
        return "AutoModelForTextEncoding"
    is_ctc = (config.get("architectures") or [""])[0].endswith("ForCTC")
    return "AutoModelForCTC" if is_ctc else _AUTO_CLASSES[task]


def _timm_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns arguments for ``from_pretrained`` that take ``num_classes`` out of a timm model's ``model_args``.

    timm puts it there for a fine-tuned model, and transformers would then pass it twice.
    """
    arguments = dict(config.get("model_args") or {}) if is_timm(config) else {}
    if "num_classes" not in arguments:
        return {}
    del arguments["num_classes"]
    return {"model_args": arguments}


def load_preprocessor(folder: Path, kind: str, trust: bool, **choices: Any) -> Any:
    loader, files = _PREPROCESSORS[kind]
    # Without a vocabulary, transformers would make up an empty one, and every word would become [UNK].
    has_file = any(any(folder.glob(pattern)) for pattern in files)
    if not (has_file or (kind == "image_processor" and is_timm(optional_json(folder / "config.json")))):
        raise ConfigError(
            f"it has no {kind.replace('_', ' ')}; call {kind}.save_pretrained on the same folder"
        )
    with quiet_transformers() as library:
        return getattr(library, loader).from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust, **choices
        )


def write_pretrained(folder: Path, model: Any) -> None:
    with quiet_transformers():
        # We save a copy, since saving edits the configuration, and that would change ``model_version``.
        written = copy.copy(model)
        written.config = copy.deepcopy(model.config)
        if generation := copy.deepcopy(vars(model).get("generation_config")):
            # This marks the generation config as unchanged. The library checks a changed config so strictly that
            # many published ones would fail.
            generation._original_object_hash, written.generation_config = hash(generation), generation
        written.save_pretrained(folder)
        write_trial(folder, model)


def snapshot(module: Any) -> TorchModule:
    """Copies a module to the CPU in eval mode, without what would tie its ``model_version`` to a path or process."""
    recipe = TorchModule(module)
    for part in recipe.module.modules():
        if "name_or_path" in vars(part) and hasattr(part, "config"):
            part.name_or_path = part.config.name_or_path = ""
        if hasattr(generation := vars(part).get("generation_config"), "_original_object_hash"):
            generation._original_object_hash = 0  # It is Python's hash of a string, which differs by process.
    return recipe


def token_limit(model: Any, tokenizer: Any, asked: int | None = None) -> int | None:
    """The most tokens that a text may have: ``asked`` or the tokenizer's limit, but no more than the model takes."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    limit = asked or tokenizer.model_max_length
    # A model that computes its position embeddings can go past ``positions``, and sentence-transformers lets it.
    if positions > 0 and (not asked or _has_position_table(model, positions)):
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)  # RoBERTa's positions start after this index.
        limit = min(limit, positions - (0 if padding is None else padding + 1))
    return int(limit) if limit < NO_LIMIT else None


def _has_position_table(model: Any, positions: int) -> bool:
    """Whether the model looks positions up in an embedding or a buffer, so that it cannot go past their end."""
    words = model.get_input_embeddings()
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding) and part is not words]
    has_ids = any(name.endswith("position_ids") for name, _ in model.named_buffers())
    return has_ids or any(table.num_embeddings >= positions for table in tables)
