"""What the tasks share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from .....core.errors import ConfigError, InputError, did_you_mean
from .....core.tensors import STRING, Specs, Tensors, TensorSpec
from .....processing.long_texts import MAX_BYTES

LABELS = "array<struct<label: string, score: float>>"


class PipelineTask:
    """One pipeline with its ``params``. It may change the pipeline, so it gets a copy to run."""

    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]] = ("tokenizer",)
    """What its pipeline needs beside the model."""
    inputs: ClassVar[Specs] = {"text": TensorSpec(STRING)}
    takes_pairs: ClassVar[bool] = False
    efficient_batch: ClassVar[int] = 16
    known_params: ClassVar[Collection[str]] = ()
    cutting_params: ClassVar[Mapping[str, Any]] = {}
    """Those with which it cuts a text that is too long."""

    def __init__(self, pipeline: Any, params: Mapping[str, Any]) -> None:
        self.pipeline, self.params = pipeline, dict(params)

    @classmethod
    def defaults(cls, pipeline: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """For a name or folder. A live pipeline keeps its own."""
        return {}

    @classmethod
    def build(cls, library: Any, model: Any, parts: dict[str, Any]) -> Any:
        return library.pipeline(cls.name, model, device="cpu", trust_remote_code=False, **parts)

    @property
    def settings(self) -> dict[str, Any]:
        """``params``, over those that the pipeline was made with."""
        stages = ("_generate_kwargs", "_preprocess_params", "_forward_params", "_postprocess_params")
        own = {key: value for stage in stages for key, value in getattr(self.pipeline, stage, {}).items()}
        return own | self.params

    def check(self) -> None:
        """On the driver. Most pipelines ignore a parameter that they do not know."""
        check_known(self.params, self.known_params, self.name)

    def own_tokens(self) -> int:
        """How many tokens it adds to a text, besides the tokenizer's special ones."""
        return 0

    def samples(self) -> list[Tensors]:
        return []

    def prepare(self) -> None:
        """Once, before the first ``answers``."""

    def result_type(self) -> str:
        return LABELS

    def answers(self, *columns: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def briefly(self) -> PipelineTask:
        """For the driver's trials, which need only the start of a long answer."""
        return self


def check_known(params: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key in sorted(params.keys() - set(known)):
        advice = {
            "batch_size": "pass batch_size to the Scorer",
            "device": "pass device to the Scorer",
            "candidate_labels": 'it is for task="zero-shot-classification"',
        }.get(key) or did_you_mean(key, sorted(known), "see docs/huggingface.md" if len(known) > 12 else None)
        raise ConfigError(f"params: {what} takes no {key!r}; {advice}")


def texts_in(column: np.ndarray) -> list[str]:
    """Strings alone, since a library takes other values for chats, files or several rows."""
    texts = column.tolist()
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"expected a text, got {type(text).__name__}")
        if len(text) > MAX_BYTES:  # A tokenizer spends some hundred bytes on each.
            raise InputError(f"expected a text of at most {MAX_BYTES:,} characters, got {len(text):,}")
    return texts


def in_groups(
    items: Sequence[Any], keys: Sequence[Hashable], call: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """``call``'s answers in the items' order, from one call for each key."""
    groups: dict[Hashable, list[int]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key, []).append(at)
    answers: dict[int, Any] = {}
    for group in groups.values():
        answers.update(zip(group, call([items[at] for at in group]), strict=True))
    return [answers[at] for at in range(len(items))]


def length_classes(lengths: Sequence[int], most_tokens: int = 2**13) -> list[int]:
    """A key for each text, so that one call holds few tokens, and at most half of them are padding."""
    keys, key, count, total = [0] * len(lengths), 0, 0, 0
    for at in np.argsort(lengths, kind="stable"):
        length = max(lengths[at], 16)  # Padding up to here costs less than another call.
        if count and (count + 1) * length > min(most_tokens, 2 * (total + length)):
            key, count, total = key + 1, 0, 0
        keys[at], count, total = key, count + 1, total + length
    return keys
