"""Quicker ways to get a DataFrame's columns to Python. They must give the same rows and errors as the plain way.

There are three: packing numbers as bytes, a barrier between the scan and the UDF, and starting a worker early.
The Spark setting ``spark.zoo_spark_serving.shortcuts=false`` turns them off.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import logging
import sys
import threading
import uuid
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.columns.reading import is_vector
from ..core.errors import describe
from .session import is_connect, is_switched_on, runs_here
from .shipping import outbox
from .task import Task

if TYPE_CHECKING:  # A worker needs none of the planning.
    from ..planning.job import Setup

log = logging.getLogger(__name__)

SHORTCUTS = "spark.zoo_spark_serving.shortcuts"
WORTHWHILE_BYTES = 16 * 2**20
"""A smaller input is not packed, since it would not repay the set-up."""
_FEWEST_COLUMNS = 4
"""Scalar columns are packed if at least this many can go into one array."""
_LARGEST_PACKED_BATCH = 2**30
"""Columns are not packed if one Arrow batch could have more bytes than this. A binary column holds only 2 GB."""
_MOST_WAIT_SECONDS = 5
"""A job waits this long at most for the worker that was started early."""
_PACKABLE = {pa.float32(): "float32", pa.float64(): "float64", pa.int32(): "int32", pa.int64(): "int64"}
_EXACT_AS_DOUBLES = (pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.float32(), pa.float64())
"""Where a table has too few columns of one of these types, they join its doubles."""
_VALUES, _NULL_FLAGS, _FILLING = range(3)
"""Labels for the three runs of bytes in a packed row, in their order."""
_COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"

_unable_to_pack: weakref.WeakSet[SparkSession] = weakref.WeakSet()
_has_a_worker: weakref.WeakSet[Any] = weakref.WeakSet()


def takes_shortcuts(spark: SparkSession) -> bool:
    return is_switched_on(spark, SHORTCUTS)


# Packing, on the driver. Spark's Arrow writer handles each number by itself, but copies bytes in one go.


@dataclass(frozen=True)
class _SentColumn:
    positions: tuple[int, ...]
    """The positions of the inputs that the column holds. If there are several, they are scalars packed as one array."""
    types: tuple[pa.DataType, ...] = ()
    """Their types. There are none if the column is sent as it is."""
    dtype: str = ""
    """The dtype in which several scalars travel."""

    def packed(self, function: str, columns: Sequence[Column]) -> Column:
        if self.dtype:
            as_doubles = len(set(self.types)) > 1 or self.types[0] not in _PACKABLE
            array = F.array(*(each.cast("double") if as_doubles else each for each in columns))
            return F.call_function(f"{function}_record", array)
        if not is_vector(self.types[0]):
            return F.call_function(function, columns[0])
        fields = ((field, columns[0][field.name]) for field in self.types[0])
        parts = (
            F.call_function(function, each) if _is_packable(field.type) else each for field, each in fields
        )
        return F.when(columns[0].isNotNull(), F.struct(*parts))

    def unpacked(self, column: pa.Array) -> list[pa.Array]:
        if self.dtype:
            return _scalars(column, np.dtype(self.dtype), self.types)
        if not self.types:
            return [column]
        if not is_vector(self.types[0]):
            return [_lists(column, self.types[0])]
        fields = zip(self.types[0], column.flatten(), strict=True)
        parts = [_lists(each, field.type) if _is_packable(field.type) else each for field, each in fields]
        return [
            pa.StructArray.from_arrays(parts, [field.name for field in self.types[0]], mask=column.is_null())
        ]


def packed(
    df: DataFrame, inputs: Sequence[Column], types: Sequence[pa.DataType], task: Task
) -> tuple[DataFrame, Sequence[Column], Task]:
    """``df`` with packed columns added, the columns to send in place of ``inputs``, and a task that unpacks them.

    ``types`` may be shorter than ``inputs``, and the inputs beyond it are not packed. If nothing is gained, or the
    JVM cannot pack, ``df``, ``inputs`` and ``task`` are returned unchanged.
    """
    layout = _layout(types, len(inputs))
    is_worth_it = any(each.types for each in layout) and _is_worth_packing(df, task)
    if not is_worth_it or (function := pack_function(df.sparkSession)) is None:
        return df, inputs, task
    added, sent = [], []
    for each in layout:
        columns = [inputs[position] for position in each.positions]
        if each.types:
            added.append(each.packed(function, columns).alias(name := f"packed_{uuid.uuid4().hex}"))
            columns = [F.col(name)]
        sent += columns
    # A copy of the session has its settings, but may still fail to find the class, with any kind of error.
    with contextlib.suppress(Exception):
        return df.select("*", *added), sent, replace(task, unpack=functools.partial(_unpack, layout))
    return df, inputs, task


def _layout(types: Sequence[pa.DataType], count: int) -> tuple[_SentColumn, ...]:
    layout, by_type = [], defaultdict(list)
    for position, type in enumerate(types):
        if _is_packable(type) or (is_vector(type) and _is_packable(type.field("values").type)):
            layout.append(_SentColumn((position,), (type,)))
        by_type[type].append(position)
    scalars: dict[str, list[int]] = defaultdict(list)
    for type, positions in by_type.items():
        has_own_array = type in _PACKABLE and len(positions) >= _FEWEST_COLUMNS
        if has_own_array or type in _EXACT_AS_DOUBLES:
            scalars[_PACKABLE[type] if has_own_array else "float64"] += positions
    for dtype, positions in scalars.items():
        if len(positions) >= _FEWEST_COLUMNS:
            layout.append(_SentColumn(tuple(positions), tuple(types[at] for at in positions), dtype))
    taken = {position for part in layout for position in part.positions}
    return (*layout, *(_SentColumn((position,)) for position in range(count) if position not in taken))


def _is_packable(type: pa.DataType) -> bool:
    return bool(pa.types.is_list(type) and type.value_type in _PACKABLE)


def _is_worth_packing(df: DataFrame, task: Task) -> bool:
    spark = df.sparkSession
    if df.isStreaming or is_connect(spark) or not takes_shortcuts(spark):
        return False
    if int(str(df._jdf.queryExecution().optimizedPlan().stats().sizeInBytes())) < WORTHWHILE_BYTES:
        return False
    if spark.conf.isModifiable("spark.sql.execution.arrow.maxBytesPerBatch"):
        return True
    rows = int(
        spark.conf.get("spark.sql.execution.arrow.maxRecordsPerBatch")
    )  # Spark 3.5 has only this bound.
    return 0 < rows * max(task.plan.signature.nbytes, 1) < _LARGEST_PACKED_BATCH


def pack_function(spark: SparkSession) -> str | None:
    """Adds Pack.java to the session, and gives the name of its ``pack`` in SQL. Gives None if any step fails."""
    if spark in _unable_to_pack:
        return None
    # The name has a digest, since a JVM may outlive an upgrade of this package and must not keep the old code.
    catalog = f"zoo_spark_serving_{hashlib.sha256(_source().encode()).hexdigest()[:8]}"
    setting, function = f"spark.sql.catalog.{catalog}", f"{catalog}.pack"
    try:
        if spark.conf.get(setting, None) is None:
            spark.sql(f"ADD JAR '{_compiled(spark, catalog)}'")
            spark.conf.set(setting, f"{catalog}.Pack")
            one = spark.range(1, 2, 1, 1).select(F.call_function(function, F.array("id"))).collect()[0][0]
            if one != (1).to_bytes(8, "little"):
                raise ValueError(f"an executor packs 1 as {one!r}")
    except Exception as error:  # A vendor's Spark may refuse any of these steps, each in its own way.
        log.info("arrays go to Python unpacked, which is slower: %s", describe(error))
        _unable_to_pack.add(spark)
        spark.conf.unset(setting)
        return None
    return function


@functools.cache
def _source() -> str:
    return resources.files(__package__).joinpath("Pack.java").read_text("utf-8")


def _compiled(spark: SparkSession, package: str) -> str:
    """Compiles Pack.java into a jar and returns its URI. Janino, which comes with Spark, does so without a JDK."""
    path = outbox().path / f"{package}.jar"
    if not path.exists():
        compiler = spark._jvm.org.codehaus.janino.SimpleCompiler()
        compiler.cook(f"package {package}; {_source()}")
        with zipfile.ZipFile(unfinished := path.with_suffix(f".{uuid.uuid4().hex}"), "w") as jar:
            for name, code in compiler.getBytecodes().items():
                jar.writestr(f"{name.replace('.', '/')}.class", bytes(code))
        unfinished.replace(path)
    return path.as_uri()


# Unpacking, on a worker


def _unpack(layout: Sequence[_SentColumn], columns: Sequence[pa.Array]) -> list[pa.Array]:
    """The very columns that Spark would have sent without packing. Those beyond the layout pass as they are."""
    inputs: dict[int, pa.Array] = {}
    for sent, column in zip(layout, columns, strict=False):
        inputs.update(zip(sent.positions, sent.unpacked(column), strict=True))
    return [*(inputs[position] for position in range(len(inputs))), *columns[len(layout) :]]


def _lists(packed: pa.Array, type: pa.DataType) -> pa.Array:
    values, nulls, counts = _numbers(packed, np.dtype(_PACKABLE[type.value_type]))
    offsets = pa.array(np.append(0, np.cumsum(counts)), pa.int32())
    mask = packed.is_null() if packed.null_count else None
    return pa.ListArray.from_arrays(offsets, pa.array(values, mask=nulls), mask=mask)


def _scalars(packed: pa.Array, dtype: np.dtype, types: Sequence[pa.DataType]) -> list[pa.Array]:
    records = _bytes_of(packed)[0].view([("values", dtype, len(types)), ("is_null", bool, len(types))])
    values, validity = (
        records["values"].T.copy(),
        np.packbits(~records["is_null"].T.copy(), 1, bitorder="little"),
    )
    arrays = (
        pa.Array.from_buffers(
            pa.from_numpy_dtype(dtype), len(packed), [pa.py_buffer(bits), pa.py_buffer(each)]
        )
        for each, bits in zip(values, validity, strict=True)
    )
    return [each if each.type == type else each.cast(type) for each, type in zip(arrays, types, strict=True)]


def _bytes_of(packed: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All the rows' bytes, and the number of bytes in each row."""
    _, offset_bytes, data_bytes = packed.buffers()
    offset_type = np.int64 if pa.types.is_large_binary(packed.type) else np.int32
    offsets = np.frombuffer(offset_bytes, offset_type, packed.offset + len(packed) + 1)[packed.offset :]
    return np.frombuffer(data_bytes or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets)


