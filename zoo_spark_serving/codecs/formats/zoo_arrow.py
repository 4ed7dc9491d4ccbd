"""``zoo-arrow``: the requests of Analytics Zoo Cluster Serving, which are the base64 of an Arrow stream.

Each field is an input, and each record batch is an instance. A tensor is a struct of four lists: ``data``, ``shape``,
and for a sparse tensor ``indiceData`` and ``indiceShape``. Zoo has two writers. Its Python client writes valid Arrow,
with one row for each of the four lists. Its Scala front end writes lengths that pyarrow refuses, so we
read the buffers of its batches ourselves.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.reading import is_list
from ...core.errors import DecodeError, InputError
from ...core.tensors import Limits, Tensor, Tensors, TensorSpec
from ..base import Answer, Codec, DecodeOptions, Request
from ..contents import is_image, resolve_contents
from ..reading import Budget, add, checked_shape, label, objects, reshape, sparse, specs_for, utf8
from ..templates.binary import BinaryTemplate
from ..wire import b64
from ..wire.arrow_ipc import BATCH, Message, Stream, arrow_errors, is_arrow, write_stream
from ..writing import Arrays, as_float32, fits_float
from .arrow import LAYOUT_KEY, to_tensor
from .base import Format, PayloadStart
from .zoo_result import SCHEMAS, ZooResultCodec

_PARTS = {"indiceData": pa.int32(), "indiceShape": pa.int32(), "data": pa.float32(), "shape": pa.int32()}
_TENSOR = pa.struct([(name, pa.list_(kind)) for name, kind in _PARTS.items()])
_NOTHING = np.empty(0, np.int32)
_SCALARS = (pa.int32(), pa.float32(), pa.string())
_SCALA_ORDER = ["shape", "data", "indiceShape", "indiceData"]
_SCALA_NUMBERS = {pa.int32(): "<i4", pa.float32(): "<f4", pa.int64(): "<i8", pa.float64(): "<f8"}

_Values = np.ndarray | dict[str, np.ndarray]
"""What a record batch holds for one input: the values of a plain field, or those of each list in a tensor's struct."""


class ZooArrowCodec(Format):
    name = "zoo-arrow"
    gives_order = True
    template = BinaryTemplate

    def recognise_bytes(self, start: PayloadStart) -> Codec | None:
        """Picks out Zoo's requests and results. Any other Arrow data is left to the ``arrow`` format."""
        if not is_arrow(start.head):
            return None
        try:
            stream = Stream(start.payload, Budget(start.options.limits))
            if stream.is_tensor or LAYOUT_KEY in (stream.schema.metadata or {}):
                return None
            if any(map(stream.schema.equals, SCHEMAS.values())):
                return ZooResultCodec()
            if any(_is_tensor_struct(kind) for kind in stream.schema.types):
                return self
            # A request of scalars looks like any table, but Zoo always sends base64 and one row in each batch.
            one_row_each = all(message.rows == 1 for message in stream.messages[1:])
            is_zoo = (
                start.is_base64 and one_row_each and all(kind in _SCALARS for kind in stream.schema.types)
            )
        except (DecodeError, UnicodeDecodeError):
            is_zoo = start.is_base64  # Decoding will say what is wrong.
        return self if is_zoo else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        budget = Budget(options.limits)
        stream = Stream(payload, budget)
        with arrow_errors():
            _check_schema(stream.schema)
            from_scala = _is_from_scala(stream)
            batches = _scala_batches(stream) if from_scala else _client_batches(stream, budget)
            specs = specs_for(stream.schema.names, options)
            wanted = itertools.islice(batches, options.most_instances)
            instances = [_instance(stream.schema, each, specs, from_scala, budget) for each in wanted]
            left_out = sum(1 for _ in batches)
        if not instances:
            raise DecodeError("Arrow stream ends after its schema, without a record batch")
        return resolve_contents(Request(instances, left_out=left_out), options, budget)

    def encode(self, tensors: Arrays) -> str:
        rows = 1 if all(tensor.dtype == object for tensor in tensors.values()) else len(_PARTS)
        batch = pa.RecordBatch.from_pydict(
            {
                name: _string_field(name, each, rows) if each.dtype == object else _tensor_field(name, each)
                for name, each in tensors.items()
            }
        )
        return b64.encode(write_stream(batch.schema, [batch]))

    def reply(self, answer: Answer) -> bytes:
        return ZooResultCodec().reply(answer)


