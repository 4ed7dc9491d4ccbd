"""From a column of messages to blocks, by way of the events in them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ...codecs.base import Codec
from ...codecs.detection import is_request
from ...codecs.formats import CODECS
from ...core.columns.reading import is_list
from ...core.columns.table import table_in
from ...core.errors import DecodeError, describe
from ...core.tensors import STRING, Specs
from ..blocks import Block, Failures
from ..columns import ONE_COLUMN, Column, payloads_of
from ..conform import Fitter
from ..inputs import InputReader, reader_for
from ..payloads import Origin
from ..tables import TableReader
from .documents import Document, DocumentReader
from .fields import ABSENT, parts_of, texts_of, values_at
from .picking import Picker
from .spec import Events

_JSON = Origin(CODECS["json"], None)


@dataclass
class EventSlice:
    """What a slice's events hold besides the model's inputs."""

    spec: Events
    count: int
    keys: dict[str, np.ndarray] = field(default_factory=dict)
    kept: dict[str, pa.Array] = field(default_factory=dict)
    events: int = 0
    absent: dict[str, int] = field(default_factory=dict)
    missing: dict[int, list[str]] = field(default_factory=dict)

    def blame_missing_values(self, failures: Failures) -> None:
        """Whether a model takes a missing value shows only when it gets one. If not, the event is at fault."""
        for row in self.missing.keys() & failures.by_row.keys():
            stage, message = failures.by_row[row]
            if stage in ("preprocess", "model"):
                names = ", ".join(map(repr, self.missing[row]))
                failures.by_row[row] = "input", f"the event has no value for {names}, and {message}"

    def columns(self) -> list[pa.Array]:
        """As ``Events.results`` lists them."""
        counts = [self.events, *(self.absent.get(name, 0) for name in self.spec.counted)]
        absent = pa.concat_arrays([pa.array([counts]), pa.nulls(self.count - 1, pa.list_(pa.int64()))])
        nothing = pa.nulls(self.count, pa.string())
        kept = [self.kept.get(name, nothing) for name in self.spec.keep]
        return [pa.StructArray.from_arrays(kept, list(self.spec.keep)), absent] if kept else [absent]


class EventReader:
    def __init__(self, spec: Events, codec: Codec | None, fitter: Fitter) -> None:
        self._spec, self._table = spec, table_in(fitter.specs)
        self._documents = DocumentReader(fitter.limits, spec.registry)
        self._picker = Picker(spec, fitter.specs, fitter.takes_missing, fitter.binder)
        self._of_fields = reader_for(spec.source, codec or _literal_text(fitter.specs), fitter)
        self._of_requests = reader_for(
            dataclasses.replace(ONE_COLUMN, for_table=bool(self._table)), codec, fitter
        )
        self._takes_json = codec is None or codec.name == "json"
        self._lists = (
            {each.name for each in self._table.columns if is_list(each.likely_type)} if self._table else set()
        )

    def read(
        self, columns: Sequence[Column], failures: Failures, origins: dict[int, Origin] | None
    ) -> tuple[EventSlice, Iterator[Block]]:
        spec, payloads, found = self._spec, payloads_of(columns[0]), EventSlice(self._spec, len(columns[0]))
        needs_events = spec.input_fields or spec.keep or spec.keys
        documents = self._documents.read(payloads) if needs_events else [{} for _ in payloads]
        self._note_others(documents, found)
        holders: list[Any] = self._picker.holders(documents, spec.within) if spec.within else documents
        rows, others = self._sorted(holders, payloads)
        blocks = self._read_events(rows, [holders[row] for row in rows], columns[1:], failures, found)
        if origins is not None:
            origins.update(dict.fromkeys(rows, _JSON))
        requests = [row for row in others if self._is_for_another_reader(holders[row], payloads[row])]
        for row in set(others).difference(requests):
            failures.add(
                [row], "decode" if isinstance(holders[row], DecodeError) else "input", describe(holders[row])
            )
        if requests:
            values = columns[0].take(requests) if spec.within is None else [holders[row] for row in requests]
            blocks = itertools.chain(
                blocks, _of_rows(self._of_requests, [values], np.array(requests), failures, origins)
            )
        return found, blocks

    def _note_others(self, documents: list[Document], found: EventSlice) -> None:
        """The kept fields and the routing keys, which even a message that fails may have."""
        spec, events = self._spec, [each if type(each) is dict else {} for each in documents]
        found.events = list(map(type, documents)).count(dict)
        for name, path in spec.keep.items():
            values = values_at(events, path, parts_of(path))
            found.absent[path] = values.count(ABSENT) - len(events) + found.events
            found.kept[name] = pa.array(texts_of(values, spec.keeps_json), pa.string())
        for name in spec.keys:
            found.keys[name] = np.array(texts_of(values_at(events, name, parts_of(name)), False), object)

    def _sorted(self, holders: list[Any], payloads: list[Any]) -> tuple[list[int], list[int]]:
        """The rows from which fields are picked, and the others."""
        if self._spec.or_requests:
            are_events = [self._is_an_event(*each) for each in zip(holders, payloads, strict=True)]
        else:
            are_events = [type(holder) is dict for holder in holders]
        return np.flatnonzero(are_events).tolist(), np.flatnonzero(np.logical_not(are_events)).tolist()

    def _is_an_event(self, holder: Any, payload: Any) -> bool:
        """Not a request, which has a protocol's keys, or a list of several rows' values under each name."""
        if type(holder) is not dict:
            return False
        if self._documents.is_framed(payload) or self._spec.columns:
            return True
        if self._table is None or not self._takes_json:
            return False
        names = self._spec.source.columns
        if all(type(holder.get(name, [])) is not list for name in names):
            return True
        values = ((name, self._picker.values([holder], name)[0]) for name in names)
        has_a_cell = any(
            value is not ABSENT and _is_a_cell(value, name in self._lists) for name, value in values
        )
        return has_a_cell and not is_request(holder)

    def _is_for_another_reader(self, holder: Any, payload: Any) -> bool:
        if self._spec.within is not None or self._spec.columns:
            return not isinstance(holder, Exception)
        return self._spec.or_requests and not self._documents.is_framed(payload)

    def _read_events(
        self,
        rows: list[int],
        events: list[dict[str, Any]],
        columns: Sequence[Column],
        failures: Failures,
        found: EventSlice,
    ) -> Iterator[Block]:
        picks, at = self._picker.pick(events), np.array(rows, np.int64)
        found.absent |= picks.absent
        found.missing = {rows[position]: names for position, names in picks.missing.items()}
        for position, failure in picks.failures.by_row.items():
            failures.add([rows[position]], *failure)
        good = np.flatnonzero(~picks.failures.mask(len(rows)))
        by_name = {name: _taken(each, good) for name, each in picks.columns.items()}
        by_name |= {
            name: _taken(each, at[good]) for name, each in zip(self._spec.columns, columns, strict=True)
        }
        inputs = [by_name[name] for name in self._spec.source.columns]
        return _of_rows(self._of_fields, inputs, at[good], failures, None) if len(good) else iter(())


def _is_a_cell(value: Any, takes_a_list: bool) -> bool:
    if type(value) is not list:
        return True
    return takes_a_list and not any(type(item) is list for item in value)


def _literal_text(specs: Specs) -> Codec | None:
    """A field's text is meant as it is, even where it looks like a request."""
    is_text = [spec.dtype == STRING for spec in specs.values()]
    return CODECS["text"] if any(is_text) and not any(spec.shape for spec in specs.values()) else None


def _taken(column: Column, rows: np.ndarray) -> Column:
    if len(rows) == len(column):
        return column
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column.take(rows)


def _of_rows(
    reader: InputReader | TableReader,
    columns: Sequence[Column],
    rows: np.ndarray,
    failures: Failures,
    origins: dict[int, Origin] | None,
) -> Iterator[Block]:
    """Reads ``columns``, which hold only these ``rows`` of the slice."""
    own, own_origins = Failures(failures.attempt), dict[int, Origin]()
    for block in reader.read(columns, own, None if origins is None else own_origins):
        yield Block(rows[block.rows], block.slots, block.tensors)
    for position, failure in own.by_row.items():
        failures.add([rows[position]], *failure)
    if origins is not None:
        origins.update({int(rows[position]): origin for position, origin in own_origins.items()})
