import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, features

from tests.codecs.samples import b64, image_file, noise
from zoo_spark_serving import DecodeError, Limits, TensorSpec, decode, encode

AVIF = ["AVIF"] if "avif" in features.get_supported_modules() else []
KINDS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", *AVIF]
PNG = image_file(noise())


def pixels(payload, **options):
    (tensor,) = decode(payload, **options)[0].values()
    return tensor


def palette():
    image = Image.new("P", (8, 6), 1)
    image.putpalette([0, 0, 0, 200, 120, 40])
    return image


def png(width, height, depth, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return PNG[:8] + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        *((image_file(Image.new("RGB", (8, 6), (200, 120, 40)), kind), (200, 120, 40)) for kind in KINDS),
        (image_file(Image.new("CMYK", (8, 6), (55, 135, 215, 0)), "JPEG"), (200, 120, 40)),
        (image_file(Image.new("RGBA", (8, 6), (200, 120, 40, 9))), (200, 120, 40)),
        (image_file(palette(), transparency=b"\x00\x80"), (200, 120, 40)),
        (png(8, 6, 16, (b"\0" + bytes([200, 0, 120, 0, 40, 0]) * 8) * 6), (200, 120, 40)),
        (image_file(Image.new("L", (8, 6), 77), "JPEG"), (77, 77, 77)),
        (image_file(Image.new("LA", (8, 6), (77, 3))), (77, 77, 77)),
        (image_file(np.full((6, 8), 77 * 257, np.uint16)), (77, 77, 77)),
        (image_file(Image.new("1", (8, 6), 1)), (255, 255, 255)),
    ],
    ids=[*KINDS, "CMYK", "alpha", "palette", "16-bit", "grey", "grey alpha", "16-bit grey", "1-bit"],
)
def test_every_mode_comes_out_as_rgb(file, colour):
    actual = pixels(file)
    assert (actual.shape, actual.dtype) == ((6, 8, 3), np.uint8)
    assert np.abs(actual.astype(int) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = image_file(noise(), kind, exif=exif)
    stored = np.asarray(Image.open(io.BytesIO(file)))
    turned = stored.transpose(1, 0, 2)
    upright = [
        stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1],
        turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1],
    ]  # fmt: skip
    np.testing.assert_array_equal(pixels(file), upright[orientation - 1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_an_error_even_where_pillow_was_told_to_pad(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = image_file(noise(64, 64), kind)
    with pytest.raises(DecodeError, match="truncated"):
        decode(file[: len(file) * 2 // 3])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("kind", KINDS)
def test_the_element_limit_applies(kind):
    with pytest.raises(DecodeError, match=r"\[6, 8, 3\], over the limit"):
        decode(image_file(noise(), kind), limits=Limits(max_elements=143))


def test_a_vast_image_is_refused_by_its_header():
    with pytest.raises(DecodeError, match="max_elements"):
        decode(png(60_000, 60_000, 8, b""))


@pytest.mark.parametrize(
    "payload",
    [
        PNG,
        f"data:image/png;base64,{b64(PNG)}",
        json.dumps({"instances": [{"image": b64(PNG)}]}),
        json.dumps({"instances": [{"b64": b64(PNG)}]}),
        json.dumps({"binData": b64(PNG)}),
        encode({"image": PNG}, "zoo-arrow"),
    ],
    ids=["bytes", "data URI", "zoo-json", "tf-serving", "seldon", "zoo-arrow"],
)
def test_an_image_in_a_request_is_pixels_unless_the_input_is_bytes(payload):
    np.testing.assert_array_equal(pixels(payload), noise())
    assert pixels(payload, inputs={"file": TensorSpec("bytes")}).item() == PNG


def test_a_string_input_keeps_base64_and_so_does_tf_serving():
    payload = json.dumps({"instances": [{"x": b64(PNG)}]})
    assert pixels(payload, inputs={"x": TensorSpec("string")}).item() == b64(PNG)
    assert pixels(payload, format="tf-serving").item() == b64(PNG)


def test_a_batch_of_images_of_different_sizes_becomes_instances():
    files = [{"b64": b64(image_file(noise(size, size)))} for size in (2, 3)]
    instances = decode(json.dumps({"inputs": {"image": files, "n": [7, 8]}}))
    assert [(each["image"].shape, each["n"].item()) for each in instances] == [((2, 2, 3), 7), ((3, 3, 3), 8)]


@pytest.mark.parametrize("kind", ["TIFF", "TIFF with LZW", *AVIF])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_that_pillow_turns_by_itself_is_turned_once(kind, orientation):
    exif, stored = Image.Exif(), np.kron(noise(2, 3), np.ones((16, 16, 1), np.uint8))
    exif[0x0112] = orientation
    upright = pixels(
        image_file(stored, exif=exif)
    )  # This comes first, since saving an AVIF changes ``exif``.
    options = {"compression": "tiff_lzw"} if "LZW" in kind else {"quality": 100, "subsampling": "4:4:4"}
    file = image_file(stored, kind[:4], exif=exif, **({} if kind == "TIFF" else options))
    np.testing.assert_allclose(pixels(file).astype(int), upright, atol=3 if kind == "AVIF" else 0)


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_the_first_frame_or_page_is_read(kind):
    first, second = (Image.new("RGB", (8, 6), colour) for colour in ("red", "blue"))
    assert (pixels(image_file(first, kind, save_all=True, append_images=[second])) == (255, 0, 0)).all()


@pytest.mark.parametrize("order", "<>")
def test_a_tiff_of_16_bits_is_scaled(order):
    assert (pixels(image_file(np.full((6, 8), 77 * 256 + 3, f"{order}u2"), "TIFF")) == 77).all()


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_tiff_of_measurements_is_refused(dtype):
    with pytest.raises(DecodeError, match=r"32-bit values that are not plain colours.*preprocess="):
        pixels(image_file(np.full((6, 8), 300, dtype), "TIFF"))


@pytest.mark.parametrize("kind", ["GIF", "TIFF", *AVIF])
def test_the_newer_kinds_keep_to_the_limits(kind):
    with pytest.raises(DecodeError, match="max_"):
        pixels(image_file(noise(64, 64), kind), limits=Limits(max_elements=64 * 64))


@pytest.mark.parametrize(
    "text", ["GIF89a is the newer version", "GIF87a\r\n\tand so on", "II* grade, listed"]
)
def test_a_text_that_begins_like_an_image_stays_a_text(text):
    assert pixels(text.encode(), inputs={"text": TensorSpec("string")}).item() == text
