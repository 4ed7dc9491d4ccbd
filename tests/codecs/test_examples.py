"""Payloads from the real producers, against the tensors listed for them."""

import json

import numpy as np
import pytest

from zoo_spark_serving.codecs import decode, read
from zoo_spark_serving.codecs.base import DecodeOptions
from zoo_spark_serving.core.errors import DecodeError

CAUSES = {
    "bad-zoo-json-ragged.json": "input 'x' is ragged: rows of length 2, 1 and 3",
    "bad-ndlist-file-path.ndlist": "a file name sent instead of the file",
}


@pytest.fixture(scope="module")
def entries(payloads):
    index = json.loads((payloads / "index.json").read_text())
    return [{**entry, "payload": (payloads / entry["file"]).read_bytes()} for entry in index]


def check_tensor(actual, listed, file):
    assert list(actual.shape) == listed["shape"], file
    assert actual.dtype == (object if listed["dtype"] == "string" else listed["dtype"]), file
    if "mean_rgb" in listed:
        means = actual.mean(axis=(0, 1))
        np.testing.assert_allclose(means, listed["mean_rgb"], atol=listed["mean_tolerance"], err_msg=file)
    else:
        np.testing.assert_array_equal(actual.ravel(), np.array(listed["values"], actual.dtype), err_msg=file)


@pytest.mark.parametrize("named", [True, False], ids=["named format", "auto"])
def test_good_examples_give_their_tensors(entries, named):
    good = [entry for entry in entries if "instances" in entry]
    assert len(good) > 30
    for entry in good:
        instances = decode(entry["payload"], entry["format"] if named else "auto")
        for actual, listed in zip(instances, entry["instances"], strict=True):
            expected = {each["name"] or str(at): each for at, each in enumerate(listed["tensors"])}
            assert list(actual) == list(expected), entry["file"]
            for name, tensor in actual.items():
                check_tensor(tensor, expected[name], entry["file"])


def test_auto_names_the_listed_format(entries):
    good = [entry for entry in entries if "instances" in entry]
    found = {entry["file"]: read(entry["payload"], None, DecodeOptions())[0].name for entry in good}
    assert found == {entry["file"]: entry["format"] for entry in good}


@pytest.mark.parametrize("named", [True, False], ids=["named format", "auto"])
def test_bad_examples_name_their_cause(entries, named):
    bad = [entry for entry in entries if "error" in entry]
    assert len(bad) > 10
    for entry in bad:
        with pytest.raises(DecodeError) as caught:
            decode(entry["payload"], entry["format"] if named else "auto")
        assert CAUSES.get(entry["file"], entry["error"]) in str(caught.value), entry["file"]
