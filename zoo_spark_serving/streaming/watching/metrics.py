"""A micro-batch's figures, and its log line."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.tally import PHASES, STAGES, Tally


@dataclass(frozen=True)
class BatchReport:
    batch_id: int
    seconds: float
    tally: Tally
    version: str
    lag: int | None
    absent: dict[str, int]
    """How many events lacked each field."""
    left_out: int
    """By ``prepare``."""
    lost: int

    @property
    def errors(self) -> dict[str, int]:
        return {stage: self.tally.by_stage[stage] for stage in STAGES}

    @property
    def phases(self) -> dict[str, float]:
        """Seconds, summed over the workers."""
        return {phase: self.tally.counts[f"{phase}_seconds"] for phase in PHASES}

    def __str__(self) -> str:
        rare = {f"errors_{stage}": count for stage, count in self.errors.items()}
        rare |= {"not_finite": self.tally.counts["not_finite"], "left_out": self.left_out, "lost": self.lost}
        fields = {
            "batch": self.batch_id,
            "rows": self.tally.rows,
            "errors": self.tally.failed,
            **{name: count for name, count in rare.items() if count},
            "seconds": f"{self.seconds:.3f}",
            **{f"{phase}_seconds": f"{seconds:.3f}" for phase, seconds in self.phases.items()},
            "lag": self.lag,
            "version": self.version,
        }
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
