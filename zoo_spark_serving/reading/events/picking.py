"""The model's inputs out of events, as columns for the readers that a DataFrame's columns go to."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.table import TableSpec, some, table_in
from ...core.errors import InputError
from ...core.tensors import BYTES, STRING, Specs, TensorSpec
from ..binder import Binder
from ..blocks import Failures
from ..columns import Column
from ..tables import named_columns
from . import tensors
from .fields import ABSENT, Absent, parts_of, values_at, values_of_all
from .spec import Events


@dataclass
class Picks:
    """Of some events. Rows are counted among those."""

    columns: dict[str, Column] = field(default_factory=dict)
    failures: Failures = field(default_factory=Failures)
    absent: dict[str, int] = field(default_factory=dict)
    """How many events lack each field."""
    missing: dict[int, list[str]] = field(default_factory=dict)
    """By row: the fields that reach the model as missing values."""


class Picker:
    def __init__(self, events: Events, specs: Specs, takes_missing: bool, binder: Binder) -> None:
        self._events, self._takes_missing, self._table = events, takes_missing, table_in(specs)
        self._specs = {} if self._table else _specs_by_field(events, specs, binder)
        self._types = _types_by_field(events, self._table) if self._table else {}
        self._spellings = functools.lru_cache(256)(self._spellings_in)

    def pick(self, events: list[dict[str, Any]]) -> Picks:
        picks, names = Picks(), list(dict.fromkeys(self._events.input_fields))
        found = values_of_all(events, names)
        values = {name: found.get(name) or self.values(events, name) for name in names}
        gaps = {name: rows for name, each in values.items() if (rows := _gaps(each))}
        self._refuse_strangers(events, values, gaps, picks)
        for name, each in values.items():
            self._fill(name, each, gaps.get(name, []), events, picks)
            picks.columns[name] = (
                self._for_table(name, each) if self._table else self._for_tensor(name, each, picks.failures)
            )
        return picks

    def holders(self, documents: list[Any], name: str) -> list[Any]:
        """What each event has in the field ``name``, or else the reason why it has nothing."""
        values = values_at([each if type(each) is dict else {} for each in documents], name, parts_of(name))
        for row in _gaps(values):
            event, is_null = documents[row], values[row] is None
            if type(event) is dict:
                event = InputError(_is_null(name) if is_null else _lacks([name], event))
            values[row] = event
        return values

    def values(self, events: list[dict[str, Any]], name: str) -> list[Any]:
        if not (self._events.or_requests and self._table):
            return values_at(events, name, parts_of(name))
        # A model's own names may hold anything, and match in any case, as they do in a DataFrame.
        values = values_at(events, name, name.split("."))
        if Absent in set(map(type, values)):
            for row, event in enumerate(events):
                if values[row] is ABSENT and (spelt := self._spellings(tuple(event)).get(name)):
                    values[row] = event[spelt]
        return values

    def _spellings_in(self, keys: tuple[str, ...]) -> dict[str, str]:
        assert isinstance(self._table, TableSpec)
        return {name: keys[position] for name, position in self._table.find(keys).items()}

    def _refuse_strangers(
        self,
        events: list[dict[str, Any]],
        values: Mapping[str, list[Any]],
        gaps: Mapping[str, list[int]],
        picks: Picks,
    ) -> None:
        """An event with none of the fields is of another kind, whatever the model would make of it."""
        if len(values) > 1 and len(gaps) == len(values):
            for row in min(gaps.values(), key=len):
                if all(each[row] is ABSENT for each in values.values()):
                    picks.failures.add([row], "input", _lacks(list(values), events[row]))

    def _fill(
        self, name: str, values: list[Any], gaps: list[int], events: list[dict[str, Any]], picks: Picks
    ) -> None:
        """Leaves None in each gap, and fails the rows in which the model cannot have one."""
        picks.absent[name] = sum(values[row] is ABSENT for row in gaps)
        for row in gaps:
            if values[row] is ABSENT and not self._may_be_absent(name):
                advice = f"; if it may be absent, pass optional=[{name!r}] (--optional)" * self._takes_null(
                    name
                )
                picks.failures.add([row], "input", _lacks([name], events[row]) + advice)
            elif not self._takes_null(name):
                picks.failures.add([row], "input", _is_null(name))
            picks.missing.setdefault(row, []).append(name)
            values[row] = None

    def _may_be_absent(self, name: str) -> bool:
        """A misspelt name must not pass for a missing value, so only the user or the model can allow it."""
        own = self._table.columns if self._table else ()
        return name in self._events.optional or any(each.optional and each.name == name for each in own)

    def _takes_null(self, name: str) -> bool:
        spec = self._specs.get(name)
        is_a_float = spec is not None and not spec.shape and spec.dtype.startswith("float")
        return bool(self._table) or (is_a_float and (self._takes_missing or name in self._events.optional))

    def _for_table(self, name: str, values: list[Any]) -> Column:
        from .times import in_zone  # which needs pandas

        return in_zone(values, self._types.get(name, pa.null()), self._events.zone)

    def _for_tensor(self, name: str, values: list[Any], failures: Failures) -> Column:
        spec = self._specs.get(name)
        if spec is None or spec.dtype in (STRING, BYTES):
            return values
        if spec.shape:
            return tensors.arrays(values, np.dtype(spec.dtype))
        return tensors.numbers(
            values,
            np.dtype(spec.dtype),
            lambda row, why: failures.add([row], "input", f"field {name!r}: {why}"),
        )


def _specs_by_field(events: Events, specs: Specs, binder: Binder) -> dict[str, TensorSpec]:
    """What each field must hold. Nothing for one field that holds several inputs."""
    source, first = events.source, next(iter(specs.values()))
    if source.kind == "features":
        return dict.fromkeys(source.columns, TensorSpec(first.dtype))
    if source.kind == "column":
        return {source.columns[0]: first} if len(specs) == 1 else {}
    fed = binder.inputs(source.inputs, list(specs), source.is_list)
    return {name: specs[input] for name, input in zip(source.columns, fed, strict=True)}


def _types_by_field(events: Events, table: TableSpec) -> dict[str, pa.DataType]:
    source = events.source
    found = named_columns(source, table, [pa.null()] * len(source.columns)) or {}
    return {
        source.columns[found[each.name]]: each.likely_type for each in table.columns if each.name in found
    }


def _gaps(values: list[Any]) -> list[int]:
    if set(map(type, values)).isdisjoint((Absent, type(None))):
        return []
    return [row for row, value in enumerate(values) if value is None or value is ABSENT]


def _is_null(name: str) -> str:
    return f"field {name!r}: expected a value, got null"


def _lacks(names: list[str], event: dict[str, Any]) -> str:
    """Shows the keys at the place where the first name's path ends."""
    place: Any = event
    path = []
    for part in names[0].split(".")[:-1]:
        if type(place) is not dict or part not in place:
            break
        place = place[part]
        path.append(part)
    where = repr(".".join(path)) if path else "the event"
    found = (
        f"has {some(list(place))}"
        if type(place) is dict
        else f"is {'null' if place is None else 'no object'}"
    )
    return f"expected the field{'s' * (len(names) > 1)} {some(names)}, but {where} {found}"