def _numbers(packed: pa.Array, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Returns all the rows' values in one array, a mask of the null values, and the number of values in each row.

    The mask is None if no value is null. Pack.java describes the packed format.
    """
    data, sizes = _bytes_of(packed)
    has_nulls = sizes % 2 == 1
    counts = sizes // dtype.itemsize >> has_nulls
    if not has_nulls.any():
        return np.require(data.view(dtype), requirements="A"), None, counts
    # Label each byte as a value, a null flag or filling. These three runs follow each other in every row.
    runs = np.stack([counts * dtype.itemsize, counts * has_nulls], axis=1)
    runs = np.column_stack([runs, sizes - runs.sum(axis=1)])
    parts = np.repeat(np.tile(np.array([_VALUES, _NULL_FLAGS, _FILLING], np.uint8), len(sizes)), runs.ravel())
    nulls = np.zeros(counts.sum(), bool)
    nulls[np.repeat(has_nulls, counts)] = data[parts == _NULL_FLAGS]
    return data[parts == _VALUES].view(dtype), nulls, counts


# The barrier


def has_columnar_input(spark: SparkSession) -> bool:
    """Whether Spark hands a scan's batches straight to a UDF. Spark 4.3 does, which is half as fast as sending rows."""
    return spark.conf.isModifiable(_COLUMNAR_INPUT) and spark.conf.get(_COLUMNAR_INPUT) == "true"


def behind_a_barrier(df: DataFrame) -> DataFrame:
    """Puts a filter that Spark cannot optimise away between the scan and the UDF, which then gets rows."""
    holds_vectors = (
        '"udt"' in df.schema.json()
    )  # Columnar input fails on these, so they always get a barrier.
    is_quicker = has_columnar_input(df.sparkSession) and takes_shortcuts(df.sparkSession)
    return df.where(F.spark_partition_id() >= 0) if holds_vectors or is_quicker else df


def barrier_argument() -> Column:
    """A barrier in the form of an argument to a UDF. Spark computes ``nullif``'s operand in a step of its own."""
    return F.nullif(F.spark_partition_id(), F.lit(-1))


# The early worker


@contextlib.contextmanager
def starting_a_worker(df: DataFrame, setup: Setup) -> Iterator[None]:
    """Starts a local session's first Python worker while the block plans the job, since each takes seconds."""
    spark = df.sparkSession if isinstance(df, DataFrame) and not df.isStreaming else None
    if not (
        spark and runs_here(spark) and spark.sparkContext not in _has_a_worker and takes_shortcuts(spark)
    ):
        yield
        return
    runs_on = getattr(setup.package.recipe, "runs_on", "torch")
    needs_torch = runs_on == setup.settings.engine == "torch" and "torch" in sys.modules
    _has_a_worker.add(spark.sparkContext)
    thread = threading.Thread(target=_import_on_a_worker, args=(spark, needs_torch), daemon=True)
    thread.start()
    yield
    thread.join(_MOST_WAIT_SECONDS)  # If the worker were still busy, the job would start another.


def _import_on_a_worker(spark: SparkSession, needs_torch: bool) -> None:
    modules = ["zoo_spark_serving.spark.task", *["torch"] * needs_torch]

    def start(batches: Iterator[Any]) -> Iterator[Any]:
        for module in modules:
            with contextlib.suppress(ImportError):  # The job itself will report a missing module.
                importlib.import_module(module)
        yield from batches

    with contextlib.suppress(Exception):  # The job itself will report what is wrong with the session.
        spark.range(0, 1, 1, 1).mapInArrow(start, "id long").collect()
