"""Table models beside a hand-written pandas UDF and MLflow's: ``python -m benchmarks.table_models [WORK ...]``."""

from __future__ import annotations

import functools
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import functions as F

import zoo_spark_serving as zs

from .datasets import FILES
from .harness import ARTIFACTS, race, report, session

ROWS, ROUNDS = 600_000, 3
NUMBERS = [f"n{number}" for number in range(24)]
WORDS = [f"w{number}" for number in range(6)]


def table(rows: int, seed: int) -> pd.DataFrame:
    """One number in twenty is missing."""
    random = np.random.default_rng(seed)
    numbers = np.where(random.random((rows, 24)) < 0.05, np.nan, random.standard_normal((rows, 24)))
    words = {name: random.choice([f"{name}-{value}" for value in range(12)], rows) for name in WORDS}
    return pd.DataFrame(numbers, columns=NUMBERS).assign(**words)


def files() -> str:
    folder = ARTIFACTS / f"table-{ROWS}"
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number, ids in enumerate(np.array_split(np.arange(ROWS), FILES)):
            rows = pa.Table.from_pandas(table(len(ids), number).assign(id=ids))
            pq.write_table(rows, folder / f"part-{number}.parquet", use_dictionary=WORDS)
        (folder / "_SUCCESS").touch()
    return str(folder)


def fitted(model: Any, columns: list[str]) -> Any:
    known = table(20_000, seed=99)
    return model.fit(known[columns], known[NUMBERS].sum(axis=1) + (known.w0 == "w0-1") > 0)


def trees() -> Any:
    import xgboost

    return fitted(xgboost.XGBClassifier(n_estimators=100, n_jobs=1), NUMBERS)


def one_hot() -> Any:
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    columns = make_column_transformer((SimpleImputer(), NUMBERS), (OneHotEncoder(), WORDS))
    return fitted(make_pipeline(columns, LogisticRegression()), NUMBERS + WORDS)


def by_hand(spark: Any, model: Any) -> Any:
    """Broadcast once, on the iterator form of the UDF, with one call for each Arrow batch.

    It returns only the second probability, which spares it a Python object for each row.
    """
    shipped = spark.sparkContext.broadcast(model)

    def predict(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
        for batch in batches:
            yield pd.Series(shipped.value.predict_proba(batch)[:, 1], dtype=float)

    return F.pandas_udf(predict, "double")


def by_mlflow(spark: Any, model: Any, name: str) -> Any:
    import mlflow

    shutil.rmtree(folder := ARTIFACTS / f"mlflow-{name}", ignore_errors=True)
    options = {"serialization_format": "cloudpickle", "pip_requirements": []}
    mlflow.sklearn.save_model(model, folder, pyfunc_predict_fn="predict_proba", **options)
    return mlflow.pyfunc.spark_udf(spark, str(folder), "array<double>", env_manager="local")


def compare(spark: Any, name: str, model: Any) -> list[dict[str, Any]]:
    path, scorer = files(), zs.Scorer(zs.Model(model, method="predict_proba"))

    def scored_by(udf: Any) -> Any:
        columns = F.struct(*model.feature_names_in_)
        return spark.read.parquet(path).select("id", udf(columns).alias("prediction"))

    def with_both(scored: Any) -> Any:
        return scored.withColumn("prediction", F.array(1 - scored.prediction, scored.prediction))

    own = functools.cache(lambda: by_hand(spark, model))
    theirs = functools.cache(lambda: by_mlflow(spark, model, name))
    frames = {
        "pandas UDF": lambda: with_both(scored_by(own())),
        "MLflow's spark_udf": lambda: scored_by(theirs()),
        "transform": lambda: scorer.transform(spark.read.parquet(path)).select("id", "prediction"),
        "transform, keep": lambda: scorer.transform(spark.read.parquet(path), keep=["id"]),
    }
    rows = race(spark, name, ROWS, frames, ROUNDS)
    faster_peer = max(row["rows/s"] for row in rows[:2])
    return [{**row, "ratio": round(row["rows/s"] / faster_peer, 2)} for row in rows]


WORK = {"xgboost": trees, "one-hot": one_hot}


def main(names: list[str]) -> None:
    for name in names or WORK:
        with session() as spark:
            report(f"table-{name}", compare(spark, name, WORK[name]()))


if __name__ == "__main__":
    main(sys.argv[1:])
