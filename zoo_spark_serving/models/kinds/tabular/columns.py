"""Working out which columns an estimator was fitted on, and their types, from its fitted attributes.

Each column is followed through scikit-learn's own containers, such as Pipeline and ColumnTransformer, to the first
step that uses it. An encoder shows its categories, a vectoriser shows that it takes text, and most other steps take
numbers. A user's code may change a column in any way, so what a step behind such code has seen is only a hint.
"""

from __future__ import annotations

import contextlib
import datetime
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.columns import table
from ....core.columns.reading import is_valid
from ....core.columns.table import MISSING_IN_CSV, ColumnSpec
from ....core.errors import ConfigError
from ....core.tracebacks import warn
from .frameworks import FRAMEWORKS, booster_of, is_estimator, is_fitted, is_of, package_of, parts_of

_TYPES = {str: pa.string(), bool: pa.bool_(), datetime.date: pa.date32()}
_CATEGORY_ADVICE = (
    'Pass zs.Model(function, takes="table"), with a function that gives those columns the CategoricalDtype that '
    "they were fitted with, and calls the model"
)


@dataclass(frozen=True)
class FittedColumn:
    """What a fitted model shows about one of its columns."""

    type: pa.DataType | None = None
    """None if the model does not show it."""
    example: Any = None
    texts: tuple[str, ...] = ()
    """The categories, such as "NA", that a CSV reader would take for a missing value."""
    categories: pa.Array | None = field(default=None, compare=False)
    """The stored categories, if the column goes to boosted trees as a pandas category."""
    is_used: bool = True
    encoded: pa.Array | None = field(default=None, compare=False)
    """All the values that an encoder or boosted trees know in this column."""

    def as_column(self, name: str) -> ColumnSpec:
        return ColumnSpec(name, self.type, not self.is_used, example=self.example, texts=self.texts)

    def as_hint(self) -> FittedColumn:
        """Drops the type, for a column that a user's code gets first and may convert."""
        return FittedColumn(None, self.example if isinstance(self.example, str) else None, self.texts)


UNKNOWN, UNUSED = FittedColumn(), FittedColumn(is_used=False)
NUMBER, TEXT = FittedColumn(table.NUMBER), FittedColumn(pa.string())


def columns_of(model: Any) -> tuple[list[str], list[FittedColumn]]:
    """Returns the names of the model's columns, and what the model shows about each column.

    A model that was fitted on an array has no names. If it does not even count its columns, both lists are empty.
    """
    names = _column_names(model)
    count = len(names) or _column_count(model)
    return names, fitted_columns(model, count) if count else []


def fitted_columns(model: Any, count: int) -> list[FittedColumn]:
    """What the model shows about each of its columns, if it has ``count`` of them."""
    try:
        fitted = _follow([model], count)
    except ConfigError:
        raise
    except Exception:  # This reads private attributes, which another version of scikit-learn may not have.
        fitted = []
    return fitted if len(fitted) == count else [UNKNOWN] * count


def categories_of(model: Any) -> dict[str, pa.Array]:
    """The stored categories of each column that goes to boosted trees as a pandas category."""
    pairs = zip(*columns_of(model), strict=False)
    return {name: each.categories for name, each in pairs if each.categories is not None}


def encoded_values(model: Any) -> dict[str, pa.Array]:
    """The values that the model knows in each column of categories. A column without a name goes by its number."""
    names, fitted = columns_of(model)
    pairs = zip(names or map(str, range(len(fitted))), fitted, strict=True)
    return {name: each.encoded for name, each in pairs if each.encoded is not None}


def has_text_or_date_columns(model: Any) -> bool:
    """Whether the model has named columns, of which some hold anything but plain numbers."""
    with contextlib.suppress(Exception):  # The model may be a user's class, or not fitted.
        names, fitted = columns_of(model)
        return bool(names) and any(
            each.type not in (None, NUMBER.type) or isinstance(each.example, str) for each in fitted
        )
    return False


def hints_by_name(model: Any) -> dict[str, FittedColumn]:
    """For a model whose first step records no names: the columns of the first later step that does."""
    for part in parts_of(model):
        steps = _active_steps(part) or [part]
        for position, step in enumerate(steps):
            names = _recorded_names(step) if is_fitted(step) else []
            if names and not (_is_user_code(step) and position + 1 < len(steps)):
                found = _follow(steps[position:], len(names))
                return {name: each.as_hint() for name, each in zip(names, found, strict=True)}
    return {}


def holds_user_code(model: Any) -> bool:
    return any(map(_is_user_code, parts_of(model)))


