"""How each task calls its ``transformers`` pipeline, for ``PipelineModel`` in ``library.py``.

A task says what a row holds, which ``params`` it takes, which rows may share a call, and the type of its result.
This file has the base class and the tasks that label texts or images. ``generation.py`` has those that write text.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ....core import tally
from ....core.errors import ConfigError, InputError, did_you_mean
from ....core.tensors import Specs, Tensors
from ....processing import Resize, Tokenize
from ....processing.steps import in_groups
from ....processing.text import LONG_TEXT_ADVICE, MAX_BYTES, length_classes
from .images import check_image_size
from .modules import TOP_K
from .pretrained import token_limit

_MOST_SEQUENCES = 64  # A text pipeline gives the model at most this many sequences in one batch.
_STRATEGIES = ("none", "simple", "first", "average", "max")


class PipelineTask:
    """One pipeline, with the ``params`` to call it with."""

    name: ClassVar[str]
    preprocessors: ClassVar[tuple[str, ...]] = ("tokenizer",)
    inputs: ClassVar[Specs] = Tokenize.inputs
    takes_pairs: ClassVar[bool] = False
    efficient_batch: ClassVar[int] = 16
    known_params: ClassVar[Collection[str]] = ()
    cutting_params: ClassVar[Mapping[str, Any]] = {}
    """The ``params`` that make the pipeline cut a text that is too long."""
    is_trial = False
    """True in the copy that ``for_trials`` makes."""

    def __init__(self, pipeline: Any, params: Mapping[str, Any]) -> None:
        self.pipeline, self.params = pipeline, dict(params)

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """Our default ``params`` for a model from a name or folder. A live pipeline keeps its own."""
        return {}

    @classmethod
    def build(cls, library: Any, model: Any, preprocessors: dict[str, Any]) -> Any:
        return library.pipeline(cls.name, model, device="cpu", trust_remote_code=False, **preprocessors)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that the pipeline was made with, overridden by ``params``."""
        stages = ("_generate_kwargs", "_preprocess_params", "_forward_params", "_postprocess_params")
        own = {key: value for stage in stages for key, value in getattr(self.pipeline, stage, {}).items()}
        return own | self.params

    def check(self) -> None:
        """Refuses bad ``params`` on the driver. Most pipelines would ignore one that they do not know."""
        check_known(self.params, self.known_params, self.name)

    def own_tokens(self) -> int:
        """How many tokens the task adds to a text, besides the tokenizer's special ones."""
        return 0

    def samples(self) -> list[Tensors]:
        """Inputs on which the driver can try the model, if made-up ones would not do."""
        return []

    def prepare(self) -> None:
        """Adjusts the pipeline once it is loaded. This is called on our copy, and never on the user's own."""

    def for_trials(self) -> PipelineTask:
        """A copy for the driver's trial calls. A slow task then works out only the start of an answer."""
        trial = copy.copy(self)
        trial.is_trial = True
        return trial

    def result_type(self) -> str:
        return "array<struct<label: string, score: float>>"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        """One Python value of ``result_type`` for each row."""
        raise NotImplementedError

    def _token_counts(self, *texts: list[str], **options: Any) -> list[int]:
        """Returns the number of tokens in each text. Given two lists, it counts the tokens of each pair."""
        return [len(ids) for ids in self.pipeline.tokenizer(*texts, verbose=False, **options)["input_ids"]]


def check_known(params: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key in sorted(params.keys() - set(known)):
        advice = {
            "batch_size": "pass batch_size to the Scorer",
            "device": "pass device to the Scorer",
            "candidate_labels": 'it is for task="zero-shot-classification"',
        }.get(key) or did_you_mean(
            key, sorted(known), "see docs/reference/models.md" if len(known) > 12 else None
        )
        raise ConfigError(f"params: {what} takes no {key!r}; {advice}")


def texts_in(column: np.ndarray) -> list[str]:
    """Returns the column as a list of strings, and refuses any other value and any text of too many characters.

    The libraries would mistake other values for chats, files or several rows.
    """
    texts = column.tolist()
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"expected a text, got {type(text).__name__}")
        if len(text) > MAX_BYTES:  # A tokenizer needs some hundred bytes of memory for each character.
            raise InputError(f"expected a text of at most {MAX_BYTES:,} characters, got {len(text):,}")
    return texts


