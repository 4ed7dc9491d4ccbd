"""How far two sets of answers are apart, row by row. The checks of a job, an engine and an export use this."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.columns.reading import is_list, is_plain_number, leaf_values, lengths_of, null_mask
from ..core.columns.structs import fields_of
from ..core.columns.table import NOT_FOR_ARROW

TOLERANCE = 1e-4
"""Two answers agree if they differ by no more than this share of the row's largest output."""
NEAR_ZERO = 0.1
"""An output near 0 still has the rounding error of its terms, so it counts as at least this share of a usual one."""
_TINY = float(np.finfo(np.float32).tiny)

Path = tuple[Any, ...]
"""The fields that lead to one of a model's outputs."""


class Difference(NamedTuple):
    """Of one output. Both arrays have an entry for each row."""

    errors: np.ndarray
    sizes: np.ndarray
    kind: str
    """One of the three below."""


NUMBERS, LABELS, SHAPES = "numbers", "labels", "shapes"


def differences(wanted: pa.Array, got: pa.Array) -> dict[Path, Difference]:
    """Floats differ by an amount. Labels and integers are right or wrong, and so are lengths and nulls."""
    found: dict[Path, Difference] = {}
    for path, kind, owners, errors, sizes in _compared(wanted, got, np.arange(len(wanted)), ()):
        by_row = (_largest_by_row(each, owners, len(wanted)) for each in (errors, sizes))
        found[(*path, kind)] = Difference(next(by_row), next(by_row), kind)
    return found


