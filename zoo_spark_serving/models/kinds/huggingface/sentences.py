"""Reads the settings of a sentence-transformers folder, so ``modules.py`` can rebuild it without that library.

A setting that we ignored could change the answers in silence. So each one is applied, or is known to have no effect
on a plain ``encode``, or is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ....core.errors import ConfigError
from ...files import inside, read_json
from .choice import EMBEDDING, FEATURES, RANKING, SENTENCE_CONFIG, is_timm, optional_json, sentence_modules

_ENCODER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Older versions of the library have a flag for each kind of pooling.
_POOLING_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# Each table below has the keys that a file may set, with the values that we accept. Any other key is refused.
_Accepted = Mapping[str, Collection[Any] | None]
_ANY = None
_GENERAL: _Accepted = dict.fromkeys(
    ["__version__", "prompts", "default_prompt_name", "similarity_fn_name"], _ANY
)
_EMBEDDER: _Accepted = {**_GENERAL, "model_type": ["SentenceTransformer"], "truncate_dim": _ANY}
_CROSS_ENCODER: _Accepted = {
    **_GENERAL,
    "model_type": ["CrossEncoder"],
    "activation_fn": ["torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"],
}
_TRANSFORMER: _Accepted = {
    **dict.fromkeys(["max_seq_length", "do_lower_case", "processing_kwargs", "modality_config"], _ANY),
    "unpad_inputs": _ANY,  # It changes only the speed.
    # A plain encode ignores the next three.
    **dict.fromkeys(["query_length", "document_length", "query_expansion"], _ANY),
    "backend": ["torch"],
}
_MODALITIES: _Accepted = dict.fromkeys(["text", "common", "image", "audio", "video", "chat_template"], _ANY)
_TOKENIZER_CALL: _Accepted = {
    "max_length": _ANY,
    "truncation": [True, "longest_first"],
    "padding": [True, "longest"],
    "add_special_tokens": [True],
}
_POOLING: _Accepted = {
    **dict.fromkeys(
        ["pooling_mode", *_POOLING_BY_FLAG, "embedding_dimension", "word_embedding_dimension"], _ANY
    ),
    "include_prompt": _ANY,  # It matters only with a prompt, and then the library runs the model.
}
_NORMALIZE: _Accepted = dict.fromkeys(["module_input_name", "module_output_name"], ("sentence_embedding",))
_DENSE: _Accepted = {
    **_NORMALIZE,
    **dict.fromkeys(["in_features", "out_features", "bias", "activation_function"], _ANY),
    "use_residual": [False],
}
# For each of our heads: the library's name for the task, the model's output that it uses, and its name for that output.
_LIBRARY_NAMES = {
    "text-features": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "text-classification": ("sequence-classification", "logits", "scores"),
}


@dataclass(frozen=True)
class ModuleSettings:
    """What a folder says about the module to build. The defaults are those of a plain ``transformers`` folder."""

    encoder: Path
    """The folder of the ``transformers`` model and its tokenizer."""
    head: dict[str, Any]
    """What to make of the model's output. ``HeadedModel`` lists the keys."""
    max_length: int | None = None
    lower_case: bool = False
    truncate: bool = False
    """Whether to cut a text that is too long. sentence-transformers does, but a ``transformers`` pipeline raises."""
    activation: str | None = None
    """A cross-encoder may name the function that it applies to its scores: "Identity" or "Sigmoid"."""
    layer_folders: tuple[Path, ...] = ()
    """The folder of each of the head's ``layers``."""


def module_settings(folder: Path, task: str) -> ModuleSettings:
    if not (modules := sentence_modules(folder)):
        if task == FEATURES and is_timm(optional_json(folder / "config.json")):
            return ModuleSettings(folder, {"task": "image-features", "output": "pooler_output"})
        return ModuleSettings(folder, {"task": _head_task(folder, task)})
    kinds, (encoder, *later) = _kinds_of(modules), [inside(folder, module["path"]) for module in modules]
    head: dict[str, Any] = {"task": "text-features" if later else _head_task(encoder, task)}
    if head["task"].startswith("image"):
        raise ConfigError(
            "it is a sentence-transformers model for images; load it yourself and pass a function"
        )
    general = optional_json(folder / SENTENCE_CONFIG)
    _check(SENTENCE_CONFIG, general, _EMBEDDER if head["task"] == "text-features" else _CROSS_ENCODER)
    size = _positive(SENTENCE_CONFIG, general, "truncate_dim")
    if later:
        layers = [_layer_spec(kind, path) for kind, path in zip(kinds[2:], later[1:], strict=True)]
        head |= {"pooling": _poolings(later[0]), "layers": layers, "size": size}
    elif size:
        raise ConfigError("it sets truncate_dim, but has no Pooling module to make an embedding")
    max_length, lower_case = _tokenizer_settings(encoder, head["task"])
    activation = (general.get("activation_fn") or "").rpartition(".")[2] or None
    return ModuleSettings(encoder, head, max_length, lower_case, True, activation, tuple(later[1:]))


