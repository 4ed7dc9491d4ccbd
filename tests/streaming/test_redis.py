"""Zoo's Redis protocol, against a real server and BigDL's real client."""

import contextlib
import json
import subprocess
import threading

import numpy as np
import pyspark
import pytest

from tests.scoring.test_answers import Metered
from tests.streaming.harness import PASSWORD, RedisServer, Scale, export, request, wait_for
from zoo_spark_serving import ConfigError, Scorer, decode
from zoo_spark_serving.streaming import ForeachBatchSink, ModelVersions, RedisSink, RedisSource, serve
from zoo_spark_serving.streaming.checkpoint import Checkpoint
from zoo_spark_serving.streaming.kafka.broker import free_port
from zoo_spark_serving.streaming.redis import tracking
from zoo_spark_serving.streaming.redis.client import Queue

pytestmark = pytest.mark.skipif(
    pyspark.__version__.startswith("3."), reason="needs Spark 4's Python data sources"
)

CLIENT = """
import json, sys, time, numpy as np
from bigdl.serving.client import InputQueue, OutputQueue
where = dict(host="127.0.0.1", port=sys.argv[1], name="zoo_job")
requests, results = InputQueue(**where), OutputQueue(**where)
for number in range(20):
    requests.enqueue(f"r{number}", t=np.array([number, 0.5]))
requests.enqueue("wrong", t=np.zeros((3, 3)))
got = {}
while len(got) < 21:
    got.update(results.dequeue())
    time.sleep(0.1)
got["predict"] = requests.predict('{"instances": [{"t": [5, 6]}]}')
print(json.dumps({uri: np.asarray(value).tolist() for uri, value in got.items()}))
"""


DEQUEUE = """
import json, sys
from bigdl.serving.client import OutputQueue
got = {name: OutputQueue(host="127.0.0.1", port=sys.argv[1], name=name).dequeue() for name in sys.argv[2:]}
print(json.dumps(got, default=lambda array: array.tolist()))
"""


def answer(client, name, uri):
    return wait_for(lambda: client.hgetall(f"cluster-serving_{name}:{uri}"), f"the result for {uri}")


@pytest.mark.long
def test_zoos_config_and_clients_work_unchanged(redis_server, zoo_python, start_job, tmp_path):
    export(Scale(2), tmp_path / "model" / "net.pt2")
    config = f"modelPath: model\njobName: zoo_job\nredisUrl: {redis_server.address}\nflinkRestUrl: x:1\nimageResize:\n"
    (tmp_path / "config.yaml").write_text(config)
    client = redis_server.client
    client.xadd("zoo_job", {"uri": "early", "data": request({"t": [1, 2]}), "serde": "stream"})
    no_fields = client.xadd("zoo_job", {"other": "field"}).decode()

    job = start_job("stream", tmp_path / "config.yaml")
    job.wait_for_batches(1)
    assert "flinkRestUrl does not apply" in job.log
    assert decode(answer(client, "zoo_job", "early")[b"value"], "zoo-result")[0]["0"].tolist() == [2, 4]
    failure = answer(client, "zoo_job", no_fields)
    assert failure[b"value"] == b"NaN" and b"null" in failure[b"error"] and failure[b"model_version"]
    client.delete(*client.keys("cluster-serving_zoo_job:*"))

    batches = len(job.batches)
    redis_server.stop()
    redis_server.start()
    output = subprocess.run(
        [zoo_python, "-c", CLIENT, str(redis_server.port)], stdout=subprocess.PIPE, timeout=180
    )
    expected = {f"r{number}": [2 * number, 1] for number in range(20)} | {"wrong": "NaN", "predict": [10, 12]}
    assert json.loads(next(line for line in output.stdout.splitlines() if line.startswith(b"{"))) == expected
    job.wait_for(lambda: client.xlen("zoo_job") == 0, "the stream to be trimmed")
    job.stop()
    assert sum(int(batch["rows"]) for batch in job.batches[batches:]) == 22


def serve_what_is_queued(model, source, sink, checkpoint):
    query = serve(model, source, sink, checkpoint=checkpoint)
    try:
        query.processAllAvailable()
    finally:
        query.stop()


