"""What a worker process has loaded. It outlives tasks, queries and Spark's own copy of a broadcast."""

from __future__ import annotations

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any


@dataclass
class _Entry:
    value: Any
    nbytes: int
    slot: Hashable


class Cache:
    """A cache that drops its least recently used entries to stay within ``max_entries`` and ``max_bytes``.

    A new entry also replaces any entry in the same ``slot``. ``on_drop`` is called with each value that is dropped.
    With ``freeze``, each load is followed by ``gc.freeze()``.
    """

    def __init__(
        self,
        max_entries: int,
        max_bytes: float = float("inf"),
        freeze: bool = False,
        on_drop: Callable[[Any], Any] = lambda value: None,
    ) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._max_entries, self._max_bytes, self._freeze = max_entries, max_bytes, freeze
        self._on_drop = on_drop

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, load: Callable[[], Any], nbytes: int = 0, slot: Hashable = None) -> Any:
        if key not in self._entries:
            self._make_room(nbytes, slot)
            self._entries[key] = _Entry(load(), nbytes, slot)
            if self._freeze:
                # Spark's worker runs a full collection after every task, which takes about 100 ms once torch
                # is imported. Frozen objects are passed over.
                gc.freeze()
        self._entries.move_to_end(key)
        return self._entries[key].value

    def clear(self) -> None:
        while self._entries:
            self._on_drop(self._entries.popitem()[1].value)

    def _make_room(self, nbytes: int, slot: Hashable) -> None:
        entries, before = self._entries, len(self._entries)
        for key in [key for key, entry in entries.items() if slot is not None and entry.slot == slot]:
            self._on_drop(entries.pop(key).value)
        while entries and (
            len(entries) >= self._max_entries
            or nbytes + sum(e.nbytes for e in entries.values()) > self._max_bytes
        ):
            self._on_drop(entries.popitem(last=False)[1].value)
        if self._freeze and len(entries) < before:
            gc.unfreeze()  # a model with reference cycles would otherwise stay for good
            gc.collect()
