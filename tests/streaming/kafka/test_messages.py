"""What comes of each kind of message, through ``serve`` and a real broker."""

import json
import math
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.streaming.harness import PASSWORD, request, serve_what_waits
from zoo_spark_serving import TensorSpec
from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.streaming import KafkaSink, KafkaSource, ParquetSink
from zoo_spark_serving.streaming.kafka.broker import free_port

BIG = 2**62 + 1
LIMIT = 20_000
INPUTS = {"x": TensorSpec("float32", (2,))}
NOISE = random.Random(0).randbytes(60_000)
BAD = {
    b"tombstone": (None, "input"),
    b"cut": (b'{"instances": [[1, 2', "decode"),
    b"noise": (b"\xff\x00" + NOISE[:200], "decode"),
    b"shape": (request([1, 2, 3]), "input"),
    b"breaks": (request([13, 0]), "model"),
    b"vast answer": (request(*[[5, 5]] * 1000), "reply"),
}


@dataclass
class Doubler:
    """Notes every instance that it has scored."""

    tally: Path

    def __call__(self, x):
        if (x[:, 0] == 13).any():
            raise ValueError("unlucky")
        with self.tally.open("a") as file:
            file.write("".join(f"{value}\n" for value in x[:, 0]))
        return {"y": x * 2, "id": np.full(len(x), BIG)}


def negate(x):
    return -x


NEGATE = {"model": negate, "inputs": INPUTS}


@pytest.fixture(scope="module")
def run(kafka, driver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    requests, answers, dead = (
        kafka.topic("in"),
        *(kafka.topic(n, {"max.message.bytes": str(LIMIT)}) for n in "ad"),
    )
    headers = [
        ("trace", b"a"),
        ("trace", b"b"),
        ("empty", None),
        ("zs.error.stage", b"from an earlier failure"),
    ]
    messages = [
        (b"plain", request([1, 2]), headers),
        (None, request([3, 4], [5, 6])),
        (b"none", request()),
        (b"non-finite", b'{"instances": [[NaN, -Infinity]]}'),
        *((key, value, [("trace", key)]) for key, (value, _) in BAD.items()),
        (b"vast value", NOISE, [("trace", b"kept")]),
        (b"K" * 30_000, request([7, 7]), [("trace", b"dropped")]),
        (b"vast header", b"{bad", [("trace", NOISE)]),
        *((b"%d" % n, request([n, 0])) for n in range(100, 200)),
    ]
    places = kafka.send(requests, messages)
    model = {"model": Doubler(folder / "tally"), "inputs": INPUTS}
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers, dead_letter_topic=dead)
    batches = driver(serve_what_waits, model, *route, folder / "checkpoint", max_batch=60)
    return SimpleNamespace(
        places={message[0]: place for message, place in zip(messages, places, strict=True)},
        answers={record.key: record for record in kafka.read(answers)},
        dead={record.key: record for record in kafka.read(dead)},
        everything=kafka.read(answers) + kafka.read(dead),
        batches=batches,
        tally=[float(line) for line in (folder / "tally").read_text().split()],
    )


@pytest.mark.long
def test_each_message_has_one_outcome_that_names_its_source(run):
    assert sorted(record.source for record in run.everything) == sorted(run.places.values())


def test_an_answer_keeps_key_and_headers_and_exact_numbers(run):
    answer = run.answers[b"plain"]
    version = answer.headers["zs.model_version"].decode()
    assert answer.json == {"predictions": [{"y": [2, 4], "id": BIG}], "model_version": version}
    assert answer.header_list[:3] == [("trace", b"a"), ("trace", b"b"), ("empty", None)]
    assert "zs.error.stage" not in answer.headers
    nan, infinity = run.answers[b"non-finite"].json["predictions"][0]["y"]
    assert math.isnan(nan) and infinity == -math.inf


def test_a_message_holds_any_number_of_instances(run):
    assert [each["y"] for each in run.answers[None].json["predictions"]] == [[6, 8], [10, 12]]
    assert run.answers[b"none"].json["predictions"] == []


