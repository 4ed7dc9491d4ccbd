"""The quickest way for a DataFrame's input columns to reach Python."""

from __future__ import annotations

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from ...core.errors import ConfigError
from ..shipping import is_connect
from ..task import Task, Work
from .packing.jvm import pack_function
from .packing.unpacking import SentColumn, Unpacking

SHORTCUTS = "spark.zoo_spark_serving.shortcuts"
_COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
_PACKABLE = {pa.float32(): "float32", pa.float64(): "float64", pa.int32(): "int32", pa.int64(): "int64"}
_FEWEST_COLUMNS = 4
WORTHWHILE_BYTES = 16 * 2**20
"""A smaller input would not repay a shortcut's set-up."""
_LARGEST_BINARY_BATCH = 2**30


@dataclass(frozen=True)
class Crossing:
    rows: DataFrame
    inputs: Sequence[Column]
    work: Work
    added: Sequence[str] = ()
    """Columns of ``rows`` that are for the UDF alone."""


def takes_shortcuts(spark: SparkSession) -> bool:
    value = (spark.conf.get(SHORTCUTS, None) or "true").lower()
    if value not in ("true", "false"):
        raise ConfigError(f"{SHORTCUTS} must be true or false, got {value!r}")
    return value == "true"


def is_worth_a_shortcut(df: DataFrame) -> bool:
    if df.isStreaming or is_connect(df.sparkSession) or not takes_shortcuts(df.sparkSession):
        return False
    return int(str(df._jdf.queryExecution().optimizedPlan().stats().sizeInBytes())) >= WORTHWHILE_BYTES


def has_columnar_input(spark: SparkSession) -> bool:
    """Spark 4.3 hands a scan's batches to a UDF without generated code, at half the speed of rows."""
    return spark.conf.isModifiable(_COLUMNAR_INPUT) and spark.conf.get(_COLUMNAR_INPUT) == "true"


def behind_a_barrier(df: DataFrame) -> DataFrame:
    """A filter that Spark cannot optimise away comes between the scan and the UDF."""
    holds_vectors = '"udt"' in df.schema.json()  # with which columnar input fails
    is_quicker = has_columnar_input(df.sparkSession) and takes_shortcuts(df.sparkSession)
    return df.where(F.spark_partition_id() >= 0) if holds_vectors or is_quicker else df


def barrier_argument() -> Column:
    """The same for a UDF that has no DataFrame: Spark computes ``nullif``'s operand in a step of its own."""
    return F.nullif(F.spark_partition_id(), F.lit(-1))


def packed(
    df: DataFrame, inputs: Sequence[Column], types: Sequence[pa.DataType], task: Task
) -> Crossing | None:
    """``types`` are those of the first inputs. None where nothing is gained, or the JVM cannot do it."""
    layout = _layout(types, len(inputs))
    if not (any(part.dtype for part in layout) and is_worth_a_shortcut(df) and _fits(df, task)):
        return None
    if function := pack_function(df.sparkSession):
        names = {part: f"packed_{uuid.uuid4().hex}" for part in layout if part.dtype}
        added = (
            F.call_function(function, _as_array(each, inputs)).alias(name) for each, name in names.items()
        )
        sent = [F.col(names[each]) if each.dtype else inputs[each.positions[0]] for each in layout]
        # A copy of the session has its settings, and may still not find the class.
        with contextlib.suppress(Exception):
            return Crossing(df.select("*", *added), sent, Unpacking(task, layout), list(names.values()))
    return None


def _layout(types: Sequence[pa.DataType], count: int) -> tuple[SentColumn, ...]:
    layout, scalars = [], defaultdict(list)
    for position, type in enumerate(types):
        if pa.types.is_list(type) and type.value_type in _PACKABLE:
            layout.append(SentColumn((position,), _PACKABLE[type.value_type]))
        elif type in _PACKABLE:
            scalars[_PACKABLE[type]].append(position)
    layout += [
        SentColumn(tuple(each), dtype) for dtype, each in scalars.items() if len(each) >= _FEWEST_COLUMNS
    ]
    taken = {position for part in layout for position in part.positions}
    return (*layout, *(SentColumn((position,)) for position in range(count) if position not in taken))


def _as_array(part: SentColumn, inputs: Sequence[Column]) -> Column:
    columns = [inputs[position] for position in part.positions]
    return F.array(*columns) if len(columns) > 1 else columns[0]


def _fits(df: DataFrame, task: Task) -> bool:
    """A binary column holds 2 GB, and Spark 3.5 bounds a batch by its rows alone."""
    settings = df.sparkSession.conf
    if settings.isModifiable("spark.sql.execution.arrow.maxBytesPerBatch"):
        return True
    rows = int(settings.get("spark.sql.execution.arrow.maxRecordsPerBatch"))
    return 0 < rows * max(task.plan.signature.nbytes, 1) < _LARGEST_BINARY_BATCH
