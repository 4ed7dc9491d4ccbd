"""Cutting, joining and comparing what models return: a batch, or dicts and tuples of batches."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.writing import as_batch, copied, to_arrow, without_pandas


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """``function`` of the batches that stand at the same place in each output."""
    if isinstance(first, Mapping):
        return {key: map_leaves(function, first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def leaves(output: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each batch in the output, with the keys and positions that lead to it."""
    if isinstance(output, Mapping | tuple):
        for key, part in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from leaves(part, (*path, key))
    else:
        yield path, output


def tidied(output: Any, as_nest: Callable[[Any], Any]) -> Any:
    """In plain dicts and tuples, without None. ``as_nest`` first gets to turn each part into one of those."""
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        output = dict(zip(output._fields, output, strict=True))
    output = as_nest(output)
    if isinstance(output, Mapping):
        return {key: tidied(part, as_nest) for key, part in output.items() if part is not None}
    if isinstance(output, tuple):
        return tuple(tidied(part, as_nest) for part in output if part is not None)
    return output


def owned(output: Any, count: int, name: str) -> Any:
    """A checked copy, since a model may reuse its buffers."""

    def with_text_keys(part: Any) -> Any:
        part = without_pandas(part)
        return {str(key): each for key, each in part.items()} if isinstance(part, Mapping) else part

    batches = map_leaves(lambda leaf: as_batch(leaf, count, name), tidied(output, with_text_keys))
    return map_leaves(
        lambda leaf: copied(leaf) if isinstance(leaf, pa.Array) else copy.deepcopy(leaf), batches
    )


class ListReader:
    """Tells a list of outputs, each a batch, from a list with one entry per instance."""

    def __init__(self) -> None:
        self._holds_outputs: bool | None = None

    def read(self, output: Any, count: int, again: Callable[[int], Any]) -> Any:
        """Several outputs become a tuple. ``again`` runs the model on a batch of another size."""
        if not isinstance(output, list) or not _are_batches(output, count):
            return output
        if len(output) != count:
            return tuple(output)
        if count == 1:  # One output or one instance: both readings give the same values.
            return output
        if self._holds_outputs is None:
            self._holds_outputs = _keeps_its_length(again, count)
        return tuple(output) if self._holds_outputs else output


class LengthWatcher:
    """The same question for a torch module, whose lists of tensors may hold anything."""

    def __init__(self) -> None:
        self._holds_outputs: bool | None = None

    def holds_outputs(self, output: list[Any], count: int, again: Callable[[int], Any]) -> bool:
        """Whether the list's length stays the same whatever the batch's. Once seen to, it always counts so."""
        if self._holds_outputs is None:
            self._holds_outputs = len(output) != count or _keeps_its_length(again, count)
        return self._holds_outputs


def _are_batches(entries: list[Any], count: int) -> bool:
    def is_batch(entry: Any) -> bool:
        return isinstance(entry, np.ndarray | list | pa.Array) and getattr(entry, "ndim", 1) > 0

    return bool(entries) and all(is_batch(entry) and len(entry) == count for entry in entries)


def _keeps_its_length(again: Callable[[int], Any], count: int) -> bool:
    with contextlib.suppress(Exception):
        return len(again(1 if count > 1 else 2)) == count
    return len(again(count + 1)) == count


def take(output: Any, positions: np.ndarray) -> Any:
    def pick(batch: Any) -> Any:
        if isinstance(batch, list):
            return [batch[position] for position in positions]
        return batch[positions] if isinstance(batch, np.ndarray) else batch.take(positions)

    return map_leaves(pick, output)


def concatenate(outputs: Sequence[Any]) -> Any:
    """The outputs must agree."""

    def join(*batches: Any) -> Any:
        if all(isinstance(batch, np.ndarray) for batch in batches):
            return np.ma.concatenate(batches) if any(map(np.ma.isMA, batches)) else np.concatenate(batches)
        if all(isinstance(batch, list) for batch in batches):
            return [entry for batch in batches for entry in batch]
        return pa.concat_arrays([to_arrow(batch, len(batch)) for batch in batches])

    return map_leaves(join, *outputs)


def disagreement(outputs: Sequence[tuple[str, Any]], sizes: bool = True) -> str | None:
    """How the first output that is unlike the others differs. Each comes with what to call its model."""
    (first_name, first), *others = outputs
    for name, other in others:
        if found := _difference(other, first, "", sizes):
            return f"{name} gives {found[0]}, but {first_name} gives {found[1]}"
    return None


def _difference(one: Any, other: Any, where: str, sizes: bool) -> tuple[str, str] | None:
    if _parts(one) != _parts(other):
        return _parts(one) + where, _parts(other)
    if not isinstance(one, Mapping | tuple):
        found = _batch_difference(one, other, sizes)
        return found and (found[0] + where, found[1])
    keys = one if isinstance(one, Mapping) else range(len(one))
    differences = (_difference(one[key], other[key], f" in output {key!r}{where}", sizes) for key in keys)
    return next(filter(None, differences), None)


def _parts(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"the outputs {sorted(output)}"
    return f"a tuple of {len(output)}" if isinstance(output, tuple) else "one array"


def _batch_difference(one: Any, other: Any, sizes: bool) -> tuple[str, str] | None:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        got, wanted = (to_arrow(batch, len(batch)).type for batch in (one, other))
        return None if got == wanted or pa.null() in (got, wanted) else (str(got), str(wanted))
    if one.ndim != other.ndim:
        return f"rank {one.ndim} (with the batch axis)", f"rank {other.ndim}"
    for axis in range(1, one.ndim) if sizes else ():
        if one.shape[axis] != other.shape[axis]:
            return f"size {one.shape[axis]} on axis {axis}", f"size {other.shape[axis]}"
    return None if _kind(one) == _kind(other) else (_kind(one), _kind(other))


def _kind(batch: np.ndarray) -> str:
    """Widths may differ, but a class index is not a score."""
    return {"b": "booleans", "i": "integers", "u": "integers", "f": "floats"}.get(batch.dtype.kind, "strings")
