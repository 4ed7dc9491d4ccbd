"""Turning a ``Table`` into the pandas DataFrame that a model gets.

Each column comes as Spark's ``toPandas()`` would give it. A model may have been fitted on another dtype, such as
``datetime64`` for dates. ``CONVERSIONS`` lists those, and ``planning/tables/converting.py`` finds out which
a model needs.
"""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..tensors import SparseTensor, Tensors
from .reading import is_list, is_number, is_plain_number, is_text, is_vector
from .table import TABLE, WHOLE_TABLE, Table, TableSpec, integer_parts, is_series, type_of_cells
from .writing import nest

NULL_AS_NONE, NULL_AS_NAN, DOUBLES = "None for null", "NaN for null", "float64"
AS_TEXT, AS_NUMBERS = "text", "numbers"
FLOATS_INSIDE = "floats inside"
"""Integers become floats, at any depth. Unlike ``DOUBLES``, it leaves a float32 or a decimal as it is."""
WITH_INDEX = "with its index"
"""A conversion of the whole table: the model also gets the index of the DataFrame that the user passed."""


def table_for(batch: Tensors, spec: TableSpec) -> Table:
    """The model's own columns in its own order. A model without columns of its own gets all that came."""
    table = _as_table(batch, spec)
    if spec.is_open:
        return table
    given = list(table.columns)
    return table.renamed({own: given[position] for own, position in spec.positions(given).items()})


def frame_of(table: Table, categories: Mapping[str, pa.Array] | None = None) -> Any:
    """Makes a DataFrame that the model may change. ``categories`` are those that boosted trees have stored."""
    import pandas as pd

    columns, categories = {}, categories or {}
    for name, cells in table.columns.items():
        series = _own_copy(cells) if is_series(cells) else series_of(cells)
        conversion = CONVERSIONS.get(table.conversions.get(name, ""))
        if conversion and conversion.fits(type_of_cells(cells)):
            series = conversion.convert(pd.Series(series, copy=False))
        label = cells.name if is_series(cells) and str(cells.name) == name else name
        columns[label] = _as_category(series, categories[name]) if name in categories else series
    frame = pd.DataFrame(columns, copy=False)
    if table.conversions.get(WHOLE_TABLE) == WITH_INDEX:
        return frame.set_axis(next(iter(table.columns.values())).index) if has_own_index(table) else frame
    return FORMS[table.conversions[WHOLE_TABLE]](frame) if WHOLE_TABLE in table.conversions else frame


def has_own_index(table: Table) -> bool:
    """Whether the table came from a user's DataFrame whose index says more than the row's number."""
    first = next(iter(table.columns.values()), None)
    return is_series(first) and not _numbers_rows(cast(Any, first).index)


def _numbers_rows(index: Any) -> bool:
    return index.dtype.kind in "iu" and index.name is None


def _as_table(batch: Tensors, spec: TableSpec) -> Table:
    """Returns the batch's table, or builds one from its tensors.

    A table model may get tensors: in an ensemble with tensor models, after ``preprocess``, or with ``inputs=``.
    """
    if isinstance(table := batch.get(TABLE), Table):
        return table
    dense = {name: t.to_dense() if isinstance(t, SparseTensor) else t for name, t in batch.items()}
    first = next(iter(dense.values()))
    if len(dense) == 1 and first.ndim == 2 and not spec.is_open and not is_list(spec.columns[0].likely_type):
        dense = {name: first[:, position] for name, position in spec.in_order(first.shape[1]).items()}
    elif not spec.is_open:
        tensors = list(dense.values())
        dense = {name: tensors[position] for name, position in spec.positions(list(dense), True).items()}
    return Table({name: nest(pa.array(t.ravel()), t.shape) for name, t in dense.items()})


def _own_copy(series: Any) -> Any:
    series = series.reset_index(drop=True).copy()
    if series.dtype == object and not {dict, list, np.ndarray}.isdisjoint(map(type, series.values)):
        return objects_of(copy.deepcopy(series.tolist()))
    return series


def series_of(array: pa.Array) -> Any:
    """Converts an Arrow column to a Series. Plain numbers become an ndarray instead, which is quicker to make."""
    import pandas as pd

    type = array.type
    if is_plain_number(type):  # With a null, integers become floats and booleans become objects.
        return array.to_numpy(zero_copy_only=False, writable=True)
    if is_list(type) and is_plain_number(type.value_type) and not array.flatten().null_count:
        return objects_of([None if cell is None else cell.copy() for cell in array.to_pandas()])
    # Arrow's own conversion lets one row's null turn every row's integers to floats.
    if pa.types.is_nested(type):
        return objects_of(list(map(_nested_value, array)))
    if pa.types.is_timestamp(type) and pd.__version__ < "3":
        array = array.cast(pa.timestamp("ns", type.tz))
    series = array.to_pandas()
    if is_text(type) and pd.Series(["text"]).dtype != object:  # An older pyarrow does not know pandas' str.
        return series.astype("str")
    return series.copy()


def _nested_value(scalar: pa.Scalar) -> Any:
    import pandas as pd

    type = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_map(type):
        return {_nested_value(entry[0]): _nested_value(entry[1]) for entry in scalar.values}
    if is_list(type):
        if is_plain_number(type.value_type):
            return series_of(scalar.values)
        return objects_of(list(map(_nested_value, scalar.values))).values
    if is_vector(type):
        return _ml_vector(scalar.as_py())
    if pa.types.is_struct(type):
        return {field.name: _nested_value(scalar[position]) for position, field in enumerate(type)}
    if pa.types.is_timestamp(type):  # Spark writes its session's zone into the type.
        return pd.Timestamp(scalar.as_py()).tz_localize(None)
    return scalar.as_py()


