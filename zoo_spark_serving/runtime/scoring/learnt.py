"""What a worker keeps between the tasks of one query. It holds no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..blocks import Failures
from ..plan import Plan, Steps
from ..reading.binder import Binder
from ..reading.columns import Column
from ..reading.conform import Fitter
from ..reading.events.reader import EventReader
from ..reading.inputs import InputReader, reader_for
from ..reading.tables import TableReader
from .batching import BatchSizer
from .policy import ErrorPolicy


@dataclass
class Learnt:
    sizer: BatchSizer
    policy: ErrorPolicy
    reader: InputReader | TableReader | EventReader
    row_bytes: float
    """What a row has lately taken in results."""
    good_row: Sequence[Column] | None = None
    """One that the job's codec has read."""

    @classmethod
    def start(cls, plan: Plan, steps: Steps, device: str) -> Learnt:
        many = plan.many or steps.answers_requests
        signature, binder = plan.signature, Binder(plan.name_orders)
        takes_missing = plan.info.takes_missing and steps.preprocess is None
        fitter = Fitter(
            signature.inputs, plan.settings.limits, many, Failures(), binder, signature.wider, takes_missing
        )
        reader = (
            EventReader(plan.events, steps.codec, fitter)
            if plan.events
            else reader_for(plan.source, steps.codec, fitter)
        )
        return cls(BatchSizer(plan, device), ErrorPolicy(plan.settings), reader, signature.sizes[2])
