"""A value reaches the same input whatever the order of its row's names."""

import functools
import json
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import Row
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from tests.nets import messages
from zoo_spark_serving.core.names import match_names

PAIR = {"x": zs.TensorSpec("float32", (1,)), "y": zs.TensorSpec("float32", (1,))}
ONE_WAY, OTHER_WAY = '{"price": [10], "cost": [3]}', '{"cost": [3], "price": [10]}'


class Difference(torch.nn.Module):
    def forward(self, x, y):
        return (x - y)[:, 0]


def answers(table):
    return table["prediction"].to_pylist()


def weigh(x):
    return x[:, 0] * 10 + x[:, 1]


def seldon(names, values, kind="ndarray"):
    data = {"ndarray": [values]} if kind == "ndarray" else {"tensor": {"shape": [1, 2], "values": values}}
    return json.dumps({"data": {"names": names, **data}})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["y", "x"], ["y", "x"]),
        (["Y", "x"], ["y", "x"]),
        (["p", "q"], ["x", "y"]),
        (["1", "0"], ["y", "x"]),
        (["X", "q"], ["x", "y"]),
        (["q", "X"], None),
        (["x", "q"], None),
    ],
)
def test_names_match_exactly_then_by_case_then_by_order(given, expected):
    if expected is None:
        with pytest.raises(Exception, match=r"expected the inputs \['x', 'y'\]"):
            match_names(given, ["x", "y"])
    else:
        assert match_names(given, ["x", "y"]) == expected


def test_inputs_that_differ_only_in_case_stay_apart():
    assert answers(zs.Scorer(lambda a, A: a - A).predict({"A": [1.0], "a": [5.0]})) == [4]


@pytest.mark.parametrize("count", [1, 40])  # 40 rows are enough for the fast path
@pytest.mark.parametrize(
    "options",
    [
        {"example": {"price": [1.0], "cost": [1.0]}},
        {"inputs": PAIR, "example": ONE_WAY},
    ],
)
def test_keys_in_another_order_get_the_same_answer(options, count):
    scorer = zs.Scorer(Difference(), **options)
    assert answers(scorer.predict([ONE_WAY, OTHER_WAY] * count + [ONE_WAY])) == [7] * (2 * count + 1)
    assert (
        answers(scorer.predict([OTHER_WAY, json.loads(OTHER_WAY), '{"COST": [3], "Price": [10]}'])) == [7] * 3
    )
    assert answers(scorer.predict({"cost": [[3]], "price": [[10]]})) == [7]
    assert "binding=\"by order: 'price' -> x, 'cost' -> y\"" in repr(scorer)


@pytest.mark.parametrize("options", [{}, {"inputs": PAIR}])
@pytest.mark.parametrize(
    "rows", [[ONE_WAY], {"price": [[10]], "cost": [[3]]}, pa.array([json.loads(ONE_WAY)])]
)
def test_names_that_match_nothing_are_refused(options, rows):
    with pytest.raises(zs.ConfigError, match=r"expected the names \['x', 'y'\], got \[.*'price'.*example="):
        zs.Scorer(Difference(), **options).predict(rows)


def test_a_list_or_zoos_protocol_gives_the_order_which_is_logged_once(spark, caplog):
    rows = spark.createDataFrame([(3.0, 10.0)], "cost double, price double")
    assert zs.Scorer(lambda x, y: x - y).transform(rows, ["price", "cost"]).first().prediction == 7
    scorer, request = zs.Scorer(Difference()), zs.encode({"price": [10.0], "cost": [3.0]}, "zoo-json")
    caplog.clear()
    with caplog.at_level(logging.INFO, "zoo_spark_serving"):
        assert answers(scorer.predict([request])) == answers(scorer.predict([request])) == [7]
    assert caplog.messages == ["binding by order: 'price' -> x, 'cost' -> y"]


def test_a_stray_row_with_other_names_is_refused():
    table = zs.Scorer(Difference(), example=ONE_WAY).predict(
        [ONE_WAY, ONE_WAY, '{"cost": [3], "tax": [1]}', '{"a": [2], "b": [1]}']
    )
    assert answers(table) == [7, 7, None, None]
    assert messages(table)[2] == "expected the names ['price', 'cost'], got ['cost', 'tax']"


