"""What ``open_input`` makes of files and tables."""

import csv
import datetime
import json
import os

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import types as T
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from zoo_spark_serving import Scorer, TensorSpec
from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.files import InputJob, NoRowsError, listing
from zoo_spark_serving.files.command import open_input
from zoo_spark_serving.files.listing import input_format
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.spark.transform import transform
from zoo_spark_serving.storage.hadoop import HadoopLocation

LINEAR = planner_of(Scorer(lambda batch: batch @ [2, 3], inputs={"v": TensorSpec("float64", (2,))}))
HIDDEN, EMPTY = "hidden by a name that starts with _ or .", "empty, or not listed by Spark"
ONE_ROW = {"csv": "x,y\n1,2\n", "jsonl": '{"x": 1, "y": 2}', "parquet": {"x": [1], "y": [2]}}


@pytest.fixture
def write(tmp_path):
    def files(contents):
        for name, content in contents.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), path)
            else:
                path.write_bytes(content.encode())

    return files


@pytest.fixture
def opened(spark, tmp_path):
    def source(
        path="", format=None, verbatim=False, planner=LINEAR, column=("x", "y"), stored=None, **settings
    ):
        job = InputJob(
            str(tmp_path / path), column=column if isinstance(column, dict) else list(column), **settings
        )
        return open_input(spark, planner, job, format or input_format(spark, job.input), verbatim, stored)

    return source


def cells(source, *names):
    return sorted((tuple(row) for row in source.rows.select(*names).collect()), key=str)


def left_out(source):
    return {each.reason: (each.count, [*map(os.path.basename, each.examples)]) for each in source.left_out}


@pytest.mark.long
def test_every_text_file_and_row_is_read_or_named(write, opened):
    markers = dict.fromkeys(
        ["_SUCCESS", ".gone.crc", ".DS_Store", "_temporary/0/a.csv", ".scoring-1/a.csv"], "x"
    )
    write(
        markers | {"a.csv": "x,y\n1,0\n,\n", "2024/b.csv": "x,y\n2,0\n", "2024/day=a%2Fb/c.csv": "x,y\n3,0\n"}
    )
    write({"_old/d.csv": "x,y\n4,0\n", "empty.csv": "", "head.csv": "x,y\n", "2024/it's.txt": "notes"})
    with opened() as source:
        assert cells(source, *source.keep) == [(1, 0, None), (2, 0, None), (3, 0, "a/b")]
        assert (source.keep, source.count) == (["x", "y", "day"], 3)
        assert left_out(source) == {
            HIDDEN: (1, ["d.csv"]),
            EMPTY: (1, ["empty.csv"]),
            "in a subfolder, and not csv by name": (1, ["it's.txt"]),
            "without a record": (1, ["head.csv"]),
            "only empty cells": (1, ["a.csv, line 3"]),
        }


def test_a_pattern_does_not_lead_into_unfinished_work(write, opened):
    write({"a/a.csv": "x,y\n1,0\n", "_temporary/0/a.csv": "x,y\n2,0\n"})
    with opened("*") as source:
        assert (source.count, source.left_out) == (1, ())


def test_whole_files_are_read_or_named(write, opened):
    write({"_DSC0001.json": "1", "none.json": "", "day=01/a 10:00.json": "2", "day=10/deep/b.json": "3"})
    with opened(format="files") as source:
        assert cells(source, "content", "day") == [(b"2", "01"), (b"3", "10")]
        assert (source.keep, source.count) == (["path"], 2)
        assert left_out(source) == {HIDDEN: (1, ["_DSC0001.json"]), EMPTY: (1, ["none.json"])}
    with opened(format="files", where="day < 1.5") as source:
        assert cells(source, "content", "day") == [(b"2", "01")]


@pytest.mark.long
@pytest.mark.parametrize(("read", "passed"), [("a", "2024/b"), ("day=1/a", "b")])
def test_parquet_files_that_spark_passes_over_are_named(write, opened, read, passed):
    write({f"{read}.parquet": ONE_ROW["parquet"], f"{passed}.parquet": ONE_ROW["parquet"], "e.parquet": ""})
    with opened() as source:
        assert source.rows.count() == 1
        assert list(left_out(source).values()) == [(1, ["e.parquet"]), (1, ["b.parquet"])]


def test_another_filesystem_is_listed_whole(spark, write, tmp_path):
    write(dict.fromkeys(["a/_b", "a/c/d 1:0%20", "e/f"], ""))
    found = listing._remote_files(spark, HadoopLocation(spark, str(tmp_path)), [f"file:{tmp_path}/a"])
    assert sorted(found) == [f"{tmp_path}/a/_b", f"{tmp_path}/a/c/d 1:0%20"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("format", "path", "count"),
    [("csv", "*.csv", 2), ("jsonl", "a 10:00 [1].jsonl", 1), ("parquet", "", 2), ("parquet", "a*", 1)],
)
def test_odd_names(write, opened, format, path, count):
    write({f"{name}.{format}": ONE_ROW[format] for name in ["a 10:00 [1]", "b%20+{c} 5%"]})
    with opened(path) as source:
        assert cells(source, "x", "y") == [(1, 2)] * count
        assert source.left_out == ()


