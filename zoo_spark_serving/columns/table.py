"""Rows for a model that takes a table: what such a model asks for, and a batch of its rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..names import same_names
from ..tensors import Specs, TensorSpec
from .ddl import ddl_of

TABLE = "table"
"""The name of such a model's one input."""


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    type: pa.DataType | None = None
    """What the model was fitted on, where it says. Other types are cast to it, or refused."""
    optional: bool = False
    """The column may be absent."""
    nullable: bool = True
    seen: pa.DataType | None = None
    """Where the model does not say: the type that a job or an example showed. JSON's values are read as this."""
    example: Any = field(default=None, compare=False)
    """A plain value that the model is likely to accept."""

    @property
    def likely_type(self) -> pa.DataType:
        return next(
            type
            for type in (self.type, self.seen, pa.string() if isinstance(self.example, str) else pa.float64())
            if type is not None
        )


@dataclass(frozen=True, init=False)
class TableSpec(TensorSpec):
    columns: tuple[ColumnSpec, ...]
    is_open: bool
    """The model takes whichever columns a job brings. ``columns`` are then those of the latest."""
    by_position: bool
    """The model knows no names, only an order."""

    def __init__(
        self, columns: Iterable[ColumnSpec] = (), is_open: bool = False, by_position: bool = False
    ) -> None:
        tensor = {"dtype": TABLE, "shape": (), "sparse": False}
        vars(self).update(tensor, columns=tuple(columns), is_open=is_open, by_position=by_position)

    def __str__(self) -> str:
        shown = (f"{each.name} {ddl_of(each.likely_type)}{'?' * each.optional}" for each in self.columns)
        return f"({', '.join(shown) or 'any columns'})"

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def find(self, given: Sequence[str]) -> dict[str, int]:
        """Where each of the model's columns stands among the ``given`` names. Those that are absent are left out."""
        found = {own: name for name, own in same_names(given, self.names).items()}
        if len(found) < len(self.columns):  # LightGBM writes a blank in a name as an underscore.
            spare = (name for name in given if name not in found.values())
            found = {re.sub(r"\s", "_", name): name for name in spare} | found
        return {own: given.index(found[own]) for own in self.names if own in found}

    def positions(self, given: Sequence[str], by_order: bool = False) -> dict[str, int]:
        """As ``find``, but every required column must be there, once.

        ``by_order``: the user listed the names, so as many that are all unknown stand for the model's, in order.
        """
        found = {} if self.by_position else self.find(given)
        if not found and (by_order or self.by_position):
            return self.in_order(len(given), given)
        if repeated := [given[at] for at in found.values() if given.count(given[at]) > 1]:
            raise InputError(f"expected one column {repeated[0]!r}, got several")
        if missing := [each.name for each in self.columns if each.name not in found and not each.optional]:
            raise InputError(
                f"the model needs the column{'s' * (len(missing) > 1)} {some(missing)}; got {some(given)}"
            )
        return found

    def in_order(self, count: int, given: Sequence[str] = ()) -> dict[str, int]:
        """For ``count`` values that have no names."""
        if count != len(self.columns):
            got = some(given) if given else f"{count} value{'s' * (count != 1)}"
            raise InputError(f"the model needs the {len(self.columns)} columns {some(self.names)}; got {got}")
        return {name: position for position, name in enumerate(self.names)}

    def having_seen(self, types: dict[str, pa.DataType], examples: dict[str, Any]) -> TableSpec:
        """With what a job or an example showed. An open table takes its columns from ``types``."""
        known = {column.name: column for column in self.columns}
        names = [*types, *(n for n in known if n not in types and known[n].type)] if self.is_open else known
        columns = []
        for column in (known.get(name) or ColumnSpec(name) for name in names):
            shown = types.get(column.name)
            seen = shown if column.type is None and shown not in (None, pa.null()) else column.seen
            if column.seen is not None and seen == pa.string() and _is_spelt_as_text(column.seen):
                column, seen = replace(column, type=column.seen), column.seen
            example = column.example if seen == column.seen or _fits(column.example, seen) else None
            columns.append(replace(column, seen=seen, example=examples.get(column.name, example)))
        return TableSpec(columns, self.is_open, self.by_position)


def _is_spelt_as_text(type: pa.DataType) -> bool:
    """In CSV and JSON."""
    return pa.types.is_temporal(type) or pa.types.is_boolean(type)


def _fits(example: Any, type: pa.DataType | None) -> bool:
    return isinstance(example, str) and type in (pa.string(), pa.large_string())


def is_table(batch: Mapping[str, Any]) -> bool:
    return isinstance(batch.get(TABLE), Table)


def table_in(specs: Specs | None) -> TableSpec | None:
    spec = (specs or {}).get(TABLE)
    return spec if isinstance(spec, TableSpec) else None


def some(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:30]) + ", ..." * (len(names) > 30) or "none"


@dataclass(frozen=True)
class Table:
    """A batch of rows. It passes for a tensor with one axis, so that it is cut, joined and retried like any."""

    arrow: pa.RecordBatch

    dtype = np.dtype("V0")
    ndim = 1

    @classmethod
    def of(cls, columns: dict[str, pa.Array]) -> Table:
        return cls(pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns)))

    @classmethod
    def joined(cls, parts: Sequence[Table]) -> Table:
        whole = pa.concat_tables([pa.table(part.arrow) for part in parts], promote_options="permissive")
        return cls.of({name: whole[name].combine_chunks() for name in whole.column_names})

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def nbytes(self) -> int:
        return self.arrow.nbytes

    def __len__(self) -> int:
        return self.arrow.num_rows

    def __getitem__(self, rows: slice | np.ndarray) -> Table:
        return Table(self.arrow[rows] if isinstance(rows, slice) else self.arrow.take(rows))

    def copy(self) -> Table:
        return self  # Arrow's data cannot be changed.
