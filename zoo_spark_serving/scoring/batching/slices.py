"""How many rows go into one slice. A slice is read, scored and sent back to Spark as a whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...reading.base import MEMORY_BUDGET, Column
from ..plan import Plan
from . import OUTPUT_WEIGHT, BatchSizer

MAX_SLICE_ROWS = 16_384
_FIRST_SLICE_SECONDS = 2.0
"""The first slice takes about this long to score, so that ``show()`` returns soon even with a slow model."""
_FIRST_PAID_ROWS, _MOST_PAID_ROWS = 32, 4096
"""``show()`` pays for a whole slice, so they start small. They grow, since each waits for its slowest request."""


class SliceSizer:
    """Cuts the rows of a query's tasks into slices. A task's first slice is short, and the next ones grow."""

    def __init__(self, plan: Plan, batches: BatchSizer, device: str) -> None:
        self._signature, self._batches, self._is_on_gpu = plan.signature, batches, device != "cpu"
        self.row_bytes: float = plan.signature.sizes[2]
        """The size of a recent row's results."""
        self._paid_rows, self._paid_stage = _FIRST_PAID_ROWS, ""
        """For a costly model that makes its own calls: the size of the next slice, and the Spark stage it is for."""

    def growing_sizes(self) -> Iterator[int]:
        """The bounds on one task's slices, in turn."""
        rows = max(int(_FIRST_SLICE_SECONDS / max(self._signature.seconds, 1e-9)), 32)
        while True:
            yield rows
            rows = min(rows * 4, MAX_SLICE_ROWS)

    def cut(
        self, plan: Plan, batches: Iterable[Sequence[Column]], before: int, sizes: Iterator[int]
    ) -> Iterator[tuple[list[Column], int]]:
        """Yields each slice's columns, with the place of its first row in the task."""
        for columns in batches:
            start = 0
            while start < len(columns[0]):
                batch, rows = self._batches.size, min(next(sizes), self.most_rows())
                if self._is_on_gpu:  # A GPU gets a whole batch, if its results fit.
                    rows = max(rows, min(batch, int(MEMORY_BUDGET / max(self.row_bytes, 1))))
                rows = self._rows_to_pay_for(plan) if plan.account else rows // batch * batch or rows
                yield [column[start : start + rows] for column in columns], before + start
                start += rows
            before += len(columns[0])

    def most_rows(self) -> int:
        row_bytes = max(OUTPUT_WEIGHT * self.row_bytes, self._signature.sizes[1], 1)
        return min(max(int(MEMORY_BUDGET / row_bytes), 1), MAX_SLICE_ROWS)

    def _rows_to_pay_for(self, plan: Plan) -> int:
        if not plan.info.makes_own_calls:
            return self._batches.size
        if (account := plan.account) and account.stage != self._paid_stage and not account.micro_batch:
            self._paid_rows, self._paid_stage = _FIRST_PAID_ROWS, account.stage
        rows, self._paid_rows = self._paid_rows, min(self._paid_rows * 4, _MOST_PAID_ROWS)
        return min(rows, self.most_rows())