def scored(source, planner=LINEAR):
    return transform(planner, source.rows, source.input, keep=[*source.keep, source.problem]).collect()


def test_verbatim_cells_stay_while_the_model_gets_numbers(write, opened):
    text = 'x;a.b;note\r\ntrue;35;"a\rb"\r\n1,5;0,5;"c\r\nd"\r\nn/a;1;123456789012345.6789\r\n'
    write({"a.csv": text})
    with opened(verbatim=True, column=["x", "a.b"]) as source:
        rows = scored(source)
    assert [list(row[:3]) for row in rows] == list(csv.reader(text.splitlines(True), delimiter=";"))[1:]
    assert [row.prediction for row in rows] == [107, 4.5, None]
    assert "column 'x' holds 'n/a'" in rows[2][3]


def test_verbatim_inputs_are_still_bound_by_name(write, opened):
    specs = {name: TensorSpec("float64", ()) for name in "xy"}
    planner = planner_of(Scorer(lambda x, y: x - y, inputs=specs))
    write({"a.jsonl": '{"y": 1.50, "x": 10}'})
    with opened(verbatim=True, planner=planner, column=["y", "x"]) as source:
        assert [(row.y, row.x, row.prediction) for row in scored(source, planner)] == [("1.50", "10", 8.5)]


@pytest.mark.long
@pytest.mark.parametrize("verbatim", [False, True])
def test_a_condition_compares_numbers_and_keeps_what_it_cannot_judge(write, opened, verbatim):
    rows = ["a;3,5;01;1;1", "b;10;01;1;1", "c;3;01;n/a;1", "d;many;01;1;1", "cut", "e;9;02;1;1", "f;;01;1;1"]
    write({"day=07/a.csv": "\n".join(["id;n;zip;x;y", *rows])})
    with opened(format="csv", verbatim=verbatim, where="n > 3 and zip = '01' and day = 7") as source:
        found = [
            (row.id, row.n, row.day, row.prediction, bool(row[source.problem])) for row in scored(source)
        ]
        assert source.count is None
    assert found == [
        ("a", "3,5", "07", 5, False),
        ("b", "10", "07", 5, False),
        ("d", "many", "07", None, True),
        (None, None, "07", None, True),
    ]


def test_a_condition_on_json_fields(write, opened):
    records = [{"x": n, "y": 10, "m": {"k": n / 2}} for n in (1, 9, 11)]
    write({"a.json": json.dumps(records)})
    with opened("a.json", verbatim=True, where="m.k > 1 and x < y") as source:
        assert cells(source, "x", "m") == [("9", '{"k": 4.5}')]


@pytest.mark.long
def test_a_condition_prunes_partitions(write, opened):
    write({"day=1/a.parquet": ONE_ROW["parquet"], "day=2/a.parquet": "no Parquet"})
    with opened(where="day = 1") as source:
        assert cells(source, "x", "day") == [(1, 1)]


SPELT = {
    "zip": ["01067", "10115"],
    "power": ["1e5", "2"],
    "version": ["1.10", "1.1"],
    "signed": ["+1", "-0"],
    "suffixed": ["1d", "2f"],
    "mixed": ["1", "1.5"],
    "long": ["12345678901234567890123456789012345678901", "7"],
    "moment": ["2024-05-01 10:00:00.0", "2024-05-01 11:00:00.0"],
    "nothing": [None, None],
}
TYPED = {
    "count": [-3, None],
    "id": [2**53 + 1, 1],
    "share": [0.25, 1.5],
    "day": [datetime.date(2024, 2, 29), datetime.date(2024, 3, 1)],
}


def in_folders(columns, format="parquet"):
    """A file for each position in the ``columns``' lists of values."""

    def spelt(value):
        return "__HIVE_DEFAULT_PARTITION__" if value is None else str(value).replace(":", "%3A")

    rows = zip(
        *([f"{name}={spelt(value)}" for value in values] for name, values in columns.items()), strict=True
    )
    return {f"{'/'.join(folders)}/a.{format}": ONE_ROW[format] for folders in rows}


def as_rows(columns):
    return sorted(zip(*columns.values(), strict=True), key=str)


@pytest.mark.long
@pytest.mark.parametrize("format", ["parquet", "csv", "jsonl", "files"])
def test_a_folders_value_is_never_changed(write, opened, format):
    write(in_folders(SPELT, format.replace("files", "csv")))
    with opened(format=format) as source:
        assert cells(source, *SPELT) == as_rows(SPELT)
        assert {dict(source.rows.dtypes)[name] for name in SPELT} == {"string"}


@pytest.mark.long
def test_parquets_folders_keep_the_type_that_changes_no_value(write, opened):
    write(in_folders(TYPED))
    with opened() as source:
        assert cells(source, *TYPED) == as_rows(TYPED)


