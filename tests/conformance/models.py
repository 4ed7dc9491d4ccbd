"""Models drawn by seed: scikit-learn's estimators and wrappers, the three boosters, and steps such as users write."""

import contextlib
import functools
import importlib
import warnings

import numpy as np
import pandas as pd
from sklearn import calibration, compose, ensemble, model_selection, multiclass, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer as Code
from sklearn.utils import all_estimators

QUICK = {
    "n_estimators": 6,
    "iterations": 8,
    "max_iter": 20,
    "n_jobs": 1,
    "random_state": 0,
    "n_components": 2,
}


class Unchanged(TransformerMixin, BaseEstimator):
    """It keeps no names, as most steps of users' own do not."""

    def fit(self, frame, y=None):
        return self

    def transform(self, frame):
        return frame.copy()


class CountsGaps(Unchanged):
    def transform(self, frame):
        return frame.assign(gaps=frame.isna().sum(axis=1))


class Reversed(Unchanged):
    def transform(self, frame):
        return frame.iloc[:, ::-1]


class Frequencies(Unchanged):
    def fit(self, frame, y=None):
        self.shares_ = {name: column.map(repr).value_counts(normalize=True) for name, column in frame.items()}
        return self

    def transform(self, frame):
        return pd.DataFrame(
            {name: frame[name].map(repr).astype(str).map(shares) for name, shares in self.shares_.items()}
        ).fillna(0)


class WithRatio(Ridge):
    """A subclass whose library part sees other columns than the user gives."""

    def _more(self, frame):
        frame = pd.DataFrame(frame).astype(float).fillna(0).rename(columns=str)
        return frame.assign(ratio=frame.iloc[:, 0] / (1 + frame.iloc[:, -1].abs()))

    def fit(self, frame, y):
        return super().fit(self._more(frame), y)

    def predict(self, frame):
        return super().predict(self._more(frame))


def each_cell(function):
    return Code(
        lambda frame: pd.DataFrame({name: list(map(function, column)) for name, column in frame.items()})
    )


def one_hot(random):
    if random.random() < 0.3:
        return preprocessing.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        )
    return preprocessing.OneHotEncoder(
        handle_unknown=random.choice(["ignore", "ignore", "error"]), sparse_output=False
    )


def steps_for(random, column):
    """One way to turn this column into numbers."""
    first = column.dropna().iloc[0]
    kind = (
        "nested"
        if isinstance(first, dict | list | np.ndarray | bytes)
        else pd.api.types.infer_dtype(column.dropna())
    )
    if kind == "nested":
        tests = [
            lambda value: float(hasattr(value, "keys") and "pro" in value),
            lambda value: float(value is None),
        ]
        return [
            each_cell(random.choice([*tests, lambda value: len(value) if hasattr(value, "__len__") else -1]))
        ]
    ways = [
        [one_hot(random)],
        [SimpleImputer(strategy="most_frequent"), one_hot(random)],
        [Code(lambda frame: frame.astype(str)), one_hot(random)],
        [Code(lambda frame: frame == first)],
        [each_cell(lambda value: float(value is None))],
        [Frequencies()],
    ]
    if kind in ("string", "categorical"):
        ways += [[SimpleImputer(strategy="constant"), one_hot(random)], [one_hot(random)]] * 2
        ways += [
            [
                Code(lambda frame: frame.iloc[:, 0].astype(object).fillna("").astype(str)),
                TfidfVectorizer(analyzer="char"),
            ]
        ]
    elif kind.startswith("date"):
        ways += [[each_cell(lambda day: -1 if pd.isna(day) else day.weekday())]] * 2
        ways += [[Code(lambda frame: frame.apply(lambda times: times.dt.month).fillna(0))]] * 2
    else:
        scaler = random.choice([preprocessing.StandardScaler(), preprocessing.RobustScaler(), "passthrough"])
        ways += [[SimpleImputer(), scaler], [scaler]] * 4 + [[Code(lambda frame: frame.astype(bool))]]
        ways += [[SimpleImputer(strategy="median"), Code(lambda values: np.log1p(abs(values)))]]
    return random.choice(ways)


@functools.cache
def classes_of(kind):
    return [each for _, each in all_estimators(kind) if _can_make(each) and "Radius" not in each.__name__]


def _can_make(kind):
    with contextlib.suppress(TypeError):
        return kind() is not None
    return False


