"""What the driver does: names, checks, UDFs, SQL, and shipping the model."""

import os
import threading

import pytest
import torch
from pyspark.sql import Observation
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.nets import Recommender, assert_close, mlp, plain
from zoo_spark_serving.models.base import ModelInfo
from zoo_spark_serving.spark import shipping

pytestmark = pytest.mark.filterwarnings("ignore:.*pandas >= 3")

GOOD = [1.0, 2.0, 3.0, 4.0]


@pytest.fixture
def df(spark):
    return spark.createDataFrame(
        [(1, GOOD, {"k": "v"}), (2, None, None)], "id long, `a.x` array<float>, m map<string,string>"
    )


def test_two_lines(df):
    model = mlp()
    scored = zs.Scorer(model).transform(df, "a.x")
    assert scored.dtypes[3:] == [
        ("prediction", "array<float>"), ("error", "struct<stage:string,message:string>"), ("model_version", "string"),
    ]  # fmt: skip
    good, bad = scored.collect()
    assert (good.m, good.error, bad.prediction) == ({"k": "v"}, None, None)
    assert_close(good.prediction, plain(model, GOOD))
    assert good.model_version == zs.Scorer(model).predict([GOOD])["model_version"][0].as_py()


def test_names_and_clashes(df):
    scorer = zs.Scorer(mlp())
    once = scorer.transform(df, "a.x", keep=["a.x"])
    twice = scorer.transform(once, "a.x", output="b")
    assert twice.columns == ["a.x", "prediction", "error", "model_version", "b", "b_error", "b_model_version"]
    assert twice.first().b == twice.first().prediction
    with pytest.raises(zs.ConfigError, match=r"already has \['Error'\]"):
        scorer.transform(df.withColumnRenamed("id", "Error"), "a.x")


def test_a_nested_field_as_input_and_light_columns_by_map_in_arrow(df):
    nested = df.select("id", F.struct(F.col("`a.x`").alias("x")).alias("request"))
    scored = zs.Scorer(mlp()).transform(nested, "request.x", keep=["ID"])
    assert "MapInArrow" in scored._jdf.queryExecution().executedPlan().toString()
    assert [(row.ID, row.error is None) for row in scored.collect()] == [(1, True), (2, False)]


def test_an_expression_as_input(df):
    model = mlp()
    scored = zs.Scorer(model).transform(df, F.reverse(df["`a.x`"]))
    assert scored.columns == [*df.columns, "prediction", "error", "model_version"]
    assert_close(scored.collect()[0].prediction, plain(model, GOOD[::-1]))


def test_mistakes_are_caught_on_the_driver(spark, df):
    lock = threading.Lock()
    cases = [
        (lambda: zs.Scorer(mlp()).transform(df, "a_x"), "did you mean 'a.x'"),
        (lambda: zs.Scorer(mlp()).transform(df, "a.x", keep=["key"]), "keep column 'key'"),
        (lambda: zs.Scorer(mlp()).transform(df, "m"), "expected numbers"),
        (lambda: zs.Scorer(mlp()).transform(df, ["id", "a.x"]), "each must be a number"),
        (lambda: zs.Scorer(lambda x: lock and x).transform(df, "a.x"), "cannot be pickled"),
        (lambda: zs.Scorer(mlp()).transform(spark.readStream.format("rate").load(), "value"), "example="),
        (lambda: zs.Scorer(mlp()).udf(), "example="),
    ]
    for make, advice in cases:
        with pytest.raises(zs.ConfigError, match=advice):
            make()


def test_a_warning_when_cores_would_idle(df):
    with pytest.warns(UserWarning, match=r"1 partition\(s\) for 2 cores"):
        zs.Scorer(mlp()).transform(df.coalesce(1), "a.x")


def test_udf_is_an_iterator_pandas_udf(spark, df):
    model = mlp()
    udf = zs.Scorer(model, example=GOOD).udf()
    assert udf.evalType == F.PandasUDFType.SCALAR_ITER
    good, bad = df.select(udf("`a.x`").alias("s"), udf(*map(F.lit, GOOD)).alias("t")).collect()
    assert_close([good.s.prediction, bad.t.prediction], [plain(model, GOOD)] * 2)
    assert bad.s.error.stage == "input"


def test_register_for_sql(spark):
    model = Recommender()
    zs.Scorer(model, example={"ids": [1, 2], "numbers": [0.5, 1]}).register(spark, "recommend")
    rows = spark.sql("SELECT recommend(i, array(0.5D, 1D)) s FROM VALUES (array(3L)), (NULL) t(i)").collect()
    assert_close(rows[0].s.prediction, model.alone([3], [0.5, 1]))
    assert "null" in rows[1].s.error.message


