"""Each model keeps the code, globals and class attributes that it came with."""

import enum
import importlib
import inspect
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import zoo_spark_serving as zs
from tests.nets import mlp
from zoo_spark_serving.models.pickling import Pickled, unpickle
from zoo_spark_serving.models.pickling.content import content_digest
from zoo_spark_serving.processing import Sigmoid

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

CELL = """
import torch

class ByGlobal(torch.nn.Module):
    def forward(self, x):
        return (x > LIMIT).long()

class ByAttribute(torch.nn.Module):
    def forward(self, x):
        return (x > self.limit).long()

class ByArray(torch.nn.Module):
    def forward(self, x):
        return (x > float(LIMITS[0])).long()

class Plain:
    def __call__(self, x):
        return (x > LIMIT).astype(int)

def over(x):
    return (x > LIMIT).astype(int)
"""
PROJECT = {
    "shop/__init__.py": "from . import rates\n",
    "shop/rates.py": "import shop\nRATE = 3\n",
    "shop/late.py": "SHIFT = 100\n",
    "training_only.py": "raise SystemExit('never imported')\n",
    "shop/net.py": """
import functools, torch

@functools.lru_cache(maxsize=None)
def factorial(n):
    return n * factorial(n - 1) if n else 1

class Net(torch.nn.Module):
    @functools.cached_property
    def one(self):
        return 1

    def forward(self, x):
        import shop.rates
        from .late import SHIFT
        return x * factorial(3) * shop.rates.RATE * self.one + SHIFT

    def fit(self):
        import training_only
""",
    "modes.py": """
import enum, threading, torch

LOCK, UNSET = threading.Lock(), object()
Mode = enum.Enum("Mode", "PLAIN DOUBLE")

def double(x):
    return x * 2

class ByEnum(torch.nn.Module):
    mode = Mode.DOUBLE
    def forward(self, x):
        from modes import Mode
        return x * 2 if self.mode is Mode.DOUBLE else x

class ByModule(ByEnum):
    def forward(self, x):
        import modes
        return x * 2 if self.mode is modes.Mode.DOUBLE else x

class BySentinel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.option = UNSET
    def forward(self, x):
        return x * 2 if self.option is UNSET else x

class ByName(torch.nn.Module):
    def forward(self, x):
        return globals().get("double", abs)(x)
""",
    "locked.py": "import threading\nLOCK = threading.Lock()\ndef double(x):\n    with LOCK:\n        return x * 2\n",
}


class Notebook(dict):
    def __init__(self):
        super().__init__(__name__="__main__", LIMITS=np.zeros(1))
        exec(CELL, self)

    def model(self, name, limit):
        self["LIMIT"] = self["LIMITS"][0] = self["ByAttribute"].limit = limit
        return self[name] if name == "over" else self[name]()


def answer(scorer, value=0.7):
    return scorer.predict([value])["prediction"][0].as_py()


def version(scorer, row=(0.0,) * 4):
    return scorer.predict([row])["model_version"][0].as_py()


@pytest.fixture
def on_worker(spark):
    rows = spark.createDataFrame([(0.7,)] * 4, "x double").repartition(4).cache()

    def score(scorer):
        (value,) = {row.prediction for row in scorer.transform(rows, "x").collect()}
        return value

    yield score
    rows.unpersist()


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "locked", "modes")]:
        del sys.modules[name]


@pytest.mark.long
@pytest.mark.parametrize("name", ["ByGlobal", "ByAttribute", "ByArray"])
def test_a_later_module_changes_no_earlier_one(name, on_worker):
    notebook = Notebook()
    scorers = [zs.Scorer(notebook.model(name, limit)) for limit in (0.5, 0.9, 0.5, 0.8)]
    assert [answer(scorer) for scorer in scorers] == [1, 0, 1, 0]
    assert [on_worker(scorer) for scorer in scorers[:3]] == [1, 0, 1]
    assert len({version(scorer, 0.7) for scorer in scorers}) == 3
    both = zs.Scorer(zs.Ensemble(scorers[:2], "mean"))
    assert answer(both) == on_worker(both) == 0.5


@pytest.mark.long
@pytest.mark.parametrize("name", ["Plain", "over"])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: zs.Ensemble([model], "mean")])
def test_a_function_is_sent_as_it_is_at_each_job(name, wrap, on_worker):
    notebook = Notebook()
    scorer = zs.Scorer(wrap(notebook.model(name, 0.5)))
    for limit, expected in [(0.5, 1), (0.9, 0), (0.5, 1)]:
        notebook.model(name, limit)
        assert answer(scorer) == on_worker(scorer) == expected


def test_saved_folders_of_one_class_stay_apart_and_leave_the_notebook_alone(tmp_path):
    notebook = Notebook()
    for limit in (0.5, 0.9):
        with pytest.warns(UserWarning, match="trust=True"):
            zs.Scorer(notebook.model("Plain", limit), example=0.0).save(tmp_path / str(limit))
    live = notebook.model("Plain", 0.1)
    loaded = [zs.Scorer(tmp_path / str(limit), trust=True) for limit in (0.5, 0.9)]
    assert [answer(scorer) for scorer in loaded] == [1, 0]
    assert live(np.array([0.2])) == 1
    assert unpickle(Pickled(zs.Ensemble(loaded, "mean"), "").to_bytes()).load(zs.models.base.Placement())(
        {"x": np.array([0.7])}
    ) == [0.5]


def test_a_model_and_its_step_still_share_a_class(on_worker):
    class Side(enum.Enum):
        LOW, HIGH = 0, 1

    scorer = zs.Scorer(
        lambda x: [Side(int(value > 0.5)) for value in x],
        postprocess=lambda sides: [side is Side.HIGH for side in sides],
    )
    assert answer(scorer) is on_worker(scorer) is True


