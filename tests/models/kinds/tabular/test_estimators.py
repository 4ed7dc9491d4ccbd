"""Fitted estimators and boosters give their own library's answers."""

import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import zoo_spark_serving as zs
from tests import tables
from tests.tables import customers, records, with_categories

NEW = customers(60, seed=5)
MODELS = {
    "pipeline": (tables.pipeline, NEW),
    "xgboost": (tables.xgboost_classifier, with_categories(NEW)),
    "lightgbm": (tables.lightgbm_classifier, with_categories(NEW)),
}


def answers(model, rows, **options):
    scored = zs.Scorer(model, **options).predict(rows)
    assert scored["error"].to_pylist() == [None] * len(scored)
    return scored["prediction"].to_pylist()


def messages(scored):
    return [error and error["message"] for error in scored["error"].to_pylist()]


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", [lambda frame: frame, records, pa.Table.from_pandas, with_categories])
def test_labels_and_probabilities_are_the_librarys_in_any_column_order(name, form):
    make, frame = MODELS[name]
    rows = form(NEW[NEW.columns[::-1]].assign(unused="x"))

    assert answers(make(), rows) == make().predict(frame).tolist()
    assert answers(zs.Model(make(), method="predict_proba"), rows) == make().predict_proba(frame).tolist()


@pytest.fixture(scope="module", params=MODELS)
def scorer_and_truth(request):
    make, frame = MODELS[request.param]
    return zs.Scorer(zs.Model(make(), method="predict_proba")), make().predict_proba(frame)


@pytest.mark.long
@given(picked=st.lists(st.integers(0, len(NEW) - 1), min_size=1, max_size=4))
def test_an_answer_does_not_depend_on_the_rest_of_the_batch(scorer_and_truth, picked):
    scorer, truth = scorer_and_truth
    scored = scorer.predict(records(NEW.iloc[picked]))
    np.testing.assert_allclose(scored["prediction"].to_pylist(), truth[picked], rtol=1e-12)


def test_boosters_take_their_categories_and_params():
    frame = with_categories(NEW)
    trees, light = tables.xgboost_classifier().get_booster(), tables.lightgbm_classifier().booster_
    matrix = xgboost.DMatrix(frame, enable_categorical=True)

    assert answers(trees, NEW) == trees.predict(matrix).tolist()
    assert answers(light, NEW) == light.predict(frame).tolist()
    margins = trees.predict(matrix, output_margin=True).tolist()
    assert answers(zs.Model(trees, params={"output_margin": True}), NEW) == margins


def test_a_bad_row_costs_that_row_alone():
    rows = records(NEW.head(6))
    rows[1]["zip"], rows[2]["age"], rows[3]["zip"], rows[4]["age"] = "99999", "old", 10115, np.inf
    del rows[5]["visits"]

    scored = zs.Scorer(tables.pipeline()).predict(rows)

    assert scored["prediction"].to_pylist() == [tables.pipeline().predict(NEW.head(1))[0], *[None] * 5]
    causes = ["99999", "'age': expected a number", "'zip': expected string", "infinity", "column 'visits'"]
    assert all(cause in message for cause, message in zip(causes, messages(scored)[1:], strict=True))


@pytest.mark.parametrize(
    ("frame", "cause"),
    [(NEW.drop(columns="age"), "needs the column 'age'"), (NEW.assign(zip=10115), "'zip': expected string")],
)
def test_a_missing_or_mistyped_column_is_refused_by_name(frame, cause):
    with pytest.raises(zs.ConfigError, match=cause):
        zs.Scorer(tables.pipeline()).predict(frame)


def test_a_column_that_the_pipeline_drops_may_be_absent():
    columns = make_column_transformer((OneHotEncoder(), ["zip"]))
    model = make_pipeline(columns, LogisticRegression()).fit(customers(), tables.labels(customers()))
    assert answers(model, NEW[["zip"]]) == model.predict(NEW).tolist()


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype"),
        GridSearchCV(HistGradientBoostingClassifier(categorical_features=["zip"]), {"max_iter": [3]}, cv=2),
    ],
)
def test_scikit_learns_own_categories(model):
    model.fit(with_categories(customers()), tables.labels(customers()))
    expected = model.predict_proba(with_categories(NEW)).tolist()
    assert answers(zs.Model(model, method="predict_proba"), NEW) == expected


