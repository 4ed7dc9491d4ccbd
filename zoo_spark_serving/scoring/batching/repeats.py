"""Giving a slow model the equal instances of a slice only once, and copying its answer to the others.

A model whose calls cost money has a store of answers instead (``models/costly``).
"""

from __future__ import annotations

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.columns.frames import WITH_INDEX
from ...core.columns.reading import group_equal
from ...core.columns.table import Table, table_in
from ...core.tensors import BYTES, STRING
from ...processing import Tokenize
from ...processing.steps import parts_of
from ...reading.base import MEMORY_BUDGET, Block, Failures
from ..plan import Plan, Steps
from ..results import Scored

_SECONDS_EACH, _SECONDS_PER_BYTE = 2.5e-4, 2e-8
"""Repeats are looked for if scoring an instance takes this long, with this much more for each byte. That
is over ten times what the search takes."""

Place: TypeAlias = tuple[int, int]
"""An instance's row, and its slot in that row."""


class RepeatPolicy:
    """Decides for each slice of a query whether the search for repeats is worth its time."""

    def __init__(self, plan: Plan, steps: Steps) -> None:
        signature = plan.signature
        self._is_allowed = signature.is_repeatable and not plan.only_reads
        self._seconds, self._instances = signature.seconds, 1
        table = table_in(signature.inputs)
        self._may_cut_texts = (
            any(spec.dtype in (STRING, BYTES) for spec in signature.inputs.values())
            or bool(table and table.is_for_a_prompt)
            or any(isinstance(step, Tokenize) for step in parts_of(steps.preprocess))
        )

    def for_slice(self) -> Repeats | None:
        spare_seconds = self._seconds / self._instances - _SECONDS_EACH
        is_worthwhile = self._is_allowed and spare_seconds > 0
        return Repeats(self._may_cut_texts, spare_seconds / _SECONDS_PER_BYTE) if is_worthwhile else None

    def took(self, instances: int, seconds: float) -> None:
        if instances:
            self._seconds, self._instances = self._seconds + seconds, self._instances + instances


class Repeats:
    """The repeated instances of one slice."""

    def __init__(self, may_cut_texts: bool, most_bytes: float) -> None:
        """An instance of more than ``most_bytes`` is scored in less time than it would be worth to compare it."""
        self._may_cut_texts, self._most_bytes = may_cut_texts, most_bytes
        self._first: dict[bytes, Place] = {}
        self._copies: dict[Place, list[Place]] = defaultdict(list)

    def distinct(self, blocks: Iterable[Block], keys: Mapping[str, np.ndarray]) -> Iterator[Block]:
        """Yields the instances that no earlier one equals, in their inputs and in their rows' routing ``keys``.

        The texts that a call cuts are counted for the report, and each must count for all the rows that it stands
        for. So texts wait until their repeats are known, and then go in one block for each number of repeats.
        """
        waiting, held = list[Block](), 0
        for block in blocks:
            if held > MEMORY_BUDGET or block.nbytes > self._most_bytes * len(block):
                yield block
            elif len(block := self._new_in(block, keys)) and self._may_cut_texts:
                waiting.append(block)
                held += block.nbytes
            elif len(block):
                yield block
        for block in waiting:
            copies = [len(self._copies.get(place, ())) for place in _places(block)]
            yield from (block[group] for group in group_equal(np.array(copies)[:, np.newaxis]))

    def times(self, block: Block) -> int:
        """How many instances each text of the block stands for."""
        place = int(block.rows[0]), int(block.slots[0])
        return 1 + len(self._copies.get(place, ())) if self._may_cut_texts else 1

    def copies_of(self, scored: Sequence[Scored], failures: Failures) -> Iterator[Scored]:
        """Fails the repeats of each instance that has failed, and yields the answers for the other repeats."""
        for place, copies in self._copies.items():
            for row, slot in copies if place in failures.by_instance else ():
                failures.add_at(row, slot, *failures.by_instance[place])
        for part in scored if self._copies else ():
            wanted = [
                (at, *copy) for at, place in enumerate(_places(part)) for copy in self._copies.get(place, ())
            ]
            # The copies come in pieces no larger than the original, so that the caller can bound their memory.
            for start in range(0, len(wanted), len(part.rows)):
                at, rows, slots = np.array(wanted[start : start + len(part.rows)]).T.copy()
                versions = None if part.versions is None else part.versions[at]
                extras = {name: extra.take(at) for name, extra in part.extras.items()}
                yield Scored(rows, slots, part.predictions.take(at), versions, extras)

    def _new_in(self, block: Block, keys: Mapping[str, np.ndarray]) -> Block:
        try:
            digests = _digests([*block.tensors.values(), *(key[block.rows] for key in keys.values())])
        except Exception:  # These instances cannot be compared, so each is scored.
            return block
        new = []
        for position, (digest, place) in enumerate(zip(digests, _places(block), strict=True)):
            if (first := self._first.setdefault(digest, place)) == place:
                new.append(position)
            else:
                self._copies[first].append(place)
        return block if len(new) == len(block) else block[np.array(new, np.int64)]


def _places(instances: Block | Scored) -> Iterator[Place]:
    return zip(instances.rows.tolist(), instances.slots.tolist(), strict=True)


def _digests(tensors: Sequence[Any]) -> list[bytes]:
    """A digest of each instance. It is a secure one, so that no row can be made to get another row's answer."""
    kinds = [
        (tensor.layout if isinstance(tensor, Table) else tensor.dtype, tensor.shape[1:]) for tensor in tensors
    ]
    start, digests = hashlib.sha256(repr(kinds).encode()), []
    for parts in zip(*map(_contents, tensors), strict=True):
        digest = start.copy()
        for part in parts:
            digest.update(part)
        digests.append(digest.digest())
    return digests


def _contents(tensor: Any) -> Iterable[Any]:
    """The bytes of each instance. Equal bytes mean equal values, down to the sign of a zero."""
    if isinstance(tensor, Table):
        if WITH_INDEX in tensor.conversions.values():
            raise ValueError("the model also reads the index")
        return map(_pickled, zip(*(cells.tolist() for cells in tensor.columns.values()), strict=True))
    if tensor.dtype == object:
        return map(_pickled, tensor.tolist())
    return np.ascontiguousarray(tensor.reshape(len(tensor), -1))


def _pickled(value: Any) -> bytes:
    """These bytes are only hashed, and never unpickled."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
