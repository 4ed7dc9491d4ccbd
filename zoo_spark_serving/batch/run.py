"""Running a job: score, judge, publish."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from ..core.errors import ConfigError, did_you_mean
from ..planning.planner import Planner
from ..spark.schema import checked_keep
from .gate import judge, own_errors
from .keyed.job import KeyedJob
from .keyed.keys import refuse_made_up_keys, without_keyless_records
from .outputs.base import Destination
from .outputs.choice import open_output
from .outputs.target import Target
from .progress import Announce, progress
from .report import LeftOut, Report
from .results import ResultColumns
from .source import InputRows
from .whole import WholeJob


def run_dataframe(
    planner: Planner,
    df: Any,
    input: Any,
    keep: Any,
    results: ResultColumns,
    target: Target,
    shows_progress: bool,
) -> Report:
    if not hasattr(df, "isStreaming"):
        raise ConfigError(f"run takes a Spark DataFrame, got {type(df).__name__}; without Spark, use predict")
    if df.isStreaming:
        raise ConfigError("run takes a batch DataFrame, got a stream; use transform, or streaming.serve")
    with (
        own_errors(),
        open_output(df.sparkSession, target) as output,
        progress(df.sparkSession, shows_progress) as announce,
    ):
        return run(planner, InputRows(df, input, checked_keep(keep)), results, output, announce)


def run(
    planner: Planner, source: InputRows, results: ResultColumns, output: Destination, announce: Announce
) -> Report:
    started, limit = time.monotonic(), planner.setup.settings.max_error_rate
    target, results = output.target, dataclasses.replace(results, is_keyed=bool(output.target.key))
    output.check_apart_from_sources_of(source.rows)
    source = _with_needed_columns(source, results, target)
    if target.key:
        refuse_made_up_keys(source.rows, target.key)
        source = without_keyless_records(source, target.key, limit, target.delete_missing)
        if source.rows.isEmpty():  # which no signature could be learnt from
            return night_without_rows(target, source.left_out, time.monotonic() - started)
    job = (KeyedJob if target.key else WholeJob)(planner, source, results, output)
    announce("Scoring")
    report = job.score()
    report = dataclasses.replace(
        report, seconds=time.monotonic() - started, left_out=source.left_out + report.left_out
    )
    for rows, failed in job.judged(report):
        judge(report, rows, failed, limit)
    announce("Publishing")
    report = job.publish(report)
    output.discard_unfinished()
    return dataclasses.replace(report, seconds=time.monotonic() - started)


def night_without_rows(target: Target, left_out: tuple[LeftOut, ...], seconds: float = 0.0) -> Report:
    """That is no fault in a job with a key, unless it would empty the output."""
    if target.removes_rows:
        option = "overwrite" if target.overwrite else "delete_missing"
        raise ConfigError(
            f"the input has no rows, so {option} would empty {target.name}, which is left as it was"
        )
    return Report(seconds=seconds, left_out=left_out)


def column_names(given: Any, what: str) -> tuple[str, ...]:
    names = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) for name in names) or (given is not None and not names):
        raise ConfigError(f"{what} must be a column's name, or a list of them, got {given!r}")
    return tuple(dict.fromkeys(names))


def _with_needed_columns(source: InputRows, results: ResultColumns, target: Target) -> InputRows:
    """Keys and partition columns are kept unasked."""
    columns = source.rows.columns
    needed = {name: "partition_by" for name in target.partition_by if not results.is_result(name)}
    for name, what in (needed := needed | dict.fromkeys(target.key, "key")).items():
        if name not in columns:
            raise ConfigError(f"{what}: the input has no column {name!r}; {did_you_mean(name, columns)}")
    if source.keep is not None:
        exact = {name.lower(): name for name in needed}
        keep = [name if name in columns else exact.get(name.lower(), name) for name in source.keep]
        source = dataclasses.replace(source, keep=[*(name for name in needed if name not in keep), *keep])
    results.refuse_clashes(source.carried)
    return source
