"""A table as the pandas DataFrame that Spark's ``toPandas()`` gives for its columns."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ..tensors import SparseTensor, Tensors
from .conversions import CONVERSIONS, FORMS, WITH_INDEX, as_category
from .reading import is_list, is_plain_number, is_text
from .structs import is_vector
from .table import TABLE, WHOLE_TABLE, Table, TableSpec, is_series, type_of_cells
from .writing import nest


def table_for(batch: Tensors, spec: TableSpec) -> Table:
    """The model's own columns in its own order. A model without columns of its own gets all that came."""
    table = _as_table(batch, spec)
    if spec.is_open:
        return table
    given = list(table.columns)
    return table.renamed({own: given[position] for own, position in spec.positions(given).items()})


def frame_of(table: Table, categories: Mapping[str, pa.Array] | None = None) -> Any:
    """A copy that the model may change. ``categories`` are those that boosted trees have stored."""
    import pandas as pd

    columns, categories = {}, categories or {}
    for name, cells in table.columns.items():
        series = _own_copy(cells) if is_series(cells) else series_of(cells)
        conversion = CONVERSIONS.get(table.conversions.get(name, ""))
        if conversion and conversion.fits(type_of_cells(cells)):
            series = conversion.convert(pd.Series(series, copy=False))
        label = cells.name if is_series(cells) and str(cells.name) == name else name
        columns[label] = as_category(series, categories[name]) if name in categories else series
    frame = pd.DataFrame(columns, copy=False)
    if table.conversions.get(WHOLE_TABLE) == WITH_INDEX:
        return frame.set_axis(next(iter(table.columns.values())).index) if has_own_index(table) else frame
    return FORMS[table.conversions[WHOLE_TABLE]](frame) if WHOLE_TABLE in table.conversions else frame


def has_own_index(table: Table) -> bool:
    """The user's DataFrame has an index that says more than a row's number."""
    first = next(iter(table.columns.values()), None)
    return is_series(first) and not _numbers_rows(cast(Any, first).index)


def _numbers_rows(index: Any) -> bool:
    return index.dtype.kind in "iu" and index.name is None


def _as_table(batch: Tensors, spec: TableSpec) -> Table:
    """Tensors come here beside members that take no table, after ``preprocess``, or with ``inputs=``."""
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
    """A Series, or for numbers an ndarray, which is quicker to make."""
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
        is_numeric = is_plain_number(type.value_type)
        return (
            series_of(scalar.values)
            if is_numeric
            else objects_of(list(map(_nested_value, scalar.values))).values
        )
    if is_vector(type):
        return _ml_vector(scalar.as_py())
    if pa.types.is_struct(type):
        return {field.name: _nested_value(scalar[position]) for position, field in enumerate(type)}
    if pa.types.is_timestamp(type):  # Spark writes its session's zone into the type.
        return pd.Timestamp(scalar.as_py()).tz_localize(None)
    return scalar.as_py()


def _ml_vector(stored: dict[str, Any]) -> Any:
    """Only Spark makes such a column, so pyspark is there."""
    vectors = importlib.import_module("pyspark.ml.linalg").VectorUDT()
    return vectors.deserialize([stored[name] for name in ("type", "size", "indices", "values")])


def objects_of(values: list[Any]) -> Any:
    """A Series that holds these very objects."""
    import pandas as pd

    return pd.Series(np.fromiter(values, object, len(values)), dtype=object, copy=False)


def python_rows(table: Table) -> list[dict[str, Any]]:
    """With lists, dicts and None, as JSON would give them."""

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
    """The frame's columns stay as they are, so the model gets the very dtypes and objects."""
    return Table({str(name): series for name, series in frame.items()})


def in_row_order(output: Any) -> Any:
    """A function may sort the frame that it got. The index of what it returns still says which row is which."""
    if hasattr(output, "iloc") and not output.index.is_monotonic_increasing and _numbers_rows(output.index):
        return (
            output.sort_index() if np.array_equal(np.sort(output.index), np.arange(len(output))) else output
        )
    return output
