"""Jobs without a key, the report and the gate."""

import base64
import csv
import datetime
import decimal
import json
import os

import numpy as np
import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.batch.jobs import expected, frame, outcomes, scorer, snapshot, take_scored
from zoo_spark_serving.batch import gate
from zoo_spark_serving.core.tally import Cause
from zoo_spark_serving.reports.run import LeftOut


def test_the_report_groups_failures_by_cause(spark, tmp_path):
    x = F.expr("case when id < 3 then null when id < 8 then array_repeat(1f, int(id)) else x end")
    report = scorer().run(frame(spark, range(20)).withColumn("x", x), "x", path=tmp_path / "out", output="y")

    assert isinstance(report, zs.Report) and (report.rows, report.failed, report.skipped) == (20, 8, 0)
    assert [(cause.stage, cause.rows) for cause in report.errors] == [("input", 5), ("input", 3)]
    assert set(report.time_split) == {"load", "decode", "model"} and report.time_split["decode"] > 0
    written = spark.read.parquet(str(tmp_path / "out"))
    assert written.columns == ["id", "day", "x", "y", "y_error", "y_model_version"]
    assert dict(written.groupBy("y_model_version").count().collect()) == report.versions


def test_a_report_prints_and_is_json():
    cause = Cause("model", "<b>\x1b[2J", 3, ((datetime.date(2026, 1, 2), 7),))
    left_out = LeftOut("hidden", "files", 1, ("_a.csv",)), LeftOut("blank", "rows", 4)
    report = zs.Report(1000, 5, 2.0, (cause,), left_out, {"model": 1.5}, "v2", {"v1": 9, "v2": 1000})
    assert str(report).splitlines() == [
        "Scored 995 of 1,000 rows in 2.0 s (500 rows/s); 5 failed",
        r"        3  model: <b>\x1b[2J (keys: ['2026-01-02', 7])",
        "        2  of other kinds",
        "Skipped 1 file: hidden (_a.csv)",
        "Skipped 4 rows: blank",
        "Time in all workers: model 1.50 s",
        "Model version v2",
        "The output also holds rows of other versions: 9 of v1",
    ]
    assert "&lt;b&gt;" in report._repr_html_()
    stored = json.loads(json.dumps(report.to_dict()))
    assert (stored["version"], stored["skipped"], stored["errors"][0]["keys"]) == (1, 4, [["2026-01-02", 7]])


@pytest.mark.long
@pytest.mark.parametrize(
    ("rows", "bad", "limit", "verdict"),
    [
        (150, range(0, 150, 2), 0.05, "75 of 150 rows failed"),
        (10_000, range(60), 0.05, None),
        (100, range(29), 0.29, None),
        (10, [9], 0, "1 of 10 rows failed"),
        (300, range(300), None, "none of the 300 rows"),
    ],
    ids=["half", "a few adjacent", "just the limit", "none allowed", "all"],
)
def test_the_gate_judges_the_whole_job(spark, tmp_path, rows, bad, limit, verdict):
    model, df = scorer(max_error_rate=limit), frame(spark, range(rows), bad)
    if verdict is None:
        assert model.run(df, "x", path=tmp_path / "out").failed == len(bad)
        return
    with pytest.raises(zs.BadRowsError, match=verdict):
        model.run(df, "x", path=tmp_path / "out")
    assert snapshot(tmp_path) == {}


@pytest.mark.long
@pytest.mark.parametrize("partitions", [1, 100], ids=["one task sees enough", "only the driver does"])
def test_a_hopeless_job_stops_early(spark, tmp_path, monkeypatch, partitions):
    monkeypatch.setattr(gate, "PATIENCE_SECONDS", 0)
    rows = frame(spark, range(100_000), partitions=partitions)
    rows = rows.withColumn("x", F.when(F.col("id") % 2 == 0, F.col("x")))
    with pytest.raises(zs.BadRowsError, match=r"stopped early: .* allows this job 1,000\. .* got null"):
        scorer(tmp_path / "log", seconds_each=2e-4, max_error_rate=0.01).run(rows, "x", path=tmp_path / "out")
    assert len(take_scored(tmp_path / "log")) < 25_000 and not (tmp_path / "out").exists()


@pytest.mark.long
def test_transforms_own_check_excuses_a_few_adjacent_rows(spark):
    model = scorer(max_error_rate=0.05)
    adjacent = frame(spark, range(10_000), range(60), partitions=20)
    assert model.transform(adjacent, "x").where("error is not null").count() == 60
    with pytest.raises(Exception, match="75 of 150 rows failed"):
        model.transform(frame(spark, range(150), range(0, 150, 2), partitions=1), "x").collect()


def test_a_workers_error_comes_out_as_itself(spark, tmp_path):
    with pytest.raises(zs.BadRowsError, match="failed at stage 'input'"):
        scorer(on_error="fail").run(frame(spark, range(9), [5]), "x", path=tmp_path / "out")


