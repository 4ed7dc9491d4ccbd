"""Seldon's and KServe's binary messages, against the protobuf library."""

import functools
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

import zoo_spark_serving as zs
from tests.codecs.protos import infer_outputs, infer_request, infer_response, seldon_document, seldon_message
from tests.codecs.samples import assert_tensors, b64
from tests.codecs.test_round_trips import DTYPES, STRINGS, named, numbers
from zoo_spark_serving.codecs import UnknownFormatError, codec_for, read
from zoo_spark_serving.codecs.base import Answer, DecodeOptions

X = np.array([[1, 2.5]], np.float32)
DOUBLER = zs.Scorer(lambda x: x * 2, inputs={"x": zs.TensorSpec("float32", (2,))})
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e300, 1e300) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


def replies(scorer, payloads, **options):
    return scorer.predict(payloads, reply="auto", **options)["reply"].to_pylist()


@pytest.mark.long
@settings(max_examples=40)
@given(named(numbers([each for each in DTYPES if each != "float16"]) | STRINGS), st.booleans())
def test_kserve_both_ways(tensors, raw):
    payload = infer_request(tensors, raw)
    as_json = json_format.MessageToDict(service_pb2.ModelInferRequest.FromString(payload))
    as_json["inputs"] = [{"shape": [], **each} for each in as_json["inputs"]]
    for sent in (json.dumps(as_json), payload):
        codec, request = read(sent, None, DecodeOptions())
        assert_tensors(request.instances[0], tensors)
        assert [each.dtype for each in request.instances[0].values()] == [
            each.dtype for each in tensors.values()
        ]
    written = infer_outputs(codec.reply(Answer([tensors], None, "v", request.context)))
    for name, tensor in tensors.items():
        expected = np.vectorize(str.encode, [object])(tensor) if tensor.dtype == object else tensor
        np.testing.assert_equal(written[name], [expected.tolist()])


@pytest.mark.parametrize("raw", [True, False])
def test_kserve_is_answered_in_kind(raw):
    payloads = [infer_request({"x": each}, raw, id="k") for each in (X, X[:, :1])]
    good, wrong, cut = map(infer_response, replies(DOUBLER, [*payloads, payloads[0][:-1]]))
    assert (good.model_name, good.id, bool(good.raw_output_contents)) == ("m", "k", raw)
    assert infer_outputs(good.SerializeToString()) == {"output0": [[2, 5]]}
    assert (
        wrong.id == "k"
        and not wrong.outputs
        and "expected shape [2]" in wrong.parameters["error"].string_param
    )
    assert "cut short" in cut.parameters["error"].string_param


def test_kserve_inputs_come_one_way():
    request = service_pb2.ModelInferRequest.FromString(infer_request({"x": X}, raw=False))
    request.raw_input_contents.append(X.tobytes())
    with pytest.raises(zs.DecodeError, match="got both"):
        zs.decode(request.SerializeToString())
    request.raw_input_contents.append(b"")
    with pytest.raises(zs.DecodeError, match="each of the 1 inputs, got 2"):
        zs.decode(request.SerializeToString())


@pytest.mark.parametrize(
    "message",
    [
        {"data": {"names": ["a", "b"], "tensor": {"shape": [1, 2], "values": [1, "-Infinity"]}}},
        {"data": {"ndarray": [[1, 2.5]]}},
        {
            "data": {
                "tftensor": {
                    "dtype": "DT_FLOAT",
                    "tensorShape": {"dim": [{"size": 1}, {"size": 2}]},
                    "floatVal": [3],
                }
            }
        },
        {"jsonData": {"x": [1, 2]}},
        {"data": {"ndarray": [[1, None]]}},
        {"strData": "text"},
        {"binData": b64(b"\xff")},
        {"status": {"code": 500, "info": "down", "status": "FAILURE"}, "data": {"ndarray": []}},
    ],
)
def test_seldon_answers_as_in_json(message):
    message = {"meta": {"puid": "p", "tags": {"t": [1, None]}, "routing": {"a": -1, "b": 0}}, **message}
    as_json, binary = replies(DOUBLER, [json.dumps(message).encode(), seldon_message(message)])
    assert seldon_document(binary) == seldon_document(seldon_message(json.loads(as_json)))
    assert seldon_document(binary)["meta"] == message["meta"]


@settings(max_examples=40)
@given(JSON_VALUES)
def test_any_json_value_comes_back(value):
    message = {"meta": {"tags": {"t": value}}, "data": {"ndarray": [[1, 2]]}}
    codec, request = read(seldon_message(message), None, DecodeOptions())
    assert seldon_document(codec.reply(Answer([], None, "v", request.context)))["meta"] == message["meta"]


def test_an_integer_that_a_double_would_change_is_refused():
    with pytest.raises(zs.InputError, match="would change the integer"):
        codec_for("seldon-protobuf").reply(Answer([{"0": np.array(2**53 + 1)}], None, "v"))


