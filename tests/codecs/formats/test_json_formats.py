import json
import math

import numpy as np
import pytest

from tests.codecs.samples import assert_tensors, b64, requests_for
from zoo_spark_serving import DecodeError, Limits, TensorSpec, decode
from zoo_spark_serving.codecs import read
from zoo_spark_serving.codecs.base import DecodeOptions
from zoo_spark_serving.core.tensors import SparseTensor


def kserve(datatype, data, shape=(2,)):
    return json.dumps({"inputs": [{"name": "x", "shape": shape, "datatype": datatype, "data": data}]})


def tftensor(dtype, size, **values):
    return json.dumps({"data": {"tftensor": {"dtype": dtype, "tensorShape": {"dim": [size]}, **values}}})


def sparse(shape, data, indices):
    return json.dumps({"instances": [{"s": {"shape": shape, "data": data, "indices": indices}}]})


@pytest.mark.parametrize(
    ("payload", "dtype", "values"),
    [
        ("[1, 2]", "int64", [1, 2]),
        ("[1, 2.5]", "float64", [1, 2.5]),
        ("7", "int64", 7),
        ("[9223372036854775807, -9223372036854775808]", "int64", [2**63 - 1, -(2**63)]),
        ("[9007199254740992, 0.5, 1e30]", "float64", [2**53, 0.5, 1e30]),
        ("[NaN, Infinity, -Infinity, 1]", "float64", [math.nan, math.inf, -math.inf, 1]),
        ("[true, false]", "bool", [True, False]),
        ('["1", "2"]', "object", ["1", "2"]),
        (json.dumps({"x": ['a:\\"' + "[{" * 40, "\\"]}), "object", ['a:\\"' + "[{" * 40, "\\"]),
        ('{"data": {"tensor": {"values": ["NaN", 1]}}}', "float64", [math.nan, 1]),
        (tftensor("DT_INT64", {"size": "2"}, int64Val=["9007199254740993", 1]), "int64", [2**53 + 1, 1]),
        (tftensor("DT_FLOAT", {"size": 3}, float_val=[0.5]), "float32", [0.5] * 3),
        (tftensor("DT_HALF", {"size": 1}, halfVal=[0x3C00]), "float16", [1]),
        (tftensor("DT_STRING", {"size": 1}, stringVal=[b64(b"hi")]), "object", ["hi"]),
        ('{"strData": "[1]"}', "object", "[1]"),
        ('{"jsonData": {"a": [1]}}', "int64", [1]),
        (kserve("UINT64", [2**64 - 1, 0]), "uint64", [2**64 - 1, 0]),
        (kserve("INT8", [[1.0], [2]], (2, 1)), "int8", [[1], [2]]),
        (sparse([3], [1.0, 2.0], [[2], [2]]), "float64", [0, 0, 3]),
        (sparse([1, 2], [], []), "float64", [[0, 0]]),
        ("[[903,0.125][12,0.0625]]", "float64", [[903, 0.125], [12, 0.0625]]),
        ('{"predictions": ["{value=[[903,0.125]]}"]}', "float64", [[903, 0.125]]),
        ('{"data":[1.0,2.0],"shape":[1,1]}', "float32", [1, 2]),
    ],
)
def test_values(payload, dtype, values):
    (tensor,) = decode(payload)[0].values()
    np.testing.assert_array_equal(tensor, np.array(values, dtype), strict=True)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("[9223372036854775808]", "does not fit int64"),
        ("[-9223372036854775809]", "does not fit int64"),
        ("[100000000000000000000001, 0.5]", "among floats"),
        ("[9007199254740993, 0.5]", "among floats"),
        ("[1e999]", "too large"),
        ("[1, null]", "null at element 1"),
        ("[1, true]", "mixes numbers and booleans"),
        ('[1, "2"]', "mixes numbers and strings"),
        ("[[1], 2]", "ragged"),
        ("[[[1], [2]], [[3], [4, 5]]]", "ragged"),
        ('{"x": [1], "x": [2]}', "duplicate key 'x'"),
        ('{"instances": [{"y": 1}, {"x": 1, "\\u0078": 2}]}', "duplicate key 'x'"),
        ('["\\ud800"]', "not valid JSON"),
        ("[1, 2", "cut short"),
        ("[1]\n[2]", "one JSON document"),
        ("[" * 100_000, "max_nesting"),
        ('{"a":' * 100_000, "max_nesting"),
        ('{"instances": [[1], [null]]}', "instance 1: .*null"),
        ('{"instances": [{"b64": "a*b="}]}', "not valid base64: character 2"),
        (sparse([4, 4], [1, 2, 3], [[0, 1, 2], [0, 1, 2]]), "one row per entry"),
        (sparse([4], [1], [[-1]]), "index -1 is outside axis 0"),
        (sparse([4], [1], [[0.5]]), "integer indices"),
        (sparse([10**9, 10**9], [1], [[0, 0]]), "max_elements"),
        (kserve("INT8", [1, 128]), "128, which does not fit int8"),
        (kserve("INT32", [1, 1.5]), "declared int32 but holds 1.5"),
        (kserve("FP32", [1, "2"]), "declared float32 but holds '2'"),
        (kserve("FP16", [1, 1e6]), "does not fit float16"),
        (kserve("FP32", [[1, 2, 3], [4, 5, 6]], (3, 2)), "nested as"),
        (tftensor("DT_FLOAT", {"size": 3}, floatVal=[1, 2]), "needs 3 values, found 2"),
        (tftensor("DT_DOUBLE", {"size": 2**28}, doubleVal=[1]), "max_payload_bytes"),
        ('{"strData": "a", "binData": "YQ=="}', "one payload"),
        ('{"error": "limited"}', "error reply: limited"),
    ],
    ids=lambda value: value[:40],
)
def test_refusals(payload, message):
    with pytest.raises(DecodeError, match=message):
        decode(payload)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", ["json", "zoo-json", "tf-serving", "seldon", "kserve-v2"])
