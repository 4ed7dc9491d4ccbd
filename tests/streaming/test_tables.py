"""Results to a catalog table and to a function, and ``prepare``."""

import contextlib
import json
import math
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.streaming.harness import drop_lines, get, metrics_at, serve_what_waits
from zoo_spark_serving.cli.main import main
from zoo_spark_serving.cli.stream import run_with_restarts
from zoo_spark_serving.streaming import FileSource, ForeachBatchSink, Messages, ParquetSink, Source
from zoo_spark_serving.streaming.kafka.broker import free_port
from zoo_spark_serving.streaming.serving import StreamJob


def noting(tally):
    def model(x):
        with tally.open("a") as file:
            file.write("".join(f"{amount}\n" for amount in x[:, 0]))
        return x.sum(1)

    return zs.Scorer(model, inputs={"x": zs.TensorSpec("float32", (2,))})


def drop_events(path, *amounts):
    drop_lines(path, *(json.dumps({"id": f"e{n}", "amount": n, "age": 100}).encode() for n in amounts))


@pytest.fixture
def table(spark, tmp_path):
    spark.sql(f"CREATE DATABASE {(name := f'db_{uuid.uuid4().hex}')} LOCATION '{tmp_path}/db'")
    yield f"{name}.scores"
    spark.sql(f"DROP DATABASE {name} CASCADE")


@pytest.mark.long
def test_the_command_writes_a_table_exactly_once_across_a_replay(spark, table, tmp_path, capsys):
    def run(*more):
        paths = [f"--{name}={tmp_path / name}" for name in ("model", "input", "checkpoint")]
        query = "SELECT *, length(value) AS size FROM messages WHERE event NOT LIKE '%e13%'"
        flags = [
            "--trust",
            "--until-caught-up",
            "--fields=amount,age",
            "--prepare",
            query,
            "--output-table",
            table,
        ]
        return main(["stream", *paths, *flags, *more])

    with pytest.warns(UserWarning, match="trust=True"):
        noting(tmp_path / "tally").save(tmp_path / "model")
    drop_events(tmp_path / "input" / "a", 7, 8, 13)
    drop_lines(tmp_path / "input" / "b", b'{"id": "bad"}')
    assert run("--keep=event_id=id,size") == 0
    assert "rows=3 errors=1 errors_input=1 left_out=1" in capsys.readouterr().err
    for commit in (tmp_path / "checkpoint" / "commits").glob("*0*"):
        commit.unlink()
    drop_events(tmp_path / "input" / "c", 9)
    assert run("--keep=size,event_id=id") == 0
    rows = spark.table(table).orderBy("event_id").collect()
    assert [(row.event_id, row.size, row.prediction) for row in rows] == [
        ("bad", 13, None), ("e7", 37, 107), ("e8", 37, 108), ("e9", 37, 109),
    ]  # fmt: skip
    assert (rows[0].original, rows[0].error.stage) == (b'{"id": "bad"}', "input")
    assert run("--keep=event_id=id") == 1
    assert "size is int there and absent here" in capsys.readouterr().err


def test_a_function_reads_rows_that_were_scored_once_from_parquet_columns(spark, tmp_path):
    def twice(rows, batch_id):
        seen.append(
            (batch_id, rows.count(), rows.where("error IS NULL").select("id", "who", "prediction").collect())
        )

    seen = []
    (tmp_path / "in").mkdir()
    users = [{"name": "a", "age": 1.0}, {"name": "b", "age": None}]
    pq.write_table(
        pa.table({"id": [1, 2], "amount": [70.0, 80.0], "user": users}), tmp_path / "in" / "a.parquet"
    )
    route = FileSource(tmp_path / "in", kind="parquet"), ForeachBatchSink(twice)
    options = {"fields": ["amount", "user.age"], "keep": {"id": "id", "who": "user.name"}}
    (metrics,) = serve_what_waits(noting(tmp_path / "tally"), *route, tmp_path / "cp", **options)
    assert seen == [(0, 2, [(1, "a", 71)])] and (metrics["rows"], metrics["errors_input"]) == (2, 1)
    assert (tmp_path / "tally").read_text().split().count("70.0") == 1