def test_two_messages_in_a_row_are_refused():
    for payload, format in [
        (infer_request({"x": X}), "kserve-protobuf"),
        (zs.encode({"0": X}, "seldon-protobuf"), "seldon-protobuf"),
    ]:
        with pytest.raises(zs.DecodeError, match="appears twice"):
            zs.decode(payload * 2, format)


def test_what_could_be_text_or_bytes_needs_its_format_named():
    text = "x" * 32
    bare = seldon_message({"strData": text})
    assert bare == f"* {text}".encode()
    with pytest.raises(UnknownFormatError):
        zs.decode(bare)
    takes_text = {"t": zs.TensorSpec("string")}
    with pytest.raises(zs.DecodeError, match='format="text" or format="seldon-protobuf"'):
        zs.decode(bare, inputs=takes_text)
    assert zs.decode(bare + b"x", inputs=takes_text)[0]["0"] == f"* {text}x"
    assert zs.decode(seldon_message({"strData": "hello"}), inputs=takes_text)[0]["0"] == "hello"
    assert zs.decode(bare, "seldon-protobuf")[0]["0"] == text
    for payload in (infer_request({"x": X}), seldon_message({"data": {"ndarray": [1]}})):
        assert zs.decode(payload, inputs={"b": zs.TensorSpec("bytes")})[0]["0"] == payload


def test_packed_numbers_are_never_taken_for_a_message():
    rng = np.random.default_rng(0)
    for first in b"\n\x12\x1a\x22\x2a":
        for size in rng.integers(1, 40, 300).tolist():
            with pytest.raises(UnknownFormatError):
                zs.decode(bytes([first, size]) + rng.bytes(size))


def test_limits():
    ones = np.ones((2, 5), np.int64)
    for payload in (
        infer_request({"a": ones[:1], "b": ones[:1]}),
        infer_request({"x": ones}, raw=False),
        seldon_message({"data": {"ndarray": ones.tolist()}}),
        seldon_message({"data": {"tensor": {"shape": [10], "values": [math.pi] * 10}}}),
    ):
        assert zs.decode(payload, limits=zs.Limits(max_elements=10))
        with pytest.raises(zs.DecodeError, match="max_elements"):
            zs.decode(payload, limits=zs.Limits(max_elements=9))
    with pytest.raises(zs.DecodeError, match="nested more than 3"):
        zs.decode(seldon_message({"data": {"ndarray": [[[[1]]]]}}), limits=zs.Limits(max_nesting=3))


def field(number, content):
    assert len(content) < 128
    return bytes([8 * number + 2, len(content)]) + content


def kserve_input(datatype, contents, shape=b"\x18\x01"):
    return field(5, field(1, b"x") + field(2, datatype) + shape + field(5, contents))


def test_the_keys_of_an_object_keep_their_order():
    """Tensors go to the inputs by position where no name matches, and the library's own maps have no order."""
    tensors = {name: np.array([1.5]) for name in "zyaqmbx"}
    assert list(zs.decode(zs.encode(tensors, "seldon-protobuf"))[0]) == list(tensors)


def test_numbers_need_not_be_packed():
    payload = kserve_input(b"FP32", b"".join(b"\x35" + each.tobytes() for each in X[0]), shape=b"\x18\x02")
    assert zs.decode(payload)[0]["x"].tolist() == [1, 2.5]


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (kserve_input(b"INT32", field(2, b"\x81\x80\x80\x80\x10")), "4294967297, which does not fit int32"),
        (kserve_input(b"INT32", field(2, b"\x01") + b"\x15\0\0\0\0"), "field 2 with wire type 5"),
        (field(3, b"\xff") + kserve_input(b"INT32", field(2, b"\x01")), "'id'.*not valid UTF-8"),
    ],
    ids=["too large", "wrong wire type", "not text"],
)
def test_what_the_library_would_let_through_is_refused(payload, message):
    with pytest.raises(zs.DecodeError, match=message):
        zs.decode(payload)


def test_objects_may_be_nested_as_deeply_as_the_limit_allows():
    def request(depth):
        tag = functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)
        document = {"meta": {"tags": {"t": tag}}, "data": {"ndarray": [1]}}
        _, parsed = read(json.dumps(document), None, DecodeOptions(zs.Limits(max_nesting=99)))
        return codec_for("seldon-protobuf").reply(Answer([{"0": X}], None, "v", parsed.context))

    assert zs.decode(request(zs.Limits().max_nesting))
    with pytest.raises(zs.DecodeError, match="nested"):
        zs.decode(request(zs.Limits().max_nesting + 1), "seldon-protobuf")


def test_protobuf_is_imported_late_and_may_be_pure_python():
    program = """
import sys, numpy as np, zoo_spark_serving as zs
assert zs.decode("[1]") and "google.protobuf" not in sys.modules
for format in ("seldon-protobuf", "kserve-protobuf"):
    assert zs.decode(zs.encode({"0": np.array([[1, 2.5]])}, format))[0]["0"].tolist() == [[1, 2.5]]
"""
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