def test_a_column_that_is_in_the_files_and_the_folders_keeps_its_place(write, opened):
    write({"zip=01067/a.parquet": {"zip": ["01067"], **ONE_ROW["parquet"]}})
    with opened() as source:
        assert source.rows.collect() == [("01067", 1, 2)]


@pytest.mark.long
def test_with_a_key_a_folders_type_does_not_depend_on_the_night(write, opened):
    write(in_folders({"zip": [10115], "month": [7], "padded": ["07"]}))
    with opened(stored={}) as source:
        assert cells(source, "zip", "month", "padded") == [("10115", "7", "07")]
    with opened(stored={"zip": T.StringType(), "month": T.LongType(), "padded": T.LongType()}) as source:
        assert cells(source, "zip", "month", "padded") == [("10115", 7, "07")]
        assert dict(source.rows.dtypes)["month"] == "bigint"


@pytest.mark.long
@pytest.mark.parametrize("stored", [None, {}], ids=["whole", "keyed"])
def test_a_condition_on_folders_that_are_kept_as_text(write, opened, stored):
    ids, days = [10**19, 10**19 + 1, 7], ["2024-05-01", "2024-05-02", "2024-05-03"]
    write(in_folders({"zip": ["01067", "1067", "9"], "id": ids, "day": days}))
    chosen = {
        "zip = '01067'": ["01067"],
        "zip > 10": ["01067", "1067"],
        f"id = {ids[1]}": ["1067"],
        "day > date_add('2024-05-01', 1)": ["9"],
    }
    for where, zips in chosen.items():
        with opened(where=where, stored=stored) as source:
            assert cells(source, "zip") == [(zip,) for zip in zips]


def test_a_condition_prunes_partitions_that_are_kept_as_text(write, opened):
    write({"day=01/a.parquet": ONE_ROW["parquet"], "day=02/a.parquet": "no Parquet"})
    with opened(where="day = 1") as source:
        assert cells(source, "x", "day") == [(1, "01")]


@pytest.mark.long
@pytest.mark.parametrize("column", [["x", "month"], {"v": ["x", "month"]}])
def test_a_folder_that_is_kept_as_text_is_a_number_in_a_vector(write, opened, column):
    write(in_folders({"month": ["07"]}))
    with opened(column=column) as source:
        scored = transform(LINEAR, source.rows, source.input)
        assert scored.select("month", "prediction").collect() == [("07", 2 * 1 + 3 * 7)]


@pytest.mark.long
@pytest.mark.parametrize("zips", [["01067", "10115"], ["10115", "80331"]])
def test_a_table_model_gets_each_folder_in_the_type_that_it_was_fitted_on(write, opened, zips):
    known = pd.DataFrame({"zip": zips * 2, "month": [7, 8, 9, 11]})
    columns = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
    model = make_pipeline(columns, LinearRegression()).fit(known, [1, 20, 3, 25])
    write(in_folders({"zip": zips, "month": ["07", "08"]}))
    with opened(planner=(planner := planner_of(Scorer(model))), column=[]) as source:
        rows = transform(planner, source.rows, source.input).orderBy("month").collect()
    assert [(str(row.zip), row.month) for row in rows] == [(zips[0], "07"), (zips[1], "08")]
    assert [row.prediction for row in rows] == pytest.approx(model.predict(known[:2]))


@pytest.mark.parametrize(("format", "where"), [("parquet", "z > 1"), ("parquet", "x >"), ("csv", "x + 1")])
def test_a_bad_condition_is_one_line(write, opened, format, where):
    write({f"a.{format}": ONE_ROW[format]})
    with pytest.raises(ConfigError, match=r"\A--where [^\n]*\Z"), opened(f"a.{format}", where=where):
        pass


@pytest.mark.parametrize(
    ("files", "where"),
    [({}, None), ({"a.csv": ""}, None), ({"a.csv": "x,y\n"}, None), ({"a.csv": ONE_ROW["csv"]}, "x > 1")],
)
def test_no_rows(write, opened, files, where):
    write(files)
    with pytest.raises(NoRowsError, match="the input has no rows"), opened(where=where):
        pass


def test_a_table(spark, opened, caplog):
    spark.sql("create or replace temp view inputs as select id x, 1 y from range(3)")
    with opened(
        format="table", input_table="inputs", where="x > 1", delimiter=";", input_format="csv"
    ) as source:
        assert cells(source, "x") == [(2,)]
    assert caplog.messages == [
        f"--{flag} has no effect on table input" for flag in ("delimiter", "input-format")
    ]
    with pytest.raises(NoRowsError), opened(format="table", input_table="inputs", where="x > 5"):
        pass
    spark.catalog.dropTempView("inputs")
    with (
        pytest.raises(ConfigError, match=r"'inputs' .* no such table"),
        opened(format="table", input_table="inputs"),
    ):
        pass