def _ml_vector(stored: dict[str, Any]) -> Any:
    """Rebuilds a Spark ML vector. Only Spark makes such a column, so pyspark can be imported."""
    vectors = importlib.import_module("pyspark.ml.linalg").VectorUDT()
    return vectors.deserialize([stored[name] for name in ("type", "size", "indices", "values")])


def objects_of(values: list[Any]) -> Any:
    """A Series that holds these very objects."""
    import pandas as pd

    return pd.Series(np.fromiter(values, object, len(values)), dtype=object, copy=False)


def python_rows(table: Table) -> list[dict[str, Any]]:
    """Each row as a dict that holds only lists, dicts, None and scalars, as JSON would give them."""

    def plain(value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return list(map(plain, value)) if isinstance(value, list) else value

    columns = [
        cells.tolist() if is_series(cells) else map(_nested_value, cells) for cells in table.columns.values()
    ]
    return [plain(dict(zip(table.columns, row, strict=True))) for row in zip(*columns, strict=True)]


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def table_of(frame: Any) -> Table:
    """Wraps a DataFrame without converting its columns, so the model gets the very same dtypes and objects."""
    return Table({str(name): series for name, series in frame.items()})


def in_row_order(output: Any) -> Any:
    """Undoes a sort that the user's function made. The index of what it returned still says which row is which."""
    if hasattr(output, "iloc") and not output.index.is_monotonic_increasing and _numbers_rows(output.index):
        is_permuted = np.array_equal(np.sort(output.index), np.arange(len(output)))
        return output.sort_index() if is_permuted else output
    return output


# Conversions to other dtypes


class Conversion(NamedTuple):
    fits: Callable[[pa.DataType], bool]
    """Whether it applies to a column of this Arrow type."""
    convert: Callable[[Any], Any]
    """From a Series to a Series. It raises for a value that it cannot convert."""


def _objects(series: Any, missing: Any) -> Any:
    """Gives one Python object for each distinct value, which an encoder reads faster than one for each cell."""
    import pandas as pd

    codes, distinct = series.factorize()
    values = np.array([*distinct.tolist(), missing], object)
    return pd.Series(values[codes], dtype=object, copy=False)


def _floats_inside(value: Any) -> Any:
    """Turns the integers in a value into floats, as ``toPandas()`` does if any row has a null in their place."""
    if isinstance(value, dict):
        return {key: _floats_inside(each) for key, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter(map(_floats_inside, value), object, len(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.astype(float)
    return float(value) if type(value) is int else value


def _times(series: Any) -> Any:
    import pandas as pd

    if is_text((array := pa.array(series, from_pandas=True)).type) or pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ns" if pd.__version__ < "3" else "us"))
    return pd.to_datetime(array.to_pandas())


def _dates(series: Any) -> Any:
    times = series if series.dtype.kind == "M" else _times(series)
    if (times.dropna() != times.dropna().dt.normalize()).any():
        raise InputError("expected a date, got a time of day")
    return times.dt.date.astype(object).where(times.notna(), None)


def _numbers(series: Any) -> Any:
    import pandas as pd

    return pd.to_numeric(series)


def _has_no_null_of_its_own(type: pa.DataType) -> bool:
    return is_text(type) or pa.types.is_boolean(type) or pa.types.is_date(type) or pa.types.is_decimal(type)


CONVERSIONS = {
    NULL_AS_NONE: Conversion(_has_no_null_of_its_own, lambda series: _objects(series, None)),
    NULL_AS_NAN: Conversion(_has_no_null_of_its_own, lambda series: _objects(series, np.nan)),
    "datetime64": Conversion(lambda type: pa.types.is_date(type) or is_text(type), _times),
    "dates": Conversion(lambda type: pa.types.is_timestamp(type) or is_text(type), _dates),
    DOUBLES: Conversion(
        lambda type: is_number(type) and type != pa.float64(), lambda series: series.astype("float64")
    ),
    "float32": Conversion(pa.types.is_float64, lambda series: series.astype("float32")),
    # A float32 of 0.07 is 0.07000000029 as a double, which an encoder that saw 0.07 does not know.
    "the nearest decimals": Conversion(
        pa.types.is_float32, lambda series: series.astype(str).astype("float64")
    ),
    FLOATS_INSIDE: Conversion(
        lambda type: integer_parts(type) > 0, lambda series: series.map(_floats_inside)
    ),
    "category": Conversion(is_text, lambda series: series.astype("category")),
    AS_TEXT: Conversion(pa.types.is_integer, lambda series: series.astype(str)),
    AS_NUMBERS: Conversion(is_text, _numbers),
}

FORMS: dict[str, Callable[[Any], Any]] = {
    "its one column": lambda frame: frame[next(iter(frame))] if frame.shape[1] == 1 else None,
    "an array": lambda frame: frame.to_numpy(),
    "a list of dicts": lambda frame: frame.to_dict("records"),
}
"""Conversions of the whole table, for an estimator that does not say whether it was fitted on a DataFrame."""


def _as_category(series: Any, stored: pa.Array) -> Any:
    """Converts a column to a Categorical.

    The model's ``stored`` categories come first, so that their codes are the same in every batch. A value that the
    model has not seen becomes a further category, and the model's library decides how to treat it.
    """
    import pandas as pd

    codes, distinct = pd.Series(series, copy=False).factorize()
    known, values = pd.Index(stored.to_pandas()), pd.Index(distinct.tolist())
    if (is_new := known.get_indexer(values) < 0).any():
        known = known.append(values[is_new])
    return pd.Categorical.from_codes(np.append(known.get_indexer(values), -1)[codes], known)
