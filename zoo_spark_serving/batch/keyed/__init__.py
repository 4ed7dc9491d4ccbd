"""A job with a key. It scores only the rows that have no valid answer yet, and merges them into the output.

``keys.py`` finds those rows, by the hashes of ``hashing.py``. ``recheck.py`` makes sure that the model still gives
the stored answers. New answers wait in the journal, ``journal.py``, so that a run can resume after a crash.
"""

from __future__ import annotations

import dataclasses
import functools
import random
from collections import Counter, defaultdict

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...core.tally import Tally
from ...core.tracebacks import warn
from ...models.costly.network import write_all_answers
from ...models.pickling import dumps
from ...models.pickling.content import content_digest
from ...planning.planner import Planner
from ...reports.movement import Movement
from ...reports.run import LeftOut, Report, report_of
from ...scoring.observers import Observer
from ...spark.schema import arrow_type, column_named, quoted
from ...spark.task import Task
from ...spark.transform import plan_transform
from ..gate import failure_budget, unjudged
from ..movement import movement_between
from ..outputs.base import Destination
from ..profiling import Collector, measuring, sketches_of_answers, sketches_of_inputs
from ..rows import InputRows, join_on_keys
from .hashing import input_hash
from .journal import Journal, in_small_tasks, keeping_paid_answers
from .keys import ANSWERED, IN_INPUT, KeyState, KeyStates, refuse_changed_keys
from .recheck import SAMPLE_ROWS, AnswersByRow, changed_answers

_ANSWERED, _RESUMED = "already in the output", "answered by a run that did not publish"
_MOST_PROFILED_BYTES, _FEWEST_PROFILED = 2**30, 2_000
"""Rows that are read again only for the profile are sampled past this size, since decoding images takes long."""
_MEMBER = r"(?s)(?<=^[0-9a-f]{12})/.*"
"""Matches the ``/member`` after a version that is a digest. A version of another kind may hold slashes itself."""


