"""A page of memory in which a supervised process says what it is doing, and by when it will be done.

The keeper reads it from outside, so it makes no difference whether the process is stuck in native code.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

_THREADS = 256
_REASON_BYTES = 2048


@dataclass(frozen=True)
class TimeLimit:
    first_row: float = math.inf
    further_row: float = 0.0

    def seconds(self, rows: int) -> float:
        return self.first_row + self.further_row * (rows - 1)


class _Slot(ctypes.Structure):
    """One thread's."""

    _fields_ = (("deadline", ctypes.c_double), ("rows", ctypes.c_int64), ("stage", ctypes.c_char * 16))


class _Page(ctypes.Structure):
    _fields_ = (
        ("ticket", ctypes.c_int64),
        ("slots_used", ctypes.c_int64),
        ("reason", ctypes.c_char * _REASON_BYTES),
        ("slots", _Slot * _THREADS),
    )


class Stopwatch:
    """Made before the fork, and so shared by the keeper and its child."""

    def __init__(self) -> None:
        self._page = _Page.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Page)))
        self._free = list(reversed(range(_THREADS)))
        self._local = threading.local()
        self.limit = TimeLimit()

    # What the child writes.

    def serve(self, ticket: int) -> None:
        """``ticket`` is that of the client whose work now runs alone, or 0."""
        self._page.ticket = ticket

    def give_reason(self, reason: str) -> None:
        self._page.reason = reason.encode()[: _REASON_BYTES - 1]

    @contextlib.contextmanager
    def doing(self, stage: str, rows: int) -> Iterator[None]:
        """An inner mark only names the stage. One for no rows stops the clock, which then starts anew."""
        with self._slot() as slot:
            outer_stage, outer_rows, is_outermost = slot.stage, slot.rows, not slot.stage
            slot.stage = stage.encode()
            sets_clock = is_outermost or not rows
            if sets_clock:
                self._start(slot, rows)
            try:
                yield
            except SystemExit:  # the process is ending, and the keeper will ask where
                outer_stage = slot.stage
                raise
            finally:
                if sets_clock:
                    self._start(slot, outer_rows)
                slot.stage = outer_stage

    def _start(self, slot: _Slot, rows: int) -> None:
        slot.rows, slot.deadline = rows, time.monotonic() + self.limit.seconds(rows) if rows else 0.0

    @contextlib.contextmanager
    def _slot(self) -> Iterator[_Slot]:
        if (slot := getattr(self._local, "slot", None)) is not None:
            yield slot
            return
        if not self._free:  # more threads than slots: the rest go untimed
            yield _Slot()
            return
        position = self._free.pop()
        self._page.slots_used = _THREADS if position else max(self._page.slots_used, 1)
        self._local.slot = self._page.slots[position]
        try:
            yield self._local.slot
        finally:
            self._local.slot = None
            self._free.append(position)

    # What the keeper reads.

    @property
    def ticket(self) -> int:
        return int(self._page.ticket)

    @property
    def reason(self) -> str:
        return str(self._page.reason.decode(errors="replace"))

    def is_overdue(self) -> bool:
        now = time.monotonic()
        return any(0 < slot.deadline < now for slot in self._page.slots[: self._page.slots_used])

    def activity(self) -> tuple[str, int]:
        """The stage and rows of the call that is due first."""
        busy = [slot for slot in self._page.slots[: self._page.slots_used] if slot.stage]
        slot = min(busy, key=lambda each: each.deadline or math.inf, default=_Slot())
        return slot.stage.decode(errors="replace"), slot.rows
