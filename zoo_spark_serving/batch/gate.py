"""How a batch job fails. The gate refuses to publish a job with too many bad rows, and stops a hopeless one early."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from py4j.protocol import Py4JError
from pyspark import AccumulatorParam, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from ..core.errors import BadRowsError
from ..core.tally import Tally, too_many_bad_rows
from ..reports.run import Report, error_lines
from ..scoring.results import ScoredSlice
from ..spark.session import is_connect
from .progress import repeating

SPARK_ERRORS = (PySparkException, Py4JError)
PATIENCE_SECONDS = 10.0
"""No job is stopped early before it has run this long, since a whole report says more than the first errors."""


def judge(counted: Tally, limit: float | None, report: Report) -> None:
    """Raises if all of the ``counted`` rows failed, or more than the share ``limit``. The error holds ``report``."""
    if counted.rows and not counted.answered:
        verdict = f"none of the {counted.rows:,} rows could be scored"
    elif too_many := too_many_bad_rows(counted, limit):
        verdict = f"{too_many}, so nothing was published"
    else:
        return
    if earlier := report.failed - counted.failed:
        verdict += f" (not counting {earlier:,} that the output had already)"
    refuse(verdict, report, error_lines(report))


def refuse(verdict: str, report: Report, details: Sequence[str] = ()) -> NoReturn:
    error = BadRowsError("\n".join([verdict, *details]))
    error.report = replace(report, refusal=verdict)
    raise error


class _TalliesByPartition(AccumulatorParam):
    """Keeps the latest tally of each partition, so that a task that runs twice counts once."""

    def zero(self, value: dict[int, Tally]) -> dict[int, Tally]:
        return {}

    def addInPlace(self, tallies: dict[int, Tally], more: dict[int, Tally]) -> dict[int, Tally]:
        tallies.update(more)
        return tallies


@dataclass(frozen=True)
class FailureBudget:
    """An observer on the workers. It fails a task that alone has more bad rows than the whole job may have."""

    limit: float | None
    """The job's ``max_error_rate``."""
    rows: int
    """The number of rows in the whole job, of which the share ``limit`` may fail."""
    excused: int
    """How many more failures are allowed, since that many rows had failed in an earlier run already."""
    patience: float
    """The seconds that must pass before a task or the job may be stopped."""
    tallies: Any
    """The accumulator that takes each finished task's tally to the driver. Spark Connect has none."""

    def __call__(self, slices: Iterator[ScoredSlice]) -> Iterator[ScoredSlice]:
        tally, started = Tally(), time.monotonic()
        for scored in slices:
            if self.limit is not None:
                tally += Tally.of_column(scored.results["error"])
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


def unjudged(slices: Iterator[ScoredSlice]) -> Iterator[ScoredSlice]:
    """An observer that never stops a task. It is for rows that are scored only as a check."""
    return slices


@contextlib.contextmanager
def failure_budget(
    spark: SparkSession, limit: float | None, rows: int, excused: int = 0
) -> Iterator[FailureBudget]:
    """Cancels the Spark jobs of the ``with`` block once more than ``limit * rows + excused`` rows have failed.

    The block must score with the observer that this yields. A thread on the driver adds up the tallies of the finished
    tasks. Under Spark Connect there is no such thread, and each task is judged only by its own rows.
    """
    if limit is None or is_connect(spark):
        yield FailureBudget(limit, rows, excused, PATIENCE_SECONDS, None)
        return
    context, tag, started = spark.sparkContext, f"zoo-spark-serving-{uuid.uuid4().hex}", time.monotonic()
    budget = FailureBudget(
        limit, rows, excused, PATIENCE_SECONDS, context.accumulator({}, _TalliesByPartition())
    )
    verdicts: list[BadRowsError] = []

    def stop_if_hopeless() -> None:
        if error := budget.exceeded(Tally.sum(list(budget.tallies.value.values())), started):
            verdicts.append(error)
            context.cancelJobsWithTag(tag)

    context.addJobTag(tag)
    try:
        with repeating(stop_if_hopeless, 0.5):
            yield budget
    except SPARK_ERRORS:
        if verdicts:
            raise verdicts[0] from None
        raise
    finally:
        context.removeJobTag(tag)
