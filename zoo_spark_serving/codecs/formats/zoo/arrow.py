"""``zoo-arrow``: base64 of an Arrow stream with a field per input and a record batch per instance."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ....core.columns.reading import is_list
from ....core.errors import DecodeError, InputError
from ....core.tensors import Tensor, Tensors, TensorSpec
from ...base import Answer, Codec, DecodeOptions, Request
from ...contents import is_image, settle
from ...reading import Budget, add, checked_shape, declared, label, objects, reshape, sparse
from ...templates.binary import BinaryTemplate
from ...wire import b64
from ...wire.arrow_ipc import Stream, arrow_errors, is_arrow, write_stream
from ...wire.arrow_values import to_tensor
from ...writing import as_float32, fits_float
from ..arrow import LAYOUT_KEY
from ..base import Format, Sighting
from . import scala as zoo_scala
from .result import SCHEMAS, ZooResultCodec

_PARTS = {"indiceData": pa.int32(), "indiceShape": pa.int32(), "data": pa.float32(), "shape": pa.int32()}
_TENSOR = pa.struct([(name, pa.list_(kind)) for name, kind in _PARTS.items()])
_NOTHING = np.empty(0, np.int32)

Field = np.ndarray | dict[str, np.ndarray]
"""The values of a plain field, or of each child of a tensor's struct."""
_SCALARS = (pa.int32(), pa.float32(), pa.string())


class ZooArrowCodec(Format):
    name = "zoo-arrow"
    gives_order = True
    template = BinaryTemplate

    def recognise_bytes(self, seen: Sighting) -> Codec | None:
        """Zoo's requests and results, among Arrow data. Any other is left to the ``arrow`` format."""
        if not is_arrow(seen.head):
            return None
        try:
            stream = Stream(seen.payload, Budget(seen.options.limits))
            if stream.is_tensor or LAYOUT_KEY in (stream.schema.metadata or {}):
                return None
            if any(map(stream.schema.equals, SCHEMAS.values())):
                return ZooResultCodec()
            if any(is_tensor_struct(kind) for kind in stream.schema.types):
                return self
            one_row_each = all(message.header.scalar(0, "q") == 1 for message in stream.messages[1:])
            is_zoo = seen.is_base64 and one_row_each and all(kind in _SCALARS for kind in stream.schema.types)
        except (DecodeError, UnicodeDecodeError):
            is_zoo = seen.is_base64  # Decoding will say what is wrong.
        return self if is_zoo else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        budget = Budget(options.limits)
        stream = Stream(payload, budget)
        with arrow_errors():
            _check_schema(stream.schema)
            from_scala = zoo_scala.wrote(stream)
            batches = zoo_scala.batches(stream) if from_scala else _client_batches(stream, budget)
            specs = declared(stream.schema.names, options)
            unread = iter(batches)
            wanted = itertools.islice(unread, options.most_instances)
            instances = [_instance(stream.schema, each, specs, from_scala, budget) for each in wanted]
            left_out = sum(1 for _ in unread)
        if not instances:
            raise DecodeError("Arrow stream ends after its schema, without a record batch")
        return settle(Request(instances, left_out=left_out), options, budget)

    def encode(self, tensors: Mapping[str, np.ndarray]) -> str:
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


def is_tensor_struct(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    names = [child.name for child in kind]
    return {"data", "shape"} <= set(names) <= set(_PARTS) and all(is_list(child.type) for child in kind)


def _check_schema(schema: pa.Schema) -> None:
    if not len(schema):
        raise DecodeError("Arrow stream has no fields")
    for field in schema:
        if pa.types.is_nested(field.type) and not is_tensor_struct(field.type):
            raise DecodeError(
                f"{label(field.name)} has Arrow type {field.type}, not Zoo's struct of data and shape; "
                "for a plain Arrow table use format='arrow'"
            )


def _client_batches(stream: Stream, budget: Budget) -> Iterator[list[Field]]:
    def values(array: pa.Array, name: str) -> np.ndarray:
        # Lengths are spent once, when the tensor gets its shape.
        return to_tensor(array, label(name), Budget(budget.limits)).reshape(-1)

    for batch in stream.batches():
        yield [
            {
                child.name: values(lists.flatten(), name)
                for child, lists in zip(column.type, column.flatten(), strict=True)
            }
            if pa.types.is_struct(column.type)
            else values(column.slice(0, 1) if column.null_count == len(column) - 1 else column, name)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        ]


def _instance(
    schema: pa.Schema, fields: list[Field], specs: dict[str, TensorSpec], from_scala: bool, budget: Budget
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
    # The client joins a list of strings with bars, so only the signature can tell one string from a list.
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
    children = [
        pa.array([content if row == own else None for row in range(len(_PARTS))], field.type)
        for own, (field, content) in enumerate(zip(_TENSOR, contents, strict=True))
    ]
    return pa.StructArray.from_arrays(children, fields=list(_TENSOR))


def _string_field(name: str, tensor: np.ndarray, rows: int) -> pa.Array:
    items = list(tensor.flat)
    if len(items) == 1 and isinstance(items[0], bytes) and is_image(items[0]):
        items = [b64.encode(items[0])]
    if tensor.ndim > 1 or not items or any(not isinstance(item, str) or "|" in item for item in items):
        raise InputError(
            f"zoo-arrow holds an image file or a flat list of strings without '|'; {name!r} is neither"
        )
    return pa.array(["|".join(items), *[None] * (rows - 1)], pa.string())
