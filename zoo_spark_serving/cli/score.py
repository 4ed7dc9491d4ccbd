"""The ``score`` subcommand: its options, and what it prints and saves. ``files/command.py`` runs the job."""

import argparse
import codecs
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..core.errors import ConfigError, without_secrets
from ..reports.run import REPORT_VERSION, Report
from .endpoint_options import check_endpoint_options
from .model_options import ModelOptions, build_scorer
from .options import (
    Checked,
    Names,
    Options,
    PathOrUri,
    Switch,
    Text,
    add_options,
    load_job,
    names,
    names_or_pairs,
    option,
    text,
)
from .process import log_to_stderr, sigterm_as_ctrl_c
from .report_files import ReportFiles, ReportPaths
from .session import LASTING_CATALOG, SparkOptions, spark_session

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

HELP = "score a table, or Parquet, Delta, JSON Lines or CSV files"
DESCRIPTION = "Write each input row with its prediction, or with the reason why it has none."


def _encoding(value: Any) -> str:
    try:
        # This also refuses a codec that gives no text, such as hex.
        b"\n\0\0\0".decode(text(value), "replace")
    except LookupError:
        raise ValueError("expected a text encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(text(value)).name


def _delimiter(value: Any) -> str:
    delimiter = "\t" if value in ("tab", "\\t") else text(value)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("expected one character, or the word tab")
    return delimiter


def _drift_limits(value: Any) -> Any:
    try:
        if isinstance(value, str) and "=" in value:
            value = dict(pair.strip().rsplit("=", 1) for pair in value.split(","))
        return (
            {str(name): float(psi) for name, psi in value.items()}
            if isinstance(value, dict)
            else float(value)
        )
    except (ValueError, TypeError):
        raise ValueError("expected a number, or COLUMN=NUMBER,...") from None


@dataclass(frozen=True)
class _InputOptions(Options):
    input: PathOrUri | None = option("the file, folder or pattern to read", metavar="PATH")
    input_table: Text | None = option("a table to read, in place of --input", metavar="NAME")
    column: Annotated[Any, Checked(names_or_pairs)] = option(
        "the model's input: a column, number columns (a,b or 'pixel_*'), or INPUT=COLUMN,... "
        "(repeat an INPUT to make it a vector); "
        "without it, those that a table model names, or else each JSON record is a request"
    )
    where: Text | None = option("score only the rows for which this SQL condition holds", metavar="SQL")
    keep: Names | None = option("the columns to carry along; all unless given", metavar="COLUMNS")
    many: Switch = option("a request may hold several instances", False)
    reply: Text | None = option(
        "add each answer in a wire format, or auto for its request's own", metavar="FORMAT"
    )
    input_format: Literal["parquet", "delta", "jsonl", "csv", "files"] | None = option(
        "by the file names unless given"
    )
    encoding: Annotated[str, Checked(_encoding)] = option(
        "of CSV and JSON files without a byte-order mark", "utf-8"
    )
    delimiter: Annotated[str, Checked(_delimiter)] | None = option(
        "of CSV input; found from the header unless given", metavar="CHAR"
    )
    missing: Annotated[Any, Checked(lambda value: names(value or []))] = option(
        "the CSV cells that are a missing value to a table model, besides blank ones; by default those of pandas, "
        "such as NA and null",
        metavar="CELLS",
    )
    decimal: Literal[".", ","] | None = option(
        "the decimal mark of CSV input, if its numbers leave it open", metavar="MARK"
    )


@dataclass(frozen=True)
class _OutputOptions(Options):
    output: PathOrUri | None = option("the file or folder to write", metavar="PATH")
    output_table: Text | None = option("a table to write, in place of --output", metavar="NAME")
    key: Names | None = option(
        "the columns that identify a row; with them a job resumes, and scores only new and changed rows",
        metavar="COLUMNS",
    )
    delete_missing: Switch = option("with --key, remove the output's rows that are not in the input", False)
    partition_by: Names | None = option("the output's partition columns", metavar="COLUMNS")
    overwrite: Switch = option("replace an earlier output, once the new one is whole", False)
    output_column: Text = option("the name of the prediction column", "prediction", metavar="NAME")
    output_format: Literal["parquet", "delta", "jsonl", "csv"] | None = option(
        "by the output's name, else the input's"
    )
    guard_formulas: Switch = option("in CSV, put ' before text that a spreadsheet would run", True)
    work_folder: PathOrUri | None = option(
        "where unfinished work is kept; beside the output unless given", metavar="PATH"
    )
    baseline: PathOrUri | None = option(
        "an earlier --report in JSON, to measure drift against; the output's last run unless given",
        metavar="PATH",
    )
    max_drift: Annotated[Any, Checked(_drift_limits)] = option(
        "publish nothing if a column's PSI is above this, such as 0.25; COLUMN=PSI,... limits only those columns",
        metavar="PSI",
    )
    report: ReportPaths | None = option(
        "a local file for the report: a page with charts if it ends in .html, else JSON; may be repeated",
        metavar="PATH",
        action="append",
    )


@dataclass(frozen=True)
class ScoreOptions(SparkOptions, ModelOptions, _OutputOptions, _InputOptions):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ScoreOptions)


def run(args: argparse.Namespace) -> int:
    job = _checked(load_job(args, ScoreOptions))
    taken = {"input": job.input, "output": job.output, "baseline": job.baseline}
    files = ReportFiles(job.report or (), REPORT_VERSION, taken)
    catalog = LASTING_CATALOG if job.input_table or job.output_table else {}
    session = spark_session("zoo-spark-serving score", job.spark_settings(), catalog, verbose=args.verbose)
    with (
        files.noting_failure(),
        log_to_stderr("zoo_spark_serving.batch", "note: %(message)s"),
        log_to_stderr("zoo_spark_serving.files", "note: %(message)s"),
        session as spark,
        sigterm_as_ctrl_c(),
    ):
        report = _score(spark, job)
    output = without_secrets(job.output or f"table {job.output_table}")
    has_written = report.rows or report.new or report.changed or report.updated or report.deleted
    print(f"{report}\n{'Wrote' if has_written else 'No row was left to score for'} {output}")
    files.write(report)
    return 0


def _checked(job: ScoreOptions) -> ScoreOptions:
    check_endpoint_options(job, job.model)
    for name in ("input", "output"):
        if (getattr(job, name) is None) == (getattr(job, f"{name}_table") is None):
            raise ConfigError(
                f"give --{name}, or '{name}:' in a job file, or else --{name}-table; one of the two"
            )
    return job


def _score(spark: "SparkSession", job: ScoreOptions) -> Report:
    from ..batch.drift import DriftOptions
    from ..batch.outputs.base import Target
    from ..batch.rows import ResultColumns
    from ..files import InputJob
    from ..files.command import score_input
    from ..scorer import planner_of

    input = InputJob(**{field.name: getattr(job, field.name) for field in fields(_InputOptions)})
    target = Target(
        job.output, job.output_table, job.output_format, tuple(job.key or ()), tuple(job.partition_by or ()),
        job.overwrite, job.guard_formulas, job.work_folder, job.delete_missing,
        results=ResultColumns(job.output_column, job.many, job.reply),
    )  # fmt: skip
    path = None if job.endpoint else job.model
    return score_input(
        spark,
        input,
        target,
        DriftOptions(job.baseline, job.max_drift),
        path,
        lambda: planner_of(build_scorer(job)),
    )
