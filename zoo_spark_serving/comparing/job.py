"""Planning two models for the same rows, and scoring the rows with both."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ..batch.gate import unjudged
from ..batch.rows import InputRows, ResultColumns
from ..core.columns.reading import is_list
from ..core.errors import ConfigError, concerning
from ..models.kinds.tabular.estimator import Estimator
from ..planning.job import Job
from ..planning.planner import Planner
from ..reports.comparison import Comparison
from ..spark.failures import unwrapping_spark_errors
from ..spark.schema import arrow_type, column_named, find_column, spark_struct
from ..spark.shortcuts import starting_a_worker
from ..spark.task import Task
from ..spark.transform import PlannedTransform, plan_transform
from .answers import OTHER, AnswerForm, matched
from .facts import FACTS, LONGEST_TEXT, SIDES, Pairing
from .summary import summarise

_COLUMNS_SHOWN = 6
_PLAIN = (T.StringType, T.BooleanType, T.NumericType)
_LIKE_A_KEY = re.compile(r"(?i:(^|[\W_])(id|key|name|path))$|[a-z]Id$")


@dataclass(frozen=True)
class Contender:
    """One of the two models, planned for its rows."""

    source: InputRows
    planned: PlannedTransform
    task: Task
    results: ResultColumns
    form: AnswerForm

    @classmethod
    def plan(
        cls, side: str, planner: Planner, source: InputRows, labels: str | None, results: ResultColumns
    ) -> Contender:
        results, rows, table = replace(results, output=f"_zs_{side}"), source.rows, planner.setup.table
        if labels and source.input is None and table and table.is_open and not table.find([labels]):
            rows = rows.drop(labels)  # A model that takes every column must not see the answer.
        with concerning(f"the {side} model"), starting_a_worker(rows, planner.setup):
            planned = plan_transform(planner, rows, source.input, **results.options)
            task = Task.prepare(rows.sparkSession, planner, planned.job, observer=unjudged)
            return cls(source, planned, task, results, _form_of(planner, planned.job))

    def score(self, rows: DataFrame) -> DataFrame:
        return self.source.with_read_errors(self.planned.score(rows, self.task), self.results)

    def columns(self, side: str) -> list[Column]:
        """The columns that ``Pairing.facts`` takes."""
        seconds = column_named(self.results.name("timings"))["model"]
        answer, error = column_named(self.results.output), self.results.error_text
        return [answer.alias(side), error.alias(f"{side}_error"), seconds.alias(f"{side}_seconds")]


def in_one_pass(old: Contender, new: Contender) -> DataFrame:
    """Scores the old model's rows with both. The new model's input must name columns that those rows have."""
    ours = _expressions(old.source.input)
    rows = (
        old.source.rows.withColumns(dict(zip(old.planned.added, ours, strict=True)))
        if ours
        else old.source.rows
    )
    # An expression that both models take is computed once.
    is_shared = new.source.input is old.source.input
    theirs = list(map(column_named, old.planned.added)) if is_shared else _expressions(new.source.input)
    rows = rows.withColumns(dict(zip(new.planned.added, theirs, strict=True))) if theirs else rows
    return new.score(old.score(rows))


def _expressions(input: Any) -> list[Column]:
    items = (
        input.values()
        if isinstance(input, Mapping)
        else input
        if isinstance(input, list | tuple)
        else [input]
    )
    return [item for item in items if hasattr(type(item), "alias")]


def compare_rows(
    planners: Sequence[Planner],
    sources: Sequence[InputRows],
    labels: str | None,
    results: ResultColumns = ResultColumns(),  # noqa: B008
    score: Callable[[Contender, Contender], DataFrame] = in_one_pass,
) -> Comparison:
    """``sources`` has the same rows for each model. The ``keep`` of the first names the columns to show."""
    started, first = time.monotonic(), sources[0]
    if labels is not None:
        _truth(first.rows, labels)  # A wrong name is refused before the models are tried.
    with unwrapping_spark_errors():
        old, new = (
            Contender.plan(*each, labels, results) for each in zip(SIDES, planners, sources, strict=True)
        )
        pairing = Pairing(*matched(old.form, new.form))
        if labels is not None and pairing.old.kind is OTHER:
            raise ConfigError(
                f"labels: there are no metrics for answers of {pairing.old}. A classifier's scores need "
                "postprocess=processing.Softmax() or Argmax(); or leave the labels out"
            )
        scored, shown = score(old, new), _shown_columns(first, labels)
        columns = [*old.columns("old"), *new.columns("new")]
        columns += [column.alias(f"shown{at}") for at, column in enumerate(shown.values())]
        if labels is not None:
            truth, type = _truth(scored, labels)
            columns, pairing = [*columns, truth.alias("truth")], replace(pairing, truth_type=type)
        pairing = replace(pairing, shown=tuple(shown))
        facts = scored.select(*columns).mapInArrow(pairing.facts, spark_struct(FACTS))
        facts = facts.persist(StorageLevel.DISK_ONLY)
        try:
            found = summarise(
                facts, pairing, [each.task.plan.version for each in (old, new)], labels, results
            )
        finally:
            facts.unpersist()
    return replace(found, left_out=first.left_out, seconds=time.monotonic() - started)


def _form_of(planner: Planner, job: Job) -> AnswerForm:
    plan, recipe, type = job.plan, planner.setup.package.recipe, job.plan.schema.field("prediction").type
    if plan.many:
        return AnswerForm(OTHER, type)
    gives_labels, classes, example = plan.info.gives_labels and not job.steps.postprocess, None, None
    if isinstance(recipe, Estimator) and not job.steps.postprocess:
        fitted: Any = getattr(
            recipe.model, "classes_", None
        )  # With several targets this is a list of arrays.
        is_by_class = gives_labels or recipe.options.method == "predict_proba"
        classes = fitted.tolist() if is_by_class and getattr(fitted, "ndim", 0) == 1 else None
    if job.sample is not None and (pa.types.is_struct(type) or (is_list(type) and classes is None)):
        answers = job.dry_run.answers_if_any(plan.signature.inputs, job.sample, plan.signature.min_batch)
        example = answers.predictions[0].as_py() if answers else None
        has_classes = is_list(type) and not job.steps.postprocess and hasattr(recipe, "score_classes")
        if (
            has_classes
            and example
            and all(isinstance(x, float) for x in example)
            and abs(sum(example) - 1) < 1e-4
        ):
            classes = recipe.score_classes() or None  # type: ignore[attr-defined]
    return AnswerForm.of(type, example, classes, gives_labels)


def _truth(rows: DataFrame, labels: str) -> tuple[Column, pa.DataType]:
    column, field = find_column(rows, labels, "labels")
    if not isinstance(field.dataType, _PLAIN):
        raise ConfigError(
            f"labels: the column {labels!r} is {field.dataType.simpleString()}; expected numbers, booleans or strings"
        )
    return column, arrow_type(field.dataType)


def _shown_columns(source: InputRows, labels: str | None) -> dict[str, Column]:
    """A few light columns to recognise a row by: those that look like keys, then the labels, and then the first."""
    times, carried = Counter(name.lower() for name in source.rows.columns), source.keep or source.rows.columns
    types = {each.name: each.dataType for each in source.rows.schema if times[each.name.lower()] == 1}
    light = [name for name in carried if isinstance(types.get(name), (*_PLAIN, T.DateType, T.TimestampType))]
    shown = {}
    for name in sorted(light, key=lambda name: (not _LIKE_A_KEY.search(name), name != labels))[
        :_COLUMNS_SHOWN
    ]:
        is_text = isinstance(types[name], T.StringType | T.DateType | T.TimestampType)
        shown[name] = (
            column_named(name).cast("string").substr(1, LONGEST_TEXT + 1) if is_text else column_named(name)
        )
    return shown
