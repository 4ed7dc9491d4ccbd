"""Telling scored rows apart by who scored them."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ..results import ResultColumns

_MEMBER = r"(?s)(?<=^[0-9a-f]{12})/.*"
"""After a digest. Other versions may have slashes of their own."""


@dataclass(frozen=True)
class StoredAnswers:
    results: ResultColumns
    version: str

    @property
    def are_own(self) -> Column:
        is_own = (self.results.version == self.version) | self.results.version.startswith(f"{self.version}/")
        return F.coalesce(is_own, F.lit(False))

    @property
    def are_good(self) -> Column:
        return self.are_own & self.results.error.isNull()

    @property
    def job_version(self) -> Column:
        return F.when(self.are_own, self.version).otherwise(
            F.regexp_replace(self.results.version, _MEMBER, "")
        )

    def signed(self, scored: DataFrame) -> DataFrame:
        """A composed model names the member that answered, which would not show that the model has changed."""
        version = F.when(self.are_own, self.results.version).otherwise(
            F.concat(F.lit(f"{self.version}/"), self.results.version)
        )
        return scored.withColumn(self.results.name("model_version"), version)
