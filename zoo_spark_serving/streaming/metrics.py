"""What is counted for each micro-batch, and its log line."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, Observation
from pyspark.sql import functions as F

log = logging.getLogger(__name__)

NAME = "scoring"
"""The key in a progress report's ``observedMetrics``."""
STAGES = ("decode", "input", "preprocess", "model", "postprocess", "reply", "timeout", "crash")
PHASES = ("load", "decode", "model")
_PATIENCE_SECONDS = 10


def aggregates() -> list[Column]:
    counts = ["count(1) AS rows", *(f"count_if(error.stage = '{s}') AS errors_{s}" for s in STAGES)]
    seconds = [f"coalesce(sum(timings.{phase}), 0D) AS {phase}_seconds" for phase in PHASES]
    return [F.expr(text) for text in (*counts, *seconds)]


def result_of(observation: Observation) -> dict[str, Any]:
    """It comes by Spark's event bus, which drops events when it is full. The stream must not wait for ever."""
    result: dict[str, Any] = {}
    waiter = threading.Thread(target=lambda: result.update(observation.get), daemon=True)
    waiter.start()
    waiter.join(_PATIENCE_SECONDS)
    if waiter.is_alive():
        log.warning("Spark reported no metrics for this batch; its messages were delivered all the same")
    return result


@dataclass(frozen=True)
class BatchReport:
    batch_id: int
    seconds: float
    observed: Mapping[str, Any]
    lag: int | None
    version: str

    @property
    def rows(self) -> int:
        return self.observed.get("rows", 0)

    @property
    def errors(self) -> dict[str, int]:
        return {stage: self.observed.get(f"errors_{stage}", 0) for stage in STAGES}

    @property
    def phases(self) -> dict[str, float]:
        """Seconds, summed over the workers."""
        return {phase: self.observed.get(f"{phase}_seconds", 0.0) for phase in PHASES}

    def __str__(self) -> str:
        fields = {
            "batch": self.batch_id,
            "rows": self.rows,
            "errors": sum(self.errors.values()),
            **{f"errors_{stage}": count for stage, count in self.errors.items() if count},
            "seconds": f"{self.seconds:.3f}",
            **{f"{phase}_seconds": f"{seconds:.3f}" for phase, seconds in self.phases.items()},
            "lag": self.lag,
            "version": self.version,
        }
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