def quick(model):
    return model.set_params(
        **{name: value for name, value in QUICK.items() if name in model.get_params(deep=False)}
    )


def booster(random, classifies):
    library = random.choice(["xgboost", "lightgbm", "catboost"])
    library = library if importlib.util.find_spec(library) else "lightgbm"
    prefix, options = {
        "xgboost": ("XGB", {"enable_categorical": True}),
        "lightgbm": ("LGBM", {"verbose": -1, "min_child_samples": 3}),
        "catboost": (
            "CatBoost",
            {"iterations": 8, "verbose": 0, "thread_count": 1, "allow_writing_files": False},
        ),
    }[library]
    kind = getattr(importlib.import_module(library), prefix + ("Classifier" if classifies else "Regressor"))
    return quick(kind(**options))


def final_step(random, classifies):
    if random.random() < 0.4:
        return booster(random, classifies)
    if not classifies and random.random() < 0.1:
        return WithRatio()
    return quick(random.choice(classes_of("classifier" if classifies else "regressor"))())


def wrapped(random, model, other):
    wrappers = [
        lambda: model_selection.GridSearchCV(model, {}, cv=2),
        lambda: make_pipeline(Unchanged(), model),
    ]
    if is_classifier(model):
        wrappers += [
            lambda: calibration.CalibratedClassifierCV(model, cv=2),
            lambda: multiclass.OneVsRestClassifier(model),
            lambda: ensemble.VotingClassifier([("a", model), ("b", other())], voting="soft"),
            lambda: ensemble.StackingClassifier([("a", model), ("b", other())], LogisticRegression(), cv=2),
            lambda: ensemble.BaggingClassifier(model, 2, random_state=0),
        ]
    else:
        wrappers += [
            lambda: compose.TransformedTargetRegressor(model, transformer=preprocessing.StandardScaler()),
            lambda: ensemble.VotingRegressor([("a", model), ("b", other())]),
            lambda: ensemble.StackingRegressor([("a", model), ("b", other())], Ridge(), cv=2),
            lambda: ensemble.AdaBoostRegressor(model, n_estimators=2, random_state=0),
        ]
    return random.choice(wrappers)()


def pipeline_for(random, frame, classifies):
    last = final_step(random, classifies)
    front = random.choice(
        [[], [], [], [Unchanged()], [CountsGaps()], [Reversed()], [Code(lambda data: data.copy())]]
    )
    if random.random() < 0.3:
        if type(last).__name__.startswith("CatBoost"):
            last.set_params(cat_features=[name for name in frame if frame[name].dtype.kind not in "fiub"])
        steps = [*front, *random.choice([[], [], [preprocessing.StandardScaler()], [SimpleImputer()]])]
        return make_pipeline(*steps, last) if steps else last
    used = random.sample(list(frame), random.randint(max(len(frame.columns) - 1, 1), len(frame.columns)))
    columns = [(make_pipeline(*steps_for(random, frame[name])), [name]) for name in used]
    middle = []
    if random.random() < 0.4:
        step = quick(random.choice(classes_of("transformer"))())
        middle = [random.choice([step, make_union(step, Code())])]
    fill = [SimpleImputer()] * (random.random() < 0.6)
    return make_pipeline(
        *front, compose.make_column_transformer(*columns, sparse_threshold=0), *fill, *middle, last
    )


def draw_model(random, frame):
    """A model that is fitted on the frame, the method to call, and its answers. None if few would fit."""
    ranks = (
        frame.apply(lambda column: pd.factorize(column.map(repr).astype(str))[0] % 5).sum(axis=1).to_numpy()
    )
    for _ in range(40):
        classifies = random.random() < 0.5
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = pipeline_for(random, frame, classifies)
                if random.random() < 0.35:
                    model = wrapped(random, model, functools.partial(pipeline_for, random, frame, classifies))
                model.fit(frame, ranks % random.choice([2, 3]) if classifies else ranks + 1.0)
                method = "predict_proba" if classifies and hasattr(model, "predict_proba") else "predict"
                answers, again = (np.asarray(getattr(model, method)(frame), float) for _ in range(2))
        except Exception:
            continue
        # With collinear columns the coefficients can be so large that the model's own answers are rounding noise.
        if np.abs(getattr(model[-1] if hasattr(model, "steps") else model, "coef_", 0)).max() > 1e9:
            continue
        if np.isfinite(answers).all() and np.array_equal(answers, again) and np.ptp(answers) > 0:
            return model, method, answers
    return None
