"""Telling an outage from a row that names a dead host, by whether other rows get through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..core.errors import Retryable, describe
from ..models.outages import is_connection_failure, suppress_refusals, without_waiting
from ..reading.columns import Column, row_at, spread_positions

T = TypeVar("T")

Witness = Callable[[], bool | None]
"""Scores one row: True if it got through, False if it could not connect, None if it failed otherwise."""

_ROWS_ASKED = 32


@dataclass
class OutageCheck:
    """For one slice. Its own rows are asked first, since an earlier one may be answered from a cache."""

    columns: Sequence[Column]
    try_row: Callable[[Sequence[Column], str], bool | None]
    known_good: Callable[[str], Witness | None]
    """For a stage: a row that got through it before this slice."""

    def __post_init__(self) -> None:
        self._witnesses: dict[str, Witness] = {}

    def attempt(self, stage: str, call: Callable[[], T]) -> T:
        """``call`` is for one row. Raises ``Retryable`` in an outage, for the whole slice to be tried again."""
        try:
            return self._checked(stage, call)
        except Exception as error:
            if not is_connection_failure(error):
                raise
        return self._checked(stage, call)  # the outage may have ended just before the witness was asked

    def _checked(self, stage: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            if is_connection_failure(error) and self._strikes_every_row(stage):
                raise Retryable(f"every row fails in {stage} with {describe(error)}") from error
            raise

    @without_waiting()
    def _strikes_every_row(self, stage: str) -> bool:
        if stage in self._witnesses:
            return self._witnesses[stage]() is False
        struck = 0
        for position in spread_positions(len(self.columns[0]), _ROWS_ASKED):
            row = row_at(self.columns, position)
            if outcome := self.try_row(row, stage):
                self._witnesses[stage] = functools.partial(self.try_row, row, stage)
                return False
            struck += outcome is False
        if 2 * struck > _ROWS_ASKED:
            return True
        if (witness := self.known_good(stage)) is None:
            return struck > 1  # One row proves nothing, and must not hold up a stream for ever.
        self._witnesses[stage] = witness
        return witness() is False


def without_witnesses(stage: str, call: Callable[[], T]) -> T:
    """For a costly model, where no other row may be sent to tell. A call that cannot connect counts as an outage."""
    try:
        return call()
    except Exception as error:
        if is_connection_failure(error):
            raise Retryable(f"a call fails in {stage} with {describe(error)}") from error
        raise


class Noting:
    """Stands in for ``OutageCheck`` while a witness is scored."""

    _was_struck = False

    def attempt(self, stage: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            self._was_struck |= is_connection_failure(error)
            raise

    def outcome(self, has_failed: bool) -> bool | None:
        return False if self._was_struck else None if has_failed else True


def outcome_of(call: Callable[[], object]) -> bool | None:
    """As a ``Witness``."""
    noted = Noting()
    with suppress_refusals():
        noted.attempt("", call)
        return True
    return noted.outcome(has_failed=True)
