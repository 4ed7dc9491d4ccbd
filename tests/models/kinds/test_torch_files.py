import io
import json
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, convnet, eager, mlp, predictions, scripted
from zoo_spark_serving.scorer import planner_of

EXAMPLE = (torch.ones(3, 4),)


def exported(batch=None):
    return torch.export.export(mlp(), EXAMPLE, dynamic_shapes=({0: batch},) if batch else None)


@pytest.fixture(scope="module")
def pt2(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.pt2"
    torch.export.save(exported(torch.export.Dim("batch")), path)
    return path


OLD_NAMES = {"models/model.json": "exported_program.json", "sample_inputs/model.pt": "example_inputs.pt"}


def rewritten(source, target, member, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        if "serialized_exported_program.json" in old.namelist():  # before torch 2.8
            member = OLD_NAMES.get(member, member)
        if not any(name.endswith(member) for name in old.namelist()):
            pytest.skip(f"this torch writes no {member}")
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return target


def test_an_exported_file_brings_its_signature(pt2):
    scorer = zs.Scorer(pt2)
    np.testing.assert_allclose(predictions(scorer, ROWS), eager(mlp(), ROWS), atol=1e-6)
    assert "float32[4]" in repr(scorer)
    assert planner_of(scorer).describe().version == planner_of(zs.Scorer(str(pt2))).describe().version


@pytest.mark.parametrize("limits", [None, {"min": 3, "max": 5}])
def test_batches_are_padded_and_split_to_what_the_program_takes(limits):
    scorer = zs.Scorer(exported(limits and torch.export.Dim("batch", **limits)))
    for count in (1, 7):
        np.testing.assert_allclose(predictions(scorer, ROWS[:count]), eager(mlp(), ROWS[:count]), atol=1e-6)


def test_nested_keyword_and_constant_arguments_keep_their_names():
    class Mixed(torch.nn.Module):
        def forward(self, X, power, extra, *, Scale):
            return {"y": X**power * Scale + extra["shift"]}

    arguments = (torch.ones(2, 1), 3, {"shift": torch.ones(2, 1)})
    scorer = zs.Scorer(torch.export.export(Mixed(), arguments, {"Scale": torch.ones(2, 1)}))
    assert predictions(scorer, [{"Scale": [10], "shift": [1], "X": [2]}]) == [{"y": [81.0]}]


@pytest.mark.parametrize("example", [None, EXAMPLE])
def test_torchscript(example, tmp_path):
    module = scripted(mlp() if example else mlp().train(), example)
    module.save(tmp_path / "model.pt")
    for model in module, tmp_path / "model.pt", tmp_path:
        np.testing.assert_allclose(
            predictions(zs.Scorer(model), ROWS.tolist()), eager(mlp(), ROWS), atol=1e-6
        )
    assert module.training == (example is None)


@pytest.mark.parametrize("freeze", [scripted, torch.export.export])
@pytest.mark.parametrize(("make", "example"), [(mlp, EXAMPLE), (convnet, (torch.ones(2, 3, 4, 4),))])
def test_a_graph_frozen_in_training_mode_is_refused(freeze, make, example):
    with pytest.raises(zs.ConfigError, match=r"training mode.*model\.eval\(\)"):
        zs.Scorer(freeze(make().train(), example))


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"epoch": 3, "model": state}])
def test_a_state_dict_says_what_to_do(wrap, tmp_path):
    torch.save(wrap(mlp().state_dict()), tmp_path / "weights.pth")
    with pytest.raises(zs.ConfigError, match=r"weights\.pth: it is a state dict.*load_state_dict"):
        zs.Scorer(tmp_path / "weights.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_needs_trust(zipped, tmp_path):
    torch.save(mlp().train(), tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(zs.ConfigError, match="trust=True"):
        zs.Scorer(tmp_path / "model.pt")
    scorer = zs.Scorer(tmp_path / "model.pt", trust=True)
    np.testing.assert_allclose(predictions(scorer, ROWS), eager(mlp(), ROWS), atol=1e-6)


def pickled_sample(_):
    file = io.BytesIO()
    torch.save(((Fraction(1),), {}), file)
    return file.getvalue()


def with_guard(content):
    return json.dumps({**json.loads(content), "guards_code": ["print('ran') is None"]})


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("sample_inputs/model.pt", pickled_sample),
        ("weights_config.json", lambda text: text.replace(b'"use_pickle": false', b'"use_pickle": true')),
        ("models/model.json", lambda text: text.replace(b"Symbol(", b"print('ran') or Symbol(")),
        ("models/model.json", lambda text: text.replace(b"torch.ops.aten.linear.default", b"torch.load")),
        ("models/model.json", lambda text: text.replace(b"builtins.dict", b"collections.defaultdict")),
        ("models/model.json", lambda text: text.replace(b'["input"]', b"[\"input=print('ran')\"]")),
        ("models/model.json", with_guard),
    ],
)
def test_an_exported_file_that_holds_code_needs_trust(pt2, member, change, tmp_path, capsys):
    with pytest.raises(zs.ConfigError, match="trust=True"):
        zs.Scorer(rewritten(pt2, tmp_path / "model.pt2", member, change))
    assert "ran" not in capsys.readouterr().out


def test_torchscript_that_writes_files_needs_trust(tmp_path):
    class Writes(torch.nn.Module):
        def forward(self, x):
            torch.save(x, "log.pt")
            return x

    scripted(Writes()).save(tmp_path / "model.pt")
    with pytest.raises(zs.ConfigError, match=r"opens files.*trust=True"):
        zs.Scorer(tmp_path / "model.pt")


def test_a_cut_or_damaged_archive_is_refused(pt2, tmp_path):
    content, weights = pt2.read_bytes(), mlp()[0].weight.detach().numpy().tobytes()
    for broken in content[:-100], content.replace(weights, weights[::-1]):
        (tmp_path / "model.pt2").write_bytes(broken)
        with pytest.raises(zs.ConfigError, match="damaged"):
            zs.Scorer(tmp_path / "model.pt2")
