"""The tensors that a model takes: their specs, a sparse form beside NumPy's arrays, and the limits on their size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np

from .errors import ConfigError, DecodeError

STRING, BYTES = "string", "bytes"


@dataclass(frozen=True)
class Limits:
    """The most that one row may hold. Each limit is checked before any memory is allocated for the row.

    Args:
        max_payload_bytes: The size of a payload, or of a file that a row names, also once it is decompressed.
        max_nesting: The number of a tensor's axes, and the depth of JSON and of Arrow schemas.
        max_elements: The number of values in all the row's tensors. Pixels count, and so do the zeros of a
            sparse tensor that is made dense.
    """

    max_payload_bytes: int = 256 * 2**20
    max_nesting: int = 32
    max_elements: int = 2**28

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise ConfigError(f"Limits.{field.name} must be a positive integer, got {value!r}")

    def check_bytes(self, size: int, what: str = "payload") -> None:
        if size > self.max_payload_bytes:
            raise DecodeError(
                f"{what} has {size:,} bytes, over the limit of {self.max_payload_bytes:,} "
                "(Limits.max_payload_bytes)"
            )

    def check_shape(self, shape: Sequence[int], what: str) -> None:
        if len(shape) > self.max_nesting:
            raise DecodeError(
                f"{what} has {len(shape)} axes, over the limit of {self.max_nesting} (Limits.max_nesting)"
            )
        if any(size < 0 for size in shape):
            raise DecodeError(f"{what} has shape {show_shape(shape)}; sizes cannot be negative")
        # An axis of size 0 counts as 1. A shape such as [10**12, 0] has no values, but its empty lists take memory.
        if math.prod(max(int(size), 1) for size in shape) > self.max_elements:
            raise DecodeError(
                f"{what} has shape {show_shape(shape)}, over the limit of {self.max_elements:,} elements "
                "(Limits.max_elements)"
            )


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The dtype and shape of one model input, for one instance.

    Args:
        dtype: A NumPy or torch dtype or its name, ``"string"`` or ``"bytes"``.
        shape: The sizes, without the batch axis. ``None`` is a free axis.
        sparse: Whether a torch model gets a sparse COO tensor.
    """

    dtype: str
    shape: tuple[int | None, ...]
    sparse: bool

    def __init__(self, dtype: Any, shape: Sequence[int | None] = (), *, sparse: bool = False) -> None:
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "sparse", sparse)

    def __str__(self) -> str:
        return f"{'sparse ' if self.sparse else ''}{self.dtype}{show_shape(self.shape)}"


def _dtype_name(dtype: Any) -> str:
    if dtype is str or (isinstance(dtype, str) and dtype in (STRING, "str")):
        return STRING
    if dtype is bytes or (isinstance(dtype, str) and dtype == BYTES):
        return BYTES
    try:
        resolved = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        resolved = None
    if dtype is None or resolved is None or resolved.kind not in "biuf":
        raise ConfigError(
            f"TensorSpec dtype must be a bool, integer or float type of NumPy, 'string' or 'bytes', got "
            f"{dtype!r}; for a bfloat16 model, declare float32"
        )
    return resolved.name


def _checked_shape(shape: Any) -> tuple[int | None, ...]:
    if not isinstance(shape, tuple | list) or not all(
        size is None or (isinstance(size, int | np.integer) and size >= -1) for size in shape
    ):
        raise ConfigError(f"TensorSpec shape must be a tuple of sizes or None, such as (128,), got {shape!r}")
    return tuple(None if size is None or size == -1 else int(size) for size in shape)


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """A sparse tensor in COO form. ``indices`` is int64 ``[rank, entries]``, and entries at one index add up."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> SparseTensor:
        """Returns the given entries of axis 0, in the given order."""
        wanted = np.arange(len(self))[rows]
        order = np.argsort(self.indices[0], kind="stable")
        starts = np.searchsorted(self.indices[0], wanted, "left", sorter=order)
        counts = np.searchsorted(self.indices[0], wanted, "right", sorter=order) - starts
        picked = order[np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())]
        indices = self.indices[:, picked]
        indices[0] = np.repeat(np.arange(len(wanted)), counts)
        return SparseTensor(indices, self.values[picked], (len(wanted), *self.shape[1:]))

    def copy(self) -> SparseTensor:
        return SparseTensor(self.indices.copy(), self.values.copy(), self.shape)

    def to_dense(self) -> np.ndarray:
        """Returns the dense array. It can be huge, so the caller must call ``Limits.check_shape`` first."""
        dense = np.zeros(self.shape, self.dtype)
        np.add.at(dense, tuple(self.indices), self.values)
        return dense

    @classmethod
    def from_dense(cls, dense: np.ndarray) -> SparseTensor:
        where = np.nonzero(dense)
        return cls(np.array(where, np.int64), dense[where], dense.shape)


Tensor: TypeAlias = np.ndarray | SparseTensor
"""Strings and bytes are arrays of dtype ``object``."""

Tensors: TypeAlias = dict[str, Tensor]
Specs: TypeAlias = Mapping[str, TensorSpec]


def show_shape(shape: Sequence[int | None]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def show_specs(specs: Specs) -> str:
    return ", ".join(f"{name}: {spec}" for name, spec in specs.items())


def dtype_of(tensor: Tensor) -> str:
    """Returns the tensor's dtype as a ``TensorSpec`` names it."""
    if isinstance(tensor, SparseTensor) or tensor.dtype.kind not in "OUST":
        return tensor.dtype.name
    return BYTES if tensor.size and isinstance(tensor.flat[0], bytes) else STRING


def as_batch_of_one(instance: Tensors) -> Tensors:
    return {name: _with_batch_axis(tensor) for name, tensor in instance.items()}


def _with_batch_axis(tensor: Tensor) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return tensor[np.newaxis]
    first = np.zeros((1, len(tensor.values)), np.int64)
    return SparseTensor(np.concatenate([first, tensor.indices]), tensor.values, (1, *tensor.shape))


def concatenate(parts: Sequence[Any]) -> Tensor:
    """Joins arrays, sparse tensors or ``Table``s along axis 0. All parts are of one kind."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if not isinstance(parts[0], SparseTensor):
        return parts[0].joined(parts)
    lengths = [len(part) for part in parts]
    indices = np.concatenate([part.indices for part in parts], axis=1)
    indices[0] += np.repeat(np.cumsum(lengths) - lengths, [len(part.values) for part in parts])
    values = np.concatenate([part.values for part in parts])
    return SparseTensor(indices, values, (sum(lengths), *parts[0].shape[1:]))
