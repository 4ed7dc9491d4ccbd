"""A ``SentenceTransformer`` or ``CrossEncoder`` as a model, called through its own methods."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from ....core.errors import ConfigError, InputError, did_you_mean, require
from ....core.tensors import STRING, Tensors, TensorSpec
from ....processing.text import Tokenize, panics_as_errors
from ...base import ModelInfo, Package, Placement, Predict
from ...libraries import installed, release
from ...options import Model
from ..torch.module import is_half_precision, torch_predict
from .choice import EMBEDDING, RANKING
from .copies import forget_use, snapshot, working_copy
from .modules import quiet_transformers
from .tasks.base import check_known, texts_in

_METHODS = {EMBEDDING: ("encode", "encode_query", "encode_document"), RANKING: ("predict",)}
_PARAMS = {
    EMBEDDING: ("prompt", "prompt_name", "normalize_embeddings", "truncate_dim", "precision"),
    RANKING: ("prompt", "prompt_name", "activation_fn", "apply_softmax"),
}
_INPUTS = {EMBEDDING: ("text",), RANKING: ("query", "document")}
_MOST_AT_ONCE = 64


@dataclass(frozen=True)
class SentenceModel:
    task: str
    model: Any
    method: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    is_live: bool = False
    """The user made the model, so it may hold more than its files would say."""

    original: Callable[[], Any] | None = field(default=None, compare=False)
    """Gives the user's own model, for as long as they hold it."""

    runs_on: ClassVar[str] = "sentence-transformers"

    @property
    def takes_pairs(self) -> bool:
        return self.task == RANKING

    def with_options(self, options: Model) -> SentenceModel:
        name, methods = type(self.model).__name__, _METHODS[self.task]
        options.refuse_all_but(f"a {name}", "method", "params")
        options = options.over(self.method, self.params)
        if options.method not in (None, *methods):
            raise ConfigError(
                f"a {name} cannot score by {options.method}; {did_you_mean(options.method, methods)}"
            )
        params = options.params or {}
        check_known(params, _PARAMS[self.task], f"a {name}")
        _check_values(self.model, params)
        return replace(self, method=options.method, params=params)

    def describe(self) -> ModelInfo:
        return ModelInfo(efficient_batch=16, is_half_precision=is_half_precision(self.model))

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "original"}

    def plain_route(self, copied: bool) -> SentenceModel | None:
        model = self.original and self.original()
        if model is None or model.device.type != "cpu" or model.training:
            return None
        return replace(self, model=_copy_of(model) if copied else model, original=lambda: model)

    def cutting_texts(self) -> SentenceModel:
        return self

    def measuring_step(self) -> Tokenize:
        model, name = (
            self.model,
            self.params.get("prompt_name") or (self.method or "").removeprefix("encode_"),
        )
        prompts = getattr(model, "prompts", None) or {}
        prompt = (
            self.params.get("prompt") or prompts.get(name) or prompts.get(model.default_prompt_name) or ""
        )
        own = len(model.tokenizer(prompt, add_special_tokens=False)["input_ids"])
        limit = getattr(model, "max_seq_length", None) or getattr(model, "max_length", None)
        return Tokenize(model.tokenizer, limit and limit - own, False)

    def load(self, placement: Placement) -> Predict:
        is_users_own = self.original is not None and self.original() is self.model
        model = (
            self.model
            if is_users_own
            else working_copy(self.model, self.model, placement).to(placement.device)
        )
        call = getattr(model, self.method or _METHODS[self.task][0])
        forward = torch_predict(model, placement, ModelInfo(input_names=("input",), required_inputs=1))

        def predict(batch: Tensors) -> Any:
            if "input_ids" in batch and not (self.method or self.params):
                return forward(batch)  # The user's own preprocess has tokenized, as for any torch module.
            rows = self._rows(batch)
            with panics_as_errors():
                size = min(len(rows), _MOST_AT_ONCE)
                return call(rows, batch_size=size, show_progress_bar=False, **self.params)

        return predict

    def as_package(self) -> Package:
        return Package(self, dict.fromkeys(_INPUTS[self.task], TensorSpec(STRING)))

    def write(self, folder: Path) -> dict[str, Any] | None:
        """The options with which ``open_encoder`` gives it back, or None where it must be pickled."""
        options = Model(None, task=self.task, method=self.method, params=self.params).as_json()
        if self.is_live or options is None or self.model.trust_remote_code:
            return None
        with quiet_transformers():
            working_copy(self.model, self.model, Placement()).save(str(folder), create_model_card=False)
        return options

    def _rows(self, batch: Tensors) -> list[Any]:
        columns: Any = batch.values()
        if len(batch) != len(_INPUTS[self.task]):
            raise InputError(
                f"expected {'a pair of texts' if self.takes_pairs else 'one text'}, got {len(batch)}"
            )
        texts = [texts_in(column) for column in columns]
        return list(zip(*texts, strict=True)) if self.takes_pairs else texts[0]


def open_encoder(folder: Path, task: str, trust: bool) -> SentenceModel:
    """The folder must have passed the checks of ``open_huggingface_folder``: the library makes none of them."""
    library = require("sentence_transformers", "sentences")
    _check_library(task)
    kind = library.CrossEncoder if task == RANKING else library.SentenceTransformer
    with quiet_transformers() as transformers:
        dtype = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
        model = kind(
            str(folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=trust,
            model_kwargs={dtype: torch.float32},
        )
    model.trust_remote_code = any(
        type(p).__module__.startswith("transformers_modules") for p in model.modules()
    )
    return SentenceModel(task, _copy_of(model))


def _check_library(task: str) -> None:
    if task == RANKING and release(version := installed("sentence_transformers") or "5") < [5]:
        raise ConfigError(
            f"a CrossEncoder needs sentence-transformers 5, and this is {version}; upgrade it, or give the model "
            'as "hf://owner/name" without a task'
        )


def open_live_encoder(model: Any, task: str, options: Model) -> Package:
    _check_library(task)
    if options.task not in (None, task, *["feature-extraction"] * (task == EMBEDDING)):
        raise ConfigError(f"task={options.task!r} was asked for, but a {type(model).__name__}'s is {task!r}")
    return replace(
        SentenceModel(task, _copy_of(model), is_live=True, original=weakref.ref(model)).as_package(),
        task=options.task,
    )


def _copy_of(model: Any) -> Any:
    if media := [each for each in getattr(model, "modalities", ()) if each not in ("text", "message")]:
        raise ConfigError(
            f"the {type(model).__name__} also takes {media[0]} inputs, so it would open a row that names such a "
            "file or URL; pass a function that hands it decoded data"
        )
    if getattr(model, "backend", "torch") != "torch":
        raise ConfigError(f'the {type(model).__name__} runs on {model.backend}; load it with backend="torch"')
    model = snapshot(model).module
    model.model_card_data, model._model_card_text = type(model.model_card_data)(), None
    for part in model.modules():
        forget_use(getattr(part, "tokenizer", None))
    return model


def _check_values(model: Any, params: Mapping[str, Any]) -> None:
    name, prompts = params.get("prompt_name"), getattr(model, "prompts", {})
    if name is not None and params.get("prompt") is not None:
        raise ConfigError("params: prompt_name has no effect beside prompt; leave one of them out")
    if name is not None and name not in prompts:
        raise ConfigError(f"params: the model has no prompt {name!r}; {did_you_mean(name, prompts)}")
    if params.get("precision") in ("int8", "uint8"):
        raise ConfigError(
            "params: this precision takes its ranges from each batch, so rows would not compare; quantise in "
            "postprocess, with fixed ranges"
        )
