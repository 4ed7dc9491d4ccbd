"""From the input columns to blocks that fit the signature."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ..codecs.base import Cells, Codec, DecodeOptions, Layout
from ..codecs.formats.plain import LiteralText
from ..core.columns.casting import cast_numbers
from ..core.columns.reading import group_equal, is_text, leaf_values, null_mask, with_nans
from ..core.columns.table import table_in
from ..core.errors import InputError, describe
from ..core.tensors import BYTES, STRING
from .blocks import MEMORY_BUDGET, Block, Failures
from .columns import Column, InputColumns, holds_payloads, read_tensors, unpack
from .conform import Fitter
from .payloads import Origin, PayloadReader
from .tables import TableReader


class InputReader:
    def __init__(
        self, source: InputColumns, codec: Codec | None, fitter: Fitter, most_instances: int | None = None
    ) -> None:
        """Each ``read`` uses a copy of ``fitter`` with that call's failures."""
        self._source, self._specs, self._codec, self._fitter = source, fitter.specs, codec, fitter
        self._most_instances = most_instances if fitter.many else 2  # to know that it has several
        self._rows_at_once = sys.maxsize
        self._readers: dict[tuple[str | bool, ...], PayloadReader] = {}

    def read(
        self, columns: Sequence[Column], failures: Failures, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        source, columns = unpack(self._source, columns)
        fitter = dataclasses.replace(self._fitter, failures=failures)
        if source.kind == "features":
            return _read_features(source, columns, fitter)
        if source.kind == "column":
            return self._read_column(columns[0], fitter, origins)
        return self._read_named(source, columns, fitter)

    def _read_column(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None
    ) -> Iterator[Block]:
        if holds_payloads(column):
            cells = Cells.NULL_IS_NAN if fitter.takes_missing else Cells.TENSORS
            options = DecodeOptions(
                fitter.limits, fitter.specs, fitter.binder.orders, self._most_instances, cells
            )
            is_literal = self._is_literal(column, fitter)
            reader = PayloadReader(LiteralText() if is_literal else self._codec, options)
            reader = self._readers.setdefault((*fitter.specs, is_literal), reader)
            # JSON's 3 may be meant as 3.0, so a request keeps only the width of its floats.
            floats = tuple(dtype for dtype in fitter.kept_dtypes if dtype.startswith("float"))
            yield from reader.read(column, dataclasses.replace(fitter, kept_dtypes=floats), origins)
            return
        name, spec = next(iter(fitter.specs.items()))

        def reject(rows: np.ndarray, got: str) -> None:
            fitter.failures.add(rows, "input", f"input {name!r}: expected {spec}, got {got}")

        for rows, tensor in read_tensors(with_nans(column) if fitter.takes_missing else column, reject):
            block = Block.of_rows(rows, {name: tensor})
            if len(block) and (fitted := fitter.fit(block, Layout.BARE, flat_ok=True)) is not None:
                yield fitted

    def _is_literal(self, column: Column, fitter: Fitter) -> bool:
        takes_text = [(spec.dtype, spec.shape) for spec in fitter.specs.values()] in (
            [(STRING, ())],
            [(STRING, (1,))],
        )
        if not (takes_text and self._source.text_is_literal):
            return False
        return (
            set(map(type, column)) <= {str, np.str_, type(None)}
            if isinstance(column, list)
            else is_text(column.type)
        )

    def _read_named(self, source: InputColumns, columns: Sequence[Column], fitter: Fitter) -> Iterator[Block]:
        try:
            names = fitter.binder.inputs(source.inputs, list(self._specs), source.is_list)
        except InputError as error:
            fitter.failures.add(range(len(columns[0])), "input", describe(error))
            return
        by_name = dict(zip(names, columns, strict=True))
        start, count = 0, len(columns[0])
        while start < count:
            size, failures = min(self._rows_at_once, count - start), Failures(fitter.failures.attempt)
            some = {name: by_name[name][start : start + size] for name in self._specs}
            parts = self._read_each(some, dataclasses.replace(fitter, failures=failures))
            if parts is None:
                continue
            for block in _zip_blocks(parts, size, failures):
                yield Block(block.rows + start, block.slots, block.tensors)
            for row, (stage, message) in failures.by_row.items():
                fitter.failures.add([start + row], stage, message)
            start += size

    def _read_each(self, columns: dict[str, Column], fitter: Fitter) -> list[list[Block]] | None:
        """Each column's blocks. None where they decode to too much, and fewer rows must be read at once."""
        parts: list[list[Block]] = []
        held = 0
        for name, column in columns.items():
            parts.append([])
            for block in self._read_column(
                column, dataclasses.replace(fitter, specs={name: self._specs[name]}), None
            ):
                parts[-1].append(block)
                held += block.nbytes if holds_payloads(column) else 0
                if held > MEMORY_BUDGET and len(column) > 1:
                    self._rows_at_once = max(min(sum(map(len, parts[-1])), len(column)) // 2, 1)
                    return None
            _name_the_input(fitter.failures, name)
        if held < MEMORY_BUDGET // 4:
            self._rows_at_once = max(self._rows_at_once, 2 * len(column))
        return parts


def _name_the_input(failures: Failures, name: str) -> None:
    """A cell's own text names no tensor, so its codec calls that "0"."""
    for row, (stage, message) in failures.by_row.items():
        if message.startswith("input '0' "):
            failures.by_row[row] = stage, message.replace("'0'", repr(name), 1)


def reader_for(
    source: InputColumns, codec: Codec | None, fitter: Fitter, most_instances: int | None = None
) -> InputReader | TableReader:
    kind = InputReader if table_in(fitter.specs) is None else TableReader
    return kind(source, codec, fitter, most_instances)


def _read_features(source: InputColumns, columns: Sequence[Column], fitter: Fitter) -> Iterator[Block]:
    name, spec = next(iter(fitter.specs.items()))
    dtype = np.dtype(np.float64 if spec.dtype in (STRING, BYTES) else spec.dtype)
    if dtype == np.float64 and fitter.kept_dtypes:
        dtype = _joined_dtype(columns, fitter.kept_dtypes)
    count = len(columns[0])
    matrix = np.empty((len(columns), count), dtype)
    # Column by column: a common type for integers and floats could itself change an integer.
    for position, (label, column) in enumerate(zip(source.columns, columns, strict=True)):
        if fitter.takes_missing and dtype.kind == "f":
            column = with_nans(column, also_rows=True)
        if column.null_count:
            nulls = np.flatnonzero(null_mask(column))
            fitter.failures.add(nulls, "input", f"column {label!r}: expected a number, got null")
        values = leaf_values(column)
        matrix[position], changed = cast_numbers(values, dtype)
        for row in () if changed is None else np.flatnonzero(changed):
            got = f"got {values[row].item()!r}, which would not be cast exactly"
            fitter.failures.add([row], "input", f"column {label!r}: expected {dtype}, {got}")
    rows = np.flatnonzero(~fitter.failures.mask(count))
    block = Block.of_rows(rows, {name: matrix.T[rows]})
    if (
        len(block)
        and (fitted := fitter.fit(block, Layout.INSTANCES, True, source.names(()), source.is_list))
        is not None
    ):
        yield fitted


def _joined_dtype(columns: Sequence[Column], kept: tuple[str, ...]) -> np.dtype:
    """The dtype that NumPy gives these columns together, if the model takes that as it is."""
    dtype = np.result_type(*(leaf_values(column[:0]).dtype for column in columns))
    has_no_null = dtype.kind == "f" or not any(column.null_count for column in columns)
    return dtype if dtype.name in kept and has_no_null else np.dtype(np.float64)


def _zip_blocks(parts: list[list[Block]], count: int, failures: Failures) -> Iterator[Block]:
    """Bring together each instance's tensors, which were read one column at a time."""
    if not all(parts):
        lone = [row for blocks in parts for block in blocks for row in block.rows]
        failures.add(lone, "input", "expected the same number of instances in every input column")
        return
    rows = [np.concatenate([block.rows for block in blocks]) for blocks in parts]
    counts = np.stack([np.bincount(each, minlength=count) for each in rows])
    uneven = np.flatnonzero((counts != counts[0]).any(axis=0))
    failures.add(uneven, "input", "expected the same number of instances in every input column")
    good = ~failures.mask(count)
    owners, positions = zip(*(_locate(blocks, good) for blocks in parts), strict=True)
    for members in group_equal(np.stack(owners, axis=1)):
        pieces = [
            blocks[owner[members[0]]][position[members]]
            for blocks, owner, position in zip(parts, owners, positions, strict=True)
        ]
        yield pieces[0].with_tensors({name: t for piece in pieces for name, t in piece.tensors.items()})


def _locate(blocks: list[Block], good: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the good rows' instances in order: which block holds each, and where."""
    rows = np.concatenate([block.rows for block in blocks])
    order = np.lexsort((np.concatenate([block.slots for block in blocks]), rows))
    order = order[good[rows[order]]]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    return owners[order], np.concatenate([np.arange(len(block)) for block in blocks])[order]
