"""How the batches that several tasks have sent to one GPU become calls of the model.

Batches of one shape are put end to end. Each task pads its tokenized texts to another length, so those are pooled,
sorted by length and cut into calls by their number of tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.reading import group_equal
from ..models.base import Answer, Step
from ..models.loaded import Batch
from ..processing import Tokenize
from ..processing.steps import parts_of
from ..processing.text import length_classes
from ..reading.base import MEMORY_BUDGET, Block

_MOST_BYTES = 4 * MEMORY_BUDGET


class Joiner:
    """Joins the batches of one query. Its limits are halved when a joined call runs out of memory."""

    def __init__(self, preprocess: Step | None) -> None:
        last = parts_of(preprocess)[-1] if preprocess else None
        # The planner has turned the padding off if it changes the model's answers.
        pads = type(last) is Tokenize and last.padding and "attention_mask" in (last.outputs or ())
        self._tokenize: Any = last if pads else None
        self._most_rows, self._most_tokens = 16_384, 2**15

    def kind_of(self, batch: Batch) -> Hashable:
        """A value that is equal for batches that can be joined."""
        return "texts" if self._holds_texts(batch) else Block.of_batch(batch.tensors).kind

    def how_many(self, batches: Sequence[Batch]) -> int:
        """How many of the first batches to take together."""
        rows = np.cumsum(list(map(len, batches)))
        nbytes = np.cumsum([Block.of_batch(batch.tensors).nbytes for batch in batches])
        return max(1, int(np.sum((rows <= self._most_rows) & (nbytes <= _MOST_BYTES))))

    def ran_out_of_memory(self, batches: Sequence[Batch]) -> None:
        if self._holds_texts(batches[0]) and self._most_tokens > 1:
            self._most_tokens //= 2
        else:
            self._most_rows = sum(map(len, batches)) // 2

    def answers(self, batches: Sequence[Batch], predict: Callable[[Batch], Answer]) -> list[Answer]:
        """An answer for each batch. ``predict`` gives its outputs and extras as Arrow arrays."""
        keys = {name: np.concatenate([batch.keys[name] for batch in batches]) for name in batches[0].keys}
        if self._holds_texts(batches[0]):
            positions, calls = zip(*self._calls_by_tokens(batches, keys), strict=True)
            whole, order = _end_to_end(list(map(predict, calls))), np.argsort(np.concatenate(positions))
        else:
            joined = Block.join([Block.of_batch(batch.tensors) for batch in batches])
            whole, order = predict(Batch(joined.tensors, keys)), np.arange(len(joined))
        starts = np.cumsum(list(map(len, batches)))[:-1]
        return [whole.at(at, whole.outputs.take(at)) for at in np.split(order, starts)]

    def _holds_texts(self, batch: Batch) -> bool:
        """Texts without a token are left out, since padding would give them an answer."""
        return self._tokenize is not None and all(tensor.shape[1] for tensor in batch.tensors.values())

    def _calls_by_tokens(
        self, batches: Sequence[Batch], keys: dict[str, Any]
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yields the batch of each call, with the positions of its rows among those of all the batches."""
        # The tensors have the model's own names by now, and are in the order of the step's outputs.
        names = dict(zip(self._tokenize.outputs, batches[0].tensors, strict=True))
        masks: list[Any] = [batch.tensors[names["attention_mask"]] != 0 for batch in batches]
        lengths = np.concatenate([mask.sum(axis=1) for mask in masks])
        starts = np.cumsum(lengths) - lengths
        tokens = {
            name: np.concatenate(
                [batch.tensors[name][mask] for batch, mask in zip(batches, masks, strict=True)]
            )
            for name in names.values()
        }
        for rows in group_equal(np.array(length_classes(lengths.tolist(), self._most_tokens))[:, np.newaxis]):
            places = np.arange(lengths[rows].max())
            is_token, sources = places < lengths[rows, np.newaxis], starts[rows, np.newaxis] + places
            tensors: dict[str, Any] = {}
            for output, name in names.items():
                tensors[name] = tokens[name].take(sources, mode="clip")
                tensors[name][~is_token] = self._tokenize.pad_id if output == "input_ids" else 0
            yield rows, Batch(tensors, {name: key[rows] for name, key in keys.items()})


def _end_to_end(answers: Sequence[Answer]) -> Answer:
    """Raises unless the answers have the same types and the same extras."""
    first = answers[0]
    if len({(each.versions is None, *each.extras) for each in answers}) > 1:
        raise ValueError("the answers have different parts")
    return Answer(
        pa.concat_arrays([each.outputs for each in answers]),
        None if first.versions is None else np.concatenate([each.versions for each in answers]),  # type: ignore[type-var]
        {name: pa.concat_arrays([each.extras[name] for each in answers]) for name in first.extras},
        [error for each in answers for error in each.errors or [None] * len(each.outputs)],
    )