def test_cached_helpers_and_imports_inside_functions_travel(project, on_worker):
    scorer = zs.Scorer(importlib.import_module("shop.net").Net())
    assert on_worker(scorer) == pytest.approx(0.7 * 6 * 3 + 100)


@pytest.mark.long
def test_copied_code_keeps_its_identities(project, on_worker):
    modes = importlib.import_module("modes")
    for model in (modes.ByEnum(), modes.BySentinel()):
        assert answer(zs.Scorer(model)) == on_worker(zs.Scorer(model)) == 1.4
    assert answer(zs.Scorer(modes.ByModule())) == 1.4
    with pytest.warns(UserWarning, match=r"ByName.forward in the model calls globals\(\)"):
        assert answer(zs.Scorer(modes.ByName())) == 1.4


def test_a_module_that_must_travel_by_name_is_warned_of(project):
    with pytest.warns(UserWarning, match="because of 'LOCK', a lock.*workers need the same module"):
        assert answer(zs.Scorer(importlib.import_module("locked").double)) == 1.4


def test_the_part_that_cannot_travel_is_named(spark):
    model = mlp()
    model[0].table = spark.range(1)
    with pytest.raises(zs.ConfigError, match=r"it holds '0\.table', a DataFrame"):
        zs.Scorer(model)
    lock = threading.Lock()
    with pytest.raises(zs.ConfigError, match="it holds 'lock', a lock"):
        zs.Scorer(lambda x: lock and x).transform(spark.range(2), "id")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flavour", ["pyfunc", "pytorch"])
def test_mlflow_models_that_bundle_a_module_of_one_name(flavour, tmp_path, on_worker):
    mlflow = pytest.importorskip("mlflow")

    class Scaling(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input):
            import features

            return features.scale(model_input)

    class Net(torch.nn.Module):
        def forward(self, x):
            from features import scale

            return scale(x)

    for factor in (1, 100):
        (code := tmp_path / f"code-{factor}").mkdir()
        (code / "features.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        options = {
            "path": tmp_path / str(factor),
            "code_paths": [code / "features.py"],
            "pip_requirements": [],
        }
        if flavour == "pyfunc":
            mlflow.pyfunc.save_model(python_model=Scaling(), **options)
        else:
            has_formats = "serialization_format" in inspect.signature(mlflow.pytorch.save_model).parameters
            mlflow.pytorch.save_model(
                Net(), **options, **{"serialization_format": "pickle"} if has_formats else {}
            )
    sys.modules.pop("features", None)
    models = [tmp_path / "1", tmp_path / "100"]
    scorers = [zs.Scorer(model, trust=True) for model in (*models, zs.Ensemble(models, "mean", trust=True))]
    assert [answer(scorer, 3.0) for scorer in scorers] == [3, 300, 151.5]
    assert [on_worker(scorer) for scorer in scorers] == pytest.approx([0.7, 70, 35.35])
    assert "features" not in sys.modules


@pytest.mark.long
def test_a_translator_keeps_the_sibling_that_it_imports_late(tmp_path, on_worker):
    from tests.models.packaging import scripted

    for factor in (2, 3):
        (folder := tmp_path / str(factor)).mkdir()
        scripted(torch.nn.Identity()).save(folder / "model.pt")
        (folder / "serving.properties").write_text("translator=mine.py")
        (folder / "mine.py").write_text(
            "def preprocess(x):\n    import helper\n    return x * helper.FACTOR\n"
        )
        (folder / "helper.py").write_text(f"FACTOR = {factor}")
    scorers = [zs.Scorer(tmp_path / str(factor), trust=True) for factor in (2, 3)]
    assert [answer(scorer, 1.0) for scorer in scorers] == [2, 3]
    assert [on_worker(scorer) for scorer in scorers] == pytest.approx([1.4, 2.1])


@pytest.mark.long
def test_the_version_covers_the_steps(tmp_path):
    def above(limit):
        return lambda x: x > limit

    def versions(model):
        return [
            version(zs.Scorer(model, postprocess=step)) for step in (None, Sigmoid(), above(0.1), above(0.2))
        ]

    assert len(set(versions(mlp()))) == 4
    assert versions(mlp()) == versions(mlp())
    zs.Scorer(mlp(), example=[0.0] * 4).save(tmp_path / "model")
    assert len(set(versions(tmp_path / "model"))) == 4


@pytest.mark.long
def test_the_version_is_the_same_in_every_process_and_covers_a_sets_content():
    program = """
import sys, zoo_spark_serving as zs
for words in ({"a", "b", "c", ("d", 1)}, {"a", "b", "c", "e"}):
    model = lambda x: x * len(words) + (str(x) in {"p", "q", "r", "s"})
    print(zs.Scorer(model).predict([1.0])["model_version"][0])
"""
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "123"
    ]
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 2


def test_an_estimators_version_does_not_depend_on_which_of_its_strings_are_one_object():
    from sklearn.linear_model import LinearRegression

    def version(notes):
        model = LinearRegression().fit([[0.0], [1.0]], [0, 1])
        model.notes = notes
        return content_digest(model)

    assert version(["a b"] * 2) == version(["a b", " ".join("ab")]) != version(["a b", "a c"])


def test_text_that_looks_like_a_class_id_counts_for_the_version():
    def tagged(tag):
        return lambda x: [tag] * len(x)

    assert version(zs.Scorer(tagged("a" * 32))) != version(zs.Scorer(tagged("b" * 32)))
