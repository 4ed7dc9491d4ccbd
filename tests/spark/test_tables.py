"""Table models wherever a model works."""

import csv
import datetime
import json
from decimal import Decimal

import joblib
import pytest
import sklearn
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F
from sklearn.ensemble import RandomForestRegressor
from sklearn.preprocessing import StandardScaler

import zoo_spark_serving as zs
from tests import tables
from tests.spark.test_bindings import binding  # noqa: F401
from tests.streaming.harness import drop_lines, serve_what_waits
from tests.tables import DDL, customers, records
from zoo_spark_serving.cli.main import main
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.spark.transform import transform
from zoo_spark_serving.streaming import FileSource, ParquetSink

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3", "ignore:.*pickle")

NEW = customers(40, seed=7)
ROWS = [{"id": at, **row} for at, row in enumerate(records(NEW))]
ROWS[3]["zip"] = "99999"


@pytest.fixture(scope="module")
def expected():
    """The one-hot encoder refuses row 3's postcode."""
    labels = tables.pipeline().predict(NEW).tolist()
    return [*labels[:3], None, *labels[4:]]


@pytest.fixture(scope="module")
def df(spark):
    rows = spark.createDataFrame([tuple(row.values()) for row in ROWS], f"id long, {DDL}")
    return rows.select("member", "zip", "id", "visits", "age").coalesce(1)


def predictions(scored):
    return [row.prediction for row in sorted(scored.collect(), key=lambda row: row.id)]


@pytest.mark.long
def test_columns_are_found_by_the_models_own_names(df, expected, binding):  # noqa: F811
    scored = transform(planner_of(zs.Scorer(tables.pipeline())), df, None, keep=["id"], binding=binding)
    assert predictions(scored) == expected


def test_a_missing_column_is_refused_on_the_driver(df):
    with pytest.raises(zs.ConfigError, match="needs the column 'zip'"):
        zs.Scorer(tables.pipeline()).transform(df.drop("zip"))


@pytest.mark.long
def test_udf_sql_and_parquet(spark, df, expected, tmp_path):
    scorer, columns = zs.Scorer(tables.pipeline()), list(NEW.columns)
    scorer.register(spark, "churn")
    df.createOrReplaceTempView("customers")
    df.write.parquet(path := str(tmp_path / "in"))

    assert predictions(df.select("id", scorer.udf()(*columns).prediction.alias("prediction"))) == expected
    assert (
        predictions(spark.sql("SELECT id, churn(struct(*)).prediction AS prediction FROM customers"))
        == expected
    )
    assert predictions(scorer.score_parquet(spark, path, keep=["id"])) == expected


@pytest.mark.long
def test_a_function_gets_local_times_dates_decimals_and_wide_integers(spark, binding):  # noqa: F811
    def spell(frame):
        return [" ".join(map(str, row)) for row in frame.itertuples(index=False)]

    values = [datetime.date(2024, 2, 29), Decimal("0.10"), 2**53 + 1]
    rows = spark.createDataFrame(
        [(0, *values), (1, None, None, None)], "id int, d date, m decimal(5,2), n long"
    )
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        rows = rows.coalesce(1).withColumn("t", F.to_timestamp(F.lit("2024-01-01 03:00")))
        planner = planner_of(zs.Scorer(zs.Model(spell, takes="table")))
        got = predictions(transform(planner, rows, list("dmnt"), keep=["id"], binding=binding))
    finally:
        spark.conf.set("spark.sql.session.timeZone", zone)
    time = "2024-01-01 03:00:00"
    assert got == [f"2024-02-29 0.10 {2**53 + 1} {time}", f"None None nan {time}"]


@pytest.mark.long
def test_a_model_fitted_on_an_array_takes_columns_and_vectors(df):
    features = NEW[["age", "visits"]].to_numpy()
    model = RandomForestRegressor(3, random_state=0).fit(features, tables.leaves(NEW))
    assembled = VectorAssembler(inputCols=["age", "visits"], outputCol="v", handleInvalid="keep").transform(
        df
    )
    for input in (["age", "visits"], "v"):
        assert predictions(zs.Scorer(model).transform(assembled, input)) == model.predict(features).tolist()


@pytest.mark.long
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_the_command_keeps_postcodes_and_scores_no_unreadable_row(spark, expected, tmp_path, capsys, name):
    joblib.dump(tables.pipeline(), tmp_path / "model.joblib")
    rows = [*ROWS, ROWS[0] | {"id": 40, "age": "forty"}]
    with open(tmp_path / name, "w", newline="") as file:
        if name == "in.csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        file.write("41,cut\n")
    paths = [f"--{flag}={tmp_path / each}" for flag, each in [("input", name), ("output", "out.jsonl")]]

    status = main(["score", f"--model={tmp_path / 'model.joblib'}", "--trust", *paths])

    assert status == 0, capsys.readouterr()
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in written] == [*expected, None, None]
    assert [row["zip"] for row in written[:40]] == [row["zip"] for row in ROWS]
    assert list(written[0]) == [*ROWS[0], "prediction", "error", "model_version"]


def test_inspect_shows_the_columns_and_an_example_that_scores(tmp_path, capsys):
    tables.xgboost_classifier().save_model(path := tmp_path / "model.json")
    assert main(["inspect", str(path), "--example", str(tmp_path / "example")]) == 0
    assert "zip string" in capsys.readouterr().out
    assert zs.Scorer(path).predict([(tmp_path / "example").read_bytes()])["error"].to_pylist() == [None]


def test_a_stream_of_flat_events(spark, expected, tmp_path):
    (tmp_path / "in").mkdir()
    drop_lines(tmp_path / "in" / "events", *(json.dumps(row).encode() for row in ROWS))
    route = FileSource(tmp_path / "in"), ParquetSink(tmp_path / "out")

    serve_what_waits({"model": tables.pipeline()}, *route, tmp_path / "state", spark=spark)

    written = spark.read.parquet(str(tmp_path / "out")).collect()
    assert [row.prediction and row.prediction[0] for row in written] == expected


@pytest.mark.long
@pytest.mark.parametrize("isolate", [False, True])
def test_workers_have_the_drivers_settings_for_as_long_as_it_has(spark, isolate):
    def kind_of_output(x):
        return [type(StandardScaler().fit_transform(x)).__name__] * len(x)

    def on_workers():
        scored = zs.Scorer(kind_of_output, isolate=isolate).transform(rows, "x")
        return {row.prediction for row in scored.collect()}

    rows = spark.range(4).selectExpr("array(double(id)) x")
    with sklearn.config_context(transform_output="pandas"):
        assert on_workers() == {"DataFrame"}
    assert on_workers() == {"ndarray"}
