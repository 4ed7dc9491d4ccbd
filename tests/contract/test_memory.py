"""What a task holds follows the bytes that really pass, whatever the dry run saw."""

import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import zoo_spark_serving as zs
from tests.nets import messages
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.reading.base import InputColumns
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.pipeline import Pipeline

MIB = 2**20
IDS = {"x": zs.TensorSpec("int64", [None])}


def slices(scorer, columns, input="x"):
    """Each slice's results, as a worker makes them for a job whose rows the driver never saw."""
    job = planner_of(scorer).plan(InputColumns.parse(input))
    pipeline = Pipeline(job.plan, job.steps, job.load(Placement()), Placement())
    return (list(each.results.values()) for each in pipeline.score([columns]))


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def per_id(x):
    return np.repeat(x[..., None].astype(np.float32), 768, -1)


@pytest.mark.long
@pytest.mark.parametrize(
    "lengths", [[512] * 400, [1] * 3000 + [512] * 400, [1, 512] * 400], ids=["long", "short first", "mixed"]
)
def test_long_rows_leave_in_small_slices(lengths):
    column = pa.array([[row] * length for row, length in enumerate(lengths)])
    firsts, largest = [], 0
    for predictions, *_ in slices(zs.Scorer(per_id, inputs=IDS), [column]):
        firsts += [row[0][0].as_py() for row in predictions]
        largest = max(largest, predictions.nbytes)
    assert firsts == list(range(len(lengths)))
    assert largest < 100 * MIB  # of 600 in all


def test_an_output_that_grows_with_the_square_gets_small_batches():
    made = []

    def pairs(x):
        made.append(len(x) * x.shape[1] ** 2)
        return np.zeros((len(x), x.shape[1], x.shape[1]), np.int8)

    assert (
        sum(
            len(results[0]) for results in slices(zs.Scorer(pairs, inputs=IDS), [pa.array([[1] * 2000] * 80)])
        )
        == 80
    )
    assert max(made) <= 64 * MIB


def test_a_step_that_enlarges_rows_gets_small_batches():
    scorer = zs.Scorer(lambda x: x[:, 0, 0], inputs=IDS, preprocess=per_id)
    count, peak = peak_of(lambda: sum(len(r[0]) for r in slices(scorer, [pa.array([[1] * 512] * 600)])))
    assert count == 600
    assert peak < 400 * MIB  # of 900 in all


def test_images_beside_a_second_input_are_decoded_a_few_at_a_time():
    Image.new("RGB", (2000, 2000), (7, 0, 0)).save(file := io.BytesIO(), "JPEG")
    inputs = {"image": zs.TensorSpec("uint8", (None, None, 3)), "shift": zs.TensorSpec("int64", ())}
    scorer = zs.Scorer(lambda image, shift: image.shape[1] + shift, inputs=inputs)
    columns = [pa.array([file.getvalue()] * 30 + [b"junk"] + [file.getvalue()] * 29), pa.array(range(60))]
    got, peak = peak_of(
        lambda: [p for r in slices(scorer, columns, {x: x for x in inputs}) for p in r[0].to_pylist()]
    )
    assert got == [None if row == 30 else 2000 + row for row in range(60)]
    assert peak < 300 * MIB  # of 700 in all


@pytest.mark.long
def test_a_request_of_very_many_instances_is_refused_unread():
    request = json.dumps({"instances": [[1]] * 200_000})
    table, peak = peak_of(lambda: zs.Scorer(lambda x: x).predict([request, "[1]"]))
    assert "got a request with 200000; pass many=True" in messages(table)[0]
    assert peak < 40 * MIB
