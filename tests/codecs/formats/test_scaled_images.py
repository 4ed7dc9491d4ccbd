"""``format="image:N"``."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import zoo_spark_serving as zs
from zoo_spark_serving.processing import Resize


def file_of(kind, turned=False):
    image, file = Image.fromarray(load_sample_image("china.jpg")), io.BytesIO()
    (exif := Image.Exif())[0x0112] = 6 if turned else 1
    image.save(file, kind, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    ("side", "kind", "turned", "shape"),
    [
        (100, "JPEG", False, (107, 160)),
        (100, "JPEG", True, (160, 107)),
        (214, "JPEG", False, (427, 640)),
        (100, "PNG", False, (427, 640)),
    ],
)
def test_both_sides_keep_the_length(side, kind, turned, shape):
    (pixels,) = zs.decode(file := file_of(kind, turned), f"image:{side}")[0].values()
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).resize(shape[::-1], Image.Resampling.BOX)
    assert pixels.shape == (*shape, 3) and np.abs(pixels - np.asarray(whole, float)).mean() < 6


def test_it_is_saved_shows_in_the_version_and_a_cut_file_is_a_bad_row(tmp_path):
    scorer = zs.Scorer(lambda x: x.mean(axis=(1, 2)), preprocess=Resize((50, 50)), format="image:50")
    with pytest.warns(UserWarning, match="trust"):
        scorer.save(tmp_path / "model")
    good, cut = (
        zs.Scorer(tmp_path / "model", trust=True).predict([file := file_of("JPEG"), file[:9000]]).to_pylist()
    )
    np.testing.assert_allclose(good["prediction"], load_sample_image("china.jpg").mean(axis=(0, 1)), atol=2)
    assert good["model_version"].endswith("-image:50") and "truncated" in cut["error"]["message"]
    with pytest.raises(zs.ConfigError, match="a length in pixels"):
        zs.Scorer(np.negative, format="image:small")
