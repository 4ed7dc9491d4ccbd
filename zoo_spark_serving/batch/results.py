"""A job's result columns: their names, and the totals that are taken from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ..core.errors import ConfigError
from ..core.tally import PHASES, Cause
from ..spark.schema import column_named
from .report import Report
from .source import PARSED


@dataclass(frozen=True)
class ResultColumns:
    """The first fields are ``transform``'s options."""

    output: str = "prediction"
    many: bool = False
    reply: Any = None
    is_keyed: bool = False

    def name(self, field: str) -> str:
        return field if self.output == "prediction" else f"{self.output}_{field}"

    @property
    def error(self) -> Column:
        return column_named(self.name("error"))

    @property
    def version(self) -> Column:
        return column_named(self.name("model_version"))

    @property
    def input_hash(self) -> str:
        """The name of the column that a job with a key adds."""
        return self.name("input_hash")

    @property
    def options(self) -> dict[str, Any]:
        return {"output": self.output, "many": self.many, "reply": self.reply, "timings": True}

    def is_result(self, column: str) -> bool:
        added = (
            ["error", "model_version", "timings"]
            + ["reply"] * bool(self.reply)
            + ["input_hash"] * self.is_keyed
        )
        return column.lower() in (str(self.output).lower(), *(self.name(field).lower() for field in added))

    def refuse_clashes(self, kept: Sequence[str]) -> None:
        if clashes := list(filter(self.is_result, kept)):
            raise ConfigError(
                f"the input has a column {clashes[0]!r}, and so have the results; name them otherwise "
                "with output= (--output-column), or leave it out with keep= (--keep)"
            )

    def with_problems(self, scored: DataFrame, problem: str | None) -> DataFrame:
        """The scorer saw only a null where a record was unreadable. The column ``problem`` says why."""
        if problem is None:
            return scored
        message = F.replace(self.error["message"], F.lit(f"{PARSED}."))
        own = F.struct(F.lit("decode").alias("stage"), column_named(problem).alias("message"))
        error = F.when(column_named(problem).isNotNull(), own).otherwise(
            self.error.withField("message", message)
        )
        return scored.withColumn(self.name("error"), error).drop(problem)

    def totals(self) -> list[Column]:
        """Aggregates for ``report_of``."""
        timings = column_named(self.name("timings"))
        counts = [F.count(F.lit(1)).alias("rows"), F.count(self.error).alias("failed")]
        return [*counts, *(F.sum(timings[phase]).alias(phase) for phase in PHASES)]

    def without_timings(self, scored: DataFrame) -> DataFrame:
        return scored.drop(self.name("timings"))


def report_of(totals: Mapping[str, Any], errors: tuple[Cause, ...]) -> Report:
    time_split = {phase: totals[phase] or 0.0 for phase in PHASES}
    return Report(
        totals["rows"], totals["failed"], errors=errors, time_split=time_split, guarded=totals["guarded"] or 0
    )
