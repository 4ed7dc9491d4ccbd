"""Arrow to pandas and back, by the code that Spark's worker runs around a pandas UDF.

Its rules for nulls and time zones change between versions, so they are borrowed and not copied.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T

from ..schema import arrow_type


def to_pandas(column: pa.Array) -> Any:
    """A Series, or a DataFrame for a struct."""
    zone = _session_zone(column.type)
    if (conversion := _conversion()) is None:
        return _serializer(zone, True).arrow_to_pandas(column, 0)
    batch = pa.RecordBatch.from_arrays([column], ["_0"])
    return conversion.ArrowBatchTransformer.to_pandas(batch, timezone=zone, df_for_struct=True)[0]


def from_pandas(values: Any, type: T.DataType, safe: bool) -> pa.Array:
    """For a type without zoned timestamps. Unless ``safe``, a cast may truncate."""
    if (conversion := _conversion()) is None:
        return _serializer("UTC", safe)._create_batch([(values, arrow_type(type), type)])[0]
    schema = T.StructType([T.StructField("_0", type)])
    options = {"timezone": "UTC", "safecheck": safe, "arrow_cast": True, "assign_cols_by_name": True}
    return conversion.PandasToArrowConversion.convert([values], schema, **options)[0]


@functools.cache
def can_convert() -> bool:
    """That code is private to Spark, and another build may have moved it."""
    try:
        from pyspark.ml.functions import _validate_and_transform_prediction_result  # noqa: F401

        return from_pandas(to_pandas(pa.array([1, None])), T.LongType(), True).to_pylist() == [1, None]
    except (ImportError, AttributeError, TypeError):
        return False


def _session_zone(type: pa.DataType) -> str:
    """Spark writes it into every timestamp type that it sends."""
    found = re.search(r"timestamp\[\w+, tz=([^\]]+)\]", str(type))
    return found[1] if found else "UTC"


def _conversion() -> Any:
    """From Spark 4.2."""
    from pyspark.sql import conversion

    return conversion if hasattr(conversion, "PandasToArrowConversion") else None


def _serializer(zone: str, safe: bool) -> Any:
    from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer

    return ArrowStreamPandasUDFSerializer(zone, safe, True, df_for_struct=True, arrow_cast=True)
