"""Checks that a folder from another version of ``transformers`` gives the same answers under the installed one.

The library accepts any key in config.json. If a setting has moved to a key that it does not know, it silently uses
the default. So we translate or refuse such keys. A folder that we save also holds the model's answer to a fixed
trial input, which another version must reproduce.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....core.errors import ConfigError
from ...files import read_json
from ...libraries import release
from .choice import optional_json

_TRIAL_FILE = "trial.json"
_TRIAL_TOKENS = 48  # The trial input of a text model has this many tokens.
_TRIAL_VALUES = 64  # We store this many values of the answer, with four digits each.
_TOLERANCE = 2e-3  # A folder is refused if the answer has moved by more than this fraction of its norm.
# Keys with these words may matter only for long texts, so the short trial input cannot show them to be harmless.
_SHOWS_ON_LONG_TEXTS = re.compile("window|layer_types|rope|rotary|position|chunk")
# ``renamed_settings`` translates only these types of rotary position embedding for version 4.
_PORTABLE_ROPE_TYPES = ("default", "linear", "llama3")

# These keys are left by training, other tools or old versions, or are read only by parts that we never run.
_WITHOUT_EFFECT = {
    "dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "finetuning_task", "task_specific_params",
    "output_past", "tie_weights_", "_num_labels", "_name_or_path", "_attn_implementation_autoset",
    "tokenizer_class", "sentence_transformers", "sbert_ce_default_activation_function", "transformers.js_config",
    "is_llama_config", "rope_interleaved", "n_ctx", "directionality", "legacy", "scale_decoder_outputs",
    "use_mask_token",
}  # fmt: skip


def renamed_settings(folder: Path, library: Any) -> dict[str, Any]:
    """Arguments for ``from_pretrained`` that give version 4 a model's rotary position embedding ("RoPE").

    Version 5 writes its settings as ``rope_parameters``. Version 4 reads ``rope_theta`` and ``rope_scaling``.
    """
    written = read_json(folder / "config.json")
    rope, kind = dict(written.get("rope_parameters") or {}), written.get("model_type")
    if "rope_theta" not in rope or "auto_map" in written or kind not in library.CONFIG_MAPPING:
        return {}
    known = inspect.signature(library.CONFIG_MAPPING[kind]).parameters
    if "rope_parameters" in known or not {"rope_theta", "rope_scaling"} <= set(known):
        return {}
    if rope.get("rope_type") not in _PORTABLE_ROPE_TYPES or "partial_rotary_factor" in rope:
        return {}
    theta = rope.pop("rope_theta")
    scaling = None if rope["rope_type"] == "default" else rope
    return {"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": None}


def check_version(folder: Path, model: Any, installed: str) -> None:
    """Refuses a model that might answer differently here than under the version that wrote it."""
    written = read_json(folder / "config.json")
    version = written.get("transformers_version") or installed
    trial = optional_json(folder / _TRIAL_FILE)
    advice = f"open it with transformers {version}"
    for key, value in _unread_settings(written, model.config, _source_of(model)):
        # Keys that an older version wrote are translated by the library itself, or were never read.
        is_new = release(version) > release(installed) and not _is_without_effect(key, value)
        trial_covers_it = trial and not _SHOWS_ON_LONG_TEXTS.search(key)
        if _needs_reading(key, value, installed) or (is_new and not trial_covers_it):
            raise ConfigError(
                f"its config.json sets {key} to {value!r:.80}, which transformers {installed} would ignore; "
                f"{advice if version != installed else 'use a version that reads it'}, or remove the key if it "
                "has no effect"
            )
    if trial and version != installed and not _is_close(_trial_answer(model), trial):
        raise ConfigError(
            f"it answers otherwise under transformers {installed} than when it was saved; {advice}"
        )


def write_trial(folder: Path, model: Any) -> None:
    if answer := _trial_answer(model):
        (folder / _TRIAL_FILE).write_text(json.dumps(answer), "utf-8")


def _unread_settings(written: dict[str, Any], config: Any, source: str) -> Iterator[tuple[str, Any]]:
    """The keys of config.json that neither the configuration's class nor the model's ``source`` code knows."""
    known = set(inspect.signature(type(config)).parameters) | set(dir(type(config)))
    with contextlib.suppress(Exception):  # A class that needs arguments may raise anything without them.
        known |= set(vars(type(config)()))
    for key in written:
        value = vars(config).get(key)
        if hasattr(value, "to_dict") and isinstance(written[key], dict):  # It configures a submodel.
            yield from _unread_settings(written[key], value, source)
        elif value is not None and key not in known and not _is_read_in(source, key):
            yield key, value


def _is_read_in(source: str, key: str) -> bool:
    return bool(re.search(rf"""config(\.|, ["']){re.escape(key)}\b""", source))


def _source_of(model: Any) -> str:
    """The code of the model's own layers, which may read keys that the configuration does not declare."""
    sources = []
    for module in {inspect.getmodule(type(part)) for part in model.modules() if hasattr(part, "config")}:
        with contextlib.suppress(OSError, TypeError):
            sources.append(inspect.getsource(module))  # type: ignore[arg-type]
    return "\n".join(sources)


def _needs_reading(key: str, value: Any, installed: str) -> bool:
    """Whether ignoring this setting is known to change the answers, whichever version wrote it."""
    if key == "position_embedding_type":  # Version 5 dropped BERT's relative positions.
        return str(value).startswith("relative_key")
    return installed.startswith("4.") and (key == "rope_parameters" or (key == "is_causal" and not value))


def _is_without_effect(key: str, value: Any) -> bool:
    if key == "layer_types":
        return set(value) == {"full_attention"}
    is_plain = (key, value) in (("position_embedding_type", "absolute"), ("partial_rotary_factor", 1))
    return is_plain or key in _WITHOUT_EFFECT or key.startswith(("pooler_", "summary_"))


def _trial_answer(model: Any) -> list[float]:
    """Some values of the answer to a fixed input. The list is empty if the call fails or a value is not finite."""
    # Some models rebuild their layers to suit an input. So we run a copy, which shares the weights.
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}).eval()
    try:
        with torch.inference_mode(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            values = model(_trial_input(model), return_dict=True)[0].flatten().numpy()
    except Exception:  # A model that needs other inputs may raise anything.
        return []
    picked = values[np.unique(np.linspace(0, len(values) - 1, _TRIAL_VALUES).astype(int))]
    return [float(f"{value:.4g}") for value in picked] if np.isfinite(picked).all() else []


def _trial_input(model: Any) -> torch.Tensor:
    config = model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        shape = (1, getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size))
        return torch.arange(int(np.prod(shape)), dtype=torch.float64).sin().float().reshape(shape)
    positions = getattr(config, "max_position_embeddings", None) or -1
    length = _TRIAL_TOKENS if positions < 0 else min(_TRIAL_TOKENS, positions // 2)
    return (torch.arange(1, length + 1) * 101 % config.vocab_size)[None]


def _is_close(got: list[float], expected: list[float]) -> bool:
    if len(got) != len(expected):
        return False
    return bool(np.linalg.norm(np.subtract(got, expected)) <= _TOLERANCE * np.linalg.norm(expected))
