"""What a fitted model proves about one of its columns."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.columns import table
from ....core.columns.table import MISSING_IN_CSV, ColumnSpec


@dataclass(frozen=True)
class Fitted:
    type: pa.DataType | None = None
    """None where the model does not say."""
    example: Any = None
    texts: tuple[str, ...] = ()
    """As in ``ColumnSpec``."""
    categories: pa.Array | None = field(default=None, compare=False)
    """For a pandas category that goes to boosted trees."""
    is_used: bool = True

    def as_column(self, name: str) -> ColumnSpec:
        return ColumnSpec(name, self.type, not self.is_used, example=self.example, texts=self.texts)

    def as_hint(self) -> Fitted:
        """For a column that users' code gets first. That code may change it, so its type is not known."""
        return Fitted(None, self.example if isinstance(self.example, str) else None, self.texts)


UNKNOWN, NUMBER, TEXT, UNUSED = Fitted(), Fitted(table.NUMBER), Fitted(pa.string()), Fitted(is_used=False)
_TYPES = {str: pa.string(), bool: pa.bool_(), datetime.date: pa.date32()}


def with_values(values: Sequence[Any]) -> Fitted:
    """A column in which an encoder or an imputer saw these values."""
    if getattr(values, "dtype", np.dtype(object)).kind == "M":
        return Fitted(pa.timestamp("us"), np.datetime64(values[0], "us").item())
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    present = [value for value in values if isinstance(value, str) or _is_present(value)]
    kinds, example = set(map(type, present)), next(iter(present), None)
    if len(kinds) == 1 and type(example) in _TYPES:
        return Fitted(_TYPES[type(example)], example, tuple(sorted(MISSING_IN_CSV.intersection(present))))
    if not kinds or not kinds <= {int, float}:
        return UNKNOWN
    are_ids = kinds == {int} and max(map(abs, present)) > 2**53  # A float would round them.
    return Fitted(pa.int64() if are_ids else table.NUMBER, example)


def _is_present(value: Any) -> bool:
    import pandas as pd

    return pd.isna(value) is not True


def with_categories(categories: pa.Array) -> Fitted:
    fitted = with_values(categories.to_pylist())
    return replace(
        fitted,
        type=pa.int64() if pa.types.is_integer(categories.type) else fitted.type,
        categories=categories,
    )
