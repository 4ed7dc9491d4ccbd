"""Payloads that the codec tests share, written by other libraries or by hand."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import safetensors.numpy
from PIL import Image

from tests.codecs.protos import infer_request, seldon_message
from zoo_spark_serving.codecs import encode


def b64(data):
    return base64.b64encode(data).decode()


def image_file(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def noise(height=6, width=8):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def ipc(table, writer=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def tensor_message(array):
    sink = pa.BufferOutputStream()
    pa.ipc.write_tensor(pa.Tensor.from_numpy(array), sink)
    return sink.getvalue().to_pybytes()


def requests_for(vector):
    """One float32 vector as a request in each format that ``auto`` recognises."""
    values, size = vector.tolist(), len(vector)
    kserve = {"name": "x", "shape": [1, size], "datatype": "FP32", "data": values}
    documents = {
        "json": values,
        "zoo-json": {"instances": [{"x": values}]},
        "tf-serving": {"inputs": [values]},
        "seldon": {"meta": {"puid": "p1"}, "data": {"tensor": {"shape": [1, size], "values": values}}},
        "kserve-v2": {"id": "k1", "inputs": [kserve]},
        "mlflow": {"dataframe_records": [{"x": values}]},
    }
    return {
        **{name: json.dumps(document).encode() for name, document in documents.items()},
        "seldon-protobuf": seldon_message(documents["seldon"]),
        "kserve-protobuf": infer_request({"x": vector[np.newaxis]}, id="k1"),
        "zoo-arrow": encode({"x": vector}, "zoo-arrow").encode(),
        "ndlist": encode({"0": vector}, "ndlist"),
        "npy": saved(np.save, vector),
        "npz": saved(np.savez_compressed, x=vector),
        "safetensors": safetensors.numpy.save({"x": vector}),
        "arrow": ipc(pa.table({"x": [values]})),
    }


def assert_tensors(actual, expected):
    """Same names in the same order, same shapes and same values."""
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert actual[name].shape == np.shape(tensor)
        np.testing.assert_array_equal(actual[name], tensor)
