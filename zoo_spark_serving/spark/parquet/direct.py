"""Scoring Parquet files that the Python workers read themselves, so that tensors never enter the JVM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ...runtime.planning.first_rows import FirstRows
from ...runtime.reading.columns import InputColumns
from ..bindings.arrow import scored_batches
from ..sampling import columns_of
from ..schema import arrow_type, column_named, spark_struct
from ..shipping import is_connect
from ..task import Task
from .files import RowGroup, list_row_groups, read_columns
from .stores import NeedsSpark, store_of

_READER_SWITCHES = (
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
    "spark.sql.parquet.fieldId.read.enabled",
    "spark.sql.parquet.int96TimestampConversion",
    "spark.sql.execution.arrow.useLargeVarTypes",
)
_REBASE_MODES = ("spark.sql.parquet.datetimeRebaseModeInRead", "spark.sql.parquet.int96RebaseModeInRead")


@dataclass(frozen=True)
class DirectRead:
    """The files of a DataFrame, once pyarrow is sure to read the needed columns as Spark would."""

    df: DataFrame
    source: InputColumns
    keys: Sequence[str]
    keep: Sequence[str]
    types: Mapping[str, pa.DataType]
    groups: list[RowGroup]

    @classmethod
    def of(cls, df: DataFrame, source: InputColumns, keys: Sequence[str], keep: Sequence[str]) -> DirectRead:
        """Raises ``NeedsSpark`` where it is not."""
        spark, inputs = df.sparkSession, [*source.columns, *keys]
        _check_session(spark)
        types = _arrow_types(df.schema, inputs, keys, keep)
        source.check_types([types[name] for name in source.columns])
        uris = df.inputFiles()
        groups = list_row_groups(store_of(spark, uris), uris, types)
        if not groups or groups[0].partition.keys() & inputs:
            raise NeedsSpark("an input comes from a folder's name" if groups else "the files hold no rows")
        return cls(df, source, keys, keep, types, groups)

    @property
    def input_types(self) -> list[pa.DataType]:
        return [self.types[name] for name in self.source.columns]

    def first_rows(self, groups: Sequence[RowGroup] = ()) -> FirstRows:
        """From ``groups``, where their order matters."""
        names = self.source.columns
        with_nulls, labels = self.source.for_table and len(names) > 1, [f"c{at}" for at in range(len(names))]

        def fetch(size: int) -> pa.Table:
            tables, count = [], 0
            for columns in _batches(groups or self.groups, names, self.types):
                tables.append(
                    pa.table(columns, labels) if with_nulls else pa.table(columns, labels).drop_null()
                )
                if (count := count + len(tables[-1])) >= size:
                    break
            return pa.concat_tables(tables).slice(0, size)

        return FirstRows(lambda size: columns_of(fetch(size)))

    def scored(self, task: Task, shares: list[list[RowGroup]], result_names: list[str]) -> DataFrame:
        """A partition for each share."""
        fields, as_text, types = self.df.schema, self.groups[0].partition, self.types
        kept = [
            T.StructField(name, T.StringType()) if name in as_text else fields[name] for name in self.keep
        ]
        schema = T.StructType([*kept, *spark_struct(task.plan.schema, result_names)])
        read = [*self.source.columns, *self.keys, *self.keep]
        width, names = len(read) - len(kept), schema.names

        def score(numbers: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            mine = [group for batch in numbers for number in batch[0].to_pylist() for group in shares[number]]
            return scored_batches(task, _batches(mine, read, types), width, names)

        scored = self.df.sparkSession.range(0, len(shares), 1, len(shares)).mapInArrow(score, schema)
        # Spark turns folder names into values with this same cast.
        casts = {name: column_named(name).cast(fields[name].dataType) for name in as_text}
        return scored.withColumns(casts) if casts else scored


def _batches(
    groups: Sequence[RowGroup], names: Sequence[str], types: Mapping[str, pa.DataType]
) -> Iterator[list[pa.Array]]:
    return (columns for group in groups for columns in read_columns(group, names, types))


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
