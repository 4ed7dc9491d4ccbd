"""Keras models against Keras's own ``predict``, on the torch backend. TensorFlow has a process of its own."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, predictions
from zoo_spark_serving.cli.main import main

os.environ.setdefault("KERAS_BACKEND", "torch")
keras = pytest.importorskip("keras")
ops, layers = keras.ops, keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
SCALE = 3.0


def sequential():
    keras.utils.set_random_seed(0)
    stack = [
        layers.Dense(8, "relu"),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(ROWS, np.arange(len(ROWS)) % 3, verbose=0)
    return model


def named(as_dict):
    spend, plan = keras.Input((1,), name="spend"), keras.Input((1,), dtype="int32", name="plan")
    both = layers.Concatenate()([spend * 2, layers.Flatten()(layers.Embedding(5, 2)(plan))])
    outputs = {"churn": layers.Dense(1, "sigmoid")(both), "value": layers.Dense(2)(both)}
    return keras.Model({"spend": spend, "plan": plan} if as_dict else [spend, plan], outputs)


def with_own_code():
    class Shift(layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight(shape=shape[1:], initializer="random_normal")

        def call(self, x):
            return x + self.offset

    def squash(x):
        return ops.tanh(x) * SCALE

    lambdas = [layers.Lambda(lambda x, by=by: ops.abs(x) * by + SCALE) for by in (2, 5)]
    return keras.Sequential([keras.Input((4,)), Shift(), *lambdas, layers.Dense(2, squash)])


def subclassed():
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense, self.dropout = layers.Dense(2), layers.Dropout(0.5)

        def call(self, x, training=False):
            return self.dense(self.dropout(x, training=training))

    model = Net()
    model(ROWS)
    return model


def assert_like(scorer, model):
    np.testing.assert_allclose(predictions(scorer, ROWS), model.predict(ROWS, verbose=0), atol=1e-5)


@pytest.mark.filterwarnings("error:.*will need trust")
def test_a_model_its_file_and_its_saved_folder_answer_alike_without_trust(tmp_path):
    model = sequential()
    model.save(tmp_path / "model.keras")
    zs.Scorer(model).save(tmp_path / "folder")
    for source in model, zs.Model(model, method="predict"), tmp_path / "model.keras", tmp_path / "folder":
        assert_like(zs.Scorer(source), model)


def test_the_version_follows_the_weights_and_not_the_moment_of_saving(tmp_path):
    def version(model):
        return zs.Scorer(model).predict(ROWS[:1])["model_version"][0].as_py()

    sequential().save(tmp_path / "model.keras")
    first, second = (keras.saving.load_model(tmp_path / "model.keras") for _ in range(2))
    before = version(first)
    assert version(second) == before
    first.fit(ROWS, np.zeros(len(ROWS)), verbose=0)
    assert version(first) != before


def test_later_training_does_not_change_a_scorer():
    model = sequential()
    expected, scorer = model.predict(ROWS, verbose=0), zs.Scorer(model)
    model.fit(ROWS, np.zeros(len(ROWS)), epochs=5, verbose=0)
    np.testing.assert_allclose(predictions(scorer, ROWS), expected, atol=1e-5)


@pytest.mark.parametrize("as_dict", [True, False])
def test_named_inputs_bind_by_name_and_a_bad_row_costs_itself(as_dict, tmp_path):
    model = named(as_dict)
    model.save(tmp_path / "model.keras")
    spend, plan = np.array([[0.5], [2.0]], "float32"), np.array([[4], [1]])
    expected = model.predict({"spend": spend, "plan": plan} if as_dict else [spend, plan], verbose=0)
    for source in model, tmp_path / "model.keras":
        rows = zs.Scorer(source).predict({"plan": [4, 99, 1], "spend": [0.5, 1.0, 2.0]}).to_pylist()
        assert [bool(row["error"]) for row in rows] == [False, True, False]
        assert "x1b" not in rows[1]["error"]["message"]
        for name, values in expected.items():
            np.testing.assert_allclose([row["prediction"][name] for row in rows[::2]], values, atol=1e-5)


@pytest.mark.parametrize("make", [with_own_code, subclassed])
def test_the_users_own_code_is_saved_with_the_model_and_needs_trust(make, tmp_path):
    model = make()
    with pytest.warns(UserWarning, match="will need trust"):
        zs.Scorer(model, example=ROWS[0]).save(tmp_path)
    with pytest.raises(zs.ConfigError, match="trust=True"):
        zs.Scorer(tmp_path)
    assert_like(zs.Scorer(tmp_path, trust=True), model)


def test_a_file_that_names_code_needs_trust(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x * 2), layers.Dense(2)])
    model.save(tmp_path / "lambda.keras")
    with pytest.raises(zs.ConfigError, match=r"it has a Lambda.*trust=True"):
        zs.Scorer(tmp_path / "lambda.keras")
    assert_like(zs.Scorer(tmp_path / "lambda.keras", trust=True), model)

    layer = {"module": "keras.utils", "class_name": "function", "config": "get_file"}
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        config = {"module": "keras", "class_name": "Sequential", "config": {"layers": [layer]}}
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(zs.ConfigError, match=r"function get_file.*trust=True"):
        zs.Scorer(tmp_path / "other.keras")


def test_a_file_whose_class_is_not_registered_names_that_class(tmp_path):
    subclassed().save(tmp_path / "model.keras")
    with pytest.raises(zs.ConfigError, match="the class Net, which is not registered"):
        zs.Scorer(tmp_path / "model.keras", trust=True)


@pytest.mark.long
def test_the_command_finds_the_named_inputs(spark, tmp_path):
    (model := named(as_dict=True)).save(file := tmp_path / "model.keras")
    (rows := tmp_path / "rows.csv").write_text("plan,id,spend\n4,a,0.5\n")
    assert main(["score", f"--model={file}", f"--input={rows}", f"--output={tmp_path}/out.jsonl"]) == 0
    expected = model.predict({"spend": np.array([[0.5]]), "plan": np.array([[4]])}, verbose=0)["value"][0]
    got = json.loads((tmp_path / "out.jsonl").read_text())["prediction"]["value"]
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_the_old_format_opens_with_trust(tmp_path):
    (model := sequential()).save(tmp_path / "model.h5")
    with pytest.raises(zs.ConfigError, match=r"old format.*trust=True"):
        zs.Scorer(tmp_path / "model.h5")
    assert_like(zs.Scorer(tmp_path / "model.h5", trust=True), model)


def test_a_model_without_weights_is_refused():
    with pytest.raises(zs.ConfigError, match="no weights yet"):
        zs.Scorer(keras.Sequential([layers.Dense(2)]))


@pytest.mark.long
def test_own_layers_reach_the_workers(spark):
    model = with_own_code()
    df = spark.createDataFrame(list(enumerate(ROWS.tolist())), "id int, x array<float>")
    rows = zs.Scorer(model).transform(df, "x").orderBy("id").collect()
    np.testing.assert_allclose([row.prediction for row in rows], model.predict(ROWS, verbose=0), atol=1e-5)


ON_TENSORFLOW = """
import keras, numpy as np, tensorflow as tf, zoo_spark_serving as zs
from pyspark.sql import SparkSession

