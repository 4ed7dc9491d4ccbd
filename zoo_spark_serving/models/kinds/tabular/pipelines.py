"""Reading off a fitted estimator what it proves about its columns.

A column is followed only through scikit-learn's own containers, up to the first step that uses it. Nothing is known
of a column that any other code gets first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...base import Recipe
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, UNUSED, Fitted, with_values

LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")


def is_estimator(model: Any) -> bool:
    if callable(model) or isinstance(model, Recipe):  # Those have a meaning of their own.
        return False
    return boosters.is_booster(model) or (hasattr(model, "get_params") and hasattr(model, "fit"))


def library_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def parts_of(model: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The model and every estimator inside it, in the order in which it holds them."""
    seen = set() if seen is None else seen
    if isinstance(model, list | tuple):
        for part in () if len(model) > 8 and isinstance(model[0], str | int | float) else model:
            yield from parts_of(part, seen)
    elif id(model) not in seen and (library_of(model) in LIBRARIES or is_estimator(model)):
        seen.add(id(model))
        yield model
        for part in list(getattr(model, "__dict__", {}).values()):
            yield from parts_of(part, seen)


def is_code(step: Any) -> bool:
    """Whether it is more than one of the libraries' own steps, and so may do anything with a column."""
    return library_of(step) not in LIBRARIES or (hasattr(step, "kw_args") and step.func is not None)


def holds_code(model: Any) -> bool:
    return any(map(is_code, parts_of(model)))


def column_names(model: Any) -> list[str]:
    """Empty for a model that was fitted on an array, or whose first step keeps no names."""
    first = [*real_steps(model), model][0]
    if is_a_subclass(model):
        return []
    if names := own_names(model):
        return names
    inner = [first] if first is not model else _inner_models(model)
    return column_names(inner[0]) if inner else []


def own_names(step: Any) -> list[str]:
    if (booster := boosters.booster_of(step)) is not None:
        return boosters.column_names(booster)
    return list(map(str, getattr(step, "feature_names_in_", ())))


def is_a_subclass(model: Any) -> bool:
    """Its first step has a ``fit`` of its own, which may make other columns before the library records their names."""
    step = [*real_steps(model), model][0]
    homes = [kind.__module__ for kind in type(step).__mro__ if "fit" in vars(kind)]
    in_a_library = [home.partition(".")[0] in LIBRARIES for home in homes]
    return any(in_a_library) and not in_a_library[0]


def column_count(model: Any) -> int:
    """0 where the model does not count its columns, or may have counted others than it was given."""
    first = [*real_steps(model), model][0]
    if library_of(first) not in LIBRARIES:
        return 0
    if (booster := boosters.booster_of(first)) is not None:
        return len(boosters.fitted_columns(booster))
    return int(getattr(first, "n_features_in_", 0))


def real_steps(model: Any) -> list[Any]:
    """A Pipeline's, without those that are switched off."""
    return [step for _, step in getattr(model, "steps", ()) if not isinstance(step, str | None)]


def hints_by_name(model: Any) -> dict[str, Fitted]:
    """What the first step with names knows of them. Users' code comes before it, so these are no proof."""
    for part in parts_of(model):
        steps = real_steps(part) or [part]
        for position, step in enumerate(steps):
            names = own_names(step) if boosters.is_fitted(step) else []
            if names and not (is_code(step) and position + 1 < len(steps)):
                found = fitted_columns(step, len(names), steps[position + 1 :])
                return {name: each.as_hint() for name, each in zip(names, found, strict=True)}
    return {}


def fitted_columns(model: Any, count: int, later: Sequence[Any] = ()) -> list[Fitted]:
    """For each of the ``count`` columns that ``model`` takes. ``later`` are the steps that get its output."""
    if model is None or isinstance(model, str):
        return [UNUSED] * count if model == "drop" else _through(later, count)
    if is_code(model):
        return _behind_code(model, count, later)
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.fitted_columns(booster)
    if hasattr(model, "steps"):
        return _through([*(step for _, step in model.steps), *later], count)
    if hasattr(model, "transformers_"):
        return _by_column(model, count, later)
    return _of_one_step(model, count, later)


