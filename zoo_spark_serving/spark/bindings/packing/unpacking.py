"""The worker's side: packed bytes as the very columns that Spark would have sent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ....reading.columns import Column
from ...task import Scores, Work

_VALUES, _NULL_FLAGS, _FILLING = range(3)


@dataclass(frozen=True)
class SentColumn:
    """One column as it is sent."""

    positions: tuple[int, ...]
    """Of the inputs that it holds. Several are scalar columns, packed as an array for each row."""
    dtype: str | None = None
    """None if it is not packed."""

    def opened(self, column: Column) -> list[Column]:
        if self.dtype is None:
            return [column]
        values, nulls, counts = _numbers(column, np.dtype(self.dtype))
        if (width := len(self.positions)) == 1:
            offsets = pa.array(np.append(0, np.cumsum(counts)), pa.int32())
            mask = column.is_null() if column.null_count else None
            return [pa.ListArray.from_arrays(offsets, pa.array(values, mask=nulls), mask=mask)]
        masks = [None] * width if nulls is None else nulls.reshape(-1, width).T
        return [
            pa.array(each, mask=mask)
            for each, mask in zip(values.reshape(-1, width).T.copy(), masks, strict=True)
        ]


@dataclass(frozen=True)
class Unpacking:
    """Stands where a ``Task`` does. Columns beyond its layout pass as they are."""

    task: Work
    layout: tuple[SentColumn, ...]

    @property
    def schema(self) -> pa.Schema:
        return self.task.schema

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores:
        return self.task.score(self._opened(columns) for columns in batches if len(columns[0]))

    def _opened(self, columns: Sequence[Column]) -> list[Column]:
        inputs: dict[int, Column] = {}
        for sent, column in zip(self.layout, columns, strict=False):
            inputs.update(zip(sent.positions, sent.opened(column), strict=True))
        return [*(inputs[position] for position in range(len(inputs))), *columns[len(self.layout) :]]


def _numbers(packed: pa.Array, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """All the rows' values, which of them are null if any is, and how many each row has. Pack.java has the format."""
    _, offset_bytes, data_bytes = packed.buffers()
    offset_type = np.int64 if pa.types.is_large_binary(packed.type) else np.int32
    offsets = np.frombuffer(offset_bytes, offset_type, packed.offset + len(packed) + 1)[packed.offset :]
    data, sizes = np.frombuffer(data_bytes or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets)
    has_nulls = sizes % 2 == 1
    counts = sizes // dtype.itemsize >> has_nulls
    if not has_nulls.any():
        return np.require(data.view(dtype), requirements="A"), None, counts
    runs = np.stack([counts * dtype.itemsize, counts * has_nulls], axis=1)
    runs = np.column_stack([runs, sizes - runs.sum(axis=1)])
    parts = np.repeat(np.tile(np.array([_VALUES, _NULL_FLAGS, _FILLING], np.uint8), len(sizes)), runs.ravel())
    nulls = np.zeros(counts.sum(), bool)
    nulls[np.repeat(has_nulls, counts)] = data[parts == _NULL_FLAGS]
    return data[parts == _VALUES].view(dtype), nulls, counts
