"""The interface of a codec, which reads and writes one wire format. Users' own codecs implement it too.

A codec reads one row's payload into a ``Request``. The request holds instances, each of which is one set of model
inputs without a batch axis. After scoring, the codec writes the row's reply from an ``Answer``.
"""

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
    """Each entry of ``Request.instances`` is one instance: Zoo, TF Serving rows, an image, a text."""
    BATCHED = enum.auto()
    """There is one entry, with the instances along axis 0: Seldon data, KServe, TF Serving columns."""
    BARE = enum.auto()
    """There is one entry, which is one instance: json, raw. ``many=True`` splits it along an extra first axis."""
    TENSOR_LIST = enum.auto()
    """Like ``BARE``, but senders often add a batch axis of size 1: arrow, NDList, npy, npz, safetensors."""


class Cells(enum.Enum):
    """Which values a request may hold. That depends on what the model takes."""

    TENSORS = enum.auto()
    """Each tensor holds only numbers or only strings, and no null."""
    NULL_IS_NAN = enum.auto()
    """Like ``TENSORS``, but a null among numbers becomes NaN. This is for a model that takes missing values."""
    AS_THEY_ARE = enum.auto()
    """Values stay Python objects of any type, None included. This is for a model that takes a table."""


@dataclass(frozen=True)
class DecodeOptions:
    """What a codec is told about the job and the model."""

    limits: Limits = field(default_factory=Limits)
    inputs: Specs | None = None
    """The model's inputs, if known. They say what a payload does not, such as whether a string is an image."""
    name_orders: tuple[Order, ...] = ()
    """Lists of other names that a request may use for the model's inputs. Each list is in the order of the inputs."""
    most_instances: int | None = None
    """A codec need read only this many of a request's instances. It counts the rest in ``Request.left_out``."""
    cells: Cells = Cells.TENSORS


@dataclass
class Request:
    """What one payload holds. Unnamed tensors are called "0", "1", ..."""

    instances: list[Tensors]
    layout: Layout = Layout.INSTANCES
    untyped: bool = False
    """The numbers came as JSON without a declared type, so their dtype only tells ``3`` from ``3.0``."""
    context: Any = None
    """Whatever the codec's ``reply`` needs from the request, such as its id. Holds no tensors."""
    columns: Order = ()
    """Where each instance is one vector, the names that the request gives to the vector's values."""
    left_out: int = 0
    """How many instances were not read, because of ``DecodeOptions.most_instances``."""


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
    """Whether a request's tensors may go to the inputs by position. That is the default for a user's own codec."""
    return codec is not None and bool(getattr(codec, "gives_order", not is_built_in(codec)))
