"""The rows that the driver looks at before a job."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..reading.blocks import MEMORY_BUDGET
from ..reading.columns import (
    ONE_COLUMN,
    Column,
    has_a_null,
    holds_payloads,
    rows_at,
    spread_positions,
    unpack,
)

FEW, MANY = 16, 64
SAMPLE_BYTES = MEMORY_BUDGET // 4
_WIDE = 1024
_LONGER = (256, 4096, 65_536)

Fetch = Callable[[int], Sequence[Column]]


class Cost(enum.IntEnum):
    """What a look at the first rows costs the user."""

    NOTHING = enum.auto()
    """They are in this process."""
    LITTLE = enum.auto()
    WORK = enum.auto()
    """A shuffle or a UDF runs once more."""
    AN_OBSERVATION = enum.auto()
    """An ``Observation`` would report on the sample, and not on the job."""


class FirstRows:
    """Fetches no further than it is asked to, and nothing twice."""

    def __init__(
        self,
        fetch: Fetch,
        cost: Callable[[], Cost] = lambda: Cost.LITTLE,
        has_null: Callable[[int, bool], bool] = lambda position, is_field: False,
    ) -> None:
        """``fetch(n)`` gives the input columns of up to ``n`` rows.

        ``has_null`` searches all the rows, in one of the columns or in a field of the only one. Rows in this process
        need no search, since their sample holds each column's first null.
        """
        self._fetch, self.cost, self.has_null = functools.cache(fetch), functools.cache(cost), has_null

    def through(self, wrap: Callable[[Fetch], Fetch]) -> FirstRows:
        return FirstRows(wrap(self._fetch), self.cost, self.has_null)

    def sample(self) -> Sequence[Column]:
        """A few rows of typed columns, which are all alike. Many rows of payloads, which may each differ."""
        few = self._fetch(FEW)
        parts = (part for column in few for part in unpack(ONE_COLUMN, [column])[1])
        return self.many(are_small=False) if any(map(holds_payloads, parts)) else few

    def many(self, are_small: bool) -> Sequence[Column]:
        """Many rows. Unless their types say that they ``are_small``, a few are fetched first, for their size."""
        if are_small:
            return self._fetch(_WIDE)
        few = self._fetch(FEW)
        return (
            few
            if len(few[0]) < FEW
            else self._fetch(min(max(int(SAMPLE_BYTES / _bytes_each(few)), FEW), _WIDE))
        )

    def wide_sample(self) -> Sequence[Column]:
        """``MANY``, drawn by a seeded lot. Evenly spaced ones could all be of one kind where the rows take turns."""
        few = self._fetch(FEW)
        if len(few[0]) < FEW:
            return few
        columns = self._fetch(min(max(int(MEMORY_BUDGET / _bytes_each(few)), FEW), _WIDE))
        return rows_at(columns, np.random.default_rng(0).permutation(len(columns[0]))[:MANY].tolist())

    def runs(self) -> Iterator[Sequence[Column]]:
        """The sample, then ever longer runs for as long as none of the rows will do."""
        columns = self.sample()
        if len(columns[0]):
            yield columns
        for size in _LONGER if len(columns[0]) >= FEW else ():
            if size * _bytes_each(columns) > 4 * MEMORY_BUDGET:
                return
            if size > (had := len(columns[0])):
                columns = self._fetch(size)
                if len(columns[0]) > had:
                    yield columns
                if len(columns[0]) < size:
                    return


def spread(columns: Sequence[Column], count: int, with_nulls: bool = False) -> list[Column]:
    """About ``count`` rows, evenly spaced from the first to the last, and ``with_nulls`` each column's first null."""
    total = len(columns[0])
    if total <= count:
        return list(columns)
    nulls = [int(mask.argmax()) for mask in has_a_null(columns) if mask.any()] if with_nulls else []
    return rows_at(columns, sorted({*spread_positions(total, count), *nulls}))


def _bytes_each(columns: Sequence[Column]) -> float:
    """A list's values are the caller's own, and cost nothing more."""
    return max(sum(c.nbytes for c in columns if not isinstance(c, list)) / len(columns[0]), 1)
