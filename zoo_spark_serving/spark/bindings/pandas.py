"""The iterator pandas UDF."""

# No postponed annotations here: Spark reads a UDF's kind from its type hints.

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from ...core.columns.reading import is_list, leaf_values, lengths_of, null_mask
from ..schema import call_name, spark_struct
from ..task import Work
from .pandas_guard import PARTS, guard, restore, restore_unguarded


def pandas_udf(task: Work) -> Callable[..., Column]:
    """Spark's own UDF object, except that calling it guards the columns first."""
    bare, guarded = _udf(task, _bare_columns), _udf(task, _guarded_columns)

    @functools.wraps(bare)
    def score(*columns: Any) -> Column:
        chosen = [F.col(column) if isinstance(column, str) else column for column in columns]
        return guarded(*(part for column in chosen for part in guard(column))).alias(call_name(chosen))

    score.asNondeterministic = lambda: score  # type: ignore[attr-defined]
    return score


def _udf(task: Work, to_columns: Callable[[tuple[Any, ...]], list[Any]]) -> Any:
    def score(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        arguments = (batch if isinstance(batch, tuple) else (batch,) for batch in batches)
        for scored in task.score(to_columns(batch) for batch in arguments if len(batch[0])):
            yield pd.DataFrame({name: _to_series(array) for name, array in scored.results.items()})

    # Otherwise a filter on the result makes Spark score every row twice.
    return F.pandas_udf(score, spark_struct(task.schema)).asNondeterministic()


def _guarded_columns(batch: tuple[Any, ...]) -> list[Any]:
    return [restore(*batch[start : start + PARTS]) for start in range(0, len(batch), PARTS)]


def _bare_columns(batch: tuple[Any, ...]) -> list[Any]:
    return [restore_unguarded(values) for values in batch]


def _to_series(array: pa.Array) -> pd.Series:
    if not pa.types.is_nested(array.type):
        return pd.Series(pd.arrays.ArrowExtensionArray(array))  # keeps int64 and NaN beside nulls
    return pd.Series(np.fromiter(_to_objects(array), object, len(array)), dtype=object)


def _to_objects(array: pa.Array) -> list[Any]:
    """``to_pylist``, but quicker, and with NaN in a form that Spark does not take for null."""
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count:
        present = iter(_to_objects(array.drop_null()))
        return [None if is_null else next(present) for is_null in null_mask(array).tolist()]
    if is_list(array.type):
        items, ends = _to_objects(array.flatten()), np.cumsum(lengths_of(array)).tolist()
        return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    if pa.types.is_struct(array.type):
        names = [field.name for field in array.type]
        return [
            dict(zip(names, row, strict=True)) for row in zip(*map(_to_objects, array.flatten()), strict=True)
        ]
    if not pa.types.is_floating(array.type):
        return array.to_pylist()
    values = leaf_values(array)
    objects = values.tolist()
    for position in np.flatnonzero(np.isnan(values)):
        objects[position] = np.float32("nan")
    return objects
