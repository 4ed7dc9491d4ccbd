"""A Hugging Face tokenizer as our own step, which needs no transformers and can be saved as data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....core.errors import ConfigError
from ....processing import Tokenize
from .modules import quiet_transformers

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")
_TRIAL_TEXTS = ("It was OK.", " Naïve  café\n東京 42 @you ", "a film, " * 12)
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer without one


@dataclass(frozen=True)
class TextSettings:
    """What sentence-transformers sets on top of the tokenizer."""

    max_length: int | None = None
    lower_case: bool = False
    cuts: bool = True
    """Its models cut a long text, where a ``transformers`` pipeline raises."""


def text_step(
    folder: Path, model: Any, settings: TextSettings, trust: bool, padding: bool = True
) -> Tokenize:
    tokenizer = load_tokenizer(folder, trust)
    with quiet_transformers():
        if settings.lower_case:
            _lower_case(tokenizer.backend_tokenizer)
        types = ["token_type_ids"] if "token_type_ids" in tokenizer.model_input_names else []
        limit = token_limit(model, tokenizer, settings.max_length)
        step = Tokenize(
            tokenizer, limit, True, outputs=["input_ids", "attention_mask", *types], padding=padding
        )
        _check_agreement(step, tokenizer)
    return step if settings.cuts else replace(step, truncate=False)


def measuring_step(model: Any, tokenizer: Any, limit: int | None = None) -> Tokenize:
    """For a model that tokenizes inside its library: a step that only counts a text's tokens."""
    return Tokenize(tokenizer, token_limit(model, tokenizer, limit), False)


def load_tokenizer(folder: Path, trust: bool) -> Any:
    # Without a vocabulary transformers makes up an empty one, and every word becomes [UNK].
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise ConfigError("it has no tokenizer; call tokenizer.save_pretrained on the same folder")
    with quiet_transformers() as library:
        return library.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trust)


def _lower_case(backend: Any) -> None:
    from tokenizers import normalizers

    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def token_limit(model: Any, tokenizer: Any, asked: int | None = None) -> int | None:
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    limit = asked or tokenizer.model_max_length
    # A model that computes its positions can go past them, and sentence-transformers does so if asked.
    if positions > 0 and (not asked or _has_position_table(model, positions)):
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)  # RoBERTa counts from after this index.
        limit = min(limit, positions - (0 if padding is None else padding + 1))
    return int(limit) if limit < _NO_LIMIT else None


def _has_position_table(model: Any, positions: int) -> bool:
    """Or a buffer of position ids, which ends at the same place."""
    words = model.get_input_embeddings()
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding) and part is not words]
    has_ids = any(name.endswith("position_ids") for name, _ in model.named_buffers())
    return has_ids or any(table.num_embeddings >= positions for table in tables)


def _check_agreement(step: Tokenize, tokenizer: Any) -> None:
    """Some classes of tokenizer do work in Python, which the step would skip."""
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
