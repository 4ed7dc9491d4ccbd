"""Outputs under Spark Connect, whose client cannot move files. The rows wait for the gate in Spark's cache."""

from __future__ import annotations

from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from ....core.errors import ConfigError
from ...causes import as_one_text, causes_in
from ...paths import exact_reader
from ...report import Report
from ...results import ResultColumns, report_of
from .committed import CommittedOutput


class ConnectOutput(CommittedOutput):
    _cached: DataFrame | None = None

    def check(self) -> None:
        if self.target.key or self.target.work_folder:
            raise ConfigError(
                "key and work_folder need the output's filesystem, which a Spark Connect client cannot reach; "
                "run the job in a classic session, or without them"
            )
        if self.target.overwrite and self.format not in ("delta", "iceberg"):
            raise ConfigError(
                "overwrite cannot be made safe through Spark Connect; write to a new output, or use Delta"
            )
        if self._is_plain_files:
            if self._holds_files():
                self.target.refuse_existing()
        else:
            super().check()

    def stage(self, scored: DataFrame, results: ResultColumns) -> Report:
        self._cached, self._results = scored.persist(StorageLevel.DISK_ONLY), results
        guarded = self._writer(results).guarded_cells(scored.schema)
        totals = self._cached.agg(*results.totals(), guarded).first().asDict()
        self._staged = results.without_timings(self._cached)
        return report_of(
            totals, causes_in(self._cached, as_one_text(results.error)) if totals["failed"] else ()
        )

    def publish(self) -> None:
        if self._is_plain_files:
            self._writer(self._results).write(self._staged, self.target.path or "")
        else:
            self._commit()

    def discard_unfinished(self) -> None:
        """It leaves none."""

    def close(self) -> None:
        if self._cached is not None:
            self._cached.unpersist()

    @property
    def _is_plain_files(self) -> bool:
        return bool(self.target.path) and self.format != "delta"

    def _holds_files(self) -> bool:
        try:
            exact_reader(self.spark).format("binaryFile").load(self.target.path).inputFiles()
        except AnalysisException:
            return False
        return True

    def _rehearse(self, schema: T.StructType) -> None:
        """There is nowhere to."""
