"""What rows cost that a table model refuses, beside clean ones: ``python -m benchmarks.refused``."""

from __future__ import annotations

import statistics
import time
from typing import Any

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import zoo_spark_serving as zs

from .harness import report
from .table_models import NUMBERS, WORDS, table

ROWS, SHARE, ROUNDS = 3000, 0.3, 3


def checked(frame: Any) -> Any:
    if (frame["n0"] > 99).any():
        raise ValueError("n0 is out of range")
    return frame


def cpu_seconds(scorer: zs.Scorer, frame: Any, failing: int) -> float:
    def once() -> float:
        started = time.process_time()
        assert scorer.predict(frame)["prediction"].null_count == failing
        return time.process_time() - started

    once()
    return statistics.median(once() for _ in range(ROUNDS))


def main() -> None:
    clean, is_bad = table(ROWS, 0).fillna(0), np.random.default_rng(0).random(ROWS) < SHARE
    columns = make_column_transformer((StandardScaler(), NUMBERS), (OneHotEncoder(), WORDS))
    model = make_pipeline(FunctionTransformer(checked), columns, LogisticRegression()).fit(
        clean, clean.n0 > 0
    )
    spoilt = {
        "one of five unknown categories": clean.w0.mask(is_bad, [f"new-{row % 5}" for row in range(ROWS)]),
        "each another unknown category": clean.w0.mask(is_bad, [f"new-{row}" for row in range(ROWS)]),
        "a null": clean.n0.mask(is_bad),
        "a value that the user's own step refuses": clean.n0.mask(is_bad, 100),
    }
    base = cpu_seconds(zs.Scorer(model), clean, 0)
    rows = [{"30% of the rows have": "nothing wrong", "CPU seconds": round(base, 3), "ratio": 1}]
    for name, column in spoilt.items():
        seconds = cpu_seconds(zs.Scorer(model), clean.assign(**{column.name: column}), is_bad.sum())
        rows.append(
            {"30% of the rows have": name, "CPU seconds": round(seconds, 3), "ratio": round(seconds / base)}
        )
    report("refused", rows)


if __name__ == "__main__":
    main()
