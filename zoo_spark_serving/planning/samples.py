"""A job's first rows as requests, read before there is a signature to go by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ..codecs import UnknownFormatError
from ..codecs.base import Codec, DecodeOptions, Layout, Request, gives_order
from ..core.columns.reading import is_binary, leaf_values, null_mask
from ..core.errors import DecodeError, InputError, describe
from ..core.names import Order, are_numbered, name_set, settled_positions, tensor_positions
from ..core.tensors import SparseTensor, Tensor, Tensors, as_batch_of_one
from ..models.base import ModelInfo
from ..models.outages import is_connection_failure
from ..reading.blocks import MEMORY_BUDGET
from ..reading.columns import Column, InputColumns, holds_payloads, payloads_of, read_tensors, unpack
from ..reading.conform import check_dense_size
from ..reading.values import read_value
from .first_rows import FEW, SAMPLE_BYTES


@dataclass
class Sample:
    """Reads first rows without a signature to go by."""

    codec: Codec | None
    options: DecodeOptions
    requests: list[Request] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unreachable: list[Exception] = field(default_factory=list)
    """The codec's failures to connect."""

    ordered: list[Order] = field(default_factory=list)
    """The names of the tensors in each request whose protocol gives them an order."""

    @property
    def vector_names(self) -> list[Order]:
        return [request.columns for request in self.requests if request.columns]

    @property
    def tensor_names(self) -> list[Order]:
        return [names for request in self.requests if (names := _tensor_names(request))]

    def add(self, source: InputColumns, columns: Sequence[Column]) -> None:
        source, columns = unpack(source, columns[: len(source.columns)])
        if source.kind == "features":
            self.requests += _feature_rows(columns, source.names(()))
        elif source.kind == "column":
            self.requests += self._read(columns[0]).values()
        else:
            read = [self._read(column) for column in columns]
            whole = (row for row in read[0] if all(row in requests for requests in read))
            self.requests += (_joined(source.inputs, [requests[row] for requests in read]) for row in whole)

    def _read(self, column: Column) -> dict[int, Request]:
        requests: dict[int, Request] = {}
        if holds_payloads(column):
            held = 0
            for row, value in enumerate(payloads_of(column)):
                if len(self.unreachable) > FEW and not requests:
                    break
                if held > (MEMORY_BUDGET if len(requests) < FEW else SAMPLE_BYTES):
                    break
                if (request := self._read_value(value, column)) and self._is_usable(request):
                    requests[row] = replace(request, instances=request.instances[:1])
                    held += sum(tensor.nbytes for tensor in request.instances[0].values())
            return requests
        for rows, batch in read_tensors(
            column, lambda rows, got: self.problems.extend([f"got {got}"] * len(rows))
        ):
            for position, row in enumerate(rows.tolist()):
                if self._is_usable(request := Request([{"0": _one_of(batch, position)}], Layout.BARE)):
                    requests[row] = request
        return requests

    def _is_usable(self, request: Request) -> bool:
        """A sparse row is about to be made dense, in a dtype that is not yet known."""
        try:
            for name, tensor in request.instances[0].items() if request.instances else ():
                self.options.limits.check_shape(tensor.shape, f"input {name!r}")
                if isinstance(tensor, SparseTensor):
                    check_dense_size(tensor.shape, "float64", name, self.options.limits)
        except DecodeError as error:
            self.problems.append(describe(error))
            return False
        return bool(request.instances)

    def _read_value(self, value: object, column: Column) -> Request | None:
        try:
            codec, request = read_value(value, self.codec, self.options)
            self.ordered += [names] if gives_order(codec) and (names := _tensor_names(request)) else []
            return request
        except (DecodeError, InputError) as error:
            self.problems.append(describe(error))
            self.unreachable += [error] * is_connection_failure(error)
            is_text = isinstance(value, str) or not (isinstance(column, list) or is_binary(column.type))
            if isinstance(error, UnknownFormatError) and is_text:  # the model may be one that takes text
                text = value.decode(errors="replace") if isinstance(value, bytes) else value
                return Request([{"0": np.array(text, object)}])
            return None


def _tensor_names(request: Request) -> Order:
    """Empty where they say nothing of which tensor is which."""
    names = tuple(request.instances[0]) if request.instances else ()
    return names if len(names) > 1 and not are_numbered(names) else ()


def in_settled_order(request: Request, orders: Sequence[Order], info: ModelInfo, keep_order: bool) -> Request:
    """The request as the workers will bind it.

    The signature lists its inputs in this order, and other names will go by it. So the model's own names
    come in the model's order, unless ``keep_order``.
    """
    tensors, axis = request.instances[0], int(request.layout is Layout.BATCHED)
    names = request.columns or tuple(tensors)
    given = name_set(() if keep_order else names)
    own = tuple(name for name in info.input_names if name.casefold() in given)
    positions_of = settled_positions if request.columns else tensor_positions
    order = np.argsort(positions_of(names, [own, *orders]) or range(len(names)))
    if not request.columns:
        return replace(request, instances=[{names[at]: tensors[names[at]] for at in order}])
    ((name, vector),) = tensors.items()
    parts = {names[at]: at for at in order} if info.required_inputs == len(names) else {name: order}
    return replace(
        request,
        instances=[{key: np.asarray(np.take(np.asarray(vector), at, axis)) for key, at in parts.items()}],
    )


def readings(request: Request, many: bool) -> list[Tensors]:
    """The request's first instance as a batch of one, in each way that it could be meant, likeliest first."""
    tensors = request.instances[0]
    whole = as_batch_of_one(tensors)
    if request.layout is Layout.INSTANCES or not all(t.ndim and len(t) for t in tensors.values()):
        return [] if request.layout is Layout.BATCHED else [whole]
    first = {name: tensor[:1] for name, tensor in tensors.items()}
    if request.layout is Layout.BATCHED:
        return [first]
    if many:
        return [first, whole] if any(tensor.ndim > 1 for tensor in tensors.values()) else [whole, first]
    has_batch_of_one = request.layout is Layout.TENSOR_LIST and all(len(t) == 1 for t in tensors.values())
    return [whole, first] if has_batch_of_one else [whole]


def _one_of(batch: Tensor, position: int) -> Tensor:
    if isinstance(batch, np.ndarray):
        return batch[position, ...]
    one = batch[position : position + 1]
    return SparseTensor(one.indices[1:], one.values, one.shape[1:])


def _feature_rows(columns: Sequence[pa.Array], names: Order) -> list[Request]:
    complete = ~np.any([null_mask(column) for column in columns], axis=0)
    matrix = np.stack([leaf_values(column) for column in columns], axis=1)[complete]
    return [Request([{"0": row}], columns=names) for row in matrix]


def _joined(names: Sequence[str], requests: list[Request]) -> Request:
    tensors = {}
    for name, request in zip(names, requests, strict=True):
        tensor = next(iter(request.instances[0].values()))
        tensors[name] = (
            _one_of(tensor, 0) if request.layout is Layout.BATCHED and tensor.ndim and len(tensor) else tensor
        )
    return Request([tensors], Layout.BARE, untyped=any(request.untyped for request in requests))
