"""A job without a key: every row is scored, and the output appears whole or not at all."""

from __future__ import annotations

import dataclasses
import warnings

from pyspark.sql import DataFrame

from ..core.errors import ConfigError
from ..planning.planner import Planner
from ..scoring.observers import Observer
from ..spark.transform import IdleCoresWarning, transform
from .gate import failure_budget
from .outputs.base import Destination
from .report import Report
from .results import ResultColumns
from .source import InputRows


class WholeJob:
    def __init__(
        self, planner: Planner, source: InputRows, results: ResultColumns, output: Destination
    ) -> None:
        self._planner, self._source, self._results, self._output = planner, source, results, output

    def score(self) -> Report:
        source, limit = self._source, self._planner.setup.settings.max_error_rate
        # Only the size of the job tells a hopeless one from a bad stretch.
        count = source.rows.count() if limit and source.count is None else source.count
        with failure_budget(source.rows.sparkSession, limit, count or 0) as observer:
            scored = self._results.with_problems(self._scored(observer), source.problem)
            version = self._planner.version()
            self._output.check_columns(self._results.without_timings(scored).schema, self._results)
            report = self._output.stage(scored, self._results)
        if not report.rows:
            raise ConfigError("the input has no rows")
        return dataclasses.replace(report, model_version=version)

    def judged(self, report: Report) -> list[tuple[int, int]]:
        """The rows that the gate counts, and the failed ones among them."""
        return [(report.rows, report.failed)]

    def publish(self, report: Report) -> Report:
        self._output.publish()
        return dataclasses.replace(report, versions={report.model_version or "": report.rows})

    def _scored(self, observer: Observer) -> DataFrame:
        source = self._source
        options = {
            "keep": None if source.keep is None else source.carried,
            "observer": observer,
            **self._results.options,
        }
        with warnings.catch_warnings():
            if source.problem:  # Text files have been spread over as many cores as they are worth.
                warnings.simplefilter("ignore", IdleCoresWarning)
            return transform(self._planner, source.rows, source.input, **options)
