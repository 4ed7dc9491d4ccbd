"""Keeping from the driver those of its first rows whose payloads hang or crash their codec."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ...codecs.base import Codec, DecodeOptions
from ...core.errors import ModelError
from ...models.outages import is_connection_failure
from ...models.pickling.pickled import Pickled
from ...reading.columns import ONE_COLUMN, Column, holds_payloads, payloads_of, spread_positions, unpack
from ...reading.values import is_envelope, is_payload, read_value
from ...sandbox.process import Death, Home, Verdict
from ...sandbox.stopwatch import TimeLimit
from ...scoring.plan import Steps
from ...scoring.shipped import LocalPickle, ShippedModel
from ...supervised.assignment import time_limit
from ...supervised.host import Host
from ...supervised.rows import Rows
from ...supervised.surroundings import Surroundings
from .supervised import TrialProcess

_ROWS_ASKED = 8


@dataclass(frozen=True)
class _Decode:
    rows: Rows
    cargo: ShippedModel
    options: DecodeOptions
    surroundings: Surroundings
    limit: TimeLimit

    def run(self, host: Host) -> None:
        self.surroundings.enter()
        codec, host.stopwatch.limit, unreachable = self.cargo.load_steps().codec, self.limit, 0
        for value in (
            value for column in _payload_columns(self.rows.columns) for value in payloads_of(column)
        ):
            try:
                if is_payload(value) or is_envelope(value) or isinstance(value, bytearray):
                    read_value(value, codec, self.options)
                    unreachable = 0
            except ModelError:
                raise
            except Exception as error:
                if (unreachable := unreachable + is_connection_failure(error)) > _ROWS_ASKED:
                    return


@dataclass
class Screen:
    process: TrialProcess
    codec: Codec | None
    options: DecodeOptions
    _hopeless: str | None = None

    def fetching(self, fetch: Callable[[int], Sequence[Column]]) -> Callable[[int], Sequence[Column]]:
        return lambda count: self._screened(Rows(fetch(count)))

    def _screened(self, rows: Rows) -> Sequence[Column]:
        """With null in place of each deadly row."""
        if self._hopeless:
            raise ModelError(self._hopeless)
        if not len(rows) or not _payload_columns(rows.columns) or (verdict := self._end_of(rows)) is None:
            return rows.columns
        ends: dict[int, Verdict | None] = {}
        for at in spread_positions(len(rows), _ROWS_ASKED):
            ends[at] = self._end_of(rows[at : at + 1])
        if len(ends) == _ROWS_ASKED and all(ends.values()):
            self._hopeless = f"no row can be decoded, so none is to blame. For each, {verdict}"
            raise ModelError(self._hopeless)
        is_deadly = [
            bool(ends[at] if at in ends else self._end_of(rows[at : at + 1])) for at in range(len(rows))
        ]
        return [_with_nulls(column, is_deadly) for column in rows.columns]

    def _end_of(self, rows: Rows) -> Verdict | None:
        steps = LocalPickle(Pickled(Steps(codec=self.codec), "the codec"))
        limit = time_limit(self.process.timeout, 0)
        with self.process.pool.borrowed(Home.here()) as link:
            try:
                cargo = link.offer(ShippedModel(steps, steps))
                link.prepare_for(self, _Decode(rows, cargo, self.options, self.process.surroundings(), limit))
            except Death as death:
                return death.verdict
        return None


def _payload_columns(columns: Sequence[Column]) -> list[Column]:
    return [part for column in columns for part in unpack(ONE_COLUMN, [column])[1] if holds_payloads(part)]


def _with_nulls(column: Column, mask: list[bool]) -> Column:
    if isinstance(column, list):
        return [None if is_null else value for value, is_null in zip(column, mask, strict=True)]
    return column.take(pa.array([None if is_null else at for at, is_null in enumerate(mask)], pa.int64()))
