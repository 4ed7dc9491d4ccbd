"""The sketches of docs/guides/migration.md, and the composed model in YAML of the reference."""

import json
import re

import numpy as np
import pytest
import torch
from pyspark.sql import types as T

import zoo_spark_serving as zs
from tests.composition.parts import ROWS, alone, predictions
from tests.manual import ROOT
from tests.nets import assert_close, mlp, zoo_json
from tests.test_docs import example_in
from zoo_spark_serving.composition.kind import ComposedKind

EXPECTED = alone(mlp())


def snippets(heading):
    text = (ROOT / "docs/guides/migration.md").read_text().partition(f"## {heading}")[2].partition("\n## ")[0]
    found = re.findall(r"```py\n(.*?)```", text, re.DOTALL)
    assert found
    return found


def make_predict_fn():
    model = mlp()
    return lambda batch: model(torch.from_numpy(batch)).detach().numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for name in ("models/net", "models/old", "models/new"):
        zs.Scorer(mlp(), example=ROWS[0]).save(folder / name)
    (folder / "deployment.yaml").write_text(
        "spec: {predictors: [{graph: {name: net, modelUri: models/net}}]}"
    )
    (folder / "djl/net").mkdir(parents=True)
    (folder / "djl/net/serving.properties").write_text("engine=PyTorch")
    torch.jit._serialization.save(torch.jit._script.script(mlp()), folder / "djl/net/net.pt")
    return folder


@pytest.fixture
def names(spark, folder, monkeypatch):
    def requests(write):
        return spark.createDataFrame([(n, write(row)) for n, row in enumerate(ROWS)], ["user", "body"])

    monkeypatch.chdir(folder)
    rows = [(n, row.tolist()) for n, row in enumerate(ROWS)]
    return {
        "zs": zs,
        "df": spark.createDataFrame(rows, "user long, features array<float>"),
        "make_predict_fn": make_predict_fn,
        "return_type": T.ArrayType(T.FloatType()),
        "zoo_requests": requests(zoo_json),
        "seldon_requests": requests(lambda row: json.dumps({"data": {"ndarray": [row.tolist()]}})),
        "ndlist_requests": requests(lambda row: zs.encode({"x": row}, "ndlist")),
    }


def run_after(heading, names, folder):
    for code in snippets(heading):
        exec(code.replace('"pipeline"', repr(str(folder / "pipeline"))), names)  # The JVM has its own folder.
        scored = sorted(names["scored"].select("user", "prediction").collect())
        assert_close(np.reshape([row.prediction for row in scored], EXPECTED.shape), EXPECTED)


@pytest.mark.long
@pytest.mark.parametrize(
    "heading", ["From `predict", "From Analytics", "From Seldon", "From DJL", "In a Spark ML"]
)
def test_moving_over(heading, names, folder):
    run_after(heading, names, folder)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_moving_over_from_mlflow(names, folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    flavour = pytest.importorskip("mlflow.pytorch")
    flavour.save_model(mlp(), folder / "mlflow", serialization_format="pickle", pip_requirements=[])
    run_after("From MLflow", names | {"uri": "mlflow"}, folder)


@pytest.mark.long
def test_a_split_in_yaml(folder):
    (folder / "split.yaml").write_text(example_in(ComposedKind))
    table = zs.Scorer(folder / "split.yaml").predict({"x": np.tile(ROWS[0], (200, 1)), "user": range(200)})
    softmax = np.exp(EXPECTED[0]) / np.exp(EXPECTED[0]).sum()
    for name, expected in ("old", EXPECTED[0]), ("new", softmax):
        assert_close(predictions(table)[table["model_version"].to_pylist().index(name)], expected)
