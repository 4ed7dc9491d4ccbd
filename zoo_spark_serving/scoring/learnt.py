"""What a worker keeps between the tasks of one query. It holds no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..reading.columns import Column
from ..reading.conform import Fitter
from ..reading.events.reader import EventReader
from ..reading.inputs import InputReader, reader_for
from ..reading.tables import TableReader
from .audit import Audit
from .batching import BatchSizer
from .plan import Plan, Steps
from .policy import ErrorPolicy


@dataclass
class Learnt:
    sizer: BatchSizer
    policy: ErrorPolicy
    reader: InputReader | TableReader | EventReader
    audit: Audit
    row_bytes: float
    """What a row has lately taken in results."""
    good_row: Sequence[Column] | None = None
    """One that the job's codec has read."""

    @classmethod
    def start(cls, plan: Plan, steps: Steps, device: str) -> Learnt:
        many = plan.many or steps.answers_requests
        signature, info = plan.signature, None if steps.preprocess else plan.info
        fitter = Fitter.of(
            signature.inputs, plan.settings.limits, many, plan.name_orders, info, wider=signature.wider,
            refuses_sparse=signature.refuses_sparse,
        )  # fmt: skip
        reader = (
            EventReader(plan.events, steps.codec, fitter)
            if plan.events
            else reader_for(plan.source, steps.codec, fitter)
        )
        return cls(
            BatchSizer(plan, device), ErrorPolicy(plan.settings), reader, Audit(plan), signature.sizes[2]
        )
