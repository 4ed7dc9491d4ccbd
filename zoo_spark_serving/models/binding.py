"""A model's inputs: reading them off its parameters or its file, and matching named tensors to them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.errors import ConfigError
from ..core.names import are_numbered, match_names, same_names
from ..core.tensors import Specs, TensorSpec, show_specs
from .base import ModelInfo


def takes_a_dict(given: Sequence[str], info: ModelInfo) -> bool:
    """Whether several tensors go into the one parameter of, say, ``forward(self, batch)``."""
    by_keyword = info.takes_other_inputs and set(info.input_names) <= set(given)
    return len(given) > 1 and len(info.input_names) == 1 and not (info.inputs or by_keyword)


def input_names_for(given: Sequence[str], info: ModelInfo) -> list[str]:
    """What the model calls the given tensors."""
    if not info.input_names or takes_a_dict(given, info):
        return list(given)
    same = same_names(given, info.input_names) if info.takes_other_inputs else {}
    if same and set(same.values()).issuperset(info.input_names[: info.required_inputs]):
        return [same.get(name, name) for name in given]
    return match_names(given, info.input_names, info.required_inputs)


def fitted_columns(model: Any) -> tuple[str, ...]:
    """The table columns that a scikit-learn estimator, or one like it, was fitted on. Takes its methods too."""
    model = model.func if isinstance(model, functools.partial) else model
    model = getattr(model, "__self__", model)
    with contextlib.suppress(NotImplementedError, AttributeError):
        model = model.get_raw_model()  # from inside MLflow's wrapper
    is_catboost = any(kind.__module__.startswith("catboost.") for kind in type(model).__mro__)
    names = getattr(model, "feature_names_" if is_catboost else "feature_names_in_", None)
    names = None if is_catboost and are_numbered(names or ()) else names
    return () if names is None else tuple(map(str, names))


def parameters_of(function: Callable[..., Any]) -> tuple[tuple[str, ...], int]:
    """The names that inputs can bind to and how many are required; none where any name would do."""
    parameters = parameters_in(function)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    return (*required, *(p.name for p in named if p.name not in required)), len(required)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_in(function))


def caller(function: Callable[..., Any], info: ModelInfo) -> Callable[[Any, Mapping[str, Any]], Any]:
    """``call(target, batch)``, which passes a batch in the way that ``function``'s parameters ask."""
    kinds = {p.kind for p in parameters_in(function)}
    keywords_only = bool(kinds) and kinds <= {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}

    def call(target: Any, batch: Mapping[str, Any]) -> Any:
        if takes_a_dict(list(batch), info):
            return target(batch)
        keywords = dict(zip(input_names_for(list(batch), info), batch.values(), strict=True))
        # Leading inputs go by position, since hooks and exported programs may know no names.
        leading = []
        for name in () if keywords_only else info.input_names or list(keywords):
            if name not in keywords or name in keyword_only:
                break
            leading.append(keywords.pop(name))
        return target(*leading, **keywords)

    keyword_only = {p.name for p in parameters_in(function) if p.kind is p.KEYWORD_ONLY}
    return call


def parameters_in(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # builtins, ufuncs and compiled methods
        return []


def info_from_batched(batched: Specs, min_batch: int = 1, max_batch: int | None = None) -> ModelInfo:
    """From the batched shapes in a model file. A fixed first axis overrides the range: we then pad and split."""
    fixed = {spec.shape[0] for spec in batched.values() if spec.shape and spec.shape[0] is not None}
    if not batched or len(fixed) > 1 or not all(spec.shape for spec in batched.values()):
        raise ConfigError(
            f"every input of a model must have the batch as its first axis, but this one takes "
            f"{show_specs(batched) or 'no tensors'}; export it again with batched inputs"
        )
    if fixed:
        min_batch = max_batch = fixed.pop()
    inputs = {name: TensorSpec(spec.dtype, spec.shape[1:]) for name, spec in batched.items()}
    floats = [spec.dtype for spec in inputs.values() if spec.dtype.startswith("float")]
    return ModelInfo(
        inputs=inputs,
        input_names=tuple(inputs),
        required_inputs=len(inputs),
        float_dtype=floats[0] if floats else None,
        is_half_precision="float16" in floats,
        min_batch=min_batch,
        max_batch=max_batch,
    )
