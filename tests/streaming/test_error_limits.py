"""When failures stop a stream, and what its health says."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo_spark_serving as zs
from tests.streaming.harness import drop_lines, serve_what_waits
from zoo_spark_serving.core.errors import BadRowsError, ModelError
from zoo_spark_serving.core.tally import Tally
from zoo_spark_serving.streaming import FileSource, ParquetSink, monitoring
from zoo_spark_serving.streaming.error_limits import ErrorLimits
from zoo_spark_serving.streaming.task import _is_not_finite


def batch(good=0, junk=0, failing=0):
    return Tally.of(good + junk + failing, [("decode", "junk")] * junk + [("model", "failing")] * failing)


def judged(batches, limit=None):
    """How many batches pass."""
    limits = ErrorLimits()
    for count, tally in enumerate(batches):
        try:
            limits.judge([("v1", tally)], limit)
        except (BadRowsError, ModelError) as error:
            return count, type(error)
    return len(batches), None


@pytest.mark.parametrize(
    ("batches", "limit", "expected"),
    [
        ([batch(junk=10_000)] * 9, None, (9, None)),
        ([batch(junk=80)] * 15, 0.05, (1, BadRowsError)),
        ([batch(good=10_000)] * 50 + [batch(junk=300)] * 9, 0.05, (51, BadRowsError)),
        ([batch(good=96, junk=4)] * 300, 0.05, (300, None)),
        ([batch(good=10_000)] * 99 + [batch(junk=1)], 1e-5, (100, None)),
        ([batch(good=10_000)] * 6 + [batch(failing=10_000)], None, (6, ModelError)),
        ([batch(good=10_000)] + [batch(junk=50, failing=30)] * 9, None, (4, ModelError)),
        ([batch(failing=99), batch(good=50), batch(failing=50)], None, (3, None)),
        ([batch(good=20, failing=80)] * 9, None, (9, None)),
        ([batch(failing=10_000)] * 3, 1, (3, None)),
    ],
)
def test_which_batch_stops_the_job(batches, limit, expected):
    assert judged(batches, limit) == expected


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 10**5)), max_size=20))
def test_junk_alone_never_stops_a_job_without_a_limit(counts):
    assert judged([batch(*each) for each in counts]) == (len(counts), None)


def test_predictions_that_are_not_finite():
    rows = [
        [{"p": [1.0], "label": "a"}],
        None,
        [],
        [{"p": None, "label": None}, {"p": [0, -math.inf], "label": "b"}],
    ]
    assert _is_not_finite(pa.array(rows)).tolist() == [False, False, False, True]
    assert _is_not_finite(pa.array([1, None, math.nan])[1:]).tolist() == [False, True]


class Fragile:
    def __init__(self, flag):
        self.flag = flag

    def __call__(self, x):
        if (x == 5).all():
            self.flag.touch()
        if self.flag.exists():
            raise KeyError("the lookup table is gone")
        return np.asarray(x)


def test_a_model_that_breaks_blames_not_even_one_message(spark, tmp_path):
    drop_lines(tmp_path / "in" / "a", b"[5, 5]")
    scorer = zs.Scorer(Fragile(tmp_path / "broken"), example=[1.0, 2.0])
    with pytest.raises(Exception, match=r"no message is to blame.*lookup table"):
        serve_what_waits(scorer, FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out"), tmp_path / "cp")
    assert not list((tmp_path / "cp" / "commits").iterdir())


def test_health_through_a_jobs_life(monkeypatch):
    def after(seconds, is_in_a_batch=False):
        job.query_heard(is_in_a_batch)
        now[0] += seconds
        job.query_heard(is_in_a_batch)
        return job.state, job.page(asks_readiness=False)[0], job.page(asks_readiness=True)[0]

    now = [1.0]
    monkeypatch.setattr(monitoring.time, "monotonic", lambda: now[0])
    job = monitoring.Health(None, interval=30)
    assert after(999) == ("starting", True, False)
    job.query_started()
    assert after(9999) == ("idle", True, True)
    job.lag = 5
    assert after(140) == ("working", True, True)
    assert after(20) == ("stalled", False, False)
    job.batch_finished(160, lag=0)
    assert after(700, is_in_a_batch=True) == ("working", True, True)
    job.outage = "no broker"
    assert after(700, is_in_a_batch=True) == ("waiting", True, False)
    job.query_ended()
    assert after(999) == ("restarting", True, False)
    job.query_started()
    now[0] += 999  # Spark no longer answers.
    assert job.state == "stalled"
