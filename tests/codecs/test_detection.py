import base64
import gzip
import pickle

import numpy as np
import pytest

from tests.codecs.samples import b64, image_file, noise, requests_for
from zoo_spark_serving import DecodeError, Limits, TensorSpec, decode
from zoo_spark_serving.codecs import UnknownFormatError, read
from zoo_spark_serving.codecs.base import DecodeOptions

VECTOR = np.array([-1.5, 1e30, 3], np.float32)
NUMBERS, TEXT = {"x": TensorSpec("float32", (3,))}, {"text": TensorSpec("string")}
REQUESTS = requests_for(VECTOR)


@pytest.mark.parametrize("format", REQUESTS)
def test_auto_tells_every_format(format):
    codec, request = read(REQUESTS[format], None, DecodeOptions(inputs=NUMBERS))
    (tensor,) = request.instances[0].values()
    assert (codec.name, tensor.ravel().tolist()) == (format, VECTOR.tolist())


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
        lambda data: f"data:application/octet-stream;base64,{b64(data)}",
        lambda data: f"\ufeff\n  {b64(data)}\n\n",
        lambda data: b64(data).encode("utf-16"),
    ],
    ids=["wrapped", "url-safe, unpadded", "data URI", "BOM and blank lines", "UTF-16"],
)
def test_base64_as_people_send_it(spell):
    for data in (base64.b64decode(REQUESTS["zoo-arrow"]), REQUESTS["npy"]):
        (tensor,) = decode(spell(data))[0].values()
        assert tensor.tolist() == VECTOR.tolist()
    np.testing.assert_array_equal(decode(spell(image_file(noise())))[0]["0"], noise())


@pytest.mark.parametrize(
    "text",
    ["hello", "", "42", "NaN", "[1, 2]", '{"a": 1}', "{oops", "/" * 50, "BMW " * 9, b64(image_file(noise()))],
    ids=lambda text: text[:12],
)
def test_a_string_input_takes_plain_text_as_it_is(text):
    assert decode(text, inputs=TEXT)[0]["0"].item() == text


@pytest.mark.parametrize(
    "payload", ['{"instances": ["hi"]}', '{"strData": "hi"}', '{"text": "hi"}', '{"inputs": "hi"}']
)
def test_a_string_input_still_takes_requests(payload):
    assert [each.item() for each in decode(payload, inputs=TEXT)[0].values()] == ["hi"]


@pytest.mark.parametrize("payload", ['{"instances": ["h', '{"text": "h'])
def test_a_cut_request_is_not_taken_for_text(payload):
    with pytest.raises(DecodeError, match="cut short"):
        decode(payload, inputs=TEXT)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("images/cat.jpg", "file path.*allowed_root="),
        ("s3://bucket/cat", "file path.*allowed_root="),
        ("C:\\data\\cat", "file path.*allowed_root="),
        ("a fine film", "plain text.*format='text'.*preprocess="),
        ("1.5, 2, 3", "row of numbers.*JSON list"),
        ("", "empty"),
        (VECTOR.tobytes(), "12 bytes of binary.*format='raw'"),
        (b"[\x00\x80?" * 3, "12 bytes of binary.*format='raw'"),
        (b"{\x14\xae?" * 3, "12 bytes of binary.*format='raw'"),
        (b64(VECTOR.tobytes() * 2), "base64.*unbase64"),
        (pickle.dumps([1]), "pickle.*never loaded"),
        (gzip.compress(b"[1]", mtime=0), "gzip"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC image.*convert"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_unknown_payload_is_described(payload, message):
    with pytest.raises(UnknownFormatError, match=message) as caught:
        decode(payload, inputs=NUMBERS)
    assert "The model takes x: float32[3]" in str(caught.value)


def test_raw_takes_its_shape_from_the_signature():
    payload = np.arange(6, dtype="<i2").tobytes()
    free = {"x": TensorSpec("int16", (2, None))}
    assert decode(payload, "raw", inputs=free)[0]["0"].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(DecodeError, match=r"10 bytes.*a multiple of 4"):
        decode(payload[:10], "raw", inputs=free)
    for inputs in (None, {"x": TensorSpec("int16", (None, None))}, TEXT):
        with pytest.raises(DecodeError, match="inputs= must declare"):
            decode(payload, "raw", inputs=inputs)


def test_the_size_limit_counts_bytes():
    with pytest.raises(DecodeError, match="8 bytes, over the limit"):
        decode("éééé", "text", limits=Limits(max_payload_bytes=7))


def test_only_a_byte_order_mark_makes_a_payload_utf16_or_utf32():
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert decode("ça".encode(encoding), inputs=TEXT)[0]["0"].item() == "ça"
    assert decode("a\0b\0", inputs=TEXT)[0]["0"].item() == "a\0b\0"


def test_binary_data_may_start_like_utf16():
    payload = b"\xff\xfe\x00\xd8" * 3
    assert decode(payload, inputs={"b": TensorSpec("bytes")})[0]["0"].item() == payload
    with pytest.raises(UnknownFormatError, match="12 bytes of binary"):
        decode(payload, inputs=NUMBERS)
    with pytest.raises(DecodeError, match="not valid UTF-16"):
        decode(payload, inputs=TEXT)
