"""All that the driver decides and a worker needs to know."""

from __future__ import annotations

import enum
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from ..codecs.base import Codec
from ..core.names import Order
from ..core.tensors import Specs
from ..models.base import ModelInfo, Step, Traits
from ..reading.columns import InputColumns
from ..reading.events.spec import Events
from .settings import Settings

ERROR_TYPE = pa.struct([("stage", pa.string()), ("message", pa.string())])
TIMINGS_TYPE = pa.struct([("load", pa.float64()), ("decode", pa.float64()), ("model", pa.float64())])


def shadow_type(prediction: pa.DataType) -> pa.DataType:
    return pa.struct([("prediction", prediction), ("error", pa.string())])


class Reply(enum.Enum):
    """Ways to answer a request other than in one given format."""

    IN_KIND = enum.auto()
    """In the request's own protocol."""
    PREDICTIONS = enum.auto()
    """A stream's default: ``{"predictions": [...], "model_version": "..."}``."""


@dataclass(frozen=True)
class Steps:
    """The user's code around the model. It travels apart from the model, and as seldom."""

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
    """1 for a model whose rows affect each other."""
    wider: Mapping[str, str] = field(default_factory=dict)
    """For an input whose narrow dtype was only inferred: the dtype for rows that come in a wider one."""
    rounding: float = field(default=math.inf, compare=False)
    """How far a row's answer moved between batches on the driver. It is infinite where answers cannot be compared."""
    refuses_sparse: bool = False
    """A sparse vector has two readings, since the model may take the zeros that it leaves out for missing."""

    @property
    def nbytes(self) -> int:
        """The larger of the model's input and its output."""
        return max(self.sizes[1:])


@dataclass(frozen=True)
class Plan:
    """Small enough to travel with every task."""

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
    """Lets a worker carry what it learnt, such as the batch size, from one task of a query to the next."""

    @property
    def schema(self) -> pa.Schema:
        prediction = self.signature.prediction
        fields = [
            ("prediction", pa.list_(prediction) if self.many else prediction),
            ("error", ERROR_TYPE),
            ("model_version", pa.string()),
        ]
        shadow = pa.list_(shadow_type(prediction)) if self.many else shadow_type(prediction)
        fields += [("reply", pa.binary())] * self.replies + [("shadow", shadow)] * self.info.has_shadow
        fields += self.events.results if self.events else []
        fields += [("timings", TIMINGS_TYPE)] * self.timings
        return pa.schema(fields)
