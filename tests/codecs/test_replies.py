import base64
import io
import json
import math

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from tritonclient import http as triton

from tests.codecs.samples import assert_tensors, b64, image_file, noise, requests_for, saved
from zoo_spark_serving import ConfigError, TensorSpec, decode, encode
from zoo_spark_serving.codecs import FORMATS, codec_for, read, reply_target
from zoo_spark_serving.codecs.base import Answer, DecodeOptions
from zoo_spark_serving.core.errors import InputError

OPTIONS = DecodeOptions(inputs={"x": TensorSpec("float32", (2,))})
REQUESTS = requests_for(np.array([1, 2], np.float32))
SCORES = {"0": np.array([0.5, 0.25], np.float32)}
TOP = {"label": np.array(["cat", "dog"], object), "score": SCORES["0"]}


def answer(payload, outputs, format="auto"):
    codec, request = read(payload, codec_for(format), OPTIONS)
    return codec.reply(Answer(outputs, None, "v7", request.context))


def written(format, *outputs):
    return codec_for(format).reply(Answer(list(outputs), None, "v7"))


@pytest.mark.parametrize(
    ("payload", "outputs", "expected"),
    [
        ("[1, 2]", [SCORES], [0.5, 0.25]),
        ("[[1, 2]]", [SCORES], [[0.5, 0.25]]),
        (image_file(noise()), [TOP], {"label": ["cat", "dog"], "score": [0.5, 0.25]}),
        (REQUESTS["zoo-json"], [SCORES] * 2, {"predictions": [[0.5, 0.25]] * 2}),
        ('{"instances": [[1]]}', [TOP], {"predictions": [{"label": ["cat", "dog"], "score": [0.5, 0.25]}]}),
        ('{"instances": []}', [], {"predictions": []}),
        ('{"inputs": [[1]]}', [SCORES], {"outputs": [[0.5, 0.25]]}),
        ('{"inputs": [[1]]}', [TOP], {"outputs": {"label": [["cat", "dog"]], "score": [[0.5, 0.25]]}}),
        ('{"inputs": [1]}', [{"a_bytes": np.array("hi", object)}], {"outputs": [{"b64": b64(b"hi")}]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_replies(payload, outputs, expected):
    assert json.loads(answer(payload, outputs)) == expected


@pytest.mark.parametrize(
    ("payload", "format"),
    [
        (REQUESTS["zoo-json"], "zoo-json"),
        (json.dumps({"instances": [{"x": b64(image_file(noise()))}]}), "auto"),
    ],
    ids=["named", "only Zoo sends this"],
)
def test_zoo_http_replies_quote_each_result(payload, format):
    (prediction,) = json.loads(answer(payload, [SCORES], format))["predictions"]
    assert json.loads(json.loads(prediction)["value"]) == {"data": [0.5, 0.25], "shape": [2]}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"auto", "raw"}))
def test_every_reply_keeps_nan_for_any_number_of_instances(format, count):
    values = np.array([math.nan, -math.inf, 1.5], np.float32)
    instances = decode(written(format, *[{"0": values}] * count))
    flat = np.concatenate([tensor.ravel() for each in instances for tensor in each.values()])
    np.testing.assert_array_equal(flat, np.tile(values, count))


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"auto", "raw"}))
def test_every_reply_holds_labels(format):
    reply = written(format, TOP, TOP)
    assert b"dog" in reply or "dog".encode("utf-32-le") in reply


def test_seldon_keeps_kind_and_meta_and_names_its_columns():
    meta = {"puid": "p", "tags": {"n": 2**70}}
    reply = json.loads(
        answer(json.dumps({"meta": meta, "data": {"names": ["a"], "ndarray": [[1]]}}), [SCORES])
    )
    assert reply == {
        "meta": meta,
        "status": {"code": 200, "status": "SUCCESS"},
        "data": {"names": ["t:0", "t:1"], "ndarray": [[0.5, 0.25]]},
    }
    tensor = json.loads(answer(REQUESTS["seldon"], [{"0": np.array([math.nan])}]))["data"]["tensor"]
    assert tensor == {"shape": [1, 1], "values": ["NaN"]}
    assert json.loads(answer(REQUESTS["seldon"], [{"0": TOP["label"]}]))["data"]["ndarray"] == [
        ["cat", "dog"]
    ]
    proto = json.loads(answer(encode(SCORES, "seldon"), [SCORES]))["data"]["tftensor"]
    assert proto["tensorContent"] == b64(SCORES["0"].tobytes())
    assert json.loads(answer('{"jsonData": [1, 2]}', [SCORES]))["jsonData"] == [0.5, 0.25]


def test_an_unreadable_request_is_answered_in_its_protocol():
    def failure(payload):
        codec, context = reply_target(payload, None, OPTIONS)
        return codec.reply(Answer(None, "why", "v7", context))

    seldon = json.loads(failure('{"meta": {"puid": "p"}, "data": {"ndarray": [[1], []]}}'))
    assert (seldon["meta"], seldon["status"]["status"], seldon["status"]["info"]) == (
        {"puid": "p"},
        "FAILURE",
        "why",
    )
    assert json.loads(failure(REQUESTS["seldon"][:-9]))["status"]["code"] == 400
    assert failure(REQUESTS["zoo-arrow"][:-99]) == b"NaN"
    assert json.loads(failure(REQUESTS["ndlist"][:-1]))["message"] == "why"
    assert pa.ipc.open_stream(failure(REQUESTS["arrow"][:-20])).read_all().to_pylist() == [{"error": "why"}]
    for payload in (None, "???", "\ud800", REQUESTS["kserve-v2"][:-5], REQUESTS["zoo-json"][:-5]):
        assert json.loads(failure(payload)) == {"error": "why"}


