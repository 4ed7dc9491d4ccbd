"""Finding the columns of a table that a model needs in another dtype than ``toPandas()`` gives them.

Nothing is guessed from the model's class. The driver tries each of ``frames.CONVERSIONS`` on some of the job's rows.
A conversion helps if the model then accepts rows that it refused, or its encoders know values that they did not know.
The driver keeps a conversion that helps and makes nothing worse. It repeats that until the model accepts every row and
knows every value, or until no conversion helps.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ...checks import probes
from ...checks.comparing import TOLERANCE, TrialOutputs
from ...checks.encoders import Unknown
from ...core.columns.frames import (
    AS_NUMBERS,
    AS_TEXT,
    CONVERSIONS,
    DOUBLES,
    FLOATS_INSIDE,
    FORMS,
    NULL_AS_NAN,
    NULL_AS_NONE,
    WITH_INDEX,
    frame_of,
    has_own_index,
    table_of,
)
from ...core.columns.table import (
    NUMBER,
    TABLE,
    WHOLE_TABLE,
    Table,
    TableSpec,
    integer_parts,
    is_series,
    type_of_cells,
)
from ...core.errors import ConfigError
from ...reading.base import Block, Failures
from ...reading.tables import fit_table
from ...scoring.dry_run import DryRun

MOST_COLUMNS = 24
"""At most this many columns are tried one by one. If there are more, they are converted all together or not at all."""
_MOST_CONVERSIONS = 4
"""The search stops after it has found this many conversions, each for any number of columns."""
_ROWS_TRIED = (8, 64, 512)
"""The numbers of rows in a trial, in the order in which they are timed."""
_QUICK_SECONDS, _FIRST_CALL_SECONDS = 0.02, 0.25
"""A trial gets more rows for as long as a call is quick, or takes at most twice as long as the one before."""
_SAME = 1e-9
"""Two answers count as the same if they differ by no more than this share."""
_OF_NULLS = (NULL_AS_NONE, NULL_AS_NAN)
_OF_UNCAST_COLUMNS = (AS_TEXT, AS_NUMBERS, "datetime64", "dates", "category")
"""These conversions are not tried on a column whose fitted type is known."""


class Response(NamedTuple):
    """What the model made of some rows."""

    answers: TrialOutputs | None
    """None if the model refused the rows."""
    unknown: Unknown
    """How many values each of the model's encoders did not know, by column."""

    @property
    def is_perfect(self) -> bool:
        return self.answers is not None and not any(self.unknown.values())

    def is_like(self, other: Response) -> bool:
        if self.answers is None or other.answers is None:
            return self.answers is other.answers
        return bool(other.answers.gaps(self.answers).max() <= _SAME)

    def knows_more_than(self, other: Response) -> bool:
        """Whether some encoder met fewer unknown values here."""
        return any(count < other.unknown.get(key, 0) for key, count in self.unknown.items())

    def gains_on(self, before: Response) -> bool:
        return self.knows_more_than(before) or (before.answers is None and self.answers is not None)

    def loses_on(self, before: Response) -> bool:
        """Whether an encoder knows less, or rows are now refused, or their answers changed for no known reason."""
        if before.knows_more_than(self):
            return True
        if before.answers is None:
            return False
        return self.answers is None or not (self.knows_more_than(before) or self.is_like(before))


def fitted_parts(table: Table, spec: TableSpec) -> list[Block]:
    """The blocks in which a worker would give these rows to the model. Rows that do not fit are left out."""
    chosen = table.renamed({name: name for name in spec.names if name in table.columns})
    return list(fit_table(Block.of_batch(probes.as_batch(chosen)), spec, Failures()))


def response_to(run: DryRun, spec: TableSpec, table: Table) -> Response:
    """Scores the rows as a worker would under ``spec``."""
    parts, unknown = fitted_parts(table, spec), Unknown()
    # A step may iterate over the frame, and so get its column names. With one column and one row, that would
    # pass for the right number of answers. So such a row is scored twice over.
    min_batch = 2 if len(table.columns) == 1 else 1
    answers: list[TrialOutputs] = []
    for part in parts:
        got, counts = run.watched({TABLE: spec}, part.tensors, min_batch)
        unknown |= {key: unknown.get(key, 0) + count for key, count in counts.items()}
        if got is None:
            return Response(None, unknown)
        answers.append(got)
    is_whole = sum(map(len, parts)) == len(table)
    return Response(
        TrialOutputs.joined(answers, [part.rows for part in parts]) if is_whole else None, unknown
    )


def accepted_rows(run: DryRun, spec: TableSpec, table: Table) -> tuple[np.ndarray, list[int]]:
    """The positions of the rows that the model accepts, and of some that it refuses."""
    return probes.accepted_and_refused(
        lambda rows: bool(response_to(run, spec, table[rows]).answers), len(table)
    )


