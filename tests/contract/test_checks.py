"""A model's answers are compared: with the user's own object, on each worker, and again while the job runs."""

import datetime
import json
import os
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyspark import TaskContext
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBRegressor

import zoo_spark_serving as zs
from zoo_spark_serving.checks.comparing import gaps
from zoo_spark_serving.models import blame
from zoo_spark_serving.planning import checking
from zoo_spark_serving.scoring.audit import Audit

KNOWN = pd.DataFrame({"pay": [10.0, 50, 90, 30], "age": [20.0, 30, 60, 45]})
NUMBERS = st.floats(-1e6, 1e6) | st.sampled_from([np.nan, np.inf])
ANSWERS = st.lists(
    st.none()
    | st.fixed_dictionaries({"label": st.text(max_size=2), "scores": st.lists(NUMBERS, max_size=3)}),
    min_size=1,
    max_size=5,
)
ANSWER_TYPE = pa.struct([("label", pa.string()), ("scores", pa.list_(pa.float64()))])


def answers(scorer, rows):
    return scorer.predict(rows)["prediction"].to_pylist()


@given(ANSWERS, ANSWERS)
def test_two_answers_have_no_gap_exactly_where_they_are_equal(ones, others):
    ones, others = ones[: len(others)], others[: len(ones)]
    found = gaps(pa.array(ones, ANSWER_TYPE), pa.array(others, ANSWER_TYPE))

    def plain(answer):
        return answer and (answer["label"], ["NaN" if each != each else each for each in answer["scores"]])

    are_equal = [plain(one) == plain(other) for one, other in zip(ones, others, strict=True)]
    assert (found == 0).tolist() == are_equal


class Forgetful(RegressorMixin, BaseEstimator):
    """A copy of it loses its offset, as one of a LightGBM Booster loses its best iteration."""

    offset = 0

    def fit(self, frame, y=None):
        self.offset, self.feature_names_in_ = 5, np.array(frame.columns)
        return self

    def predict(self, frame):
        return frame.pay + self.offset

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "offset"}


class ForgetfulNet(torch.nn.Module):
    offset = 0

    def forward(self, x):
        return x.sum(1) + self.offset

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "offset"}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: zs.Ensemble([model, model])])
def test_a_copy_that_has_lost_something_is_refused_with_a_row(wrap):
    (net := ForgetfulNet().eval()).offset = 5
    for model, rows in (Forgetful().fit(KNOWN), KNOWN), (net, KNOWN.to_numpy()):
        with pytest.raises(
            zs.ConfigError, match=r"the row .* gets [\d.]+, and the model gives [\d.]+.*deepcopy"
        ):
            zs.Scorer(wrap(model)).predict(rows)


def test_training_the_original_further_is_no_loss():
    line, net = LinearRegression().fit(KNOWN, KNOWN.pay), torch.nn.Linear(2, 1).eval()
    scorers, before = (zs.Scorer(line), zs.Scorer(net)), net(torch.ones(1, 2)).tolist()
    line.fit(KNOWN, -KNOWN.pay)
    torch.nn.init.constant_(net.bias, 9)
    assert answers(scorers[0], KNOWN) == pytest.approx(KNOWN.pay)
    assert answers(scorers[1], [[1.0, 1.0]]) == before


@pytest.mark.long
@pytest.mark.parametrize("isolate", [False, True])
def test_a_worker_that_answers_otherwise_fails_the_job(spark, isolate):
    def model(x):
        return x + (TaskContext.get() is not None)

    rows = spark.range(3).selectExpr("double(id) x")
    with pytest.raises(
        Exception, match=r"does not give the driver's answers: the row \[.*a file.*deterministic=False"
    ):
        zs.Scorer(model, isolate=isolate).transform(rows, "x").collect()
    allowed = zs.Scorer(zs.Model(model, deterministic=False), isolate=isolate).transform(rows, "x")
    assert [row.prediction for row in allowed.collect()] == [1, 2, 3]


