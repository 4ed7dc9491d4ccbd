"""Scoring Parquet files that the Python workers read themselves, so that tensors never enter the JVM."""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ...runtime.planning.first_rows import FirstRows
from ...runtime.planning.planner import Planner
from ...runtime.reading.columns import InputColumns
from ..bindings.arrow import scored_batches
from ..sampling import columns_of, warn_if_fewer
from ..schema import arrow_type, checked_keep, column_named, result_names, spark_struct
from ..shipping import is_connect
from ..task import Task, Watch
from ..transform import source_in, transform
from .files import RowGroup, list_row_groups, read_columns, share_out
from .stores import NeedsSpark, store_of
from .table_folders import read_parquet

_READER_SWITCHES = (
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
    "spark.sql.parquet.fieldId.read.enabled",
    "spark.sql.parquet.int96TimestampConversion",
    "spark.sql.execution.arrow.useLargeVarTypes",
)
_REBASE_MODES = ("spark.sql.parquet.datetimeRebaseModeInRead", "spark.sql.parquet.int96RebaseModeInRead")
_TASK_BYTES = 512 * 2**20


def score_parquet(
    planner: Planner,
    spark: SparkSession,
    path: Any,
    input: Any,
    *,
    output: str = "prediction",
    keep: Sequence[str] | None = None,
    watch: Watch | None = None,
    **options: Any,
) -> DataFrame:
    """``options`` are ``many``, ``reply`` and ``timings``."""
    df = read_parquet(spark, os.fspath(path))  # Spark decides which files count, and their schema
    keep = checked_keep(keep)
    try:
        return _direct(
            planner,
            df,
            source_in(df, input, planner.setup),
            output,
            df.columns if keep is None else keep,
            watch,
            options,
        )
    except NeedsSpark as reason:
        scored = transform(planner, df, input, output=output, keep=keep, watch=watch, **options)
        warnings.warn(f"score_parquet is reading through Spark, which is slower: {reason}", stacklevel=3)
        return scored


def _direct(
    planner: Planner,
    df: DataFrame,
    source: InputColumns,
    output: str,
    keep: list[str],
    watch: Watch | None,
    options: dict[str, Any],
) -> DataFrame:
    spark, inputs = df.sparkSession, [*source.columns, *planner.setup.info.key_columns]
    _check_session(spark)
    types = _arrow_types(df.schema, inputs, planner.setup.info.key_columns, keep)
    source.check_types([types[name] for name in source.columns])
    uris = df.inputFiles()
    groups = list_row_groups(store_of(spark, uris), uris, types)
    if not groups or groups[0].partition.keys() & inputs:
        raise NeedsSpark("an input comes from a folder's name" if groups else "the files hold no rows")

    rows = _first_rows(groups, source.columns, types, source.for_table and len(source.columns) > 1)
    job = planner.plan(source, rows, [types[name] for name in source.columns], **options)
    results = spark_struct(job.plan.schema, result_names(output, job.plan.schema.names, keep))
    as_text = groups[0].partition
    kept = [T.StructField(name, T.StringType()) if name in as_text else df.schema[name] for name in keep]
    task, schema = Task.prepare(spark, planner, job, watch=watch), T.StructType([*kept, *results])
    scored = _scored(spark, task, groups, [*inputs, *keep], types, schema)
    # Spark turns folder names into values with this same cast.
    casts = {name: column_named(name).cast(df.schema[name].dataType) for name in as_text}
    return scored.withColumns(casts) if casts else scored


def _scored(
    spark: SparkSession,
    task: Task,
    groups: list[RowGroup],
    names: list[str],
    types: Mapping[str, pa.DataType],
    schema: T.StructType,
) -> DataFrame:
    by_size = math.ceil(sum(group.nbytes for group in groups) / _TASK_BYTES)
    shares = share_out(groups, min(len(groups), max(spark.sparkContext.defaultParallelism, by_size)))
    warn_if_fewer(
        spark, len(shares), "write the files with more row groups, or repartition and use transform"
    )
    width, output_names = len(task.plan.source.columns) + len(task.plan.info.key_columns), schema.names

    def score(numbers: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        mine = [group for batch in numbers for number in batch[0].to_pylist() for group in shares[number]]
        batches = (columns for group in mine for columns in read_columns(group, names, types))
        return scored_batches(task, batches, width, output_names)

    return spark.range(0, len(shares), 1, len(shares)).mapInArrow(score, schema)


def _check_session(spark: SparkSession) -> None:
    if is_connect(spark):
        raise NeedsSpark(
            "under Spark Connect the files are on the server, where this process cannot check them"
        )
    for key in (*_READER_SWITCHES, *_REBASE_MODES):
        if (spark.conf.get(key, None) or "").lower() in ("true", "legacy"):
            raise NeedsSpark(f"{key} is set")


def _arrow_types(
    schema: T.StructType, inputs: Sequence[str], keys: Sequence[str], keep: Sequence[str]
) -> dict[str, pa.DataType]:
    types = {}
    for name in (*inputs, *keep):
        if name not in schema.names or "." in name:
            raise NeedsSpark(f"{name!r} is not the plain name of a top-level column")
        type = schema[name].dataType
        if name in inputs and '"timestamp"' in type.json():
            raise NeedsSpark(f"the input {name!r} holds timestamps, which Spark gives in its session's zone")
        if name in keys and not isinstance(type, T.StringType | T.IntegralType):
            raise NeedsSpark(f"the routing key {name!r} is neither a string nor an integer")
        try:
            types[name] = arrow_type(type)
        except Exception:
            raise NeedsSpark(f"column {name!r} is {type.simpleString()}, which Arrow cannot carry") from None
    return types


def _first_rows(
    groups: list[RowGroup], names: Sequence[str], types: Mapping[str, pa.DataType], with_nulls: bool
) -> FirstRows:
    def fetch(size: int) -> pa.Table:
        labels, tables, count = [f"c{position}" for position in range(len(names))], [], 0
        for columns in itertools.chain.from_iterable(read_columns(group, names, types) for group in groups):
            tables.append(pa.table(columns, labels) if with_nulls else pa.table(columns, labels).drop_null())
            if (count := count + len(tables[-1])) >= size:
                break
        return pa.concat_tables(tables).slice(0, size)

    return FirstRows(lambda size: columns_of(fetch(size)))
