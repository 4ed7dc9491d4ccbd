"""What a supervised process has around it, and that it leaves nothing behind."""

import contextlib
import decimal
import gc
import heapq
import operator
import os
import socket
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

import zoo_spark_serving as zs
from tests.isolation.deadly import INPUTS, outcomes
from tests.streaming.harness import wait_for
from zoo_spark_serving.sandbox import launch
from zoo_spark_serving.sandbox.channel import Channel, ProcessEnded
from zoo_spark_serving.sandbox.client import Loaded, Sandbox
from zoo_spark_serving.sandbox.surroundings import Surroundings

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


def test_a_call_gives_a_result_or_items_or_an_exception_or_how_the_process_ended():
    sandbox, pid = Sandbox(Surroundings.here), Loaded(os.getpid)
    first = sandbox.call(operator.add, pid, 0)
    assert list(sandbox.call(heapq.merge, [1, 3], [2])) == [1, 2, 3]
    with pytest.raises(zs.ConfigError, match="name of an environment variable"):
        sandbox.call(zs.Secret, "no name")
    assert sandbox.call(operator.add, pid, 0) == first != os.getpid()
    with pytest.raises(ProcessEnded, match="exited with code 3"):
        sandbox.call(os._exit, 3)
    assert sandbox.call(operator.add, pid, 0) == sandbox.call(os.getpid) != first
    with pytest.raises(zs.ModelError, match=r"could not be loaded.*exited with code 4"):
        sandbox.call(abs, Loaded(os._exit, 4))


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


@pytest.mark.skipif(not launch.IS_LINUX, reason="elsewhere a folder's mode keeps other users out")
def test_a_keeper_of_another_user_is_refused(monkeypatch):
    pid_scorer(isolate=True).predict(ROW)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(zs.ModelError, match="another user holds the socket"):
        launch.connect_to_keeper(launch.Executor.here())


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


@pytest.mark.long
def test_the_model_runs_under_the_callers_library_settings(monkeypatch):
    def model(x):
        third = float(decimal.Decimal(1) / 3)
        facts = [
            third,
            time.localtime(0).tm_hour,
            torch.ones(1).element_size(),
            np.geterr()["divide"] == "raise",
        ]
        return np.tile(facts, (len(x), 1))

    scorer = zs.Scorer(model, example=1.0, isolate=True)
    usual = scorer.predict([1.0])["prediction"].to_pylist()
    with contextlib.ExitStack() as undo:
        undo.callback(time.tzset)
        undo.enter_context(monkeypatch.context()).setenv("TZ", "JST-9")
        undo.enter_context(decimal.localcontext()).prec = 3
        undo.enter_context(np.errstate(divide="raise"))
        undo.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        assert scorer.predict([1.0])["prediction"].to_pylist() == [[0.333, 9, 8, 1]]
    assert scorer.predict([1.0])["prediction"].to_pylist() == usual


def test_a_model_that_cannot_be_pickled_is_told_so_plainly():
    lock = threading.Lock()
    with pytest.raises(zs.ConfigError, match=r"^the model cannot be pickled"):
        zs.Scorer(lambda x: lock and x, example=1.0, isolate=True).predict([1.0])


def test_a_members_own_timeout_is_not_dropped_silently():
    with pytest.warns(UserWarning, match="timeout and isolate.*outer Scorer"):
        zs.Ensemble([zs.Scorer(abs, example=1.0, timeout=1)])


@pytest.mark.parametrize("value", [13, 1])
def test_a_command_that_a_first_row_kills_names_the_flag(value):
    program = f"""
import os, zoo_spark_serving as zs
from zoo_spark_serving.cli.process import explain_a_crash
explain_a_crash("command")
zs.Scorer(lambda x: os._exit(1) if 13 in x else x, example=1.0).predict([{value}])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ("--isolate" in done.stderr) == (done.returncode == 1) == (value == 13)
