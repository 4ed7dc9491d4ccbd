"""Supervised scoring in Spark's workers."""

import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from pyspark import TaskContext
from pyspark.ml import Pipeline, PipelineModel

import zoo_spark_serving as zs
from tests.cli import linear
from tests.isolation.deadly import EXIT, INPUTS, SEGFAULT, SLEEP, double, expected, outcomes, rows
from tests.isolation.test_processes import has_ended
from tests.streaming.harness import wait_for
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.spark import task
from zoo_spark_serving.spark.schema import has_arrow_udf
from zoo_spark_serving.spark.transform import transform
from zoo_spark_serving.spark.udfs import ARROW_UDF, MAP_IN_ARROW, PANDAS_UDF

pytestmark = pytest.mark.filterwarnings("ignore:.*pandas >= 3")

WAYS = {3: SEGFAULT, 150: SLEEP, 151: EXIT}


def frame(spark, count, ways):
    return spark.createDataFrame(list(enumerate(rows(count, ways))), "id long, x array<float>")


def collected(df):
    return outcomes(sorted(df.collect(), key=lambda row: row.id))


@pytest.mark.long
@pytest.mark.parametrize("way", [MAP_IN_ARROW, ARROW_UDF, PANDAS_UDF, "parquet", "sql", "stream"])
def test_every_binding_loses_the_deadly_rows_alone(spark, tmp_path, way):
    if way == ARROW_UDF and not has_arrow_udf():
        pytest.skip("arrow_udf needs Spark 4.1")
    scorer, df = zs.Scorer(double, inputs=INPUTS, timeout=0.3), frame(spark, 200, WAYS)
    if way in ("parquet", "stream"):
        df.write.parquet(folder := str(tmp_path / "in"))
    if way == "parquet":
        scored = scorer.score_parquet(spark, folder, "x", keep=["id"])
    elif way == "sql":
        scorer.register(spark, "doubled")
        scored = spark.sql("select id, s.* from (select id, doubled(x) s from {df})", df=df)
    elif way == "stream":
        writer = scorer.transform(spark.readStream.schema(df.schema).parquet(folder), "x").writeStream
        query = writer.trigger(availableNow=True).start(
            out := str(tmp_path / "out"), checkpointLocation=out + "-cp"
        )
        query.awaitTermination()
        scored = spark.read.parquet(out)
    else:
        scored = transform(planner_of(scorer), df, "x", keep=["id"], binding=way)
    assert collected(scored) == expected(200, WAYS)


def test_the_model_finds_its_broadcasts_and_its_task(spark):
    factor = spark.sparkContext.broadcast(10.0)

    def model(x):
        context = TaskContext.get()
        return x[:, 0] * factor.value + (context.partitionId() if context else 0)

    df = spark.range(0, 4, 1, 2).selectExpr("id", "array(float(id), 1f) x")
    assert collected(zs.Scorer(zs.Model(model, deterministic=False), isolate=True).transform(df, "x")) == [
        0,
        10,
        21,
        31,
    ]


def test_one_process_serves_every_task_and_survives_their_workers(spark, monkeypatch):
    monkeypatch.setattr(task, "SHARED_DEVICES", ("cpu",))
    scorer = zs.Scorer(zs.Model(lambda x: np.full(len(x), os.getpid()), deterministic=False), inputs=INPUTS)
    scored = scorer.transform(spark.range(0, 100_000, 1, 4).selectExpr("array(float(id), 1f) x"), "x")
    (pid,) = scored.select("prediction").first()  # Spark drops the worker whose rows it did not finish
    assert [tuple(row) for row in scored.groupBy("prediction").count().collect()] == [(pid, 100_000)]
    assert "keeper" in " ".join(psutil.Process(pid).cmdline())


@pytest.mark.long
def test_a_saved_stage_keeps_its_settings(spark, tmp_path):
    scorer = zs.Scorer(linear.save(tmp_path / "linear.pt2"), timeout=2.5, isolate=True)
    stage = zs.ml.ScoringTransformer(scorer=scorer, inputCol="x")
    Pipeline(stages=[stage]).fit(frame(spark, 1, {})).save(str(tmp_path / "saved"))
    shown = repr(PipelineModel.load(str(tmp_path / "saved")).stages[0].scorer)
    assert "2.5 s" in shown and "isolate" in shown


@pytest.mark.slow
def test_the_command_gets_past_a_deadly_row_unasked_and_leaves_no_process(tmp_path):
    def model(x):
        (tmp_path / "pids" / str(os.getpid())).touch()
        if 5000 in x:
            os._exit(1)
        return x * 2

    (tmp_path / "pids").mkdir()
    with pytest.warns(UserWarning, match="trust=True"):
        zs.Scorer(model, inputs=INPUTS).save(tmp_path / "model")
    (tmp_path / "pids" / str(os.getpid())).unlink()
    lines = (json.dumps({"id": n, "x": row}) for n, row in enumerate(rows(6000, {})))
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = ["--model", "model", "--trust", "--input", "in.jsonl", "--column", "x", "--output", "out.jsonl"]
    done = subprocess.run(
        [sys.executable, "-m", "zoo_spark_serving", "score", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    files = (
        [tmp_path / "out.jsonl"]
        if (tmp_path / "out.jsonl").is_file()
        else (tmp_path / "out.jsonl").glob("part*")
    )
    scored = [{"error": None} | json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert outcomes(sorted(scored, key=lambda row: row["id"])) == expected(6000, {5000: EXIT})
    wait_for(
        lambda: all(has_ended(int(path.name)) for path in (tmp_path / "pids").iterdir()),
        "every process to end",
    )
