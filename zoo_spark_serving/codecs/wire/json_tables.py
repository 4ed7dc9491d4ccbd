"""Turning a table in parsed JSON into a request with one instance per row.

A row is a list of values. A record is an object with a value for each column. A frame is an object with several values
for each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from ...core.errors import DecodeError
from ...core.tensors import Tensors
from ..base import Cells, DecodeOptions, Request
from ..reading import Budget, label, only_input, show, specs_for
from .json_tensors import cells, dense, expect, is_b64, is_sparse, named_tensors, tensor


def read_table(
    names: Sequence[str], rows: list[Any], options: DecodeOptions, budget: Budget, noun: str = "row"
) -> Request:
    """Each row becomes one vector, or one tensor for each column if the model takes them separately.

    ``names`` is empty if the request does not name its columns. ``noun`` is what an error calls a row.
    """
    if len(set(names)) < len(names):
        raise DecodeError(f"expected each column once, got {show(list(names))}")
    taken, instances = rows[: options.most_instances], []
    is_vector = bool(taken) and _is_one_vector(names, taken[0], options)
    for position, row in enumerate(taken):
        try:
            instances.append(
                _named_row(names, row, is_vector, budget) if names else _unnamed_row(row, options, budget)
            )
        except DecodeError as error:
            raise DecodeError(f"{noun} {position}: {error}" if len(rows) > 1 else str(error)) from None
    return Request(instances, untyped=True, columns=tuple(names) * is_vector, left_out=len(rows) - len(taken))


def _unnamed_row(row: Any, options: DecodeOptions, budget: Budget) -> Tensors:
    """Reads a row of a table without column names.

    A row such as ``[3, "male"]`` gives a tensor for each value, if it has a scalar for each of the model's inputs.
    If the inputs are not known, the row is split in that way when its values are of mixed kinds.
    """
    if type(row) is list and len(row) > 1 and options.cells is not Cells.AS_THEY_ARE:
        is_split = len(row) == len(options.inputs) if options.inputs else is_mixed(row)
        if is_split and list not in map(type, row):
            row = {str(position): value for position, value in enumerate(row)}
    return named_tensors(row, budget)


def is_mixed(row: list[Any]) -> bool:
    kinds = {float if kind is int else kind for kind in set(map(type, row))}
    return len(kinds) > 1 and kinds <= {float, bool, str}


def lists_records(value: Any) -> bool:
    first = value[0] if type(value) is list and value else None
    return type(first) is dict and not is_b64(first)


def rows_of_records(records: list[Any], what: str, options: DecodeOptions) -> tuple[list[str], list[Any]]:
    """Returns the column names and the rows. As in pandas, a key that only some records have is null in the others."""
    names = list(
        dict.fromkeys(chain.from_iterable(expect(each, dict, f"each of {what}") for each in records))
    )
    taken = records[: options.most_instances]
    options.limits.check_shape([len(taken), len(names)], what)
    if sum(map(len, taken)) < len(taken) * len(names):
        options.limits.check_bytes(8 * len(taken) * len(names), f"{what}, with a null for each absent key,")
    if records and not names:
        raise DecodeError(f"{what} holds only empty objects; expected an entry for each column")
    # The records that will not be read stay in the list, so that they can be counted.
    return names, [list(map(record.get, names)) for record in taken] + records[len(taken) :]


def records_of_frames(frames: list[Any], what: str, options: DecodeOptions) -> list[dict[str, Any]]:
    """Under ``inputs``, KServe V1 sends a list of frames and MLflow a list of records. Both become records."""
    records: list[dict[str, Any]] = []
    for frame in frames:
        specs = specs_for(expect(frame, dict, f"each of {what}"), options)
        ranks = (len(specs[name].shape) if name in specs else 0 for name in frame)
        holds_columns = bool(frame) and all(map(_is_deeper, frame.values(), ranks))
        records += _transposed(frame, what, options) if holds_columns else [frame]
    return records


def _is_deeper(value: Any, rank: int) -> bool:
    """Whether the value is nested more deeply than one cell of that rank, and so holds several rows."""
    if type(value) is dict:
        return not (is_b64(value) or is_sparse(value))
    for _ in range(rank):
        value = value[0] if type(value) is list and value else None
    return type(value) is list


def _transposed(frame: dict[str, Any], what: str, options: DecodeOptions) -> list[dict[str, Any]]:
    """Turns a frame into records. Each column is a list, or an object from row label to value as pandas writes it."""
    columns = {name: each if type(each) is dict else dict(enumerate(each)) for name, each in frame.items()}
    first, rows = next(iter(columns.items()))
    options.limits.check_shape([len(rows), len(columns)], what)
    for name, column in columns.items():
        if column.keys() != rows.keys():
            raise DecodeError(
                f"{what}: expected the same rows in every column, got {show(frame[first])} for {show(first)} "
                f"and {show(frame[name])} for {show(name)}"
            )
    return [{name: column[row] for name, column in columns.items()} for row in rows]


def _is_one_vector(names: Sequence[str], row: Any, options: DecodeOptions) -> bool:
    if options.cells is Cells.AS_THEY_ARE:
        return True
    if len(names) < 2 or type(row) is not list:
        return False
    kinds = set(map(type, row))
    if not options.inputs:
        return kinds <= {int, float, type(None)}
    spec = only_input(options)
    return spec is not None and len(spec.shape) == 1 and list not in kinds


def _named_row(names: Sequence[str], row: Any, is_vector: bool, budget: Budget) -> Tensors:
    if type(row) is not list and len(names) == 1:
        row = [row]
    if len(expect(row, list, "a row")) != len(names):
        raise DecodeError(f"expected a value for each of the {len(names)} columns, got {len(row)}")
    if not is_vector:
        return {name: tensor(value, label(name), budget) for name, value in zip(names, row, strict=True)}
    return {"0": (cells if budget.cells is Cells.AS_THEY_ARE else dense)(row, "the row", budget)}