def overrides_fit(model: Any) -> bool:
    """Whether the first step is a user's subclass with its own ``fit``, which may record names of derived columns."""
    classes = [each for each in type(_first_step(model)).__mro__ if "fit" in vars(each)]
    in_a_framework = [each.__module__.partition(".")[0] in FRAMEWORKS for each in classes]
    return any(in_a_framework) and not in_a_framework[0]


def _is_user_code(step: Any) -> bool:
    """Whether the step is of a user's class, or is a FunctionTransformer (known by ``kw_args``) with a function."""
    return package_of(step) not in FRAMEWORKS or (hasattr(step, "kw_args") and step.func is not None)


def _is_passthrough(step: Any) -> bool:
    return step == "passthrough" if isinstance(step, str) else hasattr(step, "kw_args") and step.func is None


def _active_steps(model: Any) -> list[Any]:
    """A Pipeline's steps, without those that are None or "passthrough". Any other model has none."""
    return [step for _, step in getattr(model, "steps", ()) if not isinstance(step, str | None)]


def _first_step(model: Any) -> Any:
    return next(iter(_active_steps(model)), model)


def _column_names(model: Any) -> list[str]:
    if overrides_fit(model):
        return []
    if names := _recorded_names(model):
        return names
    inner = _active_steps(model) or _inner_models(model)
    return _column_names(inner[0]) if inner else []


def _recorded_names(step: Any) -> list[str]:
    """The names that this step itself has stored. CatBoost and LightGBM make up names for an array's columns."""
    if (booster := booster_of(step)) is None:
        return list(map(str, getattr(step, "feature_names_in_", ())))
    if is_of(booster, "xgboost", "Booster"):
        return list(booster.feature_names or ())
    is_catboost = is_of(booster, "catboost", "CatBoost")
    names, prefix = (booster.feature_names_, "") if is_catboost else (booster.feature_name(), "Column_")
    return [] if names == [f"{prefix}{position}" for position in range(len(names))] else list(names)


def _column_count(model: Any) -> int:
    """Returns the number of columns that the model takes, or 0 if that is unknown.

    It is unknown if the first step is of a user's class, which may have counted other columns than it was given.
    """
    if package_of(first := _first_step(model)) not in FRAMEWORKS:
        return 0
    if (booster := booster_of(first)) is not None:
        return len(_booster_columns(booster))
    return int(getattr(first, "n_features_in_", 0))


def _follow(steps: Sequence[Any], count: int) -> list[FittedColumn]:
    """Follows ``count`` columns into the first of these steps, each of which feeds the next."""
    if not steps:
        return [UNKNOWN] * count
    step, *later = steps
    if step is None or isinstance(step, str):
        return [UNUSED] * count if step == "drop" else _follow(later, count)
    if _is_user_code(step):
        return _behind_user_code(step, later, count)
    if (booster := booster_of(step)) is not None:
        return _booster_columns(booster)
    if hasattr(step, "steps"):  # a Pipeline
        return _follow([*(each for _, each in step.steps), *later], count)
    if hasattr(step, "transformers_"):
        return _column_transformer_columns(step, later, count)
    return _simple_step_columns(step, later, count)


def _simple_step_columns(step: Any, later: Sequence[Any], count: int) -> list[FittedColumn]:
    if hasattr(step, "categories_"):  # an encoder
        return list(map(_encoded_column, step.categories_))
    if hasattr(step, "statistics_") and step.statistics_.dtype == object:
        return _imputer_columns(step, later, count)
    if hasattr(step, "analyzer"):  # a text vectoriser
        return [TEXT] * count
    if _is_passthrough(step):
        return _follow(later, count)
    if inner := _inner_models(step):
        return _merged([_follow([each, *later], count) for each in inner])
    # Some steps hand integers on as they are, and a user's code that comes later could tell them from floats.
    return [UNKNOWN if holds_user_code([step, *later]) else NUMBER] * count


def _behind_user_code(step: Any, later: Sequence[Any], count: int) -> list[FittedColumn]:
    if (booster := booster_of(step)) is not None:  # A booster's subclass most likely hands its columns on.
        found = _booster_columns(booster)
        return [each.as_hint() for each in found] if len(found) == count else [UNKNOWN] * count
    names, hints = _recorded_names(step), next(filter(None, map(hints_by_name, later)), {})
    if hints and len(names) == count:
        return [hints.get(name, UNKNOWN) for name in names]
    return [each.as_hint() for each in _follow_if_as_wide(later, count)]


def _follow_if_as_wide(steps: Sequence[Any], count: int) -> list[FittedColumn]:
    """Like ``_follow``, but only if the first step takes ``count`` columns. Otherwise positions do not carry over."""
    is_as_wide = steps and getattr(steps[0], "n_features_in_", None) == count
    return _follow(steps if is_as_wide else (), count)


