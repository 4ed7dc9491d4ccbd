"""Any bytes give tensors or DecodeError. Codecs are called directly, without the scorer's safety net."""

import base64
import json
import os
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from tests.codecs.protos import infer_request, seldon_message
from tests.codecs.samples import b64, image_file, ipc, noise, requests_for, tensor_message
from zoo_spark_serving import DecodeError, Limits, TensorSpec, encode
from zoo_spark_serving.codecs import codec_for, reply_target
from zoo_spark_serving.codecs.base import Answer, Cells, DecodeOptions
from zoo_spark_serving.codecs.detection import detect

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
LIMITS = Limits(max_payload_bytes=2**20, max_elements=2**18)
SIGNATURES = [
    None,
    {"x": TensorSpec("float32", (None,))},
    {"x": TensorSpec("string")},
    {"a": TensorSpec("float64"), "b": TensorSpec("bytes")},
]
ODD_BYTES = [b"\0", b"\xff", b"\x80", b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0" * 8, b"\1", b'"', b"[", b"}"]
ODD_VALUES = [
    None, True, -1, 0, 2**31, 2**63, 10**400, 0.5, float("nan"), "", "x", "1", [], [[]], [None], ["a"], [0, 2**62],
    [[1, "a"]], {}, {"b64": 1}, {"b64": "AA"}, [{"b64": "AA"}, {}], [1] * 70,
]  # fmt: skip


def seeds():
    vector, words = np.arange(6, dtype=np.float32), np.array(["a", "é"], object)
    mixed = {"x": vector.reshape(2, 3), "w": words}
    proto = {"dtype": "DT_INT64", "tensorShape": {"dim": [{"size": "2"}]}, "int64Val": ["1"]}
    encoded = {"name": "x", "shape": [1], "datatype": "BYTES", "parameters": {"content_type": "base64"}}
    binary = {**encoded, "parameters": {"binary_data_size": 5}}
    top = {"name": "y", "parameters": {"classification": {"int64Param": "2"}}}
    documents = [
        ("zoo-json", {"instances": [{"s": {"shape": [2, 2], "data": [1], "indices": [[0, 1]]}, "b": {"b64": "AA"}}]}),
        ("tf-serving", {"inputs": {"i": [{"b64": b64(image_file(noise(n, n)))} for n in (1, 2)], "n": [1, 2]}}),
        ("seldon", {"status": {"status": "SUCCESS"}, "meta": {"tags": {}}, "data": {"tftensor": proto}}),
        ("seldon", {"data": {"names": ["a", "b"], "ndarray": [[1, "x"]]}}),
        ("seldon", {"jsonData": {"x": [1]}}),
        ("kserve-v2", {"inputs": [{**encoded, "data": ["AA"]}], "outputs": [{"name": "y"}]}),
        ("kserve-v2", {"inputs": [{**encoded, "shape": [-1], "contents": {"bytes_contents": ["QUE="]}}]}),
        ("kserve-v2", {"inputs": [{"name": "x", "shape": 2, "datatype": "INT8", "data": [1, None]}], "outputs": [top]}),
        ("kserve-v2", {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "BYTES", "data": ["ab"]}]}),
        ("tf-serving", {"inputs": [{"a": [1, 2], "b": {"0": "x", "1": "y"}}, {"a": [1], "b": ["x"]}]}),
        ("tf-serving", {"signature_name": "", "instances": [[3, "male"]]}),
        ("mlflow", {"dataframe_split": {"columns": ["a", "b"], "index": [0], "data": [[1, "AA=="]]}}),
        ("mlflow", {"dataframe_records": [{"a": 1, "b": 2}, {"a": None}], "params": {}}),
        ("zoo-result", {"predictions": ["{value=[[1,0.5][2,0.1]]}", '{"value": "NaN"}']}),
        ("zoo-result", {"data": [1.5], "shape": [1]}),
    ]  # fmt: skip
    table = pa.table(
        {
            "t": pa.FixedShapeTensorArray.from_numpy_ndarray(mixed["x"]),
            "d": pa.array(words).dictionary_encode(),
            "v": pa.array(["a long string of words", "b"], pa.string_view()),
        }
    )
    return [
        *requests_for(vector).items(),
        *((format, json.dumps(document).encode()) for format, document in documents),
        *((format, encode(mixed, format)) for format in ("ndlist", "npz", "arrow")),
        *(("image", image_file(noise(), kind)) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")),
        ("kserve-v2", json.dumps({"inputs": [binary]}).encode() + b"\1\0\0\0a"),
        *(
            ("seldon-protobuf", seldon_message(document))
            for format, document in documents
            if format == "seldon"
        ),
        ("kserve-protobuf", infer_request({**mixed, "n": np.array([-1, 300])}, raw=False, classes={"y": 2})),
        ("kserve-protobuf", infer_request(mixed)),
        ("zoo-arrow", base64.b64decode(encode(mixed, "zoo-arrow"))),
        ("zoo-result", base64.b64decode(encode({"0": vector}, "zoo-result"))),
        ("arrow", ipc(table, compression="zstd")),
        ("arrow", ipc(table, pa.ipc.new_file)),
        ("arrow", tensor_message(mixed["x"])),
        ("raw", vector.tobytes()),
        ("text", "ça va".encode()),
    ]


def mutate_bytes(payload, rng):
    data = bytearray(payload)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(32)]), rng.choice(ODD_BYTES)])
        data[at : at + rng.choice([len(patch)] * 9 + [0, 7, len(data)])] = patch
    return bytes(data)


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutants(payload, rng):
    for _ in range(ROUNDS):
        yield mutate_bytes(payload, rng)
        if payload[:1] in b"{[" and payload[-1:] in b"]}":
            yield json.dumps(mutate_value(json.loads(payload), rng)).encode()
    yield from (rng.randbytes(size) for size in range(20))


