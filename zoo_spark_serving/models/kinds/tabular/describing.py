"""What an estimator takes: named columns, an array, a text, or whichever of those it is given."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ....core.columns.table import TableSpec
from ....core.errors import ConfigError, ScoringError
from ....core.tensors import STRING, TensorSpec
from ...base import ModelInfo
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, Fitted
from .pipelines import (
    column_count,
    column_names,
    fitted_columns,
    hints_by_name,
    holds_code,
    is_a_subclass,
    parts_of,
)

_INTEGERS = ("int8", "int16", "int32", "int64", "bool")


def describe_estimator(model: Any) -> ModelInfo:
    names, fitted = columns_of(model)
    info = ModelInfo(
        input_names=("x",), required_inputs=1, column_names=tuple(names), takes_missing=True,
        kept_dtypes=("float32", *_INTEGERS * holds_code(model)),
    )  # fmt: skip
    if not fitted and _fitted_columns(model, 1) == [TEXT]:
        return replace(info, inputs={"x": TensorSpec(STRING)})
    if not fitted:
        hints = (each.as_column(name) for name, each in _hints(model).items())
        later = TableSpec(hints, is_open=not is_a_subclass(model))
        return replace(info, table=TableSpec(is_open=True), later_columns=later)
    if not names and all(each.type in (None, NUMBER.type) and each.texts == () for each in fitted):
        return replace(
            info, inputs={"x": TensorSpec("float64", [len(fitted)])}, float_dtype="float64",
            may_skip_zeros=_may_skip_zeros(model),
        )  # fmt: skip
    columns = map(Fitted.as_column, fitted, names or map(str, range(len(fitted))))
    return replace(info, table=TableSpec(columns, by_position=not names))


def _may_skip_zeros(model: Any) -> bool:
    parts = list(parts_of(model))
    inside_a_class = {
        id(part)
        for each in parts
        if boosters.is_of(each, "xgboost", "XGBModel")
        for part in vars(each).values()
    }
    return any(boosters.may_skip_zeros(part) for part in parts if id(part) not in inside_a_class)


def categories_of(model: Any) -> dict[str, pa.Array]:
    """For the columns that go to boosted trees as a pandas category."""
    pairs = zip(*columns_of(model), strict=False)
    return {name: each.categories for name, each in pairs if each.categories is not None}


def columns_of(model: Any) -> tuple[list[str], list[Fitted]]:
    """No names for a model that was fitted on an array, and nothing for one that does not count its columns."""
    names = column_names(model)
    count = len(names) or column_count(model)
    return names, _fitted_columns(model, count) if count else []


def _fitted_columns(model: Any, count: int) -> list[Fitted]:
    try:
        fitted = fitted_columns(model, count)
    except ConfigError:
        raise
    except Exception:  # Another version of scikit-learn may keep its insides elsewhere.
        fitted = []
    return fitted if len(fitted) == count else [UNKNOWN] * count


def _hints(model: Any) -> dict[str, Fitted]:
    with contextlib.suppress(ScoringError, AttributeError, ValueError, LookupError):
        return hints_by_name(model)
    return {}