def _imputer_columns(imputer: Any, later: Sequence[Any], count: int) -> list[FittedColumn]:
    """Returns the columns of an imputer that was fitted on Python objects, and so hands values on as they are.

    The later steps therefore show the columns. Where they show no type, a string fill value means a text column.
    """
    after = _follow_if_as_wide(later, count)
    if imputer.strategy == "constant":  # A constant says nothing about the values that the column held.
        return after
    pairs = zip((_column_with_values([value]) for value in imputer.statistics_), after, strict=True)
    return [own if known.type is None and own.type == TEXT.type else known for own, known in pairs]


def _column_transformer_columns(transformer: Any, later: Sequence[Any], count: int) -> list[FittedColumn]:
    width = getattr(later[0], "n_features_in_", 0) if later else 0
    outputs, branches = _follow(later, width), []
    for name, step, _ in transformer.transformers_:
        positions, branch = transformer._transformer_to_input_indices[name], [UNUSED] * count
        found = _follow([step], len(positions)) if positions else []
        if _is_passthrough(step) and width:
            found = [
                each if each == NUMBER or each.categories is not None else each.as_hint()
                for each in outputs[transformer.output_indices_[name]]
            ]
        elif holds_user_code(later):
            found = [UNKNOWN if each == NUMBER else each for each in found]
        for position, column in zip(positions, found, strict=True):
            branch[position] = column
        branches.append(branch)
    return _merged(branches)


def _inner_models(model: Any) -> list[Any]:
    """The estimators inside a search, a union or another of the frameworks' wrappers that get its columns whole."""
    if package_of(model) not in FRAMEWORKS:
        return []
    if hasattr(model, "transformer_list"):
        return [step for _, step in model.transformer_list]
    if hasattr(model, "calibrated_classifiers_"):
        return [model.calibrated_classifiers_[0].estimator]
    count = getattr(model, "n_features_in_", None)
    for name in ("_preprocessor", "best_estimator_", "regressor_", "estimators_", "estimator_", "estimator"):
        found = vars(model).get(name)
        parts = filter(
            is_estimator, found[:8] if isinstance(found, list) else [found]
        )  # A forest has hundreds.
        if same := [
            each for each in parts if is_fitted(each) and getattr(each, "n_features_in_", None) == count
        ]:
            return same
    return []


def _merged(branches: Sequence[Sequence[FittedColumn]]) -> list[FittedColumn]:
    """Combines what several branches that get the same columns show about each column.

    A column keeps its type if the branches that use it agree, or if some say text and the others show no type.
    """
    merged = []
    for uses in zip(*branches, strict=True):
        used = [each for each in uses if each.is_used] or [UNUSED]
        best = min(used, key=lambda each: (each.categories is None, each.example is None, each.type is None))
        types = {each.type for each in used}
        best = replace(best, encoded=next((each.encoded for each in used if each.encoded is not None), None))
        agree = len(types) == 1 or (types - {None} == {TEXT.type} and best.type is not None)
        merged.append(best if agree else best.as_hint())
    return merged


def _column_with_values(values: Sequence[Any]) -> FittedColumn:
    """A column in which an encoder or an imputer saw these values."""
    import pandas as pd

    if getattr(values, "dtype", np.dtype(object)).kind == "M":
        return FittedColumn(pa.timestamp("us"), np.datetime64(values[0], "us").item())
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    present = [value for value in values if isinstance(value, str) or pd.isna(value) is not True]
    types, example = set(map(type, present)), next(iter(present), None)
    if len(types) == 1 and type(example) in _TYPES:
        return FittedColumn(
            _TYPES[type(example)], example, tuple(sorted(MISSING_IN_CSV.intersection(present)))
        )
    if not types or not types <= {int, float}:
        return UNKNOWN
    are_ids = types == {int} and max(map(abs, present)) > 2**53  # A float would round them.
    return FittedColumn(pa.int64() if are_ids else table.NUMBER, example)


def _encoded_column(categories: Any) -> FittedColumn:
    column = _column_with_values(categories)
    if column.type is None or pa.types.is_temporal(column.type):
        return column
    with contextlib.suppress(*table.NOT_FOR_ARROW):
        return replace(column, encoded=table.column_of(categories.tolist()).drop_null())
    return column


def _category_column(categories: pa.Array) -> FittedColumn:
    column = _column_with_values(categories.to_pylist())
    type = pa.int64() if pa.types.is_integer(categories.type) else column.type
    return replace(column, type=type, categories=categories, encoded=categories)


