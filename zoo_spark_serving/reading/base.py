"""What the readers take and give.

They take columns, and an ``InputColumns`` that says how those feed the model. They give a ``Block`` for each group
of instances that can share a model call, and record each bad row in ``Failures``.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from ..core.columns.reading import (
    fields_of,
    is_binary,
    is_image,
    is_nested_tensor,
    is_number,
    is_text,
    is_vector,
)
from ..core.columns.table import Table, is_missing, type_of_cells
from ..core.errors import ConfigError, DecodeError, describe
from ..core.tensors import Tensors, concatenate, dtype_of

MEMORY_BUDGET = 64 * 2**20
"""The most bytes for each thing that a task holds: waiting instances, a batch, or the results of a slice."""

Tag = TypeVar("Tag", bound=Hashable)

Attempt = Callable[[str, Callable[[], Any]], Any]
"""Takes the name of a stage and a call for one row, makes the call, and returns its result."""

Column: TypeAlias = Any
"""An Arrow array, a list of Python values where Arrow could not hold them all, or a ``Table`` of the user's Series."""


@dataclass(frozen=True)
class InputColumns:
    """Which columns feed the model, and how."""

    kind: Literal["column", "features", "named"]
    """How the columns feed the model.

    With ``column``, one column holds the whole row. With ``features``, scalar columns make one feature vector. With
    ``named``, each column is a named input.
    """
    columns: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    """For ``named``: the model input that each column feeds. For ``features``: other names for the columns."""
    is_list: bool = False
    """The user listed the columns, and so chose their order."""
    for_table: bool = False
    """The columns feed a model that takes a table, and so may be of any type."""
    local_times: bool = False
    """Timestamps lose their zone, as they do when Spark makes a pandas DataFrame."""
    text_is_literal: bool = False
    """A string is the text for a model that takes one, even where it looks like a request."""
    names_files: bool = False
    """The job has an ``allowed_root``, so one column of strings holds paths."""

    @classmethod
    def parse(cls, input: Any) -> InputColumns:
        """Reads the ``input`` argument of ``transform``."""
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
            if self.kind == "features" and not is_number(type):
                raise ConfigError(
                    f"a list of columns makes one feature vector, so each must be a number, but {name!r} is "
                    f"{type}. For separate inputs, pass {{model input: column}} (--column INPUT=COLUMN,...)"
                )
            if not (_is_readable(type) or (self.kind == "column" and _is_struct_of_inputs(type))):
                raise ConfigError(
                    f"column {name!r} is {type}; expected numbers, arrays, ML vectors, images, strings or binary"
                )


ONE_COLUMN = InputColumns("column", ("value",))


def holds_payloads(column: Column) -> bool:
    return isinstance(column, list) or is_text(column.type) or is_binary(column.type)


def payloads_of(column: Column) -> list[Any]:
    """The column's values. Strings come as bytes, since codecs want those and a Spark string need not be UTF-8."""
    if isinstance(column, list):
        return column
    binary = column.cast(pa.large_binary()) if not pa.types.is_binary(column.type) else column
    return binary.to_numpy(zero_copy_only=False).tolist()


def row_at(columns: Sequence[Column], position: int) -> list[Column]:
    """Copies one row, so that holding it does not keep the whole batch in memory."""
    return rows_at(columns, [position])


def rows_at(columns: Sequence[Column], rows: Any) -> list[Column]:
    positions = pa.array(np.asarray(rows), pa.int64())
    return [[each[at] for at in rows] if isinstance(each, list) else each.take(positions) for each in columns]


def has_a_null(columns: Sequence[Column]) -> list[np.ndarray]:
    """Gives a mask of the null rows for each column, and for each field of a struct or a table."""
    masks = []
    for column in columns:
        if isinstance(column, Table):
            masks += has_a_null(list(column.columns.values()))
        elif isinstance(column, pa.StructArray):
            masks += has_a_null(column.flatten())
        elif not isinstance(column, list):
            masks.append(is_missing(column))
    return masks


def spread_positions(total: int, count: int) -> list[int]:
    """Up to ``count`` positions, evenly spaced from the first row to the last."""
    return list(map(int, np.linspace(0, total - 1, min(count, total))))


def unpack(source: InputColumns, columns: Sequence[Column]) -> tuple[InputColumns, list[Column]]:
    """Replaces a struct column by its fields, as named inputs, and decodes dictionary columns."""
    plain = [c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in columns]
    is_struct = source.kind == "column" and isinstance(plain[0], pa.StructArray)
    if is_struct and _is_struct_of_inputs(plain[0].type):
        fields = fields_of(plain[0])
        return InputColumns("named", tuple(fields), tuple(fields)), list(fields.values())
    return source, plain


def _is_readable(type: pa.DataType) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    return is_nested_tensor(type) or is_vector(type) or is_image(type)


