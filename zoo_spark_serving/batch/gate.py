"""Whether a job may be published, and stopping one as soon as it surely may not."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import SparkSession

from ..core.errors import BadRowsError
from ..spark.failures import errors_from_workers, file_failure, is_from_spark
from ..spark.shipping import is_connect
from ..spark.task import Scores
from ..storage.remote import without_secrets
from .progress import repeating
from .report import Report, error_lines

PATIENCE_SECONDS = 10.0
"""A shorter job is left to finish, since its whole report says more than its first errors."""

_Tallies = dict[int, tuple[int, str]]
"""By partition, so that a task that runs twice counts once: its failed rows, and one of their errors."""


def judge(report: Report, rows: int, failed: int, limit: float | None) -> None:
    """``rows`` and ``failed`` are those that count, which in a job with a key are not just the report's."""
    if rows and failed == rows:
        verdict = f"none of the {rows:,} rows could be scored"
    elif limit is not None and rows and failed / rows > limit:
        verdict = f"{failed:,} of {rows:,} rows failed, over max_error_rate={limit}, so nothing was published"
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
    """A ``Watch``. A job that fails more rows than ``allowed`` cannot pass, however its other rows fare."""

    allowed: float
    limit: float | None
    patience: float
    tallies: Any
    """An accumulator, or None under Spark Connect."""

    def __call__(self, scores: Scores) -> Scores:
        failed, example, started = 0, "", time.monotonic()
        for columns, results in scores:
            if self.limit is not None and len(errors := results[1].drop_null()):
                failed, example = failed + len(errors), "{stage}: {message}".format(**errors[0].as_py())
            if failed > self.allowed and time.monotonic() - started >= self.patience:
                raise self.exceeded(failed, example)
            yield columns, results
        if failed and self.tallies is not None:
            self.tallies.add({TaskContext.get().partitionId(): (failed, example)})

    def exceeded(self, failed: int, example: str) -> BadRowsError:
        return BadRowsError(
            f"stopped early: {failed:,} rows have failed, and max_error_rate={self.limit} allows this job "
            f"{int(self.allowed):,}. Nothing was published. One of the errors: {example}"
        )


def unjudged(scores: Scores) -> Scores:
    """A ``Watch`` for rows that are no part of the job's result."""
    return scores


@contextlib.contextmanager
def failure_budget(
    spark: SparkSession, limit: float | None, rows: int, excused: int = 0
) -> Iterator[FailureBudget]:
    """For the Spark jobs of the block, which score ``rows`` and ``excused`` more that do not count."""
    allowed = math.inf if limit is None else limit * rows + excused + 1e-6
    if limit is None or is_connect(spark):
        yield FailureBudget(allowed, limit, PATIENCE_SECONDS, None)
        return
    context, tag, started = spark.sparkContext, f"zoo-spark-serving-{uuid.uuid4().hex}", time.monotonic()
    budget = FailureBudget(allowed, limit, PATIENCE_SECONDS, context.accumulator({}, _Latest()))
    verdicts: list[BadRowsError] = []

    def stop_if_hopeless() -> None:
        tallies = list(budget.tallies.value.values())
        failed = sum(count for count, _ in tallies)
        if failed > allowed and time.monotonic() - started >= budget.patience:
            verdicts.append(budget.exceeded(failed, max(tallies)[1]))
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