def test_names_that_the_driver_never_saw_bind_only_in_zoos_protocol(spark):
    zoos = zs.encode({"price": [10.0], "cost": [3.0]}, "zoo-json")
    rows = spark.createDataFrame([(ONE_WAY,), (zoos,), (OTHER_WAY,)], "row string").coalesce(1)
    got = rows.select(zs.Scorer(Difference(), inputs=PAIR).udf()("row").alias("r")).select("r.*").collect()
    assert [row.prediction for row in got] == [None, 7, None]
    assert "give the Scorer an example=" in got[0].error.message


def test_spark_binds_keys_structs_and_mappings_alike_in_every_partition(spark):
    data = [(ONE_WAY, 10.0, 3.0)] * 3 + [(OTHER_WAY, 10.0, 3.0)] * 2
    rows = spark.createDataFrame(data, "row string, p double, c double").repartition(5)
    rows = rows.selectExpr("*", "named_struct('cost', c, 'price', p) AS pair")
    scorer = zs.Scorer(Difference(), inputs=PAIR, example=ONE_WAY)
    for input in ("row", "pair", {"cost": "c", "price": "p"}):
        assert [row.prediction for row in scorer.transform(rows, input).collect()] == [7] * 5


def test_columns_match_parameters_in_any_case():
    assert answers(zs.Scorer(lambda age, pay: age * 10 + pay).predict({"PAY": [2.0], "AGE": [1.0]})) == [12]


@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
@pytest.mark.parametrize("model", [weigh, lambda a, b: a * 10 + b, lambda x, y: x * 10 + y])
def test_seldon_names_are_honoured(model, kind):
    rows = [seldon(["a", "b"], [1, 2], kind), seldon(["B", "A"], [2, 1], kind)] * 20
    assert answers(zs.Scorer(model, example=rows[0]).predict(rows[1:])) == [12] * 39


def test_a_vectors_names_in_two_orders_need_an_example():
    rows = [seldon(["a", "b"], [1, 2]), seldon(["b", "a"], [2, 1])]
    assert answers(zs.Scorer(weigh).predict(rows[:1])) == [12]
    assert answers(zs.Scorer(lambda a, b: a * 10 + b).predict(rows)) == [12, 12]
    with pytest.raises(zs.ConfigError, match=r"no order for.*example="):
        zs.Scorer(weigh).predict(rows)


def test_a_table_keeps_its_first_order_and_a_list_of_columns_is_taken_as_given(spark):
    scorer = zs.Scorer(weigh)
    assert answers(scorer.predict(pd.DataFrame({"a": [1.0], "b": [2.0]}))) == [12]
    assert answers(scorer.predict(pd.DataFrame({"b": [2.0], "a": [1.0]}))) == [12]
    rows = spark.createDataFrame([(1.0, 2.0)] * 2, "a double, b double")
    assert scorer.transform(rows, ["b", "a"]).first().prediction == 21


@pytest.fixture
def fitted():
    linear_model = pytest.importorskip("sklearn.linear_model")
    table = pd.DataFrame(np.random.default_rng(0).random((9, 2)), columns=["age", "pay"])
    return linear_model.LinearRegression().fit(table, table.age * 10 + table.pay)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_the_columns_that_an_estimator_was_fitted_on_are_honoured(fitted, spark, tmp_path):
    sklearn = pytest.importorskip("mlflow.sklearn")
    sklearn.save_model(fitted, tmp_path / "model", pip_requirements=[], serialization_format="cloudpickle")
    rows = spark.createDataFrame([(2.0, 1.0)], "pay double, age double")
    for model in (fitted.predict, tmp_path / "model", zs.Ensemble([fitted.predict, weigh])):
        scorer = zs.Scorer(model, trust=True)
        assert answers(scorer.predict(pd.DataFrame({"pay": [2.0], "age": [1.0]}))) == [pytest.approx(12)]
        assert answers(scorer.predict([seldon(["pay", "age"], [2, 1])])) == [pytest.approx(12)]
        with pytest.raises(zs.ConfigError, match=r"'age'.* got \[?'pay', 'tax'"):
            scorer.predict(pd.DataFrame({"pay": [2.0], "tax": [1.0]}))
    assert zs.Scorer(fitted.predict).transform(rows, ["pay", "age"]).first().prediction == pytest.approx(12)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_columns_in_another_order_than_the_fitted_one_are_refused_for_a_preprocess_step(fitted):
    with pytest.raises(zs.ConfigError, match="pass them in the fitted order"):
        zs.Scorer(fitted.predict, preprocess=np.abs).predict(pd.DataFrame({"pay": [2.0], "age": [1.0]}))