def affordable_rows(run: DryRun, spec: TableSpec, table: Table) -> Table:
    """Returns as many of the rows as the model can score quickly.

    Most models score hundreds of rows in about the time that they need for one.
    """
    table, before = probes.nulls_first(table), _FIRST_CALL_SECONDS / 2
    # In a supervised process any row may hang or crash, which is slow, so few are tried there.
    most = _ROWS_TRIED[-1] if run.is_in_this_process else _ROWS_TRIED[0]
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


def whole_numbers(spec: TableSpec, table: Table) -> list[str]:
    """The columns that reach the model with integers or booleans, whose dtype a null would change."""
    cells = {each.name: table.columns.get(each.name) for each in spec.columns if each.type in (None, NUMBER)}
    types = {name: each.type for name, each in cells.items() if isinstance(each, pa.Array)}
    return [name for name, type in types.items() if integer_parts(type) or pa.types.is_boolean(type)]


def as_beside_nulls(spec: TableSpec, table: Table, names: Sequence[str]) -> TableSpec:
    """Converts these columns as ``toPandas()`` does if they have a null: integers to floats, booleans to objects."""
    uncast = {each.name for each in spec.columns if each.type is None}
    flags = [name for name in names if pa.types.is_boolean(table.columns[name].type) and name in uncast]
    nested = [name for name in names if pa.types.is_nested(table.columns[name].type)]
    return spec.converting(names, DOUBLES).converting(flags, NULL_AS_NONE).converting(nested, FLOATS_INSIDE)


