"""Payloads through a Scorer, locally and on Spark."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch

import zoo_spark_serving as zs
from tests.codecs.protos import infer_outputs
from tests.codecs.samples import b64, image_file, ipc, noise, requests_for

VECTOR = np.array([1, 2.5, -3], np.float32)
REQUESTS = requests_for(VECTOR)
INPUTS = {"x": zs.TensorSpec("float32", (3,))}


def doubler(**options):
    return zs.Scorer(lambda x: x * 2, inputs=INPUTS, **options)


def predictions(scorer, values, **options):
    table = scorer.predict(values, **options)
    assert table["error"].to_pylist() == [None] * len(values)
    return table["prediction"].to_pylist()


def test_one_column_mixes_all_formats():
    rows = list(REQUESTS.values()) * 10
    assert predictions(doubler(), rows) == [[2, 5, -6]] * len(rows)
    assert predictions(doubler(format="raw"), [VECTOR.tobytes()]) == [[2, 5, -6]]


def test_a_bad_payload_costs_its_row_and_says_why():
    rows = [REQUESTS["npy"], REQUESTS["npy"][:-1], b"cat.jpg", REQUESTS["seldon"]]
    good, cut, path, other = doubler().predict(rows).to_pylist()
    assert good["prediction"] == other["prediction"] == [2, 5, -6]
    assert cut["error"] == {"stage": "decode", "message": "npy array: float32[3] needs 12 bytes, found 11"}
    assert "x: float32[3]" in path["error"]["message"] and "allowed_root=" in path["error"]["message"]


class Kind(torch.nn.Module):
    def forward(self, s):
        dense = s.to_dense().flatten(1)
        return torch.cat([dense, torch.full((len(dense), 1), float(s.is_sparse))], dim=1)


@pytest.mark.parametrize("sparse", [False, True])
def test_sparse_input_arrives_as_its_spec_asks(sparse):
    scorer = zs.Scorer(Kind(), inputs={"s": zs.TensorSpec("float32", (2, 2), sparse=sparse)})
    row = json.dumps({"instances": [{"s": {"shape": [2, 2], "data": [7], "indices": [[1, 0]]}}]})
    assert predictions(scorer, [row, "[[0, 1], [0, 0]]"]) == [[0, 0, 7, 0, sparse], [0, 1, 0, 0, sparse]]


def test_text_images_and_paths(tmp_path):
    lengths = zs.Scorer(lambda t: np.array([len(each) for each in t]), inputs={"t": zs.TensorSpec("string")})
    rows = ["hello", "[1]", '{"strData": "hi"}']
    assert predictions(lengths, rows) == [5, 3, 17]
    assert predictions(lengths, rows, many=True) == [[5], [3], [2]]
    assert predictions(lengths, [row.encode() for row in rows] + [b"\x2a\x02hi"]) == [5, 3, 2, 2]
    assert predictions(lengths, ["\ufeffa"]) + predictions(lengths, ["\ufeffa".encode()]) == [2, 1]

    file, red = image_file(noise()), int(noise()[0, 0, 0])
    (tmp_path / "a.png").write_bytes(file)
    corner = {"model": lambda x: x[:, 0, 0, 0], "inputs": {"x": zs.TensorSpec("uint8", (None, None, 3))}}
    rows = [b64(file), json.dumps({"binData": b64(file)})]
    assert predictions(zs.Scorer(**corner), rows) == [red, red]
    assert predictions(zs.Scorer(**corner, allowed_root=tmp_path), ["a.png"]) == [red]


def test_every_example_reaches_the_model(payloads):
    def first_values(*tensors, **named):
        first, *_ = *tensors, *named.values()
        return np.array([str(each.ravel()[0]) for each in first], object)

    for entry in json.loads((payloads / "index.json").read_text()):
        payload = (payloads / entry["file"]).read_bytes()
        if "error" in entry:
            assert doubler().predict([payload])["error"][0]["stage"].as_py() == "decode", entry["file"]
            continue
        listed = entry["instances"][0]["tensors"]
        batched = entry["file"].startswith(("kserve", "tf-serving-col", "seldon-t", "seldon-nd"))
        inputs = {
            each["name"] or str(at): zs.TensorSpec(each["dtype"], [None] * (len(each["shape"]) - batched))
            for at, each in enumerate(listed)
        }
        (results,) = predictions(zs.Scorer(first_values, inputs=inputs), [payload], many=True)
        assert len(results) == (listed[0]["shape"][0] if batched else len(entry["instances"])), entry["file"]
        if "values" in listed[0]:
            first = np.array(listed[0]["values"][0], listed[0]["dtype"].replace("string", "str"))
            assert results[0] == str(first[()]), entry["file"]


def scored(spark, scorer, payloads, **options):
    frame = spark.createDataFrame(list(enumerate(payloads)), "id int, payload binary").coalesce(1)
    return sorted(scorer.transform(frame, "payload", **options).collect())


def test_spark_answers_each_row_in_its_own_protocol(spark):
    wrong = requests_for(np.ones(4, np.float32))
    rows = scored(spark, doubler(), [*REQUESTS.values(), *wrong.values(), None], reply="auto")
    good = dict(zip(REQUESTS, (bytes(row.reply) for row in rows), strict=False))
    bad = dict(zip(wrong, rows[len(REQUESTS) :], strict=False))

    assert infer_outputs(good.pop("kserve-protobuf")) == {"output0": [[2, 5, -6]]}
    for format, reply in good.items():
        (tensor,) = zs.decode(reply, "auto" if format.startswith(("zoo", "mlflow")) else format)[0].values()
        assert tensor.ravel().tolist() == [2, 5, -6], format
    assert json.loads(good["seldon"])["meta"] == {"puid": "p1"}
    assert json.loads(good["kserve-v2"])["id"] == "k1"

    assert bytes(bad.pop("zoo-arrow").reply) == b"NaN"
    for format, row in bad.items():
        assert row.prediction is None and row.error.message.encode() in bytes(row.reply), format
    assert json.loads(bytes(bad["seldon"].reply))["meta"] == {"puid": "p1"}
    assert "error" in json.loads(bytes(rows[-1].reply))


def test_spark_answers_requests_of_several_instances(spark):
    grid = [[1.0, 2.0, 3.0], [6.0, 5.0, 4.0]]
    payloads = [
        json.dumps({"instances": grid}).encode(),
        json.dumps({"data": {"ndarray": grid}}).encode(),
        zs.encode({"x": grid}, "kserve-v2").encode(),
        zs.encode({"0": grid}, "npy"),
        ipc(pa.table({"x": grid})),
    ]
    scorer = doubler(postprocess=zs.processing.TopK(1, labels=["a", "b", "c"]))
    rows = scored(spark, scorer, payloads, many=True, reply="auto")
    assert [[best.label for (best,) in row.prediction] for row in rows] == [["c", "a"]] * len(payloads)
    for row in rows:
        labels = [each["label"].ravel().tolist() for each in zs.decode(bytes(row.reply))]
        assert [label for each in labels for label in each] == ["c", "a"]
