"""The first rows of a job, which the driver looks at before it plans.

``FirstRows`` fetches them. A ``Sample`` reads them as requests, before there is a signature to fit them to.
``NameOrders`` records the order of the names that they use. A ``JobInput`` is all that one job brings to planning.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs import UnknownFormatError
from ..codecs.base import Codec, DecodeOptions, Layout, Request, gives_order
from ..core.columns.reading import is_binary, leaf_values, null_mask, read_tensors
from ..core.errors import DecodeError, InputError, describe
from ..core.names import Order, are_numbered, name_set, overlap, same_names, settled_positions
from ..core.tensors import SparseTensor, Tensor
from ..core.text import decode_text
from ..models.blame import is_connection_failure
from ..reading.base import (
    MEMORY_BUDGET,
    ONE_COLUMN,
    Column,
    InputColumns,
    has_a_null,
    holds_payloads,
    payloads_of,
    rows_at,
    spread_positions,
    unpack,
)
from ..reading.fit import check_dense_size, show_names
from ..reading.payloads import read_value

FEW, MANY = 16, 64
"""``FEW`` rows are in the first fetch. An engine with a lower precision is judged on ``MANY`` rows."""
_SAMPLE_BYTES = MEMORY_BUDGET // 4
_LARGEST_SAMPLE = 1024
"""A sample has at most this many rows, and fewer if they would exceed ``_SAMPLE_BYTES``."""
_LONGER_RUNS = (256, 4096, 65_536)
"""The numbers of rows that are fetched in turn if the model accepts no row of the sample."""
_ORDERS_PER_JOB, _ORDERS_KEPT = 8, 64
"""One job may add its ``_ORDERS_PER_JOB`` commonest sets of names. A Scorer keeps the latest ``_ORDERS_KEPT`` sets."""


Fetch = Callable[[int], Sequence[Column]]

_log = logging.getLogger("zoo_spark_serving")


@dataclass(frozen=True)
class JobInput:
    source: InputColumns = ONE_COLUMN
    rows: FirstRows | None = None
    """None where there are no rows to look at, as for a stream or a UDF."""
    types: Sequence[pa.DataType] = ()
    """The types of the source's columns, if they are known."""
    many: bool = False
    codec: Codec | None = None
    types_come_later: bool = False
    """Only the workers will see the columns' types, as with events and UDFs."""
    names: NameOrders | None = None
    """The orders of names that hold for this job, once its columns are bound."""


class Cost(enum.IntEnum):
    """What a look at the first rows costs the user, from the least to the most."""

    NOTHING = enum.auto()
    """The rows are in this process."""
    LITTLE = enum.auto()
    """It takes a small Spark job that only scans."""
    WORK = enum.auto()
    """A shuffle or a UDF runs once more."""
    AN_OBSERVATION = enum.auto()
    """An ``Observation`` would report on the sample, and not on the job."""


