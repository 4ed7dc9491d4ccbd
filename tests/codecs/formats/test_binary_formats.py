import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch

from tests.codecs.samples import assert_tensors, b64, ipc, saved, tensor_message
from zoo_spark_serving import DecodeError, Limits, TensorSpec, decode, encode

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
SMALL = Limits(max_payload_bytes=2**20)


def zoo_tensor(order, **parts):
    """Zoo's struct: each row fills one child, or one row fills them all."""
    rows = [{name: parts[name]} for name in order] if order[0] == "indiceData" else [parts]
    kind = pa.struct([(name, pa.list_(pa.float32() if name == "data" else pa.int32())) for name in order])
    return b64(ipc(pa.table({"s": pa.array(rows, kind)})))


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_tables(writer, compression):
    words = np.array(["a", "a long string of words"], object)
    table = pa.table(
        {
            "lists": pa.array(GRID.tolist(), pa.large_list(pa.list_(pa.float32()))),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(GRID),
            "coded": pa.array(words).dictionary_encode(),
            "views": pa.array(words, pa.string_view()),
        }
    )
    two_batches = pa.Table.from_batches(table.to_batches(max_chunksize=1))
    (actual,) = decode(ipc(two_batches, writer, compression=compression))
    assert_tensors(actual, {"lists": GRID, "tensor": GRID, "coded": words, "views": words})


@pytest.mark.parametrize("array", [GRID, np.asfortranarray(GRID), GRID.astype(np.uint8)])
def test_arrow_tensor_messages(array):
    np.testing.assert_array_equal(decode(tensor_message(array))[0]["0"], array, strict=True)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([[1], [2, 3]]), "ragged"),
        (pa.array([[1, None]]), "null"),
        (pa.array([[1], None]), "null"),
        (pa.array([1], pa.timestamp("s")), "timestamp"),
        (pa.array([{"a": 1}]), "has Arrow type struct"),
    ],
)
def test_arrow_columns_that_are_not_tensors(column, message):
    with pytest.raises(DecodeError, match=message):
        decode(ipc(pa.table({"x": column})))


def test_arrow_extension_types_are_not_deserialised():
    field = pa.field("x", pa.int8(), metadata={"ARROW:extension:name": "arrow.py_extension_type"})
    with pytest.raises(DecodeError, match=r"extension type.*not accepted"):
        decode(ipc(pa.table([[1]], schema=pa.schema([field]))))


def test_arrow_offsets_are_validated():
    payload = ipc(pa.table({"x": [[1.0] * 70, [1.0] * 7]}))
    with pytest.raises(DecodeError, match="invalid Arrow data"):
        decode(payload.replace(struct.pack("<iii", 0, 70, 77), struct.pack("<iii", 0, 2**20, 77)))


def test_sparse_indices_follow_each_zoo_writers_orientation():
    parts = {"data": [1, 2], "shape": [3, 3], "indiceShape": [2, 2], "indiceData": [0, 1, 2, 0]}
    client = zoo_tensor(["indiceData", "indiceShape", "data", "shape"], **parts)
    scala = zoo_tensor(["shape", "data", "indiceShape", "indiceData"], **parts)
    assert decode(client)[0]["s"].tolist() == [[0, 0, 1], [2, 0, 0], [0, 0, 0]]
    assert decode(scala)[0]["s"].tolist() == [[0, 1, 0], [0, 0, 0], [2, 0, 0]]


def test_each_zoo_batch_is_an_instance_and_the_signature_says_what_a_bar_means():
    payload = b64(ipc(pa.concat_tables([pa.table({"w": ["a|b"]}), pa.table({"w": ["c"]})])))
    assert [each["w"].tolist() for each in decode(payload)] == [["a", "b"], ["c"]]
    one_string = {"text": TensorSpec("string")}
    assert [each["w"].tolist() for each in decode(payload, inputs=one_string)] == ["a|b", "c"]


def understated(npz):
    """The same archive, declaring that its member expands to 128 bytes."""
    size = struct.pack("<I", zipfile.ZipFile(io.BytesIO(npz)).infolist()[0].file_size)
    return npz.replace(size, struct.pack("<I", 128))


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda zeros: saved(np.savez_compressed, x=zeros), "once expanded"),
        (lambda zeros: saved(np.savez_compressed, *np.split(zeros, 64)), "once expanded"),
        (lambda zeros: understated(saved(np.savez_compressed, x=zeros)), "damaged"),
        (lambda zeros: ipc(pa.table({"x": zeros}), compression="zstd"), "once expanded"),
        (lambda zeros: ipc(vast_nulls()), "max_elements"),
    ],
    ids=["npz", "npz in parts", "npz that lies", "zstd arrow", "arrow nulls"],
)
def test_bombs_are_refused_before_they_expand(pack, message):
    payload = pack(np.zeros(2**24, np.uint8))
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match=message):
            decode(payload, limits=SMALL)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def vast_nulls():
    return pa.table({"x": pa.Array.from_buffers(pa.null(), 2**30, [None])})


def test_pickles_are_refused():
    for payload in (
        saved(np.save, np.array([{}])),
        saved(np.savez, x=np.array([{}])),
        saved(lambda file: torch.save(torch.ones(1), file)),
    ):
        with pytest.raises(DecodeError, match="pickle"):
            decode(payload)


def test_bfloat16_widens():
    tensor = torch.tensor([1.5, -3e30], dtype=torch.bfloat16)
    actual = decode(safetensors.torch.save({"x": tensor}))[0]["x"]
    np.testing.assert_array_equal(actual, tensor.float().numpy(), strict=True)


def test_npz_keeps_archive_order():
    assert list(decode(saved(np.savez, z=GRID, a=GRID))[0]) == ["z", "a"]


@pytest.mark.parametrize("format", ["npy", "ndlist", "safetensors", "arrow"])
def test_a_second_payload_in_a_row_is_not_dropped(format):
    with pytest.raises(DecodeError, match=r"follow|needs 96 bytes"):
        decode(encode({"x": GRID}, format) * 2)
