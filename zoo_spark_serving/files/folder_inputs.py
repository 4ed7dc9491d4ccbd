"""A folder's column as the model's input. The model may need ``month=01`` as a number, while it is kept as text."""

from __future__ import annotations

import functools
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ..core.columns.reading import is_number
from ..core.columns.table import table_in
from ..core.tensors import STRING
from ..planning.planner import Planner
from ..spark.transform import source_in
from .folder_columns import FolderColumns, cast
from .selection import Input, columns_of, number_column, vector_columns, with_vectors
from .text.layout import model_types


def input_among_folders(
    rows: DataFrame, named: Input | None, folders: FolderColumns, planner: Planner
) -> Any:
    """As ``transform`` takes it. ``named`` is None where the model names its own columns."""
    input = named or _own_input(rows, planner)
    types = _types_for_model(input, folders, planner)
    casts = {name: cast(name, type).alias(name) for name, type in types.items() if type != folders.kept[name]}
    if not casts:
        return named and with_vectors(named, functools.partial(number_column, rows))

    def number(name: str) -> Column:
        return casts[name] if name in casts else number_column(rows, name)

    if isinstance(input, list):
        return [casts.get(name, name) for name in input]
    if isinstance(input, str):
        # A table model finds its column by name, and an expression has none.
        return {input: casts[input]} if planner.setup.table else casts[input]
    return with_vectors(input, number) | {
        own: casts[name] for own, name in input.items() if isinstance(name, str) and name in casts
    }


def _own_input(rows: DataFrame, planner: Planner) -> Input:
    source = source_in(rows, None, planner.setup)
    if source.kind == "named":
        return dict(zip(source.inputs, source.columns, strict=True))
    return list(source.columns) if source.kind == "features" else source.columns[0]


def _types_for_model(input: Input, folders: FolderColumns, planner: Planner) -> dict[str, T.DataType]:
    """Text where the model takes text, and otherwise the type that Spark would give it.

    A table model that does not say what it takes gets no value changed.
    """
    if not (names := [name for name in columns_of(input) if name in folders.values]):
        return {}
    specs = planner.describe().inputs or {}
    cells = model_types(input, table_in(specs) or planner.setup.table)
    texts = [own for own, spec in specs.items() if spec.dtype == STRING]

    def type_for(name: str) -> T.DataType:
        if name in cells and cells[name] is None:
            return folders.exact[name]
        if name in cells:
            takes_text = not (is_number(cells[name]) or pa.types.is_temporal(cells[name]))
        elif isinstance(input, dict):
            takes_text = any(input.get(own) == name for own in texts)
        else:
            takes_text = name not in vector_columns(input) and (
                bool(texts) or planner.setup.package.format == "text"
            )
        return T.StringType() if takes_text else folders.guessed[name]

    return {name: type_for(name) for name in names}
