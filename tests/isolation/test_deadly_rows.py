"""Rows that end or hold their process, without Spark."""

import dataclasses
import json
import os
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo_spark_serving as zs
from tests.isolation import deadly
from tests.isolation.deadly import EXIT, INPUTS, RAISE, SEGFAULT, SLEEP, double, expected, outcomes, rows
from tests.nets import Recommender, messages, mlp, zoo_json
from zoo_spark_serving.codecs.base import Layout, Request
from zoo_spark_serving.planning import supervised
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.plan import Steps
from zoo_spark_serving.scoring.supervisor import RowTiming


def isolated(model=double, **options):
    return zs.Scorer(model, **{"inputs": INPUTS, "isolate": True, **options})


@pytest.mark.long
def test_each_way_to_die_costs_one_row_and_is_named():
    ways = {40 * number: way for number, way in enumerate(deadly.STAGES, start=1)}
    scored = isolated(timeout=0.5).predict(rows(400, ways))
    assert outcomes(scored) == expected(400, ways)
    assert list(filter(None, messages(scored)))[:7] == [
        "the process was killed by SIGSEGV in the model",
        "the process exited with code 3 in the model",
        "the process was killed by SIGKILL in the model, which usually means that memory ran out",
        "out of memory at batch size 1: MemoryError",
        "the GPU cannot be used any more: RuntimeError: CUDA error: device-side assert triggered",
        *["the model did not finish within timeout=0.5 s"] * 2,
    ]


@pytest.mark.long
@settings(max_examples=8)
@given(st.integers(12, 700), st.data())
def test_wherever_they_stand_exactly_the_deadly_rows_fail(count, data):
    ways = data.draw(st.dictionaries(st.integers(0, count - 1), st.sampled_from([EXIT, RAISE]), max_size=3))
    batch_size = data.draw(st.sampled_from(["auto", 1, 7]))
    assert outcomes(isolated(batch_size=batch_size).predict(rows(count, ways))) == expected(count, ways)


@pytest.mark.long
@pytest.mark.parametrize("way", [SEGFAULT, SLEEP])
def test_a_deadly_first_row_spares_the_driver(way, monkeypatch):
    monkeypatch.setattr(supervised, "FIRST_CALL_GRACE", 0.5)
    assert outcomes(zs.Scorer(double, timeout=0.5).predict(rows(9, {0: way}))) == expected(9, {0: way})


@pytest.mark.long
def test_a_long_run_of_deadly_rows_is_still_the_rows_fault():
    ways = dict.fromkeys(range(10), EXIT)
    assert outcomes(isolated().predict(rows(20, ways))) == expected(20, ways)


class Numbers:
    """Two numbers with a comma between them."""

    name = "numbers"

    def decode(self, payload, options):
        deadly.strike(values := np.float32(payload.split(b",")))
        return Request([{"x": values}], Layout.BARE)

    def encode(self, tensors):
        return ",".join(map(str, tensors["x"]))

    def reply(self, answer):
        return (answer.error or "fine").encode()


@pytest.mark.long
@pytest.mark.parametrize("part", ["preprocess", "postprocess", "format"])
def test_steps_and_codecs_are_supervised_too(part):
    options, values = {part: double}, rows(30, {0: EXIT, 20: EXIT})
    if part == "format":
        options, values = {part: Numbers()}, [f"{a},{b}" for a, b in values]
    scored = isolated(lambda x: x * 2 if part == "format" else x, **options).predict(values)
    assert outcomes(scored) == expected(30, {0: EXIT, 20: EXIT})
    assert messages(scored)[20].endswith(f"in {'decoding' if part == 'format' else part}")


def test_a_deadly_request_is_answered_in_its_own_format():
    requests = [
        json.dumps({"id": f"r{n}", "inputs": [tensor(row)]}) for n, row in enumerate(rows(3, {1: EXIT}))
    ]
    replies = [
        json.loads(each) for each in isolated().predict(requests, reply="kserve-v2")["reply"].to_pylist()
    ]
    assert [reply.get("id") for reply in replies[::2]] == ["r0", "r2"]
    assert "exited with code 3" in replies[1]["error"]


