"""``zs.compare``, which runs two models over the same rows.

``job.py`` scores the rows with both. On the workers, ``facts.py`` turns each pair of answers into a few numbers and
labels, which Spark keeps on its executors' disks. ``summary.py`` and ``evaluation.py`` then aggregate those.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError, concerning
from ..core.tracebacks import public_call

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from ..reports.comparison import Comparison
    from ..scorer import Input


@public_call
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

    Changes:
        Any difference in a label, a whole number or a text is a change. Floats must differ by more than rounding.
        Probabilities are compared by class. Answers that cannot meet, such as embeddings of two lengths, are
        refused. To compare a bare booster with another classifier, give both ``probabilities=True``.

    Metrics:
        They equal scikit-learn's, on the rows that have a label and that both models answered.

        - Labels get ``accuracy``, ``precision``, ``recall`` and ``f1``. With more than two classes, these are macro
          averages.
        - Probabilities also get ``log_loss`` and ``roc_auc``.
        - Floats get ``mae``, ``rmse`` and ``r2``. Scores for two classes get ``roc_auc``.
        - Free texts get ``accuracy``, as the share of equal texts.

        Of two classes, the positive one is 1 or true, or else the greater. Each difference has a paired 95%
        interval: a seeded bootstrap for labels, DeLong's for ``roc_auc``, and Student's for the rest. The intervals
        take the rows to be independent, and are too narrow for a class with few rows.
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
