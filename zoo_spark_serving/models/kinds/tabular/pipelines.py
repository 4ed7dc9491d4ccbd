"""Reading off a fitted scikit-learn estimator what each of its columns held."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ....columns.frames import AsCategory, AsObjects, AsPlain
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, UNUSED, Fitted, with_values


def fitted_columns(model: Any, count: int, later: Sequence[Any] = ()) -> list[Fitted]:
    """For each of the ``count`` columns that ``model`` takes. ``later`` are the steps that get its output."""
    if model is None or isinstance(model, str):
        return [UNUSED] * count if model == "drop" else _through(later, count)
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.fitted_columns(booster)
    if not type(model).__module__.startswith("sklearn."):
        return _behind_code(model, count, later)
    if hasattr(model, "steps"):
        return _through([*(step for _, step in model.steps), *later], count)
    if hasattr(model, "transformers_"):
        return _by_column(model, count, later)
    return _of_one_step(model, count, later)


def _of_one_step(model: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    if hasattr(model, "categories_"):
        return list(map(with_values, model.categories_))
    if hasattr(model, "statistics_"):
        return _imputed(model, count, later)
    if hasattr(model, "analyzer"):
        return [TEXT] * count
    if hasattr(model, "kw_args"):  # FunctionTransformer
        return _through(later, count) if model.func is None else _behind_code(model, count, later)
    if getattr(getattr(model, "cluster_centers_", None), "dtype", None) == "float32":  # It takes no doubles.
        return [Fitted(pa.float32())] * count
    inner = _inner_models(model)
    return _merged([fitted_columns(each, count, later) for each in inner]) if inner else [NUMBER] * count


def column_names(model: Any) -> list[str]:
    """Empty for a model that was fitted on an array, or whose first step keeps no names."""
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.column_names(booster)
    if names := list(map(str, getattr(model, "feature_names_in_", ()))):
        return names
    if steps := real_steps(model):
        return column_names(steps[0])
    return column_names(model.regressor_) if hasattr(model, "regressor_") else []


def real_steps(model: Any) -> list[Any]:
    """A Pipeline's, without those that are switched off."""
    return [step for _, step in getattr(model, "steps", ()) if not isinstance(step, str | None)]


def chosen_steps(model: Any) -> list[Any]:
    """``real_steps`` of a Pipeline, or of the one that a search chose."""
    return real_steps(getattr(model, "best_estimator_", model))


def names_further_on(model: Any) -> list[str]:
    """Those that a later step of a Pipeline knows."""
    return next(filter(None, map(column_names, chosen_steps(model))), [])


def hints_by_name(later: Sequence[Any]) -> dict[str, Fitted]:
    """What later steps show of columns that users' code gets first. That code may change their types."""
    for position, step in enumerate(later):
        if names := column_names(step):
            found = fitted_columns(step, len(names), later[position + 1 :])
            return dict(zip(names, map(_as_hint, found), strict=True))
    return {}


def _behind_code(model: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    names, hints = column_names(model), hints_by_name(later)
    if hints and len(names) == count:
        return [hints.get(name, UNKNOWN) for name in names]
    is_as_wide = later and getattr(later[0], "n_features_in_", None) == count
    return list(map(_as_hint, _through(later, count))) if is_as_wide else [UNKNOWN] * count


def _as_hint(fitted: Fitted) -> Fitted:
    """The mark for missing text, and a text that the model knows. No type, so the column stays as it comes."""
    was_none = fitted.dtype in (AsObjects(None), AsPlain(None))
    return Fitted(
        None, AsPlain(None) if was_none else None, fitted.example if isinstance(fitted.example, str) else None
    )


def _is_left_open(fitted: Fitted) -> bool:
    return fitted.is_used and fitted.type is None and isinstance(fitted.dtype, AsPlain | None)


def _through(steps: Sequence[Any], count: int) -> list[Fitted]:
    return fitted_columns(steps[0], count, steps[1:]) if steps else [UNKNOWN] * count


def _by_column(transformer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    width = getattr(later[0], "n_features_in_", 0) if later else 0
    after = _through(later, width)
    views = []
    for name, step, _ in transformer.transformers_:
        positions, view = transformer._transformer_to_input_indices[name], [UNUSED] * count
        found = fitted_columns(step, len(positions)) if positions else []
        if _only_passes(step) and width:
            passed = after[transformer.output_indices_[name]]
            found = [
                each if each == NUMBER or isinstance(each.dtype, AsCategory) else _as_hint(each)
                for each in passed
            ]
        for position, fitted in zip(positions, found, strict=True):
            view[position] = fitted
        views.append(view)
    return _merged(views)


def _only_passes(step: Any) -> bool:
    return step == "passthrough" if isinstance(step, str) else getattr(step, "func", True) is None


def _imputed(imputer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    keeps_columns = bool(later) and getattr(later[0], "n_features_in_", None) == count
    after = _through(later, count) if keeps_columns else [UNKNOWN] * count
    if imputer.statistics_.dtype != object:  # It keeps integers as they are, and users' code may tell.
        return [UNKNOWN if keeps_columns and _is_left_open(each) else NUMBER for each in after]
    # A constant says nothing of the values that were there.
    own = [
        UNKNOWN if imputer.strategy == "constant" else with_values([value]) for value in imputer.statistics_
    ]
    # An imputer that looks for NaN lets None through to the encoder.
    were_none = [imputer.missing_values is None or each.dtype == AsObjects(None) for each in after]
    return [
        replace(mine if theirs.type is None else theirs, dtype=AsObjects(None) if was_none else AsObjects())
        for mine, theirs, was_none in zip(own, after, were_none, strict=True)
    ]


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
        if known and agree and known[0].type != NUMBER.type:
            merged.append(known[0])
        elif any(map(_is_left_open, used)) or not agree:  # Users' code may tell 10 from 10.0.
            merged.append(_as_hint(known[0]) if known else UNKNOWN)
        else:
            merged.append(known[0] if known else UNUSED)
    return merged
