"""The reader, which turns a job's input columns into blocks that fit the model's signature.

Reading has two halves. *Extracting* gets the values out of typed columns (here), payloads (``payloads.py``) or a
table's columns (``tables.py``). *Fitting* checks and casts them, for tensors in ``fit.py`` and for a table in
``tables.py``. A stream's events are first turned into columns (``events/``), and then come here too.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..codecs.base import Cells, Codec, DecodeOptions, Layout
from ..codecs.formats.plain import LiteralText
from ..core.columns.reading import (
    cast_numbers,
    group_equal,
    is_text,
    leaf_values,
    null_mask,
    read_tensors,
    with_nans,
)
from ..core.columns.table import TABLE, TableSpec
from ..core.errors import InputError, describe
from ..core.tensors import BYTES, STRING, Specs
from .base import MEMORY_BUDGET, Block, Column, Failures, InputColumns, holds_payloads, unpack
from .fit import Extracted, Fitter, inputs_fed
from .payloads import Origin, PayloadReader
from .tables import TableExtractor, fit_table


class InputReader:
    """Reads a job's input columns into blocks that fit the model's signature.

    A worker keeps one reader for a whole query, since the reader remembers the payloads' layouts from slice to slice.
    """

    def __init__(
        self,
        source: InputColumns,
        codec: Codec | None,
        fitter: Fitter,
        most_instances: int | None = None,
        block_bytes: int = MEMORY_BUDGET,
    ) -> None:
        """At most ``most_instances`` of each request are read. ``block_bytes`` bounds a block of payloads."""
        self._source, self._codec, self._fitter, self._block_bytes = source, codec, fitter, block_bytes
        # Without ``many``, reading two instances is enough to refuse a request that has several.
        self._most_instances = most_instances if fitter.many else 2
        self._rows_at_once = sys.maxsize
        self._payload_readers: dict[tuple[str | bool, ...], PayloadReader] = {}
        self._table = None
        if isinstance(spec := fitter.specs.get(TABLE), TableSpec):
            self._table = TableExtractor(source, spec, codec, fitter.limits, fitter.many, most_instances)

    def read(
        self, columns: Sequence[Column], failures: Failures, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        """Yields blocks lazily, and adds bad rows to ``failures``.

        If the caller passes a dict as ``origins``, the format of each row's request is recorded in it.
        """
        if (table := self._table) is not None:
            blocks = table.extract(columns, failures, origins)
            return (fitted for block in blocks for fitted in fit_table(block, table.spec, failures))
        source, columns = unpack(self._source, columns)
        fitter = replace(self._fitter, failures=failures)
        if source.kind == "features":
            return fitter.fit_all(_extract_features(source, columns, fitter))
        if source.kind == "column":
            return self._read_column(columns[0], fitter, origins)
        return self._read_named(source, columns, fitter)

    def _read_column(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        if not holds_payloads(column):
            return fitter.fit_all(_extract_tensors(column, fitter))
        cells = Cells.NULL_IS_NAN if fitter.takes_missing else Cells.TENSORS
        options = DecodeOptions(fitter.limits, fitter.specs, fitter.orders, self._most_instances, cells)
        is_literal = self._source.text_is_literal and _is_text_for_the_model(column, fitter.specs)
        reader = PayloadReader(
            LiteralText() if is_literal else self._codec, options, most_bytes=self._block_bytes
        )
        reader = self._payload_readers.setdefault((*fitter.specs, is_literal), reader)
        # JSON's 3 may be meant as 3.0, so only the floats of a request keep their own dtype.
        floats = tuple(dtype for dtype in fitter.kept_dtypes if dtype.startswith("float"))
        return reader.read(column, replace(fitter, kept_dtypes=floats), origins)

    def _read_named(self, source: InputColumns, columns: Sequence[Column], fitter: Fitter) -> Iterator[Block]:
        """Reads each input from its own column, and then brings each instance's tensors together."""
        start, count = 0, len(columns[0])
        try:
            names = inputs_fed(source.inputs, list(fitter.specs), fitter.orders, source.is_list)
        except InputError as error:
            fitter.failures.add(range(count), "input", describe(error))
            return
        by_name = dict(zip(names, columns, strict=True))
        while start < count:
            size, failures = min(self._rows_at_once, count - start), Failures(fitter.failures.attempt)
            some = {name: by_name[name][start : start + size] for name in fitter.specs}
            if (parts := self._read_each(some, replace(fitter, failures=failures))) is None:
                continue
            for block in _zip_blocks(parts, size, failures):
                yield replace(block, rows=block.rows + start)
            fitter.failures.add_all(failures, range(start, start + size))
            start += size

    def _read_each(self, columns: dict[str, Column], fitter: Fitter) -> list[list[Block]] | None:
        """Each column's blocks. If they take too much memory, this lowers ``_rows_at_once`` and gives None."""
        parts: list[list[Block]] = []
        held = 0
        for name, column in columns.items():
            parts.append([])
            for block in self._read_column(column, replace(fitter, specs={name: fitter.specs[name]})):
                parts[-1].append(block)
                held += block.nbytes if holds_payloads(column) else 0
                if held > MEMORY_BUDGET and len(column) > 1:
                    self._rows_at_once = max(min(sum(map(len, parts[-1])), len(column)) // 2, 1)
                    return None
            _name_the_input(fitter.failures, name)
        if held < MEMORY_BUDGET // 4:
            self._rows_at_once = max(self._rows_at_once, 2 * len(column))
        return parts


def _is_text_for_the_model(column: Column, specs: Specs) -> bool:
    """Whether the column holds strings, and the model takes one string."""
    if [(spec.dtype, spec.shape) for spec in specs.values()] not in ([(STRING, ())], [(STRING, (1,))]):
        return False
    if isinstance(column, list):
        return set(map(type, column)) <= {str, np.str_, type(None)}
    return is_text(column.type)


def _name_the_input(failures: Failures, name: str) -> None:
    """Puts the input's name into the codecs' messages. A codec sees one cell, and calls its unnamed tensor "0"."""
    for row, (stage, message) in failures.by_row.items():
        if message.startswith("input '0' "):
            failures.by_row[row] = stage, message.replace("'0'", repr(name), 1)


def _extract_tensors(column: pa.Array, fitter: Fitter) -> Iterator[Extracted]:
    name, spec = next(iter(fitter.specs.items()))

    def reject(rows: np.ndarray, got: str) -> None:
        fitter.failures.add(rows, "input", f"input {name!r}: expected {spec}, got {got}")

    for rows, tensor in read_tensors(with_nans(column) if fitter.takes_missing else column, reject):
        yield Extracted(Block.of_rows(rows, {name: tensor}), Layout.BARE, flat_ok=True)


def _extract_features(source: InputColumns, columns: Sequence[Column], fitter: Fitter) -> Iterator[Extracted]:
    """Joins scalar columns into one vector for each row."""
    name, spec = next(iter(fitter.specs.items()))
    dtype = np.dtype(np.float64 if spec.dtype in (STRING, BYTES) else spec.dtype)
    if dtype == np.float64 and fitter.kept_dtypes:
        dtype = _joined_dtype(columns, fitter.kept_dtypes)
    count = len(columns[0])
    matrix = np.empty((len(columns), count), dtype)
    # Each column is cast by itself, since a common type for integers and floats could already change an integer.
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
    yield Extracted(block, Layout.INSTANCES, flat_ok=True, columns=source.names(()), has_order=source.is_list)


def _joined_dtype(columns: Sequence[Column], kept: tuple[str, ...]) -> np.dtype:
    """The dtype that NumPy gives these columns together, if the model takes that as it is. Otherwise float64."""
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
    """For each instance of the good rows, in row order: which block holds it, and at which position."""
    rows = np.concatenate([block.rows for block in blocks])
    order = np.lexsort((np.concatenate([block.slots for block in blocks]), rows))
    order = order[good[rows[order]]]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    return owners[order], np.concatenate([np.arange(len(block)) for block in blocks])[order]
