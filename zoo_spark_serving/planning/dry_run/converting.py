"""Finding the columns of a table that need another dtype than ``toPandas()`` gives them.

The model is asked, and nothing is guessed from its class. A conversion is kept only if the model then accepts rows
that it refused, or its encoders know values that they did not know, and nothing else gets worse.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...checks import probes
from ...checks.comparing import Answers
from ...checks.encoders import Unknown
from ...core.columns.conversions import (
    AS_NUMBERS,
    AS_TEXT,
    CONVERSIONS,
    DOUBLES,
    FORMS,
    NULL_AS_NAN,
    NULL_AS_NONE,
    WITH_INDEX,
)
from ...core.columns.frames import frame_of, has_own_index
from ...core.columns.table import NUMBER, TABLE, WHOLE_TABLE, Table, TableSpec, is_series, type_of_cells
from ...core.errors import ConfigError
from ...reading.blocks import Block, Failures
from ...reading.tables import changes_with_nulls, fit_table
from ...scoring.dry_run import DryRun

_ROWS_TRIED = (8, 64, 512)
_QUICK_SECONDS, _SLOW_SECONDS = 0.02, 0.25
MOST_COLUMNS = 24
"""No more columns than this are tried one by one."""
_MOST_ROUNDS = 4
_NULL_MARKS = (NULL_AS_NONE, NULL_AS_NAN)
_SAME = 1e-9


class Response(NamedTuple):
    answers: Answers | None
    """None where the model refused the rows."""
    unknown: Unknown

    @property
    def is_perfect(self) -> bool:
        return self.answers is not None and not any(self.unknown.values())

    def knows_more_than(self, other: Response) -> bool:
        return any(count < other.unknown.get(key, 0) for key, count in self.unknown.items())

    def gains_on(self, before: Response) -> bool:
        return self.knows_more_than(before) or (before.answers is None and self.answers is not None)

    def is_like(self, other: Response) -> bool:
        if self.answers is None or other.answers is None:
            return self.answers is other.answers
        return bool(other.answers.gaps(self.answers).max() <= _SAME)

    def loses_on(self, before: Response) -> bool:
        if before.answers is None or before.knows_more_than(self):
            return before.knows_more_than(self)
        return self.answers is None or not (self.knows_more_than(before) or self.is_like(before))


def fitted_parts(table: Table, spec: TableSpec) -> list[Block]:
    """The rows as a worker would give them to the model. Those that fit no such block are left out."""
    chosen = table.renamed({name: name for name in spec.names if name in table.columns})
    return list(fit_table(Block.of_rows(np.arange(len(table)), probes.as_batch(chosen)), spec, Failures()))


def response_to(run: DryRun, spec: TableSpec, table: Table) -> Response:
    parts, unknown = fitted_parts(table, spec), Unknown()
    answers: list[Answers] = []
    for part in parts:
        # Never one row alone: a step that takes the frame for a list of its column names would answer that.
        got, counts = run.watched({TABLE: spec}, part.tensors, min_batch=len(table.columns) == 1 and 2)
        unknown |= {key: unknown.get(key, 0) + count for key, count in counts.items()}
        if got is None:
            return Response(None, unknown)
        answers.append(got)
    is_whole = sum(map(len, parts)) == len(table)
    return Response(Answers.joined(answers, [part.rows for part in parts]) if is_whole else None, unknown)


def affordable(run: DryRun, spec: TableSpec, table: Table) -> Table:
    """As many of the rows as the model scores in a moment. Most take hundreds in the time of one."""
    table, before = probes.most_telling_first(table), _SLOW_SECONDS / 2
    most = _ROWS_TRIED[-1] if run.is_in_this_process else _ROWS_TRIED[0]  # There a row may hang or crash.
    table = table[: min(run.most_at_once(probes.as_batch(table[:1])), most)]
    if len(table) == 1 and response_to(run, spec, table).answers is None:  # Some steps refuse a lone row.
        return table if response_to(run, spec, table[[0, 0]]).answers is None else table[[0, 0]]
    for size, larger in itertools.pairwise(_ROWS_TRIED):
        if len(table) <= size:
            return table
        started = time.perf_counter()
        response_to(run, as_beside_nulls(spec, table, whole_numbers(spec, table)), table[:size])
        seconds = time.perf_counter() - started
        if seconds > max(_QUICK_SECONDS, 2 * before):
            return table[: max(size * size // larger, _ROWS_TRIED[0])]
        before = seconds
    return table


def with_conversions(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """``table`` has some rows as they came."""
    if has_own_index(table) and not run.steps.preprocess:
        indexed = spec.converting([WHOLE_TABLE], WITH_INDEX)
        plain = response_to(run, indexed, table)
        spec = spec if plain.answers is None or plain.is_like(response_to(run, spec, table)) else indexed
    for _ in range(_MOST_ROUNDS):
        search = _Search.start(run, spec, table)
        if all(each.is_perfect for each in search.before) or (better := search.better_spec()) is None:
            break
        spec = better
    return spec


def whole_numbers(spec: TableSpec, table: Table) -> list[str]:
    """The integer and boolean columns that reach the model uncast."""
    names = (each.name for each in spec.columns if each.type in (None, NUMBER) and each.name in table.columns)
    return [name for name in names if changes_with_nulls(table.columns[name])]


def as_beside_nulls(spec: TableSpec, table: Table, names: Sequence[str]) -> TableSpec:
    """As ``toPandas()`` has a column with a null: all its integers are floats, and all its booleans are objects."""
    uncast = {each.name for each in spec.columns if each.type is None}
    flags = [name for name in names if pa.types.is_boolean(table.columns[name].type) and name in uncast]
    return spec.converting(names, DOUBLES).converting(flags, NULL_AS_NONE)


def accepted_rows(run: DryRun, spec: TableSpec, table: Table) -> tuple[np.ndarray, list[int]]:
    return probes.sorted_out(lambda rows: response_to(run, spec, table[rows]).answers is not None, len(table))


@dataclass
class _Search:
    """One round, which looks for one conversion."""

    run: DryRun
    spec: TableSpec
    trials: list[Table]
    """The rows that the model accepts, a few that it refuses, and then rows into which a null was put."""
    before: list[Response]
    own_trials: int
    """How many of them hold the job's rows unchanged."""

    @classmethod
    def start(cls, run: DryRun, spec: TableSpec, table: Table) -> _Search:
        search = cls(run, spec, [table], [response_to(run, spec, table)], 1)
        if search.before[0].answers is None:
            accepted, refused = accepted_rows(run, spec, table)
            trials = [table[accepted]] * bool(len(accepted)) + [table[[row]] for row in refused[:3]]
            search = cls(run, spec, trials, [response_to(run, spec, each) for each in trials], len(trials))
        if search.before and search.before[0].answers is not None:
            search._add_rows_with_nulls(search.trials[0][:1])
        return search

    def _add_rows_with_nulls(self, row: Table) -> None:
        """A null may come later, and the model may know it as None or as NaN."""
        marked = self._columns_for(NULL_AS_NONE, row)[:MOST_COLUMNS]
        with_nulls = [probes.with_null(row, name, 0) for name in marked]
        for trials in ([Table.joined(with_nulls)], with_nulls) if marked else ():
            responses = [response_to(self.run, self.spec, each) for each in trials]
            if trials is with_nulls or responses[0].answers is not None or len(marked) == 1:
                self.trials, self.before = self.trials + trials, self.before + responses
                return

    def better_spec(self) -> TableSpec | None:
        if not self.trials:
            return None
        for other in self._other_forms():
            if self._is_better(other, self.own_trials):
                return other
        for conversion in CONVERSIONS:
            if (better := self._with(conversion)) is not None:
                return better
        return self._with_dates_and_decimals()

    def _other_forms(self) -> Iterator[TableSpec]:
        """For an estimator that does not say what it takes."""
        if (
            (later := self.run.info.later_columns) is None
            or not self.spec.is_open
            or self.run.steps.preprocess
        ):
            return
        known = [self.spec.columns[position] for position in later.find(self.spec.names).values()]
        others = [column for column in self.spec.columns if column not in known]
        for columns in ([*known, *others], known) if known else ():
            if tuple(columns) != self.spec.columns:
                yield self.spec.with_columns(columns)
        if self.before[0].answers is None:
            yield from (self.spec.converting([WHOLE_TABLE], form) for form in FORMS)

    def _with(self, conversion: str) -> TableSpec | None:
        """The conversion, for as few columns as will do."""
        count = len(self.trials) if conversion in _NULL_MARKS else self.own_trials
        if not (names := self._columns_for(conversion, self.trials[0])):
            return None
        gains, loses = self._judged(self.spec.converting(names, conversion), count)
        if len(names) > MOST_COLUMNS or len(names) == 1:
            chosen = names * (gains and not loses)
        elif gains or self.before[0].answers is None:
            chosen = [
                name for name in names if self._is_better(self.spec.converting([name], conversion), count)
            ]
            chosen = chosen or self._fewest(names, conversion, count) * (gains and not loses)
        else:
            chosen = []
        if chosen and conversion in (AS_TEXT, AS_NUMBERS):  # Text would have to get its padding zeros back.
            raise ConfigError(
                f"column {chosen[0]!r}: expected {conversion}, as the model was fitted on; cast it first, or for "
                "CSV or JSON give a row with such a value as example= (--example)"
            )
        return self.spec.converting(chosen, conversion) if chosen else None

    def _fewest(self, names: list[str], conversion: str, count: int) -> list[str]:
        """For columns that help only together."""
        for name in list(names):
            rest = [each for each in names if each != name]
            names = rest if self._is_better(self.spec.converting(rest, conversion), count) else names
        return names

    def _with_dates_and_decimals(self) -> TableSpec | None:
        """A model that was fitted outside Spark may refuse both, so that neither conversion helps alone."""
        types = {name: type_of_cells(cells) for name, cells in self.trials[0].columns.items()}
        dates = [name for name, type in types.items() if pa.types.is_date(type)]
        decimals = [name for name, type in types.items() if pa.types.is_decimal(type)]
        both = self.spec.converting(dates, "datetime64").converting(decimals, DOUBLES)
        return both if dates and decimals and self._is_better(both, self.own_trials) else None

    def _columns_for(self, conversion: str, table: Table) -> list[str]:
        """Those that the conversion changes. The user's own DataFrame has its own marks for missing values."""
        found, taken = [], dict(self.spec.conversions)
        for column in (each for each in self.spec.columns if each.name in table.columns):
            cells = table.columns[column.name]
            is_open = column.type is None or conversion not in (
                AS_TEXT,
                AS_NUMBERS,
                "datetime64",
                "dates",
                "category",
            )
            is_new = taken.get(column.name) != conversion and not (
                is_series(cells) and conversion in _NULL_MARKS
            )
            is_cast = column.type == NUMBER and conversion in _NULL_MARKS
            if is_open and is_new and not is_cast and CONVERSIONS[conversion].fits(type_of_cells(cells)):
                with contextlib.suppress(ValueError, TypeError, pa.ArrowException):
                    frame_of(
                        replace(
                            table.renamed({column.name: column.name}), conversions={column.name: conversion}
                        )
                    )
                    found.append(column.name)
        return found

    def _is_better(self, spec: TableSpec, count: int) -> bool:
        return self._judged(spec, count) == (True, False)

    def _judged(self, spec: TableSpec, count: int) -> tuple[bool, bool]:
        """Whether it gains on any of the first ``count`` trials, and whether it loses on any trial."""
        after = {
            at: response_to(self.run, spec, self.trials[at])
            for at in range(count)
            if not self.before[at].is_perfect
        }
        if not any(response.gains_on(self.before[at]) for at, response in after.items()):
            return False, False
        responses = (
            after.get(at) or response_to(self.run, spec, trial) for at, trial in enumerate(self.trials)
        )
        return True, any(each.loses_on(before) for each, before in zip(responses, self.before, strict=True))
