"""Finding out what a null does to the other rows of its column, for a table model that holds code of the user's.

In pandas one null turns a column's integers into floats. It does the same to integers that code derives, such as
``day.dt.month``. Most models cannot tell 3 from 3.0. For one that can, a row's answer must not depend on whether its
batch happens to hold a null, so the driver chooses one dtype for the whole job. Integers inside arrays, maps and
structs are treated in the same way.

One rule decides. If the model can tell, and neither its encoders nor the user's example show which it was fitted on,
then all of the job's rows must be known to have no null in that column. Otherwise the job is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...checks import probes
from ...checks.comparing import TOLERANCE, TrialOutputs
from ...core.columns.reading import is_vector
from ...core.columns.table import (
    NOT_FOR_ARROW,
    Table,
    TableSpec,
    holds_null,
    integer_parts,
    is_missing,
    is_series,
)
from ...core.errors import ConfigError
from ...reading.tables import changes_with_nulls
from ...scoring.dry_run import DryRun
from .converting import MOST_COLUMNS, Response, accepted_rows, as_beside_nulls, response_to, whole_numbers

MOST_NULL_COLUMNS = 12
"""A null is put into at most this many columns, to see whether code fills it and whether the workers agree."""
_NEIGHBOURS = 8
"""This many rows are scored with and without a null beside them."""

_FIT_AGAIN = "give its step a fixed dtype, as with .astype(float), and fit it again"


@dataclass
class NullTrials:
    run: DryRun
    table: Table
    """Some of the job's rows, unconverted."""
    shown: Mapping[str, pa.DataType]
    """The type of each column that has a value in the user's example."""
    has_null_later: Callable[[str], bool | None]
    """Says whether any row of the job has a null in the named column, or gives None if the rows cannot be searched.

    It searches all of the rows, so it is called only where the result decides something.
    """
    untyped: Collection[str] = ()
    """The columns whose types only the workers will see."""

    def settle_integers(self, spec: TableSpec) -> TableSpec:
        """Decides for each integer or boolean column whether it always gets the dtype that a null would give it.

        That dtype is float for integers, and object for booleans. If a column keeps its own dtype, its rows with a
        null are scored in calls of their own, which is slower.
        """
        run, table = self.run, self.table
        names = whole_numbers(spec, table)
        with_null = [name for name in names if _has_floats_anyway(table.columns[name])]
        settled = as_beside_nulls(spec, table, with_null)
        if not (in_code := [each.name for each in spec.columns if each.name in names and each.type is None]):
            return settled
        together = as_beside_nulls(settled, table, in_code)
        apart, filled = together.converting(in_code, None), self._filled(names)
        as_with_nulls, as_without = (response_to(run, each, filled) for each in (together, apart))
        if as_with_nulls.answers is not None and as_with_nulls.is_like(as_without):
            return settled
        for each in (together, apart):  # A row that the model refuses either way says nothing.
            if len(rows := accepted_rows(run, each, filled)[0]):
                filled = filled[rows]
                break
        # The columns are tried one by one, each beside others that the model is known to accept.
        base = together if response_to(run, together, filled).answers is not None else apart
        for name in in_code:
            floats, integers = as_beside_nulls(base, table, [name]), base.converting([name], None)
            wanted = self._wants_floats(
                name, response_to(run, floats, filled), response_to(run, integers, filled)
            )
            settled = as_beside_nulls(settled, table, [name]) if wanted else settled.converting([name], None)
        return settled

    def _wants_floats(self, name: str, as_floats: Response, as_integers: Response) -> bool:
        """Whether the column should reach the model as floats, judging by the model's responses to both dtypes.

        If the responses differ and both are plausible, the example decides. If the example does not show the column,
        the column keeps its integers, unless it may have nulls or its type is unknown. The job may then be refused.
        """
        if as_floats.is_like(as_integers):
            return _has_floats_anyway(self.table.columns[name])
        if as_floats.answers is None or as_integers.answers is None:
            return as_integers.answers is None
        if as_floats.knows_more_than(as_integers) or as_integers.knows_more_than(as_floats):
            return as_floats.knows_more_than(as_integers)
        if name in self.untyped and self.run.info.takes_missing:
            raise ConfigError(
                f"the model can tell 3 from 3.0 in the column {name!r}, and does not show which it was fitted on; "
                "give a row of its training data as example= (--example)"
            )
        type = self.table.columns[name].type
        if nulls := self._doubtful_nulls(name):
            is_flag = pa.types.is_boolean(type)
            value = "..." if pa.types.is_nested(type) else True if is_flag else 3
            raise ConfigError(
                f"the column {name!r} {nulls}, with which pandas makes all its values "
                f"{'objects' if is_flag else 'floats'}, and the model can tell the difference. If it had nulls when "
                f"the model was fitted, {_FIT_AGAIN if is_flag else 'cast it to double'}. If not, give a row with a "
                f"value there, as in example={{{name!r}: {value}, ...}}"
            )
        if (seen := self.shown.get(name)) is None:
            return False
        if 0 < integer_parts(seen) < integer_parts(type):
            raise ConfigError(
                f"the model can tell 3 from 3.0 in the column {name!r}, and the example has floats in only some of "
                "its integer fields; cast those to double"
            )
        return seen == pa.float64() or (pa.types.is_nested(seen) and not integer_parts(seen))

    def settle_others(self, spec: TableSpec) -> TableSpec:
        """Sets ``nulls_go_apart`` for each other column in which a null changes its neighbours' answers."""
        cells = {each.name: self.table.columns.get(each.name) for each in spec.columns if each.type is None}
        names = [name for name, each in cells.items() if _may_hide_integers(each)][:MOST_COLUMNS]
        rows = self._filled(list(self.table.columns))[:_NEIGHBOURS]
        with_nulls = [(name, row) for name in names for row in _with_nulls(rows[:1], name)]
        if not names or self.run.most_at_once(probes.as_batch(rows[:1])) < len(rows) + len(with_nulls):
            return spec
        beside_values = self._beside(spec, rows, [rows[:1]] * len(with_nulls))
        beside_nulls = self._beside(spec, rows, [row for _, row in with_nulls])
        if beside_values.answers is None or beside_values.is_like(beside_nulls):
            return spec
        alone = response_to(self.run, spec, rows)
        if not _is_alike(alone.answers, beside_values.answers):
            return spec  # The model is random, or mixes rows with or without nulls.
        apart = set()
        for name, row in with_nulls:
            answers, unknown = self._beside(spec, rows, [row])
            if answers is None or _is_alike(alone.answers, answers):
                continue
            # If an encoder knows fewer values beside a null, the model was fitted without nulls. One unknown value
            # does not show that, since it may be the null itself.
            was_fitted_without = any(count > alone.unknown.get(key, 0) + 1 for key, count in unknown.items())
            if not was_fitted_without and (nulls := self._doubtful_nulls(name)):
                raise ConfigError(
                    f"the column {name!r} {nulls}, and one null changes the answers of the rows around it, as where "
                    f"it turns the integers of .dt.month or .str.len() into floats. If the column had nulls when the "
                    f"model was fitted, {_FIT_AGAIN}. If not, give a row with a value there as example="
                )
            apart.add(name)
        columns = (
            replace(each, nulls_go_apart=True) if each.name in apart else each for each in spec.columns
        )
        return spec.with_columns(columns)

    def _beside(self, spec: TableSpec, rows: Table, others: list[Table]) -> Response:
        """The response to ``rows``, in a batch that also holds the ``others``."""
        answers, unknown = response_to(self.run, spec, Table.joined([rows, *others]))
        return Response(None if answers is None else answers[np.arange(len(rows))], unknown)

    def _filled(self, names: list[str]) -> Table:
        """The rows, with a value in place of each null in these columns."""
        cells = {name: self.table.columns[name] for name in names if not is_series(self.table.columns[name])}
        return self.table.replacing({name: probes.without_nulls(each) for name, each in cells.items()})

    def _doubtful_nulls(self, name: str) -> str | None:
        """Says "has nulls" or "may have nulls" if the job must be refused, and otherwise gives None.

        Nothing is in doubt if the example shows the column, if the column has no null, or if the model is a plain
        function, which was never fitted on any dtype.
        """
        if name in self.shown or not self.run.info.takes_missing:
            return None
        has_null = holds_null(self.table.columns[name]).any() or self.has_null_later(name)
        return "may have nulls" if has_null is None else "has nulls" if has_null else None


