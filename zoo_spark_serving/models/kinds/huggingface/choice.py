"""Which task a folder's model has, from its config.json and the user's ``task=``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, did_you_mean
from ...files import read_json

EMBEDDING, RANKING, FEATURES = "sentence-similarity", "text-ranking", "feature-extraction"
ALIASES = {
    "ner": "token-classification",
    "sentiment-analysis": "text-classification",
    "image-feature-extraction": FEATURES,
}

_SPEECH, _TEXT_TO_TEXT = "automatic-speech-recognition", "text2text-generation"
_BY_ENDING = {
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForObjectDetection": "object-detection",
    "WhisperForConditionalGeneration": _SPEECH,
    "ForCTC": _SPEECH,
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}
_OTHER_USES = {
    "text-classification": ("zero-shot-classification", RANKING),
    FEATURES: (EMBEDDING,),
}
_KNOWN = sorted(
    {*_BY_ENDING.values(), _TEXT_TO_TEXT, "zero-shot-classification", RANKING, EMBEDDING, FEATURES}
)


def task_in(folder: Path, asked: str | None = None) -> str:
    """The head decides. ``asked`` chooses among its uses, since other weights could fit another head by chance."""
    config, asked = read_json(folder / "config.json"), ALIASES.get(asked or "", asked)
    if asked not in (None, *_KNOWN):
        raise ConfigError(f"task={asked!r} is not one that opens; {did_you_mean(asked, _KNOWN)}")
    architecture = (config.get("architectures") or ["Model"])[0]
    own = "image-classification" if is_timm(config) else _own_task(architecture, config)
    is_encoder = architecture.endswith(("ForMaskedLM", "ForPreTraining"))
    if own is None and not (is_encoder and asked in (FEATURES, EMBEDDING)):
        raise ConfigError(f"it is a {architecture}, which has no task here; {_advice(is_encoder)}")
    own = own or FEATURES
    if asked is None or (own, asked) == (_TEXT_TO_TEXT, "text-generation"):
        return own
    if asked not in (uses := (own, *_OTHER_USES.get(own, ()))):
        raise ConfigError(f"it is a {architecture}, which cannot do {asked}; its tasks are {', '.join(uses)}")
    return asked


def is_timm(config: Any) -> bool:
    return isinstance(config, dict) and "pretrained_cfg" in config and "architecture" in config


def is_t5(config: dict[str, Any]) -> bool:
    """Its encoder makes embeddings without the decoder."""
    return config.get("model_type") in ("t5", "mt5", "umt5")


def _own_task(architecture: str, config: dict[str, Any]) -> str | None:
    has_other_parts = bool({"text_config", "vision_config", "encoder"} & config.keys())
    generates = architecture.endswith(("ForConditionalGeneration", "WithLMHeadModel", "MTModel"))
    hears = bool({"num_mel_bins", "input_feat_per_channel"} & config.keys())
    if generates and (config.get("is_encoder_decoder") or is_t5(config)) and not (has_other_parts or hears):
        return _TEXT_TO_TEXT
    if task := next((task for ending, task in _BY_ENDING.items() if architecture.endswith(ending)), None):
        return task
    several_parts = (config.get("is_encoder_decoder") and not is_t5(config)) or "text_config" in config
    is_plain = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    return FEATURES if is_plain and not several_parts else None


def _advice(is_encoder: bool) -> str:
    if is_encoder:
        return f'for its hidden states pass zs.Model(..., task="{FEATURES}"), or for their mean "{EMBEDDING}"'
    return (
        "load it with transformers and pass a function that calls it, or the module with "
        "preprocess=processing.Tokenize(tokenizer)"
    )
