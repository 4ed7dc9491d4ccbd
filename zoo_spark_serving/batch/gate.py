"""Whether a job may be published, and stopping one as soon as it surely may not."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import SparkSession

from ..core.errors import BadRowsError
from ..core.tally import Tally, too_many_bad_rows
from ..spark.failures import errors_from_workers, file_failure, is_from_spark
from ..spark.session import is_connect
from ..spark.task import Scores
from ..storage.remote import without_secrets
from .progress import repeating
from .report import Report, error_lines

PATIENCE_SECONDS = 10.0
"""A shorter job is left to finish, since its whole report says more than its first errors."""

_Tallies = dict[int, Tally]
"""They are kept by partition, so that a task that runs twice counts once."""


def judge(report: Report, rows: int, failed: int, limit: float | None) -> None:
    """``rows`` and ``failed`` are those that count, which in a job with a key are not just the report's."""
    if rows and failed == rows:
        verdict = f"none of the {rows:,} rows could be scored"
    elif too_many := too_many_bad_rows(Tally(rows, failed), limit):
        verdict = f"{too_many}, so nothing was published"
    else:
        return
    if earlier := report.failed - failed:
        verdict += f" (not counting {earlier:,} that the output had already)"
    error = BadRowsError("\n".join([verdict, *error_lines(report)]))
    error.report = report
    raise error


class _Latest(AccumulatorParam):
    def zero(self, value: _Tallies) -> _Tallies:
        return {}

    def addInPlace(self, tallies: _Tallies, more: _Tallies) -> _Tallies:
        tallies.update(more)
        return tallies


@dataclass(frozen=True)
class FailureBudget:
    """An observer that stops a job once it has failed more rows than its whole input allows."""

    limit: float | None
    rows: int
    excused: int
    patience: float
    tallies: Any
    """An accumulator, or None under Spark Connect."""

    def __call__(self, scores: Scores) -> Scores:
        tally, started = Tally(), time.monotonic()
        for scored in scores:
            if self.limit is not None:
                errors = scored.results["error"].drop_null().flatten()
                tally += Tally.of(len(scored), zip(*(part.to_pylist() for part in errors), strict=True))
            if error := self.exceeded(tally, started):
                raise error
            yield scored
        if tally.failed and self.tallies is not None:
            self.tallies.add({TaskContext.get().partitionId(): tally})

    def exceeded(self, tally: Tally, started: float) -> BadRowsError | None:
        is_hopeless = too_many_bad_rows(tally, self.limit, among=self.rows, excused=self.excused)
        if not (is_hopeless and time.monotonic() - started >= self.patience):
            return None
        allowed = int((self.limit or 0) * self.rows + self.excused + 1e-6)
        return BadRowsError(
            f"stopped early: {tally.failed:,} rows have failed, and max_error_rate={self.limit} allows this job "
            f"{allowed:,}. Nothing was published. One of the errors: {tally.causes[0]}"
        )


def unjudged(scores: Scores) -> Scores:
    """An observer for rows that are no part of the job's result."""
    return scores


@contextlib.contextmanager
def failure_budget(
    spark: SparkSession, limit: float | None, rows: int, excused: int = 0
) -> Iterator[FailureBudget]:
    """For the Spark jobs of the block, which score ``rows`` and ``excused`` more that do not count."""
    if limit is None or is_connect(spark):
        yield FailureBudget(limit, rows, excused, PATIENCE_SECONDS, None)
        return
    context, tag, started = spark.sparkContext, f"zoo-spark-serving-{uuid.uuid4().hex}", time.monotonic()
    budget = FailureBudget(limit, rows, excused, PATIENCE_SECONDS, context.accumulator({}, _Latest()))
    verdicts: list[BadRowsError] = []

    def stop_if_hopeless() -> None:
        if error := budget.exceeded(Tally.sum(list(budget.tallies.value.values())), started):
            verdicts.append(error)
            context.cancelJobsWithTag(tag)

    context.addJobTag(tag)
    try:
        with repeating(stop_if_hopeless, 0.5):
            yield budget
    except Exception:
        if verdicts:
            raise verdicts[0] from None
        raise
    finally:
        context.removeJobTag(tag)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """An error of ours that a worker raised comes out as itself, and a filesystem's as one line."""
    try:
        yield
    except Exception as error:
        if is_from_spark(error) and (ours := errors_from_workers(error)):
            raise ours[-1] from error
        if failure := file_failure(error):
            raise OSError(f"the job could not read or write a file: {without_secrets(failure)}") from None
        raise
