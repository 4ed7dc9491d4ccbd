"""An event's instants as local times, which is how a table model gets a DataFrame's timestamps."""

from __future__ import annotations

import datetime
import re
from typing import Any

import pandas as pd
import pyarrow as pa

_WITH_A_ZONE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)")


def in_zone(values: list[Any], wanted: pa.DataType, zone: str) -> list[Any]:
    """Text counts as an instant only in a column that is known to hold times."""
    if pa.types.is_timestamp(wanted):
        return values if wanted.tz else [_local(value, zone) for value in values]
    if datetime.datetime in set(map(type, values)):
        return [value if isinstance(value, str) else _local(value, zone) for value in values]
    return values


def _local(value: Any, zone: str) -> Any:
    is_text = isinstance(value, str)
    if not (_WITH_A_ZONE.fullmatch(value) if is_text else getattr(value, "tzinfo", None)):
        return value
    try:
        local = pd.Timestamp(value).tz_convert(zone).tz_localize(None).to_pydatetime(warn=False)
    except (ValueError, OverflowError, NotImplementedError):  # The column's own check names it.
        return value
    return local.isoformat() if is_text else local