def _is_struct_of_inputs(type: pa.DataType) -> bool:
    return pa.types.is_struct(type) and not _is_readable(type) and all(_is_readable(f.type) for f in type)


def type_of(column: Column) -> pa.DataType:
    """Returns the column's Arrow type. A list of Python values has the null type."""
    if isinstance(column, pa.Array):
        return column.type
    return pa.null() if isinstance(column, list) else type_of_cells(column)


def taken(column: Column, rows: np.ndarray) -> Column:
    """The given rows, which are distinct and ascending. If that is all of them, nothing is copied."""
    if len(rows) == len(column):
        return column
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column.take(rows)


@dataclass(frozen=True)
class Block:
    """Equal-shaped instances, stacked on axis 0 of every tensor."""

    rows: np.ndarray
    """The number of the row that each instance came from."""
    slots: np.ndarray
    """Each instance's position within its row."""
    tensors: Tensors

    @classmethod
    def of_rows(cls, rows: np.ndarray, tensors: Tensors) -> Block:
        return cls(rows, np.zeros(len(rows), np.int64), tensors)

    @classmethod
    def of_batch(cls, tensors: Tensors) -> Block:
        """Each instance is a row of its own, numbered from 0."""
        return cls.of_rows(np.arange(len(next(iter(tensors.values())))), tensors)

    @classmethod
    def join(cls, blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            np.concatenate([block.rows for block in blocks]),
            np.concatenate([block.slots for block in blocks]),
            {name: concatenate([block.tensors[name] for block in blocks]) for name in blocks[0].tensors},
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice | np.ndarray) -> Block:
        tensors = {name: tensor[part] for name, tensor in self.tensors.items()}
        return Block(self.rows[part], self.slots[part], tensors)

    def with_tensors(self, tensors: Tensors) -> Block:
        return Block(self.rows, self.slots, tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def kind(self) -> Any:
        """A key made of the tensors' names, dtypes and instance shapes. Blocks with equal keys can be joined."""
        return tuple(
            (name, type(t), dtype_of(t) if t.dtype == object else getattr(t, "layout", t.dtype), t.shape[1:])
            for name, t in self.tensors.items()
        )


class Failures:
    """The first error of each bad row, as ``{row: (stage, message)}``."""

    def __init__(self, attempt: Attempt = lambda stage, call: call()) -> None:
        """A call for one row goes through ``attempt``, which may find that the row is not to blame."""
        self.by_row: dict[int, tuple[str, str]] = {}
        self.by_instance: dict[tuple[int, int], tuple[str, str]] = {}
        """The errors that are known to be one instance's, by its row and its slot."""
        self.attempt = attempt

    def add(self, rows: Iterable[int | np.integer], stage: str, message: str) -> None:
        for row in rows:
            self.by_row.setdefault(int(row), (stage, message))

    def add_instance(self, block: Block, position: int, stage: str, message: str) -> None:
        self.add_at(int(block.rows[position]), int(block.slots[position]), stage, message)

    def add_at(self, row: int, slot: int, stage: str, message: str) -> None:
        self.by_instance.setdefault((row, slot), (stage, message))
        self.add([row], stage, f"instance {slot}: {message}" if slot else message)

    def add_error(self, row: int, error: Exception) -> None:
        """Records a row that could not be decoded, or that was decoded and does not fit."""
        self.add([row], "decode" if isinstance(error, DecodeError) else "input", describe(error))

    def add_all(self, part: Failures, rows: Sequence[int] | np.ndarray) -> None:
        """Takes over the failures from reading only some ``rows``, which ``part`` has numbered from 0."""
        for position, failure in part.by_row.items():
            self.add([rows[position]], *failure)

    def mask(self, count: int) -> np.ndarray:
        failed = np.zeros(count, bool)
        failed[list(self.by_row)] = True
        return failed


def regroup(
    blocks: Iterable[tuple[Tag, Block]], enough: int, most_bytes: int = MEMORY_BUDGET
) -> Iterator[tuple[Tag, Block]]:
    """Joins blocks of equal tag and ``kind``, until there are ``enough`` instances or they near ``most_bytes``."""
    waiting: dict[tuple[Tag, Hashable], list[Block]] = {}
    counts: dict[tuple[Tag, Hashable], int] = {}
    held = 0

    def release(key: tuple[Tag, Hashable]) -> tuple[Tag, Block]:
        nonlocal held
        del counts[key]
        held -= sum(block.nbytes for block in waiting[key])
        return key[0], Block.join(waiting.pop(key))

    for tag, block in blocks:
        key = (tag, block.kind)
        waiting.setdefault(key, []).append(block)
        counts[key] = counts.get(key, 0) + len(block)
        held += block.nbytes
        if counts[key] >= enough:
            yield release(key)
        if held > most_bytes // 2:  # joining holds everything twice
            yield from map(release, list(waiting))
    yield from map(release, list(waiting))
