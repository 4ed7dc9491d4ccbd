"""Generating text. Rows share a call only where that leaves each one's answer as it would be alone."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from .....core.errors import ConfigError, InputError
from .base import PipelineTask, check_known, in_groups, length_classes, texts_in

_NEW_TOKENS = 256  # as in the library's pipelines
_TRIAL_TOKENS = 8
_MOST_RELATIVE_POSITIONS = 4096  # Such a model has no limit of its own, and its memory grows with the square.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_NOT_ONE_TEXT = (
    "return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states",
    "return_tensors", "return_full_text",
)  # fmt: skip
# Settings that count or read the prompt's tokens, and so its padding too, with the values that turn them off.
_SEE_THE_SOURCE = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
_SEE_THE_PROMPT = {
    **_SEE_THE_SOURCE, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "guidance_scale": 1,
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "penalty_alpha", "forced_bos_token_id", "prefix"]),
    **dict.fromkeys(["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "generation_config"]),
}  # fmt: skip


class Generating(PipelineTask):
    """A task that calls the model's ``generate``."""

    def check(self) -> None:
        check_known(self.params, [*self.known_params, *generation_keys()], self.name)
        settings = self.generation_settings()
        for key in (*filter(settings.get, _NOT_ONE_TEXT), *_several_sequences(settings)):
            raise ConfigError(f"{key} is set, but a row's prediction is one new text; leave it out")
        if self.params.get("do_sample") is False:
            for key in (key for key in _SAMPLING if self.params.get(key)):
                raise ConfigError(f"params: {key} has no effect with do_sample=False; leave one of them out")

    def generation_settings(self) -> dict[str, Any]:
        """``settings``, over the model's own."""
        config = getattr(self.pipeline, "generation_config", None)  # Version 4 keeps a pipeline's here.
        config = config or getattr(self.pipeline.model, "generation_config", None)
        return (config.to_diff_dict() if config else {}) | self.settings

    def result_type(self) -> str:
        return "string"

    def briefly(self) -> PipelineTask:
        settings, brief = self.generation_settings(), copy.copy(self)
        if not any(map(settings.get, ("min_length", "min_new_tokens"))):
            brief.params = {key: value for key, value in self.params.items() if key != "max_length"}
            brief.params["max_new_tokens"] = min(
                settings.get("max_new_tokens") or _TRIAL_TOKENS, _TRIAL_TOKENS
            )
        return brief


class _FromPrompts(Generating):
    efficient_batch = 32  # Each step reads all the weights, however few rows it has.

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """The pipeline would sample even where nobody asked, and a retried task would answer otherwise."""
        own = pipeline.model.generation_config.to_diff_dict()
        has_length = {"max_length", "max_new_tokens"} & {*own, *params}
        samples = any(map(params.get, _SAMPLING)) or bool(own.get("do_sample"))
        return {"do_sample": samples} | ({} if has_length else {"max_new_tokens": _NEW_TOKENS})

    def prepare(self) -> None:
        tokenizer = self.pipeline.tokenizer  # ``truncation`` cuts at its limit, which may be missing.
        tokenizer.model_max_length = min(tokenizer.model_max_length, self._limit())

    def _keys(self, lengths: list[int], limit: int, may_pad: bool) -> Sequence[Hashable]:
        """Which rows may share a call."""
        settings = self.settings
        if settings.get("truncation") or settings.get("handle_long_generation"):
            lengths = [min(length, limit) for length in lengths]
        if not 0 < min(lengths) <= max(lengths) <= limit:
            raise InputError(f"expected a prompt of 1 to {limit} tokens, got {max(lengths)}")
        if not self._drops_padding():
            return range(len(lengths))
        classes = length_classes(lengths)
        return classes if may_pad else list(zip(classes, lengths, strict=True))

    def _drops_padding(self) -> bool:
        """An answer that ends before its neighbours is filled up, with tokens that must not reach its text."""
        tokenizer, settings = self.pipeline.tokenizer, self.generation_settings()
        fillers = (settings.get("pad_token_id"), tokenizer.pad_token_id, settings.get("eos_token_id"))
        filler = next((np.ravel(each)[0] for each in fillers if each is not None), None)
        keeps = settings.get("skip_special_tokens") is False or getattr(tokenizer, "response_template", None)
        return tokenizer.pad_token_id is not None and filler in tokenizer.all_special_ids and not keeps

    def _is_set(self, unless: Mapping[str, Any]) -> bool:
        settings = self.generation_settings()
        return any(settings.get(key) not in (None, off) for key, off in unless.items())

    def _limit(self) -> int:
        positions = getattr(self.pipeline.model.config, "max_position_embeddings", None) or -1
        declared = self.pipeline.tokenizer.model_max_length
        return (
            positions if positions > 0 else max(declared if declared < 10**9 else 0, _MOST_RELATIVE_POSITIONS)
        )


