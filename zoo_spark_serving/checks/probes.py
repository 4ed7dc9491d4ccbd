"""Inputs on which a model is only tried: made-up ones, and variants of the job's own rows."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ..core.columns.reading import is_binary, is_list, is_number, is_text, is_vector
from ..core.columns.table import (
    TABLE,
    ColumnSpec,
    Table,
    TableSpec,
    conformed,
    holds_null,
    is_missing,
    is_series,
    table_in,
)
from ..core.columns.writing import nest
from ..core.errors import InputError
from ..core.tensors import BYTES, STRING, SparseTensor, Specs, Tensor, Tensors, TensorSpec, as_batch_of_one

USUAL_SIZE = 32
"""The default length of a free axis in a made-up instance."""
_WORDS = ("a", "good", "small", "example", "of", "the", "text")
_USUAL_WIDTHS = (*range(2, 65), 100, 128, 256, 300, 384, 512, 768, 784, 1000, 1024, 1536, 2048)


def made_up(
    specs: Specs, size: int = USUAL_SIZE, seed: int = 0, step: int = 0, fill: int | None = None
) -> Tensors:
    """Makes up one instance. Its values are random, unless ``fill`` is 0 or 1.

    The first free axis has ``size`` entries, and each further one ``step`` more. A random text has ``size`` words.
    """
    random, instance = np.random.default_rng(seed), {}
    for name, spec in specs.items():
        sizes = (max(size + step * free, 1) for free in itertools.count())
        shape = tuple(next(sizes) if n is None else n for n in spec.shape)
        instance[name] = _random(spec, shape, size, random) if fill is None else _filled(spec, shape, fill)
    return instance


def made_up_batch(specs: Specs, count: int, size: int, step: int) -> Tensors:
    """Makes up ``count`` instances. Texts differ in length within the batch, so that padding is tried too."""
    is_text = all(spec.dtype in (STRING, BYTES) and not spec.shape for spec in specs.values())
    rows = [made_up(specs, max(size - row % 4 * is_text, 1), size + row, step) for row in range(count)]
    return {name: np.stack([np.asarray(row[name]) for row in rows]) for name in specs}


def plain_batches(specs: Specs) -> Iterator[Tensors]:
    """Batches of one instance, filled with ones and then with zeros, in growing sizes up to that of an image."""
    if table := table_in(specs):
        return iter([as_batch(made_up_table(table))])
    sizes = (8, 1, 64, 224) if any(None in spec.shape for spec in specs.values()) else (1,)
    return (as_batch_of_one(made_up(specs, size, fill=fill)) for size in sizes for fill in (1, 0))


def vectors_of_any_width(specs: Specs) -> Iterator[Tensors]:
    """Instances of many widths, for a function that takes only one width and cannot say which."""
    if all(len(spec.shape) <= 1 for spec in specs.values()) and any(None in s.shape for s in specs.values()):
        for width in _USUAL_WIDTHS:
            yield {
                name: np.ones([n or width for n in spec.shape], spec.dtype) for name, spec in specs.items()
            }


def _random(spec: TensorSpec, shape: tuple[int, ...], words: int, random: np.random.Generator) -> Tensor:
    if spec.dtype in (STRING, BYTES):
        return _texts(spec, shape, " ".join(random.choice(_WORDS, words)))
    if spec.dtype.startswith("float"):
        return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
    # 0 and 1 are valid as ids, masks and flags alike.
    return np.asarray(random.integers(256 if spec.dtype == "uint8" else 2, size=shape)).astype(spec.dtype)


def _filled(spec: TensorSpec, shape: tuple[int, ...], fill: int) -> Tensor:
    if spec.sparse:
        return SparseTensor(np.zeros((len(shape), 1), np.int64), np.full(1, fill, spec.dtype), shape)
    if spec.dtype in (STRING, BYTES):
        return _texts(spec, shape, "an example" if fill else "1")
    return np.full(shape, fill, spec.dtype)


def _texts(spec: TensorSpec, shape: tuple[int, ...], text: str) -> np.ndarray:
    return np.full(shape, text if spec.dtype == STRING else text.encode(), object)


def made_up_table(spec: TableSpec) -> Table:
    """Makes up a table of one row."""
    return Table({column.name: _made_up_cell(column) for column in spec.columns}, dict(spec.conversions))


def _made_up_cell(column: ColumnSpec) -> pa.Array:
    type = column.likely_type
    if column.example is not None:
        with contextlib.suppress(InputError):  # The example may be a value that a step has already changed.
            return conformed(pa.array([column.example]), column, type)
    return _one_of(type.value_type if pa.types.is_dictionary(type) else type)


def _one_of(type: pa.DataType) -> pa.Array:
    if pa.types.is_map(type):
        return pa.MapArray.from_arrays([0, 1], _one_of(type.key_type), _one_of(type.item_type))
    if is_list(type):
        return nest(_one_of(type.value_type), (1, 1))
    if pa.types.is_struct(type) and type.num_fields and not is_vector(type):
        return pa.StructArray.from_arrays([_one_of(each.type) for each in type], [each.name for each in type])
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        return pa.array([datetime.datetime(2020, 1, 1)]).cast(type)
    is_plain = is_number(type) or is_text(type) or is_binary(type)
    return pa.array(["0" if pa.types.is_decimal(type) else "1"]).cast(type) if is_plain else pa.nulls(1, type)


def as_batch(table: Table) -> Tensors:
    return {TABLE: cast(Tensor, table)}


def rows_of(batch: Tensors, positions: Any) -> Tensors:
    return {name: tensor[np.asarray(positions, np.int64)] for name, tensor in batch.items()}


def resized(batch: Tensors, count: int) -> Tensors:
    """The batch's first ``count`` rows. If it has fewer, they are repeated."""
    return rows_of(batch, np.arange(count) % len(next(iter(batch.values()))))


