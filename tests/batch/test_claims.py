"""One run at a time on an output."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import zoo_spark_serving as zs
from tests.batch.jobs import expected, frame, outcomes, scorer
from zoo_spark_serving.batch.outputs import claim
from zoo_spark_serving.batch.outputs.base import open_workspace
from zoo_spark_serving.storage.hadoop import HadoopLocation


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.1)


@pytest.mark.long
def test_two_runs_at_once_leave_each_key_once(spark, tmp_path):
    def run(_):
        try:
            return scorer().run(frame(spark, range(50)), "x", path=tmp_path / "out", key="id").rows
        except zs.ConfigError as error:
            return str(error).partition(" /")[0]

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(run, range(2))) == {50, "another run is writing"}
    assert outcomes(spark.read.parquet(str(tmp_path / "out"))) == expected(range(50))


@pytest.mark.long
def test_of_many_that_race_one_holds_the_claim_at_a_time(spark, tmp_path):
    holders, most, start = [], [], threading.Barrier(4)

    def race(_):
        start.wait()
        try:
            with claim.claimed(HadoopLocation(spark, str(tmp_path)), "out"):
                holders.append(1)
                time.sleep(0.05)
                most.append(len(holders))
                holders.pop()
        except zs.ConfigError:
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(12)))
    assert set(most) == {1} and not list(tmp_path.iterdir())


def test_what_a_killed_run_left_is_removed_at_once(spark, tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    (tmp_path / "work/scratch-1/rows").mkdir(parents=True)
    (tmp_path / f"work/claim-{claim._machine()}-{ended.pid}-1").touch()
    with open_workspace(HadoopLocation(spark, str(tmp_path / "work")), "out"):
        assert len(list(tmp_path.glob("work/*"))) == 1
    assert not list(tmp_path.iterdir())


def test_a_run_that_stalls_loses_its_claim_and_does_not_publish(spark, tmp_path, monkeypatch):
    folder = HadoopLocation(spark, str(tmp_path))
    monkeypatch.setattr(claim, "BEAT_SECONDS", 3600)
    with open_workspace(folder, "out") as stalled:
        monkeypatch.setattr(claim, "BEAT_SECONDS", 0.1)
        monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.3)
        with open_workspace(folder, "out") as later:
            later.confirm_claim()
            with pytest.raises(zs.ConfigError, match="another took its output over"):
                stalled.confirm_claim()
