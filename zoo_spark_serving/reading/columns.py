"""Which columns feed the model, and what kind each one is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from ..core.columns import reading, structs
from ..core.columns.table import Table, is_missing
from ..core.errors import ConfigError

Column: TypeAlias = Any
"""An Arrow array, a list of Python values where Arrow could not hold them all, or a ``Table`` of the user's Series."""


@dataclass(frozen=True)
class InputColumns:
    kind: Literal["column", "features", "named"]
    columns: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    """For ``named``: the model input that each column feeds. For ``features``: other names for the columns."""
    is_list: bool = False
    """The user listed the columns, and so chose their order."""
    for_table: bool = False
    """They feed a model that takes a table, and so may be of any type."""
    local_times: bool = False
    """Timestamps lose their zone, as they do when Spark makes a pandas DataFrame."""
    text_is_literal: bool = False
    """A string is the text for a model that takes one, even where it looks like a request."""

    @classmethod
    def parse(cls, input: Any) -> InputColumns:
        if isinstance(input, str):
            return cls("column", (input,))
        names = list(input.values()) if isinstance(input, Mapping) else input
        if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(
                "input must be a column name, a list of scalar column names, or {model input: column name}, "
                f"got {input!r}"
            )
        if isinstance(input, Mapping):
            return cls("named", tuple(names), tuple(map(str, input)))
        return cls("features", tuple(names), is_list=True)

    def names(self, types: Sequence[pa.DataType]) -> tuple[str, ...]:
        """The names that the columns themselves give to a row's values."""
        if self.kind == "column":
            return tuple(field.name for field in types[0]) if types and _is_struct_of_inputs(types[0]) else ()
        return self.inputs or self.columns

    def check_types(self, types: Sequence[pa.DataType]) -> None:
        if self.for_table:
            return
        for name, type in zip(self.columns, types, strict=True):
            if self.kind == "features" and not reading.is_number(type):
                raise ConfigError(
                    f"a list of columns makes one feature vector, so each must be a number, but {name!r} is "
                    f"{type}. For separate inputs, pass {{model input: column}}"
                )
            if not (_is_readable(type) or (self.kind == "column" and _is_struct_of_inputs(type))):
                raise ConfigError(
                    f"column {name!r} is {type}; expected numbers, arrays, ML vectors, images, strings or binary"
                )


ONE_COLUMN = InputColumns("column", ("value",))


def holds_payloads(column: Column) -> bool:
    return isinstance(column, list) or reading.is_text(column.type) or reading.is_binary(column.type)


def payloads_of(column: Column) -> list[Any]:
    """Arrow's strings come as bytes: the codecs want those, and a Spark string need not be valid UTF-8."""
    if isinstance(column, list):
        return column
    binary = column.cast(pa.large_binary()) if not pa.types.is_binary(column.type) else column
    return binary.to_numpy(zero_copy_only=False).tolist()


def row_at(columns: Sequence[Column], position: int) -> list[Column]:
    """A copy, which does not keep the whole batch in memory."""
    return rows_at(columns, [position])


def rows_at(columns: Sequence[Column], rows: Any) -> list[Column]:
    positions = pa.array(np.asarray(rows), pa.int64())
    return [
        [each[row] for row in rows] if isinstance(each, list) else each.take(positions) for each in columns
    ]


def has_a_null(columns: Sequence[Column]) -> list[np.ndarray]:
    """A mask for each column, and for each field of a struct or a table."""
    masks = []
    for column in columns:
        if isinstance(column, Table | pa.StructArray):
            masks += has_a_null(
                list(column.columns.values()) if isinstance(column, Table) else column.flatten()
            )
        elif not isinstance(column, list):
            masks.append(is_missing(column))
    return masks


def spread_positions(total: int, count: int) -> list[int]:
    """Up to ``count``, evenly spaced from the first row to the last."""
    return list(map(int, np.linspace(0, total - 1, min(count, total))))


def read_tensors(column: pa.Array, reject: reading.Reject) -> Iterator[reading.Group]:
    if structs.is_vector(column.type):
        return structs.read_vectors(column, reject)
    if structs.is_image(column.type):
        return structs.read_images(column, reject)
    return reading.read_nested(column, reject)


def unpack(source: InputColumns, columns: Sequence[Column]) -> tuple[InputColumns, list[Column]]:
    """A struct column stands for named inputs, one per field."""
    plain = [c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in columns]
    if (
        source.kind == "column"
        and isinstance(plain[0], pa.StructArray)
        and _is_struct_of_inputs(plain[0].type)
    ):
        fields = structs.fields_of(plain[0])
        return InputColumns("named", tuple(fields), tuple(fields)), list(fields.values())
    return source, plain


def _is_readable(type: pa.DataType) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    return reading.is_nested_tensor(type) or structs.is_vector(type) or structs.is_image(type)


def _is_struct_of_inputs(type: pa.DataType) -> bool:
    return pa.types.is_struct(type) and not _is_readable(type) and all(_is_readable(f.type) for f in type)
