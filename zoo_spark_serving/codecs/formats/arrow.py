"""``arrow``: an Arrow IPC stream or file whose columns are the tensors, or Arrow's own message for one tensor.

``wire/arrow_ipc.py`` checks the data first. The Zoo formats also use ``to_tensor`` from here.
"""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from ...core.columns.reading import is_list, is_plain_number
from ...core.errors import DecodeError
from ...core.tensors import Tensors, show_shape
from ..base import Answer, Cells, Codec, DecodeOptions, Layout, Request
from ..contents import bare_request
from ..reading import Budget, add, label, objects
from ..templates.binary import BinaryTemplate
from ..wire.arrow_ipc import Message, Stream, arrow_errors, is_arrow, write_stream
from ..writing import Arrays, by_output, holds_bytes, instances_of, stack
from .base import Format, PayloadStart

# What we write says in its metadata how it holds the tensors. Normally their axis 0 is the table's rows. Tensors that
# have no such axis in common are each put whole into a single row.
LAYOUT_KEY = b"zoo_spark_serving.layout"
_ROWS, _ONE_ROW = b"rows/1", b"one-row/1"
_INT, _FLOAT = 2, 3  # These are Arrow's numbers for the kinds of type.
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class ArrowCodec(Format):
    name = "arrow"
    template = BinaryTemplate

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        return self if is_arrow(start.head) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        budget = Budget(options.limits, options.cells)
        stream = Stream(payload, budget)
        tensors = _tensor_messages(stream, budget) if stream.is_tensor else _columns(stream, budget)
        # A table of one row is one instance, so its row axis counts as a batch axis of size 1.
        return bare_request(Request([tensors], Layout.TENSOR_LIST), options, budget)

    def encode(self, tensors: Arrays) -> bytes:
        first_axes = {tensor.shape[:1] for tensor in tensors.values()}
        by_rows = len(first_axes) == 1 and () not in first_axes
        columns = {
            name: _from_tensor(each if by_rows else each[np.newaxis]) for name, each in tensors.items()
        }
        return _write(columns, _ROWS if by_rows else _ONE_ROW)

    def reply(self, answer: Answer) -> bytes:
        """Writes a row per instance, or else one row with a column ``error``."""
        if answer.error is not None:
            return _write({"error": pa.array([answer.error])}, _ROWS)
        columns = by_output(instances_of(answer, holds_nulls=True))
        return _write({name: _column(parts) for name, parts in columns.items()}, _ROWS)


def _write(columns: dict[str, pa.Array], layout: bytes) -> bytes:
    table = pa.table(columns, metadata={LAYOUT_KEY: layout})
    return write_stream(table.schema, table.to_batches())


def _column(parts: list[np.ndarray]) -> pa.Array:
    """Makes a column with a row for each part. Parts of different shapes need lists without a fixed size."""
    if len({part.shape for part in parts}) == 1:
        return _from_tensor(stack(parts))
    kind = _from_tensor(np.ma.concatenate([part.reshape(-1) for part in parts])).type
    for _ in range(parts[0].ndim):
        kind = pa.list_(kind)
    return pa.array([part.tolist() for part in parts], kind)


def _columns(stream: Stream, budget: Budget) -> Tensors:
    layout = (stream.schema.metadata or {}).get(LAYOUT_KEY, _ROWS)
    if layout not in (_ROWS, _ONE_ROW):
        raise DecodeError(f"Arrow stream has the unknown layout {layout[:40]!r}; a newer release wrote it")
    batches = stream.batches()
    tensors: Tensors = {}
    with arrow_errors():
        table = pa.Table.from_batches(batches, batches[0].schema if batches else stream.schema)
        budget.limits.check_shape([table.num_rows], "Arrow stream")
        if layout == _ONE_ROW and table.num_rows != 1:
            raise DecodeError(f"Arrow stream is marked as one row, but has {table.num_rows}")
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name.startswith("__index_level_"):  # This is the index of a pandas DataFrame, and no input.
                continue
            tensor = to_tensor(_joined(column), label(name), budget)
            add(tensors, name, tensor[0, ...] if layout == _ONE_ROW else tensor)
    return tensors


