"""How a job went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..errors import ScoringError, describe
from .text.records import PLACE_AND_TEXT

_KINDS_SHOWN = 10
_PARTICULARS = rf"(?s){PLACE_AND_TEXT}|'[^']*'|\d[\d,]*"
"""What differs between two failures of one kind: where it was, quoted values and numbers."""


@dataclass(frozen=True)
class ErrorKind:
    rows: int
    example: str


@dataclass(frozen=True)
class Summary:
    rows: int
    failed: int
    seconds: float
    errors: Sequence[ErrorKind] = ()
    phases: Mapping[str, float] | None = None
    """Seconds, summed over the workers."""

    def totals_line(self) -> str:
        return (
            f"Scored {self.rows - self.failed:,} of {self.rows:,} rows in {self.seconds:.1f} s "
            f"({self.rows / self.seconds:,.0f} rows/s); {self.failed:,} failed"
        )

    def error_lines(self) -> list[str]:
        lines = [f"{kind.rows:>9,}  {describe(ScoringError(kind.example))}" for kind in self.errors]
        others = self.failed - sum(kind.rows for kind in self.errors)
        return lines + [f"{others:>9,}  of other kinds"] * bool(others)

    def __str__(self) -> str:
        split = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in (self.phases or {}).items())
        return "\n".join([self.totals_line(), *self.error_lines(), f"Time in all workers: {split}"])


def count_errors(errors: DataFrame) -> list[ErrorKind]:
    """The commonest kinds in the column ``error``, each with one of its messages."""
    message = F.substring("error", 1, 1000)
    kinds = (
        errors.where(F.col("error").isNotNull())
        .groupBy(F.regexp_replace(message, _PARTICULARS, ""))
        .agg(F.count("*").alias("rows"), F.min(message).alias("example"))
    )
    return [
        ErrorKind(row.rows, row.example)
        for row in kinds.orderBy(F.desc("rows"), "example").head(_KINDS_SHOWN)
    ]
