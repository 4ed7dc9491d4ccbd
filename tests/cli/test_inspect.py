import json

import numpy as np
import pytest

import zoo_spark_serving as zs
from tests.models.kinds.test_djl import FACTORY, djl_folder
from tests.models.packaging import mlp, predictions, scripted
from zoo_spark_serving.cli.main import main


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", *map(str, arguments)]) == status
        shown = capsys.readouterr()
        return shown.err if status else shown.out

    return run


@pytest.fixture
def folder(tmp_path):
    inputs = {"x": zs.TensorSpec("float32", (4,))}
    zs.Scorer(scripted(mlp()), inputs=inputs, postprocess=zs.processing.Softmax()).save(tmp_path / "model")
    return tmp_path / "model"


def test_a_model_shows_an_example_that_scores(inspect, folder):
    shown = inspect(folder)
    assert all(part in shown for part in ("x: float32[4]", "Softmax()", "array<float>"))
    assert np.sum(predictions(zs.Scorer(folder), [shown.partition("(zoo-json) ")[2]])) == pytest.approx(1)


@pytest.mark.parametrize(
    "format", ["zoo-arrow", "seldon", "tf-serving", "kserve-v2", "ndlist", "npy", "json"]
)
def test_examples_in_other_formats_score_too(inspect, folder, format, tmp_path):
    inspect(folder, "--format", format, "--example", tmp_path / "example")
    assert np.shape(predictions(zs.Scorer(folder), [(tmp_path / "example").read_bytes()])) == (1, 3)
    assert format.replace("tf-serving", "zoo-json") in inspect(tmp_path / "example")  # the same envelope
    assert "exists" in inspect(folder, "--example", tmp_path / "example", status=1)


def test_an_image_model(inspect, tmp_path):
    shown = inspect(djl_folder(tmp_path, FACTORY + "resize=8"), "--example", tmp_path / "example.png")
    assert all(part in shown for part in ("uint8[?, ?, 3]", "Resize(size=(8, 8)", "TopK(k=5"))
    assert len(predictions(zs.Scorer(tmp_path), [(tmp_path / "example.png").read_bytes()])[0]) == 4


def test_a_model_without_a_signature_says_so(inspect, folder):
    assert "learnt from the first rows" in inspect(folder / "weights" / "model.pt")


def test_a_payload(inspect, tmp_path):
    sparse = {"shape": [1000, 1000], "data": [0.5], "indices": [[1, 2]]}
    (tmp_path / "p.json").write_text(json.dumps({"instances": [{"a\x1b": [[1, 2]], "s": sparse}] * 7}))
    shown = inspect(tmp_path / "p.json")
    assert r"a\x1b: int64[1, 2] = 1, 2" in shown and "[1000, 1000] sparse, 1 entries = 0.5" in shown
    assert "2 more instances" in shown


def test_every_example_payload_is_shown_or_explained(inspect, payloads):
    for entry in json.loads((payloads / "index.json").read_text()):
        path = payloads / entry["file"]
        if "error" in entry:
            assert entry["file"] in inspect(path, "--format", entry["format"], status=1)
        else:
            shown = inspect(path, "--format", entry["format"])
            assert all(f"{tensor['name'] or ''}: " in shown for tensor in entry["instances"][0]["tensors"])


def test_a_missing_target(inspect, tmp_path):
    assert "does not exist" in inspect(tmp_path / "nothing", status=1)


def test_a_model_on_another_filesystem(inspect, folder, spark):
    spark.conf.set(key := "fs.viewfs.mounttable.inspected.link./models", folder.parent.as_uri())
    assert "x: float32[4]" in inspect("viewfs://inspected/models/model")
    spark.conf.unset(key)
