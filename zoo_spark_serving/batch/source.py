"""The rows that a job scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

from .report import LeftOut

PARSED = "_zs_input"
"""The column that holds a text file's input cells as the model gets them."""

BEFORE_LINE, BEFORE_TEXT = ", line ", "; the text was: "
PLACE_AND_TEXT = rf"{BEFORE_TEXT}.*|(?<=^decode: ).*?{BEFORE_LINE}\d+: "
"""Matches those parts of a bad record's error, as it is written out, that say nothing of its cause."""


@dataclass(frozen=True)
class InputRows:
    rows: DataFrame
    input: Any
    keep: list[str] | None
    """As ``transform`` takes them."""
    problem: str | None = None
    """A column that says why a record could not be read. Such a row's input is null, and this is its error."""
    left_out: tuple[LeftOut, ...] = ()
    count: int | None = None
    """Of ``rows``, where it is known without a pass over them."""

    @property
    def carried(self) -> list[str]:
        """The columns that go through the scoring."""
        return self.rows.columns if self.keep is None else [*self.keep, *filter(None, [self.problem])]
