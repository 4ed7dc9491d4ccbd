"""Fitting what a row holds to the signature: names, instances, shapes and dtypes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..codecs.base import Layout
from ..core.errors import DecodeError, InputError, describe
from ..core.names import Order
from ..core.tensors import BYTES, STRING, Limits, SparseTensor, Specs, Tensor, TensorSpec, show_shape
from ..models.base import ModelInfo
from .binder import Binder
from .blocks import Block, Failures
from .casts import cast_tensor

_MOST_EMPTY_INSTANCES = 2**20  # A shape alone can claim any number of them.


@dataclass(frozen=True)
class Fitter:
    """Fits blocks to ``specs``. What does not fit is recorded in ``failures`` and left out."""

    specs: Specs
    limits: Limits
    many: bool
    failures: Failures
    binder: Binder = field(default_factory=Binder)
    wider: Mapping[str, str] = field(default_factory=dict)
    """See ``Signature.wider``."""
    takes_missing: bool = False
    kept_dtypes: tuple[str, ...] = ()
    """See ``ModelInfo.kept_dtypes``."""
    refuses_sparse: bool = False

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
        """``info`` is the model's, unless a step comes before it."""
        info = info or ModelInfo()
        return cls(
            specs, limits, many, Failures(), Binder(orders), takes_missing=info.takes_missing,
            kept_dtypes=info.kept_dtypes, **more,
        )  # fmt: skip

    def fit(
        self,
        block: Block,
        layout: Layout,
        flat_ok: bool = False,
        columns: Order = (),
        has_order: bool = False,
    ) -> Block | None:
        """``flat_ok`` lets a flat vector fill a fixed shape, for columns that cannot carry one.

        ``columns`` names the values of each instance's one vector. ``has_order`` is the binder's ``is_given``.
        """
        try:
            block = self._split_instances(self._named(block, has_order), layout)
            block = self._in_model_order(block, columns, has_order) if columns else block
            shaped = {name: self._shaped(name, t, flat_ok, layout) for name, t in block.tensors.items()}
            block = block.with_tensors(shaped)
            for name in self.specs:
                block = self.cast(block, name, self._dtype_for(name, block.tensors[name]))
        except (InputError, DecodeError) as error:
            self.failures.add_block(block, "input", describe(error))
            return None
        return block if len(block) else None

    def cast(self, block: Block, name: str, dtype: str) -> Block:
        """The block without the instances whose values the cast would change."""
        tensor, refused = cast_tensor(block.tensors[name], dtype, name)
        for position, message in refused.items():
            self.failures.add_instance(block, position, "input", message)
        block = block.with_tensors({**block.tensors, name: tensor})
        return block[np.delete(np.arange(len(block)), list(refused))] if refused else block

    def _named(self, block: Block, has_order: bool) -> Block:
        fed = self.binder.inputs(list(block.tensors), list(self.specs), has_order)
        named = dict(zip(fed, block.tensors.values(), strict=True))
        return block.with_tensors({name: named[name] for name in self.specs})

    def _in_model_order(self, block: Block, columns: Order, has_order: bool) -> Block:
        positions = self.binder.positions(columns, has_order)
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
        if fits(shape, spec.shape):
            return tensor
        wanted = tuple(size for size in spec.shape if size is not None)
        # Zoo sends a scalar with shape [1].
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


def fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(
        want in (None, got) for got, want in zip(shape, expected, strict=True)
    )


def check_dense_size(shape: tuple[int, ...], dtype: str, name: str, limits: Limits) -> None:
    """A few bytes of a sparse row can stand for gigabytes."""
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
    if layout is not Layout.INSTANCES and shape and fits(shape[1:], spec.shape):
        return f"{message}; if axis 0 holds instances, pass many=True"
    return message
