"""A stand-in for ``pyspark.ml.functions.predict_batch_udf`` that keeps plain numbers out of pandas.

Any other batch goes through PySpark's own conversions. Some calls that PySpark refuses work here, such as
arrays without ``input_tensor_shapes``.
"""

# No postponed annotations here: Spark reads a UDF's kind from its type hints.

import contextlib
import functools
import inspect
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, LongType, StructField, StructType

from ..core.columns.reading import fields_of, is_list, leaf_type
from ..core.columns.writing import to_arrow
from ..core.errors import ConfigError, InputError, ModelError, describe
from ..core.tensors import show_shape
from ..core.tracebacks import public_call
from ..models.base import Package
from ..models.kinds.function import FactoryModel
from ..scoring.cache import Cache
from .schema import arrow_type, has_arrow_udf

_SAFE_CASTS = "spark.sql.execution.pandas.convertToArrowArraySafely"
_NULLABLE_INTEGERS = "spark.sql.execution.pythonUDF.pandas.preferIntExtensionDtype"
_functions = Cache(max_entries=3, freeze=True)  # PySpark keeps as many.


@public_call
def predict_batch_udf(
    make_predict_fn: Callable[[], Callable[..., Any]],
    *,
    return_type: DataType,
    batch_size: int,
    input_tensor_shapes: Sequence[Sequence[int] | None] | Mapping[int, Sequence[int]] | None = None,
) -> Any:
    """PySpark's function of this name, made faster. It gives the same column, so a bad row fails the job.

    The result is also a model: ``Scorer(udf)`` records bad rows instead.

    Args:
        make_predict_fn: Runs once on each worker, and returns a function over NumPy batches.
        return_type: The Spark type of one row's result.
        batch_size: The most rows in one call.
        input_tensor_shapes: The shape of each array column's rows, as a list or by position.

    Numbers and even arrays of them go from Arrow to NumPy without pandas. Other batches take PySpark's own
    conversions. Before Spark 4.1, and for a ``timestamp`` in ``return_type``, this is PySpark's own function.
    """
    if not callable(make_predict_fn) or not isinstance(return_type, DataType):
        raise ConfigError(
            "predict_batch_udf takes a function that makes the predict function, and a DataType"
        )
    if type(batch_size) is not int or batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, got {batch_size!r}")
    given = input_tensor_shapes or {}
    shapes = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
    model = FactoryModel(make_predict_fn, {position: shape for position, shape in shapes.items() if shape})
    if _can_match(return_type):
        udf = _arrow_udf(model, shapes, return_type, batch_size)
    else:
        from pyspark.ml.functions import predict_batch_udf as original

        as_given: Any = input_tensor_shapes
        udf = original(
            make_predict_fn, return_type=return_type, batch_size=batch_size, input_tensor_shapes=as_given
        )
    udf._as_package = lambda: Package(model)
    return udf


def _can_match(return_type: DataType) -> bool:
    """Whether our UDF is sure to give the same column as PySpark's. Otherwise PySpark's own is used."""
    # A returned timestamp would be in the session's time zone, which an Arrow UDF is not told.
    is_zoned = re.search(r"timestamp\b(?!:)", return_type.simpleString())
    return has_arrow_udf() and _can_convert() and not is_zoned and not _is_on(_NULLABLE_INTEGERS, "false")


def _is_on(setting: str, default: str) -> bool:
    spark = SparkSession.getActiveSession()
    return str(spark.conf.get(setting, default) if spark else default).lower() == "true"


def _arrow_udf(model: FactoryModel, shapes: Mapping[int, Any], return_type: DataType, size: int) -> Any:
    key, outputs = (
        uuid.uuid4().hex,
        _Outputs(return_type, arrow_type(return_type), _is_on(_SAFE_CASTS, "true")),
    )

    def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        function = _function_of(key, model)
        inputs = _Inputs(len(inspect.signature(function).parameters), shapes, size)
        for batch in batches:
            for arrays in inputs.slices(list(batch) if isinstance(batch, tuple) else [batch]):
                yield outputs.column(function(*arrays), len(arrays[0]))

    return F.arrow_udf(predict, return_type)


def _function_of(key: str, model: FactoryModel) -> Callable[..., Any]:
    """The predict function from this worker's cache.

    The UDF must not refer to the cache directly. The UDF is pickled by value, and would take a copy of the cache along.
    """
    return _functions.get(key, model.make)


