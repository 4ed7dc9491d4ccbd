"""A job with a key: score what neither the output nor the journal has an answer for, then merge."""

from __future__ import annotations

import dataclasses
import warnings

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ...runtime.planning.planner import Planner
from ...spark.task import Task, Watch
from ...spark.transform import plan_transform
from ..gate import failure_budget
from ..joins import joined, without_keys_of
from ..outputs.base import Destination
from ..paths import exact_reader
from ..report import LeftOut, Report
from ..results import ResultColumns
from ..source import InputRows
from .answers import Answers
from .census import take_census
from .journal import INPUT_HASH, Journal, input_hash
from .keys import refuse_changed_keys
from .tasks import in_small_tasks

_ANSWERED, _RESUMED = "already in the output", "answered by a run that did not publish"


class KeyedJob:
    """Its steps are those of ``WholeJob``."""

    def __init__(
        self, planner: Planner, source: InputRows, results: ResultColumns, output: Destination
    ) -> None:
        self._planner, self._source, self._results, self._output = planner, source, results, output
        self._spark, self._keys = source.rows.sparkSession, output.target.key
        # On all the rows, so that the signature does not depend on which of them are left to score.
        rows, keep = source.rows.withColumn(INPUT_HASH, F.lit(0).cast("long")), [*source.carried, INPUT_HASH]
        self._planned = planned = plan_transform(planner, rows, source.input, keep=keep, **results.options)
        self._rows = planned.rows.withColumn(INPUT_HASH, input_hash(planned.rows, planned.inputs))
        self._answers = Answers(results, planned.job.plan.version)

        scored = results.without_timings(self._scored(self._rows, None))
        self._journal = Journal(self._spark, output.workspace, scored.schema, self._description())
        output.check_columns(schema := scored.drop(INPUT_HASH).schema)
        self._existing = output.existing(schema)
        self._census = take_census(self._rows, self._existing, self._keys, output.partition_by, self._answers)
        self._new: DataFrame | None = None
        """The rows to publish."""
        self._resumed = 0

    def score(self) -> Report:
        census, rows, report = self._census, self._rows, Report()
        if self._existing is not None and census.answered:
            rows = without_keys_of(rows, self._existing.where(self._answers.are_good), self._keys)
        if census.rows > census.answered and (earlier := self._journal.earlier()) is not None:
            self._new = self._resume(rows, earlier)
            self._resumed, rows = self._new.count(), without_keys_of(rows, self._new, self._keys)
        if (count := census.rows - census.answered - self._resumed) > 0:
            written, report = self._score_into_journal(rows, count)
            written = written.drop(INPUT_HASH)
            self._new = written if self._new is None else written.unionByName(self._new)
        reasons = {_ANSWERED: census.answered, _RESUMED: self._resumed}
        left_out = tuple(LeftOut(reason, "rows", count) for reason, count in reasons.items() if count)
        return dataclasses.replace(report, left_out=left_out, model_version=self._answers.version)

    def judged(self, report: Report) -> tuple[int, int]:
        """Rows that had failed in a published run do not count, or one bad row would fail every quiet night."""
        if self._new is None or self._existing is None or not self._census.failed_before:
            return report.rows + self._resumed, report.failed
        fresh = without_keys_of(self._new, self._existing.where(self._answers.are_own), self._keys)
        return tuple(fresh.agg(F.count("*"), F.count(self._results.error)).first())

    def publish(self, report: Report) -> Report:
        if self._new is not None:
            refuse_changed_keys(self._new, self._keys)
            self._output.merge(self._new, self._results, report.failed)
        versions = self._census.versions
        if others := sum(versions.values()) - versions[self._answers.version]:
            warnings.warn(
                f"{others:,} rows of {self._output.target.name} are not in this run's input, and keep the answers "
                "of another model_version; score them too, or start afresh with overwrite=True (--overwrite)",
                stacklevel=5,
            )
        return dataclasses.replace(report, versions=versions, replaced=self._census.outdated)

    def _description(self) -> str:
        """What decides an answer, besides the row's input."""
        source, reply = self._planned.source, getattr(self._results.reply, "name", self._results.reply)
        return f"{self._answers.version} {source.kind} {source.inputs} {self._keys} {reply}"

    def _scored(self, rows: DataFrame, watch: Watch | None) -> DataFrame:
        task = Task.prepare(self._spark, self._planner, self._planned.job, watch=watch)
        scored = self._planned.score(rows, task)
        return self._answers.signed(self._results.with_problems(scored, self._source.problem))

    def _resume(self, rows: DataFrame, earlier: DataFrame) -> DataFrame:
        """The earlier answers whose input is still the same, beside today's kept columns."""
        same, names = [*self._keys, INPUT_HASH], self._planned.names[:-1]  # without the timings
        good = earlier.where(self._answers.are_good).dropDuplicates(same)
        kept = [column for column, field in self._planned.kept or () if field.name != self._source.problem]
        resumed = joined(rows.select(*kept), good, same, "inner", names).drop(INPUT_HASH)
        resumed.write.parquet(path := str(self._output.workspace.scratch / "resumed"))
        return exact_reader(self._spark).schema(resumed.schema).parquet(path)

    def _score_into_journal(self, rows: DataFrame, count: int) -> tuple[DataFrame, Report]:
        plan, census = self._planned.job.plan, self._census
        rows = in_small_tasks(rows, count, self._planned, self._keys)
        fresh = census.rows - census.answered - census.failed_before
        with failure_budget(self._spark, plan.settings.max_error_rate, fresh, census.failed_before) as watch:
            return self._journal.add(self._scored(rows, watch), self._results, self._keys)