@pytest.mark.parametrize("key", BAD)
def test_a_bad_message_becomes_a_dead_letter(run, key):
    (value, stage), letter = BAD[key], run.dead[key]
    assert (letter.value, letter.source, letter.headers["trace"]) == (value, run.places[key], key)
    assert letter.headers["zs.error.stage"].decode() == stage
    assert letter.headers["zs.error.message"] and "zs.truncated" not in letter.headers


def test_reasons_say_what_happened(run):
    assert b"unlucky" in run.dead[b"breaks"].headers["zs.error.message"]
    assert b"at most 20000" in run.dead[b"vast answer"].headers["zs.error.message"]


def test_a_dead_letter_too_large_for_the_broker_says_what_was_cut(run):
    letter = run.dead[b"vast value"]
    assert LIMIT * 0.9 < len(letter.value) < LIMIT and NOISE.startswith(letter.value)
    assert letter.headers["trace"] == b"kept" and b"60000 bytes" in letter.headers["zs.truncated"]
    for letter, value in ((run.dead[b"K" * 1024], request([7, 7])), (run.dead[b"vast header"], b"{bad")):
        assert letter.value == value and "trace" not in letter.headers
        assert b"no headers" in letter.headers["zs.truncated"]


def test_two_destinations_score_each_message_once(run):
    assert sorted(value for value in run.tally if value >= 100) == list(range(100, 200))


def test_progress_has_bounded_batches_with_errors_by_stage_and_times(run):
    assert len(run.batches) > 1 and all(batch["rows"] <= 60 for batch in run.batches)
    totals = {name: sum(batch[name] for batch in run.batches) for name in run.batches[0]}
    errors = {name: count for name, count in totals.items() if name.startswith("errors_") and count}
    assert errors == {"errors_input": 2, "errors_decode": 4, "errors_model": 1, "errors_reply": 2}
    assert totals["rows"] == len(run.places)
    assert min(totals[f"{phase}_seconds"] for phase in ("load", "decode", "model")) > 0


@pytest.mark.long
def test_replies_in_each_protocol_with_failures_among_them_on_a_compacted_topic(kafka, driver, tmp_path):
    requests = kafka.topic("in")
    answers = kafka.topic("out", {"cleanup.policy": "compact", "max.message.bytes": "8192"})
    seldon = {"meta": {"puid": "p1"}, "data": {"ndarray": [[1, 2]]}}
    kserve = {"id": "k1", "inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [3, 4]}]}
    messages = [(b"seldon", json.dumps(seldon)), (b"kserve", json.dumps(kserve)), (b"bad", request([1]))]
    places = kafka.send(requests, [*messages, (b"vast", request(*[[5, 5]] * 1000)), (None, request([5, 6]))])
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers, reply="auto")
    driver(serve_what_waits, NEGATE, *route, tmp_path)
    got = {record.key.decode(): record.json for record in kafka.read(answers)}
    assert (got["seldon"]["meta"]["puid"], got["seldon"]["data"]["ndarray"]) == ("p1", [[-1, -2]])
    assert (got["kserve"]["id"], got["kserve"]["outputs"][0]["data"]) == ("k1", [-3, -4])
    assert "[2]" in got["bad"]["error"] and "at most 8192" in got["vast"]["error"]
    assert got["/".join(map(str, places[-1]))] == {"predictions": [[-5, -6]]}


BIGDL_SEND = """
import sys, numpy as np
from bigdl.serving.kafka.client import InputQueue
queue = InputQueue(host="127.0.0.1", port=sys.argv[1], topic_name=sys.argv[2])
queue.enqueue('say "é"', t=np.array([1.5, 2]))
queue.enqueue("wrong", t=np.zeros(3))
queue.close()
"""
BIGDL_RECEIVE = """
import json, sys
from bigdl.serving.kafka.client import OutputQueue
queue, results = OutputQueue(host="127.0.0.1", port=sys.argv[1], topic_name=sys.argv[2]), {}
while len(results) < 2:
    results.update(queue.dequeue())
print(json.dumps({uri: result.tolist() for uri, result in results.items()}))
"""


