"""Shared memory in which a supervised process says what it is doing, and by when it will be done.

The keeper reads it from outside, so a deadline holds even when the process is stuck in native code.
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

_SLOTS = 256
"""Each busy thread writes to a slot of its own. Further threads share a spare slot, and are not timed."""


@dataclass(frozen=True)
class TimeLimit:
    """How long one call of the user's code may take. Without a ``timeout`` there is no limit."""

    timeout: float | None = None
    """The seconds that one row of the call may take."""
    row_seconds: float = math.inf
    """The seconds that each row after the first adds to the limit. No row adds more than ``timeout``."""
    grace: float = 0.0
    """Extra seconds for a first call, which may compile the model or load what it has put off."""

    def seconds(self, rows: int) -> float:
        timeout = math.inf if self.timeout is None else float(self.timeout)
        return timeout + self.grace + (min(self.row_seconds, timeout) * (rows - 1) if rows > 1 else 0)


NO_LIMIT = TimeLimit()


class _Page(ctypes.Structure):
    _fields_ = (
        ("caller", ctypes.c_int64),  # The number of the caller whose work is running alone, or else 0.
        ("deadlines", ctypes.c_double * (_SLOTS + 1)),  # A deadline of 0 means that the clock is stopped.
        ("rows", ctypes.c_int64 * (_SLOTS + 1)),
        ("stages", ctypes.c_char * 16 * (_SLOTS + 1)),
    )


class Stopwatch:
    """Records the stage and the deadline of a child's work, in memory that the child shares with the keeper.

    The keeper makes the stopwatch before it forks. The child then calls ``doing``, and the keeper calls the other
    public methods.
    """

    def __init__(self) -> None:
        self.page = _Page.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Page)))
        self.limit = NO_LIMIT
        self._free = list(reversed(range(_SLOTS)))
        self._thread = threading.local()

    @contextlib.contextmanager
    def doing(self, stage: str, rows: int) -> Iterator[None]:
        """Times a ``with`` block. A block inside another only changes the stage's name, and the outer clock runs on.

        A ``with`` block with ``rows=0`` stops the clock, which starts again from zero when that block ends.
        """
        is_outermost = getattr(self._thread, "slot", None) is None
        if is_outermost:
            self._thread.slot = self._free.pop() if self._free else _SLOTS
        slot, sets_clock = self._thread.slot, is_outermost or not rows
        name = self.page.stages[slot]
        outer_stage, outer_rows = b"" if is_outermost else name.value, self.page.rows[slot]
        name.value = stage.encode()
        if sets_clock:
            self._start_clock(slot, rows)
        try:
            yield
        except SystemExit:  # The process is ending, and the keeper will look for the stage in which it did.
            outer_stage = name.value
            raise
        finally:
            name.value = outer_stage
            if sets_clock:
                self._start_clock(slot, outer_rows)
            if is_outermost:
                self._thread.slot = None
                if slot < _SLOTS:
                    self._free.append(slot)

    def _start_clock(self, slot: int, rows: int) -> None:
        self.page.rows[slot] = rows
        self.page.deadlines[slot] = time.monotonic() + self.limit.seconds(rows) if rows else 0.0

    def is_overdue(self) -> bool:
        now = time.monotonic()
        return any(0 < deadline < now for deadline in self.page.deadlines[:_SLOTS])

    def is_in_a_call(self) -> bool:
        return any(self.page.rows[:_SLOTS])

    def activity(self) -> tuple[str, int]:
        """The stage and the number of rows of the call that is due first."""
        page = self.page
        busy = [slot for slot in range(_SLOTS) if page.stages[slot].value]
        slot = min(busy, key=lambda slot: page.deadlines[slot] or math.inf, default=0)
        return page.stages[slot].value.decode(errors="replace"), page.rows[slot]
