import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, pad

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, convnet, eager, encoded, mlp, picture, predictions, scripted
from zoo_spark_serving.composition.member import opener

FACTORY = "translatorFactory=ai.djl.modality.cv.translator.ImageClassificationTranslatorFactory\n"
LABELS = ["n01 tench, Tinca tinca", "café", "", "dog"]
PIXELS = picture(20, 31)
TRANSLATOR = """
from helper import FACTOR

class Scaling:
    def __init__(self, arguments):
        self.shift = float(arguments["shift"])

    def preprocess(self, batch):
        return batch * FACTOR

    def postprocess(self, output):
        return output + self.shift
"""


def djl_folder(folder, properties, module=None, name="model.pt"):
    folder.mkdir(exist_ok=True)
    scripted(module or convnet()).save(folder / name)
    (folder / "serving.properties").write_text(properties)
    (folder / "synset.txt").write_text("\n".join(LABELS) + "\n", "utf-8")
    return folder


def resized(x, height, width, mode="bilinear"):
    return interpolate(x, (height, width), mode=mode)


def test_image_classification(tmp_path):
    settings = "width=8\nheight=6\nresize=12,9\ncenterCrop=true\nnormalize=true\napplySoftmax=true\ntopK=3\n"
    (got,) = predictions(zs.Scorer(djl_folder(tmp_path, FACTORY + settings)), [encoded(PIXELS)])
    x = resized(torch.tensor(PIXELS).permute(2, 0, 1)[None].float(), 9, 12).round()[:, :, 1:7, 2:10] / 255
    x = (x - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
        3, 1, 1
    )
    scores, classes = torch.tensor(eager(convnet(), x))[0].softmax(0).topk(3)
    assert [entry["label"] for entry in got] == [LABELS[index] for index in classes]
    np.testing.assert_allclose([entry["score"] for entry in got], scores, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected", "level"),
    [
        ("", lambda x: x / 255, 1 / 255),
        ("resize=true\nwidth=5\nheight=7", lambda x: resized(x, 7, 5) / 255, 1 / 255),
        ("resize=5, 7, NEAREST", lambda x: resized(x, 7, 5, "nearest") / 255, 1 / 255),
        ("resizeShort=10", lambda x: resized(x, 10, 15) / 255, 1 / 255),
        ("resizeShort=10,12", lambda x: resized(x, 7, 12) / 255, 1 / 255),
        ("resizeShort=-1,62", lambda x: resized(x, 40, 62) / 255, 1 / 255),
        ("pad=128", lambda x: pad(x, (0, 0, 0, 11), value=128) / 255, 1 / 255),
        ("centerCrop=true\nwidth=10\nheight=50", lambda x: x[..., 10:20] / 255, 1 / 255),
        ("centerFit=true\nwidth=10\nheight=23", lambda x: pad(x[..., 10:20], (0, 0, 1, 2)) / 255, 1 / 255),
        ("toTensor=false\nrange=-1,1", lambda x: x.permute(0, 2, 3, 1) / 128 - 1, 1 / 128),
        ("normalize=1,1,1,2,2,2\nrange=0,1", lambda x: (x / 255 - 1) / 2 / 255, 1e-5),
        (
            "flag=GRAYSCALE",
            lambda x: (0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]) / 255,
            1 / 255,
        ),
    ],
)
def test_each_argument(settings, expected, level, tmp_path):
    package = opener(False).open(
        str(djl_folder(tmp_path, "application=cv/image_classification\n" + settings))
    )
    wanted = expected(torch.tensor(PIXELS).permute(2, 0, 1)[None].float()).numpy()
    np.testing.assert_allclose(package.preprocess(PIXELS[None]), wanted, atol=0.51 * level, strict=True)


@pytest.mark.parametrize("separator", ["\\", "\\\\", "/"])
def test_windows_paths_and_line_ends(separator, tmp_path):
    (tmp_path / "nets").mkdir()
    scripted(convnet()).save(tmp_path / "nets" / "resnet.pt")
    (tmp_path / "nets" / "used.txt").write_bytes("\r\n".join([*LABELS, ""]).encode("utf-8-sig"))
    lines = f"{FACTORY}option.modelName = nets{separator}resnet \nsynsetFileName=nets{separator}used.txt\n"
    (tmp_path / "serving.properties").write_bytes(lines.replace("\n", "\r\n").encode("utf-8-sig"))
    (got,) = predictions(zs.Scorer(tmp_path), [encoded(PIXELS)])
    assert sorted(entry["label"] for entry in got) == sorted(LABELS)


