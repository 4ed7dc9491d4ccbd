"""The driver's work on a table of many columns. Lines of Python are counted, since no test is timed."""

import sys
from pathlib import Path

import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
import zoo_spark_serving.spark

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3")

OURS = str(Path(zoo_spark_serving.spark.__file__).parent)


def lines_run_by(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(OURS) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return work(), count
    finally:
        sys.settrace(before)


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [
        lambda names: (names, names),
        lambda names: ([name.upper() for name in names], ["id"]),
        lambda names: ([f"all.{name}" for name in names], names),
        lambda names: (list(map(F.col, names)), None),
    ],
    ids=["listed and kept", "in another case", "fields", "expressions"],
)
def test_ten_times_the_columns_take_at_most_ten_times_the_work(spark, arguments):
    def work_for(width):
        names = [f"f{n}" for n in range(width)]
        df = spark.range(0, 2, 1, 1).selectExpr("id", *(f"id * {n} f{n}" for n in range(width)))
        df, (input, keep) = df.withColumn("all", F.struct(*names)), arguments(names)
        scorer = zs.Scorer(lambda x: x.sum(axis=1))
        scored, lines = lines_run_by(lambda: scorer.transform(df, input, keep=keep))
        assert scored.select("prediction").collect() == [(0,), (sum(range(width)),)]
        return lines

    assert work_for(200) <= 10 * work_for(20)
