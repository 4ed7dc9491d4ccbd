"""``arrow``: a plain IPC stream or file whose columns are the tensors, or one tensor message."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ...core.errors import DecodeError
from ...core.tensors import show_shape
from ..base import Answer, Codec, DecodeOptions, Layout, Request
from ..contents import settle
from ..reading import Budget, add, bare_request, label
from ..templates.binary import BinaryTemplate
from ..wire.arrow_ipc import Message, Stream, arrow_errors, is_arrow, write_stream
from ..wire.arrow_values import from_tensor, to_tensor
from ..writing import by_output, instances_of, stack
from .base import Format, Sighting

LAYOUT_KEY = b"zoo_spark_serving.layout"
_ROWS, _ONE_ROW = b"rows/1", b"one-row/1"
"""With ``one-row``, a single row wraps tensors that have no first axis in common."""
_INT, _FLOAT = 2, 3


class ArrowCodec(Format):
    name = "arrow"
    template = BinaryTemplate

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        return self if is_arrow(seen.head) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        budget = Budget(options.limits, options.cells)
        stream = Stream(payload, budget)
        if not stream.is_tensor:
            tensors = settle(Request([{**_columns(stream, budget)}]), options, budget).instances[0]
        else:
            tensors = {
                str(position): _tensor(message, budget) for position, message in enumerate(stream.messages)
            }
        # A table of one row is one instance, so its row axis counts as a batch axis of size 1.
        return bare_request(tensors, Layout.TENSOR_LIST, options)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        first_axes = {tensor.shape[:1] for tensor in tensors.values()}
        by_rows = len(first_axes) == 1 and () not in first_axes
        columns = {name: from_tensor(each if by_rows else each[np.newaxis]) for name, each in tensors.items()}
        return _write(columns, _ROWS if by_rows else _ONE_ROW)

    def reply(self, answer: Answer) -> bytes:
        """A row per instance, or one row with a column ``error``."""
        if answer.error is not None:
            return _write({"error": pa.array([answer.error])}, _ROWS)
        columns = by_output(instances_of(answer, holds_nulls=True))
        return _write({name: _column(parts) for name, parts in columns.items()}, _ROWS)


def _write(columns: dict[str, pa.Array], layout: bytes) -> bytes:
    table = pa.table(columns, metadata={LAYOUT_KEY: layout})
    return write_stream(table.schema, table.to_batches())


def _column(parts: list[np.ndarray]) -> pa.Array:
    if len({part.shape for part in parts}) == 1:
        return from_tensor(stack(parts))
    kind = from_tensor(np.ma.concatenate([part.reshape(-1) for part in parts])).type
    for _ in range(parts[0].ndim):
        kind = pa.list_(kind)
    return pa.array([part.tolist() for part in parts], kind)


def _columns(stream: Stream, budget: Budget) -> dict[str, np.ndarray]:
    layout = (stream.schema.metadata or {}).get(LAYOUT_KEY, _ROWS)
    if layout not in (_ROWS, _ONE_ROW):
        raise DecodeError(f"Arrow stream has the unknown layout {layout[:40]!r}; a newer release wrote it")
    batches = stream.batches()
    tensors: dict[str, np.ndarray] = {}
    with arrow_errors():
        table = pa.Table.from_batches(batches, batches[0].schema if batches else stream.schema)
        budget.limits.check_shape([table.num_rows], "Arrow stream")
        if layout == _ONE_ROW and table.num_rows != 1:
            raise DecodeError(f"Arrow stream is marked as one row, but has {table.num_rows}")
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name.startswith("__index_level_"):  # pandas saves a filtered frame's row labels so.
                continue
            tensor = to_tensor(_joined(column), label(name), budget)
            add(tensors, name, tensor[0, ...] if layout == _ONE_ROW else tensor)
    return tensors


def _joined(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def _tensor(message: Message, budget: Budget) -> np.ndarray:
    """Read here because pyarrow does not check every tensor against the size of its body."""
    header = message.header
    shape = [axis.scalar(0, "q") for axis in header.tables(2)]
    budget.spend(shape, "Arrow tensor")
    strides = [stride for (stride,) in header.structs(3, "q")]
    dtype, (offset, _) = _tensor_dtype(message), header.struct(4, "qq")
    budget.expand(int(np.prod(shape)) * dtype.itemsize, "Arrow tensor")
    if 0 in shape:
        return np.empty(shape, dtype)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False)) + dtype.itemsize
    try:
        if min([offset, *strides]) < 0 or offset + reach > len(message.body):
            raise ValueError
        return np.ndarray(shape, dtype, message.body, offset, strides or None).copy()
    except (ValueError, TypeError):
        raise DecodeError(
            f"Arrow tensor of shape {show_shape(shape)} does not fit its {len(message.body)} bytes"
        ) from None


def _tensor_dtype(message: Message) -> np.dtype:
    kind, details = message.header.scalar(0, "B"), message.header.table(1)
    if details and kind == _INT and (bits := details.scalar(0, "i")) in (8, 16, 32, 64):
        return np.dtype(f"{'int' if details.scalar(1, 'B') else 'uint'}{bits}")
    if details and kind == _FLOAT and (precision := details.scalar(0, "h")) in (0, 1, 2):
        return np.dtype(f"float{16 << precision}")
    raise DecodeError("Arrow tensor message holds neither integers nor floats")
