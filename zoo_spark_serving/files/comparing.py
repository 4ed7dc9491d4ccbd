"""The body of the ``compare`` command, which reads its input as ``score`` would for each of the two models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from ..batch.rows import ResultColumns, join_on_keys
from ..comparing.answers import NUMBER, matched
from ..comparing.job import Contender, compare_rows
from ..core.errors import concerning
from ..planning.planner import Planner
from ..reports.comparison import Comparison
from ..spark.failures import unwrapping_spark_errors
from ..spark.schema import column_named
from ..spark.session import is_connect
from . import InputJob
from .command import TEXT_FORMATS, open_input, paths_read
from .listing import input_format, list_files
from .selection import only_match
from .text import ROW_PLACE, number_column
from .text.records import PLACE_AND_TEXT


def compare_input(
    spark: SparkSession, job: InputJob, labels: str | None, make_planners: Callable[[], Sequence[Planner]]
) -> Comparison:
    """``make_planners`` opens the models. That may take long, so it is called only after the input is found."""
    if not is_connect(spark):
        paths_read(spark, job, None)
    format = (job.input_format or input_format(spark, job.input)) if job.input else "table"
    planners, results = make_planners(), ResultColumns(many=job.many, varying_text=PLACE_AND_TEXT)
    with unwrapping_spark_errors(), contextlib.ExitStack() as stack:
        sources = [
            stack.enter_context(open_input(spark, planner, job, format, format == "csv", with_places=True))
            for planner in planners
        ]
        own = [name for name in sources[0].rows.columns if not name.startswith("_zs_")]
        labels = labels and only_match(labels, own, "--labels")
        if format not in TEXT_FORMATS:
            return compare_rows(planners, sources, labels, results)

        def joined(old: Contender, new: Contender) -> DataFrame:
            """Each model decides how its cells are parsed, so each reads the files. The rows meet by their places."""
            rows = old.score(old.planned.rows)
            rows = join_on_keys(rows, new.score(new.planned.rows), ROW_PLACE, "inner", new.planned.names)
            if labels and format == "csv" and matched(old.form, new.form)[0].kind is NUMBER:
                with concerning("--labels"):
                    listing = list_files(spark, job.input or "")
                    numbers = stack.enter_context(number_column(listing, replace(job, column=[labels])))
                rows = join_on_keys(rows.drop(column_named(labels)), numbers, ROW_PLACE, "left", [labels])
            return rows

        return compare_rows(planners, sources, labels, results, joined)