class KeyedJob:
    """One run of a job with a key.

    The constructor plans the job, and compares the input's keys with the output's. Call ``score`` next, and then
    ``publish`` if the gate allows.
    """

    def __init__(self, planner: Planner, source: InputRows, output: Destination) -> None:
        self._planner, self._source, self._output = planner, source, output
        self._keys, self._results = output.target.key, (results := output.results)
        planner.generation += 1  # Workers must reload the model, since a file that it reads may have changed.
        # The plan is made on all the rows, so that the signature does not depend on which are left to score.
        rows = source.rows.withColumn(results.input_hash, F.lit(0).cast("long"))
        keep = [*source.carried, results.input_hash]
        planned = plan_transform(planner, rows, source.input, keep=keep, **results.options)
        self._planned = planned = keeping_paid_answers(planned, output)
        self._hash = input_hash(planned, [source.problem] if source.problem else [], self._hashed_options())
        self._rows = planned.rows.withColumn(results.input_hash, self._hash)

        self._version = version = planned.job.plan.version
        is_own = (results.version == version) | results.version.startswith(f"{version}/")
        self._is_own = F.coalesce(is_own, F.lit(False))
        """Whether this run's model, or a member of it, scored a row."""
        self._is_valid = self._is_own & results.error.isNull()

        self._schema = results.without_timings(self._scored(planned.rows, None)).schema
        self._journal = Journal(output, self._schema, planned, self._hash)
        output.check_columns(self._schema)
        self._kept = [column for column, field in planned.kept or () if field.name != source.problem]
        kept = self._schema.fields[: len(self._kept) - 1]  # The last kept column is the hash.
        stored_version = F.when(self._is_own, version).otherwise(
            F.regexp_replace(results.version, _MEMBER, "")
        )
        self._states = KeyStates(self._rows.select(*self._kept), kept, output, version, stored_version)
        self._model_change: str | None = None
        self._answered: list[DataFrame] = []
        """The rows that get a new answer or error."""

    def score(self, profiles: bool) -> tuple[Report, list[Tally]]:
        """Scores into the journal. Returns the report so far, and the counts that the gate must judge."""
        states, rows, tally = self._states, self._rows, Tally()
        self._model_change = self._find_model_change()
        to_score = IN_INPUT if self._model_change else IN_INPUT - ANSWERED
        skipped = {_ANSWERED: states.count(*IN_INPUT - to_score), _RESUMED: 0}
        if skipped[_ANSWERED]:
            rows = states.rows_in(rows, *to_score)
        if (count := states.count(*to_score)) and (resumed := self._resumed(rows)) is not None:
            self._answered.append(resumed)
            skipped[_RESUMED], rows = resumed.count(), join_on_keys(rows, resumed, self._keys, "left_anti")
        # A profile of only the rows that are scored would make a few changed rows look like drift.
        collector = Collector(self._output.spark) if profiles and not any(skipped.values()) else None
        if count > skipped[_RESUMED]:
            written, tally = self._score_into_journal(rows, count - skipped[_RESUMED], collector)
            self._answered.append(written)
        report = report_of(
            tally,
            left_out=tuple(LeftOut(reason, "rows", number) for reason, number in skipped.items() if number),
            model_version=self._version,
            new=states.count(KeyState.NEW),
            changed=states.changed,
            model_change=self._model_change,
            moved=self._movement(),
        )
        if profiles:
            report = self._with_profile(report, collector, has_kept_answers=bool(skipped[_ANSWERED]))
        return report, self._counted_for_gate(count, tally.failed)

    def _movement(self) -> Movement | None:
        """How far a new model has moved the answers that it replaces. Rows whose input has changed are left out."""
        existing, results = self._output.existing, self._results
        is_replacing = self._answered and (self._model_change or self._states.count(KeyState.OUTDATED))
        if existing is None or not is_replacing or results.input_hash not in existing.columns:
            return None
        same, answer = [*self._keys, results.input_hash], column_named(results.output)
        old = existing if self._model_change else existing.where(~self._is_own)
        new = self._united(self._answered).select(*map(column_named, same), answer)
        pairs = join_on_keys(new, old.withColumn("_zs_old", answer), same, "inner", ["_zs_old"])
        movement = movement_between(pairs, F.col("_zs_old"), answer)
        return movement if movement.rows else None

    def _with_profile(self, report: Report, collector: Collector | None, has_kept_answers: bool) -> Report:
        """Without a ``collector`` from the scoring, this reads the input again, and the answers where they are."""
        (planned, measures), total = measuring(self._planned, self._results), self._states.count(*IN_INPUT)
        if collector:
            return dataclasses.replace(report, profile=collector.take().profile(measures))
        rows, most = (
            self._rows,
            max(_FEWEST_PROFILED, _MOST_PROFILED_BYTES // max(planned.job.plan.signature.sizes[0], 1)),
        )
        if total > most:  # A key's hash chooses the same rows every night.
            rows = rows.where(
                F.pmod(F.xxhash64(F.lit(1), *map(column_named, self._keys)), F.lit(total)) < most
            )
        sketches, answers = (
            sketches_of_inputs(self._planner, planned, rows, self._results),
            list(self._answered),
        )
        if has_kept_answers and (existing := self._output.existing) is not None:
            others = set(KeyState) - ANSWERED - {KeyState.NEW}
            answers.append(
                self._states.rows_not_in(existing, *others) if self._states.count(*others) else existing
            )
        columns = (each.select(column_named(self._results.output)) for each in answers)
        sketches.merge(
            sketches_of_answers(functools.reduce(lambda a, b: a.union(b), columns), self._results, measures)
        )
        return dataclasses.replace(
            report, profile=sketches.profile(measures), sampled_from=total * (total > most)
        )

    def _counted_for_gate(self, to_score: int, failed: int) -> list[Tally]:
        """The tallies that the gate must judge. They leave out unchanged rows that had failed in an earlier run.

        The first sets the failures of rows that are new to this model version against the rows that this run had to
        score. Against all rows, the earlier answers would hide a bad run.

        The second adds the failures of changed rows, and sets them against all rows of the input. Against this run's
        rows, one row that turns bad would fail a run with little else to do. The second tally is left out if no row
        failed, or if every row is new to this version.
        """
        states, unseen = self._states, (KeyState.NEW, KeyState.OUTDATED)
        total, failed_before = states.count(*IN_INPUT), states.count(KeyState.FAILED)
        if not failed or states.count(*unseen) == total:
            return [Tally(to_score - failed_before, failed)]
        failures = self._united(self._answered).where(self._results.error.isNotNull())
        return [
            Tally(to_score - failed_before, states.rows_in(failures, *unseen).count()),
            Tally(total - failed_before, failed - states.rows_in(failures, KeyState.FAILED).count()),
        ]

    def publish(self, report: Report) -> Report:
        states, target = self._states, self._output.target
        if parts := [*self._answered, *self._updated(), *self._missing()]:
            refuse_changed_keys(changes := self._united(parts), self._keys)
            self._output.stage_changes(changes, report.failed)
            self._output.publish()
        staying = Counter[str]() if target.delete_missing else states.missing_versions
        if others := staying.total() - (0 if self._model_change else staying[self._version]):
            warn(
                f"{others:,} rows of {target.name} are not in this run's input, and keep the answers of "
                f"{'an earlier model' if self._model_change else 'another model_version'}; score them too, or "
                "remove them with delete_missing=True (--delete-missing)"
            )
        return dataclasses.replace(
            report,
            versions=dict((Counter({self._version: states.count(*IN_INPUT)}) + staying).most_common()),
            replaced=states.count(KeyState.OUTDATED),
            updated=0 if self._model_change else states.count(KeyState.UPDATED),
            deleted=states.count(KeyState.MISSING) * target.delete_missing,
        )

    def _hashed_options(self) -> object:
        """The options that decide an answer, besides the model's version and the row's input."""
        format, reply = self._planner.setup.package.format, self._results.reply
        if not isinstance(reply, str | None):  # Two codecs of one name may write different replies.
            dumps(reply, "the reply's codec")  # This refuses one that cannot be pickled.
            reply = content_digest(reply)
        return sorted(self._keys), self._results.many, getattr(format, "name", format), reply

    def _scored(
        self, rows: DataFrame, observer: Observer | None, collector: Collector | None = None
    ) -> DataFrame:
        results, job = self._results, self._planned.job
        if collector and observer:
            job, observer = measuring(self._planned, results)[0].job, collector.observer.after(observer)
        task = Task.prepare(self._output.spark, self._planner, job, observer=observer)
        scored = self._source.with_read_errors(self._planned.score(rows, task), results)
        # A composed model gives only the name of the member that answered. That would not show a change of the
        # model, so the model's version goes in front of it.
        with_member = F.concat(F.lit(f"{self._version}/"), results.version)
        version = F.when(self._is_own, results.version).otherwise(with_member)
        return scored.withColumn(results.name("model_version"), version)

    def _score_into_journal(
        self, rows: DataFrame, count: int, collector: Collector | None
    ) -> tuple[DataFrame, Tally]:
        states, limit = self._states, self._planned.job.plan.settings.max_error_rate
        rows, excused = (
            in_small_tasks(rows, count, self._planned, self._keys, self._results.input_hash),
            states.count(KeyState.FAILED),
        )
        # The job may stop early only if the gate is sure to refuse it. See ``_counted_for_gate``.
        are_all_unseen = not (self._model_change or states.count(KeyState.CHANGED))
        judged = states.count(*(IN_INPUT - ANSWERED if are_all_unseen else IN_INPUT)) - excused
        try:
            with failure_budget(self._output.spark, limit, judged, excused) as observer:
                return self._journal.add(self._scored(rows, observer, collector))
        finally:  # Tasks that were cancelled have not waited for their answers to be written.
            write_all_answers()

    def _find_model_change(self) -> str | None:
        """Says why the output's answers are stale although the model has the same version, or returns None."""
        if self._output.existing is None:
            return None
        change = self._journal.model_change()
        if change is None and (change := self._recheck_output(self._output.existing)):
            self._journal.start_afresh(change)
        if change:
            warn(
                f"{change}, so every row is scored again. The model has changed under its version "
                f"{self._version}, perhaps through a file or a package that it reads"
            )
        return change

    def _recheck_output(self, existing: DataFrame) -> str | None:
        """Scores a few answered rows again. Returns a sentence that says how the model has changed, or None.

        If the input has too few such rows, rows that only the output has are used too. That is possible only if their
        model inputs are among the output's kept columns.
        """
        states, rows, candidates = self._states, self._rows, set(ANSWERED)
        has_others = states.missing_versions[self._version] and not self._output.target.delete_missing
        if (
            states.count(*ANSWERED) < SAMPLE_ROWS
            and has_others
            and self._results.input_hash in existing.columns
        ):
            others = states.rows_in(existing.where(self._is_valid), KeyState.MISSING)
            kept = set(self._schema.names[: len(self._kept)])
            others = others.select(*(quoted(name) for name in others.columns if name in kept))
            has_its_input = column_named(self._results.input_hash) == self._hash
            rows = rows.union(
                rows.limit(0).unionByName(others, allowMissingColumns=True).where(has_its_input)
            )
            candidates.add(KeyState.MISSING)
        return (
            self._recheck(states.keys_in(*candidates), existing, rows) if states.count(*candidates) else None
        )

    def _recheck(self, candidates: DataFrame, stored: DataFrame, inputs: DataFrame) -> str | None:
        """Scores the ``inputs`` of a random few of the ``candidates`` again, and compares with the ``stored`` rows."""
        if self._planned.job.plan.traits.costly:
            return None
        keys, results = list(map(column_named, self._keys)), self._results
        random_order = F.xxhash64(F.lit(random.SystemRandom().getrandbits(62)), *keys)
        sample = F.broadcast(candidates.select(*keys).orderBy(random_order).limit(SAMPLE_ROWS))
        stage = results.error["stage"].alias("stage")
        answer = F.struct(
            column_named(results.output).alias("prediction"), stage, results.version.alias("version")
        )

        def answers_in(rows: DataFrame) -> AnswersByRow:
            found = defaultdict(list)
            for hash, value in rows.select(column_named(results.input_hash), answer).collect():
                found[hash].append(value.asDict(recursive=True))
            return found

        def score(times: int) -> AnswersByRow:
            rows = join_on_keys(inputs, sample, self._keys, "left_semi")
            rows = rows.withColumn("_zs_turn", F.explode(F.array_repeat(F.lit(0), times)))
            return answers_in(self._scored(rows.repartition(1), unjudged))

        before = answers_in(join_on_keys(stored, sample, self._keys, "left_semi"))
        first = {hash: answers[0] for hash, answers in before.items()}
        type = arrow_type(stored.select(answer).schema[0].dataType)
        return changed_answers(first, score, self._planned.job.plan.settings, type)

    def _resumed(self, rows: DataFrame) -> DataFrame | None:
        """Those of ``rows`` that the journal has an answer for, unless the model has changed since it gave them."""
        if (earlier := self._journal.earlier()) is None:
            return None
        valid = earlier.where(self._is_valid).dropDuplicates([*self._keys, self._results.input_hash])
        resumed = self._with_answers(rows, valid, "resumed")
        if self._recheck(resumed, resumed, self._rows):
            self._journal.start_afresh(self._model_change)
            return None
        return resumed

    def _updated(self) -> list[DataFrame]:
        """The rows that keep their answer, with the new values of their kept columns."""
        if self._model_change or not self._states.count(KeyState.UPDATED):
            return []
        rows, stored = (
            self._states.rows_in(each, KeyState.UPDATED) for each in (self._rows, self._output.existing)
        )
        return [self._with_answers(rows, stored, "updated")]

    def _missing(self) -> list[DataFrame]:
        """The changes to the rows that are in the output and not in the input."""
        if self._output.existing is None or not self._states.count(KeyState.MISSING):
            return []
        if self._output.target.delete_missing:
            return [self._states.keys_in(KeyState.MISSING)]  # A key without results deletes its row.
        if not self._model_change:
            return []
        # These rows keep a stale answer. They lose their hash, so that they are scored if they come back.
        stale = self._states.rows_in(self._output.existing.where(self._is_own), KeyState.MISSING)
        return [self._output.workspace.materialized(stale.drop(self._results.input_hash), "stale")]

    def _with_answers(self, rows: DataFrame, stored: DataFrame, name: str) -> DataFrame:
        """Joins the kept columns of ``rows`` with the ``stored`` results that have the same key and input."""
        results = self._planned.names[:-1]  # The last is the timings.
        same = [*self._keys, self._results.input_hash]
        joined = join_on_keys(rows.select(*self._kept), stored, same, "inner", results)
        return self._output.workspace.materialized(joined, name)

    def _united(self, parts: list[DataFrame]) -> DataFrame:
        """All the ``parts``, with the output's columns in their order. A column that a part lacks is null."""

        def filled(part: DataFrame) -> DataFrame:
            if part.columns == self._schema.names:
                return part
            nullable = T.StructType([T.StructField(each.name, each.dataType) for each in self._schema])
            empty = self._output.spark.createDataFrame([], nullable).limit(0)
            return empty.unionByName(part, allowMissingColumns=True)

        return functools.reduce(lambda one, other: one.union(other), map(filled, parts))