class _TextTask(PipelineTask):
    def prepare(self) -> None:
        tokenizer = self.pipeline.tokenizer
        # The pipeline cuts at the tokenizer's limit, which can be missing or beyond the model's.
        tokenizer.model_max_length = token_limit(self.pipeline.model, tokenizer) or tokenizer.model_max_length

    def _refuse_too_long(self, lengths: list[int], advice: str) -> None:
        if max(lengths) > (limit := self.pipeline.tokenizer.model_max_length):
            raise InputError(f"expected a text of at most {limit} tokens, got {max(lengths)}{advice}")

    def _run(self, rows: list[Any], lengths: list[int], sequences_each: int = 1) -> list[Any]:
        """Calls the pipeline on groups of rows of similar length. Rows go alone if padding could change answers."""
        tokenizer, config = self.pipeline.tokenizer, self.pipeline.model.config
        # A decoder finds a text's last token by the padding token in its own configuration, so the two must agree.
        # Padding on the left would move a text's tokens to other positions than they have alone.
        pad = tokenizer.pad_token_id
        can_pad = pad is not None and getattr(config, "pad_token_id", None) == pad
        can_pad &= tokenizer.padding_side == "right"

        def call(some: list[Any]) -> Any:
            size = min(len(some) * sequences_each, _MOST_SEQUENCES) if can_pad else 1
            return self.pipeline(some, batch_size=size, **self.params)

        keys = length_classes([min(each, tokenizer.model_max_length) for each in lengths])
        answers, kept = in_groups(rows, keys, call), self._kept_tokens()
        tally.count({"cut_texts": sum(length > kept for length in lengths)})
        return answers

    def _kept_tokens(self) -> float:
        """The pipeline cuts a text that has more tokens than this."""
        return self.pipeline.tokenizer.model_max_length


class Entities(_TextTask):
    name = "token-classification"
    known_params = ("aggregation_strategy", "ignore_labels", "stride", "truncation")
    cutting_params: ClassVar[Mapping[str, Any]] = {"truncation": True}

    def __init__(self, pipeline: Any, params: Mapping[str, Any]) -> None:
        """``truncation`` is our own parameter. The pipeline has none, and always cuts a long text."""
        super().__init__(pipeline, params)
        self._cuts = bool(self.params.pop("truncation", False))

    def check(self) -> None:
        super().check()
        if (strategy := self._strategy()) not in _STRATEGIES:
            raise ConfigError(
                f"params: no aggregation_strategy is {strategy!r}; {did_you_mean(strategy, _STRATEGIES)}"
            )
        if self._has_stride() and not self._is_grouped():
            raise ConfigError('params: stride needs an aggregation_strategy, such as "simple"')

    def result_type(self) -> str:
        if self._is_grouped():
            return "array<struct<entity_group: string, score: float, word: string, start: int, end: int>>"
        return "array<struct<entity: string, score: float, index: int, word: string, start: int, end: int>>"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        texts = texts_in(*columns)
        lengths = self._token_counts(texts)
        # The pipeline would silently drop the rest of a long text.
        if not (self._has_stride() or self._cuts):
            advice = (
                'to read longer ones in pieces, pass params={"aggregation_strategy": "simple", "stride": 64}'
            )
            self._refuse_too_long(lengths, f"; {advice}")
        return self._run(texts, lengths)

    def _kept_tokens(self) -> float:
        return math.inf if self._has_stride() else super()._kept_tokens()

    def _is_grouped(self) -> bool:
        return self._strategy() != "none"

    def _strategy(self) -> str:
        strategy = self.settings.get("aggregation_strategy") or "none"
        return str(getattr(strategy, "value", strategy)).lower()

    def _has_stride(self) -> bool:
        """A pipeline that was made with a stride keeps it under ``tokenizer_params``."""
        return self.settings.get("stride") is not None or "tokenizer_params" in self.settings


