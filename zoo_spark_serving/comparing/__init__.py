"""``zs.compare``, which runs two models over the same rows.

``job.py`` scores the rows with both. On the workers, ``facts.py`` turns each pair of answers into a few numbers and
labels, which Spark keeps on its executors' disks. ``summary.py`` and ``evaluation.py`` then aggregate those.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..core.tracebacks import with_short_tracebacks
from ..core.errors import ConfigError, concerning

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from ..reports.comparison import Comparison
    from ..scorer import Input


@with_short_tracebacks
def compare(
    old: Any, new: Any, df: DataFrame, input: Input | None = None, *, labels: str | None = None
) -> Comparison:
    """Score a batch DataFrame with two models in one pass, and return a ``zs.Comparison``.

    Args:
        old, new: Each is a Scorer, or anything that ``Scorer`` takes. Its ``max_error_rate`` does not apply.
        df: A batch DataFrame.
        input: As for ``Scorer.transform``. Without it, each model takes the columns that it names.
        labels: The column of true answers. With it, the result has each model's metrics.

    Raises:
        ConfigError: The two models' answers cannot be compared with each other, or with the labels.
    """
    from ..batch.rows import InputRows
    from ..scorer import Scorer, planner_of
    from .job import compare_rows

    if not hasattr(df, "isStreaming"):
        raise ConfigError(f"compare takes a Spark DataFrame, got {type(df).__name__}")
    if df.isStreaming:
        raise ConfigError("compare takes a batch DataFrame, got a stream; zs.Shadow runs two models on one")
    if not isinstance(labels, str | None):
        raise ConfigError(f"labels must be the name of a column, got {type(labels).__name__}")
    planners = []
    for name, model in (("old", old), ("new", new)):
        with concerning(f"the {name} model"):
            planners.append(planner_of(model if isinstance(model, Scorer) else Scorer(model)))
    return compare_rows(planners, [InputRows(df, input, None)] * 2, labels)
