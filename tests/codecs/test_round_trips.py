import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.codecs.samples import assert_tensors, b64, noise
from zoo_spark_serving import ConfigError, TensorSpec, decode, encode
from zoo_spark_serving.core.errors import InputError

DTYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32",
    "float64",
]  # fmt: skip
NAMES = st.text("abcxyz_é😀 ", min_size=1, max_size=5)


def numbers(dtypes=DTYPES, min_side=0, **shape):
    shapes = hnp.array_shapes(min_dims=0, min_side=min_side, max_side=3, **shape)
    return hnp.arrays(st.sampled_from(dtypes), shapes)


STRINGS = hnp.arrays(object, hnp.array_shapes(min_dims=0, max_dims=2, max_side=2), elements=st.text())


def named(tensors):
    return st.dictionaries(NAMES, tensors, min_size=1, max_size=3)


def check(tensors, format, keeps_dtype):
    payload = encode(tensors, format)
    wrapped = [(b64(payload), "auto")] if isinstance(payload, bytes) else []
    for sent, read_as in [(payload, format), (payload, "auto"), *wrapped]:
        (actual,) = decode(sent, read_as)
        assert_tensors(actual, tensors)
        if keeps_dtype:
            assert [each.dtype for each in actual.values()] == [each.dtype for each in tensors.values()]


@pytest.mark.long
@pytest.mark.parametrize("format", ["ndlist", "npz", "safetensors", "arrow", "kserve-v2", "kserve-protobuf"])
@given(named(numbers()))
def test_typed_formats_keep_everything(format, tensors):
    check(tensors, format, keeps_dtype=True)


@pytest.mark.long
@pytest.mark.parametrize("format", ["npy", "seldon", "seldon-protobuf"])
@given(numbers())
def test_formats_of_one_tensor(format, tensor):
    check({"0": tensor}, format, keeps_dtype=True)


@pytest.mark.parametrize("format", ["json", "zoo-json", "tf-serving"])
@given(named(numbers([each for each in DTYPES if each != "uint64"], min_side=1) | STRINGS))
def test_untyped_json_keeps_values(format, tensors):
    check(tensors, format, keeps_dtype=False)


@pytest.mark.parametrize("format", ["ndlist", "arrow", "kserve-v2", "kserve-protobuf"])
@settings(max_examples=25)
@given(named(STRINGS))
def test_strings(format, tensors):
    check(tensors, format, keeps_dtype=True)


@settings(max_examples=25)
@given(named(numbers([each for each in DTYPES if each != "uint64"], min_side=1).filter(np.ndim) | STRINGS))
def test_mlflow(tensors):
    check(tensors, "mlflow", keeps_dtype=False)


@given(named(numbers(["float32"])))
def test_zoo_arrow(tensors):
    check(tensors, "zoo-arrow", keeps_dtype=True)


@pytest.mark.parametrize("format", ["zoo-result", "zoo-result:text"])
@given(st.lists(numbers(["float32"], min_side=2), min_size=1, max_size=3))
def test_zoo_results(format, outputs):
    check({str(position): each for position, each in enumerate(outputs)}, format, keeps_dtype=True)


@given(numbers(min_side=1))
def test_raw(tensor):
    inputs = {"x": TensorSpec(tensor.dtype, tensor.shape)}
    assert_tensors(decode(encode({"x": tensor}, "raw"), "raw", inputs=inputs)[0], {"0": tensor})


def test_image_and_text():
    check({"0": noise()}, "image", keeps_dtype=True)
    assert decode(encode({"0": "ça [va]"}, "text"), "text")[0]["0"] == "ça [va]"


@pytest.mark.parametrize(
    "format",
    [
        "json",
        "zoo-json",
        "tf-serving",
        "seldon",
        "kserve-v2",
        "arrow",
        "npz",
        "mlflow",
        "kserve-protobuf",
        "seldon-protobuf",
    ],
)
def test_bytes(format):
    check({"0": np.array([b"\xff\x00a", b"b"], object)}, format, keeps_dtype=True)


def test_zoo_arrow_strings_beside_tensors():
    check({"words": np.array(["a", "b"], object), "x": np.ones(2, np.float32)}, "zoo-arrow", True)


@pytest.mark.parametrize(
    ("tensors", "format", "message"),
    [
        ({"x": np.array([16777217])}, "zoo-arrow", "would change the integers"),
        ({"x": np.array(["a|b"])}, "zoo-arrow", "without '|'"),
        ({"a": [1], "b": [2]}, "npy", "one tensor, got 2"),
        ({"a": ["x"]}, "safetensors", "only numbers"),
        ({"a": np.array(["x\0"], object)}, "npy", "NUL"),
        ({"a": np.zeros((2, 2))}, "image", r"uint8\[height"),
        ({"a": [1j]}, "json", "complex"),
        ({}, "json", "at least one tensor"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tensors, format, message):
    with pytest.raises(InputError, match=message):
        encode(tensors, format)


def test_a_misspelt_format_gets_a_suggestion():
    with pytest.raises(ConfigError, match="did you mean 'zoo-json'"):
        decode("[1]", "zoo_json")