class TextGeneration(_FromPrompts):
    name = "text-generation"
    known_params = (
        "chat", "system_prompt", "prefix", "stop_sequence", "truncation", "handle_long_generation",
        "add_special_tokens", "skip_special_tokens", "clean_up_tokenization_spaces", "tokenizer_encode_kwargs",
        "return_full_text",
    )  # fmt: skip

    cutting_params: ClassVar[Mapping[str, Any]] = {"handle_long_generation": "hole"}

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """A model by name is asked as its card would ask it. A live pipeline continues a plain string."""
        return super().defaults(pipeline, params) | {
            "chat": "system_prompt" in params or bool(pipeline.tokenizer.chat_template)
        }

    def own_tokens(self) -> int:
        return self._length(self._prompt("")) + int(self.generation_settings().get("max_new_tokens") or 0)

    def check(self) -> None:
        super().check()
        if getattr(self.settings.get("return_type"), "name", "NEW_TEXT") != "NEW_TEXT":
            raise ConfigError(
                "a row's prediction is the new text; make the pipeline without return_full_text"
            )
        if self._is_chat() and not self.pipeline.tokenizer.chat_template:
            raise ConfigError(
                "params: chat and system_prompt need a chat template, which the tokenizer lacks"
            )
        for key in ("prefix", "add_special_tokens") if self._is_chat() else ("system_prompt",):
            if self.settings.get(key) is not None:
                raise ConfigError(f"params: {key} has no effect with chat={self._is_chat()}")

    def prepare(self) -> None:
        super().prepare()
        tokenizer = self.pipeline.tokenizer
        tokenizer.padding_side = "left"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token

    def answers(self, *columns: np.ndarray) -> list[Any]:
        prompts = [self._prompt(text) for text in texts_in(*columns)]
        keys = self._keys([self._length(prompt) for prompt in prompts], self._limit(), self._may_pad())
        params = {key: value for key, value in self.params.items() if key not in ("chat", "system_prompt")}
        params["return_full_text"] = False
        answers = in_groups(prompts, keys, lambda some: self.pipeline(some, batch_size=len(some), **params))
        return [answer["generated_text"] for (answer,) in answers]

    def _is_chat(self) -> bool:
        return bool(self.params.get("chat", "system_prompt" in self.params))

    def _prompt(self, text: str) -> Any:
        if not self._is_chat():
            return text
        roles = {"system": self.params.get("system_prompt"), "user": text}
        return [{"role": role, "content": content} for role, content in roles.items() if content is not None]

    def _length(self, prompt: Any) -> int:
        tokenizer = self.pipeline.tokenizer
        if self._is_chat():
            tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)
        else:
            tokens = tokenizer((self.settings.get("prefix") or "") + prompt, verbose=False)
        return len(tokens["input_ids"])

    def _may_pad(self) -> bool:
        settings = self.generation_settings()
        counts_the_prompt = "max_length" in settings and not settings.get("max_new_tokens")
        takes_positions = "position_ids" in inspect.signature(self.pipeline.model.forward).parameters
        return takes_positions and not counts_the_prompt and not self._is_set(_SEE_THE_PROMPT)


@dataclass
class TextToTextPipeline:
    """Version 5 of the library has no pipeline for encoder-decoder models, and these three calls replace it."""

    model: Any
    tokenizer: Any

    def __call__(self, texts: list[str], truncation: bool = False, **settings: Any) -> list[str]:
        tokens = self.tokenizer(texts, padding=len(texts) > 1, truncation=truncation, return_tensors="pt")
        inputs = {name: tokens[name].to(self.model.device) for name in ("input_ids", "attention_mask")}
        needs_tokenizer = {"tokenizer": self.tokenizer} if settings.get("stop_strings") else {}
        with torch.inference_mode():
            generated = self.model.generate(**inputs, **settings, **needs_tokenizer)
        return list(self.tokenizer.batch_decode(generated, skip_special_tokens=True))


class TextToText(_FromPrompts):
    name = "text2text-generation"
    known_params = ("prefix", "truncation")
    cutting_params: ClassVar[Mapping[str, Any]] = {"truncation": True}

    def own_tokens(self) -> int:
        prefix = self.params.get("prefix", getattr(self.pipeline.model.config, "prefix", None)) or ""
        return len(self.pipeline.tokenizer(prefix, add_special_tokens=False)["input_ids"])

    @classmethod
    def build(cls, library: Any, model: Any, parts: dict[str, Any]) -> Any:
        return TextToTextPipeline(model, **parts)

    def prepare(self) -> None:
        super().prepare()
        self.pipeline.tokenizer.padding_side = "right"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        params = dict(self.params)
        prefix = params.pop("prefix", getattr(self.pipeline.model.config, "prefix", None)) or ""
        texts = [prefix + text for text in texts_in(*columns)]
        lengths = [len(ids) for ids in self.pipeline.tokenizer(texts, verbose=False)["input_ids"]]
        keys = self._keys(lengths, self._limit(), not self._is_set(_SEE_THE_SOURCE))
        return in_groups(texts, keys, lambda some: self.pipeline(some, **params))


def generation_keys() -> list[str]:
    from transformers import GenerationConfig

    return [key for key in vars(GenerationConfig()) if key[0] != "_" and key != "transformers_version"]


def _several_sequences(settings: Mapping[str, Any]) -> list[str]:
    return ["num_return_sequences"] if (settings.get("num_return_sequences") or 1) > 1 else []
