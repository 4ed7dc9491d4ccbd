"""Failures that are no row's fault, against a real server on the loopback interface."""

import http.server
import threading
import time
import urllib.request

import numpy as np
import pytest
import requests

import zoo_spark_serving as zs
from tests.isolation.deadly import INPUTS, expected, outcomes, rows
from zoo_spark_serving.codecs.base import Layout, Request
from zoo_spark_serving.models import blame
from zoo_spark_serving.streaming.kafka.broker import free_port


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The back-off's delays. They are noted, and not slept."""
    noted = []
    monkeypatch.setattr(blame, "_wait", lambda seconds, error: noted.append(seconds))
    return noted


@pytest.fixture
def service():
    """Answers with ``status()``."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status())
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.url = lambda: 200, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def by_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()


def by_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


class Asking:
    """A codec that asks a service about every row."""

    name = "asking"

    def __init__(self, ask):
        self.ask = ask

    def decode(self, payload, options):
        self.ask()
        return Request([{"x": np.float32(payload.split(b","))}], Layout.BARE)

    def encode(self, tensors):
        return ",".join(map(str, tensors["x"]))

    def reply(self, answer):
        return b""


def job_with(part, ask):
    """A call that scores 50 rows, of which ``part`` depends on ``ask``."""

    def step(x):
        ask()
        return x

    options, values = {part: step}, rows(50, {})
    if part == "format":
        options, values = {part: Asking(ask)}, [f"{a},{b}" for a, b in values]
    model = options.pop("model", lambda x: x)
    scorer = zs.Scorer(lambda x: model(x) * 2, inputs=INPUTS, **options)
    return lambda: outcomes(scorer.predict(values))


@pytest.mark.long
@pytest.mark.parametrize("part", ["model", "preprocess", "postprocess", "format"])
@pytest.mark.parametrize("client", [by_urllib, by_requests])
@pytest.mark.parametrize("is_planned", [False, True])
def test_an_outage_is_waited_out(service, waits, part, client, is_planned):
    job = job_with(part, lambda: client(service.url))
    if is_planned:
        job()
    service.status = lambda: 503 if len(waits) < 3 else 200
    assert job() == expected(50, {})
    assert waits == [0.5, 1, 2]


@pytest.mark.long
@pytest.mark.parametrize("part", ["model", "preprocess", "postprocess", "format"])
@pytest.mark.parametrize("error", [zs.Retryable("not now"), ConnectionResetError(), TimeoutError()])
def test_a_long_outage_fails_the_job(waits, part, error):
    class Switch:
        is_down = False

    def ask():
        if Switch.is_down:
            raise error

    job = job_with(part, ask)
    job()
    Switch.is_down = True
    with pytest.raises(zs.ModelError, match=r"7 tries in 31.5 s, and no row is to blame"):
        job()
    assert waits == [0.5, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("dead", [{3}, {0, 1, 2, 30}, set(range(1, 50, 2))])
def test_a_row_that_names_a_dead_host_is_a_bad_row(waits, dead):
    nowhere = f"http://127.0.0.1:{free_port()}"

    def fetch(x):
        if dead & set(x[:, 0].tolist()):
            by_urllib(nowhere)
        return x * 2

    got = outcomes(zs.Scorer(fetch).predict(rows(50, {})))
    assert got == ["model" if n in dead else [2.0 * n, 2.0] for n in range(50)] and not waits


def test_not_found_is_no_outage(service, waits):
    job = job_with("model", lambda: by_requests(service.url))
    job()
    service.status = lambda: 404
    assert job() == ["model"] * 50 and not waits


def test_waiting_is_not_the_rows_time(tmp_path):
    def flaky(x):
        with (tmp_path / "tries").open("a") as tries:
            if 20 in x and tries.tell() < 2:
                tries.write(".")
                raise zs.Retryable("not now")
        return x * 2

    assert outcomes(zs.Scorer(flaky, inputs=INPUTS, timeout=0.4).predict(rows(40, {}))) == expected(40, {})
    assert (tmp_path / "tries").read_text() == ".."


def test_a_rate_limit_slows_the_job_and_blames_no_row(service, waits):
    granted = []

    def three_after_each_wait():
        granted.append(len(waits))
        return 200 if granted.count(len(waits)) <= 3 else 429

    service.status = three_after_each_wait
    scorer = zs.Scorer(lambda x: by_requests(service.url) or x * 2, inputs=INPUTS, batch_size=4)
    assert outcomes(scorer.predict(rows(200, {}))) == expected(200, {})
    assert set(waits) == {0.5}


@pytest.mark.long
def test_a_service_that_stalls_under_a_timeout_blames_no_row(tmp_path, waits, monkeypatch):
    def model(x):
        if 22 in x:
            (tmp_path / "began").touch()
        if (tmp_path / "began").exists() and not (tmp_path / "ended").exists():
            time.sleep(1)  # until the client's own time-out
            raise TimeoutError
        return x * 2

    monkeypatch.setattr(blame, "_wait", lambda *_: (tmp_path / "ended").touch())
    scorer = zs.Scorer(model, inputs=INPUTS, timeout=0.3, batch_size=4)
    assert outcomes(scorer.predict(rows(300, {}))) == expected(300, {})
