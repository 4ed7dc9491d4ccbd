"""The snippets of docs/composing.md, and those of docs/migration.md that use this package."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.sql import types as T

import zoo_spark_serving as zs
from tests.composition.parts import ROWS, alone, predictions
from tests.nets import assert_close, mlp, zoo_json

DOCS = Path(__file__).parents[2] / "docs"
EXPECTED = alone(mlp())


def snippets(page, language="python", heading=None):
    text = (DOCS / page).read_text()
    text = text if heading is None else text.partition(f"## {heading}")[2].partition("\n## ")[0]
    found = re.findall(rf"(Before[^\n]*\n\n)?```{language}\n(.*?)```", text, re.DOTALL)
    assert found
    return [code for before, code in found if not before]


def make_predict_fn():
    model = mlp()
    return lambda batch: model(torch.from_numpy(batch)).detach().numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for name in ("models/net", "models/old", "models/new", "tenants/acme"):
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
    rows = [(n, "acme", row.tolist()) for n, row in enumerate(ROWS)]
    return {
        "zs": zs,
        "df": spark.createDataFrame(rows, "user long, tenant string, features array<float>"),
        "old_model": mlp(),
        "new_model": mlp(seed=1),
        "make_predict_fn": make_predict_fn,
        "return_type": T.ArrayType(T.FloatType()),
        "zoo_requests": requests(zoo_json),
        "seldon_requests": requests(lambda row: json.dumps({"data": {"ndarray": [row.tolist()]}})),
        "ndlist_requests": requests(lambda row: zs.encode({"x": row}, "ndlist")),
    }


def run_after(heading, names, folder):
    for code in snippets("migration.md", heading=heading):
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
def test_composing(names, folder, capsys):
    for code, shown in zip(
        snippets("composing.md")[1:], ("|          old|", " NULL|         acme|", "NULL|"), strict=True
    ):
        exec(code, names)
        assert shown in capsys.readouterr().out
    (folder / "split.yaml").write_text(snippets("composing.md", "yaml")[0])
    table = zs.Scorer("split.yaml").predict({"x": np.tile(ROWS[0], (200, 1)), "user": range(200)})
    both = (EXPECTED[0] + np.exp(EXPECTED[0]) / np.exp(EXPECTED[0]).sum()) / 2
    assert_close(predictions(table)[table["model_version"].to_pylist().index("both")], both)
