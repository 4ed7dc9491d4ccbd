"""What a fitted model says about one of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ....columns.frames import AsCategory, AsLevels, AsObjects, Dtype


@dataclass(frozen=True)
class Fitted:
    type: pa.DataType | None = None
    """None where the model does not say."""
    dtype: Dtype | None = None
    """Where the type's usual dtype would not do."""
    example: Any = None
    is_used: bool = True


UNKNOWN, NUMBER, TEXT, UNUSED = Fitted(), Fitted(pa.float64()), Fitted(pa.string()), Fitted(is_used=False)


def with_values(values: Sequence[Any]) -> Fitted:
    """A column in which an encoder or imputer saw these values. To scikit-learn, None is not NaN."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    present = [value for value in values if value is not None and value == value]
    kinds, example = set(map(type, present)), next(iter(present), None)
    objects = AsObjects(None if None in values else np.nan)
    if kinds == {str}:
        return Fitted(pa.string(), objects, example)
    if kinds == {bool}:
        return Fitted(pa.bool_(), objects, example)
    if not kinds or not kinds <= {int, float}:
        return Fitted(None, objects)
    if kinds == {int} and max(map(abs, present)) > 2**53:  # ids, which a float would round
        return Fitted(pa.int64(), objects, example)
    levels = AsLevels(tuple(map(float, present))) if any(value % 1 for value in present) else None
    return Fitted(pa.float64(), objects if None in values else levels, example)


def as_category(categories: pa.Array, unknown_is_missing: bool) -> Fitted:
    type = pa.int64() if pa.types.is_integer(categories.type) else categories.type
    example = categories[0].as_py() if len(categories) else None
    return Fitted(
        pa.string() if type == pa.large_string() else type,
        AsCategory(categories, unknown_is_missing),
        example,
    )