def usual_size(sizes: np.ndarray) -> float:
    """The lower median, which a few huge rows do not move."""
    return float(np.sort(sizes)[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def gaps(
    wanted: pa.Array,
    got: pa.Array,
    like: pa.Array | None = None,
    ignored: Sequence[str] = (),
    least: float = 0.0,
) -> np.ndarray:
    """Each row's largest error, as a share of its largest value.

    Rows ``like`` these say what is usual, and no value counts as smaller than ``least``.
    """
    usual = {} if like is None else differences(like, like)
    worst = np.zeros(len(wanted))
    for path, (errors, sizes, kind) in differences(wanted, got).items():
        if kind not in ignored and errors.any():
            floor = NEAR_ZERO * usual_size(usual[path].sizes if path in usual else sizes)
            worst = np.maximum(worst, errors / np.maximum(sizes, max(floor, least, _TINY)))
    return worst


def agree(wanted: pa.Array, got: pa.Array, tolerance: float = TOLERANCE) -> bool:
    return len(wanted) == len(got) and bool((gaps(wanted, got) <= tolerance).all())


def _compared(
    wanted: pa.Array, got: pa.Array, owners: np.ndarray, path: Path
) -> Iterator[tuple[Path, str, np.ndarray, np.ndarray, np.ndarray]]:
    """``owners`` says which row each entry belongs to."""
    is_null, is_other_null = null_mask(wanted), null_mask(got)
    is_unlike, are_lists = is_null != is_other_null, is_list(wanted.type) and is_list(got.type)
    if are_lists:
        is_unlike |= lengths_of(wanted) != lengths_of(got)
    if is_unlike.any():
        yield path, SHAPES, owners, np.where(is_unlike, math.inf, 0), np.ones(len(owners))
    if not (is_left := ~(is_unlike | is_null)).all():
        wanted, got, owners = wanted.filter(pa.array(is_left)), got.filter(pa.array(is_left)), owners[is_left]
    if are_lists:
        yield from _compared(
            wanted.flatten(), got.flatten(), np.repeat(owners, lengths_of(wanted)), (*path, "[]")
        )
    elif pa.types.is_struct(wanted.type) and pa.types.is_struct(got.type):
        fields, nulls = (fields_of(wanted), fields_of(got)), pa.nulls(len(owners))
        for name in fields[0] | fields[1]:
            yield from _compared(
                fields[0].get(name, nulls), fields[1].get(name, nulls), owners, (*path, name)
            )
    elif pa.types.is_map(wanted.type) and wanted.type == got.type:
        entries = pa.list_(pa.struct([("key", wanted.type.key_type), ("value", wanted.type.item_type)]))
        as_lists = (pa.array(each.to_pylist(), entries) for each in (wanted, got))
        yield from _compared(next(as_lists), next(as_lists), owners, path)
    elif len(owners):
        yield path, *_of_values(wanted, got, owners)


def _of_values(
    wanted: pa.Array, got: pa.Array, owners: np.ndarray
) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    types = (wanted.type, got.type)
    if not all(map(is_plain_number, types)):
        is_wrong = [one != other for one, other in zip(wanted.to_pylist(), got.to_pylist(), strict=True)]
        return LABELS, owners, np.array(is_wrong, float), np.ones(len(owners))
    one, other = leaf_values(wanted), leaf_values(got)
    if not any(map(pa.types.is_floating, types)):
        return LABELS, owners, (one != other).astype(float), np.ones(len(owners))
    with np.errstate(all="ignore"):
        errors = np.abs(one.astype(float) - other)
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    errors = np.where(is_same, 0, np.where(np.isnan(errors), math.inf, errors))
    return NUMBERS, owners, errors, np.where(np.isfinite(one), np.abs(one.astype(float)), 0)


def _largest_by_row(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    largest = np.zeros(count)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    largest[owners[starts]] = np.maximum.reduceat(values, starts)
    return largest


@dataclass(frozen=True)
class Answers:
    """A model's answers for some rows."""

    predictions: pa.Array
    outputs: Mapping[Any, pa.Array] = field(default_factory=dict)
    """What the models returned before a step had it. Padding may change its lengths."""
    is_blunted: bool = False
    """A built-in step such as argmax has hidden small differences and enlarged rounding, so ``outputs`` decide."""

    @classmethod
    def joined(cls, parts: Sequence[Answers], positions: Sequence[np.ndarray]) -> Answers:
        """In the order of the rows, where each part answers those at its ``positions``."""
        outputs = defaultdict(list)
        for key, output in (item for part in parts for item in part.outputs.items()):
            outputs[key].append(output)
        whole = {key: _concatenated(each) for key, each in outputs.items() if len(each) == len(parts)}
        is_blunted = all(part.is_blunted for part in parts) and bool(whole)
        joined = cls(_concatenated([part.predictions for part in parts]), whole, is_blunted)
        return joined[np.argsort(np.concatenate(positions))]

    def __len__(self) -> int:
        return len(self.predictions)

    def __getitem__(self, rows: Any) -> Answers:
        taken = pa.array(np.asarray(rows), pa.int64())
        outputs = {key: output.take(taken) for key, output in self.outputs.items()}
        return Answers(self.predictions.take(taken), outputs, self.is_blunted)

    def gaps(
        self, got: Answers, like: Answers | None = None, labels: bool = True, least: float = 0.0
    ) -> np.ndarray:
        """As ``gaps``. Without ``labels``, only floats count."""
        ignored, worst = [] if labels else [LABELS, SHAPES], np.zeros(len(self))
        if not (self.is_blunted and got.is_blunted):
            usual = None if like is None else like.predictions
            worst = gaps(self.predictions, got.predictions, usual, ignored, least)
        for key in self.outputs.keys() & got.outputs.keys():
            usual = None if like is None else like.outputs.get(key)
            worst = np.maximum(
                worst, gaps(self.outputs[key], got.outputs[key], usual, [*ignored, SHAPES], least)
            )
        return worst

    def shown(self, row: int) -> str:
        return shortened(self.predictions[row].as_py())


def shortened(value: Any, length: int = 150) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]} ..."


def _concatenated(arrays: list[pa.Array]) -> pa.Array:
    if all(array.type == arrays[0].type for array in arrays):
        return pa.concat_arrays(arrays)
    try:
        schemas = [pa.schema({"": array.type}) for array in arrays]
        (common,) = pa.unify_schemas(schemas, promote_options="permissive").types
        return pa.concat_arrays([array.cast(common, safe=False) for array in arrays])
    except NOT_FOR_ARROW:
        return pa.array([repr(value) for array in arrays for value in array.to_pylist()])
