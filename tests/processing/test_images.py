import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import zoo_spark_serving as zs
from tests.models.packaging import encoded
from zoo_spark_serving.core.errors import InputError, ModelError
from zoo_spark_serving.processing import CenterCrop, Normalize, PadToSquare, Resize, chain

sides = st.integers(1, 40)


def noise(height, width, count=2):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


@given(sides, sides, sides, sides, st.sampled_from(["nearest", "bilinear", "bicubic", "area"]))
def test_resizing_without_antialiasing_matches_torch(height, width, new_height, new_width, mode):
    images = noise(height, width)
    planes = torch.from_numpy(images).permute(0, 3, 1, 2).float()
    expected = torch.nn.functional.interpolate(planes, (new_height, new_width), mode=mode).clamp(0, 255)
    got = Resize((new_height, new_width), mode, antialias=False)(images)
    np.testing.assert_allclose(got, expected.permute(0, 2, 3, 1), atol=0.51)


def test_resizing_matches_pillow_and_takes_height_first():
    images = noise(30, 50)
    expected = Image.fromarray(images[1]).resize((12, 7), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(Resize((7, 12), "bicubic")(images)[1], expected)


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (Resize(256), (480, 640), (256, 341)),
        (Resize(256), (640, 480), (341, 256)),
        (Resize(8, max_size=10), (20, 40), (5, 10)),
        (Resize(8, max_size=10), (1, 400), (1, 10)),
        (CenterCrop(8, pad=False), (4, 20), (4, 8)),
        (CenterCrop((8, 6)), (4, 20), (8, 6)),
    ],
)
def test_sizes(step, before, after):
    assert step(noise(*before)).shape == (2, *after, 3)


def test_cropping_rounds_its_offset_down_and_padding_puts_the_odd_pixel_last():
    row = np.arange(1, 6, dtype=np.uint8).reshape(1, 1, 5, 1).repeat(3, axis=3)
    assert CenterCrop((1, 2))(row)[0, 0, :, 0].tolist() == [2, 3]
    assert CenterCrop((1, 8))(row)[0, 0, :, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    assert PadToSquare(9)(row)[0, :, 0, 0].tolist() == [1, 9, 9, 9, 9]


# What torchvision 0.29's Resize(256) and CenterCrop(224) did to PIL images of these sizes.
@pytest.mark.parametrize(
    ("size", "resized", "top", "left"),
    [
        ((256, 383), (256, 383), 16, 80),
        ((383, 256), (383, 256), 80, 16),
        ((256, 385), (256, 385), 16, 80),
        ((375, 500), (256, 341), 16, 58),
    ],
)
def test_rounding_to_even_gives_torchvisions_crop(size, resized, top, left):
    images = noise(*size, count=1)
    whole = np.asarray(Image.fromarray(images[0]).resize(resized[::-1], Image.Resampling.BILINEAR))
    got = chain([Resize(256), CenterCrop(224, rounding="even")])(images)
    gaps = np.abs(got[0].astype(int) - whole[top : top + 224, left : left + 224])
    assert gaps.max() <= 1 and gaps.mean() < 1e-2


def test_rounding_to_even_pads_as_torchvision_does():
    row = np.arange(1, 6, dtype=np.uint8).reshape(1, 1, 5, 1).repeat(3, axis=3)
    assert CenterCrop((4, 2), rounding="even")(row)[0, ..., 0].tolist() == [[0, 0], [3, 4], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Normalize(), [[[1.0]], [[0.2]], [[0.0]]]),
        (Normalize((0.5, 0.1, 0.2), (0.25, 0.5, 2)), [[[2.0]], [[0.2]], [[-0.1]]]),
        (Normalize(scale=1, color="BGR"), [[[0]], [[51]], [[255]]]),
        (Normalize(mean=(1, 2, 3), scale=1, color="BGR", layout="HWC"), [[[-1, 49, 252]]]),
        (Normalize(scale=1, color="GRAY"), [[[106]]]),
    ],
)
def test_normalize(step, expected):
    got = step(np.array([[[[255, 51, 0]]]], np.uint8))
    assert got.dtype == np.float32 and got.flags.c_contiguous
    np.testing.assert_allclose(got, [expected], atol=1e-6)


@pytest.mark.parametrize("step", [Resize(256), PadToSquare()])
def test_a_thin_strip_is_refused_before_it_grows(step):
    with pytest.raises(InputError, match="60000x1 would grow"):
        step(noise(1, 60000, count=1))


def test_steps_in_the_wrong_order_fail_the_job():
    scorer = zs.Scorer(lambda x: x, preprocess=[Normalize(), Resize(2)])
    with pytest.raises(ModelError, match="Normalize must come last"):
        scorer.predict([encoded(noise(4, 4)[0])])


def test_a_step_that_gives_no_row_an_image_fails_the_job():
    scorer = zs.Scorer(lambda x: x, preprocess=[lambda images: images / 255, Resize(2)])
    with pytest.raises(zs.ConfigError, match=r"Resize takes RGB images.*got float64"):
        scorer.predict([encoded(noise(4, 4)[0])])


@pytest.mark.parametrize(
    "odd",
    [np.ones((4, 4), np.uint8), np.ones((4, 4, 4), np.uint8), np.ones((4, 4, 3), bool), None],
    ids=["grey", "alpha", "bool", "none"],
)
def test_what_an_own_step_makes_of_one_row_costs_that_row(odd):
    def load(names):
        return [odd if name == "odd" else np.full((4, 4, 3), 7, np.uint8) for name in names]

    scorer = zs.Scorer(lambda x: x.max((1, 2, 3)), preprocess=[load, Resize(2)], example="a")
    result = scorer.predict(["odd", "a", "odd", "b"]).to_pydict()
    assert result["prediction"] == [None, 7, None, 7]
    assert "Resize takes RGB images" in result["error"][0]["message"]


def test_a_tiny_file_of_a_long_strip_costs_its_row():
    scorer = zs.Scorer(lambda x: x.max((1, 2, 3)), preprocess=[Resize(256), CenterCrop(224)])
    files = [encoded(np.full((*size, 3), 7, np.uint8)) for size in [(30, 40), (1, 2000), (1, 40)]]
    result = scorer.predict(files).to_pydict()
    assert result["prediction"] == [7, None, 7]
    assert "2000x1 would grow to 512000x256" in result["error"][1]["message"]


@pytest.mark.parametrize("antialias", [True, False])
def test_a_batch_is_enlarged_in_pieces_with_the_same_pixels(antialias, monkeypatch):
    resize, crop, images = Resize(100, antialias=antialias), CenterCrop(8), noise(2, 20, count=64)
    whole = resize(images)
    monkeypatch.setattr("zoo_spark_serving.processing.fused.WORKING_PIXELS", 2**18)
    monkeypatch.setattr("zoo_spark_serving.processing.resampling._BAND_PIXELS", 2**13)
    tracemalloc.start()
    try:
        got, (_, peak) = chain([resize, crop])(images), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(got, crop(whole))
    assert peak < whole.nbytes / 4
