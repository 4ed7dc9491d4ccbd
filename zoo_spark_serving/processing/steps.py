"""Chaining several steps into one, and calling a ``preprocess`` step on a worker's batch.

A step may return a list with one entry for each instance, as it must when the instances differ in shape. The next
step still gets arrays: it is called once for each group of instances that have the same shape and type.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from ..core.columns.frames import frame_of, in_row_order, is_frame, table_of
from ..core.columns.table import TABLE, Table, is_table
from ..core.errors import ConfigError, ContractError
from ..core.tensors import SparseTensor, Specs, Tensor, Tensors
from .fused import fuse_image_steps
from .prompt import Prompt

Step: TypeAlias = Callable[[Any], Any]


@dataclass(frozen=True)
class Chain:
    """Several steps as one. Each gets what the one before it returned."""

    steps: tuple[Step, ...]

    @property
    def inputs(self) -> Specs | None:
        return getattr(self.steps[0], "inputs", None)

    def __call__(self, batch: Any) -> Any:
        first, *rest = fuse_image_steps(self.steps)
        batch = first(batch)
        for step in rest:
            batch = _apply_to_instances(step, batch) if isinstance(batch, list) and batch else step(batch)
        return batch

    def __repr__(self) -> str:
        return repr(list(self.steps))


class PaddingChain(Chain):
    """A chain with a step that pads texts. The planner turns the padding off if it changes the model's answers."""

    def without_padding(self) -> Step:
        return Chain(
            tuple(step.without_padding() if hasattr(step, "without_padding") else step for step in self.steps)
        )


def chain(steps: Step | Sequence[Step] | None) -> Step | None:
    """Makes one step of a step or a list of steps. It returns None if there are none."""
    if steps is None:
        return None
    flat = tuple(
        part for step in (steps if isinstance(steps, list | tuple) else [steps]) for part in parts_of(step)
    )
    for step in flat:
        if isinstance(step, type):
            raise ConfigError(
                f"a processing step must be an instance: write {step.__name__}(), with brackets"
            )
        if not callable(step):
            raise ConfigError(f"a processing step must be a function over a whole batch, got {step!r}")
    if len(flat) < 2:
        return flat[0] if flat else None
    return (PaddingChain if any(hasattr(step, "without_padding") for step in flat) else Chain)(flat)


def parts_of(step: Any) -> tuple[Step, ...]:
    """The reverse of ``chain``."""
    if step is None:
        return ()
    return step.steps if isinstance(step, Chain) else (step,)


def split_prompt(step: Step | None) -> tuple[Prompt | None, Step | None]:
    """The prompt with which the steps begin, if they do, and the steps after it."""
    parts = parts_of(step)
    return (parts[0], chain(parts[1:])) if parts and isinstance(parts[0], Prompt) else (None, step)


def in_groups(
    items: Sequence[Any], keys: Sequence[Hashable], call: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """Calls ``call`` once for each group of items with the same key, and returns its results in the items' order."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    results: dict[int, Any] = {}
    for group in groups.values():
        results.update(zip(group, call([items[position] for position in group]), strict=True))
    return [results[position] for position in range(len(items))]


def _apply_to_instances(step: Step, instances: list[Any]) -> Any:
    keys = [_shape_key(instance) for instance in instances]
    if len(set(keys)) == 1:
        return step(_stack(instances))
    return in_groups(instances, keys, lambda group: _unstack(step(_stack(group))))


def _shape_key(instance: Any) -> Any:
    if isinstance(instance, Mapping):
        return tuple((name, _shape_key(value)) for name, value in instance.items())
    # The type is part of the key, since NumPy would turn a number that is stacked with a text into a text.
    return np.shape(instance), instance.dtype.char if isinstance(instance, np.ndarray) else type(instance)


def _stack(instances: list[Any]) -> Any:
    if isinstance(instances[0], Mapping):
        return {name: _stack([instance[name] for instance in instances]) for name in instances[0]}
    return np.array(instances, object) if isinstance(instances[0], str | bytes) else np.stack(instances)


def _unstack(batch: Any) -> list[Any]:
    if isinstance(batch, tuple | Mapping):
        batch = by_name(batch)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    return batch.to_pylist() if hasattr(batch, "to_pylist") else list(batch)


def run_preprocess(step: Step, tensors: Tensors, may_give_table: bool = False) -> Tensors | list[Tensors]:
    """Calls the step on a batch. It returns a batch, or a list with the tensors of each instance.

    The step gets a pandas DataFrame for a table, a bare array for a single input, and otherwise a dict of arrays.
    A prompt gets the table itself, since pandas would write an integer as 3.0 if its column had a null.
    """
    given = next(iter(tensors.values())) if len(tensors) == 1 else tensors
    wants_frame = is_table(tensors) and not isinstance(parts_of(step)[0], Prompt)
    result = step(frame_of(cast(Table, tensors[TABLE])) if wants_frame else given)
    if may_give_table and is_frame(result):
        return {TABLE: cast(Tensor, table_of(in_row_order(result)))}
    return list(map(_as_tensors, result)) if isinstance(result, list) else _as_tensors(result)


def by_name(result: Any) -> Mapping[Any, Any]:
    """What a step or a model returned, as a dict. Outputs without names are called "0", "1" and so on."""
    parts = result if isinstance(result, tuple) else [result]
    return result if isinstance(result, Mapping) else {str(index): part for index, part in enumerate(parts)}


def _as_tensors(result: Any) -> Tensors:
    return {str(name): _as_tensor(part) for name, part in by_name(result).items()}


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, SparseTensor):
        return value
    if value is None:
        raise ContractError("preprocess returned None; expected an array, or a tuple or dict of arrays")
    array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    return array.astype(object) if array.dtype.kind in "UST" else array
