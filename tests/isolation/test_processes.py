"""What a supervised process has around it, and that it leaves nothing behind."""

import gc
import os
import socket
import subprocess
import sys
import warnings

import numpy as np
import psutil
import pyarrow as pa
import pytest

import zoo_spark_serving as zs
from tests.isolation.deadly import INPUTS, outcomes
from tests.streaming.harness import wait_for
from zoo_spark_serving.runtime.hosting.processes import address, launch, process
from zoo_spark_serving.runtime.hosting.processes.channel import Channel

ROW = [[1.0, 2.0]]

STUCK_JOB = """
import os, subprocess, time, zoo_spark_serving as zs
def stuck(x):
    helper = subprocess.Popen(["sleep", "600"])
    print(os.getppid(), os.getpid(), helper.pid, flush=True)
    time.sleep(600)
zs.Scorer(stuck, isolate=True).predict([[1.0]])
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_scorer(**options):
    return zs.Scorer(lambda x: np.full(len(x), os.getpid()), inputs=INPUTS, **options)


def test_auto_costs_a_healthy_cpu_job_no_process():
    assert outcomes(pid_scorer().predict(ROW)) == [os.getpid()]


def test_one_process_serves_a_scorer_until_it_is_dropped():
    scorer = pid_scorer(isolate=True)
    (pid,) = outcomes(scorer.predict(ROW))
    assert pid != os.getpid() and outcomes(scorer.predict(ROW)) == [pid]
    del scorer
    gc.collect()
    wait_for(lambda: has_ended(pid), "the process to end")


def test_an_idle_process_or_keeper_that_was_killed_is_replaced():
    scorer = pid_scorer(isolate=True)
    for victim in (lambda child: child, psutil.Process.parent):
        (pid,) = outcomes(scorer.predict(ROW))
        victim(psutil.Process(pid)).kill()
        wait_for(lambda: has_ended(pid), "the process to end")  # noqa: B023
        assert not any(scorer.predict(ROW)["error"].to_pylist())


def test_nothing_outlives_a_kill(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", STUCK_JOB], stdout=subprocess.PIPE, env=environment) as job:
        pids = list(map(int, job.stdout.readline().split()))
        job.kill()
    wait_for(lambda: all(map(has_ended, pids)), "the keeper, the model and its helper to end")
    assert len(pids) == 3 and not list(tmp_path.iterdir())


@pytest.mark.skipif(not address.IS_LINUX, reason="elsewhere a folder's mode keeps other users out")
def test_a_keeper_of_another_user_is_refused(monkeypatch):
    pid_scorer(isolate=True).predict(ROW)
    home, other = process.Home.here(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(zs.ModelError, match="another user holds the socket"):
        launch.connect_to_keeper(home.executor, home.owner)


def test_the_model_finds_the_callers_variables_and_folder(tmp_path, monkeypatch):
    scorer = zs.Scorer(lambda x: [os.environ["FLAVOUR"] + os.getcwd()] * len(x), inputs=INPUTS, isolate=True)
    for flavour in ("a", "b"):
        (tmp_path / flavour).mkdir()
        monkeypatch.chdir(tmp_path / flavour)
        monkeypatch.setenv("FLAVOUR", flavour)
        assert outcomes(scorer.predict(ROW)) == [flavour + os.getcwd()]


def test_prints_and_warnings_reach_the_caller(capfd):
    def chatty(x):
        os.write(1, b"hello\n")
        warnings.warn("careful", UserWarning, stacklevel=1)
        return x

    with pytest.warns(UserWarning, match="careful"):
        zs.Scorer(chatty, isolate=True).predict(ROW)
    assert "hello" in capfd.readouterr().out


def test_a_slice_crosses_without_the_array_that_it_was_cut_from():
    near, far = map(Channel, socket.socketpair())
    part = pa.array([[float(n)] * 100 for n in range(10_000)])[5000:5002]
    near.send({"rows": part, "tensor": np.arange(6).reshape(2, 3).T})
    got = far.receive()
    assert got["rows"] == part and got["rows"].get_total_buffer_size() < 2000
    assert got["tensor"].tolist() == [[0, 3], [1, 4], [2, 5]] and got["tensor"].flags.writeable
    near.close()
    with pytest.raises(EOFError):
        far.receive()
