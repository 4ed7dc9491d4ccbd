import pytest

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, mlp, predictions, scripted


@pytest.mark.parametrize(
    ("files", "target", "message"),
    [
        ({"model.onnx": b"x"}, "modle.onnx", r"did you mean .*model\.onnx"),
        ({"model.onnx": b"x"}, "model.onnx", "not a whole ONNX model"),
        ({"model.pt": b""}, "model.pt", "is empty"),
        ({"model.pt": b"<html>"}, "model.pt", "not a torch.export, TorchScript or torch.save file"),
        ({"model.pt": b"version https://git-lfs.github.com/spec/v1"}, "", "git lfs pull"),
        ({"w.safetensors": b"12345678{}"}, "w.safetensors", "state dict"),
        ({"a.pt": b"x", "b.onnx": b"x"}, "", r"several models \(a\.pt, b\.onnx\)"),
        ({"frozen_graph.pb": b"x"}, "", "frozen TensorFlow model; convert it to ONNX"),
        ({"saved_model.pb": b"x"}, "", "SavedModel is a program.*trust=True"),
        ({"model.keras": b"x"}, "", "not a whole .keras file"),
        ({"notes.txt": b"x"}, "", r"no model file.*it holds notes\.txt"),
    ],
)
def test_what_is_not_a_model_is_named(files, target, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(tmp_path / target)


def test_a_hub_name_without_its_scheme_gets_a_hint():
    with pytest.raises(zs.ConfigError, match="write hf://microsoft/resnet-50"):
        zs.Scorer("microsoft/resnet-50")


def test_a_zoo_folder_by_file_uri_with_clutter(tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    scripted(mlp()).save(folder / "net.pt")
    for name in "._net.pt", "config.json", "_SUCCESS":
        (folder / name).write_text("{}")
    assert predictions(zs.Scorer(folder.as_uri()), ROWS) == predictions(zs.Scorer(mlp()), ROWS)