class FirstRows:
    """Fetches rows only when they are asked for, and never twice. On Spark, each fetch is a small job."""

    def __init__(
        self,
        fetch: Fetch,
        cost: Callable[[], Cost] = lambda: Cost.LITTLE,
        has_null: Callable[[int, bool], bool] = lambda position, is_field: False,
    ) -> None:
        """``fetch(n)`` gives the input columns of up to ``n`` rows.

        ``has_null`` has Spark search all of the job's rows for a null: in one of the columns, or in one field of
        the only column.
        """
        self._fetch, self.cost, self.has_null = functools.cache(fetch), functools.cache(cost), has_null

    def through(self, wrap: Callable[[Fetch], Fetch]) -> FirstRows:
        """The same rows, with ``wrap`` around each fetch."""
        return FirstRows(wrap(self._fetch), self.cost, self.has_null)

    def sample(self) -> Sequence[Column]:
        """Returns a few rows if the columns are typed, since such rows are alike. For payloads it returns many."""
        few = self._fetch(FEW)
        parts = (part for column in few for part in unpack(ONE_COLUMN, [column])[1])
        return self.many() if any(map(holds_payloads, parts)) else few

    def many(self, are_small: bool = False, most_bytes: int = _SAMPLE_BYTES) -> Sequence[Column]:
        """Many rows. Unless their types say that they ``are_small``, a few are fetched first to learn their size."""
        if are_small:
            return self._fetch(_LARGEST_SAMPLE)
        if len((few := self._fetch(FEW))[0]) < FEW:
            return few
        return self._fetch(min(max(int(most_bytes / _bytes_each(few)), FEW), _LARGEST_SAMPLE))

    def everything(self) -> Sequence[Column] | None:
        """All of the job's rows, if they are in this process or fit into a sample."""
        if self.cost() is Cost.NOTHING:
            return self._fetch(sys.maxsize)
        count = len((columns := self.many())[0])
        return columns if count < FEW or len(self._fetch(count + 1)[0]) == count else None

    def wide_sample(self) -> Sequence[Column]:
        """Returns up to ``MANY`` rows, drawn at random with a fixed seed.

        Evenly spaced rows could miss a kind of row, if the kinds alternate.
        """
        if len((columns := self.many(most_bytes=MEMORY_BUDGET))[0]) < FEW:
            return columns
        return rows_at(columns, np.random.default_rng(0).permutation(len(columns[0]))[:MANY].tolist())

    def runs(self) -> Iterator[Sequence[Column]]:
        """Yields the sample, and then ever more rows, for a caller that has found no usable row yet."""
        columns = self.sample()
        if len(columns[0]):
            yield columns
        for size in _LONGER_RUNS if len(columns[0]) >= FEW else ():
            if size * _bytes_each(columns) > 4 * MEMORY_BUDGET:
                return
            if size > (had := len(columns[0])):
                columns = self._fetch(size)
                if len(columns[0]) > had:
                    yield columns
                if len(columns[0]) < size:
                    return


def spread(columns: Sequence[Column], count: int, with_nulls: bool = False) -> list[Column]:
    """About ``count`` rows, evenly spaced from the first to the last. ``with_nulls`` adds each column's first null."""
    total = len(columns[0])
    if total <= count:
        return list(columns)
    nulls = [int(mask.argmax()) for mask in has_a_null(columns) if mask.any()] if with_nulls else []
    return rows_at(columns, sorted({*spread_positions(total, count), *nulls}))


def _bytes_each(columns: Sequence[Column]) -> float:
    """The size of a row. A list's values are already in the caller's memory, so they do not count."""
    return max(sum(c.nbytes for c in columns if not isinstance(c, list)) / len(columns[0]), 1)


