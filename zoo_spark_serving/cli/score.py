"""``score``: the options of a job from files to files, and what it prints."""

import argparse
import codecs
import os
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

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
    option,
    pairs,
    text,
)
from .process import log_to_stderr
from .session import SparkOptions, spark_session

HELP = "score Parquet, JSON Lines or CSV files"
DESCRIPTION = "Write each input row with its prediction, or with the reason why it has none."


def _columns(value: Any) -> list[str] | dict[str, str]:
    if isinstance(value, dict):
        return pairs(value)
    listed = names(value)
    return pairs(listed) if isinstance(value, str) and all("=" in name for name in listed) else listed


def _encoding(value: Any) -> str:
    try:
        b"\n\0\0\0".decode(text(value), "replace")
    except LookupError:
        raise ValueError("expected a text encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(text(value)).name


def _delimiter(value: Any) -> str:
    delimiter = "\t" if value in ("tab", "\\t") else text(value)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("expected one character, or the word tab")
    return delimiter


@dataclass(frozen=True)
class _FileOptions(Options):
    input: PathOrUri = option("the file, folder or pattern to read", required=True, metavar="PATH")
    column: Annotated[Any, Checked(_columns)] = option(
        "the model's input: a column, number columns (a,b or 'pixel_*'), or INPUT=COLUMN,...; "
        "without it, those that a table model names, or else each JSON record is a request"
    )
    output: PathOrUri = option("the file or folder to write", required=True, metavar="PATH")
    overwrite: Switch = option("replace an earlier output, once the new one is whole", False)
    keep: Names | None = option("the columns to carry along; all unless given", metavar="COLUMNS")
    output_column: Text = option("the name of the prediction column", "prediction", metavar="NAME")
    many: Switch = option("a request may hold several instances", False)
    reply: Text | None = option(
        "add each answer in a wire format, or auto for its request's own", metavar="FORMAT"
    )
    input_format: Literal["parquet", "jsonl", "csv", "files"] | None = option(
        "by the file names unless given"
    )
    output_format: Literal["parquet", "jsonl", "csv"] | None = option(
        "by the output's name, else the input's"
    )
    encoding: Annotated[str, Checked(_encoding)] = option(
        "of CSV and JSON files without a byte-order mark", "utf-8"
    )
    delimiter: Annotated[str, Checked(_delimiter)] | None = option(
        "of CSV input; found from the header unless given", metavar="CHAR"
    )
    decimal: Literal[".", ","] | None = option(
        "the decimal mark of CSV input, if its numbers leave it open", metavar="MARK"
    )


@dataclass(frozen=True)
class ScoreOptions(SparkOptions, ModelOptions, _FileOptions):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ScoreOptions)


def run(args: argparse.Namespace) -> int:
    job = load_job(args, ScoreOptions)
    from ..batch.job import FileJob
    from ..batch.scoring import score_files

    files = FileJob(**{field.name: getattr(job, field.name) for field in fields(_FileOptions)})
    is_local_model = isinstance(job.model, str) and os.path.exists(job.model)
    also_read = [f"file:{os.path.abspath(job.model)}"] if is_local_model else []
    session = spark_session("zoo-spark-serving score", job.spark_settings(), verbose=args.verbose)
    with log_to_stderr("zoo_spark_serving.batch", "note: %(message)s"), session as spark:
        print(f"{score_files(spark, files, lambda: build_scorer(job), also_read)}\nWrote {job.output}")
    return 0
