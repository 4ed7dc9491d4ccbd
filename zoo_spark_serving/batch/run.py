"""Running a job: score, judge, publish."""

from __future__ import annotations

import dataclasses
import time
import warnings
from typing import Any

from ..errors import ConfigError, did_you_mean
from ..runtime.planning.planner import Planner
from ..spark.schema import checked_keep
from .gate import judge, own_errors
from .keyed.job import KeyedJob
from .keyed.keys import refuse_made_up_keys, without_keyless_records
from .outputs.base import Destination
from .outputs.choice import open_output
from .outputs.target import Target
from .progress import Announce, progress
from .report import Report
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
        open_output(df.sparkSession, target) as output,
        progress(df.sparkSession, shows_progress) as announce,
    ):
        return run(planner, InputRows(df, input, checked_keep(keep)), results, output, announce)


def run(
    planner: Planner, source: InputRows, results: ResultColumns, output: Destination, announce: Announce
) -> Report:
    started, limit = time.monotonic(), planner.setup.settings.max_error_rate
    output.check_apart_from_files_of(source.rows)
    source = _with_needed_columns(source, results, output.target)
    with own_errors():
        if output.target.key:
            refuse_made_up_keys(source.rows, output.target.key)
            source = without_keyless_records(source, output.target.key, limit)
            if source.rows.isEmpty():  # which no signature could be learnt from
                if output.target.overwrite:
                    warnings.warn(
                        "the input has no rows with a key, so overwrite replaced nothing: any earlier output stays",
                        stacklevel=2,
                    )
                return Report(seconds=time.monotonic() - started, left_out=source.left_out)
        job = (KeyedJob if output.target.key else WholeJob)(planner, source, results, output)
        announce("Scoring")
        report = job.score()
        report = dataclasses.replace(
            report, seconds=time.monotonic() - started, left_out=source.left_out + report.left_out
        )
        judge(report, *job.judged(report), limit)
        announce("Publishing")
        report = job.publish(report)
    output.discard_unfinished()
    return dataclasses.replace(report, seconds=time.monotonic() - started)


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
