"""Folders that each stack saved, opened by whichever stack runs this."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from packaging.version import Version

import zoo_spark_serving as zs
from tests.released.test_stored import approximately
from tests.stacks.freeze import SAVED
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models import libraries
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.models.libraries import installed
from zoo_spark_serving.models.pickling import Pickled
from zoo_spark_serving.scoring.shipped import ShippedModel

FOLDERS = sorted(path.parent for path in SAVED.glob("*/*/zoo-model.json"))


def written_with(folder):
    return json.loads((folder / "zoo-model.json").read_text())["written_with"]["libraries"]


def assert_answers_as_stored(folder):
    stored = json.loads((folder.parent / "answers.json").read_text())[folder.name]
    got = zs.Scorer(folder).predict(stored["rows"])["prediction"].to_pylist()
    assert got == approximately(stored["answers"])


@pytest.mark.long
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_folder_gives_the_same_answers_or_names_the_newer_version_that_it_needs(folder):
    newer = [v for name, v in written_with(folder).items() if Version(v) > Version(installed(name) or v)]
    try:
        assert_answers_as_stored(folder)
    except zs.ConfigError as error:
        assert any(version in str(error) for version in newer), error


@pytest.mark.parametrize("stack", ["databricks-16.4", "databricks-17.3"])
def test_old_archives_do_not_rest_on_torchs_old_loader(stack, monkeypatch):
    if Version(written_with(SAVED / stack / "module")["torch"]) > Version(installed("torch")):
        pytest.skip("this torch is older still")
    monkeypatch.delattr(torch.export, "load")
    assert_answers_as_stored(SAVED / stack / "module")


def test_a_folder_records_the_libraries_that_its_model_needs(tmp_path):
    from sklearn.linear_model import Ridge

    zs.Scorer(torch.nn.Linear(1, 1), example=[1.0]).save(tmp_path / "torch")
    with pytest.warns(UserWarning, match="trust"):
        zs.Scorer(Ridge().fit([[0], [1]], [0, 1])).save(tmp_path / "ridge")
    assert written_with(tmp_path / "torch")["torch"] == torch.__version__.partition("+")[0]
    assert "sklearn" in written_with(tmp_path / "ridge") and "torch" not in written_with(tmp_path / "ridge")


def test_a_pickle_from_other_versions_gets_a_warning_and_a_failure_names_them(tmp_path, caplog):
    with pytest.warns(UserWarning, match="trust"):
        zs.Scorer(lambda x: x, example=1.0).save(tmp_path)
    manifest = json.loads((file := tmp_path / "zoo-model.json").read_text())
    manifest["written_with"]["libraries"] = {"sklearn": "9.1"}
    file.write_text(json.dumps(manifest))
    said = f"saved with scikit-learn 9.1, but this Python has {installed('sklearn')}"
    zs.Scorer(tmp_path, trust=True)
    assert said in caplog.text
    file.write_text(json.dumps(manifest | {"model": {"kind": "of tomorrow"}}))
    with pytest.raises(zs.ConfigError, match=said):
        zs.Scorer(tmp_path, trust=True)


@pytest.mark.parametrize("suffix", [".ubj", ".json"])
def test_an_xgboost_that_would_misread_a_file_refuses_it(suffix, tmp_path, monkeypatch):
    xgboost = pytest.importorskip("xgboost", "3.1")
    later = xgboost.Booster(model_file=SAVED / "databricks-18/xgboost/weights/model.ubj")
    later.save_model(path := tmp_path / f"model{suffix}")
    monkeypatch.setattr(libraries, "installed", lambda name: "3.0.0")
    with pytest.raises(zs.ConfigError, match=r"xgboost 3\.0\.0 would load it with wrong answers"):
        zs.Scorer(path)
    assert_answers_as_stored(SAVED / "databricks-17.3/xgboost")


def save_with_joblib(model, path):
    pytest.importorskip("joblib").dump(model, path := path.with_suffix(".joblib.gz"))
    return path


def save_with_skops(model, path):
    pytest.importorskip("skops.io").dump(model, path := path.with_suffix(".skops"))
    return path


def save_with_mlflow(model, path):
    pytest.importorskip("mlflow.xgboost").save_model(model, path, pip_requirements=[])
    return path


def save_inside_a_pyfunc(model, path):
    pyfunc = pytest.importorskip("mlflow.pyfunc")

    class Wrapper(pyfunc.PythonModel):
        def predict(self, context, model_input):
            return model.predict(model_input)

    pyfunc.save_model(path, python_model=Wrapper(), pip_requirements=[])
    return path


@pytest.mark.parametrize("save", [save_with_joblib, save_with_skops, save_with_mlflow, save_inside_a_pyfunc])
def test_such_an_xgboost_refuses_a_model_inside_another_file(save, tmp_path, monkeypatch):
    xgboost = pytest.importorskip("xgboost", "3.1")
    rows, methods = np.random.default_rng(0).normal(size=(20, 3)), dict(vars(xgboost.Booster))
    path = save(xgboost.XGBRegressor(n_estimators=2).fit(rows, rows[:, 0] + 100), tmp_path / "model")
    monkeypatch.setattr(libraries, "installed", lambda name: "3.0.0")
    with pytest.raises(zs.ScoringError, match=r"xgboost 3\.0\.0 would load it with wrong answers"):
        zs.Scorer(path, trust=True).predict(rows)
    assert all(vars(xgboost.Booster)[name] is method for name, method in methods.items())


def test_a_worker_with_such_an_xgboost_fails_the_job(monkeypatch):
    pytest.importorskip("xgboost", "3.1")
    recipe = opener().open(SAVED / "databricks-18/xgboost").recipe
    cargo = ShippedModel.pack(recipe, Pickled(recipe, "the model"), None)
    monkeypatch.setattr(libraries, "installed", lambda name: "3.0.0")
    with pytest.raises(zs.ModelError, match="wrong answers"):
        cargo.load(Placement())


def test_a_bare_file_from_a_later_torch_names_it(tmp_path):
    shutil.copy(SAVED / "databricks-16.4/module/weights/model.pt2", old := tmp_path / "old.zip")
    with zipfile.ZipFile(old) as source, zipfile.ZipFile(tmp_path / "model.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("program.json"):
                changes = {"schema_version": {"major": 99, "minor": 0}, "torch_version": "9.1.0+cu200"}
                content = json.dumps(json.loads(content) | changes)
            target.writestr(name, content)
    with pytest.raises(zs.ConfigError, match=r"it needs torch 9\.1\.0, which wrote it"):
        zs.Scorer(tmp_path / "model.pt2")
