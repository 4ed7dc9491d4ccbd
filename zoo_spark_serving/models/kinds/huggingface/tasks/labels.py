"""Tasks that label a text or an image, or parts of one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from .....core.errors import ConfigError, InputError, did_you_mean
from .....core.tensors import Tensors
from .....processing import Resize
from .....processing.long_texts import LONG_TEXT_ADVICE
from ..images import ImageProcessor
from ..text import token_limit
from .base import PipelineTask, in_groups, length_classes, texts_in

TOP_K = 5
_MOST_SEQUENCES = 64
_STRATEGIES = ("none", "simple", "first", "average", "max")


class _TextTask(PipelineTask):
    def prepare(self) -> None:
        tokenizer = self.pipeline.tokenizer
        # The pipeline cuts at the tokenizer's limit, which can be missing or beyond the model's.
        tokenizer.model_max_length = token_limit(self.pipeline.model, tokenizer) or tokenizer.model_max_length

    def _lengths(self, texts: list[str]) -> list[int]:
        return [len(ids) for ids in self.pipeline.tokenizer(texts, verbose=False)["input_ids"]]

    def _run(self, rows: list[Any], lengths: list[int], sequences_each: int = 1) -> list[Any]:
        pad, model = self.pipeline.tokenizer.pad_token_id, self.pipeline.model
        # A decoder finds a text's last token by the model's own padding token. Padding on the left would move a
        # text's tokens from where they stand alone, and a model that is padded there may read the last one.
        can_pad = pad is not None and getattr(model.config, "pad_token_id", None) == pad
        can_pad &= self.pipeline.tokenizer.padding_side == "right"

        def call(some: list[Any]) -> Any:
            size = min(len(some) * sequences_each, _MOST_SEQUENCES) if can_pad else 1
            return self.pipeline(some, batch_size=size, **self.params)

        limit = self.pipeline.tokenizer.model_max_length
        return in_groups(rows, length_classes([min(length, limit) for length in lengths]), call)


class Entities(_TextTask):
    name = "token-classification"
    known_params = ("aggregation_strategy", "ignore_labels", "stride", "truncation")
    cutting_params: ClassVar[Mapping[str, Any]] = {"truncation": True}

    def __init__(self, pipeline: Any, params: Mapping[str, Any]) -> None:
        """The pipeline always cuts, and has no parameter for it."""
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
        texts, limit = texts_in(*columns), self.pipeline.tokenizer.model_max_length
        lengths = self._lengths(texts)
        # The pipeline would drop the rest unseen.
        if max(lengths) > limit and not (self._has_stride() or self._cuts):
            raise InputError(
                f"expected a text of at most {limit} tokens, got {max(lengths)}; to read longer ones in "
                'pieces, pass params={"aggregation_strategy": "simple", "stride": 64}'
            )
        return self._run(texts, lengths)

    def _is_grouped(self) -> bool:
        return self._strategy() != "none"

    def _strategy(self) -> str:
        strategy = self.settings.get("aggregation_strategy") or "none"
        return str(getattr(strategy, "value", strategy)).lower()

    def _has_stride(self) -> bool:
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
        if self.pipeline.entailment_id == -1:  # The pipeline would take the last label for it.
            raise ConfigError(
                f"zero-shot needs a model with an 'entailment' label, and this one has "
                f"{list(self.pipeline.model.config.label2id)[:5]}; name it in label2id in config.json"
            )

    def own_tokens(self) -> int:
        labels, tokenizer = self.settings["candidate_labels"], self.pipeline.tokenizer
        template = self.settings.get("hypothesis_template", "This example is {}.")
        hypotheses = map(template.format, labels.split(",") if isinstance(labels, str) else labels)
        return int(
            max(self._lengths(list(hypotheses))) + tokenizer.num_special_tokens_to_add(True)
        ) - 2 * int(tokenizer.num_special_tokens_to_add(False))

    def answers(self, *columns: np.ndarray) -> list[Any]:
        texts, labels = texts_in(*columns), self.settings["candidate_labels"]
        count = len(labels.split(",") if isinstance(labels, str) else labels)
        return [
            [{"label": label, "score": score} for label, score in zip(a["labels"], a["scores"], strict=True)]
            for a in self._run(texts, self._lengths(texts), count)
        ]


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
        lengths = [sum(each) for each in zip(*map(self._lengths, texts), strict=True)]
        if not self.settings.get("truncation"):
            longest = max(map(len, self.pipeline.tokenizer(*texts, verbose=False)["input_ids"]))
            if longest > (limit := self.pipeline.tokenizer.model_max_length):
                raise InputError(
                    f"expected a text of at most {limit} tokens, got {longest}{LONG_TEXT_ADVICE}"
                )
        answers = self._run(texts[0] if len(texts) == 1 else list(pairs), lengths)
        return [answer if isinstance(answer, list) else [answer] for answer in answers]


class _ImageTask(PipelineTask):
    parts = ("image_processor",)
    inputs = Resize.inputs
    efficient_batch = 0

    def answers(self, *columns: np.ndarray) -> list[Any]:
        """The images are of one size, so none is padded. The pipeline would open a string as a file or URL."""
        (images,) = columns
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
            raise InputError(f"expected an RGB image, got {images.dtype}{list(images.shape[1:])}")
        ImageProcessor(self.pipeline.image_processor).check_size(images)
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

    def briefly(self) -> PipelineTask:
        return _BriefDetection(self.pipeline, self.params)

    def result_type(self) -> str:
        box = "struct<xmin: int, ymin: int, xmax: int, ymax: int>"
        return f"array<struct<label: string, score: float, box: {box}>>"


class _BriefDetection(Detection):
    """Sees a wide strip of each image, which a processor enlarges far less than the whole."""

    def answers(self, *columns: np.ndarray) -> list[Any]:
        (images,) = columns
        return super().answers(images[:, : max(images.shape[2] // 8, 4)] if images.ndim == 4 else images)


def _top_k(config: Any) -> int | None:
    return None if config.problem_type in ("regression", "multi_label_classification") else TOP_K