def test_zoo_result_forms():
    grid = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones((1, 1, 2), np.float32)}
    batches = pa.ipc.open_stream(base64.b64decode(written("zoo-arrow", grid)))
    assert [batch.to_pydict() for batch in batches] == [
        {"data": [0, 1, 2, 3, 4, 5], "shape": [2, 3, None, None, None, None]},
        {"data": [1, 1], "shape": [1, 2]},
    ]
    assert written("zoo-result:text", SCORES) == b'{"data":[0.5,0.25],"shape":[2]}'
    assert written("zoo-result:topN(2)", {"0": np.array([0.25, 0, 0.5])}) == b"[[2,0.5][0,0.25]]"
    assert written("zoo-result:topN(1)", {**TOP, "label": np.array([9, 4])}) == b"[[9,0.5]]"
    assert decode(written("zoo-result", {"0": np.array([2**24 + 1])}))[0]["0"].tolist() == [2**24 + 1]
    with pytest.raises(ConfigError, match="arrow, client, text and topN"):
        codec_for("zoo-result:top5")


@pytest.mark.parametrize(
    ("outputs", "dtype"),
    [
        ([[0.5, 2.0], [True], [2**24]], "float32"),
        ([[2**24 + 1], [-(2**63)]], "int64"),
        ([np.array([2**64 - 1], np.uint64), [1]], "uint64"),
        ([[0.1, 1e300], [2**53]], "float64"),
    ],
)
def test_results_for_zoos_client_keep_every_value(outputs, dtype):
    outputs = {str(at): np.asarray(each) for at, each in enumerate(outputs)}
    (got,) = decode(written("zoo-result:client", outputs))
    assert [(each.dtype, each.tolist()) for each in got.values()] == [
        (dtype, each.tolist()) for each in outputs.values()
    ]


@pytest.mark.parametrize(
    ("instances", "message"),
    [
        ([TOP], "output 'label' holds text"),
        ([{"0": np.empty((0, 4))}], "output '0' is empty"),
        ([{"id": np.array([2**53 + 1]), **SCORES}], "none holds all these values"),
        ([SCORES, {"0": np.ones(3)}], "needs one shape"),
        ([], "without any output"),
    ],
)
def test_what_zoos_client_cannot_read_is_an_error(instances, message):
    with pytest.raises(InputError, match=message):
        written("zoo-result:client", *instances)


def test_numpy_and_safetensors_read_what_we_write():
    tensors = {"flag": np.array([True]), "x": np.ones((2, 3), ">f8").T, "n": np.array(7)}
    assert_tensors(dict(np.load(io.BytesIO(encode(tensors, "npz")))), tensors)
    loaded = safetensors.numpy.load(encode(tensors, "safetensors"))
    assert_tensors({name: loaded[name] for name in tensors}, tensors)
    assert np.load(io.BytesIO(answer(saved(np.save, np.ones(2)), [SCORES]))).tolist() == [0.5, 0.25]
    assert np.load(io.BytesIO(answer(saved(np.save, np.ones((1, 2))), [SCORES]))).tolist() == [[0.5, 0.25]]
    assert np.load(io.BytesIO(written("npy", TOP)))["label"].tolist() == ["cat", "dog"]
    assert list(safetensors.numpy.load(written("safetensors", TOP))) == ["score"]


def test_instances_of_different_shapes():
    ragged = [{"0": np.ones(1)}, {"0": np.ones(2)}]
    assert pa.ipc.open_stream(written("arrow", *ragged)).read_all().to_pydict() == {"0": [[1], [1, 1]]}
    assert json.loads(written("seldon", *ragged))["data"]["ndarray"] == [[1], [1, 1]]
    with pytest.raises(InputError, match=r"shapes \[1\] and \[2\]"):
        written("kserve-v2", *ragged)


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_both_ways(binary):
    tensors = {"x": np.array([[1.5, math.nan]], np.float32), "words": np.array([['é}"', ""]], object)}
    inputs = [
        triton.InferInput(name, [1, 2], datatype).set_data_from_numpy(tensors[name], binary_data=binary)
        for name, datatype in [("x", "FP32"), ("words", "BYTES")]
    ]
    body, _ = triton.InferenceServerClient.generate_request_body(inputs, request_id="42")
    assert_tensors(decode(body)[0], tensors)
    result = triton.InferenceServerClient.parse_response_body(answer(body, [TOP, TOP]))
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("42", "v7")
    assert result.as_numpy("label").tolist() == [["cat", "dog"]] * 2
    np.testing.assert_array_equal(result.as_numpy("score"), np.stack([SCORES["0"]] * 2), strict=True)


def test_kserve_gives_the_requested_outputs():
    def names(wanted, outputs):
        request = {**json.loads(REQUESTS["kserve-v2"]), "outputs": [{"name": name} for name in wanted]}
        return [each["name"] for each in json.loads(answer(json.dumps(request), [outputs]))["outputs"]]

    assert names([], SCORES) == ["output0"]
    assert names(["probabilities"], SCORES) == ["probabilities"]
    assert names(["score"], TOP) == ["score"]
    with pytest.raises(InputError, match="asks for outputs"):
        names(["score", "other"], TOP)
