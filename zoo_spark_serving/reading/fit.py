"""The second half of reading: fitting extracted tensors to the model's signature.

A ``Fitter`` matches a row's names to the model's inputs, splits a request into its instances, checks their shapes,
and casts their dtypes. A row that does not fit is recorded as a failure. Nothing is guessed or changed to fit.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..codecs.base import Layout
from ..core.columns.reading import cast_numbers
from ..core.errors import DecodeError, InputError, describe
from ..core.names import (
    Order,
    agree_in_order,
    match_names,
    overlap,
    same_names,
    settled_positions,
    tensor_positions,
)
from ..core.tensors import (
    BYTES,
    STRING,
    Limits,
    SparseTensor,
    Specs,
    Tensor,
    TensorSpec,
    dtype_of,
    show_shape,
)
from ..models.base import ModelInfo
from .base import Block, Failures

_MOST_EMPTY_INSTANCES = 2**20
"""A request with more instances than this must hold a byte for each, since an empty tensor can claim any number."""


Refusals = dict[int, str]
"""For each instance that a cast refused: its position in the batch, and the reason."""


class Extracted(NamedTuple):
    """Tensors as they came out of a column or a payload, with what is known of how they are meant."""

    block: Block
    layout: Layout
    flat_ok: bool = False
    """A flat vector may fill a fixed shape, since the column could not carry one."""
    columns: Order = ()
    """The names of the values in each instance's one vector."""
    has_order: bool = False
    """The user or the protocol vouches for the order of the names."""