def varied(row: Tensors, scale: float, seed: int = 0) -> Tensors:
    """A copy of a batch of one row with other values. Floats are multiplied by about ``scale``, and texts get longer.

    A tensor's numbers keep their signs and its integers do not grow, so the model is likely to accept the copy.
    """
    random = np.random.default_rng(seed)
    return {name: _varied(tensor, scale, random) for name, tensor in row.items()}


def _varied(tensor: Any, scale: float, random: np.random.Generator) -> Any:
    if isinstance(tensor, Table):
        columns = {name: _varied_cells(each, scale, random) for name, each in tensor.columns.items()}
        return tensor.replacing(columns)
    if isinstance(tensor, SparseTensor):
        return SparseTensor(tensor.indices, _varied(tensor.values, scale, random), tensor.shape)
    if tensor.dtype == object:
        suffix = f" {scale}" * (9 if scale > 1 else 2)
        longer = (item + suffix if isinstance(item, str) else item for item in tensor.flat)
        return np.fromiter(longer, object, tensor.size).reshape(tensor.shape)
    factors = random.random(tensor.shape, np.float32)
    with np.errstate(all="ignore"):
        if tensor.dtype.kind == "f":
            return ((tensor if tensor.any() else 1) * (0.5 + factors) * scale).astype(tensor.dtype)
        return np.round(np.multiply(tensor, factors, out=factors), out=factors).astype(tensor.dtype)


def _varied_cells(cells: Any, scale: float, random: np.random.Generator) -> Any:
    """A table's column with other values.

    Floats, dates and timestamps always vary. Integers may be categories, so they vary only if ``scale`` is above 1.
    """
    with contextlib.suppress(TypeError, ValueError, OverflowError, pa.ArrowException):
        type = pa.array(cells, from_pandas=True).type if is_series(cells) else cells.type
        values = np.array(cells) if is_series(cells) else cells.to_numpy(zero_copy_only=False)
        if pa.types.is_date(type) or pa.types.is_timestamp(type):
            days = datetime.timedelta(days=int(random.integers(-99, 99)))
            moved = [value and value + days for value in cells.tolist()]
            return cells + days if is_series(cells) else pa.array(moved, type)
        if values.dtype.kind == "f" or (values.dtype.kind == "i" and scale > 1):
            values = values + 1 if values.dtype.kind == "i" else _varied(values, scale, random)
            if is_series(cells):
                return cells.where(np.zeros(len(cells), bool), values)
            return pa.array(values, type)
    return cells


def with_null(table: Table, name: str, row: int) -> Table:
    """A copy of the table with a missing value in one cell."""
    cells, is_kept = table.columns[name], np.arange(len(table)) != row
    return table.replacing({name: cells.where(is_kept) if is_series(cells) else _kept(cells, is_kept)})


def _kept(cells: pa.Array, is_kept: np.ndarray) -> pa.Array:
    return cells.take(pa.array(np.arange(len(cells)), mask=~is_kept))


def with_nulls_inside(row: Table, name: str) -> Table:
    """A copy of a table of one row, in which each value inside one array, map or struct is null."""

    def emptied(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: emptied(each) for key, each in value.items()}
        if isinstance(value, tuple):  # an entry of a map
            return value[0], emptied(value[1])
        return list(map(emptied, value)) if isinstance(value, list) else None

    return row.replacing({name: pa.array(emptied(row.columns[name].to_pylist()), row.columns[name].type)})


def without_nulls(cells: pa.Array) -> pa.Array:
    """Replaces each cell that is null or holds a null by the first cell that is free of nulls.

    If no cell is free of nulls, only the null cells are replaced, by the first cell that is not null itself.
    """
    is_whole = ~(is_missing(cells) if (has_null := holds_null(cells)).all() else has_null)
    return (
        cells.take(np.where(is_whole, np.arange(len(cells)), is_whole.argmax())) if is_whole.any() else cells
    )


def nulls_first(table: Table) -> Table:
    """Shuffles the rows with a fixed seed, and moves to the front one row with a null for each column that has any."""
    order = np.random.default_rng(0).permutation(len(table))
    firsts = (np.flatnonzero(is_missing(cells)[order])[:1] for cells in table.columns.values())
    ahead = np.zeros(len(table), bool)
    ahead[np.concatenate([np.arange(min(len(table), 2)), *firsts])] = True
    return table[order[np.argsort(~ahead, kind="stable")]]


def accepted_and_refused(
    accepts: Callable[[np.ndarray], bool], count: int, most_calls: int = 24
) -> tuple[np.ndarray, list[int]]:
    """Halves the rows to find those that a model accepts, and some that it refuses. It stops at ``most_calls``."""
    pending, accepted, refused = [np.arange(count)], [np.arange(0)], []
    for _ in range(most_calls):
        if not pending:
            break
        if accepts(rows := pending.pop()):
            accepted.append(rows)
        elif len(rows) == 1:
            refused.append(int(rows[0]))
        else:
            pending += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
    return np.concatenate(accepted), refused


def values_up_to(size: float, like: np.ndarray) -> np.ndarray:
    """Random numbers with the shape and dtype of ``like``. Floats have either sign, and integers are not negative."""
    random = np.random.default_rng(0)
    if like.dtype.kind == "f":
        largest = min(size, float(np.finfo(like.dtype).max))
        return np.asarray(random.uniform(-1, 1, like.shape) * largest, like.dtype)
    largest = min(int(size), np.iinfo(like.dtype).max)
    return random.integers(largest, size=like.shape, dtype=like.dtype, endpoint=True)
