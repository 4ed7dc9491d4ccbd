"""Zoo's Redis protocol, against a real server and BigDL's real client."""

import contextlib
import json
import subprocess
import threading

import pyspark
import pytest

from tests.streaming.harness import PASSWORD, RedisServer, Scale, export, request, wait_for
from zoo_spark_serving import ConfigError, Scorer, decode
from zoo_spark_serving.streaming import ModelVersions, RedisSink, RedisSource, serve
from zoo_spark_serving.streaming.kafka.broker import free_port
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


def answer(client, name, uri):
    return wait_for(lambda: client.hgetall(f"cluster-serving_{name}:{uri}"), f"the result for {uri}")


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


def test_a_cluster_and_a_replica_are_refused_and_a_demoted_primary_is_waited_out(tmp_path, redis_server):
    from zoo_spark_serving.streaming.redis.data_source import _ResultWriter

    with contextlib.closing(
        RedisServer(tmp_path, free_port(), "--cluster-enabled", "yes", "--cluster-port", free_port())
    ) as node:
        node.start()
        assert "cluster mode" in Queue(node.address, "q").trouble()
    queue, client = Queue(redis_server.address, "demoted"), redis_server.client
    client.replicaof("127.0.0.1", free_port())
    try:
        assert "is a replica" in queue.trouble()
        threading.Timer(0.7, client.replicaof, ("no", "one")).start()
        _ResultWriter(queue, 0).write(iter([(b"a", b"[1]", None, "v1", b'{"id":7}', None)]))
    finally:
        client.replicaof("no", "one")
    assert answer(client, "demoted", "a") == {b"value": b"[1]", b"model_version": b"v1", b"keep": b'{"id":7}'}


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
