"""A table with nulls, postcodes and categories, and models that were fitted on it."""

import functools

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

DDL = "age double, zip string, visits long, member boolean"


def customers(rows=200, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": np.where(random.random(rows) < 0.15, np.nan, random.normal(40, 10, rows).round(1)),
            "zip": pd.Series(random.choice(["10115", "01067", "80331", None], rows), dtype=object),
            "visits": random.integers(0, 9, rows),
            "member": random.random(rows) < 0.5,
        }
    )
    return frame.assign(zip=frame.zip.where(frame.zip.notna(), np.nan))


def leaves(frame):
    noise = np.random.default_rng(1).random(len(frame))
    return (noise + (frame.zip == "01067") + frame.visits / 9 - frame.age.isna() + frame.member / 3) > 1.2


def labels(frame):
    return np.where(leaves(frame), "leaves", "stays")


def with_categories(frame):
    return frame.assign(zip=pd.Categorical(frame.zip, ["80331", "01067", "10115"]))


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@functools.cache
def pipeline():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    words = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), OneHotEncoder())
    columns = make_column_transformer((numbers, ["age", "visits"]), (words, ["zip"]), remainder="passthrough")
    return make_pipeline(columns, LogisticRegression()).fit(customers(), labels(customers()))


def xgboost_with_categories():
    return pytest.importorskip("xgboost", "3.1", "earlier ones do not store a model's categories")


@functools.cache
def xgboost_classifier():
    xgboost = xgboost_with_categories()
    model = xgboost.XGBClassifier(n_estimators=8, enable_categorical=True, n_jobs=1)
    return model.fit(with_categories(customers()), leaves(customers()))


@functools.cache
def lightgbm_classifier():
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=8, min_data_per_group=5, verbose=-1, n_jobs=1)
    return model.fit(with_categories(customers()), labels(customers()))