class Logged:
    """A recipe that notes each load."""

    def __init__(self, log, driver, fails=False):
        self.log, self.driver, self.fails = log, driver, fails

    def describe(self):
        return ModelInfo(inputs={"x": zs.TensorSpec("int64")})

    def load(self, placement):
        if os.getpid() != self.driver:
            with self.log.open("a") as file:
                print(os.getpid(), placement.threads, file=file)
            if self.fails:
                raise OSError("weights are gone")
        return lambda batch: batch["x"]


@pytest.mark.long
@pytest.mark.parametrize("largest_broadcast", [shipping.LARGEST_BROADCAST, 0], ids=["broadcast", "file"])
def test_one_load_per_worker_across_partitions_and_queries(spark, tmp_path, monkeypatch, largest_broadcast):
    monkeypatch.setattr(shipping, "LARGEST_BROADCAST", largest_broadcast)
    scorer = zs.Scorer(Logged(tmp_path / "loads", os.getpid()))
    for _ in range(3):
        scored = scorer.transform(spark.range(0, 80, 1, 8), "id")
        assert [row.prediction for row in scored.collect()] == list(range(80))
        assert spark.sparkContext.range(4).sum() == 6  # a task without the broadcast makes a worker drop it
    loads = (tmp_path / "loads").read_text().splitlines()
    assert len(loads) == len(set(loads)) > 0
    assert {line.split()[1] for line in loads} == {"1"}


def test_a_model_that_cannot_load_fails_the_job(spark, tmp_path):
    scored = zs.Scorer(Logged(tmp_path / "loads", os.getpid(), fails=True)).transform(spark.range(4), "id")
    with pytest.raises(Exception, match="could not be loaded: OSError: weights are gone"):
        scored.collect()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu(df):
    with pytest.raises(zs.ModelError, match="no GPU"):
        zs.Scorer(mlp(), device="cuda").transform(df, "a.x")


def test_udf_of_a_struct_needs_no_alias(df):
    udf = zs.Scorer(lambda a, b: a - b, example={"a": 1.0, "b": 1.0}).udf()
    fields = F.struct(F.lit(0.5).alias("b"), F.col("id").cast("double").alias("a"))
    scored = df.select(udf(fields), udf(fields).prediction, udf("id", "id"))
    assert scored.columns[2] == "score(id, id)"
    assert [(row[0].prediction, row[1]) for row in scored.collect()] == [(0.5, 0.5), (1.5, 1.5)]


@pytest.mark.parametrize("heavy", [[], ["m"]], ids=["mapInArrow", "udf"])
def test_kept_columns_may_share_a_name_and_keep_their_metadata(df, heavy):
    df = df.withColumn("s", F.struct(F.lit("inner").alias("id"))).withMetadata("id", {"unit": "rows"})
    scored = zs.Scorer(mlp()).transform(df, "a.x", keep=["id", "s.id", *heavy])
    assert [row[:2] for row in scored.collect()] == [(1, "inner"), (2, "inner")]
    assert scored.schema[0].metadata == {"unit": "rows"}


def test_without_keep_the_columns_stay_the_dataframes_own(df):
    scored = zs.Scorer(mlp()).transform(df, "a.x")
    assert scored.where(df.id > 1).select(df.id, "error.stage").collect() == [(2, "input")]


@pytest.mark.long
def test_kept_columns_join_back_and_an_observation_counts_once(spark):
    seen = Observation()
    df, scorer = spark.range(3).coalesce(1), zs.Scorer(lambda x: x * 2, example=1.0)
    scored = scorer.transform(df.observe(seen, F.count("id").alias("rows")), F.col("id") / 1, keep=["id"])
    assert scored.schema["id"] == df.schema["id"]
    assert len(scored.collect()) == 3 and seen.get == {"rows": 3}
    scored = scorer.transform(df, F.col("id") / 1, keep=["id"])
    for on in ("id", df.id == scored.id):
        assert sorted(df.join(scored, on).select(df.id, "prediction").collect()) == [(0, 0), (1, 2), (2, 4)]
    some = scored.where("id > 1")
    joined = df.join(some, df.id == some.id, "left").drop(some.id).select("id", "prediction")
    assert sorted(joined.collect()) == [(0, None), (1, None), (2, 4)]
