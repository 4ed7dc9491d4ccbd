"""What goes into a call of a model, and what comes out of it.

The first half reads a model's inputs off its parameters or its file, and passes named tensors to them. The second half
walks through an output, which is one batch of values, or a dict or tuple of outputs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import ConfigError
from ..core.names import are_numbered, match_names, same_names
from ..core.tensors import SparseTensor, Specs, Tensors, TensorSpec, show_specs
from .base import ModelInfo


def parameters_in(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Many builtins, ufuncs and compiled methods have no signature.
        return []


def parameters_of(function: Callable[..., Any]) -> tuple[tuple[str, ...], int]:
    """Returns the names that inputs can bind to, with the required ones first, and the number of required ones.

    A function that has only ``*args`` or ``**kwargs``, or no signature that Python can read, gives no names.
    """
    parameters = parameters_in(function)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    return (*required, *(p.name for p in named if p.name not in required)), len(required)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_in(function))


def fitted_columns(model: Any) -> tuple[str, ...]:
    """Returns the columns that a scikit-learn estimator, or one like it, was fitted on. ``model`` may be its method."""
    model = model.func if isinstance(model, functools.partial) else model
    model = getattr(model, "__self__", model)
    with contextlib.suppress(NotImplementedError, AttributeError):
        model = model.get_raw_model()  # This unwraps an MLflow model.
    is_catboost = any(kind.__module__.startswith("catboost.") for kind in type(model).__mro__)
    names = getattr(model, "feature_names_" if is_catboost else "feature_names_in_", None)
    names = None if is_catboost and are_numbered(names or ()) else names
    return () if names is None else tuple(map(str, names))


def info_from_batched(batched: Specs, min_batch: int = 1, max_batch: int | None = None) -> ModelInfo:
    """Describes a model from the specs in its file, which include the batch axis.

    If that axis has a fixed size, it replaces ``min_batch`` and ``max_batch``, so that batches are padded and split
    to fit.
    """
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


def takes_a_dict(given: Sequence[str], info: ModelInfo) -> bool:
    """Whether several tensors go as one dict into the model's only parameter, as in ``forward(self, batch)``."""
    by_keyword = info.takes_other_inputs and set(info.input_names) <= set(given)
    return len(given) > 1 and len(info.input_names) == 1 and not (info.inputs or by_keyword)


def input_names_for(given: Sequence[str], info: ModelInfo) -> list[str]:
    """Returns the model's own name for each of the given tensors."""
    if not info.input_names or takes_a_dict(given, info):
        return list(given)
    same = same_names(given, info.input_names) if info.takes_other_inputs else {}
    if same and set(same.values()).issuperset(info.input_names[: info.required_inputs]):
        return [same.get(name, name) for name in given]
    return match_names(given, info.input_names, info.required_inputs)


def dense_inputs(batch: Tensors, info: ModelInfo) -> dict[str, np.ndarray]:
    """The batch as dense arrays under the model's own names, as a runtime such as ONNX Runtime takes it."""
    pairs = zip(match_names(list(batch), info.input_names), batch.values(), strict=True)
    return {name: tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor for name, tensor in pairs}


def caller(function: Callable[..., Any], info: ModelInfo) -> Callable[[Any, Mapping[str, Any]], Any]:
    """Returns ``call(target, batch)``, which passes a batch to ``target`` as ``function``'s parameters ask."""
    parameters = parameters_in(function)
    by_keyword = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)}
    keywords_only = bool(parameters) and len(by_keyword) == len(parameters)

    def call(target: Any, batch: Mapping[str, Any]) -> Any:
        if takes_a_dict(list(batch), info):
            return target(batch)
        keywords = dict(zip(input_names_for(list(batch), info), batch.values(), strict=True))
        # The first inputs go by position, since torch's hooks and exported programs may not accept keywords.
        leading = []
        for name in () if keywords_only else info.input_names or list(keywords):
            if name not in keywords or name in by_keyword:
                break
            leading.append(keywords.pop(name))
        return target(*leading, **keywords)

    return call


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Calls ``function`` with the batches that stand at the same place in each output, and keeps the structure."""
    if isinstance(first, Mapping):
        return {key: map_leaves(function, first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def take_outputs(output: Any, positions: np.ndarray) -> Any:
    def pick(values: Any) -> Any:
        if isinstance(values, list):
            return [values[position] for position in positions]
        return values[positions] if isinstance(values, np.ndarray) else values.take(positions)

    return map_leaves(pick, output)


def with_gaps(output: Any, errors: Sequence[str | None]) -> Any:
    """Spreads the output for the instances that have no error over the whole batch.

    An ``Answer`` has an output for every instance. A failed one gets a neighbour's, which is never read.
    """
    is_good = np.array([error is None for error in errors])
    if not is_good.any():
        return pa.nulls(len(errors))
    return output if is_good.all() else take_outputs(output, (np.cumsum(is_good) - 1).clip(0))


def leaves(output: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each batch in the output, with the keys and positions that lead to it."""
    if isinstance(output, Mapping | tuple):
        for key, part in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from leaves(part, (*path, key))
    else:
        yield path, output


def tidied(output: Any, as_nest: Callable[[Any], Any]) -> Any:
    """Returns the output in plain dicts and tuples, without the parts that are None.

    ``as_nest`` sees each part first, and may turn a container of its library's own into a dict or tuple.
    """
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        output = dict(zip(output._fields, output, strict=True))
    output = as_nest(output)
    if isinstance(output, Mapping):
        return {key: tidied(part, as_nest) for key, part in output.items() if part is not None}
    if isinstance(output, tuple):
        return tuple(tidied(part, as_nest) for part in output if part is not None)
    return output


class ListReader:
    """Finds out what a model means by a list: several outputs, or one entry for each instance of the batch.

    If the list is as long as the batch, the model is called once more with a batch of another size. A list of
    outputs then keeps its length. ``again(size)`` makes that call, and the finding is kept for all later batches.
    """

    def __init__(self) -> None:
        self._holds_outputs: bool | None = None

    def read(self, output: Any, count: int, again: Callable[[int], Any]) -> Any:
        """Returns a list of several outputs as a tuple, and anything else as it is."""
        if not (isinstance(output, list) and output and all(_is_batch(entry, count) for entry in output)):
            return output
        if len(output) != count:
            return tuple(output)
        if count == 1:  # Both readings then give the same values.
            return output
        return tuple(output) if self.holds_outputs(output, count, again) else output

    def holds_outputs(self, output: list[Any], count: int, again: Callable[[int], Any]) -> bool:
        if self._holds_outputs is None:
            self._holds_outputs = len(output) != count or _length_for_another_size(again, count) == count
        return self._holds_outputs


def _is_batch(entry: Any, count: int) -> bool:
    return (
        isinstance(entry, np.ndarray | list | pa.Array)
        and getattr(entry, "ndim", 1) > 0
        and len(entry) == count
    )


def _length_for_another_size(again: Callable[[int], Any], count: int) -> int:
    with contextlib.suppress(Exception):  # The model may refuse a batch this small.
        return len(again(1 if count > 1 else 2))
    return len(again(count + 1))
