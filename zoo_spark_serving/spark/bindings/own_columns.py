"""Letting ``scored.select(df.id)`` find a column that went through ``mapInArrow``.

Such a column is a new one to Spark, and must stay so: were it ``df``'s own, ``df.join(scored, df.id ==
scored.id)`` would be an ambiguous self-join. So only a call that fails for that reason changes plans.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame

from ..shipping import is_connect

_TAKE_COLUMNS = ("select", "selectExpr", "filter", "where", "withColumn", "withColumns", "orderBy", "sort")
_CACHE = ("cache", "persist")


def knowing_own_columns(
    scored: DataFrame, same_by_udf: Callable[[], DataFrame], lacks_scan: bool = False
) -> DataFrame:
    """``same_by_udf`` gives the same rows in a plan that keeps the source's columns, and its scan."""
    if is_connect(scored.sparkSession):  # which resolves columns only when the query runs
        return scored
    knowing = DataFrame(scored._jdf, scored.sparkSession)
    for name in _TAKE_COLUMNS:
        setattr(knowing, name, functools.partial(_call, scored, same_by_udf, lacks_scan, name))
    for name in _CACHE if lacks_scan else ():
        setattr(knowing, name, functools.partial(_cache, knowing, same_by_udf, name))
    return knowing


def _call(
    scored: Any,
    same_by_udf: Callable[[], DataFrame],
    lacks_scan: bool,
    name: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def by_udf() -> Any:
        return getattr(same_by_udf(), name)(*args, **kwargs)

    if lacks_scan and "input_file_" in repr((args, kwargs)).lower():
        return by_udf()
    try:
        result = getattr(scored, name)(*args, **kwargs)
    except AnalysisException as error:
        if "MISSING_ATTRIBUTES" not in str(error):
            raise
        return by_udf()
    return knowing_own_columns(result, by_udf, lacks_scan)


def _cache(
    knowing: Any, same_by_udf: Callable[[], DataFrame], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Spark refreshes a cache when its scan's path is written. The change is in place, as ``cache`` itself is."""
    knowing._jdf = same_by_udf()._jdf
    for method in (*_TAKE_COLUMNS, *_CACHE):
        delattr(knowing, method)
    return getattr(knowing, name)(*args, **kwargs)