def test_json_as_editors_save_it(format, encoding):
    clean = requests_for(np.array([1, 2.5], np.float32))[format]
    pretty = json.dumps(json.loads(clean), indent=2, sort_keys=True).replace("\n", "\r\n")
    for read_as in (format, "auto"):
        (tensor,) = decode(f"\r\n{pretty}\r\n\r\n".encode(encoding), read_as)[0].values()
        assert tensor.ravel().tolist() == [1, 2.5]


def test_sparse_stays_sparse_whatever_its_shape():
    _, request = read(sparse([10**9, 10**9], [1.5, 2], [[0, 1], [7, 3]]), None, DecodeOptions())
    tensor = request.instances[0]["s"]
    assert isinstance(tensor, SparseTensor)
    assert tensor.indices.tolist() == [[0, 7], [1, 3]]


@pytest.mark.parametrize("instance", [[1, 2, 3, 4], {"s": {"shape": [4], "data": [], "indices": []}}])
def test_limits_bound_the_sum_over_instances(instance):
    payload = json.dumps({"instances": [instance] * 3})
    assert len(decode(payload, limits=Limits(max_elements=12))) == 3
    with pytest.raises(DecodeError, match="max_elements"):
        decode(payload, limits=Limits(max_elements=11))


def test_seldon_columns_split_when_mixed_or_named_like_the_inputs():
    mixed = '{"data": {"names": ["age", "city"], "ndarray": [[31, "Oslo"], [40, "Rome"]]}}'
    assert_tensors(decode(mixed)[0], {"age": [31, 40], "city": np.array(["Oslo", "Rome"], object)})
    numeric = '{"data": {"names": ["b", "a"], "tensor": {"shape": [2, 2], "values": [1, 2, 3, 4]}}}'
    inputs = {name: TensorSpec("float32") for name in "ab"}
    assert_tensors(decode(numeric, inputs=inputs)[0], {"b": [1, 3], "a": [2, 4]})
