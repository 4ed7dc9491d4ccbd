"""Deciding whether a row or the machine is at fault, where the error does not tell, by scoring a known good row.

If the good row gets through, the failing row is to blame. If it fails as well, the fault lies with a service,
a GPU or the model, and no row gets an error. ``models/blame.py`` handles the errors that do tell.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..core.errors import ModelError, Retryable, SpoiltProcessError, describe
from ..models.blame import (
    broken_gpu,
    is_connection_failure,
    mentions_a_broken_gpu,
    suppress_refusals,
    without_waiting,
)
from ..reading.base import Column, Failures, row_at, spread_positions

T = TypeVar("T")

_ROWS_TRIED = 32
"""The most rows of a slice that are tried in the search for one that gets through."""
_SAMPLE_TRIES = 5


class _Result(enum.Enum):
    PASSED = enum.auto()
    UNREACHABLE = enum.auto()
    FAILED = enum.auto()


@dataclass
class BlameCheck:
    """Decides, for each failing row of one slice, whether the row or the machine is at fault."""

    columns: Sequence[Column]
    run_row: Callable[[Sequence[Column], str, Failures], None]
    """Takes one row as far as a stage, and records in the ``Failures`` if it fails."""
    score_sample: Callable[[], None] | None
    """Scores the instance that the driver has scored. It raises what the steps or the model raise."""
    decoded_row: Sequence[Column] | None
    """A row of an earlier slice that the codec could read. The driver's sample cannot test a codec."""
    is_costly: bool = False
    """No other row may be sent to a costly model, so every failed connection counts as an outage."""
    _good_rows: dict[str, Callable[[], _Result]] = field(default_factory=dict)

    def attempt(self, stage: str, call: Callable[[], T]) -> T:
        """Makes a call for one row. In an outage it raises ``Retryable``, and the whole slice is tried again."""
        try:
            return self._checked(stage, call)
        except Exception as error:
            if not is_connection_failure(error):
                raise
        # The outage may have ended just before the good row was tried, so the row gets a second chance.
        return self._checked(stage, call)

    def require_working_model(self) -> None:
        """Raises if the driver's sample fails on every try. A model that fails only now and then passes."""
        for tries_left in reversed(range(_SAMPLE_TRIES if self.score_sample else 0)):
            try:
                return self.score_sample and self.score_sample()
            except (Retryable, SpoiltProcessError):
                raise
            except Exception as error:
                if not tries_left:
                    raise ModelError(
                        "the model now fails even on the sample that it scored at the start, so no message is to "
                        f"blame: {describe(error)}"
                    ) from error

    def _checked(self, stage: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            if is_connection_failure(error) and (self.is_costly or self._is_outage(stage)):
                what = "a call" if self.is_costly else "every row"
                raise Retryable(f"{what} fails in {stage} with {describe(error)}") from error
            # The model's own code may use a GPU that we do not know of.
            is_gpu_suspect = stage == "model" and mentions_a_broken_gpu(error) and not self.is_costly
            if is_gpu_suspect and self._try_sample() is not _Result.PASSED:
                raise broken_gpu(error) from error
            raise

    @without_waiting()
    def _is_outage(self, stage: str) -> bool:
        """Whether other rows also fail to connect in this stage.

        The slice's own rows are tried first, since a service may answer an earlier row from its cache.
        """
        if stage not in self._good_rows:
            unreachable = 0
            for position in spread_positions(len(self.columns[0]), _ROWS_TRIED):
                try_row = functools.partial(self._try_row, row_at(self.columns, position), stage)
                if (result := try_row()) is _Result.PASSED:
                    self._good_rows[stage] = try_row
                    return False
                unreachable += result is _Result.UNREACHABLE
            if 2 * unreachable > _ROWS_TRIED:
                return True
            if stage != "decode" and self.score_sample:
                self._good_rows[stage] = self._try_sample
            elif self.decoded_row is not None:
                self._good_rows[stage] = functools.partial(self._try_row, self.decoded_row, stage)
            else:
                return unreachable > 1  # One row proves nothing, and must not hold up a stream for ever.
        return self._good_rows[stage]() is _Result.UNREACHABLE

    def _try_row(self, row: Sequence[Column], stage: str) -> _Result:
        return _result_of(functools.partial(self.run_row, row, stage))

    def _try_sample(self) -> _Result:
        def run(failures: Failures) -> None:
            with suppress_refusals():
                failures.attempt("model", self.score_sample or (lambda: None))
                return
            failures.add([0], "model", "the sample failed")

        return _result_of(run)


def _result_of(run: Callable[[Failures], None]) -> _Result:
    errors: list[Exception] = []

    def attempt(stage: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            errors.append(error)
            raise

    run(failures := Failures(attempt))
    if any(map(is_connection_failure, errors)):
        return _Result.UNREACHABLE
    return _Result.FAILED if failures.by_row else _Result.PASSED