class Sample:
    """Some rows, each read as a request of which only the first instance is kept."""

    def __init__(
        self, source: InputColumns, columns: Sequence[Column], codec: Codec | None, options: DecodeOptions
    ) -> None:
        self._codec, self._options = codec, options
        self.problems: list[str] = []
        """Why rows could not be read."""
        self.unreachable: list[Exception] = []
        """The codec's failures to connect to a service."""
        self.ordered: list[Order] = []
        """The names of the tensors in each request whose protocol vouches for their order."""
        self.requests = self._requests(*unpack(source, columns[: len(source.columns)]))
        self.vector_names = [request.columns for request in self.requests if request.columns]
        self.tensor_names = [names for request in self.requests if (names := _tensor_names(request))]

    def _requests(self, source: InputColumns, columns: Sequence[Column]) -> list[Request]:
        if source.kind == "features":
            complete = ~np.any([null_mask(column) for column in columns], axis=0)
            matrix = np.stack([leaf_values(column) for column in columns], axis=1)[complete]
            return [Request([{"0": row}], columns=source.names(())) for row in matrix]
        read = [
            dict(self._payloads(each) if holds_payloads(each) else self._tensors(each)) for each in columns
        ]
        if source.kind == "column":
            return list(read[0].values())
        whole = (row for row in read[0] if all(row in requests for requests in read))
        return [_joined(source.inputs, [requests[row] for requests in read]) for row in whole]

    def _tensors(self, column: pa.Array) -> Iterator[tuple[int, Request]]:
        def reject(rows: np.ndarray, got: str) -> None:
            self.problems += [f"got {got}"] * len(rows)

        for rows, batch in read_tensors(column, reject):
            for position, row in enumerate(rows.tolist()):
                if self._is_usable(request := Request([{"0": _one_of(batch, position)}], Layout.BARE)):
                    yield row, request

    def _payloads(self, column: Column) -> Iterator[tuple[int, Request]]:
        """Yields the position and the request of each usable payload.

        It stops early if the requests take too much memory, or if the codec's service seems to be down.
        """
        count = held = 0
        holds_text = not (isinstance(column, list) or is_binary(column.type))
        for row, value in enumerate(payloads_of(column)):
            is_down = len(self.unreachable) > FEW and not count
            if is_down or held > (MEMORY_BUDGET if count < FEW else _SAMPLE_BYTES):
                return
            if (request := self._read_value(value, holds_text)) and self._is_usable(request):
                count, held = count + 1, held + sum(each.nbytes for each in request.instances[0].values())
                yield row, replace(request, instances=request.instances[:1])

    def _read_value(self, value: Any, holds_text: bool) -> Request | None:
        try:
            codec, request = read_value(value, self._codec, self._options)
        except (DecodeError, InputError) as error:
            self.problems.append(describe(error))
            self.unreachable += [error] * is_connection_failure(error)
            # A string in no known format may be meant for a model that takes text.
            if isinstance(error, UnknownFormatError) and (holds_text or isinstance(value, str)):
                with contextlib.suppress(DecodeError):
                    return Request([{"0": np.array(text_of(value), object)}])
            return None
        if gives_order(codec) and (names := _tensor_names(request)):
            self.ordered.append(names)
        return request

    def _is_usable(self, request: Request) -> bool:
        """Whether the request has an instance within the limits, even once a sparse tensor is made dense."""
        try:
            for name, tensor in request.instances[0].items() if request.instances else ():
                self._options.limits.check_shape(tensor.shape, f"input {name!r}")
                if isinstance(tensor, SparseTensor):
                    check_dense_size(tensor.shape, "float64", name, self._options.limits)
        except DecodeError as error:
            self.problems.append(describe(error))
            return False
        return bool(request.instances)


def text_of(value: str | bytes) -> str:
    return value if isinstance(value, str) else decode_text(value, "the row", DecodeError)


def _tensor_names(request: Request) -> Order:
    """The names of a request's tensors. There are none for a lone tensor, or for tensors that are only numbered."""
    names = tuple(request.instances[0]) if request.instances else ()
    return names if len(names) > 1 and not are_numbered(names) else ()


def _one_of(batch: Tensor, position: int) -> Tensor:
    if isinstance(batch, np.ndarray):
        return batch[position, ...]
    one = batch[position : position + 1]
    return SparseTensor(one.indices[1:], one.values, one.shape[1:])


def _joined(names: Sequence[str], requests: list[Request]) -> Request:
    """Joins the requests from one row's columns into one request with named inputs."""
    tensors = {}
    for name, request in zip(names, requests, strict=True):
        tensor = next(iter(request.instances[0].values()))
        is_batch = request.layout is Layout.BATCHED and tensor.ndim and len(tensor)
        tensors[name] = _one_of(tensor, 0) if is_batch else tensor
    return Request([tensors], Layout.BARE, untyped=any(request.untyped for request in requests))


