"""The settings of a sentence-transformers folder. Each is applied, known to leave ``encode`` alone, or refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ....core.errors import ConfigError
from ...files import read_json
from .modules import POOLINGS
from .text import TextSettings

_ANY = None
"""In the tables below, a key maps to the values that we can honour, or to this."""

_Table = Mapping[str, Collection[Any] | None]

_GENERAL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_LEGACY_NAMES = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_LEGACY_POOLINGS = {
    f"pooling_mode_{name}": mode for name, mode in zip(_LEGACY_NAMES.split(), POOLINGS, strict=True)
}
_GENERAL: _Table = dict.fromkeys(
    ["__version__", "prompts", "default_prompt_name", "similarity_fn_name"], _ANY
)
_ENCODER: _Table = {
    **dict.fromkeys(["max_seq_length", "do_lower_case", "processing_kwargs", "modality_config"], _ANY),
    "unpad_inputs": _ANY,  # a matter of speed
    **dict.fromkeys(["query_length", "document_length", "query_expansion"], _ANY),  # not for a plain encode
    "backend": ["torch"],
}
_TOKENIZER_CALL: _Table = {
    "max_length": _ANY,
    "truncation": [True, "longest_first"],
    "padding": [True, "longest"],
    "add_special_tokens": [True],
}
_POOLING: _Table = {
    **dict.fromkeys(
        ["pooling_mode", *_LEGACY_POOLINGS, "embedding_dimension", "word_embedding_dimension"], _ANY
    ),
    "include_prompt": _ANY,  # With a prompt, the library runs the model.
}
_NORMALIZE: _Table = dict.fromkeys(["module_input_name", "module_output_name"], ("sentence_embedding",))
_DENSE: _Table = {
    **_NORMALIZE,
    **dict.fromkeys(["in_features", "out_features", "bias", "activation_function"], _ANY),
    "use_residual": [False],
}
# By our task: the library's name for it, the model's output that is used, and the name it is passed on under.
_TASKS = {
    "text-features": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "text-classification": ("sequence-classification", "logits", "scores"),
}


def embedding_size(folder: Path) -> int | None:
    """``truncate_dim``, once the other settings of the whole model are checked."""
    general = _general(folder, {"model_type": ["SentenceTransformer"], "truncate_dim": _ANY})
    return _count(_GENERAL_FILE, "truncate_dim", general.get("truncate_dim"))


def has_default_prompt(folder: Path) -> bool:
    general = _optional_json(folder / _GENERAL_FILE)
    return bool((general.get("prompts") or {}).get(general.get("default_prompt_name")))


def score_activation(folder: Path) -> str | None:
    """What a cross-encoder applies to its scores, once its other settings are checked."""
    activations = ["torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"]
    general = _general(folder, {"model_type": ["CrossEncoder"], "activation_fn": activations})
    return (general.get("activation_fn") or "").rpartition(".")[2] or None


def text_settings(folder: Path, task: str) -> TextSettings:
    """From the configuration of a Transformer module."""
    name = next((name for name in _ENCODER_FILES if _optional_json(folder / name)), _ENCODER_FILES[0])
    config = _optional_json(folder / name)
    their_task, output, passed_on = _TASKS[task]
    _check(name, config, {**_ENCODER, "transformer_task": [their_task], "module_output_name": [passed_on]})
    modalities = config.get("modality_config") or {}
    if "message" in modalities:
        _refuse("it puts every text in its tokenizer's chat template")
    _check(name, modalities, {"text": [{"method": "forward", "method_output_name": output}]})

    by_modality = config.get("processing_kwargs") or {}
    _check(
        name, by_modality, dict.fromkeys(["text", "common", "image", "audio", "video", "chat_template"], _ANY)
    )
    call = {**(by_modality.get("text") or {}), **(by_modality.get("common") or {})}
    _check(f"{name}, in processing_kwargs,", call, _TOKENIZER_CALL)
    length = _count(name, "max_length", call.get("max_length"))
    length = length or _count(name, "max_seq_length", config.get("max_seq_length"))
    return TextSettings(length, bool(config.get("do_lower_case")))


def poolings(folder: Path) -> list[str]:
    config = read_json(folder / "config.json")
    _check("Pooling module", config, _POOLING)
    modes = config.get("pooling_mode") or [mode for key, mode in _LEGACY_POOLINGS.items() if config.get(key)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(POOLINGS):
        raise ConfigError(f"its pooling is {modes}; expected some of {', '.join(POOLINGS)}")
    return modes


def layer_spec(kind: str, folder: Path) -> dict[str, Any]:
    """A Dense or Normalize module, as an entry of a head's ``layers``."""
    if kind == "Normalize":
        _check("Normalize module", _optional_json(folder / "config.json"), _NORMALIZE)
        return {"kind": "normalize"}
    config = read_json(folder / "config.json")
    _check("Dense module", config, _DENSE)
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn."):
        _refuse(f"its Dense module has an activation of its own, {activation}")
    return {
        "kind": "dense",
        "inputs": config["in_features"],
        "outputs": config["out_features"],
        "bias": config.get("bias", True),
        "activation": activation.rpartition(".")[2],
    }


def _general(folder: Path, own: _Table) -> dict[str, Any]:
    general = _optional_json(folder / _GENERAL_FILE)
    _check(_GENERAL_FILE, general, {**_GENERAL, **own})
    return general


def _check(where: str, config: Mapping[str, Any], table: _Table) -> None:
    for key, value in config.items():
        allowed = table.get(key, ())
        # In a call of the tokenizer, None is passed on and has a meaning.
        is_unset = value is None and table is not _TOKENIZER_CALL
        if not (allowed is _ANY or is_unset or value in ({}, []) or value in allowed):
            _refuse(f"its {where} sets {key} to {value!r:.80}")


def _count(where: str, key: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise ConfigError(f"its {where} sets {key} to {value!r:.80}; expected a positive whole number")
    return value


def _refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"{what}, which does not open by name. Load it with sentence-transformers, and pass the model: "
        "zs.Scorer(model)"
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
