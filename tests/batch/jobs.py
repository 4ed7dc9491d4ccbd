"""Rows, a model that notes which of them it scores, and the answers that it should give."""

import os
import random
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

    return zs.Scorer(
        zs.Model(model, deterministic=False), inputs=INPUTS, **options
    )  # No check adds to the log.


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
    assert take_scored(log) == [n for n in range(40) if n != 4]  # The few old ones are all checked again.
    assert outcomes(read()) == expected(range(40), bad=[4])

    with pytest.warns(UserWarning, match="30 rows of .* keep the answers of another model_version"):
        changed = night(range(10), factor=3)
    assert changed.versions == {first.model_version: 30, changed.model_version: 10} and changed.replaced == 10
    assert outcomes(read()) == expected(range(10), factor=3) + expected(range(10, 40))
    assert dict(read().groupBy("model_version").count().collect()) == changed.versions


def check_changing_table(spark, read, seed=0, **where):
    """Over three nights rows come, go and change, and so do the columns. ``read`` gives the output's rows."""
    lot, model = random.Random(seed), scorer()
    table = {n: {"id": n, "region": "ab"[n % 2], "tier": 1, "x": [n, 1.0]} for n in range(200)}
    types = {"id": "long", "region": "string", "tier": "smallint", "x": "array<float>", "note": "string"}

    def night(**options):
        names = list(next(iter(table.values())))
        rows = [
            [[*map(float, row[name])] if name == "x" else row[name] for name in names]
            for row in table.values()
        ]
        df = spark.createDataFrame(rows, ", ".join(f"{name} {types[name]}" for name in names))
        return model.run(df, "x", key="id", **where, **options)

    def check(rows):
        answer = lambda x: x[0] * 2 + x[1] if len(x) == 2 else None  # noqa: E731
        got = read().drop("error", "model_version", "input_hash").orderBy("id").collect()
        assert [row.asDict() for row in got] == [
            row | {"prediction": answer(row["x"])} for _, row in sorted(rows.items())
        ]

    assert night().new == 200

    changed, broken, moved, promoted, *gone = lot.sample(sorted(table), 7)
    table[changed]["x"], table[broken]["x"] = [5.0, 5.0], [1.0]
    table[moved]["region"], table[promoted]["tier"] = "c", 2
    table[200] = table[promoted] | {"id": 200}
    for id in gone:
        del table[id]
    second = night(delete_missing=True)
    counts = second.rows, second.failed, second.new, second.changed, second.updated, second.deleted
    assert counts == (3, 1, 1, 2, 2, 3) and second.versions == {second.model_version: 198}
    check(table)

    table[broken]["x"], absent = [2.0, 2.0], table.pop(moved)
    for id, row in table.items():
        row["note"] = f"n{id}"
    third = night()
    assert (third.rows, third.changed, third.updated, third.deleted) == (1, 1, 196, 0)
    check(table | {moved: absent | {"note": None}})
