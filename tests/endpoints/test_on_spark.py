"""Endpoints in DataFrames, SQL, batch jobs and streams. The stand-in counts what is paid for."""

import base64
import json
import os
import socket
import time
from collections import Counter

import pytest
from PIL import Image
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.endpoints.standin import completion, error, prompt_in, vector_of
from zoo_spark_serving.models.costly.network import Address
from zoo_spark_serving.spark import task
from zoo_spark_serving.streaming import FileSource, ParquetSink, serve

pytestmark = pytest.mark.long


def tickets(spark, count, distinct=None, partitions=2):
    return spark.range(0, count, 1, partitions).selectExpr(
        "id", f"concat('t', id % {distinct or count}) text"
    )


def test_show_and_then_a_write_pay_once_and_show_pays_for_few(spark, chat, server):
    server.latency = 0.02
    scored = chat(prompt="{text}/{id}").transform(tickets(spark, 3000))
    assert server.bodies == []
    scored.show()
    time.sleep(1)
    assert len(server.bodies) <= 160
    rows = scored.collect()
    assert [row.prediction for row in rows] == [f"T{n}/{n}" for n in range(3000)]
    assert len(server.bodies) == 3000 and sum(row.usage.input_tokens for row in rows) == 30_000


def test_sql_takes_the_templates_columns_and_each_call_draws_its_own_samples(spark, chat, server):
    tickets(spark, 4, 1).createOrReplaceTempView("tickets")
    chat(prompt="{id}: {text}").register(spark, "ask")
    assert [row[0] for row in spark.sql("SELECT ask(id, text).prediction FROM tickets").collect()] == [
        f"{n}: T0" for n in range(4)
    ]
    server.fault = lambda body: completion(str(len(server.bodies)))
    chat(params={"temperature": 1}).register(spark, "draw")
    drawn = spark.sql("SELECT draw(text).prediction, draw(text).prediction FROM tickets")
    assert (
        len({value for _ in range(2) for row in drawn.collect() for value in row})
        == 8
        == len(server.bodies) - 4
    )


def test_limits_hold_over_uneven_partitions(spark, chat, server):
    server.latency, rows = 0.02, tickets(spark, 200).repartition(3, F.least("id", F.lit(9)))
    assert (
        chat({"requests_per_minute": 6000, "concurrency": 3})
        .transform(rows, "text")
        .where("error IS NULL")
        .count()
        == 200
    )
    assert server.most_in_flight <= 3 and server.times[-1] - server.times[0] > 1.98


def test_a_keyed_run_stops_at_its_budget_resumes_and_then_pays_nothing(spark, chat, server, tmp_path):
    def run(**limits):
        scorer = chat(limits, prompt="{text}", params={"max_tokens": 5})
        return scorer.run(tickets(spark, 400, 200), path=tmp_path / "out", key="id", progress=False)

    with pytest.raises(zs.BudgetError):
        run(max_total_tokens=1500)
    assert 1300 < 12 * (paid := len(server.bodies)) <= 1500
    report = run()
    assert Counter(server.prompts) == {f"t{n}": 1 for n in range(200)}
    assert (report.usage["requests"], report.usage["input_tokens"]) == (200 - paid, 10 * (200 - paid))
    assert run().usage == {} and len(server.bodies) == 200 and os.listdir(tmp_path) == ["out"]
    assert all(
        row.prediction == row.text.upper() for row in spark.read.parquet(str(tmp_path / "out")).collect()
    )


def test_a_run_counts_what_the_server_billed(spark, chat, server, tmp_path):
    def fault(body):
        if len(server.bodies) == 5:
            return error(429, headers={"retry-after-ms": "10"})
        return {"t1": error(400), "t2": completion("cu", "length")}.get(prompt_in(body))

    server.fault = fault
    report = chat().run(tickets(spark, 300, 100), "text", path=tmp_path / "out", progress=False)
    assert report.failed == 6 and len(server.bodies) == 101
    assert report.usage == {
        "input_tokens": 990,
        "output_tokens": 198,
        "requests": 101,
        "retries": 1,
        "cached": 200,
    }
    assert "990 tokens in and 198 out, 101 requests" in repr(report) and json.dumps(report.to_dict())


