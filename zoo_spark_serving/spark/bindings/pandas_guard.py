"""Getting columns through pandas unharmed.

On the way in, pandas turns a null number into NaN, and with it the whole int64 column into floats. A UDF does
not know its column's type when it is called, so each column is sent as five expressions that are valid for
any type, and of which Spark folds the unneeded ones to null:

* the type's name;
* the value, where pandas can carry it;
* bytes instead: a string's own, which need not be valid UTF-8, and JSON for 64-bit integers, structs and
  arrays of strings;
* a hash, for floats. Spark's hash skips nulls but not NaN, which tells them apart;
* the value cast to a string, where the JSON may have replaced bytes that are not UTF-8.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash
from pyspark.sql import Column
from pyspark.sql import functions as F

from ...core.columns.reading import in_one_piece, is_list, leaf_values, lengths_of
from ...reading.columns import Column as Values
from .json_columns import read_json, type_named

PARTS = 5
_AS_JSON = "bigint|struct|<string"
_HASH_SEED = 42
_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_JSON_OPTIONS = {"ignoreNullFields": "false", "timestampFormat": _TIME, "timestampNTZFormat": _TIME}


def guard(column: Column) -> list[Column]:
    kind = F.typeof(column)
    as_json, is_string = kind.rlike(_AS_JSON), kind.startswith("string")
    # Not a struct with an alias inside: Spark fails to name a UDF's result that has one.
    json, text = F.to_json(F.array(column), _JSON_OPTIONS), column.cast("string")
    return [
        kind,
        F.when(~as_json & ~is_string, column),
        F.when(as_json, json.cast("binary")).when(is_string, text.cast("binary")),
        F.when(kind.rlike("float|double") & ~as_json, F.xxhash64(column)),
        F.when(as_json & kind.contains("string") & json.contains("\ufffd"), text.cast("binary")),
    ]


def restore(kind: pd.Series, values: Any, data: pd.Series, hashes: pd.Series, originals: pd.Series) -> Values:
    """The column that ``guard`` was given."""
    name = kind.iloc[0]
    type = type_named(name)
    if re.search(_AS_JSON, name):
        return in_one_piece(read_json(data.tolist(), originals.tolist(), type))
    if name.startswith("string"):
        return pa.array(data, pa.large_binary(), from_pandas=True).view(type)
    if not name.rstrip(">").endswith(("float", "double")):
        return in_one_piece(pa.array(values, type, from_pandas=True))
    column = in_one_piece(pa.array(values.to_numpy(), type, from_pandas=False))
    return _with_nulls_back(column, hashes.to_numpy())


def restore_unguarded(values: Any) -> Values:
    """For SQL, which sends the bare column. NaN cannot be told from null, so both are refused."""
    if isinstance(values, pd.DataFrame):
        return in_one_piece(pa.array(values.to_dict("records"), from_pandas=True))
    try:
        column = in_one_piece(pa.array(values, from_pandas=True))
    except pa.ArrowException:  # ML vectors
        return values.tolist()
    # A batch of nothing but nulls has lost its type, and may be one of a vector's numbers.
    return column.cast(pa.float64()) if pa.types.is_null(column.type) else column


def _with_nulls_back(column: pa.Array, hashes: np.ndarray) -> pa.Array:
    """Where a row's NaN was a null, null again."""
    levels, ends = [column], np.arange(1, len(column) + 1)
    while is_list(levels[-1].type):
        ends = np.append(0, np.cumsum(lengths_of(levels[-1])))[ends]
        levels.append(levels[-1].flatten())
    values = leaf_values(levels.pop())
    is_nan = np.isnan(values)
    if not is_nan.any():
        return column
    starts = np.append(0, ends[:-1])
    for row in np.unique(np.searchsorted(ends, np.flatnonzero(is_nan), "right")):
        if _spark_hash(values[starts[row] : ends[row]]) == int(hashes[row]) % 2**64:
            is_nan[starts[row] : ends[row]] = False
    rebuilt = pa.array(values, mask=is_nan)
    for level in reversed(levels):
        offsets = pa.array(np.append(0, np.cumsum(lengths_of(level))), pa.int32())
        rebuilt = pa.ListArray.from_arrays(offsets, rebuilt, mask=level.is_null())
    return rebuilt


def _spark_hash(values: np.ndarray) -> int:
    """``xxhash64`` of these floats: each one's hash seeds the next, with one NaN and one zero."""
    data = np.where(np.isnan(values), np.nan, values + 0).astype(values.dtype).tobytes()
    state, size = _HASH_SEED, values.itemsize
    for start in range(0, len(data), size):
        state = xxhash.xxh64_intdigest(data[start : start + size], state)
    return state
