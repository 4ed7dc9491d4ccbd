"""Runs a batch job: score the rows into a hidden place, judge the failures, and then publish.

A job without a key scores every row, and its output appears whole or not at all. ``keyed/`` holds the job with a
key. ``outputs/`` does the writing for both.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from ..core.errors import ConfigError, did_you_mean
from ..core.tally import Tally
from ..planning.planner import Planner
from ..profiles.measuring import Measures
from ..profiles.summary import Profile
from ..reports.run import LeftOut, Report, report_of
from ..spark.failures import unwrapping_spark_errors
from ..spark.schema import checked_keep, require_dataframe
from ..spark.session import is_connect, runs_here
from ..spark.transform import PlannedTransform, transform
from .drift import DriftCheck, DriftOptions
from .gate import failure_budget, judge
from .keyed import KeyedJob
from .keyed.hashing import input_hash
from .keyed.keys import refuse_unstable_keys, without_keyless_rows
from .outputs import open_output
from .outputs.base import Destination, Target
from .profiling import Collector, measuring
from .progress import Announce, progress
from .rows import InputRows, ResultColumns


def run_dataframe(
    planner: Planner,
    df: Any,
    input: Any,
    keep: Any,
    results: ResultColumns,
    target: Target,
    drift: DriftOptions,
    shows_progress: bool,
) -> Report:
    """The body of ``Scorer.run``. ``files/command.py`` does the same for the command."""
    require_dataframe(df, "run")
    if df.isStreaming:
        raise ConfigError("run takes a batch DataFrame, got a stream; use transform, or streaming.serve")
    with (
        unwrapping_spark_errors(),
        open_output(df.sparkSession, replace(target, results=results)) as output,
        progress(df.sparkSession, shows_progress) as announce,
    ):
        return run(planner, InputRows(df, input, checked_keep(keep)), output, drift, announce)


def run(
    planner: Planner, source: InputRows, output: Destination, options: DriftOptions, announce: Announce
) -> Report:
    started, target, limit = time.monotonic(), output.target, planner.setup.settings.max_error_rate
    output.check_apart_from_sources_of(source.rows)
    source, own_requests = _with_needed_columns(source, target), planner.own_requests
    drift = DriftCheck(options, planner, source.input, output)

    def pass_gate(report: Report, counted: Sequence[Tally]) -> Report:
        report = replace(
            report, seconds=time.monotonic() - started, left_out=source.left_out + report.left_out
        )
        if report.usage:
            requests = report.usage["requests"] + planner.own_requests - own_requests
            report = replace(report, usage={**report.usage, "requests": requests})
        report = drift.with_drift(report)
        for tally in counted:
            judge(tally, limit, report)
        drift.judge(report)
        announce("Publishing")
        return report

    if target.key:
        refuse_unstable_keys(source.rows, target.key)
        source = without_keyless_rows(source, target, limit)
        if source.rows.isEmpty():  # Planning may need rows, to learn what the model takes.
            return report_without_rows(target, source.left_out, time.monotonic() - started)
        job = KeyedJob(planner, source, output)
        announce("Scoring")
        report = job.publish(pass_gate(*job.score(drift.is_on)))
    else:
        announce("Scoring")
        tally, version, profile = _score_every_row(planner, source, output, drift.is_on)
        report = pass_gate(report_of(tally, model_version=version, profile=profile), [tally])
        output.publish()
        report = replace(report, versions={version: report.rows})
    output.discard_unfinished()
    planner.answers_id = uuid.uuid4().hex  # The job is over, so the next one asks a costly model again.
    drift.keep(report := replace(report, seconds=time.monotonic() - started))
    return report


def _score_every_row(
    planner: Planner, source: InputRows, output: Destination, profiles: bool
) -> tuple[Tally, str, Profile | None]:
    """Stages the scored rows in the output, and returns their tally, the model's version and their profile."""
    results, limit = output.results, planner.setup.settings.max_error_rate
    keep = None if source.keep is None else source.carried
    # A job can be stopped early only if its size is known, since many good rows may follow some bad ones.
    count = source.rows.count() if limit and source.count is None else source.count
    collector, measures = Collector(output.spark) if profiles else None, Measures()

    def adjust(planned: PlannedTransform) -> PlannedTransform:
        nonlocal measures
        if profiles:
            planned, measures = measuring(planned, results)
        return replace(planned, rows=_equal_inputs_together(planned))

    with failure_budget(output.spark, limit, count or 0) as budget:
        observer = collector.observer.after(budget) if collector else budget
        scored = transform(
            planner, source.rows, source.input, keep=keep, observer=observer, adjust=adjust, **results.options
        )
        scored, version = source.with_read_errors(scored, results), planner.version()
        output.check_columns(results.without_timings(scored).schema)
        tally = output.stage(scored)
    if not tally.rows:
        raise ConfigError("the input has no rows")
    return tally, version, collector.take(scored, results).profile(measures) if collector else None


def _equal_inputs_together(planned: PlannedTransform) -> DataFrame:
    """Sends a costly model's equal inputs to one task. With one executor, its store of answers does the same job."""
    rows, traits, spark = planned.rows, planned.job.plan.traits, planned.rows.sparkSession
    if not (traits.costly and traits.deterministic) or runs_here(spark):
        return rows
    tasks, hash = (
        [] if is_connect(spark) else [spark.sparkContext.defaultParallelism],
        input_hash(planned, [], None),
    )
    # The sort gives a retried task its rows in the same order, so that it counts the tokens that they have cost.
    return rows.repartition(*tasks, hash).sortWithinPartitions(hash)


def report_without_rows(target: Target, left_out: tuple[LeftOut, ...], seconds: float = 0.0) -> Report:
    """The report of a job with a key whose input has no rows. It raises if the job would empty the output."""
    if target.removes_rows:
        option = "overwrite" if target.overwrite else "delete_missing"
        raise ConfigError(
            f"the input has no rows, so {option} would empty {target.name}, which is left as it was"
        )
    return Report(seconds=seconds, left_out=left_out)


def column_names(given: Any, what: str) -> tuple[str, ...]:
    """Checks the argument ``what``, which may be None, one name or a list of names."""
    names = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) for name in names) or (given is not None and not names):
        raise ConfigError(f"{what} must be a column's name, or a list of them, got {given!r}")
    return tuple(dict.fromkeys(names))


def _with_needed_columns(source: InputRows, target: Target) -> InputRows:
    """Adds the key and partition columns to ``keep``, and refuses a kept column that has a result's name."""

    def is_result(name: str) -> bool:
        return target.results.is_result(name, with_hash=bool(target.key))

    columns = source.rows.columns
    needed = {name: "partition_by" for name in target.partition_by if not is_result(name)}
    needed |= dict.fromkeys(target.key, "key")
    for name, what in needed.items():
        if name not in columns:
            raise ConfigError(f"{what}: the input has no column {name!r}; {did_you_mean(name, columns)}")
    if source.keep is not None:
        exact = {name.lower(): name for name in needed}
        keep = [name if name in columns else exact.get(name.lower(), name) for name in source.keep]
        source = replace(source, keep=[*(name for name in needed if name not in keep), *keep])
    if clashes := list(filter(is_result, source.carried)):
        raise ConfigError(
            f"the input has a column {clashes[0]!r}, and so have the results; name them otherwise "
            "with output= (--output-column), or leave it out with keep= (--keep)"
        )
    return source