def tensor(row):
    return {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": row}


@pytest.mark.parametrize("policy", [{"on_error": "fail"}, {"max_error_rate": 0}])
def test_a_crash_counts_as_a_bad_row(policy):
    with pytest.raises(zs.BadRowsError, match="exited with code 3"):
        isolated(**policy).predict(rows(400, {300: EXIT}))


@pytest.mark.long
def test_a_slow_load_and_a_slow_batch_are_no_time_out():
    class Slow:
        def __getstate__(self):
            return {"seconds": 1}

        def __setstate__(self, state):
            time.sleep(state["seconds"])

        def __call__(self, x):  # the driver's sample is quick, and so misleads
            time.sleep(0.05 * (x[:, 0] > 5).sum())
            return x * 2

    scorer = isolated(Slow(), timeout=0.4, batch_size=32)
    assert outcomes(scorer.predict(rows(32, {}))) == expected(32, {})


def test_a_batchs_limit_follows_the_rows_and_not_the_drivers_first_timing():
    timing = RowTiming(timeout=1, seconds=0.003)
    timing.note(rows=20_000, seconds=0.1)
    assert timing.limit.seconds(1) == 1 < timing.limit.seconds(4096) < 1.1
    timing.allow_more(row_seconds=0.01)
    timing.note(rows=20_000, seconds=0.1)
    assert timing.limit.seconds(101) == pytest.approx(4)


def test_sys_exit_is_a_crash_in_its_stage():
    scored = isolated(lambda x: sys.exit(3) if 30 in x else x).predict(rows(40, {}))
    assert scored["error"][30].as_py()["message"] == "the process exited with code 3 in the model"


@pytest.mark.long
def test_a_small_batch_may_be_all_deadly_rows():
    assert outcomes(isolated().predict(rows(10, dict.fromkeys(range(10), EXIT)))) == ["crash"] * 10


def test_a_batch_that_is_too_large_for_memory_blames_nobody():
    scorer = isolated(lambda x: double(x if len(x) <= 50 else deadly.KILLED))
    assert outcomes(scorer.predict(rows(600, {}))) == expected(600, {})


def test_a_death_that_does_not_recur_blames_nobody(tmp_path):
    def dies_once(x):
        if 7 in x and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return x * 2

    assert outcomes(isolated(dies_once, batch_size=1).predict(rows(40, {}))) == expected(40, {})
    assert (tmp_path / "died").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "told"),
    [
        (lambda x: os._exit(3), "every row that it tried: the process exited with code 3"),
        (lambda x: os._exit(3) if (x > 50).any() else x, "no row gets through, so none is to blame"),
    ],
)
def test_a_process_that_dies_whatever_the_row_fails_the_job(model, told):
    with pytest.raises(zs.ScoringError, match=told):
        isolated(model, example=[1.0, 1.0]).predict([[100.0 + n, 1.0] for n in range(5000)])


@pytest.mark.long
def test_isolation_changes_no_answer_and_no_error():
    good, pair = [1.0, 2.0, 3.0, 4.0], {"ids": [[1, 2], [99], None], "numbers": [[1.0, 2.0]] * 3}
    odd = [good, None, [1.0], zoo_json(good, good), b"\xff", iter(good), {"x": good}, np.float64(good), "{"]
    for model, values, options in [(mlp(), odd, {}), (mlp(), odd, {"many": True}), (Recommender(), pair, {})]:
        plain, apart = (zs.Scorer(model, isolate=each).predict(values, **options) for each in (False, True))
        assert apart.to_pylist() == plain.to_pylist() and apart.schema == plain.schema


@pytest.mark.parametrize("isolate", [False, True])
def test_a_dry_run_can_leave_out_postprocess(isolate):
    """A stream looks at a new version's own outputs in this way, since argmax would hide their NaN."""
    job = planner_of(isolated(postprocess=lambda y: y.argmax(axis=1), isolate=isolate)).plan(ONE_COLUMN)
    run = dataclasses.replace(job.dry_run, steps=Steps(), output_type=None)
    assert run.score(INPUTS, {"x": np.float32([[1, 2]])}).to_pylist() == [[2, 4]]


def test_without_isolation_the_error_names_it():
    with pytest.raises(zs.ModelError, match="With isolate=True"):
        isolated(isolate="auto").predict(rows(100, {50: deadly.NO_MEMORY}))


@pytest.mark.parametrize(
    ("options", "told"),
    [
        *[({"timeout": each}, "seconds above 0") for each in (0, -1, "5", True, float("nan"))],
        ({"isolate": "yes"}, "True, False or 'auto'"),
        ({"timeout": 1, "isolate": False}, "isolate=False rules out"),
    ],
)
def test_bad_settings(options, told):
    with pytest.raises(zs.ConfigError, match=told):
        zs.Scorer(double, **options)
