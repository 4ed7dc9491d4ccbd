"""The plan: all that the driver decides about a job, and that a worker needs to know."""

from __future__ import annotations

import enum
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from ..codecs.base import Codec
from ..core.names import Order
from ..core.tensors import Specs
from ..models.base import ModelInfo, Step, Traits
from ..reading.base import InputColumns
from ..reading.events.fields import Events
from .settings import Settings

ERROR_TYPE = pa.struct([("stage", pa.string()), ("message", pa.string())])
TIMINGS_TYPE = pa.struct([("load", pa.float64()), ("decode", pa.float64()), ("model", pa.float64())])


class Reply(enum.Enum):
    """Ways to answer a request other than in one given format."""

    IN_KIND = enum.auto()
    """In the request's own protocol."""
    PREDICTIONS = enum.auto()
    """A stream's default: ``{"predictions": [...], "model_version": "..."}``."""


@dataclass(frozen=True)
class Steps:
    """The user's code around the model. Like the model, it is broadcast once and not sent with each task."""

    preprocess: Step | None = None
    postprocess: Step | None = None
    codec: Codec | None = None
    reply: Codec | Reply | None = None

    @property
    def answers_requests(self) -> bool:
        """Whether a reply depends on how its request came, and covers all the instances in it."""
        return self.reply not in (None, Reply.PREDICTIONS)


@dataclass(frozen=True)
class Signature:
    """What a row must hold, what it gets back, and what one instance cost in the dry run."""

    inputs: Specs
    prediction: pa.DataType
    min_batch: int = 1
    seconds: float = field(default=0.0, compare=False)
    sizes: tuple[int, int, int] = field(default=(0, 0, 0), compare=False)
    """The bytes of the instance, of the model's input, which differs after ``preprocess``, and of the prediction."""
    max_batch: int | None = None
    """This is 1 for a model whose rows affect each other."""
    wider: Mapping[str, str] = field(default_factory=dict)
    """The dtype to use for a row whose values do not fit an input's dtype, where that dtype was only guessed."""
    rounding: float = field(default=math.inf, compare=False)
    """How far a row's answer moved between batches on the driver. It is infinite where answers cannot be compared."""
    refuses_sparse: bool = False
    """The model may treat the zeros that a sparse vector leaves out as missing, so the user has to choose."""

    @property
    def nbytes(self) -> int:
        """The larger of the model's input and its output."""
        return max(self.sizes[1:])


@dataclass(frozen=True)
class Plan:
    """It holds no model and no code, so it is small enough to travel with every task."""

    signature: Signature
    info: ModelInfo
    settings: Settings
    source: InputColumns
    version: str
    many: bool = False
    replies: bool = False
    timings: bool = False
    name_orders: tuple[Order, ...] = ()
    events: Events | None = None
    doubts_model: bool = False
    """When rows fail, the driver's sample is tried again, since a stream's model has months in which to break."""
    traits: Traits = Traits()  # noqa: RUF009
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the query, so that a worker can keep its ``QueryState`` from one task to the next."""

    @cached_property
    def extras(self) -> list[pa.Field]:
        """The model's extra columns, each with its type for one instance."""

        def typed(part: pa.Field) -> pa.Field:
            return part.with_type(self.signature.prediction) if pa.types.is_null(part.type) else part

        return [
            extra.with_type(pa.struct(list(map(typed, extra.type))))
            if pa.types.is_struct(extra.type)
            else extra
            for extra in self.info.extras
        ]

    @cached_property
    def schema(self) -> pa.Schema:
        """The result columns."""

        def per_row(type: pa.DataType) -> pa.DataType:
            return pa.list_(type) if self.many else type

        fields = [
            ("prediction", per_row(self.signature.prediction)),
            ("error", ERROR_TYPE),
            ("model_version", pa.string()),
        ]
        fields += [("reply", pa.binary())] * self.replies
        fields += [(extra.name, per_row(extra.type)) for extra in self.extras]
        fields += self.events.results if self.events else []
        fields += [("timings", TIMINGS_TYPE)] * self.timings
        return pa.schema(fields)
