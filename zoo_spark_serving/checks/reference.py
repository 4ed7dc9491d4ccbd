"""The driver's rows and answers, which travel with a job. A worker must reproduce them before it scores."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from ..core.errors import ModelError, describe
from ..core.tensors import Tensors
from .comparing import Answers
from .probes import shown_row

_LEAST_SIZE = 1e-3
"""Smaller outputs may be nothing but rounding, which differs between machines."""
_ON_A_GPU = 1e-2
_FRESH_SECONDS = 3600


@dataclass(frozen=True)
class Reference:
    cases: tuple[tuple[Tensors, Answers], ...]
    tolerance: float
    compares_labels: bool
    output_type: pa.DataType | None
    environment: Mapping[str, str]
    """The driver's versions of Python and the libraries, and its time zone."""
    fresh_until: float = field(default_factory=lambda: time.time() + _FRESH_SECONDS)
    """A model may read the date or a service. After this time, only a worker with other libraries is compared."""

    def with_cases(self, cases: Sequence[tuple[Tensors, Answers]]) -> Reference:
        return replace(self, cases=tuple(cases), fresh_until=time.time() + _FRESH_SECONDS)

    def reproduce(self, score: Callable[[Tensors], Answers], here: Mapping[str, str], on_gpu: bool) -> None:
        """``here`` is this worker's ``environment``. ``score`` raises what the model does."""
        other = [name for name, value in self.environment.items() if here.get(name, value) != value]
        if not other and time.time() > self.fresh_until:
            return
        for batch, wanted in self.cases:
            if found := self._disagreement(score, batch, wanted, on_gpu):
                causes = ", ".join(
                    f"{name} is {here[name]} here and {self.environment[name]} there" for name in other
                )
                cure = (
                    f"{causes}. Give the workers the driver's, as zoo-spark-serving pack does"
                    if other
                    else "Both have the same libraries, so look for a file, a variable or a service that the model "
                    "reads, or a part of it that does not survive pickling"
                )
                raise ModelError(
                    f"a worker does not give the driver's answers: {found}. {cure}. If its answers are meant to "
                    "differ, pass zs.Model(model, deterministic=False)"
                )

    def _disagreement(
        self, score: Callable[[Tensors], Answers], batch: Tensors, wanted: Answers, on_gpu: bool
    ) -> str | None:
        tolerance, labels = max(self.tolerance, _ON_A_GPU * on_gpu), self.compares_labels and not on_gpu
        try:
            gaps = wanted.gaps(got := score(batch), labels=labels, least=_LEAST_SIZE)
            # A model that is random only now and then may have looked steady on the driver.
            if gaps.max() <= tolerance or got.gaps(score(batch)).max() > tolerance:
                return None
        except ModelError:
            raise
        except Exception as error:
            return f"on rows that the driver has scored, such as {shown_row(batch, 0)}, it raised {describe(error)}"
        row = int(gaps.argmax())
        return f"the row {shown_row(batch, row)} gets {got.shown(row)}, and got {wanted.shown(row)} on the driver"
