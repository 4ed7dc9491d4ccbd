"""Other dtypes that a column may have had when the model was fitted.

A model gets each column as ``toPandas()`` gives it. The driver makes one of these conversions only where the fitted
model shows that it needs it: see ``planning/dry_run/converting.py``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import InputError
from .reading import is_number, is_text

NULL_AS_NONE, NULL_AS_NAN, DOUBLES = "None for null", "NaN for null", "float64"
AS_TEXT, AS_NUMBERS = "text", "numbers"
WITH_INDEX = "with its index"
"""For a whole table that came as the user's own DataFrame."""


class Conversion(NamedTuple):
    fits: Callable[[pa.DataType], bool]
    convert: Callable[[Any], Any]
    """From a Series to a Series. It raises for a value that it cannot convert."""


def _objects(series: Any, missing: Any) -> Any:
    """One Python object for each distinct value, which an encoder also reads faster than one for each cell."""
    import pandas as pd

    codes, distinct = series.factorize()
    values = np.array([*distinct.tolist(), missing], object)
    return pd.Series(values[codes], dtype=object, copy=False)


def _floats_inside(value: Any) -> Any:
    """One null inside a nested column makes ``toPandas()`` turn the integers of every row into floats."""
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
    "floats inside": Conversion(pa.types.is_nested, lambda series: series.map(_floats_inside)),
    "category": Conversion(is_text, lambda series: series.astype("category")),
    AS_TEXT: Conversion(pa.types.is_integer, lambda series: series.astype(str)),
    AS_NUMBERS: Conversion(is_text, _numbers),
}

FORMS: dict[str, Callable[[Any], Any]] = {
    "its one column": lambda frame: frame[next(iter(frame))] if frame.shape[1] == 1 else None,
    "an array": lambda frame: frame.to_numpy(),
    "a list of dicts": lambda frame: frame.to_dict("records"),
}
"""For an estimator that does not say whether it was fitted on a DataFrame."""


def as_category(series: Any, stored: pa.Array) -> Any:
    """The model's own categories come first, so that their codes are the same in every batch.

    A value that the model has not seen becomes a further category, and fares as its library decides.
    """
    import pandas as pd

    codes, distinct = pd.Series(series, copy=False).factorize()
    known, values = pd.Index(stored.to_pandas()), pd.Index(distinct.tolist())
    if (is_new := known.get_indexer(values) < 0).any():
        known = known.append(values[is_new])
    return pd.Categorical.from_codes(np.append(known.get_indexer(values), -1)[codes], known)
