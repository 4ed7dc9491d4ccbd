import collections
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, convnet, eager, encoded, mlp, picture, predictions, scripted
from zoo_spark_serving import processing as p
from zoo_spark_serving.core.tensors import SparseTensor
from zoo_spark_serving.models import saved as folder_module
from zoo_spark_serving.models.saved import read_samples, write_samples

pytestmark = pytest.mark.filterwarnings("error:.*will need trust")
SEQUENCE = {"x": zs.TensorSpec("float32", (None,))}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("folders") / "model"
    zs.Scorer(mlp(), example=ROWS[0], postprocess=p.Argmax(["a", "b", "ç"])).save(path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def edit(folder, **changes):
    path = folder / "zoo-model.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def version(folder):
    return zs.Scorer(folder).predict(ROWS[:1])["model_version"][0].as_py()


def test_a_module_comes_back_without_trust(saved):
    expected = ["abç"[index] for index in eager(mlp(), ROWS).argmax(1)]
    assert predictions(zs.Scorer(saved), ROWS.tolist()) == expected
    assert predictions(zs.Scorer(saved), ROWS[:1]) == expected[:1]
    assert sorted(os.listdir(saved)) == ["samples.json", "weights", "zoo-model.json"]


def test_the_version_follows_the_content_unless_it_has_a_name(original, saved, tmp_path):
    assert version(saved) == version(original)
    zs.Scorer(saved, postprocess=p.Softmax()).save(tmp_path / "other")
    assert version(tmp_path / "other") != version(saved)
    edit(saved, version="spring")
    zs.Scorer(saved).save(tmp_path / "again")
    assert version(saved) == version(tmp_path / "again") == "spring"


@pytest.mark.long
@pytest.mark.parametrize("resize", [[], [p.Resize(6)], [p.Resize(8), p.CenterCrop(6)]])
def test_images_of_any_size(resize, tmp_path):
    if not resize and torch.__version__.startswith("2.9."):
        pytest.skip("this torch's graph refuses an image of one pixel, so the module is pickled")
    scorer = zs.Scorer(convnet(), preprocess=[*resize, p.Normalize(0.5, 0.2)])
    scorer.save(tmp_path)
    images = [encoded(picture(*size)) for size in [(1, 1), (9, 30), (41, 2), (12, 12)]]
    np.testing.assert_allclose(
        predictions(zs.Scorer(tmp_path), images), predictions(scorer, images), atol=1e-6
    )


def test_named_inputs_free_axes_and_named_tuples(tmp_path):
    result = collections.namedtuple("result", "total ids")

    class Bag(torch.nn.Module):
        def forward(self, ids, Weight):
            return result(ids.sum(1) * Weight, ids + 1)

    inputs = {"Weight": zs.TensorSpec("float32"), "ids": zs.TensorSpec("int64", (None,))}
    zs.Scorer(Bag(), inputs=inputs).save(tmp_path)
    got = predictions(zs.Scorer(tmp_path), [{"ids": [5], "Weight": 2}, {"Weight": 1, "ids": [1, 2, 3]}])
    assert got == [{"total": 10, "ids": [6]}, {"total": 6, "ids": [2, 3, 4]}]


class ByValue(torch.nn.Module):
    def forward(self, x):
        return x.sum(1) if x.abs().max() < 1000 else -x.sum(1)


class ByLength(torch.nn.Module):
    def forward(self, x):
        return x.sum(1) if x.shape[1] < 200 else -x.sum(1)


class ByLeftover(torch.nn.Module):
    def forward(self, x):
        return -x.sum(1) if torch.compiler.is_compiling() else x.sum(1) * (1 - 2 * (x.shape[1] > 200))


@pytest.mark.parametrize("module", [ByValue(), ByLength(), ByLeftover()], ids=lambda m: type(m).__name__)
def test_a_module_that_no_graph_reproduces_is_pickled(module, tmp_path):
    with pytest.warns(UserWarning, match="will need trust=True.*could not be exported"):
        zs.Scorer(module, inputs=SEQUENCE).save(tmp_path)
    with pytest.raises(zs.ConfigError, match=r"model\.pkl is a pickle.*trust=True"):
        zs.Scorer(tmp_path)
    assert predictions(zs.Scorer(tmp_path, trust=True), [[1, 2], [2000] * 300]) == [3, -600000]


def test_own_functions_need_trust_but_not_their_module(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("FACTOR = 3\ndef scale(x):\n    return x * FACTOR\n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import scale

    with pytest.warns(UserWarning, match="postprocess scale is Python code"):
        zs.Scorer(scale, inputs=SEQUENCE, postprocess=[scale, p.TopK(1)]).save(tmp_path / "m")
    (tmp_path / "only_here.py").unlink()
    code = (
        "import sys, zoo_spark_serving as zs;"
        "print(zs.Scorer(sys.argv[1], trust=True).predict([[1, 2]])[0][0].as_py())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "m"], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "[{'label': 1, 'score': 18.0}]"


def test_torchscript_and_the_format_are_kept(tmp_path):
    zs.Scorer(scripted(mlp()), inputs={"x": zs.TensorSpec("float32", (4,))}, format="raw").save(tmp_path)
    got = predictions(zs.Scorer(tmp_path), [row.tobytes() for row in ROWS])
    np.testing.assert_allclose(got, eager(mlp(), ROWS), atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "weights/model.pt2").unlink(), r"model\.pt2 is missing"),
        (lambda f: os.truncate(f / "weights/model.pt2", 500), r"model\.pt2 differs"),
        (lambda f: os.truncate(f / "zoo-model.json", 50), "not whole JSON"),
        (lambda f: (f / "zoo-model.json").unlink(), r"zoo-model\.json"),
        (lambda f: edit(f, format_version=8), "format 8.*upgrade"),
        (lambda f: edit(f, model={}), "is damaged"),
        (lambda f: edit(f, model={"kind": "file", "file": "../x.pt"}), "outside its own folder"),
    ],
)
def test_a_damaged_folder_is_refused(saved, damage, message):
    damage(saved)
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(saved)


def test_nothing_is_overwritten_unasked_and_only_a_model_if_asked(saved, tmp_path):
    other, before = zs.Scorer(saved, postprocess=p.Argmax()), version(saved)
    with pytest.raises(zs.ConfigError, match="overwrite=True"):
        other.save(saved)
    for target in tmp_path, saved / "weights/model.pt2":
        with pytest.raises(zs.ConfigError, match="not a saved model"):
            other.save(target, overwrite=True)
    assert version(saved) == before
    other.save(saved, overwrite=True)
    assert predictions(zs.Scorer(saved), ROWS) == eager(mlp(), ROWS).argmax(1).tolist()
    assert os.listdir(tmp_path) == ["copy"]


def test_a_failed_save_leaves_the_old_model(saved, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    before = version(saved)
    monkeypatch.setattr(folder_module, "write_manifest", full_disk)
    with pytest.raises(zs.ConfigError, match="No space left"):
        zs.Scorer(saved, postprocess=p.Argmax()).save(saved, overwrite=True)
    assert version(saved) == before and os.listdir(saved.parent) == ["copy"]


def test_samples_of_every_kind_come_back(tmp_path):
    sample = {
        "half": np.array([np.nan, 1], np.float16),
        "id": np.array(2**63 - 1),
        "text": np.array("é\0", object),
        "bytes": np.array([b"\xff\0"], object),
    }
    sparse = SparseTensor.from_dense(np.eye(2))
    (back,) = read_samples(tmp_path, write_samples(tmp_path, [{**sample, "sparse": sparse}]))
    np.testing.assert_array_equal(back.pop("sparse").to_dense(), np.eye(2))
    assert repr(back) == repr(sample)


def test_code_that_treats_one_row_apart_is_exported_and_padded(tmp_path):
    class Squeezing(torch.nn.Module):
        def forward(self, x):
            return x.sum(1, keepdim=True).squeeze()

    zs.Scorer(Squeezing(), inputs=SEQUENCE).save(tmp_path)
    assert predictions(zs.Scorer(tmp_path), [[1, 2], [4]]) == [3, 4]
