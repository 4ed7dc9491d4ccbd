"""Instances on their way to the model, and the rows that did not make it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..core.tensors import Tensors, concatenate, dtype_of

MEMORY_BUDGET = 64 * 2**20
"""Bytes for each thing that a task holds at one time: waiting instances, a batch, a slice's results."""

Tag = TypeVar("Tag", bound=Hashable)

Attempt = Callable[[str, Callable[[], Any]], Any]
"""Takes a stage and a call, and gives what the call does."""


@dataclass(frozen=True)
class Block:
    """Equal-shaped instances, stacked on axis 0 of every tensor."""

    rows: np.ndarray
    slots: np.ndarray
    """Each instance's position within its row."""
    tensors: Tensors

    @classmethod
    def of_rows(cls, rows: np.ndarray, tensors: Tensors) -> Block:
        return cls(rows, np.zeros(len(rows), np.int64), tensors)

    @classmethod
    def join(cls, blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            np.concatenate([block.rows for block in blocks]),
            np.concatenate([block.slots for block in blocks]),
            {name: concatenate([block.tensors[name] for block in blocks]) for name in blocks[0].tensors},
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice | np.ndarray) -> Block:
        tensors = {name: tensor[part] for name, tensor in self.tensors.items()}
        return Block(self.rows[part], self.slots[part], tensors)

    def with_tensors(self, tensors: Tensors) -> Block:
        return Block(self.rows, self.slots, tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def kind(self) -> Any:
        """Equal for blocks that can be joined."""
        return tuple(
            (name, type(t), dtype_of(t) if t.dtype == object else getattr(t, "layout", t.dtype), t.shape[1:])
            for name, t in self.tensors.items()
        )


class Failures:
    """The first error of each bad row, as ``{row: (stage, message)}``."""

    def __init__(self, attempt: Attempt = lambda stage, call: call()) -> None:
        """A call for one row goes through ``attempt``, which may find that the row is not to blame."""
        self.by_row: dict[int, tuple[str, str]] = {}
        self.attempt = attempt

    def add(self, rows: Iterable[int | np.integer], stage: str, message: str) -> None:
        for row in rows:
            self.by_row.setdefault(int(row), (stage, message))

    def add_instance(self, block: Block, position: int, stage: str, message: str) -> None:
        slot = block.slots[position]
        self.add([block.rows[position]], stage, f"instance {slot}: {message}" if slot else message)

    def add_block(self, block: Block, stage: str, message: str) -> None:
        for position in range(len(block)):
            self.add_instance(block, position, stage, message)

    def mask(self, count: int) -> np.ndarray:
        failed = np.zeros(count, bool)
        failed[list(self.by_row)] = True
        return failed


def regroup(blocks: Iterable[tuple[Tag, Block]], enough: int) -> Iterator[tuple[Tag, Block]]:
    """Join blocks of one tag and kind until there are ``enough`` instances or the budget is spent."""
    waiting: dict[tuple[Tag, Hashable], list[Block]] = {}
    counts: dict[tuple[Tag, Hashable], int] = {}
    held = 0

    def release(key: tuple[Tag, Hashable]) -> tuple[Tag, Block]:
        nonlocal held
        del counts[key]
        held -= sum(block.nbytes for block in waiting[key])
        return key[0], Block.join(waiting.pop(key))

    for tag, block in blocks:
        key = (tag, block.kind)
        waiting.setdefault(key, []).append(block)
        counts[key] = counts.get(key, 0) + len(block)
        held += block.nbytes
        if counts[key] >= enough:
            yield release(key)
        if held > MEMORY_BUDGET // 2:  # joining holds everything twice
            yield from map(release, list(waiting))
    yield from map(release, list(waiting))
