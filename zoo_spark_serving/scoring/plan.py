"""The plan: all that the driver decides about a job, and that a worker needs to know."""

from __future__ import annotations

import enum
import math
import numbers
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from ..codecs.base import Codec
from ..core.errors import ConfigError
from ..core.names import Order
from ..core.tally import PHASES
from ..core.tensors import Limits, Specs
from ..engines.choice import ENGINES
from ..models.base import ModelInfo, Step, Traits
from ..models.costly.account import Account
from ..profiles.measuring import Measures
from ..reading.base import InputColumns
from ..reading.events.fields import Events

ERROR_TYPE = pa.struct([("stage", pa.string()), ("message", pa.string())])
TIMINGS_TYPE = pa.struct(
    {**dict.fromkeys(PHASES, pa.float64()), "counts": pa.list_(pa.int64()), "sketches": pa.string()}
)
"""A slice's seconds by phase, and its counts in the order of ``COUNTED``. The counts are null if all are 0.

Only under Spark Connect are there ``sketches``, which are those of a whole task.
"""


CAN_ISOLATE = hasattr(os, "fork")

_CHOICES = {
    "engine": tuple(dict.fromkeys(["torch", *(engine.name for engine in ENGINES), "auto"])),
    "precision": tuple(dict.fromkeys([None, *(each for engine in ENGINES for each in engine.precisions)])),
    "on_error": ("record", "fail"),
}


@dataclass(frozen=True)
class Settings:
    """The options that the user gave the Scorer, checked."""

    batch_size: int | str = "auto"
    device: str = "auto"
    engine: str = "torch"
    precision: str | None = None
    on_error: str = "record"
    max_error_rate: float | None = None
    limits: Limits = field(default_factory=Limits)
    timeout: float | None = None
    isolate: bool | str = "auto"
    tolerance: float | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        size, rate = self.batch_size, self.max_error_rate
        self._require(
            "batch_size", size == "auto" or (type(size) is int and size > 0), "'auto' or at least 1"
        )
        is_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        self._require("device", is_device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
        is_share = rate is None or (isinstance(rate, int | float) and 0 <= rate <= 1)
        self._require("max_error_rate", is_share, "a share from 0 to 1")
        self._require("limits", isinstance(self.limits, Limits), "a zs.Limits")
        self._check_isolation()
        self._check_tolerance()
        able = dict.fromkeys(["torch", *(e.name for e in ENGINES if self.precision in e.precisions), "auto"])
        self._require("engine", self.engine in able, f"{' or '.join(map(repr, able))} for {self.precision}")

    @property
    def fixed_batch_size(self) -> int | None:
        return self.batch_size if isinstance(self.batch_size, int) else None

    @property
    def always_isolates(self) -> bool:
        return self.isolate is True or self.timeout is not None

    @property
    def may_isolate(self) -> bool:
        return self.isolate is not False and CAN_ISOLATE

    def isolates(self, on_gpu: bool, is_retry: bool = False) -> bool:
        return self.always_isolates or (self.may_isolate and (on_gpu or is_retry))

    def _check_isolation(self) -> None:
        seconds = self.timeout
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        is_duration = seconds is None or (is_number and 0 < seconds < math.inf)
        self._require("timeout", is_duration, "a number of seconds above 0, or None")
        is_choice = isinstance(self.isolate, bool) or self.isolate == "auto"
        self._require("isolate", is_choice, "True, False or 'auto'")
        if seconds is not None and self.isolate is False:
            raise ConfigError("timeout needs a supervised process to stop, which isolate=False rules out")
        if self.always_isolates and not CAN_ISOLATE:
            raise ConfigError("timeout and isolate=True need Linux or macOS")

    def _check_tolerance(self) -> None:
        if (share := self.tolerance) is None:
            return
        self._require(
            "tolerance",
            isinstance(share, float) and 0 < share < 1,
            "a share above 0 and below 1, such as 0.05",
        )
        self._require("precision", self.precision is None, "left out, since tolerance chooses one")

    def _require(self, name: str, holds: Any, expected: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {expected}, got {getattr(self, name)!r}")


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
    """Three sizes in bytes: the instance as it is read, the model's input after ``preprocess``, and the prediction."""
    max_batch: int | None = None
    """This is 1 for a model whose rows affect each other."""
    wider: Mapping[str, str] = field(default_factory=dict)
    """The dtype to use for a row whose values do not fit an input's dtype, where that dtype was only guessed."""
    rounding: float = field(default=math.inf, compare=False)
    """How far a row's answer moved between batches on the driver. It is infinite where answers cannot be compared."""
    refuses_sparse: bool = False
    """The model may treat the zeros that a sparse vector leaves out as missing, so the user has to choose."""
    is_repeatable: bool = field(default=False, compare=False)
    """The driver has seen the model answer the same rows alike twice, so equal rows may share an answer."""

    @property
    def nbytes(self) -> int:
        """The larger of the model's input and its output."""
        return max(self.sizes[1:])


@dataclass(frozen=True)
class Plan:
    """What the driver decided for one query. It holds no model and no code, so it can travel with every task."""

    signature: Signature
    info: ModelInfo
    settings: Settings
    source: InputColumns
    version: str
    many: bool = False
    replies: bool = False
    """Whether the results have a ``reply`` column."""
    timings: bool = False
    """Whether the results have a ``timings`` column, which is filled in the first row of each slice."""
    name_orders: tuple[Order, ...] = ()
    events: Events | None = None
    doubts_model: bool = False
    """Whether to score the driver's sample again when rows fail. A stream runs for months, and its model may break."""
    traits: Traits = Traits()  # noqa: RUF009
    account: Account | None = None
    """A costly model has one."""
    has_row_ids: bool = False
    """Whether a column that identifies each row follows the routing keys. Otherwise its place in the task does."""
    measures: Measures | None = None
    """A job that makes a profile has these."""
    only_reads: bool = False
    """The rows are read and measured, but no model is loaded, and every result is null."""
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the query, so that a worker can keep its ``QueryState`` from one task to the next."""

    @property
    def width(self) -> int:
        """How many columns the pipeline reads. Any further ones are only carried along."""
        return len(self.source.columns) + len(self.info.key_columns) + self.has_row_ids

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
