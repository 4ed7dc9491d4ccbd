"""Which of a text table's columns the model is given, and under which names."""

from __future__ import annotations

from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ...batch.source import PARSED
from ...core.columns.table import table_in
from ...core.names import same_names
from ...core.tensors import STRING
from ...planning.planner import Planner
from ...spark.schema import column_named, quoted
from ..selection import Input, columns_of, with_vectors
from .table import PROBLEM, TextTable


def model_input(rows: DataFrame, table: TextTable, planner: Planner) -> tuple[DataFrame, Any]:
    """Null for an unreadable row: a model that takes missing values would answer for its other cells."""
    setup, input, columns = planner.setup, table.input, columns_of(table.input)
    cells = [column_named(table.parsed.get(name, name)) for name in columns]
    if setup.table and (not isinstance(input, str) or setup.table.find([input])):
        names = list(input) if isinstance(input, dict) else columns
        if isinstance(input, list) and not setup.table.is_open and not setup.table.find(names):
            names = setup.table.names
        fields = (cell.alias(name) for cell, name in zip(cells, names, strict=True))
        return _with_input(rows, table, F.struct(*fields)), PARSED
    if setup.info.takes_missing and not isinstance(input, dict) and table.has_number_inputs:
        return _with_input(rows, table, F.array(*cells)), PARSED
    # A whole record is a request, and a text model would take a string as it is.
    if not table.options.columns and _takes_text(planner):
        return _with_input(rows, table, cells[0].cast("binary")), PARSED
    if not table.parsed and not table.compared:
        return rows, with_vectors(input, column_named)
    # A struct's field goes by its own name, as a column does.
    named = dict(zip(columns, cells, strict=True))
    whole = F.struct(*(cell.alias(name) for name, cell in named.items()))
    return _with_input(rows, table, whole), with_vectors(_as_fields(_named_if_partly(input, planner)), F.col)


def _takes_text(planner: Planner) -> bool:
    specs = planner.describe().inputs or {}
    table = table_in(specs)
    return (
        len(table.columns) == 1
        if table
        else not specs or any(spec.dtype == STRING for spec in specs.values())
    )


def _named_if_partly(input: Input, planner: Planner) -> Input:
    """Fields that match only some of the model's inputs would go by order, which columns never do."""
    own = list(
        planner.describe().inputs or planner.setup.info.input_names[: planner.setup.info.required_inputs]
    )
    if isinstance(input, list) and len(input) == len(own) and 0 < len(same_names(input, own)) < len(own):
        return dict(zip(input, input, strict=True))
    return input


def _with_input(rows: DataFrame, table: TextTable, whole: Column) -> DataFrame:
    return rows.withColumn(PARSED, F.when(F.col(PROBLEM).isNull(), whole)).drop(*table.parsed.values())


def _as_fields(input: Input) -> Input:
    if isinstance(input, str | list):
        return _fields(input)
    return {name: _fields(part) for name, part in input.items()}


def _fields(part: str | list[str]) -> str | list[str]:
    return _field(part) if isinstance(part, str) else list(map(_field, part))


def _field(name: str) -> str:
    return f"{PARSED}.{name if name.isidentifier() else quoted(name)}"
