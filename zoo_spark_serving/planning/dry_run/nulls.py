"""What a null does to the other rows of its column, for a table model that has code of the user's in it.

In pandas one null turns a column's integers into floats, and so it does the integers that code derives from it, such as
``day.dt.month``. Most models cannot tell. For one that can, the answer must not depend on where a batch begins.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...checks import probes
from ...checks.comparing import TOLERANCE
from ...core.columns.table import Table, TableSpec, is_series
from ...core.errors import ConfigError
from ...reading.tables import changes_with_nulls
from ...scoring.dry_run import DryRun
from .converting import MOST_COLUMNS, Response, accepted_rows, as_beside_nulls, response_to, whole_numbers

_NEIGHBOURS = 8


@dataclass
class NullTrials:
    run: DryRun
    table: Table
    """Some of the job's rows, as they came."""
    shown: TableSpec
    """What the user's example shows."""
    has_null_later: Callable[[str], bool | None]
    """Searches all of the job's rows, so it is asked only where the answer decides something. None if it cannot."""
    untyped: Collection[str] = ()
    """The columns whose types only the workers will see."""

    def settle_integers(self, spec: TableSpec) -> TableSpec:
        """Decides for each integer or boolean column whether it comes as it would beside a null.

        Where it does not, the rows with a null go in calls of their own, which is slower.
        """
        run, table = self.run, self.table
        names = whole_numbers(spec, table)
        with_null = [name for name in names if table.columns[name].null_count]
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
                name, *(response_to(run, each, filled) for each in (floats, integers))
            )
            settled = as_beside_nulls(settled, table, [name]) if wanted else settled.converting([name], None)
        return settled

    def _wants_floats(self, name: str, as_floats: Response, as_integers: Response) -> bool:
        if as_floats.is_like(as_integers):
            return bool(self.table.columns[name].null_count)
        if as_floats.answers is None or as_integers.answers is None:
            return as_integers.answers is None
        if as_floats.knows_more_than(as_integers) or as_integers.knows_more_than(as_floats):
            return as_floats.knows_more_than(as_integers)
        if name in self.untyped and self.run.info.takes_missing:
            raise ConfigError(
                f"the model can tell 3 from 3.0 in the column {name!r}, and does not show which it was fitted on; "
                "give a row of its training data as example= (--example)"
            )
        if nulls := self._doubtful_nulls(name):
            is_flag = pa.types.is_boolean(self.table.columns[name].type)
            raise ConfigError(
                f"the column {name!r} {nulls}, with which pandas makes all its values "
                f"{'objects' if is_flag else 'floats'}, and the model can tell the difference. If it had nulls when "
                f"the model was fitted, {_FIT_AGAIN if is_flag else 'cast it to double'}. If not, give a row with a "
                f"value there, as in example={{{name!r}: {True if is_flag else 3}, ...}}"
            )
        return any(each.name == name and each.seen == pa.float64() for each in self.shown.columns)

    def settle_others(self, spec: TableSpec) -> TableSpec:
        """Finds the other columns in which a null changes its neighbours' answers, and sets such rows apart."""
        cells = {each.name: self.table.columns.get(each.name) for each in spec.columns if each.type is None}
        names = [name for name, each in cells.items() if _may_hide_integers(each)][:MOST_COLUMNS]
        rows = self._filled(list(self.table.columns))[:_NEIGHBOURS]
        if not names or self.run.most_at_once(probes.as_batch(rows[:1])) < len(rows) + len(names):
            return spec
        beside_nulls, beside_values = (self._beside(spec, rows, names, is_null) for is_null in (True, False))
        if beside_values.answers is None or beside_values.is_like(beside_nulls):
            return spec
        alone = response_to(self.run, spec, rows)
        if alone.answers is None or alone.answers.gaps(beside_values.answers).max() > TOLERANCE:
            return spec  # It is random, or mixes rows with or without nulls.
        apart = []
        for name in names:
            beside_null = self._beside(spec, rows, [name], True)
            if beside_null.answers is None or alone.answers.gaps(beside_null.answers).max() <= TOLERANCE:
                continue
            # The row with the null may itself be one unknown value.
            is_proven = any(
                count > alone.unknown.get(key, 0) + 1 for key, count in beside_null.unknown.items()
            )
            if not is_proven and (nulls := self._doubtful_nulls(name)):
                raise ConfigError(
                    f"the column {name!r} {nulls}, and one null changes the answers of the rows around it, as where "
                    f"it turns the integers of .dt.month or .str.len() into floats. If the column had nulls when the "
                    f"model was fitted, {_FIT_AGAIN}. If not, give a row with a value there as example="
                )
            apart.append(name)
        return spec.with_columns(replace(each, nulls_go_apart=each.name in apart) for each in spec.columns)

    def _beside(self, spec: TableSpec, rows: Table, names: list[str], is_null: bool) -> Response:
        """The answers of ``rows``, in a batch with one more row for each of the columns."""
        extra = [probes.with_null(rows[:1], name, 0) if is_null else rows[:1] for name in names]
        answers, unknown = response_to(self.run, spec, Table.joined([rows, *extra]))
        return Response(None if answers is None else answers[np.arange(len(rows))], unknown)

    def _filled(self, names: list[str]) -> Table:
        cells = {name: self.table.columns[name] for name in names if not is_series(self.table.columns[name])}
        return self.table.replacing({name: probes.without_nulls(each) for name, each in cells.items()})

    def _doubtful_nulls(self, name: str) -> str | None:
        """Words for the refusal. None where nothing is in doubt: for a function, with an example, or without nulls."""
        is_shown = any(each.name == name and each.seen is not None for each in self.shown.columns)
        if is_shown or not self.run.info.takes_missing:
            return None
        has_null = bool(self.table.columns[name].null_count) or self.has_null_later(name)
        return "may have nulls" if has_null is None else "has nulls" if has_null else None


_FIT_AGAIN = "give its step a fixed dtype, as with .astype(float), and fit it again"


def _may_hide_integers(cells: object) -> bool:
    return isinstance(cells, pa.Array) and not changes_with_nulls(cells) and cells.null_count < len(cells)