def _joined(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def _tensor_messages(stream: Stream, budget: Budget) -> Tensors:
    return {str(position): _tensor(message, budget) for position, message in enumerate(stream.messages)}


def _tensor(message: Message, budget: Budget) -> np.ndarray:
    """Reads a tensor message. pyarrow is not used, since it does not always check that the body holds the tensor.

    The header's fields, by their numbers in Tensor.fbs, are 0 kind of type, 1 type, 2 shape, 3 strides and 4 data.
    """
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


def to_tensor(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    """Reads a validated Arrow array. Its rows are axis 0, and each level of lists adds an axis."""
    shape = [len(array)]
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _fixed_shape_tensor(array, what, budget)
    while is_list(array.type):
        _refuse_nulls(array, what)
        shape.append(_list_length(array, what))
        budget.limits.check_shape(shape, what)
        array = array.flatten()
    budget.spend(shape, what)
    return _values(array, what, budget).reshape(shape)


def _from_tensor(tensor: np.ndarray) -> pa.Array:
    """The inverse of ``to_tensor``."""
    kind = (pa.binary() if holds_bytes(tensor) else pa.string()) if tensor.dtype == object else None
    flat = tensor.reshape(-1)
    array = pa.array(
        np.ma.getdata(flat), kind, mask=np.ma.getmaskarray(flat) if np.ma.is_masked(flat) else None
    )
    for axis in range(tensor.ndim - 1, 0, -1):
        rows, size = math.prod(tensor.shape[:axis]), tensor.shape[axis]
        array = pa.Array.from_buffers(pa.list_(array.type, size), rows, [None], children=[array])
    return array


def _list_length(array: pa.Array, what: str) -> int:
    if pa.types.is_fixed_size_list(array.type):
        return array.type.list_size
    lengths = np.diff(array.offsets.to_numpy()) if len(array) else np.zeros(1, int)
    if (other := lengths[lengths != lengths[0]]).size:
        raise DecodeError(f"{what} is ragged: rows of length {lengths[0]} and {other[0]}")
    return int(lengths[0])


def _values(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    kind = array.type
    needs_objects = array.null_count or pa.types.is_temporal(kind) or pa.types.is_decimal(kind)
    if budget.cells is Cells.AS_THEY_ARE and needs_objects:
        return _cells(array, what, budget)
    _refuse_nulls(array, what)
    if is_plain_number(kind):
        return np.array(array.to_numpy(zero_copy_only=False))
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary, what, budget)[array.indices.to_numpy()]
    if str(kind) in ("string_view", "binary_view"):
        if len(array):  # Many views may point at the same bytes, and each becomes a copy.
            lengths = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))[::4]
            budget.expand(int(lengths.sum(dtype=np.int64)), what)
    elif kind not in _TEXT_TYPES and not pa.types.is_fixed_size_binary(kind):
        raise DecodeError(f"{what} has Arrow type {kind}; expected numbers, strings or lists of them")
    return objects(array.to_pylist())


def _cells(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    """Reads a column for a table model, as Python objects with None for null."""
    budget.expand(8 * len(array), what)
    if not array.null_count:
        return objects(array.to_pylist())
    cells = np.full(len(array), None, object)
    if array.null_count < len(array):
        if str(array.type).endswith("_view"):  # pyarrow cannot filter these.
            _refuse_nulls(array, what)
        cells[array.is_valid().to_numpy(zero_copy_only=False)] = _values(array.drop_null(), what, budget)
    return cells


def _fixed_shape_tensor(array: pa.Array, what: str, budget: Budget) -> np.ndarray:
    shape = [len(array), *array.type.shape]
    budget.limits.check_shape(shape, what)
    flat = to_tensor(array.storage, what, budget)
    order = array.type.permutation or range(len(shape) - 1)
    if flat.size != math.prod(shape) or sorted(order) != list(range(len(shape) - 1)):
        raise DecodeError(f"{what} has a tensor type that does not fit its values")
    return np.ascontiguousarray(flat.reshape(shape).transpose(0, *(axis + 1 for axis in order)))


def _refuse_nulls(array: pa.Array, what: str) -> None:
    if array.null_count:
        raise DecodeError(f"{what} holds {array.null_count} null(s); a tensor has none")
