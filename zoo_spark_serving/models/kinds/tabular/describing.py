"""What an estimator takes: named columns, an array or a text."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from ....columns.frames import AsLevels, AsPlain, Dtypes
from ....columns.table import ColumnSpec, TableSpec
from ....errors import ConfigError
from ....tensors import STRING, TensorSpec
from ...base import ModelInfo, Recipe
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, Fitted
from .pipelines import chosen_steps, column_names, fitted_columns, hints_by_name, names_further_on, real_steps


def is_estimator(model: Any) -> bool:
    if callable(model) or isinstance(model, Recipe):  # Those have a meaning of their own.
        return False
    return boosters.is_booster(model) or (hasattr(model, "get_params") and hasattr(model, "fit"))


def describe_estimator(model: Any) -> tuple[ModelInfo, Dtypes]:
    names, fitted = columns_of(model)
    one_input = ModelInfo(
        input_names=("x",), required_inputs=1, column_names=tuple(names), takes_missing=True
    )
    if not names and _starts_with_code(model) and names_further_on(model):  # It was fitted on a DataFrame.
        hints = hints_by_name(chosen_steps(model))
        dtypes = {name: each.dtype for name, each in hints.items() if each.dtype}
        return replace(one_input, table=TableSpec(is_open=True)), dtypes
    if not fitted:  # It does not count its columns, as a text vectoriser does not.
        takes_text = fitted_columns(model, 1) == [TEXT]
        return replace(one_input, inputs={"x": TensorSpec(STRING)} if takes_text else None), {}
    if not names and all(_is_a_number(each) for each in fitted):
        dtype = "float32" if fitted[0].type == pa.float32() else "float64"
        return replace(one_input, inputs={"x": TensorSpec(dtype, [len(fitted)])}, float_dtype=dtype), {}
    by_name = dict(zip(names or map(str, range(len(fitted))), fitted, strict=True))
    columns = (
        ColumnSpec(name, each.type, not each.is_used, example=each.example) for name, each in by_name.items()
    )
    dtypes = {
        name: each.dtype or AsPlain() for name, each in by_name.items() if each.dtype or each.type is None
    }
    return replace(one_input, table=TableSpec(columns, by_position=not names)), dtypes


def _is_a_number(fitted: Fitted) -> bool:
    return fitted.type in (None, NUMBER.type, pa.float32()) and isinstance(fitted.dtype, AsLevels | None)


def _starts_with_code(model: Any) -> bool:
    steps = chosen_steps(model)
    return bool(steps) and not type(steps[0]).__module__.startswith("sklearn.")


def columns_of(model: Any) -> tuple[list[str], list[Fitted]]:
    """No names for a model that was fitted on an array."""
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.column_names(booster), boosters.fitted_columns(booster)
    names = column_names(model)
    count = len(names) or getattr([*real_steps(model), model][0], "n_features_in_", 0)
    try:
        fitted = fitted_columns(model, count) if count else []
    except ConfigError:
        raise
    except Exception:  # Another version of scikit-learn may keep its insides elsewhere.
        fitted = []
    return names, fitted if len(fitted) == count else [UNKNOWN] * count