@pytest.mark.long
def test_the_failure_names_a_library_that_differs_and_shows_in_rows_with_a_null(spark, monkeypatch):
    def spelt(frame):  # pandas 2 and 3 differ in this way
        return frame.plan.fillna("nan" if TaskContext.get() else "").str.len()

    here = checking.environment
    monkeypatch.setattr(checking, "environment", lambda libraries: here(libraries) | {"pandas": "0.1"})
    rows = spark.createDataFrame([("a", 1.0), ("bb", 2.0)], "plan string, x double")
    with pytest.raises(Exception, match=rf"'plan': None.*pandas is {pd.__version__} here and 0.1 there"):
        zs.Scorer(zs.Model(spelt, takes="table")).transform(rows).collect()


def test_a_late_worker_with_the_same_libraries_may_have_another_date(spark, monkeypatch):
    reference = checking.Reference
    monkeypatch.setattr(
        checking, "Reference", lambda *parts: replace(reference(*parts), fresh_until=time.time() - 1)
    )
    scored = zs.Scorer(lambda x: x + (TaskContext.get() is not None)).transform(spark.range(2), "id")
    assert [row.prediction for row in scored.collect()] == [1, 2]


def test_a_function_that_was_changed_to_mix_rows_is_checked_anew():
    settings = {"centres": False}
    scorer = zs.Scorer(lambda x: x - x.mean(0) * settings["centres"])
    assert answers(scorer, [1.0, 2.0, 6.0]) == [1, 2, 6]
    settings["centres"] = True
    with pytest.warns(UserWarning, match="mixes rows"):
        assert answers(scorer, [1.0, 2.0, 6.0]) == [0, 0, 0]


@pytest.mark.parametrize("form", [lambda frame: frame, pa.Table.from_pandas])
@pytest.mark.parametrize(
    "fill", [lambda frame: frame.fillna(frame.median()).fillna(0), lambda frame: frame.ffill()]
)
def test_a_null_that_would_be_filled_from_its_neighbours_costs_its_row(fill, form):
    model = make_pipeline(FunctionTransformer(fill), LinearRegression()).fit(KNOWN, KNOWN.pay)
    scorer = zs.Scorer(model)
    assert answers(scorer, form(KNOWN)) == pytest.approx(KNOWN.pay)
    scored = scorer.predict(form(KNOWN.assign(pay=[10, np.nan, 90, 30]))).to_pylist()
    assert [row["prediction"] for row in scored] == pytest.approx([10, None, 90, 30])
    assert "'pay': expected a value, got null, which the model would fill" in scored[1]["error"]["message"]


def test_an_estimator_that_mixes_rows_is_refused():
    centred = FunctionTransformer(lambda frame: frame - frame.mean())
    model = make_pipeline(centred, LinearRegression()).fit(KNOWN, KNOWN.pay)
    with pytest.raises(zs.ConfigError, match=r"mixes rows: the row \{'pay'.*batch_size=1"):
        zs.Scorer(model).predict(KNOWN)
    assert answers(zs.Scorer(model, batch_size=1), KNOWN) == pytest.approx([45] * 4)


@pytest.mark.parametrize("has_rows", [False, True])
def test_rows_that_come_back_sorted_by_a_date_are_noticed(has_rows):
    rows = [{"day": datetime.date(2024, 1, day), "n": day} for day in (3, 1, 2)]
    model = zs.Model(lambda frame: frame.sort_values("day").n.to_numpy(), takes="table")
    with pytest.warns(UserWarning, match="mixes rows"):
        assert (
            answers(zs.Scorer(model, example=None if has_rows else rows[0]), rows if has_rows else rows[:1])
            == [3, 1, 2][: 3 if has_rows else 1]
        )


@pytest.mark.long
def test_mixing_that_only_late_rows_set_off_stops_the_job_with_the_row(spark):
    def model(x):
        time.sleep(len(x) * 2e-5)  # The audits get a share of the job's time.
        return x - x.min() if x.max() > 30_000 else x

    scored = zs.Scorer(model).transform(spark.range(0, 200_000, 1, 1).selectExpr("double(id) x"), "x")
    with pytest.raises(Exception, match=r"mixes rows: the row \[\d+\.0\] gets .* by itself.*batch_size=1"):
        scored.write.format("noop").mode("overwrite").save()