def _booster_columns(booster: Any) -> list[FittedColumn]:
    if is_of(booster, "catboost", "CatBoost"):
        return _catboost_columns(booster)
    return _xgboost_columns(booster) if is_of(booster, "xgboost", "Booster") else _lightgbm_columns(booster)


def _catboost_columns(model: Any) -> list[FittedColumn]:
    """A category column gets no type, since CatBoost takes texts or integers and does not record which it saw."""
    special = dict.fromkeys(model.get_embedding_feature_indices(), UNKNOWN)
    for position in (*model.get_cat_feature_indices(), *model.get_text_feature_indices()):
        special[position] = FittedColumn(example="a")
    return [special.get(position, NUMBER) for position in range(len(model.feature_names_))]


def _xgboost_columns(booster: Any) -> list[FittedColumn]:
    types = booster.feature_types or ["float"] * booster.num_features()
    if "c" not in types or not booster.feature_names:  # A model fitted on an array takes categories as codes.
        return [NUMBER] * len(types)
    stored = booster.get_categories(export_to_arrow=True) if hasattr(booster, "get_categories") else None
    if stored is None or stored.empty():
        names = [name for name, type in zip(booster.feature_names, types, strict=True) if type == "c"]
        raise ConfigError(
            f"the model has the category columns {names}, but XGBoost stores categories only since 3.1, and "
            f"guessed codes would give wrong answers. {_CATEGORY_ADVICE}"
        )
    for name, values in (columns := stored.to_arrow()):
        if values is not None and pa.types.is_string(values.type):
            _check_xgboost_categories(name, values.view(pa.binary()).to_pylist())
    return [NUMBER if values is None else _category_column(values) for _, values in columns]


def _check_xgboost_categories(name: str, categories: list[bytes]) -> None:
    """Refuses categories that XGBoost has damaged, or only warns if the damage is limited to the last one.

    XGBoost 3.2 stores a category's length in characters and reads it as bytes. So an "ö" shifts all later categories.
    """
    if all(map(bytes.isascii, categories)) or _xgboost_stores_unicode():
        return
    told = f"XGBoost has stored the categories of {name!r} damaged, as it does with those that are not ASCII"
    if not (all(map(bytes.isascii, categories[:-1])) and is_valid(pa.array(categories).view(pa.string()))):
        raise ConfigError(f"{told}. {_CATEGORY_ADVICE}")
    warn(f"{told}, so rows with the last one will fail. {_CATEGORY_ADVICE}")


def _xgboost_stores_unicode() -> bool:
    import pandas as pd

    frame = pd.DataFrame({"c": pd.Categorical(["öl"])})
    matrix = sys.modules["xgboost"].DMatrix(frame, enable_categorical=True)
    ((_, stored),) = matrix.get_categories(export_to_arrow=True).to_arrow()
    return stored.view(pa.binary()).to_pylist() == ["öl".encode()]


def _lightgbm_columns(booster: Any) -> list[FittedColumn]:
    """Returns the columns of a LightGBM booster, with the categories of each category column.

    LightGBM stores a list of categories for each category column, but not which column each list belongs to.
    The lists are matched with the columns that it treats as categorical. If that match is in doubt, no column is known.
    """
    count, categories = booster.num_feature(), booster.pandas_categorical or []
    text = booster.model_to_string(num_iteration=1)
    listed = re.search(r"^\[categorical_feature: ([\d,]*)\]", text, re.MULTILINE)
    positions = sorted(map(int, filter(None, listed[1].split(",")))) if listed else []
    ranges = re.search(r"^feature_infos=(.*)", text, re.MULTILINE)[1].split()  # type: ignore[index]
    placed = dict(zip(positions, categories, strict=False))
    if (categories and len(positions) != len(categories)) or any(
        _may_belong_elsewhere(values, ranges[at], ranges) for at, values in placed.items()
    ):
        return [UNKNOWN] * count
    return [_category_column(pa.array(placed[at])) if at in placed else NUMBER for at in range(count)]


def _may_belong_elsewhere(categories: list[Any], own_range: str, ranges: list[str]) -> bool:
    """Whether this list of categories may belong to another column than the one whose range is ``own_range``.

    ``categorical_feature=`` may have named one column, while LightGBM took the real category codes for numbers.
    The signs are that this column saw codes beyond the list, or that a numeric column's range fits the codes exactly.
    """
    if any(int(code) >= len(categories) for code in re.findall(r"\d+", own_range)):
        return True
    is_text = isinstance(next(iter(categories), ""), str)
    are_codes = categories == list(range(len(categories)))
    return not is_text and not are_codes and f"[0:{len(categories) - 1}]" in ranges