texts = np.array(["a good film", "dull dull", "naïve"], object)
words = keras.layers.TextVectorization(output_mode="count")
words.adapt(texts)
text, stars = keras.Input((), dtype="string", name="text"), keras.Input((1,), name="stars")
model = keras.Model([text, stars], keras.layers.Dense(2)(keras.layers.Concatenate()([words(text), stars])))
expected = model.predict([tf.constant(texts), np.array([[5.0], [1.0], [3.0]])], verbose=0)
model.export("exported")
zs.Scorer("exported", trust=True).save("folder")
spark = SparkSession.builder.master("local[1]").getOrCreate()
df = spark.createDataFrame(list(zip([5.0, 1.0, 3.0, None], [*texts, "ok"])), "stars double, text string")
for source in model, "exported", zs.Model("exported", method="serve"), "folder":
    *good, bad = zs.Scorer(source, trust=True).transform(df).collect()
    np.testing.assert_allclose([row.prediction for row in good], expected, atol=1e-5)
    assert bad.error and not bad.prediction
"""


@pytest.mark.slow
def test_tensorflows_backend_and_its_saved_model(tmp_path):
    """TensorFlow pins libraries that the other tests share, so it is installed into a folder of its own."""
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*uv, "--target", tmp_path / "lib", "tensorflow-cpu"], check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "lib"), "KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", ON_TENSORFLOW], cwd=tmp_path, env=env, check=True)
