"""``zs.compare`` and its command, on Spark, against the models' own answers and scikit-learn's metrics."""

import json
from collections import Counter

import joblib
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import zoo_spark_serving as zs
from zoo_spark_serving.cli.main import main

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def table():
    lot = np.random.default_rng(0)
    rows = pd.DataFrame(lot.normal(size=(300, 2)).round(3), columns=["a", "b"]).assign(id=range(300))
    value = (rows.a + rows.b + lot.normal(size=300) / 2).round(3)
    return rows.assign(
        value=value, y=(value > 0).astype(int), kind=np.array(list("zxy"))[np.digitize(value, [-1, 1])]
    )


def usual_metrics(truth, probabilities, classes):
    given, is_binary = np.array(classes)[probabilities.argmax(axis=1)], len(classes) == 2
    ratios = sk.precision_recall_fscore_support(truth, given, average="binary" if is_binary else "macro")
    return dict(zip(("precision", "recall", "f1"), ratios, strict=False)) | {
        "accuracy": sk.accuracy_score(truth, given),
        "log_loss": sk.log_loss(truth, probabilities),
        "roc_auc": sk.roc_auc_score(
            truth, probabilities[:, 1] if is_binary else probabilities, multi_class="ovr"
        ),
    }


def test_two_classifiers_on_other_columns_with_ties_failures_and_missing_labels(spark, table):
    old = DecisionTreeClassifier(max_depth=2, random_state=0).fit(table[["a"]], table.y)
    new = LogisticRegression().fit(table[["b", "a"]], table.y)
    df = spark.createDataFrame(table).withColumns(
        {
            "b": F.when(F.col("id") >= 120, F.col("b")),
            "y": F.when(F.col("id") < 295, F.col("y").cast("string")),
        }
    )
    strict = zs.Scorer(zs.Model(new, method="predict_proba"), max_error_rate=0.0)

    found = zs.compare(zs.Model(old, method="predict_proba"), strict, df, labels="y")

    both = table[120:]
    before, after = old.predict_proba(both[["a"]]), new.predict_proba(both[["b", "a"]])
    for side, each in (("old", before), ("new", after)):
        assert found.metrics[side] == pytest.approx(usual_metrics(both.y[:-5], each[:-5], [0, 1]), rel=1e-12)
    assert (found.rows, found.moved.rows, found.labelled) == (300, 180, 175)
    assert (found.old.failed, found.new.failed_alone, found.new.errors[0].rows) == (0, 120, 120)
    assert "Left out: 120 that a model failed, 5 without a label" in repr(found)
    pairs = Counter(zip(map(str, before.argmax(axis=1)), map(str, after.argmax(axis=1)), strict=True))
    assert {each[:2]: each.rows for each in found.label_changes} == {
        p: n for p, n in pairs.items() if p[0] != p[1]
    }
    apart = (after - before)[:, 1]
    assert [each.columns["id"] for each in found.moved_most] == list(
        both.id.iloc[np.argsort(-abs(apart))[:10]]
    )
    assert found.moved.mean == pytest.approx(abs(apart).mean())
    charts = found.histograms
    assert list(charts.new) == list(np.histogram(after[:, 1], charts.edges)[0])
    assert sum(charts.differences) == 180 and charts.of == "probability of '1'"
    assert "roc_auc" in found.better and found.new.rows_per_second > 0

    # DeLong's variance, from every pair of a positive and a negative row.
    y = both.y[:-5].to_numpy() == 1
    wins = [np.sign(each[:-5, 1][y][:, None] - each[:-5, 1][~y]) / 2 for each in (before, after)]
    variance = sum((wins[1] - wins[0]).mean(axis=axis).var() / wins[0].shape[1 - axis] for axis in (0, 1))
    difference, _, high = found.differences["roc_auc"]
    assert high - difference == pytest.approx(1.979 * variance**0.5, rel=1e-3)


def test_named_probabilities_in_another_order(spark, table):
    old = DecisionTreeClassifier(max_depth=3, random_state=0).fit(table[["a", "b"]], table.kind)
    fitted = LogisticRegression().fit(table[["a", "b"]], table.kind)

    def named(rows):
        assert "kind" not in rows
        return [
            {
                "label": "xyz"[each.argmax()],
                "probabilities": dict(zip("zyx", each[::-1].tolist(), strict=True)),
            }
            for each in fitted.predict_proba(rows[["a", "b"]])
        ]

    new = zs.Model(
        named, takes="table", output_type="struct<label: string, probabilities: map<string, double>>"
    )
    found = zs.compare(
        zs.Model(old, method="predict_proba"), new, spark.createDataFrame(table), labels="kind"
    )
    for side, model in (("old", old), ("new", fitted)):
        wanted = usual_metrics(table.kind, model.predict_proba(table[["a", "b"]]), model.classes_)
        assert found.metrics[side] == pytest.approx(wanted, rel=1e-12)
    assert found.relabelled == (old.predict(table[["a", "b"]]) != fitted.predict(table[["a", "b"]])).sum()


def test_the_input_is_computed_once_and_each_model_sees_a_row_once(spark, tmp_path):
    def logged(name, change):
        def model(x):
            from pyspark import TaskContext

            if TaskContext.get():
                with open(tmp_path / name, "a") as file:
                    file.writelines(f"{each}\n" for each in x.ravel())
            return change(x.ravel())

        return zs.Scorer(zs.Model(model, costly=True, output_type="double"), example=0.5)

    # Each run of this expression gives other numbers.
    input = F.expr("cast(reflect('java.lang.Math', 'random') as double)")
    old, new = logged("old", lambda x: x), logged("new", lambda x: np.where(x > 0.5, x + 1, x + 1e-9))
    found = zs.compare(old, new, spark.range(40), input)
    seen = [sorted(map(float, (tmp_path / name).read_text().split())) for name in ("old", "new")]
    assert len(seen[0]) == 40 and seen[0] == seen[1]
    assert found.changed == np.mean(np.array(seen[0]) > 0.5)
    assert found.metrics == {"old": {}, "new": {}} and found.relabelled is None


