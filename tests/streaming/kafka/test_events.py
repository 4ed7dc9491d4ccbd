"""Ordinary events on a real broker. Each scenario runs in the ``driver``, which has the connector."""

import contextlib
import json
import math
import re
import ssl
import time

import confluent_kafka as ck
import numpy as np
import pyarrow.parquet as pq
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import SerializationContext
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, pkcs12
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.manual import blocks, check
from tests.scoring.test_answers import Metered
from tests.streaming.harness import PASSWORD, get, metrics_at, serve_what_waits, wait_for
from tests.streaming.registries import LoopbackRegistry, avro, json_schema, order_class, protobuf, record
from zoo_spark_serving.streaming import KafkaSink, KafkaSource, ParquetSink, serve
from zoo_spark_serving.streaming.kafka.broker import free_port
from zoo_spark_serving.streaming.serving import _new_session

INPUTS = {"x": zs.TensorSpec("float32", (2,))}
FIELDS = ["amount", "user.age"]


def double(x):
    return x * 2


def event(number, **more):
    return {"id": f"e{number}", "amount": number, "user": {"age": 31}, "country": "DE"} | more


def send(kafka, topic, events):
    values = (each if isinstance(each, bytes) else json.dumps(each) for each in events)
    return kafka.send(topic, [(b"%d" % n, value) for n, value in enumerate(values)])


def send_in_transaction(kafka, topic, events, commit):
    producer = ck.Producer({"bootstrap.servers": kafka.address, "transactional.id": topic, "log_level": 0})
    producer.init_transactions()
    producer.begin_transaction()
    for each in events:
        producer.produce(topic, json.dumps(each))
    producer.flush()
    producer.commit_transaction() if commit else producer.abort_transaction()


def with_bonus(messages):
    """A filter, and a join that brings one of the model's inputs."""
    bonuses = SparkSession.active().createDataFrame(
        [("e1", 0.5, "gold"), ("e2", 1.5, None)], "who string, bonus double, tier string"
    )
    return (
        messages.withColumn("who", F.get_json_object("event", "$.id"))
        .where("NOT who <=> 'e99'")
        .join(F.broadcast(bonuses), "who", "left")
    )


def mutual_tls(store, folder):
    """A server's settings, by which both sides must show the certificate in this PKCS12 store."""
    key, certificate, _ = pkcs12.load_key_and_certificates(store.read_bytes(), b"keystore")
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (both := folder / "server.pem").write_bytes(private + certificate.public_bytes(Encoding.PEM))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=both)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(both)
    both.unlink()
    return context


@pytest.mark.long
def test_registry_events_from_several_topics_with_a_join_and_a_shadow(kafka, driver, tmp_path):
    first, second, answers, dead = (kafka.topic(name) for name in ("in", "in", "out", "dead"))
    store = kafka.broker.folder / "broker.p12"
    with (
        contextlib.closing(LoopbackRegistry()) as for_producers,
        contextlib.closing(LoopbackRegistry(f"scorer:{PASSWORD}", mutual_tls(store, tmp_path))) as registry,
    ):
        registry.contexts, registry.subjects = for_producers.contexts, for_producers.subjects
        url, Order = for_producers.url, order_class()
        as_avro = avro(url, record("Order", id="string", amount="double"))
        unknown = as_avro(event(3))
        send(kafka, first, [as_avro(event(1)), unknown, b"\0junk", json_schema(url, "j")(event(99))])
        by_header = protobuf(url, Order, "p", in_header=True)(Order(id="e2", amount=2))
        producer = ck.Producer({"bootstrap.servers": kafka.address})
        producer.produce(
            first, by_header.value, headers=[("__value_schema_id", b"stale"), *by_header.headers]
        )
        producer.flush()
        in_a_context = avro(url, record("Order", amount="double", id="string"), f":.far:{second}")
        send(kafka, second, [in_a_context(event(1, amount=7)), in_a_context(event(99))])
        send_in_transaction(kafka, second, [event(1, amount=-1)] * 100, commit=False)
        send_in_transaction(kafka, second, [event(2, amount=8)], commit=True)
        options = {
            "basic.auth.user.info": registry.login,
            "schema.registry.ssl.truststore.type": "PEM",
            "schema.registry.ssl.truststore.location": str(store.with_suffix(".pem")),
            "schema.registry.ssl.keystore.type": "PKCS12",
            "schema.registry.ssl.keystore.location": str(store),
            "schema.registry.ssl.keystore.password": "keystore",
            "schema.registry.ssl.key.password": "keystore",
            "auto.offset.reset": "earliest",
            "enable.auto.commit": True,
        }
        source = KafkaSource(kafka.address, [first, second], schema_registry=registry.url, options=options)
        sink = KafkaSink(kafka.address, answers, dead_letter_topic=dead, reply="avro", options=options)
        model = {"model": zs.Shadow(double, np.negative), "inputs": INPUTS}
        picks = {"fields": ["amount", "bonus"], "keep": ["id", "tier"], "prepare": with_bonus}
        driver(serve_what_waits, model, source, sink, tmp_path, **picks)
        read, context = (
            AvroDeserializer(SchemaRegistryClient({"url": url})),
            SerializationContext(answers, "value"),
        )
        got = [read(each.value, context) for each in kafka.read(answers)]
    got.sort(key=lambda each: each["predictions"])
    assert [(each["id"], each["tier"], each["predictions"], each["shadow"]) for each in got] == [
        (id, tier, [[2 * amount, 2 * bonus]], [{"prediction": [-amount, -bonus], "error": None}])
        for id, tier, amount, bonus in [
            ("e1", "gold", 1, 0.5),
            ("e2", None, 2, 1.5),
            ("e1", "gold", 7, 0.5),
            ("e2", None, 8, 1.5),
        ]
    ]
    letters = {each.value: each.headers["zs.error.message"] for each in kafka.read(dead)}
    assert letters.keys() == {unknown, b"\0junk"} and b"'bonus'" in letters[unknown]
    kept = {each.value: json.loads(each.headers["zs.keep"]) for each in kafka.read(dead)}
    assert kept[unknown] == {"id": "e3", "tier": None}
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD.encode() not in stored and b"PRIVATE KEY" not in stored


