"""What a newcomer sees after a common mistake: one message that says what to do, under their own frames."""

import os
import re
import traceback

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import zoo_spark_serving as zs
from zoo_spark_serving.processing import Argmax


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: zs.Scorer(np.negative, method="predict_proba"), "zs.Scorer(zs.Model(model, method=...))"),
        (lambda: zs.Model("model", trust=True), "zs.Scorer(model, trust=...)"),
        (lambda: zs.Endpoint("http://localhost/v1", prompt="{x}"), "zs.Model(model, prompt=...)"),
        (lambda: zs.Scorer(np.negative).run(None, max_error_rate=0), "zs.Scorer(model, max_error_rate=...)"),
        (lambda: zs.Scorer(np.negative).transform(None, key="id"), "scorer.run(df, key=...)"),
        (
            lambda: zs.streaming.serve(1, 2, 3, dead_letter_topic="x"),
            "KafkaSink(servers, dead_letter_topic=...)",
        ),
        (lambda: zs.Scorer("timm/resnet50.a1_in1k"), "write hf://timm/resnet50.a1_in1k"),
        (lambda: zs.Endpoint("http://localhost/v1", temperature=0), "params={'temperature': ...}"),
        (lambda: zs.Model("model", max_new_tokens=9), "params={'max_new_tokens': ...}"),
        (lambda: zs.Scorer(np.negative, batchsize=8), "did you mean 'batch_size'?"),
        (lambda: zs.Scorer(np.negative).run(None, overwite=True), "did you mean 'overwrite'?"),
    ],
    ids=range(11),
)
def test_a_mistake_names_its_cure(mistake, cure):
    with pytest.raises(zs.ConfigError, match=re.escape(cure)):
        mistake()


def test_a_folder_of_versions_points_to_model_versions(tmp_path):
    zs.Scorer(torch.nn.Linear(1, 1), example=[1.0]).save(tmp_path / "v1")
    with pytest.raises(zs.ConfigError, match=r"saved models \(v1\).*ModelVersions"):
        zs.Scorer(tmp_path)


def test_a_spark_dataframe_points_to_transform(spark):
    with pytest.raises(zs.ConfigError, match=r"use scorer\.transform"):
        zs.Scorer(np.negative).predict(spark.range(1))


@pytest.mark.parametrize(("method", "options"), [("transform", {}), ("run", {"path": "out"})])
def test_a_pandas_frame_points_to_predict(method, options):
    with pytest.raises(zs.ConfigError, match=r"got a pandas DataFrame.*scorer\.predict"):
        getattr(zs.Scorer(np.negative), method)(pd.DataFrame({"x": [1]}), "x", **options)


@pytest.mark.parametrize("kind", [np.array, lambda each: list(np.array(each)), pd.Series, pd.Index])
def test_numpy_strings_are_labels(kind):
    labels = kind(["cat", "dog"])
    scorer = zs.Scorer(lambda x: x, postprocess=Argmax(labels=labels))
    assert scorer.predict([[0.1, 0.9]])["prediction"].to_pylist() == ["dog"]
    assert zs.Model("any", output_type=labels).output_type == ["cat", "dog"]


def test_a_shadow_that_needs_other_columns_is_warned_of():
    rows = pd.DataFrame({"a": [0.0, 1.0], "b": [1.0, 0.0]})
    narrow, wide = (LogisticRegression().fit(each, [0, 1]) for each in (rows[["a"]], rows))
    with pytest.warns(UserWarning, match=r"without \['b'\] it will fail on every row"):
        zs.Shadow(narrow, wide)
    assert [
        each["prediction"] for each in zs.Scorer(zs.Shadow(wide, narrow)).predict(rows)["shadow"].to_pylist()
    ] == [0, 1]


def frames_shown(error):
    return [
        line for line in "".join(traceback.format_exception(error)).splitlines() if line.startswith("  File")
    ]


def test_a_traceback_has_the_users_frames_and_one_of_ours(monkeypatch):
    def broken(x):
        raise KeyError("typo")

    def attempt():
        with pytest.raises(zs.ScoringError, match="typo") as caught:
            zs.Scorer(broken, example=[1.0]).predict([[1.0]])
        return frames_shown(caught.value)

    frames = attempt()
    assert any("in broken" in frame for frame in frames)
    assert sum(f"zoo_spark_serving{os.sep}" in frame for frame in frames) == 1
    monkeypatch.setenv("ZOO_SPARK_SERVING_TRACEBACKS", "1")
    assert len(attempt()) > len(frames) + 5


def test_a_warning_points_to_the_users_line(tmp_path):
    with pytest.warns(UserWarning, match="will need trust") as caught:
        zs.Scorer(lambda x: x, example=[1.0]).save(tmp_path)
    assert caught[0].filename == __file__


@pytest.mark.long
def test_a_spark_ml_model_is_sent_to_its_own_transform(spark, tmp_path):
    from pyspark.ml import PipelineModel
    from pyspark.ml.feature import Binarizer

    model = PipelineModel([Binarizer(inputCol="x", outputCol="y")])
    model.save(str(tmp_path / "model"))
    for source in model, model.stages[0], tmp_path / "model":
        with pytest.raises(zs.ConfigError, match=r"Spark ML.*its own transform\(df\)"):
            zs.Scorer(source)


@pytest.mark.long
def test_a_crashed_worker_gives_one_line_and_the_cure(spark, tmp_path):
    def crashes(x):
        return os._exit(1) if (x == 4000).any() else x

    with pytest.raises(zs.ModelError, match=r"worker died.*isolate=True") as caught:
        zs.Scorer(crashes).run(spark.range(5000), "id", path=tmp_path / "out", progress=False)
    assert "\n" not in str(caught.value) and "exited unexpectedly" in str(caught.value.__cause__)


@pytest.mark.long
def test_a_damaged_input_is_named_while_transform_plans(spark, tmp_path):
    spark.range(9).coalesce(1).write.parquet(str(tmp_path / "in"))
    df, (file,) = spark.read.parquet(str(tmp_path / "in")), tmp_path.glob("in/part-*")
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(OSError, match=f"{file.name}.*Replace the damaged file") as caught:
        zs.Scorer(np.negative).transform(df, "id")
    assert "\n" not in str(caught.value) and caught.value.__cause__ is not None


@pytest.mark.long
def test_our_error_from_a_worker_comes_without_sparks_trace(spark, tmp_path):
    scorer, df = zs.Scorer(np.negative, on_error="fail"), spark.range(9).selectExpr("nullif(id, 8) AS x")
    with pytest.raises(zs.BadRowsError, match="null") as caught:
        scorer.run(df, "x", path=tmp_path / "out", progress=False)
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 15