def test_a_bad_key_stops_a_run_and_is_in_no_plan(spark, chat, server, tmp_path, capsys):
    server.fault = lambda body: error(401, "bad key hunter-two-2")
    scorer = chat({"api_key": "hunter-two-2"})
    scorer.transform(tickets(spark, 10), "text").explain(True)
    with pytest.raises(zs.ModelError, match="401") as raised:
        scorer.run(tickets(spark, 5000), "text", path=tmp_path / "out", progress=False)
    assert (
        "hunter" not in f"{raised.value} {raised.value.__cause__} {capsys.readouterr()}"
        and len(server.bodies) <= 64
    )


def test_embeddings_and_a_cache_between_jobs(spark, server, tmp_path):
    for _ in range(2):
        scorer = zs.Scorer(zs.Endpoint(server.url, api="embeddings", cache=tmp_path))
        assert all(
            row.prediction == vector_of(row.text).tolist()
            for row in scorer.transform(tickets(spark, 300)).collect()
        )
    assert sum(len(body["input"]) for body in server.bodies) == 300


def test_a_stream_of_events_reports_its_usage(spark, server, tmp_path):
    (tmp_path / "in").mkdir()
    events = [
        {"subject": "a", "body": 1},
        {"subject": "b", "body": ["x"]},
        {"subject": "a", "body": 1},
        {"subject": "c"},
    ]
    (tmp_path / "in" / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    model = zs.Model(zs.Endpoint(server.url, api_key="hunter-two-2"), prompt="{subject}: {body}")
    query = serve(
        model,
        FileSource(tmp_path / "in"),
        ParquetSink(tmp_path / "out"),
        checkpoint=tmp_path / "state",
        until_caught_up=True,
    )
    query.awaitTermination()
    rows = spark.read.parquet(str(tmp_path / "out")).collect()
    assert [row.prediction for row in rows] == [["A: 1"], ['B: ["X"]'], ["A: 1"], None] and "'body'" in rows[
        3
    ].error.message
    metrics = query.recentProgress[0]["observedMetrics"]["scoring"]
    assert (
        (metrics["input_tokens"], metrics["requests"], metrics["cached"])
        == (20, 2, 1)
        == (20, len(server.bodies), 1)
    )
    assert not any(b"hunter" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_an_event_without_the_prompts_one_field_is_not_sent(spark, chat, server, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "events.jsonl").write_text(
        '{"text": "a"}\n{"txet": "b", "card": 1}\n{"text": ["c"]}\nd'
    )
    route = FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out")
    serve(
        chat(prompt="Q {text}"), *route, checkpoint=tmp_path / "state", until_caught_up=True
    ).awaitTermination()
    assert sorted(server.prompts) == ['Q ["c"]', "Q a", "Q d"]
    assert "'text'" in spark.read.parquet(str(tmp_path / "out")).collect()[1].error.message


def test_a_column_of_paths_with_the_prompts_name_gives_the_files(spark, server, tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    endpoint = zs.Endpoint(server.url)
    scorer = zs.Scorer(zs.Model(endpoint, prompt="See {file}"), allowed_root=tmp_path)
    rows = spark.sql("SELECT explode(array('a.png', '../b.png')) file")
    assert [row.error is None for row in scorer.transform(rows).collect()] == [True, False]
    ((_, image),) = server.prompts
    assert base64.b64decode(image["image_url"]["url"].partition(",")[2]) == (tmp_path / "a.png").read_bytes()
    with pytest.raises(zs.ConfigError, match="a prompt of one column"):
        zs.Scorer(zs.Model(endpoint, prompt="{question} {file}"), allowed_root=tmp_path)


def test_the_row_that_shows_a_servers_type_is_paid_for_once_and_counted(spark, server, tmp_path):
    scorer, rows = (
        zs.Scorer(zs.Endpoint(server.root, api="mlflow")),
        spark.range(9).selectExpr("array(id / 2) x"),
    )
    report = scorer.run(rows, "x", path=tmp_path / "out", progress=False)
    assert (
        report.usage["requests"] == len(server.bodies) and sum(len(b["inputs"]) for b in server.bodies) == 9
    )


def test_workers_that_cannot_reach_the_driver_keep_no_limit_in_silence(spark, chat, server, monkeypatch):
    with socket.socket() as closed:  # It is bound, so that nobody else has the port, but it does not listen.
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(task, "listen", lambda *_: Address(*closed.getsockname(), "token"))
        with pytest.raises(Exception, match=r"cannot reach the driver.*driver.port"):
            chat({"concurrency": 2}).transform(tickets(spark, 4), "text").collect()
        assert server.bodies == []
        assert [row.prediction for row in chat().transform(tickets(spark, 2), "text").collect()] == [
            "T0",
            "T1",
        ]
