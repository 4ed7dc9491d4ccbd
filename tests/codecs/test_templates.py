"""The whole-batch decoders must give just what the codecs give row by row, on bad input too."""

import base64
import json
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo_spark_serving as zs
from zoo_spark_serving import codecs
from zoo_spark_serving.codecs.base import DecodeOptions
from zoo_spark_serving.codecs.templates import ByteRows, learn_template
from zoo_spark_serving.codecs.templates import json as json_template
from zoo_spark_serving.reading.base import Failures
from zoo_spark_serving.reading.fit import Fitter
from zoo_spark_serving.reading.payloads import PayloadReader

CASES = [
    *(
        (format, {"x": (3,)})
        for format in ("json", "zoo-json", "zoo-arrow", "arrow", "raw", "npy", "safetensors", "mlflow")
    ),
    *(
        (format, {"x": (2, 2), "y": (), "z": (1,)})
        for format in ("json", "zoo-json", "zoo-arrow", "ndlist", "mlflow")
    ),
]
SPLICES = [b"", b"[", b"]", b",", b"],[", b" ", b"null", b"true", b"NaN", b'"1"', b"-", b"0", b".5", b"e400"]
SPLICES += [b"16777217", b"9007199254740993", b"1" * 30, b"=", b"\n", b"\x00", b"{}"]
SPLICES += [b",-7.25e300", b",-7.25e300,1,2,3", b'"', b"==", b"A", b"/", b"\xff"]


@pytest.fixture(scope="module", autouse=True, params=["simdjson", "orjson"])
def parser(request):
    """Python 3.14 installs without simdjson."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "orjson":
            patch.setattr(json_template, "simdjson", None)
        yield


def payload(format, shapes, random):
    tensors = {name: random.integers(1, 99, shape).astype(np.float32) for name, shape in shapes.items()}
    encoded = zs.encode(tensors, format)
    if "json" in format and random.random() < 0.5:
        encoded = encoded.replace(".0", "")
    return encoded.encode() if isinstance(encoded, str) else encoded


def options_for(shapes, dtype):
    return DecodeOptions(inputs={name: zs.TensorSpec(dtype, shape) for name, shape in shapes.items()})


def outcome(values, format, options, fast):
    failures, rows = Failures(), {}
    reader = PayloadReader(codecs.codec_for(format), options, fast)
    for block in reader.read(values, Fitter(options.inputs, options.limits, False, failures)):
        for at, row in enumerate(block.rows):
            rows[row] = {name: (t.dtype, (t[at] + 0).tobytes()) for name, t in block.tensors.items()}
    # NumPy puts memory addresses in some messages.
    return rows, {
        row: (stage, re.sub("0x[0-9a-f]+", "", said)) for row, (stage, said) in failures.by_row.items()
    }


@pytest.mark.parametrize(("format", "shapes"), CASES)
def test_clean_rows_all_take_the_fast_path(format, shapes):
    random, options = np.random.default_rng(0), options_for(shapes, "float32")
    values = [payload(format, shapes, random) for _ in range(20)]
    template = learn_template(values[0], *codecs.read(values[0], codecs.codec_for(format), options), options)
    assert [row for rows, _ in template.match(ByteRows.of(values)) for row in rows] == list(range(20))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:invalid value")
@given(
    st.sampled_from(CASES), st.sampled_from(["float32", "float64", "int64", "int8"]), st.integers(0, 2**32)
)
@pytest.mark.parametrize("round", range(3))
def test_damaged_rows_fare_the_same_on_both_paths(round, case, dtype, seed):
    (format, shapes), random = case, np.random.default_rng([round, seed])
    values = [payload(format, shapes, random) for _ in range(40)]
    for row in random.choice(40, 25, replace=False):
        at, splice = random.integers(len(values[row])), SPLICES[random.integers(len(SPLICES))]
        values[row] = values[row][:at] + splice + values[row][at + random.choice([0, 1, len(splice)]) :]
    options = options_for(shapes, dtype)
    values[random.integers(40)] = None
    plain = outcome(values, format, options, fast=False)
    assert outcome(values, format, options, fast=True) == plain
    assert outcome(pa.array([b"cut off", *values], pa.binary())[1:], format, options, fast=True) == plain


@pytest.mark.parametrize("bad", [[[1], [2, 3, 4]], [1, 2, 3, 4], [[1, 2], [[3], 4]], [[1, 2, 3, 4], []]])
def test_the_right_count_in_the_wrong_nesting_is_refused(bad):
    values = [json.dumps(row).encode() for row in [[[1, 2], [3, 4]]] * 10 + [bad]]
    rows, failures = outcome(values, "json", options_for({"x": (2, 2)}, "float32"), fast=True)
    assert (len(rows), list(failures)) == (10, [10])


@pytest.mark.parametrize("width", [1, 2, 3])  # two, one and no padding characters
def test_base64_whose_padding_follows_the_numbers(width):
    rows = np.random.default_rng(0).random((30, width), np.float32)
    values = [base64.b64encode(zs.encode({"x": row}, "npy")) for row in rows]
    options = options_for({"x": (width,)}, "float32")
    template = learn_template(values[0], *codecs.read(values[0], codecs.codec_for("npy"), options), options)
    ((positions, tensors),) = template.match(ByteRows.of(values))
    assert positions.tolist() == list(range(30))
    np.testing.assert_array_equal(*tensors.values(), rows)
    for back in range(1, 9):
        for row, digit in enumerate(b"=A/B! ", 10):
            values[row] = values[0][:-back] + bytes([digit]) + values[0][len(values[0]) - back + 1 :]
        assert outcome(values, "npy", options, fast=True) == outcome(values, "npy", options, fast=False)


@pytest.mark.parametrize(
    "pair",
    [
        (b"[1,2]", b"[3,4,5,6]"),
        (b"[1,2,3,-7.25e300,4,5,6]", b"[]"),
        (b'[1,2,"]', b'[",3]'),
        (b"[1,2,[3]", b"[4],5,6]"),
        (b"[1,2,3]]", b"[[4,5,6]"),
    ],
)
def test_neighbouring_json_rows_cannot_make_up_for_each_other(pair):
    values = [b"[1.5,2,3]"] * 10 + [*pair, b"[7,8,9]"]
    rows, failures = outcome(values, "json", options_for({"x": (3,)}, "float32"), fast=True)
    assert sorted(failures) == [10, 11]
    assert np.frombuffer(rows[12]["x"][1], np.float32).tolist() == [7, 8, 9]


def test_a_null_is_not_read_from_the_bytes_that_lie_under_it():
    _, offsets, data = pa.array([b"[1,2,3]"] * 16).buffers()
    column = pa.Array.from_buffers(pa.binary(), 16, [pa.py_buffer(b"\xff\x7f"), offsets, data])
    rows, failures = outcome(column, "json", options_for({"x": (3,)}, "float32"), fast=True)
    assert (len(rows), list(failures)) == (15, [15])
