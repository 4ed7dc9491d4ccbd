"""The pipeline tasks that write text, from a prompt or from speech. ``tasks.py`` has their base class.

A batch is much faster than single rows, but its rows are padded to one length, and padding can change what a model
writes. So rows share a call only if each one still gets the answer that it would get alone.
"""

from __future__ import annotations

import inspect
import io
import wave
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from ....core import tally
from ....core.errors import ConfigError, InputError, require
from ....core.tensors import BYTES, Specs, Tensors, TensorSpec
from ....processing.steps import in_groups
from ....processing.text import NO_LIMIT, length_classes
from ...reply_types import ReplyType
from .audio import MOST_SECONDS, decoded
from .constraining import ReplyConstraint, check_constrainable
from .tasks import PipelineTask, check_known, texts_in

_NEW_TOKENS = 256  # An answer stops after this many tokens by default, as in the library's pipelines.
_TRIAL_TOKENS = 8  # A trial call on the driver generates only this many tokens.
_TRIAL_SECONDS = 5  # A trial call hears only this much of a recording.
# Attention needs memory for the square of an input's length. So a row fails if its input is beyond these limits.
# The first is for a text model with no limit of its own, the second for a speech model that reads a recording whole.
_MOST_PROMPT_TOKENS = 4096
_MOST_SECONDS_AT_ONCE = 120

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# These settings are refused, since they make a call return something other than one new text.
_NOT_ONE_TEXT = (
    "return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states",
    "return_tensors", "return_full_text",
)  # fmt: skip
# These settings count or read the prompt's tokens, so they would see its padding too. Each maps to the value that
# turns it off. The first table is for encoder-decoder models, and the second for decoders.
_ENCODER_SEES_PADDING = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
_DECODER_SEES_PADDING = {
    **_ENCODER_SEES_PADDING, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "guidance_scale": 1,
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "penalty_alpha", "forced_bos_token_id", "prefix"]),
    **dict.fromkeys(["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "generation_config"]),
}  # fmt: skip
# These are the ``params`` of speech recognition: those that every model takes, and those that are meant for Whisper.
_FOR_ANY_MODEL = ("chunk_length_s", "stride_length_s", "return_timestamps")
_FOR_WHISPER = (
    "language", "task", "condition_on_prev_tokens", "compression_ratio_threshold", "logprob_threshold",
    "no_speech_threshold",
)  # fmt: skip


class Generating(PipelineTask):
    """A task that calls the model's ``generate``."""

    def check(self) -> None:
        from transformers import GenerationConfig

        fields = [key for key in vars(GenerationConfig()) if key[0] != "_" and key != "transformers_version"]
        check_known(self.params, [*self.known_params, *fields], self.name)
        settings = self._generation_settings()
        several = ["num_return_sequences"] if (settings.get("num_return_sequences") or 1) > 1 else []
        for key in (*filter(settings.get, _NOT_ONE_TEXT), *several):
            raise ConfigError(f"{key} is set, but a row's prediction is one new text; leave it out")
        if self.params.get("do_sample") is False:
            for key in filter(self.params.get, _SAMPLING):
                raise ConfigError(f"params: {key} has no effect with do_sample=False; leave one of them out")

    def result_type(self) -> str:
        return "string"

    def for_trials(self) -> PipelineTask:
        settings, trial = self._generation_settings(), super().for_trials()
        if not (settings.get("min_length") or settings.get("min_new_tokens")):
            trial.params = {key: value for key, value in self.params.items() if key != "max_length"}
            trial.params["max_new_tokens"] = min(
                settings.get("max_new_tokens") or _TRIAL_TOKENS, _TRIAL_TOKENS
            )
        return trial

    def _generation_settings(self) -> dict[str, Any]:
        """The model's own ``GenerationConfig``, overridden by ``settings``."""
        config = getattr(self.pipeline, "generation_config", None)  # In version 4, a pipeline has its own.
        config = config or getattr(self.pipeline.model, "generation_config", None)
        return (config.to_diff_dict() if config else {}) | self.settings


class FromPrompts(Generating):
    """A task that answers a text. Its answers are texts, or after ``hold_to`` they are ``TypedReply`` objects."""

    efficient_batch = 32  # Generating one token reads all the weights, however few rows there are.
    _constraint: ReplyConstraint | None = None

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """Sampling is off unless it is asked for. The pipeline's default would give a retried task other answers."""
        own = pipeline.model.generation_config.to_diff_dict()
        has_length = {"max_length", "max_new_tokens"} & {*own, *params}
        samples = any(map(params.get, _SAMPLING)) or bool(own.get("do_sample"))
        return {"do_sample": samples} | ({} if has_length else {"max_new_tokens": _NEW_TOKENS})

    def prepare(self) -> None:
        # ``truncation`` cuts at the tokenizer's limit. A tokenizer may have none, so we give it the limit on prompts.
        tokenizer = self.pipeline.tokenizer
        tokenizer.model_max_length = min(tokenizer.model_max_length, self._limit())

    def check_reply_type(self, reply_type: ReplyType) -> None:
        assistant = getattr(self.pipeline, "assistant_model", None)
        check_constrainable(reply_type, {"assistant_model": assistant} | self._generation_settings())

    def hold_to(self, reply_type: ReplyType) -> None:
        tokenizer = self.pipeline.tokenizer
        given = (self._generation_settings().get("eos_token_id"), tokenizer.eos_token_id)
        ends: list[int] = next((np.ravel(each).tolist() for each in given if each is not None), [])
        self._constraint = ReplyConstraint(reply_type, tokenizer, ends, bare=not self._is_chat())

    def _is_chat(self) -> bool:
        return False

    def _generated(self, prompts: list[Any], lengths: list[int], may_pad: bool) -> list[Any]:
        """Answers the prompts, which have these numbers of tokens."""
        call = self._texts if self._constraint is None else self._typed_replies
        answers = in_groups(prompts, self._group_keys(lengths, may_pad), call)
        tally.count({"cut_texts": sum(map(self._is_cut, lengths))})
        return answers

    def _typed_replies(self, prompts: list[Any]) -> list[Any]:
        from transformers import LogitsProcessorList

        assert self._constraint is not None
        own, ends = self.settings.get("logits_processor") or (), self._constraint.ends

        def generate(mask: Callable[..., Any]) -> list[list[int]]:
            return self._token_ids(
                prompts, logits_processor=LogitsProcessorList([*own, mask]), eos_token_id=ends
            )

        return self._constraint.replies(generate, len(prompts))

    def _texts(self, prompts: list[Any]) -> list[str]:
        """Makes one call of the pipeline, and returns the new texts."""
        raise NotImplementedError

    def _token_ids(self, prompts: list[Any], **settings: Any) -> list[list[int]]:
        """Makes one call of the pipeline with further settings, and returns all that ``generate`` does."""
        raise NotImplementedError

    def _is_cut(self, length: int) -> bool:
        """Whether the pipeline cuts a prompt of this many tokens."""
        return bool(self.settings.get("truncation")) and length > self.pipeline.tokenizer.model_max_length

    def _group_keys(self, lengths: list[int], may_pad: bool) -> Sequence[Hashable]:
        """A key for each prompt, such that prompts with the same key may share a call."""
        settings, limit = self.settings, self._limit()
        if settings.get("truncation") or settings.get("handle_long_generation"):
            lengths = [min(length, limit) for length in lengths]
        if not 0 < min(lengths) <= max(lengths) <= limit:
            raise InputError(f"expected a prompt of 1 to {limit} tokens, got {max(lengths)}")
        if not self._drops_padding():
            return range(len(lengths))
        classes = length_classes(lengths)
        return classes if may_pad else list(zip(classes, lengths, strict=True))

    def _drops_padding(self) -> bool:
        """Whether decoding drops the tokens that ``generate`` adds to an answer that ends early in its batch."""
        tokenizer, settings = self.pipeline.tokenizer, self._generation_settings()
        fillers = (settings.get("pad_token_id"), tokenizer.pad_token_id, settings.get("eos_token_id"))
        filler = next((np.ravel(each)[0] for each in fillers if each is not None), None)
        keeps = settings.get("skip_special_tokens") is False or getattr(tokenizer, "response_template", None)
        return tokenizer.pad_token_id is not None and filler in tokenizer.all_special_ids and not keeps

    def _uses_any(self, off_values: Mapping[str, Any]) -> bool:
        settings = self._generation_settings()
        return any(settings.get(key) not in (None, off) for key, off in off_values.items())

    def _limit(self) -> int:
        """The most tokens in a prompt."""
        if (positions := getattr(self.pipeline.model.config, "max_position_embeddings", None) or -1) > 0:
            return positions
        declared = self.pipeline.tokenizer.model_max_length
        return max(declared if declared < NO_LIMIT else 0, _MOST_PROMPT_TOKENS)


class TextGeneration(FromPrompts):
    name = "text-generation"
    known_params = (
        "chat", "system_prompt", "prefix", "stop_sequence", "truncation", "handle_long_generation",
        "add_special_tokens", "skip_special_tokens", "clean_up_tokenization_spaces", "tokenizer_encode_kwargs",
        "return_full_text",
    )  # fmt: skip

    cutting_params: ClassVar[Mapping[str, Any]] = {"handle_long_generation": "hole"}

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """A model that has a chat template was trained to be asked through it, so we use it by default."""
        is_chat = "system_prompt" in params or bool(pipeline.tokenizer.chat_template)
        return super().defaults(pipeline, params) | {"chat": is_chat}

    def own_tokens(self) -> int:
        return self._length(self._prompt("")) + int(self._generation_settings().get("max_new_tokens") or 0)

    def check(self) -> None:
        super().check()
        if getattr(self.settings.get("return_type"), "name", "NEW_TEXT") != "NEW_TEXT":
            raise ConfigError(
                "a row's prediction is the new text; make the pipeline without return_full_text"
            )
        if self._is_chat() and not self.pipeline.tokenizer.chat_template:
            raise ConfigError(
                "system=, and the params chat and system_prompt, need a chat template, which the tokenizer lacks"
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
        return self._generated(prompts, [self._length(prompt) for prompt in prompts], self._may_pad())

    def _texts(self, prompts: list[Any]) -> list[str]:
        return [answer["generated_text"] for (answer,) in self._call(prompts, return_full_text=False)]

    def _token_ids(self, prompts: list[Any], **settings: Any) -> list[list[int]]:
        answers = self._call(prompts, return_full_text=None, return_tensors=True, **settings)
        return [answer["generated_token_ids"] for (answer,) in answers]

    def _call(self, prompts: list[Any], **settings: Any) -> Any:
        params = {key: value for key, value in self.params.items() if key not in ("chat", "system_prompt")}
        return self.pipeline(prompts, batch_size=len(prompts), **params | settings)

    def _is_cut(self, length: int) -> bool:
        settings, limit = self.settings, self.pipeline.tokenizer.model_max_length
        encoding = settings | (settings.get("tokenizer_encode_kwargs") or {})
        if encoding.get("truncation") and length > (encoding.get("max_length") or limit):
            return True
        # The pipeline's "hole" leaves room for the new tokens.
        has_hole = bool(settings.get("handle_long_generation"))
        return has_hole and length + (self._generation_settings().get("max_new_tokens") or 0) > limit

    def _is_chat(self) -> bool:
        return bool(self.params.get("chat", "system_prompt" in self.params))

    def _prompt(self, text: str) -> Any:
        if not self._is_chat():
            return text
        roles = {"system": self.params.get("system_prompt"), "user": text}
        return [{"role": role, "content": content} for role, content in roles.items() if content is not None]

    def _length(self, prompt: Any) -> int:
        if not self._is_chat():
            return self._token_counts([(self.settings.get("prefix") or "") + prompt])[0]
        tokens = self.pipeline.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=True
        )
        return len(tokens["input_ids"])

    def _may_pad(self) -> bool:
        settings = self._generation_settings()
        counts_the_prompt = "max_length" in settings and not settings.get("max_new_tokens")
        # Padding is on the left. A model that cannot be told its tokens' positions would count the padding too.
        takes_positions = "position_ids" in inspect.signature(self.pipeline.model.forward).parameters
        return takes_positions and not counts_the_prompt and not self._uses_any(_DECODER_SEES_PADDING)


@dataclass
class TextToTextPipeline:
    """Stands in for the pipeline for encoder-decoder models, which version 5 of the library no longer has."""

    model: Any
    tokenizer: Any

    def __call__(self, texts: list[str], truncation: bool = False, **settings: Any) -> list[str]:
        generated = self.token_ids(texts, truncation, **settings)
        return list(self.tokenizer.batch_decode(generated, skip_special_tokens=True))

    def token_ids(self, texts: list[str], truncation: bool = False, **settings: Any) -> list[list[int]]:
        tokens = self.tokenizer(texts, padding=len(texts) > 1, truncation=truncation, return_tensors="pt")
        inputs = {name: tokens[name].to(self.model.device) for name in ("input_ids", "attention_mask")}
        needs_tokenizer = {"tokenizer": self.tokenizer} if settings.get("stop_strings") else {}
        with torch.inference_mode():
            return self.model.generate(**inputs, **settings, **needs_tokenizer).tolist()


class TextToText(FromPrompts):
    name = "text2text-generation"
    known_params = ("prefix", "system_prompt", "truncation")
    cutting_params: ClassVar[Mapping[str, Any]] = {"truncation": True}

    def own_tokens(self) -> int:
        return self._token_counts([self._prefix()], add_special_tokens=False)[0]

    @classmethod
    def build(cls, library: Any, model: Any, preprocessors: dict[str, Any]) -> Any:
        return TextToTextPipeline(model, **preprocessors)

    def prepare(self) -> None:
        super().prepare()
        self.pipeline.tokenizer.padding_side = "right"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        texts = [self._prefix() + text for text in texts_in(*columns)]
        return self._generated(texts, self._token_counts(texts), not self._uses_any(_ENCODER_SEES_PADDING))

    def _texts(self, prompts: list[Any]) -> list[str]:
        return self.pipeline(prompts, **self._call_params())

    def _token_ids(self, prompts: list[Any], **settings: Any) -> list[list[int]]:
        return self.pipeline.token_ids(prompts, **self._call_params() | settings)

    def _call_params(self) -> dict[str, Any]:
        return {key: value for key, value in self.params.items() if key not in ("prefix", "system_prompt")}

    def _prefix(self) -> str:
        """What stands before each text. Such a model knows no roles, so a system message is a first paragraph."""
        prefix = self.params.get("prefix", getattr(self.pipeline.model.config, "prefix", None)) or ""
        return f"{prefix}{system}\n\n" if (system := self.params.get("system_prompt")) else prefix


class Speech(Generating):
    """Whisper generates its text. A CTC model, such as wav2vec2, labels each moment and does not generate."""

    name = "automatic-speech-recognition"
    preprocessors = ("tokenizer", "feature_extractor")
    inputs: ClassVar[Specs] = {"audio": TensorSpec(BYTES)}
    efficient_batch = 0
    known_params = (*_FOR_ANY_MODEL, *_FOR_WHISPER)

    def __init__(self, pipeline: Any, params: Any) -> None:
        """As in the library, the arguments for ``generate`` may also be given in the dict ``generate_kwargs``."""
        params = dict(params)
        super().__init__(pipeline, {**params.pop("generate_kwargs", {}), **params})

    def check(self) -> None:
        require("soundfile", "audio")
        if self.settings.get("return_language"):
            raise ConfigError("a row's prediction has no language; make the pipeline without return_language")
        if not self._generates():
            return check_known(self.params, _FOR_ANY_MODEL, f"this {type(self.pipeline.model).__name__}")
        return super().check()

    def samples(self) -> list[Tensors]:
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 8000, 0, "NONE", ""))
            writer.writeframes((3000 * np.sin(np.arange(4000) / 3)).astype("<i2").tobytes())
        return [{"audio": np.array(file.getvalue(), object)}]

    def result_type(self) -> str:
        timed = "struct<text: string, chunks: array<struct<text: string, timestamp: array<double>>>>"
        return timed if self._is_timed() else "string"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        (files,) = columns
        rate, in_pieces = self.pipeline.feature_extractor.sampling_rate, self.settings.get("chunk_length_s")
        longest = MOST_SECONDS if in_pieces or self._is_whisper() else _MOST_SECONDS_AT_ONCE
        heard = slice(_TRIAL_SECONDS * rate if self.is_trial else None)
        sounds = [decoded(file, rate, longest)[heard] for file in files]
        # Whisper pads every short recording to 30 seconds, so those may share a call. Any other goes alone.
        may_share = self._is_whisper() and not (in_pieces or self._is_timed())
        keys = [-1 if may_share and not self._is_long(sound) else at for at, sound in enumerate(sounds)]
        answers = in_groups(sounds, keys, self._transcribed)
        return answers if self._is_timed() else [answer["text"] for answer in answers]

    def for_trials(self) -> PipelineTask:
        return super().for_trials() if self._generates() else PipelineTask.for_trials(self)

    def _transcribed(self, sounds: list[np.ndarray]) -> Any:
        """Returns the pipeline's answer for each recording.

        The recordings are decoded already, since the pipeline would open a string as a file or URL, and would run
        ffmpeg on bytes.
        """
        own = {key: value for key, value in self.params.items() if key in _FOR_ANY_MODEL}
        generation = {key: value for key, value in self.params.items() if key not in own}
        if self._is_long(sounds[0]) and not (self.settings.get("chunk_length_s") or self._is_timed()):
            own["return_timestamps"] = True  # Whisper needs timestamps to move through a long recording.
        return self.pipeline(sounds, batch_size=len(sounds), generate_kwargs=generation, **own)

    def _is_whisper(self) -> bool:
        return bool(self.pipeline.type == "seq2seq_whisper")

    def _generates(self) -> bool:
        return not self.pipeline.type.startswith("ctc")

    def _is_long(self, sound: np.ndarray) -> bool:
        return self._is_whisper() and len(sound) > self.pipeline.feature_extractor.n_samples

    def _is_timed(self) -> bool:
        return bool(self.settings.get("return_timestamps"))
