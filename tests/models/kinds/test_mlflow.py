"""MLflow's own loader is the judge."""

import os

import numpy as np
import pandas as pd
import pytest

import zoo_spark_serving as zs
from tests.nets import assert_close, messages, mlp, plain
from zoo_spark_serving.models import pickling

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
QUICK = {"pip_requirements": []}  # Working them out takes another process.


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.chdir(tmp_path)


def test_a_pickled_module_by_run_and_by_registered_version(store):
    with mlflow.start_run() as run:
        signature = mlflow.models.infer_signature(ROWS)
        options = {"serialization_format": "pickle", "signature": signature, "registered_model_name": "net"}
        mlflow.pytorch.log_model(mlp(), name="model", **options, **QUICK)
    with pytest.raises(zs.ConfigError, match=r"pickled module.*trust=True"):
        zs.Scorer("models:/net/1")
    for uri in (f"runs:/{run.info.run_id}/model", "models:/net/1"):
        table = zs.Scorer(uri, trust=True).predict([[1, 2], *ROWS])
        assert_close(table["prediction"].to_pylist()[1:], mlflow.pyfunc.load_model(uri).predict(ROWS))
        assert "expected shape [4], got [2]" in messages(table)[0]
    assert set(table["model_version"].to_pylist()) == {"models:/net/1"}
    mlflow.MlflowClient().set_registered_model_alias("net", "champion", "1")
    for uri in ("models:/net@champion", "models:/net/latest"):
        assert zs.Scorer(uri, trust=True).predict(ROWS)["model_version"][0].as_py() == "models:/net/1"
    with pytest.raises(zs.ConfigError, match=r"models:/other/1: MLflow could not read it"):
        zs.Scorer("models:/other/1", trust=True)


def test_an_exported_module_needs_no_trust(tmp_path):
    model = mlp()
    options = {"serialization_format": "pt2", "signature": mlflow.models.infer_signature(ROWS)}
    mlflow.pytorch.save_model(model, tmp_path / "m", input_example=ROWS, **options, **QUICK)
    assert_close(
        zs.Scorer(tmp_path / "m").predict(ROWS)["prediction"].to_pylist(), [plain(model, r) for r in ROWS]
    )


@pytest.mark.long
def test_a_pyfunc_with_columns_and_artifacts_travels_to_the_workers(spark, tmp_path):
    class Pricing(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.rate = float(np.loadtxt(context.artifacts["rate"]))

        def predict(self, context, model_input):
            price = model_input["count"] * self.rate + model_input["extras"].map(sum)
            return pd.DataFrame({"price": price, "item": model_input["item"].str.upper()})

    frame = pd.DataFrame({"item": ["a", "b"], "count": [1, 2], "extras": [[0.5], [1.0, 2.0]]})
    (tmp_path / "rate.txt").write_text("2.5")
    options = {
        "artifacts": {"rate": str(tmp_path / "rate.txt")},
        "signature": mlflow.models.infer_signature(frame),
    }
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=Pricing(), **options, **QUICK)
    expected = mlflow.pyfunc.load_model(str(tmp_path / "m")).predict(frame).to_dict("records")
    with pytest.raises(zs.ConfigError, match=r"pyfunc.*trust=True"):
        zs.Scorer(tmp_path / "m")
    scorer = zs.Scorer(tmp_path / "m", trust=True)
    (tmp_path / "m").rename(tmp_path / "gone")

    df = spark.createDataFrame(
        [([0.5], 1, "a"), ([1.0, 2.0], 2, "b"), ([], None, "c")], ["extras", "count", "item"]
    )
    *good, bad = scorer.transform(df.coalesce(1), {name: name for name in df.columns}).collect()
    assert [row.prediction.asDict() for row in good] == expected
    assert "'count'" in bad.error.message


@pytest.mark.parametrize("signed", [True, False])
def test_another_flavour_goes_through_pyfunc(tmp_path, signed):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression().fit(ROWS, [0, 1, 2] * 2)
    signature = mlflow.models.infer_signature(ROWS) if signed else False
    mlflow.sklearn.save_model(
        model, tmp_path / "m", signature=signature, serialization_format="cloudpickle", **QUICK
    )
    table = zs.Scorer(tmp_path / "m", trust=True).predict([*ROWS, [np.nan] * 4])
    assert table["prediction"].to_pylist() == [*model.predict(ROWS), None]


def test_a_step_before_a_table_model_gets_a_frame_unless_tensors_are_declared(tmp_path):
    """Earlier releases always gave such a step tensors, and stored that signature in a saved folder."""

    class Total(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input):
            return model_input["a"] + model_input["b"]

    def of_a_frame(frame):
        return frame.assign(a=frame["a"] * 10)

    def of_tensors(batch):
        assert type(batch) is dict
        return batch | {"a": batch["a"] * 10}

    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    signature = mlflow.models.infer_signature(frame)
    mlflow.pyfunc.save_model(tmp_path / "m", python_model=Total(), signature=signature, **QUICK)
    inputs = dict.fromkeys("ab", zs.TensorSpec("float64"))
    zs.Scorer(tmp_path / "m", trust=True, preprocess=of_tensors, inputs=inputs).save(tmp_path / "saved")
    for model, step in (tmp_path / "m", of_a_frame), (tmp_path / "saved", None):
        assert zs.Scorer(model, trust=True, preprocess=step).predict(frame)["prediction"].to_pylist() == [
            13,
            24,
        ]

    # A shadow, or a Scorer inside a saved function, was stored without a signature.
    for step in of_a_frame, of_tensors:
        scorer = zs.Scorer(tmp_path / "m", trust=True, preprocess=step)
        if step is of_tensors:
            del vars(scorer._as_package().recipe)["from_old_pickle"]
        assert pickling.loads(pickling.dumps(scorer, "it")).predict(frame)["prediction"].to_pylist() == [
            13,
            24,
        ]


@pytest.mark.parametrize("key", ["inputs", "instances"])
def test_params_beside_tensors_are_the_rows_error(key):
    requests = [f'{{"{key}": [[1.0, 2.0]], "params": {params}}}' for params in ("{}", '{"scale": 10}')]
    fine, refused = messages(zs.Scorer(lambda x: x.sum(axis=1)).predict(requests))
    assert fine is None and "zs.Model(..., params=...)" in refused


@pytest.mark.parametrize("categories", [["a", "b", "c"], [10, 20, 30]], ids=["text", "numbers"])
def test_category_columns_under_a_signature_get_the_estimators_own_answers(categories, tmp_path):
    """MLflow's pyfunc cannot score such a model at all."""
    import lightgbm

    plain_rows = pd.DataFrame({"plan": categories * 20, "spend": np.arange(60.0)})
    rows = plain_rows.astype({"plan": "category"})
    model = lightgbm.LGBMRegressor(min_child_samples=2, verbose=-1).fit(
        rows, rows.plan.cat.codes + rows.spend
    )
    signature = mlflow.models.infer_signature(plain_rows)
    mlflow.sklearn.save_model(
        model, tmp_path / "m", signature=signature, serialization_format="cloudpickle", **QUICK
    )
    scored = zs.Scorer(tmp_path / "m", trust=True).predict(plain_rows[1:3].to_dict("records"))
    assert_close(scored["prediction"].to_pylist(), model.predict(rows[1:3]))
