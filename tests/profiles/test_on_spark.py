"""Drift in batch jobs and streams."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import zoo_spark_serving as zs
from tests.profiles.plain import exact_psi
from tests.streaming.test_tables import free_port, get
from zoo_spark_serving.batch.profiling import PROFILE_SETTING, Collector
from zoo_spark_serving.cli.main import main
from zoo_spark_serving.profiles.sketches import Sketches
from zoo_spark_serving.spark.session import spark_settings
from zoo_spark_serving.streaming import FileSource, ParquetSink
from zoo_spark_serving.streaming.serving import StreamJob

pytestmark = pytest.mark.long


def people(rows=2000, seed=0, older=0.0):
    lot = np.random.default_rng(seed)
    age, plan = lot.normal(40 + older, 10, rows), lot.choice(["basic", "plus"], rows)
    return pd.DataFrame({"id": np.arange(rows), "age": age, "spend": lot.random(rows), "plan": plan})


@pytest.fixture(scope="module")
def pipeline():
    known = people().drop(columns="id")
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["plan"]), remainder="passthrough"
    )
    return make_pipeline(columns, LogisticRegression()).fit(known, known.age + 30 * known.spend > 55)


@pytest.fixture
def run(spark, pipeline, tmp_path):
    scorer = zs.Scorer(zs.Model(pipeline, method="predict_proba"))

    def run(frame, **options):
        return scorer.run(
            spark.createDataFrame(frame), **{"path": tmp_path / "out", "progress": False} | options
        )

    return run


def test_a_drifted_night_is_held_back(spark, run, pipeline, tmp_path):
    first, shifted = people(), people(seed=1, older=8)
    assert run(first, max_drift=0.25).drift == {}
    shifted.loc[:99, "plan"] = "Basic "
    with pytest.raises(
        zs.BadRowsError, match=r"drifted from the last run.*nothing was published.*age 0\."
    ) as raised:
        run(shifted, overwrite=True, max_drift=0.25)
    report, scores = raised.value.report, [pipeline.predict_proba(each)[:, 1] for each in (first, shifted)]
    exact = {name: exact_psi(first[name], shifted[name]) for name in ("age", "spend")}
    assert {name: report.drift[name] for name in exact} == pytest.approx(exact, rel=0.1, abs=0.01)
    assert report.drift["prediction"] == pytest.approx(exact_psi(*scores), rel=0.1)
    assert {each.column for each in report.drifted} == {"age", "plan", "prediction"}
    assert report.unknown_categories == (("plan", "Basic ", 100, "basic"),) and "close to 'basic'" in repr(
        report
    )
    assert spark.read.parquet(str(tmp_path / "out")).orderBy("id").toPandas().age.equals(first.age)
    # The refused run is not the baseline, and neither is one of a few rows.
    assert run(shifted[:5], overwrite=True, max_drift=0.25).drift == {}
    report = run(shifted, overwrite=True, max_drift={"spend": 0.1})
    assert report.drift["age"] > 0.4 and [each.rows for each in report.history] == [2000, 5]


def test_a_keyed_run_profiles_its_whole_input(run, pipeline):
    rows = people(1000)
    run(rows, key="id")
    rows.loc[:29, "age"] += 50
    report = run(rows := rows[:-10], key="id", max_drift=0.05)
    assert report.rows == 30 and 0 < max(report.drift.values()) < 0.05
    assert {each.count for each in report.profile.features} == {990}
    median = np.median(pipeline.predict_proba(rows)[:, 1])
    assert report.as_past().median == pytest.approx(median, abs=0.05)


def test_a_new_version_says_how_far_it_has_moved_the_answers(spark, tmp_path):
    def night(model, first):
        rows = spark.range(10).selectExpr("id", f"if(id = 0, {first}d, id) x")
        return zs.Scorer(model).run(rows, "x", path=tmp_path / "out", key="id", progress=False)

    assert night(lambda x: x, 0).moved is None
    report = night(lambda x: np.where(x > 6, 2 * x, x), 99)
    assert vars(report.moved) == {"rows": 9, "changed": 3, "mean": pytest.approx(24 / 9), "largest": 9}
    assert "3 of 9 answers changed" in repr(report)


def test_baselines_of_rows_and_of_a_saved_report(spark, run, tmp_path):
    shifted = people(500, seed=1, older=10)
    report = run(shifted, baseline=spark.createDataFrame(people()))
    assert set(report.drift) == {"age", "spend", "plan", "prediction"} and report.drift["prediction"] > 0.25
    (tmp_path / "report.json").write_text(json.dumps(report.to_dict()))
    again = run(shifted, path=tmp_path / "again", baseline=tmp_path / "report.json", max_drift=0.01)
    assert max(again.drift.values()) < 0.01
    # A baseline's own predictions are used where it has them.
    earlier = spark.read.parquet(str(tmp_path / "out")).selectExpr(
        "age", "spend", "plan", "array(1d, 0d) prediction"
    )
    assert [each.column for each in run(shifted, path=tmp_path / "third", baseline=earlier).drifted] == [
        "prediction"
    ]


def test_what_cannot_be_judged_is_refused(spark, run, tmp_path):
    (tmp_path / "old.json").write_text('{"version": 1, "rows": 3}')
    for options, message in [
        ({"max_drift": "high"}, "max_drift must be a PSI"),
        ({"baseline": people()}, "got a DataFrame"),
        ({"baseline": tmp_path / "old.json"}, "has a profile"),
        ({"baseline": tmp_path / "none.json"}, "cannot read"),
        ({"max_drift": {"agee": 0.1}}, "no column 'agee'.*'age'"),
    ]:
        with pytest.raises(zs.ConfigError, match=message):
            run(people(50), **options)
    with spark_settings(spark, {PROFILE_SETTING: "false"}):
        with pytest.raises(zs.ConfigError, match="need a profile"):
            run(people(50), max_drift=0.1)
        assert run(people(50)).profile is None and not (tmp_path / "out" / "_profile.json").exists()
    (tmp_path / "out" / "_profile.json").write_text("{")
    with pytest.raises(zs.ConfigError, match="damaged"):
        run(people(50), overwrite=True, max_drift=0.1)
    assert run(people(50), overwrite=True).drift == {}


def test_a_vector_is_named_by_its_columns_also_in_a_sandbox(spark, tmp_path):
    scorer = zs.Scorer(lambda x: x[:, 0] - x[:, 1], example=pd.Series({"a": 1.0, "b": 1.0}), isolate=True)
    rows = spark.range(100).selectExpr("1000d + id b", "if(id = 0, null, id / 100) a")
    report = scorer.run(rows, ["b", "a"], path=tmp_path / "out", progress=False)
    found = {each.column: (each.count, each.values[0]) for each in report.profile.features}
    assert found == {"a": (99, 0.01), "b": (99, 1001), "prediction": (99, pytest.approx(-1098.01))}


def test_a_task_that_runs_twice_counts_once(spark):
    collector, sketches = Collector(spark), Sketches()
    sketches.add(7, [])
    collector.extend([((stage, partition), sketches.to_json()) for stage in (1, 2) for partition in (0, 1)])
    assert collector.take().rows == 14


@pytest.mark.slow
def test_the_command_on_csv_files(spark, pipeline, tmp_path, capsys):
    import joblib

    joblib.dump(pipeline, tmp_path / "model.joblib")
    names = {"model": "model.joblib", "input": "in.csv", "output": "out.csv", "report": "report.json"}
    flags = [
        "score",
        "--trust",
        "--overwrite",
        *(f"--{flag}={tmp_path / name}" for flag, name in names.items()),
    ]
    people(300).to_csv(tmp_path / "in.csv", index=False)
    assert main(flags) == 0
    people(300, older=20).to_csv(tmp_path / "in.csv", index=False)
    assert main([*flags, "--max-drift", "age=0.25,spend=0.25"]) == 1
    assert "1 column has drifted" in capsys.readouterr().err
    assert json.loads((tmp_path / "report.json").read_text())["drifted"] == ["age"]


def test_a_streams_gauges(spark, run, pipeline, tmp_path):
    baseline, shifted, port = run(people()), people(1500, seed=2, older=8), free_port()
    shifted.loc[:149, "plan"] = "gold"
    (tmp_path / "in").mkdir()
    shifted.to_json(tmp_path / "in" / "events.jsonl", orient="records", lines=True)
    route = FileSource(tmp_path / "in"), ParquetSink(tmp_path / "streamed")
    job = StreamJob(*route, tmp_path / "state", until_caught_up=True, metrics=port, baseline=baseline)
    with contextlib.closing(job):
        job.start(zs.Model(pipeline, method="predict_proba"), spark).awaitTermination()
        lines = get(f"http://127.0.0.1:{port}/metrics")[1].splitlines()
    shown = {name: float(value) for name, value in (each.split() for each in lines if "{column=" in each)}
    assert shown['zoo_spark_serving_drift{column="age"}'] == pytest.approx(
        exact_psi(people().age, shifted.age), rel=0.1
    )
    assert (
        shown['zoo_spark_serving_drift{column="spend"}']
        < 0.05
        < shown['zoo_spark_serving_drift{column="prediction"}']
    )
    assert shown['zoo_spark_serving_unknown_categories{column="plan"}'] == 0.1
