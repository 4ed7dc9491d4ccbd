"""The codec protocol: what a wire format reads a payload into, and answers from."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..core.names import Order
from ..core.tensors import Limits, Specs, Tensors


class Layout(enum.Enum):
    """Where a request keeps its instances."""

    INSTANCES = enum.auto()
    """One entry of ``Request.instances`` each: Zoo, TF Serving rows, an image, a text."""
    BATCHED = enum.auto()
    """One entry, with the instances along axis 0: Seldon data, KServe, TF Serving columns."""
    BARE = enum.auto()
    """One entry, one instance; ``many=True`` splits an axis that the signature lacks: json, arrow, raw."""
    TENSOR_LIST = enum.auto()
    """Like ``BARE``, but senders often add a batch axis of size 1: NDList, npy, npz, safetensors."""


class Cells(enum.Enum):
    """What JSON's values become."""

    TENSORS = enum.auto()
    """Numbers or strings, never mixed and never null."""
    NULL_IS_NAN = enum.auto()
    """The same, for a model that takes missing values."""
    AS_THEY_ARE = enum.auto()
    """Arrays of Python objects, None included, for a model that takes a table."""


@dataclass(frozen=True)
class DecodeOptions:
    limits: Limits = field(default_factory=Limits)
    inputs: Specs | None = None
    """The signature, where known. It settles what the wire leaves open: text or image, raw's dtype."""
    name_orders: tuple[Order, ...] = ()
    """Which input each tensor will meet, for names that the signature lacks."""
    most_instances: int | None = None
    """A codec may leave a request's instances past this many unread, and count them in ``left_out``."""
    cells: Cells = Cells.TENSORS


@dataclass
class Request:
    """What one payload holds. Unnamed tensors are called "0", "1", ..."""

    instances: list[Tensors]
    layout: Layout = Layout.INSTANCES
    untyped: bool = False
    """The numbers were JSON without a declared type, so int64 or float64 is only how they were spelt."""
    context: Any = None
    """Whatever the codec's ``reply`` needs from the request, such as its id. Holds no tensors."""
    columns: Order = ()
    """The names of the values in each instance's one vector, where the request has them."""
    left_out: int = 0


@dataclass(frozen=True)
class Answer:
    """The outcome for one request: ``outputs`` or ``error``."""

    outputs: list[dict[str, np.ndarray]] | None
    """One entry per instance, without a batch axis. Unnamed outputs are called "0", "1", ...

    Only the built-in formats get outputs with nulls, as masked arrays.
    """
    error: str | None
    model_version: str
    context: Any = None
    """``Request.context``, or None where the request could not be read or came in another format."""


@runtime_checkable
class Codec(Protocol):
    """One wire format. Codecs hold no state and are pickled to the workers."""

    name: str

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        """Read a payload (a string column's value comes as UTF-8), or raise ``DecodeError``."""

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes | str:
        """Write a request that ``decode`` reads back as these tensors."""

    def reply(self, answer: Answer) -> bytes:
        """Write the answer, or the error, as this protocol's clients expect it."""


def is_built_in(codec: Codec) -> bool:
    return type(codec).__module__.startswith(f"{__package__}.")


def gives_order(codec: Codec | None) -> bool:
    """Whether a request's tensors are meant in their order, whatever their names. A user's own codec says so by it."""
    return codec is not None and bool(getattr(codec, "gives_order", not is_built_in(codec)))