@pytest.mark.long
def test_an_event_that_looks_like_bigdls_envelope_and_a_reply_without_room_for_kept_fields(
    kafka, driver, tmp_path
):
    requests, answers = kafka.topic("in"), kafka.topic("out")
    kafka.send(requests, [(b"k", looks_like := b'{"uri":"/checkout","data":"ref=mail"}')])
    model = {"model": lengths, "example": "text", "format": "text"}
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers, reply="kserve-v2")
    driver(serve_what_waits, model, *route, tmp_path, keep={"page": "uri"})
    (answer,) = kafka.read(answers)
    assert (answer.key, answer.json["outputs"][0]["data"]) == (b"k", [len(looks_like)])
    assert json.loads(answer.headers["zs.keep"]) == {"page": "/checkout"}


def lengths(texts):
    return np.array(list(map(len, texts)))


class Gated:
    """Waits while its file exists, and gives NaN for an amount of 0."""

    def __init__(self, gate):
        self.gate = gate

    def __call__(self, x):
        while self.gate.exists():
            time.sleep(0.05)
        return np.where(x == 0, math.nan, x)


def watched(kafka, folder):
    topic, port, group = kafka.topic("watched"), free_port(), f"group-{folder.name}"
    source = KafkaSource(kafka.address, pattern=f"{topic}.*", group_id=group)
    arguments = zs.Scorer(Gated(folder / "gate"), inputs=INPUTS), source, ParquetSink(folder / "out")
    options = {"checkpoint": folder / "checkpoint", "fields": FIELDS, "keep": ["id", "user", "typo"]}

    def health(page="healthz"):
        status, text = get(f"http://127.0.0.1:{port}/{page}")
        return status, json.loads(text)["state"]

    send(kafka, topic, map(event, range(10)))
    query = serve(*arguments, **options, metrics=port, stall_seconds=1, max_batch=20)
    try:
        wait_for(lambda: kafka.committed(group) == 10 and health() == (200, "idle"), "an idle job")
        with pytest.raises(zs.ConfigError, match="another job is running on the checkpoint"):
            serve(*arguments, **options)
        assert health("readyz") == (200, "idle") and metrics_at(port)["lag_messages"] == 0

        (folder / "gate").touch()
        kafka.broker.create_topics([later := f"{topic}-later"])
        send(kafka, later, map(event, range(10, 60)))
        wait_for(
            lambda: health() == (503, "stalled") and metrics_at(port)["lag_messages"] == 50, "a stalled job"
        )
        assert health("readyz")[0] == 503 and kafka.committed(group) == 10
        (folder / "gate").unlink()
        wait_for(lambda: kafka.committed(group) == 60 and health() == (200, "idle"), "the job to go on")
        shown = metrics_at(port)
        assert (
            shown["rows_total"],
            shown["not_finite_total"],
            shown['absent_fields_total{field="typo"}'],
        ) == (60, 1, 60)
    finally:
        query.stop()
    assert get(f"http://127.0.0.1:{port}/healthz")[0] is None