@dataclass(frozen=True)
class _Inputs:
    """Turns a UDF's Arrow columns into the NumPy arrays that PySpark would give the function."""

    parameters: int
    shapes: Mapping[int, Any]
    size: int

    def slices(self, arguments: list[pa.Array]) -> Iterator[list[np.ndarray]]:
        """The arguments of each call. A struct stands for its fields."""
        columns = [part for a in arguments for part in (a.flatten() if pa.types.is_struct(a.type) else [a])]
        plain = [self._plain(position, column) for position, column in enumerate(columns)]
        whole = [array for array in plain if array is not None]
        frames = [to_pandas(argument) for argument in arguments] if len(whole) < len(columns) else []
        for start in range(0, len(arguments[0]), self.size):
            rows = slice(start, start + self.size)
            arrays = self._unframed(frames, rows, arguments[0].type) if frames else [a[rows] for a in whole]
            yield self._fitted([self._rows(position, array) for position, array in enumerate(arrays)])

    def _plain(self, position: int, column: pa.Array) -> np.ndarray | None:
        """The column as an array, if it holds numbers or arrays of one length, and no null. Otherwise None."""
        shape = [len(column)]
        while is_list(column.type) and not column.null_count and self._stacks(position):
            if len(sizes := column.value_lengths().unique()) != 1:
                return None
            shape.append(sizes[0].as_py())
            column = column.flatten()
        is_mask = pa.types.is_boolean(column.type) and len(shape) > 1
        if column.null_count or not (_is_numeric(column.type) or is_mask):
            return None
        if len(shape) > 2 and math.prod(self.shapes.get(position) or shape[1:]) != math.prod(shape[1:]):
            return None
        return column.to_numpy(zero_copy_only=False).reshape(shape)

    def _stacks(self, position: int) -> bool:
        """Whether the rows' arrays are stacked. PySpark does not stack an input without a shape if others have one."""
        return self.parameters == 1 or not self.shapes or bool(self.shapes.get(position))

    def _unframed(self, frames: list[Any], rows: slice, first: pa.DataType) -> list[np.ndarray]:
        """Gives these rows of the pandas columns as NumPy arrays.

        The rows are cut out before they are converted, since a nullable integer's dtype depends on whether they hold a
        null.
        """
        arrays = []
        for values in (frame.iloc[rows] for frame in frames):
            if values.ndim == 1:
                arrays.append(values.to_numpy())
            elif self.parameters == len(frames) == 1 and not _has_arrays(first):
                arrays += list(values.to_numpy().T)  # All get the dtype that pandas finds for the frame.
            else:
                arrays += [series.to_numpy() for _, series in values.items()]
        return arrays

    def _rows(self, position: int, values: np.ndarray) -> np.ndarray:
        """Stacks the rows' arrays into one, which the function may write to."""
        wanted = math.prod(self.shapes.get(position) or [-1])
        while values.dtype == object and self._stacks(position) and _holds_arrays(values):
            values = _stacked(values)
            if values[0].size == wanted:
                break
        return values if values.flags.writeable else values.copy()

    def _fitted(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if len(arrays) == self.parameters == 1 and self.shapes.get(0) == [] and arrays[0][0:1].size == 1:
            return [arrays[0].reshape(-1)]
        if len(arrays) == self.parameters:
            return arrays
        if self.parameters == 1 and all(array.ndim == 1 for array in arrays):
            return [np.stack(arrays, axis=1)]
        raise ConfigError(
            f"the predict function takes {self.parameters} input(s), but got {len(arrays)} column(s)"
        )


def _is_numeric(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type)


def _has_arrays(struct: pa.StructType) -> bool:
    return any(is_list(field.type) for field in struct)


def _holds_arrays(values: np.ndarray) -> bool:
    return any(isinstance(value, np.ndarray) for value in values.flat)


def _stacked(rows: np.ndarray) -> np.ndarray:
    try:
        stacked = np.vstack(list(rows.flat))
    except ValueError:
        sizes: list[Any] = list(dict.fromkeys(None if row is None else len(row) for row in rows.flat))
        raise InputError(
            f"expected arrays of one length, got {show_shape(sizes[:4]).replace('?', 'null')}; to record such "
            "rows and go on, use zs.Scorer(udf).transform(df, column)"
        ) from None
    return stacked.reshape(*rows.shape, stacked.shape[1])


@dataclass(frozen=True)
class _Outputs:
    """Turns what the function returns into the column that PySpark would make of it."""

    return_type: DataType
    declared: pa.DataType
    safe: bool

    def column(self, output: Any, count: int) -> pa.Array:
        if _is_plain(output, self.declared):
            with contextlib.suppress(ModelError):
                return _as_column(output, count, self.declared)
        try:
            return self._as_pyspark_would(output, count)
        except (ValueError, TypeError, AttributeError, LookupError, pa.ArrowException):
            return _as_column(output, count, self.declared)

    def _as_pyspark_would(self, output: Any, count: int) -> pa.Array:
        from pyspark.ml.functions import _validate_and_transform_prediction_result as as_pandas

        values = as_pandas(dict(output) if isinstance(output, dict) else output, count, self.return_type)
        # Arrow would share a buffer that the function may use again.
        return from_pandas(values.copy(), self.return_type, self.safe)


def _is_plain(output: Any, declared: pa.DataType) -> bool:
    """Whether the output can skip pandas: it has numbers for a column of numbers, and no NaN to be made null."""
    if pa.types.is_struct(declared):
        return isinstance(output, dict) and all(_is_plain(output.get(f.name), f.type) for f in declared)
    if type(output) is not np.ndarray or not _is_numeric(leaf_type(declared)):
        return False
    return output.dtype.kind in "iu" or (output.dtype.kind == "f" and not np.isnan(output).any())


def _as_column(output: Any, count: int, declared: pa.DataType) -> pa.Array:
    is_scalar = not is_list(declared) and not pa.types.is_struct(declared)
    if is_scalar and np.shape(output) == (count, 1):
        output = np.asarray(output)[:, 0]
    array = to_arrow(output, count)
    if pa.types.is_struct(declared) and pa.types.is_struct(array.type):
        fields, names = fields_of(array), [field.name for field in declared]
        if set(fields) != set(names):
            raise ModelError(
                f"return_type has the fields {names}, but the predict function gave {list(fields)}"
            )
        array = pa.StructArray.from_arrays([fields[name] for name in names], names)
    try:
        return array.cast(declared)
    except pa.ArrowException as error:
        raise ModelError(
            f"return_type is {declared}, but the predict function gave {array.type}: {describe(error)}"
        ) from None


# Converting to pandas and back. Spark's rules for nulls and time zones change between its versions, so we call
# the private code that its worker runs around a pandas UDF.


def to_pandas(column: pa.Array) -> Any:
    """Gives a Series, or a DataFrame for a struct."""
    # Spark writes the session's time zone into every timestamp type that it sends.
    found = re.search(r"timestamp\[\w+, tz=([^\]]+)\]", str(column.type))
    zone = found[1] if found else "UTC"
    if (conversion := _conversion()) is None:
        return _serializer(zone, True).arrow_to_pandas(column, 0)
    batch = pa.RecordBatch.from_arrays([column], ["_0"])
    return conversion.ArrowBatchTransformer.to_pandas(batch, timezone=zone, df_for_struct=True)[0]


def from_pandas(values: Any, type: DataType, safe: bool) -> pa.Array:
    """Converts a Series or a DataFrame to an Arrow column, as Spark does with a pandas UDF's result.

    The type must have no timestamps with a zone. Unless ``safe``, a cast may truncate.
    """
    if (conversion := _conversion()) is None:
        return _serializer("UTC", safe)._create_batch([(values, arrow_type(type), type)])[0]
    schema = StructType([StructField("_0", type)])
    options = {"timezone": "UTC", "safecheck": safe, "arrow_cast": True, "assign_cols_by_name": True}
    return conversion.PandasToArrowConversion.convert([values], schema, **options)[0]


@functools.cache
def _can_convert() -> bool:
    """Whether Spark's private conversions work here. Another build of Spark may have moved them."""
    try:
        from pyspark.ml.functions import _validate_and_transform_prediction_result  # noqa: F401

        return from_pandas(to_pandas(pa.array([1, None])), LongType(), True).to_pylist() == [1, None]
    except (ImportError, AttributeError, TypeError):
        return False


def _conversion() -> Any:
    """The module that holds these conversions in Spark 4.2 and later, or None in an earlier Spark."""
    from pyspark.sql import conversion

    return conversion if hasattr(conversion, "PandasToArrowConversion") else None


def _serializer(zone: str, safe: bool) -> Any:
    from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer

    return ArrowStreamPandasUDFSerializer(zone, safe, True, df_for_struct=True, arrow_cast=True)