@dataclass(frozen=True)
class Fitter:
    """Fits blocks to ``specs``. What does not fit is recorded in ``failures`` and left out."""

    specs: Specs
    limits: Limits
    many: bool
    """A row may hold any number of instances."""
    failures: Failures
    orders: tuple[Order, ...] = ()
    """The name orders that the driver has settled."""
    wider: Mapping[str, str] = field(default_factory=dict)
    """See ``Signature.wider``."""
    takes_missing: bool = False
    kept_dtypes: tuple[str, ...] = ()
    """See ``ModelInfo.kept_dtypes``."""
    refuses_sparse: bool = False
    """See ``Signature.refuses_sparse``."""

    @classmethod
    def of(
        cls,
        specs: Specs,
        limits: Limits,
        many: bool,
        orders: tuple[Order, ...],
        info: ModelInfo | None,
        **more: Any,
    ) -> Fitter:
        """Makes a fitter with no failures yet. ``info`` is None if the rows go to ``preprocess`` before the model."""
        more |= {"takes_missing": info.takes_missing, "kept_dtypes": info.kept_dtypes} if info else {}
        return cls(specs, limits, many, Failures(), orders, **more)

    def fit_all(self, parts: Iterable[Extracted]) -> Iterator[Block]:
        for part in parts:
            if len(part.block) and (block := self.fit(*part)) is not None:
                yield block

    def fit(
        self,
        block: Block,
        layout: Layout,
        flat_ok: bool = False,
        columns: Order = (),
        has_order: bool = False,
    ) -> Block | None:
        """Takes the parts of an ``Extracted``. Gives the instances that fit, or None if there are none."""
        try:
            block = self._split_instances(self._named(block, has_order), layout)
            block = self._in_model_order(block, columns, has_order) if columns else block
            shaped = {name: self._shaped(name, t, flat_ok, layout) for name, t in block.tensors.items()}
            block = block.with_tensors(shaped)
            for name in self.specs:
                block = self._cast(block, name, self._dtype_for(name, block.tensors[name]))
        except (InputError, DecodeError) as error:
            message = describe(error)
            for position in range(len(block)):
                self.failures.add_instance(block, position, "input", message)
            return None
        return block if len(block) else None

    def _cast(self, block: Block, name: str, dtype: str) -> Block:
        """Casts one input, and drops the instances whose values the cast would change."""
        tensor, refused = cast_tensor(block.tensors[name], dtype, name)
        for position, message in refused.items():
            self.failures.add_instance(block, position, "input", message)
        block = block.with_tensors({**block.tensors, name: tensor})
        return block[np.delete(np.arange(len(block)), list(refused))] if refused else block

    def _named(self, block: Block, has_order: bool) -> Block:
        fed = inputs_fed(list(block.tensors), list(self.specs), self.orders, has_order)
        named = dict(zip(fed, block.tensors.values(), strict=True))
        return block.with_tensors({name: named[name] for name in self.specs})

    def _in_model_order(self, block: Block, columns: Order, has_order: bool) -> Block:
        positions = vector_positions(columns, self.orders, has_order)
        if positions == sorted(positions):
            return block
        order = np.argsort(positions)
        return block.with_tensors({name: np.asarray(t)[:, order] for name, t in block.tensors.items()})

    def _dtype_for(self, name: str, tensor: Tensor) -> str:
        dtype = self.specs[name].dtype
        if dtype == "float64" and tensor.dtype.name in self.kept_dtypes:
            return tensor.dtype.name
        return self.wider[name] if name in self.wider and not np.can_cast(tensor.dtype, dtype) else dtype

    def _split_instances(self, block: Block, layout: Layout) -> Block:
        if layout is not Layout.BATCHED and not self._has_spare_axis(block, layout):
            return block
        sizes = {name: tensor.shape[1:2] for name, tensor in block.tensors.items()}
        if len(set(sizes.values())) > 1 or () in sizes.values():
            got = ", ".join(f"{name!r} {show_shape(t.shape[1:])}" for name, t in block.tensors.items())
            raise InputError(f"expected the same number of instances on axis 0 of every input, got {got}")
        (count,) = next(iter(sizes.values()))
        if not self.many and count != 1:
            raise InputError(needs_many(count))
        if count > max(_MOST_EMPTY_INSTANCES, block.nbytes // len(block)):
            raise InputError(f"expected a request that holds its instances, got {count:,} nearly empty ones")
        tensors = {name: _merge_first_axes(tensor) for name, tensor in block.tensors.items()}
        return Block(np.repeat(block.rows, count), np.tile(np.arange(count), len(block)), tensors)

    def _has_spare_axis(self, block: Block, layout: Layout) -> bool:
        """Whether each row has one axis more than the signature, which may be read as several instances."""
        tensors = block.tensors.items()
        if layout is Layout.INSTANCES or any(isinstance(tensor, SparseTensor) for _, tensor in tensors):
            return False
        if any(tensor.ndim != len(self.specs[name].shape) + 2 for name, tensor in tensors):
            return False
        return self.many or (layout is Layout.TENSOR_LIST and all(t.shape[1] == 1 for _, t in tensors))

    def _shaped(self, name: str, tensor: Tensor, flat_ok: bool, layout: Layout) -> Tensor:
        spec, shape = self.specs[name], tensor.shape[1:]
        if self.refuses_sparse and isinstance(tensor, SparseTensor):
            raise InputError(sparse_question(name, spec))
        if not (spec.sparse and isinstance(tensor, SparseTensor)):
            self.limits.check_shape(shape, f"input {name!r}")
            if isinstance(tensor, SparseTensor):
                check_dense_size(shape, spec.dtype, name, self.limits)
        if _fits(shape, spec.shape):
            return tensor
        wanted = tuple(size for size in spec.shape if size is not None)
        # Analytics Zoo's clients send a scalar with shape [1].
        is_scalar = {shape, spec.shape} == {(), (1,)}
        is_flat = flat_ok and wanted == spec.shape and shape == (math.prod(wanted),)
        if is_scalar or is_flat:
            return _reshaped(tensor, wanted)
        raise InputError(f"input {name!r}: {_wrong_shape(shape, spec, layout)}")


def sparse_question(name: str, spec: TensorSpec) -> str:
    declared = f"inputs={{{name!r}: zs.TensorSpec({spec.dtype!r}, {list(spec.shape)}, sparse=True)}}"
    return (
        "XGBoost takes the zeros that a sparse vector leaves out for missing if it was fitted on a sparse matrix, "
        f"and the model does not say whether it was. If so, pass {declared}; if not, the same with sparse=False"
    )


def needs_many(count: int) -> str:
    return f"expected one instance, got a request with {count}; pass many=True to score them all"


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(
        want in (None, got) for got, want in zip(shape, expected, strict=True)
    )


def check_dense_size(shape: tuple[int, ...], dtype: str, name: str, limits: Limits) -> None:
    """Checks a sparse row before it is made dense, since a few of its bytes can stand for gigabytes."""
    itemsize = np.dtype(object if dtype in (STRING, BYTES) else dtype).itemsize
    limits.check_bytes(math.prod(shape) * itemsize, f"sparse input {name!r}, once dense,")


def _merge_first_axes(tensor: Tensor) -> Tensor:
    shape = (tensor.shape[0] * tensor.shape[1], *tensor.shape[2:])
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(shape)
    first = tensor.indices[0] * tensor.shape[1] + tensor.indices[1]
    return SparseTensor(np.vstack([first, tensor.indices[2:]]), tensor.values, shape)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(len(tensor), *shape)
    axes = np.unravel_index(tensor.indices[1], shape) if shape else ()
    return SparseTensor(np.stack([tensor.indices[0], *axes]), tensor.values, (len(tensor), *shape))


def _wrong_shape(shape: tuple[int, ...], spec: TensorSpec, layout: Layout) -> str:
    message = f"expected shape {show_shape(spec.shape)}, got {show_shape(shape)}"
    if layout is Layout.BATCHED:
        return f"{message} per instance (axis 0 of this format is the batch)"
    if layout is not Layout.INSTANCES and shape and _fits(shape[1:], spec.shape):
        return f"{message}; if axis 0 holds instances, pass many=True"
    return message


# Names


def inputs_fed(
    given: Sequence[str], expected: Sequence[str], orders: Sequence[Order], has_order: bool = False
) -> list[str]:
    """The model input that each ``given`` name feeds. Raises where that would be a guess.

    A name that the model lacks is matched by its place in one of the ``orders``, which the driver has settled. Failing
    that it is matched by its own position, but only if the user or the protocol vouches for that (``has_order``).
    """
    fed = match_names(given, expected, orders=orders)
    if len(same_names(given, expected)) < len(given) and tensor_positions(given, orders) is None:
        _check_unknown_names(given, expected, orders, has_order)
    return fed


def vector_positions(columns: Sequence[str], orders: Sequence[Order], has_order: bool = False) -> list[int]:
    """Where each named value belongs in the model's one vector, by the same rules as ``inputs_fed``."""
    positions = settled_positions(columns, orders)
    if positions is None:
        expected = next((each for each in orders if len(each) == len(columns)), ())
        _check_unknown_names(columns, expected, orders, has_order)
    return positions or list(range(len(columns)))


def _check_unknown_names(
    given: Sequence[str], expected: Sequence[str], orders: Sequence[Order], has_order: bool
) -> None:
    for order in orders:
        if overlap(order, given) and not (has_order and agree_in_order(given, order)):
            raise InputError(f"expected the names {show_names(order)}, got {show_names(given)}")
    if not has_order:
        known = (
            f"expected the names {show_names(expected)}, got" if expected else "the model has no order for"
        )
        raise InputError(
            f"{known} {show_names(given)}. To say which is which, give the Scorer an example= that has these "
            "names in the model's order, or pass a list of columns in that order"
        )


def show_names(names: Sequence[str]) -> str:
    shown = ", ".join(reprlib.repr(name) for name in names[:20])
    return f"[{shown}{', ...' * (len(names) > 20)}]"


# Dtypes


def cast_tensor(tensor: Tensor, dtype: str, name: str) -> tuple[Tensor, Refusals]:
    """Casts a batch to ``dtype``, and names the instances whose values the cast has changed."""
    given = dtype_of(tensor)
    if {given, dtype} & {STRING, BYTES}:
        return (tensor, {}) if given == dtype else _cast_text(tensor, given, dtype, name)
    if isinstance(tensor, SparseTensor):
        values, refused = _cast_values(tensor.values, dtype, name, tensor.indices[0])
        cast = SparseTensor(tensor.indices, values, tensor.shape)
        return cast, _overflowing_sums(cast, name) | refused
    return _cast_values(tensor, dtype, name, None)


def _cast_values(
    values: np.ndarray, dtype: str, name: str, owners: np.ndarray | None
) -> tuple[np.ndarray, Refusals]:
    """Casts numbers to ``dtype``, and names the instances whose values the cast has changed.

    ``owners`` says which instance each value of a sparse tensor belongs to. For a dense tensor, axis 0 says so.
    """
    if values.dtype.name == dtype:
        return values, {}
    result, changed = cast_numbers(values, np.dtype(dtype))
    refused: Refusals = {}
    if changed is not None:
        where = np.flatnonzero(changed)
        owners = where // (values.size // len(np.atleast_1d(values))) if owners is None else owners[where]
        for owner, first in zip(*np.unique(owners, return_index=True), strict=True):
            refused[int(owner)] = (
                f"input {name!r}: expected {dtype}, got the {values.dtype.name} value "
                f"{values.flat[where[first]].item()!r}, which would not be cast exactly"
            )
    return result, refused


def _overflowing_sums(tensor: SparseTensor, name: str) -> Refusals:
    """Finds the instances whose entries at one index add up to more than the dtype holds, though each entry fits."""
    dtype, values = tensor.dtype, tensor.values
    if dtype.kind == "b":
        return {}
    low, high = (limit := np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min, limit.max
    finite = np.isfinite(values)
    with np.errstate(over="ignore"):
        if np.abs(values[finite], dtype=np.float64).sum() < float(high):
            return {}
    cells, cell_of = np.unique(tensor.indices[:, finite], axis=1, return_inverse=True)
    sums = np.zeros(cells.shape[1], object)  # Python's integers do not wrap
    np.add.at(sums, cell_of.reshape(-1), values[finite].astype(object))
    fits = (float(low), float(high)) if dtype.kind == "f" else (low, high)
    message = f"input {name!r}: expected {dtype}, got sparse entries at one index that add up to "
    totals = zip(cells[0].tolist(), sums, strict=True)
    return {owner: f"{message}{total}" for owner, total in totals if not fits[0] <= total <= fits[1]}


def _cast_text(tensor: Tensor, given: str, dtype: str, name: str) -> tuple[Tensor, Refusals]:
    if isinstance(tensor, np.ndarray) and not tensor.size:
        return np.empty(tensor.shape, object if dtype in (STRING, BYTES) else dtype), {}
    if isinstance(tensor, SparseTensor) or {given, dtype} != {STRING, BYTES}:
        raise InputError(f"input {name!r}: expected {dtype}, got {given}")
    result, refused = np.empty(tensor.shape, object), {}
    for where, value in np.ndenumerate(tensor):
        try:
            result[where] = value.encode() if dtype == BYTES else value.decode()
        except UnicodeError:
            refused[where[0]] = f"input {name!r}: expected {dtype}, got a value that is not valid UTF-8"
    return result, refused