def _is_tensor_struct(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    names = [child.name for child in kind]
    return {"data", "shape"} <= set(names) <= set(_PARTS) and all(is_list(child.type) for child in kind)


def _check_schema(schema: pa.Schema) -> None:
    if not len(schema):
        raise DecodeError("Arrow stream has no fields")
    for field in schema:
        if pa.types.is_nested(field.type) and not _is_tensor_struct(field.type):
            raise DecodeError(
                f"{label(field.name)} has Arrow type {field.type}, not Zoo's struct of data and shape; "
                "for a plain Arrow table use format='arrow'"
            )


def _client_batches(stream: Stream, budget: Budget) -> Iterator[list[_Values]]:
    for batch in stream.batches():
        columns = zip(batch.schema.names, batch.columns, strict=True)
        yield [_client_values(column, label(name), budget.limits) for name, column in columns]


def _client_values(column: pa.Array, what: str, limits: Limits) -> _Values:
    def flat(array: pa.Array) -> np.ndarray:
        # These values are counted in the payload's budget later, when the tensor gets its shape.
        return to_tensor(array, what, Budget(limits)).reshape(-1)

    if pa.types.is_struct(column.type):
        children = zip(column.type, column.flatten(), strict=True)
        return {child.name: flat(lists.flatten()) for child, lists in children}
    # In a batch with tensors, a string column has four rows as they do. The string is in the first; the rest are null.
    return flat(column.slice(0, 1) if column.null_count == len(column) - 1 else column)


def _is_from_scala(stream: Stream) -> bool:
    """The Scala front end has its own order for a tensor's four lists, and declares one row in every batch."""
    structs = [field.type for field in stream.schema if pa.types.is_struct(field.type)]
    return (
        bool(structs)
        and all([child.name for child in kind] == _SCALA_ORDER for kind in structs)
        and all(each.kind == BATCH and each.rows == 1 for each in stream.messages[1:])
    )


def _scala_batches(stream: Stream) -> Iterator[list[_Values]]:
    for message in stream.messages[1:]:
        stream.check_sizes(message)
        if message.header.table(3) is not None:
            raise DecodeError("a record batch in the layout of Zoo's Scala front end cannot be compressed")
        batch = _ScalaBatch(message)
        yield [batch.field(field.type, label(field.name)) for field in stream.schema]


class _ScalaBatch:
    """Reads the arrays of one record batch in the order of its header, which is depth first.

    Only the lengths of the innermost arrays are right, so the structs and lists around them are skipped.
    """

    def __init__(self, message: Message) -> None:
        self._nodes = iter(message.header.structs(1, "qq"))
        self._buffers = (message.body[at : at + size] for at, size in message.header.structs(2, "qq"))

    def field(self, kind: pa.DataType, what: str) -> Any:
        if pa.types.is_struct(kind):
            self._take(1, what)
            return {child.name: self._leaf_of_list(child.type, what) for child in kind}
        return self._leaf(kind, what)

    def _leaf_of_list(self, kind: pa.DataType, what: str) -> np.ndarray:
        self._take(2, what)  # A list's buffers are its validity and its offsets.
        return self._leaf(kind.value_type, what)

    def _leaf(self, kind: pa.DataType, what: str) -> np.ndarray:
        if kind not in _SCALA_NUMBERS and kind != pa.string():
            raise DecodeError(f"{what} holds {kind}; Zoo's front end writes int32, float32 or utf8")
        length, nulls, buffers = self._take(2 if kind in _SCALA_NUMBERS else 3, what)
        if nulls:
            raise DecodeError(f"{what} holds {nulls} null(s); a tensor has none")
        if kind in _SCALA_NUMBERS:
            return _numbers(buffers[1], _SCALA_NUMBERS[kind], length, what)
        offsets = _numbers(buffers[1], "<i4", length + 1, what).tolist() if length else [0]
        if offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(buffers[2]):
            raise DecodeError(f"{what} has strings that lie outside their buffer")
        return objects(
            [utf8(bytes(buffers[2][start:end]), what) for start, end in itertools.pairwise(offsets)]
        )

    def _take(self, buffer_count: int, what: str) -> tuple[int, int, list[memoryview]]:
        """Moves on to the next array. Returns its length, its number of nulls and its buffers."""
        try:
            length, nulls = next(self._nodes)
            return length, nulls, [next(self._buffers) for _ in range(buffer_count)]
        except StopIteration:
            raise DecodeError(f"Arrow record batch lacks the buffers of {what}") from None


def _numbers(buffer: memoryview, dtype: str, count: int, what: str) -> np.ndarray:
    if count * np.dtype(dtype).itemsize > len(buffer):
        raise DecodeError(f"{what} declares {count} values, but its buffer has {len(buffer)} bytes")
    return np.frombuffer(buffer, dtype, count).copy()


def _instance(
    schema: pa.Schema, fields: list[_Values], specs: dict[str, TensorSpec], from_scala: bool, budget: Budget
) -> Tensors:
    tensors: Tensors = {}
    for name, field in zip(schema.names, fields, strict=True):
        if isinstance(field, dict):
            add(tensors, name, _tensor(field, label(name), from_scala, budget))
        else:
            add(tensors, name, _plain(field, label(name), specs.get(name), from_scala, budget))
    return tensors


def _plain(
    values: np.ndarray, what: str, spec: TensorSpec | None, from_scala: bool, budget: Budget
) -> Tensor:
    if values.size != 1:
        raise DecodeError(
            f"{what} has {values.size} rows, but Zoo sends one; for a plain Arrow table use format='arrow'"
        )
    text = values[0]
    # The Python client joins a list of strings with "|". Only the shape of the model's input can tell such a list
    # from a single string.
    is_one = not spec.shape if spec else from_scala
    if isinstance(text, str) and not is_one and not is_image(text):
        budget.spend([text.count("|") + 1], what)
        return objects(text.split("|"))
    budget.spend([], what)
    return values.reshape(())


def _tensor(parts: dict[str, np.ndarray], what: str, from_scala: bool, budget: Budget) -> Tensor:
    budget.limits.check_shape([1] * parts["shape"].size, what)
    shape, values = checked_shape(parts["shape"].tolist(), what), parts["data"]
    indices, layout = parts.get("indiceData", _NOTHING), parts.get("indiceShape", _NOTHING)
    if not layout.size and not indices.size:
        budget.spend(shape, what)
        return reshape(values, shape, what)
    # The Scala front end writes a row of indices for each value, and the Python client a row for each axis.
    wanted = [values.size, len(shape)] if from_scala else [len(shape), values.size]
    if layout[:8].tolist() != wanted:
        raise DecodeError(
            f"sparse {what}: indiceShape is {layout[:8].tolist()}, but rank {len(shape)} with {values.size} "
            f"values needs {wanted}"
        )
    budget.spend([values.size + indices.size], what)
    indices = reshape(indices, wanted, f"indices of sparse {what}")
    return sparse(indices.T if from_scala else indices, values, shape, what, budget)


def _tensor_field(name: str, tensor: np.ndarray) -> pa.Array:
    if not fits_float(tensor, np.float32):
        raise InputError(f"zoo-arrow sends float32, which would change the integers in {name!r}; use 'arrow'")
    contents: list[Any] = [[], [], as_float32(tensor).reshape(-1), list(tensor.shape)]
    return pa.array([{part: content} for part, content in zip(_PARTS, contents, strict=True)], _TENSOR)


def _string_field(name: str, tensor: np.ndarray, rows: int) -> pa.Array:
    items = list(tensor.flat)
    if len(items) == 1 and isinstance(items[0], bytes) and is_image(items[0]):
        items = [b64.encode(items[0])]
    if tensor.ndim > 1 or not items or any(not isinstance(item, str) or "|" in item for item in items):
        raise InputError(
            f"zoo-arrow holds an image file or a flat list of strings without '|'; {name!r} is neither"
        )
    return pa.array(["|".join(items), *[None] * (rows - 1)], pa.string())