def survives(payload, codec, options):
    try:
        request = (codec or detect(payload, options).codec).decode(payload, options)
    except DecodeError as error:
        target, context = reply_target(payload, codec, options)
        return bool(target.reply(Answer(None, ascii(error), "v", context)))
    tensors = [tensor for each in request.instances for tensor in each.values()]
    return all(each.dtype.kind in "biufO" and each.nbytes <= 8 * LIMITS.max_elements for each in tensors)


def fuzz(format, payload):
    rng = random.Random(len(payload))
    for mutant in mutants(payload, rng):
        options = DecodeOptions(LIMITS, rng.choice(SIGNATURES), cells=rng.choice([Cells.TENSORS, *Cells]))
        assert survives(mutant, rng.choice([codec_for(format), None]), options), mutant


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("format", "payload"), seeds(), ids=lambda value: value if type(value) is str else ""
)
def test_mutated_payloads(format, payload):
    fuzz(format, payload)


def test_mutated_payloads_of_the_scala_front_end(payloads):
    fuzz("zoo-arrow", base64.b64decode((payloads / "zoo-arrow-scala-dense.b64").read_bytes()))


@pytest.mark.long
@pytest.mark.parametrize(
    "unit", [b"[", b'{"', b"\\", b'"\\', b"1", b" ", b"[]", b"{value=", b"/", b"1 ", b"a."]
)
@pytest.mark.parametrize("start", [b"", b"[[", b'{"data":[', b'{"binary_data_size":'])
def test_repetitive_payloads_take_memory_in_proportion(start, unit):
    """A parser that is quadratic in them would also never finish."""
    payload = start + unit * (2**17 // len(unit))
    tracemalloc.start()
    try:
        for codec in (None, codec_for("zoo-result")):
            assert survives(payload, codec, DecodeOptions(LIMITS))
        assert tracemalloc.get_traced_memory()[1] < 100 * len(payload)
    finally:
        tracemalloc.stop()
