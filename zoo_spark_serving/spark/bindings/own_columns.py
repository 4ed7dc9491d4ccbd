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

_TAKE_COLUMNS = ("select", "filter", "where", "withColumn", "withColumns", "orderBy", "sort")


def knowing_own_columns(scored: DataFrame, same_by_udf: Callable[[], DataFrame]) -> DataFrame:
    """``same_by_udf`` gives the same rows in a plan that keeps the source's columns."""
    if is_connect(scored.sparkSession):  # which resolves columns only when the query runs
        return scored
    knowing = DataFrame(scored._jdf, scored.sparkSession)
    for name in _TAKE_COLUMNS:
        setattr(knowing, name, functools.partial(_call, scored, same_by_udf, name))
    return knowing


def _call(scored: Any, same_by_udf: Callable[[], DataFrame], name: str, *args: Any, **kwargs: Any) -> Any:
    def by_udf() -> Any:
        return getattr(same_by_udf(), name)(*args, **kwargs)

    try:
        result = getattr(scored, name)(*args, **kwargs)
    except AnalysisException as error:
        if "MISSING_ATTRIBUTES" not in str(error):
            raise
        return by_udf()
    return knowing_own_columns(result, by_udf)