@pytest.mark.long
def test_lag_offsets_and_health_tell_a_stalled_job_from_an_idle_one(kafka, driver, tmp_path):
    driver(watched, kafka, tmp_path)
    row = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()[1]
    assert (row["id"], row["user"], row["typo"], row["prediction"]) == ("e1", '{"age":31}', None, [1, 31])


def losses_counted(model, source, sink, checkpoint):
    port = free_port()
    query = serve(zs.Scorer(**model), source, sink, checkpoint=checkpoint, fields=FIELDS, metrics=port)
    try:
        wait_for(lambda: metrics_at(port)["rows_total"], "a batch")
        return metrics_at(port)
    finally:
        query.stop()


@pytest.mark.long
def test_a_checkpoint_that_no_longer_fits_is_refused_with_the_way_out(kafka, driver, tmp_path):
    def run(source, sink, checkpoint="checkpoint"):
        driver(serve_what_waits, model, source, sink, tmp_path / checkpoint, fields=FIELDS)

    def refusal(*route):
        with pytest.raises(zs.ConfigError) as caught:
            run(*route)
        return str(caught.value)

    topic, answers, model = kafka.topic("in"), kafka.topic("out"), {"model": double, "inputs": INPUTS}
    source, sink = KafkaSource(kafka.address, topic), KafkaSink(kafka.address, answers)
    send(kafka, topic, map(event, range(10)))
    run(source, sink)
    assert "no longer reads" in refusal(KafkaSource(kafka.address, kafka.topic("other")), sink)

    send(kafka, topic, map(event, range(10, 30)))
    advice = refusal(source, ParquetSink(tmp_path / "out"))
    assert "belongs to a job with a KafkaSink, and this one has a ParquetSink" in advice
    skipping = KafkaSource(
        kafka.address, topic, options={"startingoffsets": advice.partition("startingOffsets=")[2]}
    )
    run(skipping, ParquetSink(tmp_path / "out"), "new")
    assert sorted(row[0] for row in pq.read_table(tmp_path / "out")["prediction"].to_pylist()) == list(
        range(20, 60, 2)
    )

    for deleted in kafka.admin.delete_records(
        [ck.TopicPartition(topic, at, ck.OFFSET_END) for at in (0, 1)]
    ).values():
        deleted.result()
    send(kafka, topic, map(event, range(30, 35)))
    assert "retention has deleted 20 messages" in refusal(source, sink)
    accepting = KafkaSource(kafka.address, topic, options={"failOnDataLoss": False})
    shown = driver(losses_counted, model, accepting, sink, tmp_path / "checkpoint")
    assert (shown["lost_messages_total"], shown["rows_total"]) == (20, 5)

    kafka.recreate(topic)
    send(kafka, topic, map(event, range(3)))
    assert "deleted and made again" in refusal(accepting, sink)
    (tmp_path / "checkpoint" / "job").rename(tmp_path / "as the first release left it")
    assert "deleted and made again" in refusal(source, sink)
    assert "went elsewhere" in refusal(
        KafkaSource(kafka.address, pattern="other-.*", options={"failOnDataLoss": False}),
        ParquetSink(tmp_path / "x"),
    )


def picky(x):
    if (x[:, 1] == 13).any():
        raise ValueError("unlucky")
    return x


def outcome_of(*arguments, **options):
    """Spark's exceptions do not pickle."""
    try:
        serve_what_waits(*arguments, fields=FIELDS, **options)
    except Exception as error:
        return str(error)


@pytest.mark.long
def test_a_failing_model_stops_the_job_and_junk_does_not(kafka, driver, tmp_path):
    requests, answers, dead = (kafka.topic(name) for name in ("in", "out", "dead"))
    route = (
        KafkaSource(kafka.address, requests),
        KafkaSink(kafka.address, answers, dead_letter_topic=dead),
        tmp_path,
    )
    model = {"model": picky, "inputs": INPUTS}
    send(
        kafka, requests, [b"{junk"] * 1000 + [event(1, user={"age": 13})] * 5 + [event(n) for n in range(100)]
    )
    assert driver(outcome_of, model, *route, max_batch=500) is None
    assert (len(kafka.read(answers)), len(kafka.read(dead))) == (100, 1005)

    send(kafka, requests, [event(n, user={"age": 13}) for n in range(400)])
    told = driver(outcome_of, model, *route)
    assert "so the job stops" in told and "unlucky" in told and len(kafka.read(dead)) == 1005
    assert driver(outcome_of, {"model": double, "inputs": INPUTS}, *route) is None
    assert (len(kafka.read(answers)), len(kafka.read(dead))) == (500, 1005)

    send(kafka, requests, [b"{junk"] * 1200)
    told = driver(outcome_of, model | {"max_error_rate": 0.05}, *route, max_batch=80)
    assert "over max_error_rate=0.05" in told and len(kafka.read(dead)) < 1005 + 600