@pytest.mark.long
def test_prepare_finds_the_fields_of_every_event_that_the_model_reads(spark, tmp_path):
    def prepare(messages):
        return messages.withColumns({n: F.get_json_object("event", f"$.{n}") for n in ("note", "odd")})

    notes, rows = ["plain", 'a "NaN" \\', "-Infinity", "x" * 100_000], []
    pairs = list(zip(notes, [1.5, math.nan, -math.inf, math.inf], strict=True))
    lines = [
        json.dumps({"amount": -n, "note": note, "odd": odd, "age": 1}) for n, (note, odd) in enumerate(pairs)
    ]
    drop_lines(tmp_path / "in" / "a", *map(str.encode, lines), ("\ufeff" + lines[0]).encode())
    route = FileSource(tmp_path / "in"), ForeachBatchSink(lambda scored, _: rows.extend(scored.collect()))
    options = {"fields": ["amount", "age"], "keep": ["note", "odd"], "prepare": prepare}
    serve_what_waits(noting(tmp_path / "tally"), *route, tmp_path / "cp", **options)
    assert [(row.note, row.odd, row.prediction) for row in rows] == [
        (note, json.dumps(odd), 1 - n % 4) for n, (note, odd) in enumerate([*pairs, pairs[0]])
    ]


@pytest.mark.long
def test_the_endpoint_stays_up_while_the_query_restarts(spark, tmp_path):
    def write(rows, batch_id):
        if not states:
            raise OSError("the database is away")
        written.extend(row.prediction for row in rows.collect())

    def start():
        if job.reporter.health.state != "starting":
            states.extend(get(f"http://127.0.0.1:{port}/{page}") for page in ("healthz", "readyz"))
        return job.start(noting(tmp_path / "tally"), spark)

    states, written, port = [], [], free_port()
    drop_events(tmp_path / "in" / "a", 7)
    route = FileSource(tmp_path / "in"), ForeachBatchSink(write)
    job = StreamJob(*route, tmp_path / "cp", ["amount", "age"], until_caught_up=True, metrics=port)
    with contextlib.closing(job):
        run_with_restarts(start, lambda: False)
        shown = metrics_at(port)
    assert [(status, json.loads(text)["state"]) for status, text in states] == [
        (200, "restarting"),
        (503, "restarting"),
    ]
    assert (written, shown["restarts_total"], shown["rows_total"]) == ([107], 1, 1)


class Ticks(Source):
    def open(self, spark, max_batch):
        frame = (
            spark.readStream.format("rate").load().selectExpr("value AS n", "CAST(value AS STRING) AS value")
        )
        return Messages(frame, "value", F.col("n").cast("string").cast("binary"), {"n": F.col("n")})


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda df: df.select("value"), r"dropped the columns \['n'\]"),
        (lambda df: None, "must return the stream"),
        (lambda df: df.where("country = 'DE'"), r"have the columns \['n', 'value', 'event'\]"),
        (lambda df: df.select("*", F.lit(1).alias("N")), "two columns called 'n'"),
        (lambda df: df.union(df), "not a second stream"),
        (lambda df: df.withColumn("amount", F.lit("1")), "must be a number, but 'amount' is string"),
    ],
)
def test_a_prepare_that_cannot_work_starts_nothing(spark, tmp_path, prepare, message):
    arguments = noting(tmp_path / "tally"), Ticks(), ParquetSink(tmp_path / "out"), tmp_path / "cp"
    with pytest.raises(zs.ConfigError, match=message):
        serve_what_waits(*arguments, fields=["amount", "age"], prepare=prepare)
    assert not (tmp_path / "cp").exists()
