"""Task models on Spark, in saved folders, and their versions."""

import os
import shutil
import subprocess
import sys

import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import zoo_spark_serving as zs
from tests.conftest import ROOT
from tests.models.kinds.huggingface import tiny_tasks as tiny
from tests.models.kinds.huggingface.tiny_tasks import PROMPTS, assert_same
from tests.models.packaging import encoded, picture, predictions
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models.pickling import Pickled, unpickle

VERSIONS = """
import sys, transformers, sentence_transformers, zoo_spark_serving as zs
entities, classifier, language, t5, detector, speech = (f"{sys.argv[1]}/{number}" for number in range(6))
models = [
    entities, classifier, t5, detector, speech, zs.Model(language, params={"max_new_tokens": 3}),
    zs.Model(classifier, task="text-ranking"), transformers.pipeline("ner", entities, device="cpu"),
    sentence_transformers.CrossEncoder(classifier, device="cpu"),
]
print(*(zs.Scorer(model)._summary()["version"] for model in models))
"""
MAKERS = tiny.entities, tiny.classifier, tiny.language_model, tiny.t5, tiny.detector, tiny.ctc_model


def version(model):
    return zs.Scorer(model).predict(PROMPTS)["model_version"][0].as_py()


@pytest.mark.slow
def test_workers_score_each_task_without_its_files(spark, tmp_path):
    entities, classifier, language, _, detector, speech = (
        make(tmp_path / str(number)) for number, make in enumerate(MAKERS)
    )
    columns = {
        "query": PROMPTS[::-1],
        "text": PROMPTS,
        "image": [encoded(picture(40, 50, seed)) for seed in range(5)],
        "audio": [tiny.audio_file(tiny.noise(4000, seed)) for seed in range(5)],
    }
    jobs = [
        (zs.Scorer(entities), "text"),
        (zs.Scorer(zs.Model(language, params={"max_new_tokens": 5})), "text"),
        (zs.Scorer(zs.Model(detector, params={"threshold": 0.1})), "image"),
        (zs.Scorer(speech), "audio"),
        (zs.Scorer(classifier), ["query", "text"]),
        (zs.Scorer(CrossEncoder(classifier, device="cpu")), ["query", "text"]),
    ]
    shutil.rmtree(tmp_path)
    rows = [*zip(*columns.values(), strict=True), (None, None, b"no image", b"no sound")]
    df = spark.createDataFrame(rows, "query string, text string, image binary, audio binary").coalesce(1)
    for scorer, input in jobs:
        *good, bad = (row.asDict(recursive=True) for row in scorer.transform(df, input).collect())
        values = columns[input] if isinstance(input, str) else {name: columns[name] for name in input}
        assert_same([row["prediction"] for row in good], predictions(scorer, values))
        assert bad["prediction"] is None and bad["error"]


@pytest.mark.long
@pytest.mark.parametrize("make", [tiny.entities, tiny.t5, tiny.ctc_model])
def test_a_recipe_answers_the_same_once_shipped(make, tmp_path):
    package = opener().open(make(tmp_path))
    rows = [tiny.audio_file(tiny.noise(4000))] if make is tiny.ctc_model else PROMPTS[:1]
    shipped = unpickle(Pickled(package, "the model").to_bytes())
    assert predictions(zs.Scorer(shipped), rows) == predictions(zs.Scorer(package), rows)


@pytest.mark.long
def test_a_live_object_is_saved_as_a_pickle(tmp_path):
    folder = tiny.entities(tmp_path / "model")
    for model in (
        transformers.pipeline("ner", folder, device="cpu"),
        SentenceTransformer(folder, device="cpu"),
    ):
        scorer = zs.Scorer(model)
        with pytest.warns(UserWarning, match="will need trust"):
            scorer.save(tmp_path / "saved", overwrite=True)
        assert predictions(zs.Scorer(tmp_path / "saved", trust=True), PROMPTS) == predictions(scorer, PROMPTS)


@pytest.mark.long
def test_the_version_follows_weights_task_and_params_but_not_path_or_use(tmp_path):
    folder, labels = tiny.classifier(tmp_path / "a"), {"candidate_labels": ["ok", "dull"]}
    live = transformers.pipeline("zero-shot-classification", folder, device="cpu", **labels)
    unused = version(live)
    live("a film")
    assert version(live) == unused
    live.model.classifier.bias.data += 1
    models = [
        zs.Model(folder, task="zero-shot-classification", params=labels),
        zs.Model(folder, task="zero-shot-classification", params={**labels, "multi_label": True}),
        zs.Model(folder, params={"top_k": 1}),
        live,
    ]
    versions = [*map(version, models), unused]
    assert len(set(versions)) == 5
    assert version(zs.Model(tiny.classifier(tmp_path / "b"), params={"top_k": 1})) == versions[2]


@pytest.mark.slow
def test_the_version_is_the_same_in_every_process(tmp_path):
    def versions(seed):
        for number, make in enumerate(MAKERS):
            make(tmp_path / seed / str(number))
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", VERSIONS, str(tmp_path / seed)]
        return subprocess.check_output(command, env=environment, cwd=ROOT, text=True).split()

    first = versions("1")
    assert len(set(first)) == 9 and first == versions("2")
