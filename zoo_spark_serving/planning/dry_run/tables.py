"""The checks that only a table model needs: against the frame of ``toPandas()``, and of code that fills nulls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ...checks import probes
from ...checks.comparing import TOLERANCE, Answers
from ...core.columns.frames import frame_of, table_of
from ...core.columns.table import TABLE, WHOLE_TABLE, Table, TableSpec, is_missing
from ...reading.blocks import Block
from ...scoring.dry_run import DryRun
from .converting import fitted_parts, response_to

MOST_NULL_COLUMNS = 12


def like_to_pandas(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """The casts that a model's types call for must change no answer. Otherwise the columns go uncast."""
    uncast = spec.with_columns(replace(each, type=None, seen=each.likely_type) for each in spec.columns)
    for part in sorted(fitted_parts(table, spec), key=len, reverse=True)[:1]:
        rows = table[part.rows]
        if _types_of(part) == _types_of(fitted_parts(rows, uncast)[0]) or WHOLE_TABLE in dict(
            spec.conversions
        ):
            break
        plain = table_of(frame_of(replace(rows, conversions=dict(spec.conversions))))
        wanted, got = (response_to(run, uncast, plain), response_to(run, spec, rows))
        if wanted.answers is not None and not got.knows_more_than(wanted):
            is_wrong = got.answers is None or wanted.answers.gaps(got.answers).max() > TOLERANCE
            if is_wrong and wanted.is_like(response_to(run, uncast, rows)):
                return uncast
    return spec


def _types_of(block: Block) -> tuple[Any, ...]:
    table = cast(Table, block.tensors[TABLE])
    return table.layout, table.conversions


def read_by_code(spec: TableSpec, table: Table) -> list[str]:
    """The columns that users' code may read, those with nulls first."""
    names = [each.name for each in spec.columns if each.type is None and each.name in table.columns]
    return sorted(names, key=lambda name: not is_missing(table.columns[name]).any())[:MOST_NULL_COLUMNS]


def without_mixing_nulls(run: DryRun, spec: TableSpec, table: Table) -> TableSpec:
    """Code such as ``fillna(frame.median())`` mixes only the rows with a null, so those alone are refused."""
    refused = set()
    for name in read_by_code(spec, table) if run.most_at_once(probes.as_batch(table[:1])) > 1 else ():
        present = np.flatnonzero(~is_missing(table.columns[name]))
        rows = table[np.resize(present[[0, len(present) // 2, -1]], 3)] if len(present) else None
        if rows is None or (among := _middle_answer(run, spec, probes.with_null(rows, name, 1))) is None:
            continue
        if not _is_alike(among, _middle_answer(run, spec, probes.with_null(rows[1:2], name, 0)[[0, 0, 0]])):
            # If the row also mixes without its null, the null is not the cause.
            with_value = (_middle_answer(run, spec, each) for each in (rows, rows[[1, 1, 1]]))
            refused |= {name} if _is_alike(*with_value) else set()
    return spec.with_columns(
        replace(each, nullable=False) if each.name in refused else each for each in spec.columns
    )


def _middle_answer(run: DryRun, spec: TableSpec, three_rows: Table) -> Answers | None:
    answers = response_to(run, spec, three_rows).answers
    return None if answers is None else answers[[1]]


def _is_alike(one: Answers | None, other: Answers | None) -> bool:
    return one is not None and other is not None and bool(one.gaps(other).max() <= TOLERANCE)
