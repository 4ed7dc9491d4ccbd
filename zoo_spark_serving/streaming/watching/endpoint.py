"""The optional HTTP endpoint: Prometheus metrics, ``/healthz`` and ``/readyz``."""

from __future__ import annotations

import http.server
import json
import math
import socket
import threading
from typing import Any

from ...core.errors import ConfigError, require
from ...core.tally import PHASES, STAGES
from .health import STATES, Health
from .metrics import BatchReport

NAMESPACE = "zoo_spark_serving"


class Endpoint:
    """``address`` is a port on loopback, or ``host:port``."""

    def __init__(self, address: int | str, health: Health) -> None:
        client = require("prometheus_client", "metrics")
        registry = client.CollectorRegistry()
        common = {"namespace": NAMESPACE, "registry": registry}
        self._rows = client.Counter("rows", "Messages processed, failed ones included", **common)
        self._errors = client.Counter("errors", "Failed messages", ["stage"], **common)
        self._not_finite = client.Counter("not_finite", "Answers that hold a NaN or an infinity", **common)
        self._absent = client.Counter("absent_fields", "Events that lacked a field", ["field"], **common)
        self._left_out = client.Counter("left_out", "Messages that prepare filtered out", **common)
        self._lost = client.Counter("lost_messages", "Deleted by retention before they were scored", **common)
        self._phases = client.Counter("work_seconds", "Time summed over the workers", ["phase"], **common)
        self._batches = client.Histogram("batch_seconds", "Time of a micro-batch", **common)
        self._finished = client.Gauge("last_batch_timestamp_seconds", "When the latest batch ended", **common)
        self._version = client.Gauge("model_info", "The versions of the latest batch", ["version"], **common)
        self.refusals = client.Gauge("versions_refused", "Model versions refused since the start", **common)
        self.rollbacks = client.Gauge(
            "versions_rolled_back", "Model versions rolled back since the start", **common
        )
        self.restarts = client.Counter("restarts", "Times that the query was started again", **common)
        lag = client.Gauge("lag_messages", "Messages that wait", **common)
        lag.set_function(lambda: math.nan if health.lag is None else health.lag)
        states = client.Gauge("state", "1 for the state that the job is in", ["state"], **common)
        for state in STATES:
            states.labels(state).set_function(lambda state=state: health.state == state)
        for stage in STAGES:  # An alert on a rate misses a series' first increase unless it starts at 0.
            self._errors.labels(stage)
        for phase in PHASES:
            self._phases.labels(phase)
        self._server = _listening(address, _handler(client.MetricsHandler.factory(registry), health))

    def record(self, report: BatchReport) -> None:
        self._rows.inc(report.tally.rows)
        self._not_finite.inc(report.tally.counts["not_finite"])
        self._left_out.inc(report.left_out)
        self._lost.inc(report.lost)
        labelled = (
            (self._errors, report.errors),
            (self._phases, report.phases),
            (self._absent, report.absent),
        )
        for counter, amounts in labelled:
            for label, amount in amounts.items():
                counter.labels(label).inc(amount)
        self._batches.observe(report.seconds)
        self._finished.set_to_current_time()
        self._version.clear()
        self._version.labels(report.version).set(1)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _handler(metrics: Any, health: Health) -> Any:
    class Handler(metrics):
        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            if path not in ("/healthz", "/readyz"):
                return super().do_GET()
            is_well, details = health.page(asks_readiness=path == "/readyz")
            self.send_response(200 if is_well else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(details).encode() + b"\n")

    return Handler


def _listening(address: int | str, handler: Any) -> http.server.HTTPServer:
    host, _, port = str(address).rpartition(":")
    host = host.strip("[]") or "127.0.0.1"

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, int(port)), handler)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"cannot serve metrics at {address!r} (PORT or HOST:PORT): {error}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