@pytest.mark.slow
def test_other_kinds_of_answers(spark, table):
    df, a, b = spark.createDataFrame(table), table.a.to_numpy(), table.b.to_numpy()

    def compared(old, new, labels=None, rows=df):
        found = zs.compare(old, new, rows, ["a", "b"], labels=labels)
        json.dumps(found.to_dict(), allow_nan=False)
        return found

    found = compared(lambda x: (x[:, 0] > 0) * 1.0, lambda x: (x[:, 1] > 0) * 1.0, "y")
    assert found.metrics["new"]["f1"] == pytest.approx(sk.f1_score(table.y, b > 0))

    found = compared(lambda x: 1 / (1 + np.exp(-x[:, :1])), lambda x: 1 / (1 + np.exp(-x[:, 1])), "y")
    assert found.metrics["old"]["roc_auc"] == pytest.approx(sk.roc_auc_score(table.y, a))
    assert found.metrics["new"]["log_loss"] == pytest.approx(sk.log_loss(table.y, 1 / (1 + np.exp(-b))))

    steps = [zs.processing.Softmax(), zs.processing.TopK(1, labels=["0", "1"])]
    top, softmax = (
        zs.Scorer(lambda x: x, postprocess=steps),
        zs.Scorer(lambda x: x * [0, 1], postprocess=steps[0]),
    )
    found = compared(top, softmax, "y")
    assert found.changed == np.mean((b > a) != (b > 0))
    assert found.metrics["old"]["accuracy"] == pytest.approx(np.mean((b > a) == table.y))
    assert "roc_auc" in found.metrics["new"].keys() - found.metrics["old"].keys() - found.differences.keys()

    texts = df.withColumn("text", F.format_string("is %.3f", "a"))
    found = compared(
        lambda x: [f"is {v:.3f}" for v in x[:, 0]],
        lambda x: [f"is {abs(v):.3f}" for v in x[:, 0]],
        "text",
        texts,
    )
    assert found.relabelled is None and len(found.moved_most) == 10
    assert found.metrics == {
        "old": {"accuracy": 1},
        "new": {"accuracy": pytest.approx(np.mean(~np.signbit(a)))},
    }

    found = compared(lambda x: x, lambda x: x.astype("float32"))
    assert found.verdict == "None of 300 answers changed"

    nothing = df.withColumn("a", F.lit(None).cast("double"))
    model = LinearRegression().fit(table[["a", "b"]], table.value)
    found = compared(model, model, "value", nothing)
    assert np.isnan(found.changed) and (found.old.failed, found.labelled) == (300, 0)


def test_refusals(spark, table):
    df, model = spark.createDataFrame(table), LogisticRegression().fit(table[["a"]], table.y)
    with pytest.raises(zs.ConfigError, match="'kind' holds 'x', 'y', 'z', and the old model gives '0', '1'"):
        zs.compare(model, model, df, labels="kind")
    with pytest.raises(zs.ConfigError, match="labels column 'yy' is not in"):
        zs.compare(model, model, df, labels="yy")
    with pytest.raises(zs.ConfigError, match="in no row do they have the same length"):
        zs.compare(lambda x: x + 2, lambda x: np.tile(x, 2), df, ["a", "b"])
    with pytest.raises(zs.ConfigError, match="takes a Spark DataFrame"):
        zs.compare(model, model, table)


@pytest.mark.parametrize("name", ["rows.csv", pytest.param("rows.parquet", marks=pytest.mark.slow)])
def test_the_command_on_regressors_with_other_columns(name, spark, table, tmp_path, capsys):
    columns = {"old": ["a"], "new": ["b", "a"]}
    models = {side: LinearRegression().fit(table[own], table.value) for side, own in columns.items()}
    flags = ["--input", str(tmp_path / name), "--labels", "value", "--report", str(tmp_path / "found.json")]
    for side, model in models.items():
        flags += [f"--{side}", joblib.dump(model, str(tmp_path / f"{side}.joblib"))[0]]
    rows = table.assign(b=table.b.where(table.id != 0))
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False, na_rep="oops")

    assert main(["compare", "--trust", *flags]) == 0, capsys.readouterr().err

    found = json.loads((tmp_path / "found.json").read_text())
    assert capsys.readouterr().out.startswith(
        "The new model is better in mae, rmse, r2; 299 of 299 answers changed"
    )
    for side, model in models.items():
        pair = table.value[1:], model.predict(table[columns[side]][1:])
        wanted = sk.mean_absolute_error(*pair), sk.root_mean_squared_error(*pair), sk.r2_score(*pair)
        assert list(found["metrics"][side].values()) == pytest.approx(wanted, rel=1e-12)
    assert (found["old"]["failed"], found["new"]["failed"]) == (0, 1)


def test_log_odds_are_ranked_and_not_subtracted_from_the_labels(spark, table):
    models = [LogisticRegression().fit(table[columns], table.y) for columns in (["a"], ["a", "b"])]
    scored = (zs.Model(model, method="decision_function") for model in models)
    found = zs.compare(*scored, spark.createDataFrame(table), labels="y")
    for side, model in zip(("old", "new"), models, strict=True):
        scores = model.decision_function(table[model.feature_names_in_])
        assert found.metrics[side] == {"roc_auc": pytest.approx(sk.roc_auc_score(table.y, scores))}