def _head_task(folder: Path, task: str) -> str:
    if task in (FEATURES, EMBEDDING):
        return "image-features" if (folder / "preprocessor_config.json").is_file() else "text-features"
    return "text-classification" if task == RANKING else task


def _kinds_of(modules: list[dict[str, Any]]) -> list[str]:
    types = [module["type"] for module in modules]
    kinds = [name.rpartition(".")[2] for name in types]
    has_own_code = not all(name.startswith("sentence_transformers.") for name in types)
    starts_well = kinds[:2] in (["Transformer"], ["Transformer", "Pooling"])
    if has_own_code or not starts_well or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ConfigError(
            f"its modules are {', '.join(types)}; expected sentence-transformers' Transformer and Pooling, then "
            "any of Dense and Normalize"
        )
    return kinds


def _tokenizer_settings(folder: Path, task: str) -> tuple[int | None, bool]:
    """Checks the Transformer module's settings. Returns its token limit, and whether it puts texts in lower case."""
    name = next((name for name in _ENCODER_FILES if optional_json(folder / name)), _ENCODER_FILES[0])
    config = optional_json(folder / name)
    their_task, output, passed_on = _LIBRARY_NAMES[task]
    _check(
        name, config, {**_TRANSFORMER, "transformer_task": [their_task], "module_output_name": [passed_on]}
    )
    modalities = config.get("modality_config") or {}
    if "message" in modalities:
        _refuse("it puts every text in its tokenizer's chat template")
    _check(name, modalities, {"text": [{"method": "forward", "method_output_name": output}]})

    by_modality = config.get("processing_kwargs") or {}
    _check(name, by_modality, _MODALITIES)
    call = {**(by_modality.get("text") or {}), **(by_modality.get("common") or {})}
    _check(f"{name}, in processing_kwargs,", call, _TOKENIZER_CALL)
    length = _positive(name, call, "max_length") or _positive(name, config, "max_seq_length")
    return length, bool(config.get("do_lower_case"))


def _poolings(folder: Path) -> list[str]:
    config, known = read_json(folder / "config.json"), _POOLING_BY_FLAG.values()
    _check("Pooling module", config, _POOLING)
    modes = config.get("pooling_mode") or [
        mode for flag, mode in _POOLING_BY_FLAG.items() if config.get(flag)
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(known):
        raise ConfigError(f"its pooling is {modes}; expected some of {', '.join(known)}")
    return modes


def _layer_spec(kind: str, folder: Path) -> dict[str, Any]:
    """Describes a Dense or Normalize module as plain data, for a head's ``layers``."""
    if kind == "Normalize":
        _check("Normalize module", optional_json(folder / "config.json"), _NORMALIZE)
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


def _check(where: str, config: Mapping[str, Any], accepted: _Accepted) -> None:
    for key, value in config.items():
        allowed = accepted.get(key, ())
        # None usually means that a key is not set. In a call of the tokenizer it is passed on, and has a meaning.
        is_unset = value is None and accepted is not _TOKENIZER_CALL
        if not (allowed is _ANY or is_unset or value in ({}, []) or value in allowed):
            _refuse(f"its {where} sets {key} to {value!r:.80}")


def _positive(where: str, config: Mapping[str, Any], key: str) -> int | None:
    if (value := config.get(key)) is not None and (type(value) is not int or value < 1):
        raise ConfigError(f"its {where} sets {key} to {value!r:.80}; expected a positive whole number")
    return value


def _refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"{what}, which does not open by name. Load it with sentence-transformers, and pass the model: "
        "zs.Scorer(model)"
    )