def _of_one_step(model: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    if hasattr(model, "categories_"):
        return list(map(with_values, model.categories_))
    if hasattr(model, "statistics_") and model.statistics_.dtype == object:
        return _imputed(model, count, later)
    if hasattr(model, "analyzer"):
        return [TEXT] * count
    if _only_passes(model):
        return _through(later, count)
    if inner := _inner_models(model):
        return _merged([fitted_columns(each, count, later) for each in inner])
    # Some steps hand integers on as they are, and code that comes later could tell them from floats.
    return [UNKNOWN if holds_code([model, *later]) else NUMBER] * count


def _behind_code(model: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    if boosters.booster_of(model) is not None:  # It is a subclass, which most likely hands its columns on.
        found = boosters.fitted_columns(boosters.booster_of(model))
        return [each.as_hint() for each in found] if len(found) == count else [UNKNOWN] * count
    names, hints = own_names(model), next(filter(None, map(hints_by_name, later)), {})
    if hints and len(names) == count:
        return [hints.get(name, UNKNOWN) for name in names]
    is_as_wide = later and getattr(later[0], "n_features_in_", None) == count
    return [each.as_hint() for each in _through(later, count)] if is_as_wide else [UNKNOWN] * count


def _through(steps: Sequence[Any], count: int) -> list[Fitted]:
    return fitted_columns(steps[0], count, steps[1:]) if steps else [UNKNOWN] * count


def _by_column(transformer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    width = getattr(later[0], "n_features_in_", 0) if later else 0
    after, views = _through(later, width), []
    for name, step, _ in transformer.transformers_:
        positions, view = transformer._transformer_to_input_indices[name], [UNUSED] * count
        found = fitted_columns(step, len(positions)) if positions else []
        if _only_passes(step) and width:
            found = after[transformer.output_indices_[name]]
            found = [
                each if each == NUMBER or each.categories is not None else each.as_hint() for each in found
            ]
        elif holds_code(later):
            found = [UNKNOWN if each == NUMBER else each for each in found]
        for position, fitted in zip(positions, found, strict=True):
            view[position] = fitted
        views.append(view)
    return _merged(views)


def _only_passes(step: Any) -> bool:
    return step == "passthrough" if isinstance(step, str) else hasattr(step, "kw_args") and step.func is None


def _imputed(imputer: Any, count: int, later: Sequence[Any]) -> list[Fitted]:
    """An imputer of objects hands them on as they are, so the next step may know more."""
    keeps_columns = bool(later) and getattr(later[0], "n_features_in_", None) == count
    after = _through(later, count) if keeps_columns else [UNKNOWN] * count
    if imputer.strategy == "constant":  # A constant says nothing of the values that were there.
        return after
    own = [with_values([value]) for value in imputer.statistics_]
    pairs = zip(own, after, strict=True)
    return [mine if theirs.type is None and mine.type == TEXT.type else theirs for mine, theirs in pairs]


def _inner_models(model: Any) -> list[Any]:
    """Those of a search, a union or another wrapper of the library's that get its columns as they are."""
    if library_of(model) not in LIBRARIES:
        return []
    if hasattr(model, "transformer_list"):
        return [step for _, step in model.transformer_list]
    if hasattr(model, "calibrated_classifiers_"):
        return [model.calibrated_classifiers_[0].estimator]
    for name in ("_preprocessor", "best_estimator_", "regressor_", "estimators_", "estimator_", "estimator"):
        found = vars(model).get(name)
        parts = [part for part in (found[:8] if isinstance(found, list) else [found]) if is_estimator(part)]
        count = getattr(model, "n_features_in_", None)
        if same := [
            p for p in parts if boosters.is_fitted(p) and getattr(p, "n_features_in_", None) == count
        ]:
            return same
    return []


def _merged(views: Sequence[Sequence[Fitted]]) -> list[Fitted]:
    """Where several parts use a column, its type is known only if none of them reads it in a way of its own."""
    merged = []
    for opinions in zip(*views, strict=True):
        used = sorted(
            (each for each in opinions if each.is_used),
            key=lambda each: (each.categories is None, each.example is None, each.type is None),
        )
        types = {each.type for each in used}
        agree = len(types) == 1 or (types - {None} == {TEXT.type} and used[0].type is not None)
        merged.append(UNUSED if not used else used[0] if agree else used[0].as_hint())
    return merged