@pytest.mark.long
def test_bigdls_own_kafka_client(kafka, driver, zoo_python, tmp_path):
    def client(script, topic):
        command = [zoo_python, "-c", script, str(kafka.broker.port), topic]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout

    requests, answers, dead = kafka.topic("job"), kafka.topic("cluster-serving_job"), kafka.topic("dead")
    client(BIGDL_SEND, requests)
    as_json = {"serde": "stream", "data": request({"t": [3, 4]}).decode(), "uri": "json"}
    kafka.send(requests, [(b'"json"', json.dumps(as_json))])
    sink = KafkaSink(kafka.address, answers, dead_letter_topic=dead, reply="zoo-result")
    driver(serve_what_waits, NEGATE, KafkaSource(kafka.address, requests), sink, tmp_path)
    assert json.loads(client(BIGDL_RECEIVE, answers)) == {'say "é"': [-1.5, -2], "json": [-3, -4]}
    (letter,) = kafka.read(dead)
    assert (letter.key, letter.json["uri"]) == (b"wrong", "wrong")


@pytest.mark.long
def test_kafka_into_parquet_goes_on_where_it_stopped(kafka, driver, tmp_path):
    requests = kafka.topic("in")
    job = NEGATE, KafkaSource(kafka.address, requests), ParquetSink(tmp_path / "out"), tmp_path / "checkpoint"
    places = []
    for message in ((b"good", request([1, 2], [3, 4])), (b"bad", b"{bad")):
        places += kafka.send(requests, [message])
        driver(serve_what_waits, *job)
    bad, good = pq.read_table(tmp_path / "out").sort_by("key").to_pylist()
    assert (good["prediction"], good["error"], good["original"]) == ([[-1, -2], [-3, -4]], None, None)
    assert (bad["prediction"], bad["error"]["stage"], bad["original"]) == (None, "decode", b"{bad")
    assert (bad["source_topic"], bad["source_partition"], bad["source_offset"]) == places[1]


@pytest.mark.long
def test_set_up_faults_are_named_before_the_query_starts(kafka, driver, tmp_path):
    def fault(source, sink=None, model=NEGATE):
        with pytest.raises(ConfigError) as caught:
            driver(
                serve_what_waits,
                model,
                source,
                sink or ParquetSink(tmp_path / "out"),
                tmp_path / "checkpoint",
            )
        return str(caught.value)

    def logging_in(jaas):
        options = {**kafka.secure_options(), "sasl.jaas.config": jaas}
        return KafkaSource(kafka.secure_address, topic, options=options)

    topic, tiny = kafka.topic("in"), kafka.topic("tiny", {"max.message.bytes": "1000"})
    good, nobody = KafkaSource(kafka.address, topic), f"127.0.0.1:{free_port()}"
    assert f"did you mean {topic!r}" in fault(KafkaSource(kafka.address, topic + "x"))
    assert "'absent' does not exist" in fault(good, KafkaSink(kafka.address, "absent"))
    assert "only 1,000 bytes" in fault(good, KafkaSink(kafka.address, tiny))
    assert f"no Kafka broker answered at {nobody}" in fault(KafkaSource(nobody, topic))
    assert "its own messages" in fault(good, KafkaSink(kafka.address, topic))
    assert "example=" in fault(good, model={"model": negate})
    login = kafka.secure_options()["sasl.jaas.config"]
    assert "Authentication failed" in fault(logging_in(login.replace(PASSWORD, "wrong")))
    for broken in (login.replace("password=", ""), login.replace('"', "").rstrip(";"), PASSWORD):
        assert "horse" not in fault(logging_in(broken))
    assert not (tmp_path / "checkpoint").exists()
