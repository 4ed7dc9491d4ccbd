"""Image steps that run as one, against Pillow and torchvision by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_images

import zoo_spark_serving as zs
from tests.models.packaging import encoded
from zoo_spark_serving.processing import CenterCrop, Normalize, Resize, TorchResize, chain
from zoo_spark_serving.processing.fused import Pixels

PHOTOS = load_sample_images().images
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "area": 4}
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(count):
    sizes = np.random.default_rng(0).integers(60, 300, (count, 2))
    return [
        np.ascontiguousarray(PHOTOS[at % 2][at : at + rows, at : at + columns])
        for at, (rows, columns) in enumerate(sizes)
    ]


@given(*[st.integers(1, 400)] * 2, *[st.integers(1, 120)] * 3, st.sampled_from(list(FILTERS)), st.booleans())
def test_a_resize_and_a_crop_keep_pillows_pixels_to_a_level(rows, columns, high, wide, side, name, pad):
    image, crop = PHOTOS[rows % 2][:rows, :columns], CenterCrop(side, pad)
    wanted = crop(np.asarray(Image.fromarray(image).resize((wide, high), FILTERS[name]))[None])
    gaps = np.abs(chain([Resize((high, wide), name), crop])(image[None]).astype(int) - wanted)
    assert gaps.shape == wanted.shape and gaps.max() <= (name not in ("nearest", "area"))


def test_few_pixels_differ_from_pillows():
    resize, crop = Resize(64, "bicubic"), CenterCrop(56)
    shares = [(chain([resize, crop])(image[None]) != crop(resize(image[None]))).mean() for image in crops(20)]
    assert np.mean(shares) < 1e-3


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_torch_resize_gives_torchvisions_pixels(name):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    theirs = v2.Compose([v2.Resize(64, v2.InterpolationMode(name)), v2.CenterCrop(56)])
    ours = chain([TorchResize(64, name), CenterCrop(56, rounding="even")])
    for image in crops(10):
        wanted = theirs(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0)
        np.testing.assert_array_equal(ours(image[None])[0], wanted)


@pytest.mark.parametrize("color", ["RGB", "BGR"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_a_device_normalises_to_the_same_bits(color, layout):
    images = np.stack([image[:9, :7] for image in crops(3)])
    pixels = Pixels(images, step := Normalize(MEAN, STD, color=color, layout=layout))
    for each in pixels, Pixels.joined([pixels[:1].on("cpu"), pixels[np.array([1, 2])].on("cpu")]):
        got = each.to_torch("cpu:0")  # This takes the way of any other device.
        assert got.is_contiguous() and got.shape == each.shape
        np.testing.assert_array_equal(got, step(images))


class Doubling(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("two", torch.tensor(2, dtype=dtype))

    def forward(self, x):
        assert x.dtype == self.two.dtype
        return x.mul_(self.two)


@pytest.mark.parametrize("kind", ["function", "float32", "float64"])
def test_every_kind_of_model_gets_normalised_floats_of_its_own(kind):
    model = (lambda x: np.multiply(x, 2, out=x)) if kind == "function" else Doubling(getattr(torch, kind))
    images, steps = crops(12), [Resize((8, 8)), Normalize(MEAN, STD)]
    *got, bad = (
        zs.Scorer(model, preprocess=steps).predict([*map(encoded, images), b"\xff\xd8\xff\xe0"]).to_pylist()
    )
    for row, image in zip(got, images, strict=True):
        wanted = (np.asarray(Image.fromarray(image).resize((8, 8), 2)) / 255 - MEAN) / STD
        np.testing.assert_allclose(row["prediction"], 2 * wanted.transpose(2, 0, 1), atol=1e-5)
    assert bad["error"]["stage"] == "decode"


def test_a_tolerance_allows_torchs_kernel_only_where_the_answers_stay_within_it(tmp_path):
    def answers(scorer, rows=slice(None)):
        return np.array(scorer.predict(files[rows])["prediction"].to_pylist())

    def brightness(x):
        return x.mean(axis=(1, 2, 3), dtype=float)

    files, steps = list(map(encoded, crops(40))), [Resize(32, "bicubic"), CenterCrop(28), Normalize()]
    exact = answers(zs.Scorer(brightness, preprocess=steps))
    quick = answers(zs.Scorer(brightness, preprocess=[TorchResize(32, "bicubic"), *steps[1:]]))
    assert (exact != quick).any()
    np.testing.assert_array_equal(answers(zs.Scorer(brightness, preprocess=steps, tolerance=1e-9)), exact)
    scorer = zs.Scorer(brightness, preprocess=steps, tolerance=0.01)
    np.testing.assert_array_equal(answers(scorer, slice(3)), exact[:3])
    np.testing.assert_array_equal(answers(scorer), quick)
    assert "resized by torch" in repr(scorer)
    with pytest.warns(UserWarning, match="trust"):
        scorer.save(tmp_path / "model")
    np.testing.assert_array_equal(answers(zs.Scorer(tmp_path / "model", trust=True), slice(9)), quick[:9])
