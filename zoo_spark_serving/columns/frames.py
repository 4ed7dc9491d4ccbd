"""A table as a pandas DataFrame.

A column's dtype follows from its Arrow type alone, never from the values in a batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from ..tensors import SparseTensor, Tensors
from .cells import conformed
from .reading import is_list, is_number, is_text
from .table import TABLE, Table, TableSpec
from .writing import nest


@dataclass(frozen=True)
class AsObjects:
    """Python values, with the mark for a missing one that the model saw when it was fitted."""

    missing: Any = np.nan


@dataclass(frozen=True)
class AsCategory:
    """A pandas category with exactly the model's categories, so that the codes are the same in every batch."""

    categories: pa.Array
    unknown_is_missing: bool


@dataclass(frozen=True)
class AsLevels:
    """Fractions that are categories. A float32 column holds only their roundings."""

    levels: tuple[float, ...]


@dataclass(frozen=True)
class AsPlain:
    """For a column that users' code reads: NumPy's dtypes, as pandas reads a file. See ``null_patterns``."""

    missing_text: Any = np.nan


Dtype = AsObjects | AsCategory | AsLevels | AsPlain
Dtypes = Mapping[str, Dtype]


def frame_for(
    batch: Tensors, spec: TableSpec, dtypes: Dtypes | None = None, fill_absent: bool = False
) -> Any:
    """The model's own columns in its own order. An open table gets all that came."""
    arrow = _as_arrow(batch, spec)
    if spec.is_open:
        return to_frame(dict(zip(arrow.schema.names, arrow.columns, strict=True)), dtypes)
    found, arrays = spec.positions(arrow.schema.names), {}
    for column in spec.columns:
        if column.name in found:
            arrays[column.name] = conformed(arrow.column(found[column.name]), column, column.type)
        elif fill_absent:
            arrays[column.name] = pa.nulls(arrow.num_rows, column.likely_type)
    return to_frame(arrays, dtypes, {column.name for column in spec.columns if not column.nullable})


def _as_arrow(batch: Tensors, spec: TableSpec) -> pa.RecordBatch:
    """Tensors come here beside members that take no table, after ``preprocess``, or with ``inputs=``."""
    if isinstance(table := batch.get(TABLE), Table):
        return table.arrow
    dense = {name: t.to_dense() if isinstance(t, SparseTensor) else t for name, t in batch.items()}
    first = next(iter(dense.values()))
    if len(dense) == 1 and first.ndim == 2 and not spec.is_open and not is_list(spec.columns[0].likely_type):
        dense = {name: first[:, position] for name, position in spec.in_order(first.shape[1]).items()}
    elif not spec.is_open:
        tensors = list(dense.values())
        dense = {name: tensors[position] for name, position in spec.positions(list(dense), True).items()}
    return Table.of({name: nest(pa.array(t.ravel()), t.shape) for name, t in dense.items()}).arrow


def to_frame(arrays: Mapping[str, pa.Array], dtypes: Dtypes | None = None, never_null: Any = ()) -> Any:
    import pandas as pd

    columns = {}
    for name, array in arrays.items():
        if (how := (dtypes or {}).get(name)) is None:
            columns[name] = _values(array, name in never_null)
        else:
            columns[name] = _as_fitted(array, how, name)
    return pd.DataFrame(columns, copy=False)


def _as_fitted(array: pa.Array, how: Dtype, name: str) -> Any:
    if isinstance(how, AsObjects):
        return _objects(array, how.missing)
    if isinstance(how, AsCategory):
        return _category(array, how, name)
    return _levels(array, how) if isinstance(how, AsLevels) else _plain(array, how)


def _levels(array: pa.Array, how: AsLevels) -> np.ndarray:
    levels = pa.array(how.levels)
    known = levels.take(pc.index_in(array, levels))
    rounded = levels.take(pc.index_in(array, pa.array(np.array(how.levels, np.float32).astype(np.float64))))
    return pc.coalesce(known, rounded, array).to_numpy(zero_copy_only=False, writable=True)


def _plain(array: pa.Array, how: AsPlain) -> Any:
    import pandas as pd

    if _changes_with_nulls(array):
        wide = pa.int64() if pa.types.is_signed_integer(array.type) else array.type
        return np.full(len(array), np.nan) if array.null_count else np.array(array.cast(wide))
    if pa.types.is_timestamp(array.type) and pd.__version__ < "3":  # the unit that pandas would have chosen
        array = array.cast(pa.timestamp("ns", array.type.tz))
    return _objects(array, how.missing_text) if is_text(array.type) else _values(array, False)


def _changes_with_nulls(array: pa.Array) -> bool:
    return pa.types.is_integer(array.type) or pa.types.is_boolean(array.type)


def null_patterns(table: Table, names: Sequence[str]) -> list[np.ndarray]:
    """The rows, grouped by which of these integer or boolean columns are null.

    NumPy has no null for those, so a null is a float NaN. Apart, no row's dtypes depend on its neighbours.
    """
    columns = (table.arrow.column(name) for name in names)
    masks = [np.array(c.is_null()) for c in columns if c.null_count and _changes_with_nulls(c)]
    if not masks:
        return [np.arange(len(table))]
    _, groups = np.unique(np.packbits(np.column_stack(masks), axis=1), axis=0, return_inverse=True)
    return [np.flatnonzero(groups.ravel() == group) for group in range(groups.max() + 1)]


def _values(array: pa.Array, is_never_null: bool) -> Any:
    """Integers and booleans get pandas' nullable dtypes, since one null would otherwise change the whole column."""
    import pandas as pd

    type = array.type
    if pa.types.is_floating(type) or (is_never_null and is_number(type)):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_integer(type) or pa.types.is_boolean(type):
        name = "boolean" if pa.types.is_boolean(type) else str(type).capitalize().replace("Ui", "UI")
        return pd.api.types.pandas_dtype(name).__from_arrow__(array).copy()
    if is_text(type) or pa.types.is_null(type):
        return _objects(array, np.nan)
    return (array.cast(pa.timestamp("us")) if pa.types.is_date(type) else array).to_pandas().copy()


def _objects(array: pa.Array, missing: Any) -> Any:
    import pandas as pd

    if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        return pd.Series([missing if value is None else value for value in array.to_pylist()], dtype=object)
    coded = array.dictionary_encode()  # One Python object for each distinct value, not for each cell.
    values = np.array([*coded.dictionary.to_pylist(), missing], object)
    return pd.Series(
        values[coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()], dtype=object, copy=False
    )


def _category(array: pa.Array, how: AsCategory, name: str) -> Any:
    import pandas as pd

    codes = pc.index_in(array, how.categories.cast(array.type))
    if not how.unknown_is_missing and codes.null_count > array.null_count:
        unknown = array.filter(codes.is_null()).drop_null()[0].as_py()
        raise InputError(f"column {name!r}: the model was not fitted on the category {unknown!r:.60}")
    return pd.Categorical.from_codes(codes.fill_null(-1).to_numpy(), how.categories.to_pandas())


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def table_of(frame: Any) -> Table:
    return Table.of({str(name): column_of(series) for name, series in frame.items()})


def column_of(values: Sequence[Any]) -> pa.Array:
    """NaN is null here, as it is to pandas."""
    array = pa.array(values, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def in_row_order(output: Any) -> Any:
    """A function may sort the frame that it got. The index of what it returns still says which row is which."""
    if (
        hasattr(output, "iloc")
        and not output.index.is_monotonic_increasing
        and output.index.dtype.kind in "iu"
    ):
        return (
            output.sort_index() if np.array_equal(np.sort(output.index), np.arange(len(output))) else output
        )
    return output