def with_conversions(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """Adds the conversions that the model needs. ``table`` holds some of the job's rows, unconverted."""
    if has_own_index(table) and not run.steps.preprocess:
        indexed = spec.converting([WHOLE_TABLE], WITH_INDEX)
        plain = response_to(run, indexed, table)
        if plain.answers is not None and not plain.is_like(response_to(run, spec, table)):
            spec = indexed
    for _ in range(_MOST_CONVERSIONS):
        if (better := _ConversionSearch(run, spec, table).better_spec()) is None:
            break
        spec = better
    return spec


class _Trial(NamedTuple):
    """Some rows, and the model's response to them before a further conversion."""

    rows: Table
    before: Response
    has_added_nulls: bool = False


class _ConversionSearch:
    """Looks for one more conversion that improves on ``spec``."""

    def __init__(self, run: DryRun, spec: TableSpec, table: Table) -> None:
        """Sets up the trials. Refused rows are tried alone, since one bad row makes the model refuse a whole batch."""
        self._run, self._spec = run, spec
        self._trials = [self._trial(table)]
        if self._trials[0].before.answers is None:
            accepted, refused = accepted_rows(run, spec, table)
            groups = [accepted, *(np.array([row]) for row in refused[:3])]
            self._trials = [self._trial(table[rows]) for rows in groups if len(rows)]
        self._accepts_some = bool(self._trials) and self._trials[0].before.answers is not None
        if self._accepts_some:
            self._trials += self._trials_with_nulls(self._trials[0].rows[:1])

    def better_spec(self) -> TableSpec | None:
        """Returns the spec with one more change that helps, or None if no change is needed or none helps."""
        if all(trial.before.is_perfect for trial in self._trials):
            return None
        for other in self._other_forms():
            if self._is_better(other):
                return other
        for conversion in CONVERSIONS:
            if not (names := self._columns_that_need(conversion)):
                continue
            if conversion in (AS_TEXT, AS_NUMBERS):  # The user must cast, since 1067 may have been "01067".
                raise ConfigError(
                    f"column {names[0]!r}: expected {conversion}, as the model was fitted on; cast it first, or for "
                    "CSV or JSON give a row with such a value as example= (--example)"
                )
            return self._spec.converting(names, conversion)
        return self._with_dates_and_decimals()

    def _trial(self, rows: Table, has_added_nulls: bool = False) -> _Trial:
        return _Trial(rows, response_to(self._run, self._spec, rows), has_added_nulls)

    def _trials_with_nulls(self, row: Table) -> list[_Trial]:
        """Makes trials from copies of the row, each with a null in one column.

        A later row of the job may have a null, and the model may recognise a null only as None, or only as NaN.
        """
        rows = [
            probes.with_null(row, name, 0) for name in self._convertible(NULL_AS_NONE, row)[:MOST_COLUMNS]
        ]
        if len(rows) > 1 and (together := self._trial(Table.joined(rows), True)).before.answers is not None:
            return [together]
        return [self._trial(each, True) for each in rows]

    def _other_forms(self) -> Iterator[TableSpec]:
        """Yields other specs to try for a Pipeline whose first step records no column names.

        The first ones put the columns in the order of a later step. If the model accepts no row, they are followed by
        one for each of the ``FORMS``.
        """
        spec, later = self._spec, self._run.info.later_columns
        if later is None or not spec.is_open or self._run.steps.preprocess:
            return
        known = [spec.columns[position] for position in later.find(spec.names).values()]
        others = [column for column in spec.columns if column not in known]
        for columns in ([*known, *others], known) if known else ():
            if tuple(columns) != spec.columns:
                yield spec.with_columns(columns)
        if not self._accepts_some:
            yield from (spec.converting([WHOLE_TABLE], form) for form in FORMS)

    def _columns_that_need(self, conversion: str) -> list[str]:
        """Returns the fewest columns for which the conversion helps. The list is empty if it does not help."""
        is_of_nulls = conversion in _OF_NULLS

        def helps(names: list[str]) -> bool:
            return self._is_better(self._spec.converting(names, conversion), is_of_nulls)

        if not (names := self._convertible(conversion, self._trials[0].rows)):
            return []
        if len(names) == 1 or len(names) > MOST_COLUMNS:
            return names if helps(names) else []
        # Converting all at once rules out most conversions in one call. But if the model accepts no row, a column
        # that must not be converted can hide the gain.
        if self._accepts_some and not self._gains(self._spec.converting(names, conversion), is_of_nulls):
            return []
        if (each_alone := [name for name in names if helps([name])]) or not helps(names):
            return each_alone
        for name in list(names):  # They help only together, so those that are not needed are dropped.
            if helps(rest := [each for each in names if each != name]):
                names = rest
        return names

    def _with_dates_and_decimals(self) -> TableSpec | None:
        """Returns the spec with both dates and decimals converted, or None if that does not help.

        A model that was fitted outside Spark may refuse both types, so that neither conversion helps alone.
        """
        types = {name: type_of_cells(cells) for name, cells in self._trials[0].rows.columns.items()}
        dates = [name for name, type in types.items() if pa.types.is_date(type)]
        decimals = [name for name, type in types.items() if pa.types.is_decimal(type)]
        both = self._spec.converting(dates, "datetime64").converting(decimals, DOUBLES)
        return both if dates and decimals and self._is_better(both) else None

    def _convertible(self, conversion: str, table: Table) -> list[str]:
        """The columns to which the conversion applies, and which do not have it yet."""
        found, present = [], dict(self._spec.conversions)
        for column in self._spec.columns:
            name, cells = column.name, table.columns.get(column.name)
            if cells is None or present.get(name) == conversion:
                continue
            if column.type is not None and conversion in _OF_UNCAST_COLUMNS:
                continue
            # The user's own DataFrame keeps its marks for missing values, and a column of numbers has NaN.
            if conversion in _OF_NULLS and (is_series(cells) or column.type == NUMBER):
                continue
            if CONVERSIONS[conversion].fits(type_of_cells(cells)):
                with contextlib.suppress(ValueError, TypeError, pa.ArrowException):
                    frame_of(Table({name: cells}, {name: conversion}))
                    found.append(name)
        return found

    def _gains(self, spec: TableSpec, is_of_nulls: bool) -> bool:
        """Whether any trial improves. Those with added nulls count only for a conversion of nulls."""
        trials = (trial for trial in self._trials if is_of_nulls or not trial.has_added_nulls)
        return any(
            not before.is_perfect and response_to(self._run, spec, rows).gains_on(before)
            for rows, before, _ in trials
        )

    def _is_better(self, spec: TableSpec, is_of_nulls: bool = False) -> bool:
        """Whether some trial improves, and none gets worse."""
        losses = (response_to(self._run, spec, rows).loses_on(before) for rows, before, _ in self._trials)
        return self._gains(spec, is_of_nulls) and not any(losses)


def without_harmful_casts(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """Returns ``spec``, or a spec without casts if casting the columns to their fitted types does harm.

    A cast does harm if the answers then differ from those for the frame that ``toPandas()`` gives.
    """
    uncast = spec.with_columns(replace(each, type=None, seen=each.likely_type) for each in spec.columns)
    part = max(fitted_parts(table, spec), key=len, default=None)
    if part is None or WHOLE_TABLE in dict(spec.conversions):
        return spec
    rows = table[part.rows]
    if _types_of(part) == _types_of(fitted_parts(rows, uncast)[0]):
        return spec
    plain = table_of(frame_of(replace(rows, conversions=dict(spec.conversions))))
    wanted, got = response_to(run, uncast, plain), response_to(run, spec, rows)
    if wanted.answers is None or got.knows_more_than(wanted):
        return spec
    is_wrong = got.answers is None or wanted.answers.gaps(got.answers).max() > TOLERANCE
    return uncast if is_wrong and wanted.is_like(response_to(run, uncast, rows)) else spec


def _types_of(block: Block) -> tuple[Any, ...]:
    table = cast(Table, block.tensors[TABLE])
    return table.layout, table.conversions