@pytest.mark.long
def test_an_answer_that_the_topic_refuses_stops_a_job_that_fails_at_the_first_error(kafka, driver, tmp_path):
    requests, answers = kafka.topic("in"), kafka.topic("out", {"max.message.bytes": "8192"})
    send(kafka, requests, [event(1, id="x" * 9000)])
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers), tmp_path
    told = driver(outcome_of, {"model": double, "inputs": INPUTS, "on_error": "fail"}, *route, keep="id")
    assert "BadRowsError" in told and "at most 8192" in told and not kafka.read(answers)


def ragged(x):
    return [[[1.0], [2.0, 3.0]]] * len(x)


@pytest.mark.long
def test_so_does_a_ragged_prediction(kafka, driver, tmp_path):
    requests, answers = kafka.topic("in"), kafka.topic("out")
    send(kafka, requests, [event(1)])
    model = {
        "model": zs.Model(ragged, output_type="array<array<double>>"),
        "inputs": INPUTS,
        "on_error": "fail",
    }
    told = driver(
        outcome_of, model, KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers), tmp_path
    )
    assert "BadRowsError" in told and "ragged" in told and not kafka.read(answers)


def run_the_readmes_sketches(changes):
    spark, code = _new_session(needs_connector=True), blocks("README.md", "py")[0]
    exec(blocks("README.md", "python")[0], names := {})
    names["reviews"] = spark.createDataFrame([("Witty.",)], "text string")
    for old, new in changes.items():
        code = code.replace(f'"{old}"', repr(new))
    exec(re.sub(r".*\.run\(.*", "", code), names)  # The nightly job has a test of its own.
    names["query"].processAllAvailable()
    names["query"].stop()
    return len(names["embedded"].first().prediction)


@pytest.mark.long
def test_the_readmes_sketches(kafka, driver, tmp_path):
    topics = {name: kafka.topic(name) for name in ("people", "scores")}
    send(kafka, topics["people"], [{"zip": "10115", "age": 58}])
    changes = {"localhost:9092": kafka.address, "state": str(tmp_path), **topics}
    assert driver(run_the_readmes_sketches, changes) == 384
    assert [record.json["predictions"] for record in kafka.read(topics["scores"])] == [["stays"]]


@pytest.mark.long
def test_the_kafka_guide(kafka, driver, tmp_path):
    topics = {name: kafka.topic(name) for name in ("orders", "scores", "dead-letters")}
    driver(
        check,
        "docs/guides/kafka.md",
        {"localhost:9092": kafka.address, "checkpoint": str(tmp_path), **topics},
    )


@pytest.mark.long
@pytest.mark.parametrize("reply", [None, "auto"])
def test_a_models_extra_columns_go_into_the_answer_or_a_header(kafka, driver, tmp_path, reply):
    requests, answers = kafka.topic("in"), kafka.topic("out")
    send(kafka, requests, [{"instances": [1, 3]}, {"instances": [-1]}])
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers, reply=reply)
    driver(serve_what_waits, {"model": zs.Shadow(Metered(), np.negative)}, *route, tmp_path)
    good, bad = sorted(kafka.read(answers), key=lambda record: record.key)
    usage, shadow = b"[10,30]", b'[{"prediction":-1.0},{"prediction":-3.0}]'
    if reply:
        assert (good.headers["zs.usage"], good.headers["zs.shadow"]) == (usage, shadow)
    else:
        assert good.value.endswith(b'","usage":%s,"shadow":%s}' % (usage, shadow))
    assert "negative" in bad.json["error"] and "usage" not in bad.json and "zs.usage" not in bad.headers


def with_amount(messages):
    return messages.withColumn("amount", F.get_json_object("event", "$.amount").cast("double"))


@pytest.mark.long
def test_a_dead_letter_is_the_message_where_the_model_reads_only_prepared_columns(kafka, driver, tmp_path):
    requests, answers, dead = (kafka.topic(name) for name in ("in", "out", "dead"))
    send(kafka, requests, [event(2), bad := b'{"amount": -1}'])
    route = KafkaSource(kafka.address, requests), KafkaSink(kafka.address, answers, dead_letter_topic=dead)
    driver(serve_what_waits, {"model": Metered()}, *route, tmp_path, fields="amount", prepare=with_amount)
    assert [each.json["predictions"] for each in kafka.read(answers)] == [[4]]
    assert [each.value for each in kafka.read(dead)] == [bad]
