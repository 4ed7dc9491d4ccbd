"""KServe's looser spellings, and the parameters that a request may carry."""

import json

import numpy as np
import pytest

import zoo_spark_serving as zs
from tests.codecs.protos import infer_outputs, infer_request
from tests.codecs.samples import b64

SUM = zs.Scorer(lambda x: x.sum(axis=1), inputs={"x": zs.TensorSpec("float32", (2,))})
LENGTH = zs.Scorer(lambda x: np.array([len(each) for each in x]), inputs={"x": zs.TensorSpec("string")})
SAME = zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec("float32", (4,))})


def kserve(shape, datatype, outputs=(), **values):
    return json.dumps(
        {"inputs": [{"name": "x", "shape": shape, "datatype": datatype, **values}], "outputs": outputs}
    )


@pytest.mark.parametrize(
    ("scorer", "payload", "expected"),
    [
        (LENGTH, kserve([-1], "BYTES", data=["abc", "d"]), [3, 1]),
        (LENGTH, kserve([1, 3], "BYTES", data=["abc"]), [3]),
        (LENGTH, kserve([1, 2], "BYTES", data=["é"]), [1]),
        (LENGTH, kserve([11], "BYTES", data="abc"), [3]),
        (LENGTH, kserve(1, "BYTES", data=["abc"]), [3]),
        (LENGTH, kserve([1], "BYTES", contents={"bytes_contents": [b64(b"abc")]}), [3]),
        (SUM, kserve([1, 2], "FP32", contents={"fp32_contents": [1, 2]}), [3]),
        (SUM, kserve(["1", "2"], "INT64", contents={"int64Contents": ["1", "2"], "boolContents": []}), [3]),
        (SUM, kserve([-1, 2], "FP32", data=[1, 2, 3, 4]), [3, 7]),
        (SUM, kserve([-1, 2], "FP32", data=[[1, 2]]), [3]),
        (SUM, kserve([-1], "FP32", data=[1, 2]), [3]),
        (SUM, kserve(2, "FP32", data=[1, 2]), [3]),
    ],
)
def test_kserve_as_its_projects_publish_it(scorer, payload, expected):
    (row,) = scorer.predict([payload], many=True).to_pylist()
    assert (row["error"], row["prediction"]) == (None, expected)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (kserve([1, 2], "BYTES", data=["abc"]), "needs 2 values, found 1"),
        (kserve([-1, 2], "FP32", data=[1, 2, 3]), "a multiple of 2 values, found 3"),
        (kserve([-1, -1], "FP32", data=[1]), "whole numbers from 0 up"),
        (kserve([-1, 0], "FP32", data=[]), "a multiple of 0"),
        (kserve(3, "FP32", data=[1, 2]), "needs 3 values, found 2"),
        (kserve([1], "FP32", contents={"int_contents": [1]}), "FP32 belongs in 'fp32_contents'"),
        (kserve([1], "INT8", contents={"int_contents": [300]}), "does not fit int8"),
        (
            kserve([1], "FP32", [{"name": "y", "parameters": {"classification": "2"}}], data=[1]),
            "number of classes",
        ),
        ('{"inputs": [{"name": "x"}]}', "datatype of input 'x'"),
        ('{"dataframe_records": [{"a": 1}], "params": {"k": 1}}', "no 'params'.*zs.Model"),
        ('{"inputs": [{"a": 1}], "params": {"k": 1}}', "no 'params'"),
    ],
)
def test_refusals(payload, message):
    with pytest.raises(zs.DecodeError, match=message):
        zs.decode(payload)


def test_tritons_classification():
    scores, asked = [1.1, 3.3, 0.5, 2.4], [{"name": "output0", "parameters": {"classification": 2}}]
    payloads = [
        kserve([1, 4], "FP32", asked, data=scores).encode(),
        infer_request({"x": np.array([scores], np.float32)}, classes={"y": 9}),
        kserve([1], "BYTES", asked, data=["abc"]).encode(),
    ]
    as_json, binary = SAME.predict(payloads[:2], reply="auto")["reply"].to_pylist()
    assert json.loads(as_json)["outputs"] == [
        {"name": "output0", "shape": [1, 2], "datatype": "BYTES", "data": ["3.300000:1", "2.400000:3"]}
    ]
    assert infer_outputs(binary) == {"y": [[b"3.300000:1", b"2.400000:3", b"1.100000:0", b"0.500000:2"]]}
    labels = zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec("string")})
    (row,) = labels.predict(payloads[2:], reply="auto").to_pylist()
    assert row["error"]["stage"] == "reply" and "classification needs scores" in row["error"]["message"]


@pytest.mark.parametrize("format", ["auto", "zoo-json"])
def test_only_the_default_signature_is_served_also_among_many_rows(format):
    names = ["serving_default"] * 20 + ["serving_defaulx", "", None, 3] * 10
    scorer = zs.Scorer(lambda x: x.sum(axis=1), inputs={"x": zs.TensorSpec("float32", (2,))}, format=format)
    rows = scorer.predict([json.dumps({"signature_name": name, "instances": [[1, 2]]}) for name in names])
    assert rows["prediction"].to_pylist() == [3] * 20 + [None, 3, 3, None] * 10
    assert "expected 'serving_default', got 'serving_defaulx'" in rows["error"][20]["message"].as_py()