@pytest.mark.long
def test_bigdls_client_reads_whatever_is_stored(spark, redis_server, zoo_python, tmp_path):
    models = {
        "integers": lambda x: x[:, 0].astype(np.int64) + 20_000_000,
        "several": lambda x: {"flag": x[:, 0] > 0, "ratio": x.astype(np.float64) / 3},
        "labels": lambda x: np.array(["cat"] * len(x)),
        "found": lambda x: x[:, x[0] > 0],
    }
    requests = {"zero": "[0, 0]", "one": "[1, 2]", "two": request([0, 0], [1, 2]), b"\xff": "[1, 2]"}
    client = redis_server.client
    for name, model in models.items():
        for uri, data in requests.items():
            client.xadd(name, {"uri": uri, "data": data})
        route = RedisSource(redis_server.address, name), RedisSink(redis_server.address, name)
        scorer = Scorer(model, example=[1.0, 2.0], batch_size=1)
        serve_what_is_queued(scorer, *route, tmp_path / name)
    assert b"holds text" in answer(client, "labels", "one")[b"error"]
    assert b"is empty" in answer(client, "found", "zero")[b"error"]

    command = [zoo_python, "-c", DEQUEUE, str(redis_server.port), *models]
    got = json.loads(subprocess.check_output(command, timeout=180).splitlines()[-1])
    assert all(results.pop("\\xff") == results["one"] for results in got.values())
    assert got == {
        "integers": {"zero": 20_000_000, "one": 20_000_001, "two": [20_000_000, 20_000_001]},
        "several": {
            "zero": [0, [0, 0]],
            "one": [1, [1 / 3, 2 / 3]],
            "two": [[0, 1], [[0, 0], [1 / 3, 2 / 3]]],
        },
        "labels": {"zero": "NaN", "one": "NaN", "two": "NaN"},
        "found": {"zero": "NaN", "one": [1, 2], "two": "NaN"},
    }


@pytest.mark.long
def test_two_jobs_on_one_stream_each_get_every_request(spark, redis_server, tmp_path):
    client, got = redis_server.client, {"first": [], "second": []}

    def run(job):
        sink = ForeachBatchSink(lambda rows, _: got[job].extend(row.prediction for row in rows.collect()))
        source = RedisSource(redis_server.address, "shared")
        serve_what_is_queued(Scorer(Scale(2), example=[1.0, 2.0]), source, sink, tmp_path / job)

    run("second")
    client.xadd("shared", {"uri": "a", "data": "[1, 2]"})
    run("first")
    assert client.xlen("shared") == 1
    run("second")
    assert got == {"first": [[[2, 4]]], "second": [[[2, 4]]]}
    assert client.xlen("shared") == 0


@pytest.fixture
def five_entries(spark, redis_server, tmp_path):
    """The client, the stream's name, and the tracker of a job on that stream."""
    client, name = redis_server.client, tmp_path.name
    for number in range(1, 6):
        client.xadd(name, {"data": number}, id=f"1-{number}")
    state = Checkpoint(spark, str(tmp_path / "cp"))
    with contextlib.closing(RedisSource(redis_server.address, name).track(spark, state)) as tracker:
        yield client, name, tracker


def left_in(client, name):
    return [int(fields[b"data"]) for _, fields in client.xrange(name)]


def test_entries_stay_until_another_group_has_acknowledged_them(five_entries, caplog, monkeypatch):
    client, name, tracker = five_entries
    monkeypatch.setattr(tracking, "_PATIENCE_SECONDS", 0)
    client.xgroup_create(name, "audit", "0")
    assert tracker.batch_committed({"endOffset": {"id": "1-4"}}) == 1
    assert left_in(client, name) == [1, 2, 3, 4, 5]
    assert f"XGROUP DESTROY {name} audit" in caplog.text

    client.xreadgroup("audit", "reader", {name: ">"}, count=3)
    client.xack(name, "audit", "1-1", "1-3")
    assert (tracker.lag(), left_in(client, name)) == (1, [2, 3, 4, 5])
    client.xack(name, "audit", "1-2")
    assert (tracker.lag(), left_in(client, name)) == (1, [4, 5])
    client.xreadgroup("audit", "reader", {name: ">"}, noack=True)
    assert (tracker.lag(), left_in(client, name)) == (1, [5])


def test_the_group_that_zoos_clients_make_counts_once_it_has_a_reader(five_entries):
    client, name, tracker = five_entries
    client.xgroup_create(name, "serving", "0")
    tracker.batch_committed({"endOffset": {"id": "1-2"}})
    assert left_in(client, name) == [3, 4, 5]
    client.xreadgroup("serving", "zoo", {name: ">"}, count=1, noack=True)
    tracker.batch_committed({"endOffset": {"id": "1-5"}})
    assert left_in(client, name) == [4, 5]


@pytest.mark.long
def test_a_job_that_does_not_start_leaves_no_group(spark, redis_server, tmp_path):
    def fault(url, **options):
        route = RedisSource(url, "unstarted"), RedisSink(url, "unstarted", **options)
        with pytest.raises(ConfigError) as caught:
            serve(Scorer(Scale(1), example=[1.0, 2.0]), *route, checkpoint=tmp_path / "cp")
        assert not client.xinfo_groups("unstarted") and not (tmp_path / "cp").exists()
        return str(caught.value)

    client = redis_server.client
    assert "expire_seconds must be" in fault(redis_server.address, expire_seconds=0)
    client.execute_command("ACL SETUSER narrow on", f">{PASSWORD}", "~*", "+@all", "-xgroup")
    assert "must allow XGROUP" in fault(f"redis://narrow:{PASSWORD}@{redis_server.address}")