def test_an_onnx_model_and_inline_labels(tmp_path):
    from tests.models.kinds.test_onnx import TensorProto, graph, helper

    mean = helper.make_node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)
    djl_folder(tmp_path, FACTORY + "engine=OnnxRuntime\nsynset=red,green,blue\ntopK=1\nresize=4")
    model = graph([mean], [("x", TensorProto.FLOAT, [1, 3, 4, 4])], ["y"])
    (tmp_path / "colours.onnx").write_bytes(model.SerializeToString())
    images = [encoded(np.full((5, 9, 3), colour, np.uint8)) for colour in [(0, 0, 255), (255, 0, 0)]]
    assert predictions(zs.Scorer(tmp_path), images) == [[{"label": c, "score": 1}] for c in ("blue", "red")]


def test_without_a_translator_tensor_lists_go_straight_in(tmp_path):
    scorer = zs.Scorer(djl_folder(tmp_path, "engine=PyTorch\nbatch_size=4", mlp(), "anything.pt"))
    got = predictions(scorer, [zs.encode({"0": row}, "ndlist") for row in ROWS])
    np.testing.assert_allclose(got, eager(mlp(), ROWS), atol=1e-6)


@pytest.mark.parametrize("name", ["mine.py:Scaling", "mine.Scaling", "libs\\mine.py:Scaling"])
def test_python_translators_need_trust_travel_by_value_and_do_not_clash(name, tmp_path):
    for factor in (2, 3):
        folder = djl_folder(tmp_path / str(factor), f"translator={name}\nshift=10", mlp())
        (folder / "libs").mkdir()
        (folder / "libs" / "mine.py").write_text(TRANSLATOR)
        (folder / "libs" / "helper.py").write_text(f"FACTOR = {factor}")
        with pytest.raises(zs.ConfigError, match="trust=True"):
            zs.Scorer(folder)
        package = pickle.loads(cloudpickle.dumps(opener(True).open(folder)))
        np.testing.assert_allclose(
            predictions(zs.Scorer(package), ROWS), eager(mlp(), ROWS * factor) + 10, atol=1e-5
        )


@pytest.mark.parametrize(
    ("properties", "files", "message"),
    [
        ("translator=com.example.Mine", {}, r"com\.example\.Mine is no Python file"),
        ("translatorFactory=ai.djl.modality.cv.translator.YoloV5TranslatorFactory", {}, "not built in"),
        ("translator=t.py:Missing", {"t.py": ""}, "cannot be loaded: AttributeError"),
        ("translator=t.py", {"t.py": "1 / 0"}, "cannot be loaded: ZeroDivisionError"),
        ("translator=t.py", {"t.py": ""}, "neither preprocess nor postprocess"),
        ("", {"libs/mine.jar": ""}, r"mine\.jar may hold its translator"),
        ("application=nlp/text_embedding", {}, "needs one of DJL's translators"),
        ("engine=MXNet", {}, "expected PyTorch or OnnxRuntime"),
        ("option.modelName=other", {}, "'other', but there is no such file"),
        (FACTORY + "resize=big", {}, "resize must be true, false or width.*'big'"),
        (FACTORY + "normalize=1,2,3", {}, "six numbers"),
        (FACTORY + "synsetFileName=gone.txt", {}, r"gone\.txt, are missing"),
        (FACTORY + "synsetFileName=../synset.txt", {}, "outside its own folder"),
    ],
)
def test_nothing_falls_back_to_a_default(properties, files, message, tmp_path):
    djl_folder(tmp_path, properties)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(tmp_path, trust=True)


@pytest.mark.parametrize("name", ["serving.properties", "synset.txt"])
def test_no_encoding_is_guessed(name, tmp_path):
    file = djl_folder(tmp_path, FACTORY + "# café\n") / name
    text = file.read_text("utf-8")
    file.write_bytes(text.encode("utf-16"))
    assert opener(False).open(tmp_path).postprocess.labels == tuple(LABELS)
    file.write_bytes(text.encode("latin-1"))
    with pytest.raises(zs.ConfigError, match=f"{name} is not valid UTF-8"):
        zs.Scorer(tmp_path)
