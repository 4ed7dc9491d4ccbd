"""Packaged models and processing steps on Spark's workers."""

import numpy as np
import pytest
from PIL import Image

import zoo_spark_serving as zs
from tests.models.kinds.test_djl import FACTORY, TRANSLATOR, djl_folder
from tests.models.packaging import ROWS, eager, encoded, mlp, picture, predictions
from zoo_spark_serving import processing as p


def collected(scorer, df, column):
    return [row.asDict(recursive=True) for row in scorer.transform(df, column).orderBy("id").collect()]


@pytest.mark.long
@pytest.mark.parametrize("source", ["binaryFile", "image"])
def test_sparks_image_sources_give_rgb(spark, source, tmp_path):
    colour = picture(9, 14)
    files = {"0": colour, "1": colour[..., 0], "2": np.dstack([colour, np.full((9, 14), 255, np.uint8)])}
    for name, pixels in files.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    (tmp_path / "3.png").write_bytes(encoded(colour)[:60])
    df = spark.read.format(source).load(str(tmp_path))
    df = df.withColumn("id", df["image.origin" if source == "image" else "path"])
    scorer = zs.Scorer(lambda x: x, preprocess=[p.CenterCrop(4), p.Normalize(scale=1, layout="HWC")])
    rows = collected(scorer, df, "image" if source == "image" else "content")
    middle = colour[2:6, 5:9]
    expected = [middle.tolist(), middle[..., [0, 0, 0]].tolist(), middle.tolist(), None]
    assert [row["prediction"] for row in rows] == expected
    assert rows[3]["error"]["message"]


@pytest.mark.long
def test_a_djl_classifier_gives_labels(spark, tmp_path):
    scorer = zs.Scorer(djl_folder(tmp_path, FACTORY + "resize=8\ntopK=2\napplySoftmax=true"))
    images = [encoded(picture(10 + n, 30 - n, n), "JPEG") for n in range(4)]
    df = spark.createDataFrame(list(enumerate(images)), "id int, content binary")
    assert scorer.transform(df, "content").schema["prediction"].dataType.simpleString() == (
        "array<struct<label:string,score:float>>"
    )
    for row, expected in zip(collected(scorer, df, "content"), predictions(scorer, images), strict=True):
        assert row["prediction"] == [{**entry, "score": pytest.approx(entry["score"])} for entry in expected]


@pytest.mark.long
def test_a_saved_folder_and_a_python_translator_reach_the_workers(spark, tmp_path):
    zs.Scorer(mlp(), example=ROWS[0]).save(tmp_path / "saved")
    djl = djl_folder(tmp_path / "djl", "translator=mine.Scaling\nshift=0", mlp())
    (djl / "mine.py").write_text(TRANSLATOR)
    (djl / "helper.py").write_text("FACTOR = 1")
    df = spark.createDataFrame(list(enumerate(ROWS.tolist())), "id int, x array<double>").coalesce(1)
    for scorer in zs.Scorer(tmp_path / "saved"), zs.Scorer(djl, trust=True):
        got = [row["prediction"] for row in collected(scorer, df, "x")]
        np.testing.assert_allclose(got, eager(mlp(), ROWS), atol=1e-6)


@pytest.mark.long
def test_a_hugging_face_model_reaches_the_workers_without_its_folder(spark, tmp_path):
    import transformers

    from tests.models.kinds.test_huggingface import TEXTS, assert_ranked_like, tiny_bert

    scorer = zs.Scorer(
        zs.Model(tiny_bert(tmp_path / "m", transformers.BertForSequenceClassification), long_text="cut")
    )
    (tmp_path / "m").rename(tmp_path / "moved")
    df = spark.createDataFrame(list(enumerate(TEXTS)), "id int, text string").coalesce(1)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "moved"), device="cpu", top_k=None)
    got = [row["prediction"] for row in collected(scorer, df, "text")]
    assert_ranked_like(got, pipeline(TEXTS, truncation=True))


def test_a_failure_in_the_users_steps_costs_one_row(spark):
    def refusing(value):
        def step(batch):
            if (batch == value).any():
                raise ValueError(f"no {value}")
            return batch

        return step

    scorer = zs.Scorer(lambda x: x * 10, preprocess=refusing(2), postprocess=[refusing(40), np.negative])
    rows = collected(scorer, spark.range(6).coalesce(1), "id")
    assert [row["prediction"] for row in rows] == [0, -10, None, -30, None, -50]
    errors = [row["error"] for row in rows if row["error"]]
    assert [error["stage"] for error in errors] == ["preprocess", "postprocess"]
    assert "no 2" in errors[0]["message"] and "no 40" in errors[1]["message"]
