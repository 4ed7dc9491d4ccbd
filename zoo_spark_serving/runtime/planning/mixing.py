"""Finding out whether a model's answer for a row depends on the other rows of its batch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa

from ...columns.reading import is_list
from ...columns.structs import struct_leaves
from ...columns.table import TABLE, Table
from ...errors import ContractError, OutageError
from ...models.base import Recipe
from ...models.outages import suppress_refusals
from ...processing.saving import is_built_in
from ...processing.steps import parts_of
from ...tensors import SparseTensor, Tensor, Tensors
from ..blocks import Block
from .dry_run import DryRun
from .search import Proven

# Differences are relative to the largest value of an output.
_SAME = 1e-5
_NEIGHBOURS_SHOW = 1e-4  # between batches of one shape, whose rounding is the same
_RANDOM = 1e-3
_BEYOND_ROUNDING = 3e-2  # between batches of two shapes, in half precision too
_QUICK_SECONDS = 0.01

_OUTERMOST, _FINAL = "before postprocess", "final"

Answer = dict[tuple[object, ...], np.ndarray]
"""One row's outputs, each flattened."""


def with_batch_limit(proven: Proven, run: DryRun, recipe: Recipe, known_to_mix: bool) -> Proven:
    """Warns of a model that mixes rows or is random. The first is then scored one row at a time."""
    if not known_to_mix:
        if not _Trial(run, proven).mixes_rows():
            return proven
        outcome = (
            f"With batch_size={run.batch_size}, each result depends on the row's neighbours"
            if run.batch_size
            else "It is scored one row at a time, which is slower; set batch_size to batch it anyway"
        )
        warnings.warn(
            f"the model mixes rows: a row's result changed with the others in its batch. The likely cause is "
            f"{_likely_cause(recipe)}. {outcome}",
            stacklevel=2,
        )
    return proven.with_signature(max_batch=1)


@dataclass
class _Trial:
    run: DryRun
    proven: Proven
    _is_steady: bool = True

    @property
    def _is_quick(self) -> bool:
        return self.proven.signature.seconds < _QUICK_SECONDS

    def mixes_rows(self) -> bool:
        own = _commonest_kind(self.proven.rows)
        rows, alone = self._that_score(_candidates(own, self.proven.instance, self._is_quick))
        if self._differ(rows, alone):
            return True
        if not (rows and self._is_quick and self._is_steady):
            return False
        # A NaN shows the faintest mixing. It gets its own batch, since it can also hide the plainest.
        with_nan = {name: _varied(t, math.nan, np.random.default_rng(0)) for name, t in rows[0].items()}
        return self._differ(*self._that_score([rows[0], with_nan]))

    def _differ(self, rows: list[Tensors], alone: list[Answer]) -> bool:
        if len(rows) < 2:
            return False
        try:
            together = self._answers(rows)
            reordered = self._answers([*rows[1:], rows[0]])
            gap = max(_gap(alone, together), _gap([*alone[1:], alone[0]], reordered))
            return gap > _SAME and self._is_due_to_neighbours(rows, together, gap)
        except (ContractError, OutageError):
            raise
        except Exception:  # A model that takes no batches gets its rows alone anyway.
            return False

    def _is_due_to_neighbours(self, rows: list[Tensors], together: list[Answer], gap: float) -> bool:
        noise = max(_gap(together, self._answers(rows)) for _ in range(8 if self._is_quick else 2))
        if gap > max(_BEYOND_ROUNDING, 10 * noise):
            return True
        if noise > _RANDOM:
            self._is_steady = False
            warnings.warn(
                "the model is random: it gave the same batch different results. If it should not be, look for "
                "dropout that stays on, or state that it keeps between calls",
                stacklevel=2,
            )
            return False
        among_copies = [self._answers([row] * len(rows))[at] for at, row in enumerate(rows)]
        return _gap(together, among_copies) > max(_NEIGHBOURS_SHOW, 10 * noise)

    def _that_score(self, candidates: Iterable[Tensors]) -> tuple[list[Tensors], list[Answer]]:
        """Different rows of one shape, each with its answer alone."""
        rows: list[Tensors] = []
        answers: list[Answer] = []
        for row in candidates:
            most = min(self.run.most_at_once(row), 7 if self._is_quick else 3)
            if most > 1 and all(_is_alike_but_other(row, chosen) for chosen in rows):
                with suppress_refusals():
                    answers += self._answers([row])
                    rows.append(row)
            if most == 1 or len(rows) >= most:
                break
        return rows, answers

    def _answers(self, rows: Sequence[Tensors]) -> list[Answer]:
        signature, answers = self.proven.signature, {}
        steps = parts_of(self.run.steps.postprocess)
        batch = Block.join([_block(row) for row in rows]).tensors
        for block in self.run.model_inputs(signature.inputs, batch):
            raw: list[pa.Array | None] = []
            final = self.run.score_block(signature.inputs, block, signature.min_batch, raw)
            outputs = _row_by_row(raw, len(block))
            # A step such as argmax hides real differences, and turns rounding into large ones.
            if not (_OUTERMOST in outputs and steps and all(map(is_built_in, steps))):
                outputs[_FINAL] = final
            for position, row in enumerate(block.rows):
                answers[row] = {
                    (at, *path): _flat_values(leaf)
                    for at, output in outputs.items()
                    for path, leaf in struct_leaves(output.slice(position, 1))
                }
        return [answers[row] for row in range(len(rows))]