def test_rounding_that_trees_enlarge_is_not_taken_for_mixing(monkeypatch):
    """Its training rows lie on the trees' thresholds, and a row's last bits depend on its batch's shape."""
    rows = np.random.default_rng(0).normal(size=(3000, 40)).astype(np.float32)
    model = make_pipeline(PCA(20), XGBRegressor(n_estimators=30, n_jobs=1)).fit(rows[:200], rows[:200, 0])
    monkeypatch.setattr(Audit, "is_due", lambda *_: True)
    for _ in range(3):
        assert (
            zs.Scorer(model, batch_size=100).predict(np.tile(rows[:200], (10, 1)))["error"].null_count == 2000
        )


def test_the_audits_grow_rarer():
    sizes = Counter()
    zs.Scorer(lambda x: sizes.update([len(x)]) or x, batch_size=512).predict(np.arange(2.0**20))
    extra = sum(size * count for size, count in sizes.items()) - 2**20
    assert 3 < sizes[1] < 40 and extra < 0.005 * 2**20


def paid(log):
    def call(texts):
        with open(log, "a") as file:
            file.write("".join(f"{text}\n" for text in texts))
        if "bad" in texts:
            raise ValueError("refused")
        return [text.upper() for text in texts]

    return zs.Model(call, costly=True, output_type="string")


def sent(log):
    rows = sorted(log.read_text().split()) if log.exists() else []
    log.unlink(missing_ok=True)
    return rows


@pytest.mark.long
def test_a_costly_model_gets_each_row_once_and_no_other(spark, tmp_path):
    log, texts = tmp_path / "log", ["a", "bad", "c"]
    assert answers(zs.Scorer(paid(log)), texts) == ["A", None, "C"]
    assert sent(log) == texts
    assert answers(zs.Scorer(paid(log), batch_size=2), texts) == [None, None, "C"]
    assert sent(log) == texts
    rows = spark.createDataFrame([(1, "a"), (2, "c")], "id int, text string")
    for expected in (["a", "c"], []):
        zs.Scorer(paid(log)).run(rows, "text", path=tmp_path / "out", key="id", progress=False)
        assert sent(log) == expected
    with pytest.raises(zs.ConfigError, match="output_type="):
        zs.Scorer(zs.Model(str.upper, costly=True))


@pytest.mark.filterwarnings("ignore:.*trust=True")
def test_traits_survive_saving_and_composing(tmp_path):
    log = tmp_path / "log"
    zs.Scorer(paid(log), example="x").save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "zoo-model.json").read_text())["format_version"] == 4
    for model in (tmp_path / "saved", zs.Split([paid(log)], key=None)):
        assert answers(zs.Scorer(model, trust=True), ["a", "b"]) == ["A", "B"]
        assert sent(log) == ["a", "b"]


def test_words_about_cuda_from_a_model_on_the_cpu_cost_one_row(monkeypatch):
    monkeypatch.setattr(blame, "_uses_a_gpu", False)  # Other tests pretend to have one.

    def model(x):
        if 13 in x:
            raise RuntimeError(f"CUDA error in the log of process {os.getpid()}")
        return x

    assert answers(zs.Scorer(model), [1, 13, 2]) == [1, None, 2]


@pytest.mark.parametrize("example", [None, "10115"])
def test_a_function_of_text_gets_digits_as_text_and_arithmetic_gets_numbers(example):
    def towns(codes):
        return [{"10115": "Berlin"}.get(code, "other") for code in codes]

    for codes in (["10115", "80331"], pa.array(["10115", "80331"])):
        assert answers(zs.Scorer(towns, example=example), codes) == ["Berlin", "other"]
        assert answers(zs.Scorer(lambda x: x * 2, example=example), codes) == [20230, 160662]