class ZeroShot(_TextTask):
    name = "zero-shot-classification"
    known_params = ("candidate_labels", "hypothesis_template", "multi_label")
    efficient_batch = 8

    def check(self) -> None:
        super().check()
        if not self.settings.get("candidate_labels"):
            raise ConfigError(
                'it needs labels: pass zs.Model(..., params={"candidate_labels": ["sport", "politics"]})'
            )
        if self.pipeline.entailment_id == -1:  # The pipeline would use the model's last label instead.
            raise ConfigError(
                f"zero-shot needs a model with an 'entailment' label, and this one has "
                f"{list(self.pipeline.model.config.label2id)[:5]}; name it in label2id in config.json"
            )

    def own_tokens(self) -> int:
        """The tokens that the longest hypothesis adds. The pipeline pairs a text with one such sentence per label."""
        template = self.settings.get("hypothesis_template", "This example is {}.")
        longest = max(
            self._token_counts(list(map(template.format, self._labels())), add_special_tokens=False)
        )
        special = self.pipeline.tokenizer.num_special_tokens_to_add
        return int(longest + special(pair=True) - special(pair=False))

    def answers(self, *columns: np.ndarray) -> list[Any]:
        texts = texts_in(*columns)
        return [
            [{"label": label, "score": score} for label, score in zip(a["labels"], a["scores"], strict=True)]
            for a in self._run(texts, self._token_counts(texts), len(self._labels()))
        ]

    def _kept_tokens(self) -> float:
        return super()._kept_tokens() - self.own_tokens()

    def _labels(self) -> Sequence[str]:
        labels = self.settings["candidate_labels"]
        return labels.split(",") if isinstance(labels, str) else labels


class TextLabels(_TextTask):
    name = "text-classification"
    known_params = ("top_k", "function_to_apply", "truncation", "max_length")
    cutting_params: ClassVar[Mapping[str, Any]] = {"truncation": True}
    takes_pairs = True

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        return {"top_k": _top_k(pipeline.model.config)}

    def answers(self, *columns: np.ndarray) -> list[Any]:
        texts = [texts_in(column) for column in columns]
        pairs = ({"text": one, "text_pair": other} for one, other in zip(*texts, strict=True))
        lengths = self._token_counts(*texts)
        if not self.settings.get("truncation"):
            self._refuse_too_long(lengths, LONG_TEXT_ADVICE)
        answers = self._run(texts[0] if len(texts) == 1 else list(pairs), lengths)
        return [answer if isinstance(answer, list) else [answer] for answer in answers]

    def _kept_tokens(self) -> float:
        if not self.settings.get("truncation"):
            return math.inf
        return self.settings.get("max_length") or super()._kept_tokens()


class _ImageTask(PipelineTask):
    preprocessors = ("image_processor",)
    inputs = Resize.inputs
    efficient_batch = 0

    def answers(self, *columns: np.ndarray) -> list[Any]:
        (images,) = columns  # They all have one size, so none is padded.
        # We pass on nothing but pixels, since the pipeline would open a string as a file or URL.
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
            raise InputError(f"expected an RGB image, got {images.dtype}{list(images.shape[1:])}")
        check_image_size(self.pipeline.image_processor, images)
        pictures = [Image.fromarray(image) for image in images]
        return list(self.pipeline(pictures, batch_size=len(pictures), **self.params))


class ImageLabels(_ImageTask):
    name = "image-classification"
    known_params = ("top_k", "function_to_apply")

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        return {"top_k": _top_k(pipeline.model.config) or pipeline.model.config.num_labels}


class Detection(_ImageTask):
    name = "object-detection"
    known_params = ("threshold",)

    def samples(self) -> list[Tensors]:
        return [{"image": np.full((32, 128, 3), 128, np.uint8)}]

    def answers(self, *columns: np.ndarray) -> list[Any]:
        (images,) = columns
        if self.is_trial and images.ndim == 4:
            # A trial sees only the top of each image. The processor enlarges that far less, which saves time.
            images = images[:, : max(images.shape[2] // 8, 4)]
        return super().answers(images)

    def result_type(self) -> str:
        box = "struct<xmin: int, ymin: int, xmax: int, ymax: int>"
        return f"array<struct<label: string, score: float, box: {box}>>"


def _top_k(config: Any) -> int | None:
    """Returns how many labels a classifier gives by default. None means every label."""
    return None if config.problem_type in ("regression", "multi_label_classification") else TOP_K