def _row_by_row(raw: list[pa.Array | None], count: int) -> dict[object, pa.Array]:
    """The raw outputs, keyed so that a member's is compared only with its own from a run with as many calls."""
    return {
        _OUTERMOST if at == len(raw) - 1 else (at, len(raw)): output
        for at, output in enumerate(raw)
        if output is not None and len(output) >= count
    }


def _block(row: Tensors) -> Block:
    return Block.of_rows(np.arange(1), row)


def _is_alike_but_other(row: Tensors, other: Tensors) -> bool:
    if isinstance(table := row.get(TABLE), Table):
        theirs = cast(Table, other[TABLE])  # A made-up row may have optional columns that the job lacks.
        return table != theirs and table.arrow.schema == theirs.arrow.schema
    pairs = ((row[name], other[name]) for name in row)
    is_equal = (isinstance(a, np.ndarray) and np.array_equal(a, np.asarray(b)) for a, b in pairs)
    return _block(row).kind == _block(other).kind and not all(is_equal)


def _commonest_kind(rows: Sequence[Tensors]) -> list[Tensors]:
    by_kind: dict[object, list[Tensors]] = {}
    for row in rows:
        by_kind.setdefault(_block(row).kind, []).append(row)
    return max(by_kind.values(), key=len, default=[])


def _candidates(own: list[Tensors], instance: Tensors, is_quick: bool) -> Iterator[Tensors]:
    """The user's rows, and variants in case those are all alike."""
    random, base = np.random.default_rng(0), (own or [instance])[0]
    yield from own[:: max(len(own) // 4, 1)][: 4 if is_quick else 2] or [instance]
    for scale in (1.0, 4.0, 0.25):
        yield {name: _varied(tensor, scale, random) for name, tensor in base.items()}
    yield from own[-2:]
    yield instance


def _varied(tensor: Tensor, scale: float, random: np.random.Generator) -> Tensor:
    """Keeps signs, and whole numbers within their range, so that the model is likely to accept it."""
    if isinstance(tensor, Table):
        return cast(Tensor, _varied_table(tensor, scale, random))
    if isinstance(tensor, SparseTensor):
        return SparseTensor(tensor.indices, np.asarray(_varied(tensor.values, scale, random)), tensor.shape)
    if tensor.dtype == object:
        longer = (item + f" {scale}" * 3 if isinstance(item, str) else item for item in tensor.flat)
        return np.fromiter(longer, object, tensor.size).reshape(tensor.shape)
    factors = random.random(tensor.shape, np.float32)
    with np.errstate(all="ignore"):
        if tensor.dtype.kind == "f":
            return ((tensor if tensor.any() else 1) * (0.5 + factors) * scale).astype(tensor.dtype)
        return np.round(np.multiply(tensor, factors, out=factors), out=factors).astype(tensor.dtype)


def _varied_table(table: Table, scale: float, random: np.random.Generator) -> Table:
    """Only its fractions, since any other value may be a category."""
    columns = dict(zip(table.arrow.schema.names, table.arrow.columns, strict=True))
    floats = {
        name: c.to_numpy(zero_copy_only=False) for name, c in columns.items() if pa.types.is_floating(c.type)
    }
    return Table.of(columns | {name: pa.array(_varied(each, scale, random)) for name, each in floats.items()})


def _flat_values(array: pa.Array) -> np.ndarray:
    while is_list(array.type):
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False)


def _gap(ones: Sequence[Answer], others: Sequence[Answer]) -> float:
    """The largest difference in any output of any row."""
    gaps = [0.0]
    for path in {path for answer in ones for path in answer}:
        pairs = [(a[path], b[path]) for a, b in zip(ones, others, strict=True) if path in a and path in b]
        if path[0] != _FINAL:
            pairs = [(a, b) for a, b in pairs if len(a) == len(b)]  # padding, which the step may drop
        if any(len(a) != len(b) for a, b in pairs):
            return math.inf
        if pairs:
            gaps.append(_difference(*(np.concatenate(side) for side in zip(*pairs, strict=True))))
    return max(gaps)


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return 0.0 if np.array_equal(one, other, equal_nan=one.dtype.kind in "mM") else 1.0
    finite = np.isfinite(one) & np.isfinite(other)
    if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
        return math.inf
    one, other = one[finite].astype(np.float64), other[finite].astype(np.float64)
    largest = max(np.abs(one).max(initial=0), np.abs(other).max(initial=0))
    return float(np.abs(one / largest - other / largest).max()) if largest else 0.0


def _likely_cause(recipe: Recipe) -> str:
    module = getattr(recipe, "module", None)
    for name, layer in module.named_modules() if module is not None else ():
        where = f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
        if getattr(layer, "batch_first", True) is False:
            return f"the {where}, which lacks batch_first=True and takes the batch for a sequence"
        if "BatchNorm" in type(layer).__name__ and getattr(layer, "running_mean", 0) is None:
            return f"the {where}, which has no running statistics"
        if "Softm" in type(layer).__name__ and getattr(layer, "dim", None) == 0:
            return f"the {where}, which works along the batch (dim=0)"
    return "a mean, max, softmax or attention over axis 0, or over the whole batch"