@pytest.mark.slow
def test_entries_stay_until_their_batch_commits(spark, redis_server, tmp_path):
    client, route = (
        redis_server.client,
        (RedisSource(redis_server.address, "q"), RedisSink(redis_server.address, "q")),
    )
    for uri, data in (("a", b"[1, 2]"), ("b", b"{bad"), ("c", b"[3, 4]")):
        client.xadd("q", {"uri": uri, "data": data})
    query = serve(
        Scorer(Scale(1), example=[1.0, 2.0], on_error="fail"), *route, checkpoint=tmp_path / "cp", max_batch=1
    )
    with pytest.raises(Exception, match="BadRowsError"):
        query.awaitTermination()
    assert [fields[b"uri"] for _, fields in client.xrange("q")] == [b"b", b"c"]

    export(Scale(2), tmp_path / "models" / "1.pt2")
    sink = RedisSink(redis_server.address, "q", reply="topN(1)", expire_seconds=600)
    query = serve(ModelVersions(tmp_path / "models"), route[0], sink, checkpoint=tmp_path / "cp")
    try:
        query.processAllAvailable()
    finally:
        query.stop()
    assert answer(client, "q", "b")[b"value"] == b"NaN"
    assert answer(client, "q", "c") == {b"value": b"[[1,8.0]]", b"model_version": b"1"}
    assert client.xlen("q") == 0
    assert client.ttl("cluster-serving_q:a") == -1 < client.ttl("cluster-serving_q:c")


@pytest.mark.long
def test_an_events_kept_fields_stand_beside_its_result(spark, redis_server, tmp_path):
    redis_server.client.xadd("events", {"uri": "a", "data": '{"id": 7, "amount": 1, "age": 2}'})
    route = (
        RedisSource(redis_server.address, "events"),
        RedisSink(redis_server.address, "events", reply="topN(1)"),
    )
    scorer = Scorer(Scale(2), example=[1.0, 2.0])
    query = serve(scorer, *route, checkpoint=tmp_path, fields=["amount", "age"], keep="id")
    try:
        query.processAllAvailable()
    finally:
        query.stop()
    result = answer(redis_server.client, "events", "a")
    assert (result[b"value"], result[b"keep"]) == (b"[[1,4.0]]", b'{"id":7}')


@pytest.mark.long
def test_a_models_extra_columns_stand_beside_its_result(spark, redis_server, tmp_path):
    redis_server.client.xadd("extras", {"uri": "a", "data": request(1, 3)})
    route = RedisSource(redis_server.address, "extras"), RedisSink(redis_server.address, "extras")
    serve_what_is_queued(Scorer(Metered()), *route, tmp_path)
    result = answer(redis_server.client, "extras", "a")
    assert result.keys() == {b"value", b"model_version", b"usage"} and result[b"usage"] == b"[10,30]"


def test_a_cluster_and_a_replica_are_refused_and_a_demoted_primary_is_waited_out(tmp_path, redis_server):
    from zoo_spark_serving.streaming.redis.data_source import _ResultWriter

    with contextlib.closing(
        RedisServer(tmp_path, free_port(), "--cluster-enabled", "yes", "--cluster-port", free_port())
    ) as node:
        node.start()
        assert "cluster mode" in Queue(node.address, "q").problem()
    queue, client = Queue(redis_server.address, "demoted"), redis_server.client
    fields = {b"value": b"[1]", b"model_version": b"v1", b"keep": b'{"id":7}'}
    client.replicaof("127.0.0.1", free_port())
    try:
        assert "is a replica" in queue.problem()
        threading.Timer(0.7, client.replicaof, ("no", "one")).start()
        _ResultWriter(queue, 0).write(iter([(b"a", fields)]))
    finally:
        client.replicaof("no", "one")
    assert answer(client, "demoted", "a") == fields


def test_set_up_faults_are_named_without_the_password(spark, redis_server, tmp_path):
    def fault(url, name="q"):
        with pytest.raises(ConfigError) as caught:
            serve(
                Scale(1),
                source := RedisSource(url, name),
                RedisSink(url, name),
                checkpoint=tmp_path,
                spark=spark,
            )
        assert PASSWORD not in f"{caught.value} {source}"
        return str(caught.value)

    redis_server.client.set("text", "x")
    nobody = f"127.0.0.1:{free_port()}"
    assert "is a string, not a stream" in fault(redis_server.address, "text")
    assert f"cannot use Redis at {nobody}" in fault(f"redis://:{PASSWORD}@{nobody}")
    assert f"cannot use Redis at {redis_server.address}" in fault(
        f"redis://who:{PASSWORD}@{redis_server.address}"
    )
    assert "must be HOST:PORT" in fault(f"redis://127.0.0.1:{PASSWORD}")
