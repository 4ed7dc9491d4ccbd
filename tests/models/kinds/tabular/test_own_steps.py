"""Pipelines in which users' own code sees the columns, and so can tell one dtype from another."""

import time

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.compose import make_column_transformer as by_column
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline as chain
from sklearn.preprocessing import FunctionTransformer as Code
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import zoo_spark_serving as zs
from tests.models.kinds.tabular.test_estimators import answers
from tests.tables import xgboost_with_categories

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 80, 120),
        "code": RANDOM.choice([7, 10, 20, 35], 120),
        "city": pd.Series(RANDOM.choice(["ny", "la", None], 120), dtype=object),
        "rate": RANDOM.choice([0.07, 0.1, 0.35], 120),
    }
)
Y = X.age / 20 + 3 * (X.code == 20) + 2 * X.city.isna() + 9 * X.rate
CODED = X.astype({"city": "category"})
NUMBERS = X[["age", "code"]]
AS_SPARK_HAS_THEM = pa.schema(
    {"rate": pa.float32(), "city": pa.string(), "code": pa.int32(), "age": pa.int8()}
)


class Adds(TransformerMixin, BaseEstimator):
    def fit(self, frame, y=None):
        return self

    def transform(self, frame):
        return frame.assign(large=frame.age / 100 * frame.code)


def one_hot():
    return OneHotEncoder(handle_unknown="ignore")


def as_text():
    return Code(lambda values: values.astype(str))


def trees():
    return xgboost.XGBRegressor(n_estimators=4, enable_categorical=True)


def first(*steps, column):
    return chain(by_column((chain(*steps), [column])), Ridge())


CASES = {
    "a step that is switched off": (chain("passthrough", Ridge()), NUMBERS),
    "a class of one's own": (
        chain(Adds(), by_column((one_hot(), ["city"]), ("passthrough", ["large"])), Ridge()),
        X,
    ),
    "None behind an imputer": (first(SimpleImputer(strategy="constant"), one_hot(), column="city"), X),
    "None behind a function": (
        chain(Code(lambda d: d.assign(k=1)), by_column((one_hot(), ["city"])), Ridge()),
        X,
    ),
    "integers behind an imputer": (
        first(SimpleImputer(strategy="most_frequent"), as_text(), one_hot(), column="code"),
        X,
    ),
    "integers beside a scaler": (
        chain(by_column((chain(as_text(), one_hot()), ["code"]), (StandardScaler(), ["code"])), Ridge()),
        X,
    ),
    "NumPy's functions": (chain(Code(lambda d: np.log1p(d.values)), Ridge()), NUMBERS),
    "fractions as categories": (first(one_hot(), column="rate"), X),
    "categories that pass through": (
        chain(by_column(("passthrough", ["city", "age"])).set_output(transform="pandas"), trees()),
        CODED,
    ),
    "a transformed target": (TransformedTargetRegressor(trees()), CODED[["city", "age"]]),
    "float32 centres": (KMeans(2, random_state=0), NUMBERS.astype("float32")),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_narrow_types_in_another_order_give_the_librarys_answers(name):
    model, frame = CASES[name]
    if "XGB" in repr(model):
        xgboost_with_categories()
    rows = pa.Table.from_pandas(X, AS_SPARK_HAS_THEM)
    np.testing.assert_allclose(answers(model.fit(frame, Y), rows), model.predict(frame), rtol=1e-6)


def spelt(fitted_on):
    return first(as_text(), one_hot(), column="code").fit(fitted_on, Y)


@pytest.mark.parametrize("had_nulls", [False, True])
@pytest.mark.parametrize("codes", [[7, 20, 10], [7, None, 20]])
def test_integers_are_spelt_as_the_encoder_saw_them_whether_or_not_there_is_a_null(had_nulls, codes):
    known = X[["code"]].where(X.age > 30) if had_nulls else X[["code"]]
    model, rows = spelt(known), [at for at, code in enumerate(codes) if code]
    expected = model.predict(pd.DataFrame({"code": [codes[at] for at in rows]}, dtype=known.code.dtype))
    np.testing.assert_allclose(np.take(answers(model, pa.table({"code": codes})), rows), expected)


def test_code_that_tells_integers_from_floats_is_asked_about_a_column_with_nulls():
    def features(frame):
        return pd.DataFrame({"old": np.where(frame.age > 50, 1, 0), "is_whole": frame.age.dtype.kind == "i"})

    model = zs.Model(chain(Code(features)).fit(X[["age"]]), method="transform")
    rows = pa.table({"age": [None, 60, None, 20]})
    with pytest.raises(zs.ConfigError, match=r"'age'.*can tell.*cast it to double.*example="):
        answers(model, rows)
    scored = answers(model, rows, example={"age": 1})
    assert [tuple(row.values()) for row in scored] == [(0, False), (1, True), (0, False), (0, True)]


def test_lightgbm_categories_that_may_belong_to_another_column_are_never_guessed():
    frame = pd.DataFrame({"store": X.code.astype("category"), "day": X.age % 4})
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(frame, Y, categorical_feature=["day"])
    assert answers(model, frame) == model.predict(frame).tolist()
    with pytest.raises(zs.ConfigError, match='takes="table"'):
        answers(model, pa.table({"store": X.code, "day": frame.day}))


def test_a_forest_keeps_its_version():
    forest = RandomForestRegressor(20, random_state=0).fit(NUMBERS, Y)
    assert len({zs.Scorer(forest).predict(X[:1])["model_version"][0] for _ in range(3)}) == 1


def test_a_routing_key_may_be_a_column_of_the_models():
    model = Ridge().fit(NUMBERS, Y)
    np.testing.assert_allclose(answers(zs.Split([model, model], key="code"), X), model.predict(NUMBERS))


def test_a_model_that_is_slow_to_call_still_gets_large_batches():
    sizes = []

    def slow(frame):
        time.sleep(0.04)
        sizes.append(len(frame))
        return frame.a

    answers(zs.Model(slow, takes="table"), pd.DataFrame({"a": np.arange(500.0)}))
    assert max(sizes) > 250
