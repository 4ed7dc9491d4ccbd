"""Reading off a fitted scikit-learn estimator what each of its columns held."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....columns.frames import AsObjects
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, UNUSED, Fitted, with_values


def fitted_columns(model: Any, count: int, later: Sequence[Any] = ()) -> list[Fitted]:
    """For each of the ``count`` columns that ``model`` takes. ``later`` are the steps that get its output."""
    if model is None or isinstance(model, str):
        return [UNUSED] * count if model == "drop" else _through(later, count)
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.fitted_columns(booster)
    if not type(model).__module__.startswith("sklearn."):
        return [UNKNOWN] * count
    if hasattr(model, "steps"):
        return _through([*(step for _, step in model.steps), *later], count)
    if hasattr(model, "transformers_"):
        return _by_column(model, count, later)
    if hasattr(model, "categories_"):
        return list(map(with_values, model.categories_))
    if hasattr(model, "statistics_"):
        return _imputed(model, count, later)
    if hasattr(model, "analyzer"):
        return [TEXT] * count
    if hasattr(model, "func"):  # FunctionTransformer
        return _through(later, count) if model.func is None else [UNKNOWN] * count
    inner = _inner_models(model)
    return _merged([fitted_columns(each, count, later) for each in inner]) if inner else [NUMBER] * count


def _through(steps: Sequence[Any], count: int) -> list[Fitted]:
    return fitted_columns(steps[0], count, steps[1:]) if steps else [UNKNOWN] * count


def _by_column(transformer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    # A column that only passes through is a number if the next step takes nothing else.
    width = getattr(later[0], "n_features_in_", 0) if later else 0
    needs_numbers = width and all(each == NUMBER for each in _through(later, width))
    views = []
    for name, step, _ in transformer.transformers_:
        positions, view = transformer._transformer_to_input_indices[name], [UNUSED] * count
        found = fitted_columns(step, len(positions)) if positions else []
        for position, fitted in zip(positions, found, strict=True):
            view[position] = NUMBER if needs_numbers and _only_passes(step) else fitted
        views.append(view)
    return _merged(views)


def _only_passes(step: Any) -> bool:
    return step == "passthrough" if isinstance(step, str) else getattr(step, "func", True) is None


def _imputed(imputer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    if imputer.statistics_.dtype != object:
        return [NUMBER] * count
    keeps_columns = bool(later) and getattr(later[0], "n_features_in_", None) == count
    after = _through(later, count) if keeps_columns else [UNKNOWN] * count
    # A constant says nothing of the values that were there.
    own = [
        UNKNOWN if imputer.strategy == "constant" else with_values([value]) for value in imputer.statistics_
    ]
    marks = AsObjects(None) if imputer.missing_values is None else AsObjects()
    return [replace(each, dtype=marks) for each in _merged([own, after])]


def _inner_models(model: Any) -> list[Any]:
    """Those of a search, a union or another wrapper that get its columns as they are."""
    if hasattr(model, "transformer_list"):
        return [step for _, step in model.transformer_list]
    if hasattr(model, "calibrated_classifiers_"):
        return [model.calibrated_classifiers_[0].estimator]
    for name in ("_preprocessor", "best_estimator_", "regressor_", "estimators_", "estimator_", "estimator"):
        found = vars(model).get(name)
        parts = found[:8] if isinstance(found, list) else [found]
        if same := [
            p for p in parts if getattr(p, "n_features_in_", 0) == getattr(model, "n_features_in_", None)
        ]:
            return same
    return []


def _merged(views: Sequence[Sequence[Fitted]]) -> list[Fitted]:
    """Where several parts use a column: the first that knows its type, unless another part disagrees."""
    merged = []
    for opinions in zip(*views, strict=True):
        used = [each for each in opinions if each.is_used]
        known = sorted(
            (each for each in used if each != UNKNOWN), key=lambda each: (each.type is None, not each.dtype)
        )
        agree = len({each.type for each in known} - {None}) < 2
        merged.append(known[0] if known and agree else UNKNOWN if used else UNUSED)
    return merged
