"""Rows, a model that notes which of them it scores, and the answers that it should give."""

import os
import time
from pathlib import Path

import pytest
from pyspark import TaskContext
from pyspark.sql import functions as F

import zoo_spark_serving as zs

INPUTS = {"x": zs.TensorSpec("float32", (2,))}


def frame(spark, ids, bad=(), partitions=2):
    """The ``bad`` rows have no input."""
    x = F.when(~F.col("id").isin([-1, *bad]), F.expr("array(float(id), 1f)"))
    rows = spark.range(ids.start, ids.stop, 1, partitions)
    return rows.select("id", F.expr("format_string('%03d', id % 3)").alias("day"), x.alias("x"))


def scorer(log=os.devnull, factor=2, seconds_each=0.0, **options):
    log = str(log)

    def model(x):
        if TaskContext.get():  # the driver's trials do not count
            time.sleep(seconds_each * len(x))
            with open(log, "a") as file:
                file.write("".join(f"{value:.0f}\n" for value in x[:, 0]))
        return x[:, 0] * factor + x[:, 1]

    return zs.Scorer(model, inputs=INPUTS, **options)


def take_scored(log):
    """The ids that were scored since the last look."""
    ids = sorted(map(int, Path(log).read_text().split())) if Path(log).exists() else []
    Path(log).write_text("")
    return ids


def outcomes(df):
    rows = df.select("id", "day", "prediction", "error.stage").collect()
    return sorted(map(tuple, rows), key=lambda row: row[0])


def expected(ids, bad=(), factor=2):
    return [(n, f"{n % 3:03}", *((None, "input") if n in bad else (n * factor + 1, None))) for n in ids]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def check_nights(spark, log, read, **where):
    """What every kind of output must do over some nights. ``read`` gives its rows."""

    def night(ids, bad=(), factor=2):
        return scorer(log, factor).run(frame(spark, ids, bad), "x", key="id", **where)

    first = night(range(30), bad=[3, 4])
    assert (first.rows, first.failed, first.skipped, first.errors[0].keys) == (30, 2, 0, (3, 4))
    assert take_scored(log) == [n for n in range(30) if n not in (3, 4)]

    more = night(range(2, 40), bad=[4])
    assert (more.rows, more.failed, more.skipped) == (12, 1, 26)
    assert take_scored(log) == [3, *range(30, 40)]
    assert outcomes(read()) == expected(range(40), bad=[4])

    with pytest.warns(UserWarning, match="30 rows of .* keep the answers of another model_version"):
        changed = night(range(10), factor=3)
    assert changed.versions == {first.model_version: 30, changed.model_version: 10} and changed.replaced == 10
    assert outcomes(read()) == expected(range(10), factor=3) + expected(range(10, 40))
    assert dict(read().groupBy("model_version").count().collect()) == changed.versions