@pytest.mark.long
def test_overwrite_replaces_partitions_and_never_the_input(spark, tmp_path):
    out = tmp_path / "out"
    scorer(factor=7).run(frame(spark, range(9)), "x", path=out, format="csv", partition_by="day")
    with pytest.raises(zs.ConfigError, match="exists; give overwrite=True"):
        scorer().run(frame(spark, range(2)), "x", path=out)
    scorer().run(frame(spark, range(2)), "x", path=out, overwrite=True)
    written = spark.read.parquet(str(out))
    written.createOrReplaceTempView("earlier_scores")
    filtered = frame(spark, range(9)).where("id > (select max(id) from earlier_scores)")
    for rows in (written, filtered, written.select("id", "x").cache()):
        with pytest.raises(zs.ConfigError, match=r"overlaps .* which the job reads"):
            scorer().run(rows, "x", path=out, keep=["id"], overwrite=True)
    rows.unpersist()
    assert outcomes(written) == expected(range(2))


@pytest.mark.long
def test_kept_values_come_out_unchanged_in_text(spark, tmp_path):
    number, text, moment = "123456789012345.6789", " a\rb\r\nc ", "2026-03-01T10:00:00.123456"
    rows = frame(spark, range(2), bad=[1]).withColumns(
        {
            "sum": F.lit(decimal.Decimal(number)),
            "text": F.lit(text),
            "cr": F.lit("a\rb"),
            "at": F.lit(moment).cast("timestamp"),
            "local": F.array(F.lit(moment).cast("timestamp_ntz")),
        }
    )
    for name in ("out.csv", "out.jsonl"):
        assert scorer().run(rows, "x", path=tmp_path / name).errors[0].message.endswith("got null")
    with open(tmp_path / "out.csv", newline="") as file:
        from_csv = next(csv.DictReader(file))
    from_json = json.loads((tmp_path / "out.jsonl").read_bytes().split(b"\n")[0], parse_float=str)
    for row in (from_csv | {"local": json.loads(from_csv["local"])}, from_json):
        assert (row["sum"], row["text"], row["cr"], row["local"]) == (number, text, "a\rb", [moment])
        assert row["at"].startswith(moment)


FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "+A1", "-HYPERLINK(1)", "@a+cmd|x", "\uff1d1"]
PLAIN_TEXTS = [
    "-",
    "+",
    "--",
    "-1",
    "-0.5",
    "-1,200.5",
    "+3%",
    "a=b",
    "-ve",
    "+49 (30) 123-4567",
    "@zoë",
    "-$3.50",
    "-05:00",
    "1;-2",
    "@al hi!",
]


@pytest.mark.long
@pytest.mark.parametrize("is_guarded", [True, False])
def test_no_cell_runs_as_a_formula_and_labels_stay(spark, tmp_path, is_guarded):
    texts = [*FORMULAS, "a;=1;+SUM(A1)", *PLAIN_TEXTS]
    wanted = [*(f"'{text}" for text in FORMULAS), "a;'=1;'+SUM(A1)", *PLAIN_TEXTS] if is_guarded else texts
    rows = spark.createDataFrame([(text, -n) for n, text in enumerate(texts)], "`=text` string, n int")
    echo = zs.Scorer(
        lambda text: np.array(text, object), inputs={"text": zs.TensorSpec("string", ())}, format="text"
    )

    report = echo.run(
        rows, "=text", path=tmp_path / "out.csv", **{} if is_guarded else {"guard_formulas": False}
    )

    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        kept, numbers, predictions, *_ = map(list, zip(*csv.reader(file), strict=True))
    assert predictions[1:] == wanted and numbers[1:] == [str(-n) for n in range(len(texts))]
    assert kept == ["'" * is_guarded + "=text", *wanted]
    assert report.guarded == 20 * is_guarded and ("got a ' in front: 20" in str(report)) == is_guarded


@pytest.mark.long
@pytest.mark.parametrize("reply", ["raw", "auto"])
def test_a_binary_reply_is_base64_whatever_it_starts_with(spark, tmp_path, reply):
    payloads = [b"{\xff\x80}", b"[\x00\x00]", b"[abc", b"\xfb\xef\xbe\x01", *[b"[12]"] * (reply == "raw")]
    echo = zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec("int8", (4,))}, format="raw")
    rows = spark.createDataFrame([(each,) for each in (*payloads, b"short")], "x binary")
    for name in ("out.csv", "out.jsonl"):
        echo.run(rows, "x", path=tmp_path / name, reply=reply)
        with open(tmp_path / name, newline="") as file:
            *good, bad = csv.DictReader(file) if name == "out.csv" else map(json.loads, file)
        for column in ("x", "reply"):
            assert [base64.b64decode(row[column], validate=True) for row in good] == payloads
        assert "5 bytes" in json.dumps(json.loads(bad["reply"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one output"),
        ({"path": "a", "table": "b"}, "give one output"),
        ({"path": "a", "format": "xlsx"}, "one of parquet, delta, jsonl, csv, got 'xlsx'"),
        ({"path": "a.csv", "partition_by": "day"}, "the name of one file"),
        ({"path": "a", "output": "day"}, "has a column 'day', and so have the results"),
        ({"path": "file/a"}, r"^cannot write .*file/a: NotADirectoryError"),
        ({"table": "a; drop table b"}, "expected a table's name"),
        ({"table": "nowhere.a"}, "the database nowhere does not exist"),
    ],
)
def test_a_call_that_cannot_work_says_why(spark, tmp_path, options, message):
    (tmp_path / "file").touch()
    options = options | ({"path": tmp_path / options["path"]} if "path" in options else {})
    with pytest.raises(zs.ConfigError, match=message):
        scorer().run(frame(spark, range(2)), "x", **options)
    assert os.listdir(tmp_path) == ["file"]
