"""Calling a model on rows with and without nulls apart, where a null changes a column's dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ....columns.frames import AsPlain, Dtypes, null_patterns
from ....columns.table import TABLE, Table
from ....tensors import Tensor, Tensors


def by_null_pattern(predict: Callable[[Tensors], Any], batch: Tensors, dtypes: Dtypes) -> Any:
    """One call for each group of rows whose plain columns have the same dtypes."""
    table: Any = batch.get(TABLE)
    plain = [name for name, how in dtypes.items() if isinstance(how, AsPlain)]
    if not plain or not isinstance(table, Table):
        return predict(batch)
    groups = null_patterns(table, [name for name in plain if name in table.arrow.schema.names])
    if len(groups) == 1:
        return predict(batch)
    parts = [predict({TABLE: cast(Tensor, table[rows])}) for rows in groups]
    return _in_order(parts, np.argsort(np.concatenate(groups)))


def _in_order(parts: list[Any], order: np.ndarray) -> Any:
    import pandas as pd

    if hasattr(parts[0], "iloc"):
        return pd.concat(parts).iloc[order].reset_index(drop=True)
    if isinstance(parts[0], tuple):
        return tuple(_in_order(list(each), order) for each in zip(*parts, strict=True))
    return np.concatenate(parts)[order]