def test_members_that_order_the_names_differently_are_refused():
    members = [zs.Scorer(Difference(), example=example) for example in (ONE_WAY, OTHER_WAY)]
    assert answers(zs.Scorer(zs.Ensemble([members[0], Difference()])).predict([OTHER_WAY])) == [7]
    with pytest.raises(zs.ConfigError, match=r"member '0' takes \['price', 'cost'\]"):
        zs.Ensemble(members)


@pytest.mark.parametrize(("example", "format"), [(ONE_WAY, 2), ('{"x": [1], "y": [1]}', 1)])
def test_a_saved_folder_keeps_the_order(example, format, tmp_path):
    zs.Scorer(Difference(), example=example).save(tmp_path / "model")
    assert json.loads((tmp_path / "model" / "zoo-model.json").read_text())["format_version"] == format
    rows = ['{"y": [3], "x": [10]}', OTHER_WAY]
    assert answers(zs.Scorer(tmp_path / "model").predict(rows)) == [7, 7 if format == 2 else None]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_expressions_and_nested_fields_keep_their_names(fitted, spark):
    rows = spark.createDataFrame([(2.0, 1.0)], "pay double, age double").withColumn(
        "r", F.struct("pay", "age")
    )
    for model in (fitted.predict, lambda age, pay: age * 10 + pay):
        for input in ([rows.pay, "age"], ["r.pay", "r.age"], [(rows.age * 2).alias("PAY"), F.col("age")]):
            assert zs.Scorer(model).transform(rows, input).first().prediction == pytest.approx(12)
    by_position = zs.Scorer(lambda x, age: x * 10 + age, example={"x": 1.0, "age": 1.0})
    assert by_position.transform(rows, [rows.age, rows.pay]).first().prediction == 12


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_vector_assembled_in_another_order_is_refused(fitted, spark):
    rows = spark.createDataFrame([(2.0, 1.0)], "pay double, age double")
    right, wrong = (
        VectorAssembler(inputCols=names, outputCol="v").transform(rows)
        for names in (["age", "pay"], ["pay", "age"])
    )
    assert zs.Scorer(fitted.predict).transform(right, "v").first().prediction == pytest.approx(12)
    with pytest.raises(zs.ConfigError, match=r"assembled from \['pay', 'age'\]"):
        zs.Scorer(fitted.predict).transform(wrong, "v")


@pytest.mark.filterwarnings("ignore")
def test_rows_with_named_fields(fitted):
    table = pd.DataFrame({"pay": [2.0], "age": [1.0]})
    rows = [
        Row(pay=2.0, age=1.0),
        *table.itertuples(index=False),
        table.iloc[0],
        table.to_records(index=False)[0],
    ]
    for scorer in (
        zs.Scorer(functools.partial(fitted.predict)),
        zs.Scorer(weigh, example=Row(age=0.0, pay=0.0)),
        zs.Scorer(lambda age, pay: age * 10 + pay),
    ):
        assert answers(scorer.predict(rows)) == pytest.approx([12] * 4)


def test_numbered_columns_are_taken_as_they_come():
    assert answers(zs.Scorer(weigh).predict(pd.DataFrame([[1, 2]])[[1, 0]])) == [21]


@pytest.mark.filterwarnings("ignore")
def test_an_estimator_that_is_fitted_anew_and_one_per_key(fitted, tmp_path):
    table, scorer = pd.DataFrame({"pay": [2.0, 0, 1], "age": [1.0, 1, 0]}), zs.Scorer(fitted.predict)
    assert answers(scorer.predict(table)) == pytest.approx([12, 10, 1])
    scorer.save(tmp_path / "a")
    fitted.fit(table, [12, 10, 1])
    assert answers(scorer.predict(table)) == pytest.approx([12, 10, 1])
    scorer.save(tmp_path / "b")
    with pytest.raises(zs.ModelError, match=r"member 'b' takes \['pay', 'age'\]"):
        zs.Scorer(zs.PerKey(tmp_path, key="k", trust=True)).predict(table.assign(k="b"))


def test_a_udf_whose_arguments_are_not_in_the_models_order_is_refused(spark):
    with pytest.raises(zs.ConfigError, match=r"lists them as \['y', 'x'\]"):
        zs.Scorer(Difference(), example={"y": [1.0], "x": [1.0]}).udf()
