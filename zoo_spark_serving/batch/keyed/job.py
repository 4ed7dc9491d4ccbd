"""A job with a key: score what neither the output nor the journal has a valid answer for, then merge."""

from __future__ import annotations

import dataclasses
import functools
import random
import warnings
from collections import Counter, defaultdict

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...models.pickling import dumps
from ...models.pickling.content import content_digest
from ...planning.planner import Planner
from ...scoring.observers import Observer
from ...spark.schema import column_named, quoted
from ...spark.task import Task
from ...spark.transform import plan_transform
from ..gate import failure_budget, unjudged
from ..joins import joined, with_keys_of, without_keys_of
from ..outputs.base import Destination
from ..report import LeftOut, Report
from ..results import ResultColumns
from ..source import InputRows
from .answers import StoredAnswers
from .census import ANSWERED, IN_INPUT, KeyState, take_census
from .hashing import input_hash
from .journal import Journal
from .keys import refuse_changed_keys
from .recheck import SAMPLE_ROWS, ByRow, changed_answers
from .tasks import in_small_tasks

_ANSWERED, _RESUMED = "already in the output", "answered by a run that did not publish"


class KeyedJob:
    """Its steps are those of ``WholeJob``."""

    def __init__(
        self, planner: Planner, source: InputRows, results: ResultColumns, output: Destination
    ) -> None:
        self._planner, self._source, self._results, self._output = planner, source, results, output
        self._spark, self._keys = source.rows.sparkSession, output.target.key
        planner.generation += 1  # A worker may still hold a model that read its files before they changed.
        # On all the rows, so that the signature does not depend on which of them are left to score.
        rows = source.rows.withColumn(results.input_hash, F.lit(0).cast("long"))
        keep = [*source.carried, results.input_hash]
        self._planned = planned = plan_transform(planner, rows, source.input, keep=keep, **results.options)
        hashed = input_hash(planned, [source.problem] if source.problem else [], self._options())
        self._hash, self._rows = hashed, planned.rows.withColumn(results.input_hash, hashed)
        self._answers = StoredAnswers(results, planned.job.plan.version)

        schema = results.without_timings(self._scored(planned.rows, None)).schema
        self._journal = Journal(output, results, schema, planned, hashed)
        output.check_columns(schema, results)
        self._existing = output.existing(schema, results)
        self._kept = [column for column, field in planned.kept or () if field.name != source.problem]
        self._kept_names = set(schema.names[: len(self._kept)])
        fields = schema.fields[: len(self._kept) - 1]  # without the hash
        rows = self._rows.select(*self._kept)
        self._census = take_census(rows, self._existing, fields, output, self._answers)
        self._model_change: str | None = None
        self._answered: list[DataFrame] = []
        """The rows that get a new answer or error."""

    def score(self) -> Report:
        census, rows, report = self._census, self._rows, Report()
        self._model_change = self._find_model_change()
        to_score = IN_INPUT if self._model_change else IN_INPUT - ANSWERED
        count, skipped = census.count(to_score), {_ANSWERED: census.count(IN_INPUT - to_score)}
        if skipped[_ANSWERED]:
            rows = census.rows_in(rows, to_score)
        if count and (resumed := self._resumed(rows)) is not None:
            self._answered.append(resumed)
            skipped[_RESUMED], rows = resumed.count(), without_keys_of(rows, resumed, self._keys)
        if (count := count - skipped.get(_RESUMED, 0)) > 0:
            written, report = self._score_into_journal(rows, count)
            self._answered.append(written)
        return dataclasses.replace(
            report,
            left_out=tuple(LeftOut(reason, "rows", count) for reason, count in skipped.items() if count),
            model_version=self._answers.version,
            new=census.counts[KeyState.NEW],
            changed=census.changed,
            model_change=self._model_change,
        )

    def judged(self, report: Report) -> list[tuple[int, int]]:
        """The rows that the gate counts and the failed ones among them, in two ways.

        Rows that this version has not met are judged among tonight's rows, or earlier answers would hide a bad night.
        Changed rows are judged among all rows, as in a full run, or one that turns bad would fail a quiet night.
        Rows that had failed already do not count.
        """
        census, answered = self._census, self._all(self._answered)
        count, failed_before = census.count(IN_INPUT), census.counts[KeyState.FAILED]
        tonight = count - failed_before - (0 if self._model_change else census.count(ANSWERED))
        unmet = {KeyState.NEW, KeyState.OUTDATED}
        if answered is None or not report.failed or census.count(unmet) == count:
            return [(tonight, report.failed)]
        failures = answered.where(self._results.error.isNotNull())
        of_unmet, again = (census.rows_in(failures, states).count() for states in (unmet, {KeyState.FAILED}))
        return [(tonight, of_unmet), (count - failed_before, report.failed - again)]

    def publish(self, report: Report) -> Report:
        census, target, version = self._census, self._output.target, self._answers.version
        if (changes := self._all([*self._answered, *self._updated(), *self._missing()])) is not None:
            refuse_changed_keys(changes, self._keys)
            self._output.merge(changes, self._results, report.failed)
        staying = Counter[str]() if target.delete_missing else census.missing_versions
        if others := staying.total() - (0 if self._model_change else staying[version]):
            warnings.warn(
                f"{others:,} rows of {target.name} are not in this run's input, and keep the answers of "
                f"{'an earlier model' if self._model_change else 'another model_version'}; score them too, or "
                "remove them with delete_missing=True (--delete-missing)",
                stacklevel=5,
            )
        return dataclasses.replace(
            report,
            versions=dict((Counter({version: census.count(IN_INPUT)}) + staying).most_common()),
            replaced=census.counts[KeyState.OUTDATED],
            updated=0 if self._model_change else census.counts[KeyState.UPDATED],
            deleted=census.counts[KeyState.MISSING] * target.delete_missing,
        )

    def _options(self) -> object:
        """What decides an answer, besides the model's version and the row's input."""
        format, reply = self._planner.setup.package.format, self._results.reply
        if not isinstance(reply, str | None):  # Two codecs of one name may write different replies.
            dumps(reply, "the reply's codec")  # This refuses one that cannot be pickled.
            reply = content_digest(reply)
        return sorted(self._keys), self._results.many, getattr(format, "name", format), reply

    def _scored(self, rows: DataFrame, observer: Observer | None) -> DataFrame:
        task = Task.prepare(self._spark, self._planner, self._planned.job, observer=observer)
        scored = self._planned.score(rows, task)
        return self._answers.signed(self._results.with_problems(scored, self._source.problem))

    def _find_model_change(self) -> str | None:
        """Once it is found, it holds until a run has published, since the next sample might not show it."""
        if self._existing is None:
            return None
        if (change := self._journal.model_change()) is None and (
            change := self._recheck_output(self._existing)
        ):
            self._journal.start_afresh(change)
        if change:
            warnings.warn(
                f"{change}, so every row is scored again. The model has changed under its version "
                f"{self._answers.version}, perhaps through a file or a package that it reads",
                stacklevel=6,
            )
        return change

    def _recheck_output(self, existing: DataFrame) -> str | None:
        """On a night with few unchanged rows, the output's other rows serve too, if it has kept their inputs."""
        census, rows, states = self._census, self._rows, set(ANSWERED)
        has_others = census.missing_versions[self._answers.version] and not self._output.target.delete_missing
        if census.count(states) < SAMPLE_ROWS and has_others and self._results.input_hash in existing.columns:
            others = census.rows_in(existing.where(self._answers.are_good), {KeyState.MISSING})
            others = others.select(*(quoted(name) for name in others.columns if name in self._kept_names))
            is_as_scored = column_named(self._results.input_hash) == self._hash
            rows = rows.union(rows.limit(0).unionByName(others, allowMissingColumns=True).where(is_as_scored))
            states.add(KeyState.MISSING)
        return self._recheck(census.keys_in(states), existing, rows) if census.count(states) else None

    def _recheck(self, candidates: DataFrame, stored: DataFrame, inputs: DataFrame) -> str | None:
        """Compares the model with its ``stored`` answers, on some keys that are drawn from the ``candidates``."""
        if self._planned.job.plan.traits.costly:
            return None
        keys, results = list(map(column_named, self._keys)), self._results
        lot = F.xxhash64(F.lit(random.SystemRandom().getrandbits(62)), *keys)
        sample = F.broadcast(candidates.select(*keys).orderBy(lot).limit(SAMPLE_ROWS))

        def answers_in(rows: DataFrame) -> ByRow:
            found = defaultdict(list)
            answer = F.struct(column_named(results.output), results.error["stage"], results.version)
            for hash, value in rows.select(column_named(results.input_hash), answer).collect():
                found[hash].append(dict(enumerate(value.asDict(recursive=True).values())))
            return found

        def score(times: int) -> ByRow:
            rows = with_keys_of(inputs, sample, self._keys)
            rows = rows.withColumn("_zs_turn", F.explode(F.array_repeat(F.lit(0), times)))
            found = answers_in(self._scored(rows.repartition(1), unjudged))
            return {hash: answers[:times] for hash, answers in found.items()}

        before = {
            hash: first for hash, (first, *_) in answers_in(with_keys_of(stored, sample, self._keys)).items()
        }
        return changed_answers(before, score, self._planned.job.plan.settings)

    def _resumed(self, rows: DataFrame) -> DataFrame | None:
        """The ``rows`` that the journal has an answer for, unless the model has changed since."""
        if (earlier := self._journal.earlier()) is None:
            return None
        good = earlier.where(self._answers.are_good).dropDuplicates([*self._keys, self._results.input_hash])
        resumed = self._with_answers(rows, good, "resumed")
        if self._recheck(resumed, resumed, self._rows):
            self._journal.start_afresh(self._model_change)
            return None
        return resumed

    def _updated(self) -> list[DataFrame]:
        states = {KeyState.UPDATED}
        if self._existing is None or self._model_change or not self._census.count(states):
            return []
        rows, stored = (self._census.rows_in(each, states) for each in (self._rows, self._existing))
        return [self._with_answers(rows, stored, "updated")]

    def _missing(self) -> list[DataFrame]:
        """A key alone deletes its row. A row that keeps the answer of an earlier model loses its hash, so that it
        is scored when it comes back."""
        states = {KeyState.MISSING}
        if self._existing is None or not self._census.count(states):
            return []
        if self._output.target.delete_missing:
            return [self._census.keys_in(states)]
        if not self._model_change:
            return []
        stale = self._census.rows_in(self._existing.where(self._answers.are_own), states)
        return [self._output.workspace.stored(stale.drop(self._results.input_hash), "stale")]

    def _with_answers(self, rows: DataFrame, stored: DataFrame, name: str) -> DataFrame:
        """The ``stored`` answers whose input is still the same, beside today's kept columns."""
        same = [*self._keys, self._results.input_hash]
        results = self._planned.names[:-1]  # without the timings
        return self._output.workspace.stored(
            joined(rows.select(*self._kept), stored, same, "inner", results), name
        )

    def _all(self, parts: list[DataFrame]) -> DataFrame | None:
        """With every column of the output, in its order."""
        fields = self._journal.schema.fields
        whole = [
            part if part.columns == self._journal.schema.names else _filled(part, fields) for part in parts
        ]
        return functools.reduce(lambda one, other: one.union(other), whole) if parts else None

    def _score_into_journal(self, rows: DataFrame, count: int) -> tuple[DataFrame, Report]:
        census, limit = self._census, self._planned.job.plan.settings.max_error_rate
        rows, excused = in_small_tasks(rows, count, self._planned, self._keys), census.counts[KeyState.FAILED]
        only_unmet = not (self._model_change or census.counts[KeyState.CHANGED])
        judged = census.count(IN_INPUT - ANSWERED if only_unmet else IN_INPUT) - excused
        with failure_budget(self._spark, limit, judged, excused) as observer:
            return self._journal.add(self._scored(rows, observer))


def _filled(rows: DataFrame, fields: list[T.StructField]) -> DataFrame:
    """The columns that it lacks are null."""
    nothing = rows.sparkSession.createDataFrame(
        [], T.StructType([T.StructField(each.name, each.dataType) for each in fields])
    )
    return nothing.limit(0).unionByName(rows, allowMissingColumns=True)