class NameOrders:
    """The order in which each set of names meets the model, for names that the model itself does not know.

    Suppose that a function takes ``(x, y)`` and rows say ``{"price": 10, "cost": 3}``. The order ``("price",
    "cost")`` is recorded here, and then a row that lists ``cost`` first still gives its price to ``x``.
    """

    def __init__(self, declared: Iterable[Order], logged: set[str] | None = None) -> None:
        self.fitted: Order = ()
        """The columns that the model was fitted on."""
        self.declared = tuple(order for order in declared if order)
        """The orders that come from the model's folder or from ``example``."""
        self.learnt: tuple[Order, ...] = ()
        """The orders that the rows of earlier jobs have shown."""
        self._logged = set() if logged is None else logged

    @property
    def orders(self) -> tuple[Order, ...]:
        return self._given + self.learnt

    @property
    def _given(self) -> tuple[Order, ...]:
        return (self.fitted, *self.declared) if self.fitted else self.declared

    def learn(self, shown: Iterable[Order]) -> None:
        """Records each new set of names in the order that most rows have.

        A set that shares only some names with a declared or a commoner set is taken for a mistake, and is not
        recorded.
        """
        counts = Counter(shown)
        by_set: dict[frozenset[str], list[Order]] = {}
        for order, _ in counts.most_common():
            by_set.setdefault(name_set(order), []).append(order)
        ranked = sorted(by_set.values(), key=lambda orders: -sum(counts[order] for order in orders))
        taken = list(self._given)
        for order, *_ in ranked[:_ORDERS_PER_JOB]:
            if any(overlap(other, order) for other in taken):
                continue
            taken.append(order)
            if settled_positions(order, self.orders) is None:
                self.learnt = (*self.learnt[1 - _ORDERS_KEPT :], order)

    def learn_of_vectors(self, shown: Sequence[Order]) -> None:
        """Like ``learn``, for the names of a vector's values.

        An order counts only if all rows agree on it, and if no declared or fitted order has as many names.
        """
        spellings = {tuple(name.casefold() for name in order) for order in shown}
        orders = Counter(map(name_set, spellings))
        known = set(map(len, self._given))
        self.learn(order for order in shown if len(order) not in known and orders[name_set(order)] == 1)

    def for_job(self, source: InputColumns, types: Sequence[pa.DataType], has_names: bool) -> NameOrders:
        """Records the names of the job's columns. If the user listed them, their order holds only for that job.

        ``has_names`` says that the model takes several inputs, and knows what they are called.
        """
        job = NameOrders(self._given, self._logged) if source.is_list else self
        names, is_vector = source.names(types), source.kind == "features"
        if len(names) > 1 and (is_vector or not are_numbered(names)):
            if source.is_list or not (has_names or is_vector):
                job.learn([names])
            elif not has_names:
                job.learn_of_vectors([names])
        return job

    def declare_learnt(self) -> None:
        """Makes the orders that were learnt so far count as declared."""
        self.declared, self.learnt = self.declared + self.learnt, ()

    def foreign(self, inputs: Sequence[str]) -> tuple[Order, ...]:
        """The orders that hold names other than the model's ``inputs``. Only those are needed to bind rows."""
        in_force = {name_set(order): order for order in reversed(self.orders)}.values()
        return tuple(order for order in reversed(in_force) if len(same_names(order, inputs)) < len(order))

    def describe(self, inputs: Sequence[str]) -> list[str]:
        """Says how the ``foreign`` names meet the model's ``inputs``, for the log and for ``repr(scorer)``."""
        orders = [order for order in self.foreign(inputs) if len(inputs) in (1, len(order))]
        if len(inputs) == 1:
            return [f"columns in the order {show_names(order)}" for order in orders]
        pairs = (zip(order, inputs, strict=True) for order in orders)
        return ["by order: " + ", ".join(f"{name!r:.40} -> {fed}" for name, fed in each) for each in pairs]

    def log_once(self, inputs: Sequence[str]) -> None:
        for line in self.describe(inputs):
            if line not in self._logged and len(self._logged) < _ORDERS_PER_JOB:
                self._logged.add(line)
                _log.info("binding %s", line)
