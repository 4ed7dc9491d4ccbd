"""Putting predictions and errors back in row order."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..models.base import SideAnswers
from ..models.digests import UNPICKLABLE, is_digest
from ..reading.blocks import Failures
from .plan import ERROR_TYPE, shadow_type


@dataclass(frozen=True)
class Scored:
    """The predictions of one call, and whose they are."""

    rows: np.ndarray
    slots: np.ndarray
    predictions: pa.Array
    versions: np.ndarray | None
    shadow: SideAnswers | None = None


class Results:
    """The instances of the rows that did not fail, in order."""

    def __init__(self, parts: list[Scored], failed: np.ndarray, type: pa.DataType) -> None:
        parts = parts or [Scored(np.empty(0, np.int64), np.empty(0, np.int64), pa.array([], type), None)]
        rows = np.concatenate([part.rows for part in parts])
        if (rows[1:] > rows[:-1]).all():
            order = np.arange(len(rows))
        else:
            order = np.lexsort((np.concatenate([part.slots for part in parts]), rows))
        self._parts, self._order = parts, order[~failed[rows[order]]]
        arrays = [part.predictions for part in parts]
        self._predictions = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
        self.counts = np.bincount(rows[self._order], minlength=len(failed))
        self.starts = np.cumsum(self.counts) - self.counts

    def instances(self) -> pa.Array:
        in_order = np.array_equal(self._order, np.arange(len(self._predictions)))
        return self._predictions if in_order else self._predictions.take(self._order)

    def _one_per_row(self, failed: np.ndarray) -> pa.Array:
        if not failed.any():
            return self.instances()
        return self._predictions.take(pa.array(np.append(self._order, 0)[self.starts], mask=failed))

    def _list_per_row(self, failed: np.ndarray) -> pa.Array:
        offsets = pa.array(np.append(self.starts, len(self._order)), pa.int32())
        return pa.ListArray.from_arrays(offsets, self.instances(), mask=pa.array(failed))

    def per_row(self, failed: np.ndarray, many: bool) -> pa.Array:
        return self._list_per_row(failed) if many else self._one_per_row(failed)

    def versions(self, default: str) -> pa.Array:
        if all(part.versions is None for part in self._parts):
            return pa.repeat(default, len(self.counts))
        # A named version, such as a stream's v2, stays in front of the member that answered.
        prefix = "" if is_digest(default) or default == UNPICKLABLE else f"{default}/"
        named = [
            np.full(len(p.rows), default, object)
            if p.versions is None
            else prefix + p.versions.astype(object)
            for p in self._parts
        ]
        ordered = np.append(np.concatenate(named).astype(object)[self._order], default)
        versions = np.where(self.counts > 0, ordered[self.starts], default)
        for row in np.flatnonzero(self.counts > 1):  # a request's instances may have met different models
            start = self.starts[row]
            versions[row] = ",".join(dict.fromkeys(ordered[start : start + self.counts[row]]))
        return pa.array(versions, pa.string())


def error_column(failures: Failures, count: int) -> pa.Array:
    if not failures.by_row:
        return pa.nulls(count, ERROR_TYPE)
    positions = np.zeros(count, np.int64)
    positions[list(failures.by_row)] = np.arange(len(failures.by_row))
    errors = pa.array(list(failures.by_row.values()), ERROR_TYPE)
    return errors.take(pa.array(positions, mask=~failures.mask(count)))


def shadow_column(scored: list[Scored], failed: np.ndarray, prediction: pa.DataType, many: bool) -> pa.Array:
    def entries(part: Scored) -> pa.Array:
        return part.shadow.to_arrow(prediction) if part.shadow else pa.nulls(len(part.rows), type)

    type = shadow_type(prediction)
    parts = [dataclasses.replace(part, predictions=entries(part)) for part in scored]
    return Results(parts, failed, type).per_row(failed, many)