def test_a_model_fitted_on_an_array_takes_vectors_with_missing_values():
    known, new = (frame[["age", "visits"]].to_numpy() for frame in (customers(), NEW))
    model = RandomForestRegressor(5, random_state=0).fit(known, tables.leaves(customers()))
    with_nulls = [[None if np.isnan(value) else value for value in row] for row in new]
    assert answers(model, new) == answers(model, with_nulls) == model.predict(new).tolist()


def test_a_text_pipeline_takes_one_column_of_text():
    texts = ["good film", "bad film", "12", "so good"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 0, 1])
    assert answers(zs.Model(model, method="predict_proba"), texts) == model.predict_proba(texts).tolist()


def test_a_transformer_that_returns_a_frame_gives_a_struct():
    model = StandardScaler().set_output(transform="pandas").fit(NEW[["visits"]])
    expected = model.transform(NEW[["visits"]]).to_dict("records")
    assert answers(zs.Model(model, method="transform"), NEW) == expected


def test_lightgbm_finds_a_column_whose_name_has_a_blank():
    frame = pd.DataFrame({"petal width": np.arange(60.0), "b": np.ones(60)})
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(frame, frame["petal width"])
    assert answers(model, frame[["b", "petal width"]]) == model.predict(frame).tolist()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (LogisticRegression, "is not fitted"),
        (lambda: StandardScaler().fit([[1.0]]), 'method="transform"'),
        (lambda: zs.Model(tables.pipeline(), method="predict_probas"), "did you mean 'predict_proba'"),
        (lambda: zs.Model(tables.xgboost_classifier(), params={"margin": 1}), "no parameter 'margin'"),
        (lambda: zs.Model(tables.pipeline(), task="ner"), "Hugging Face"),
    ],
)
def test_what_cannot_work_is_refused_with_the_step_that_would(model, cause):
    with pytest.raises(zs.ScoringError, match=cause):
        zs.Scorer(model()).predict([[1.0]])


def test_the_version_follows_the_fit_and_the_options():
    model = LogisticRegression().fit([[0.0], [1.0]], [0, 1])
    first, again = zs.Scorer(model), zs.Scorer(model)
    other_method = zs.Scorer(zs.Model(model, method="predict_proba"))
    refitted = zs.Scorer(model.fit([[0.0], [1.0]], [1, 0]))

    scored = [scorer.predict([[9.0]]).to_pylist()[0] for scorer in (first, again, other_method, refitted)]

    assert scored[0] == scored[1] and (scored[0]["prediction"], scored[3]["prediction"]) == (1, 0)
    assert len({row["model_version"] for row in scored}) == 3


@pytest.mark.long
def test_torch_is_not_imported(tmp_path):
    tables.xgboost_with_categories()
    program = (
        "import sys, zoo_spark_serving as zs; from tests import tables\n"
        f"zs.Scorer(zs.Ensemble([tables.xgboost_classifier()] * 2)).save({str(tmp_path / 'm')!r})\n"
        f"for model in (tables.pipeline(), {str(tmp_path / 'm')!r}):\n"
        "    assert zs.Scorer(model).predict(tables.customers())['error'].null_count == 200\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("cities", [["Köln", "Paris", "Rome"], ["Bonn", "Paris", "東京"]])
def test_categories_that_xgboost_stores_damaged_are_refused_and_the_way_out_works(cities):
    rows = pd.DataFrame({"a": 0.0, "city": pd.Categorical(cities * 30)})
    model = (
        tables.xgboost_with_categories()
        .XGBRegressor(enable_categorical=True, n_estimators=5)
        .fit(rows, rows.city.cat.codes * 10.0)
    )
    try:
        scorer = zs.Scorer(model)
    except zs.ConfigError as error:
        assert "not ASCII" in str(error) and 'takes="table"' in str(error)
        scorer = zs.Scorer(zs.Model(lambda df: model.predict(df.astype(rows.dtypes)), takes="table"))
    got = scorer.predict(rows[:3].astype({"city": str}))["prediction"].to_pylist()
    assert got == model.predict(rows[:3]).tolist()