def _has_floats_anyway(cells: pa.Array) -> bool:
    """Whether the column gets floats when the model cannot tell them from integers.

    It does if it has a null. A nested column never does, since converting it would only be slower.
    """
    return bool(cells.null_count) and not pa.types.is_nested(cells.type)


def _with_nulls(row: Table, name: str) -> list[Table]:
    """The row with a null in the column, and for an array, a map or a struct also with nulls inside it."""
    rows, type = [probes.with_null(row, name, 0)], row.columns[name].type
    if pa.types.is_nested(type) and not is_vector(type):
        with contextlib.suppress(*NOT_FOR_ARROW):  # A field may forbid nulls.
            rows.append(probes.with_nulls_inside(row, name))
    return rows


def _may_hide_integers(cells: object) -> bool:
    """Whether code may derive integers from this column, as from a date or a text."""
    return isinstance(cells, pa.Array) and not changes_with_nulls(cells) and cells.null_count < len(cells)


def read_by_code(spec: TableSpec, table: Table) -> list[str]:
    """The columns without a fitted type, which the user's code may read. Those that have nulls come first."""
    names = [each.name for each in spec.columns if each.type is None and each.name in table.columns]
    return sorted(names, key=lambda name: not is_missing(table.columns[name]).any())[:MOST_NULL_COLUMNS]


def without_mixing_nulls(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """Forbids nulls in each column where code fills them from other rows, as ``fillna(frame.median())`` does.

    Only the rows with a null get a wrong answer from such code, so only those rows fail.
    """
    refused = set()
    for name in read_by_code(spec, table) if run.most_at_once(probes.as_batch(table[:1])) > 1 else ():
        present = np.flatnonzero(~is_missing(table.columns[name]))
        rows = table[np.resize(present[[0, len(present) // 2, -1]], 3)] if len(present) else None
        if rows is None or (among := _middle_answer(run, spec, probes.with_null(rows, name, 1))) is None:
            continue
        if not _is_alike(among, _middle_answer(run, spec, probes.with_null(rows[1:2], name, 0)[[0, 0, 0]])):
            # If the row's answer depends on its neighbours without the null too, the null is not the cause.
            with_value = (_middle_answer(run, spec, each) for each in (rows, rows[[1, 1, 1]]))
            refused |= {name} if _is_alike(*with_value) else set()
    return spec.with_columns(
        replace(each, nullable=False) if each.name in refused else each for each in spec.columns
    )


def _middle_answer(run: DryRun, spec: TableSpec, three_rows: Table) -> TrialOutputs | None:
    answers = response_to(run, spec, three_rows).answers
    return None if answers is None else answers[[1]]


def _is_alike(one: TrialOutputs | None, other: TrialOutputs | None) -> bool:
    return one is not None and other is not None and bool(one.gaps(other).max() <= TOLERANCE)
