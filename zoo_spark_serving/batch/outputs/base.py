"""What a job needs of every kind of output."""

from __future__ import annotations

import abc
import re
from collections.abc import Iterable, Sequence

from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import types as T

from ...core.errors import ConfigError
from ...storage.hadoop import HadoopLocation
from ...storage.remote import without_secrets
from ..causes import causes_in
from ..report import Report
from ..results import ResultColumns, report_of
from .sources import overlap, partitioned_folders_read, place_of, places_read
from .target import Target
from .workspace import ANSWERS, Workspace
from .writer import Writer


class Destination(abc.ABC):
    """A job without a key calls ``stage`` and ``publish``. One with a key calls ``existing`` and ``merge``."""

    format: str | None
    location: HadoopLocation | None = None
    """Where its files are, if we reach them ourselves."""
    partition_by: tuple[str, ...]
    workspace: Workspace

    def __init__(self, spark: SparkSession, target: Target) -> None:
        self.spark, self.target, self.partition_by = spark, target, target.partition_by

    @abc.abstractmethod
    def check(self) -> None:
        """Before the model is opened: that the output may be written at all."""

    def check_columns(self, schema: T.StructType, results: ResultColumns) -> None:
        """Before any row is scored: that it can hold these."""
        for name in self.partition_by:
            type = schema[name].dataType if name in schema.names else None
            if isinstance(type, T.TimestampType):
                raise ConfigError(
                    f"partition_by: {name!r} is a timestamp, and a folder's name has no time zone; "
                    "add a column with its date, and partition by that"
                )
            if not isinstance(type, T.AtomicType) or isinstance(type, T.BinaryType):
                found = f"is {type.simpleString()}" if type else "is not in the output"
                raise ConfigError(
                    f"partition_by takes numbers, strings, dates and the like; {name!r} {found}"
                )

    @abc.abstractmethod
    def stage(self, scored: DataFrame, results: ResultColumns) -> Report:
        """Scores the rows, and keeps them where no reader of the output sees them."""

    @abc.abstractmethod
    def publish(self) -> None:
        """The staged rows become the whole output."""

    @abc.abstractmethod
    def stored_types(self) -> dict[str, T.DataType]:
        """The types that the columns of a job with a key must keep."""

    @abc.abstractmethod
    def existing(self, schema: T.StructType, results: ResultColumns) -> DataFrame | None:
        """The rows that a job with a key adds to. They may lack columns that the ``schema`` has gained."""

    @abc.abstractmethod
    def merge(self, rows: DataFrame, results: ResultColumns, failed: int) -> None:
        """``rows``, of which ``failed`` have an error, replace the ``existing`` ones of their keys.

        A row without a ``model_version`` deletes its key.
        """

    def _writer(self, results: ResultColumns, one_file: bool = False) -> Writer:
        """For plain files in the output's format."""
        delimiter = "\t" if (self.target.path or "").lower().endswith(".tsv") else ","
        guards = self.target.guard_formulas and self.format == "csv" and bool(self.target.path)
        return Writer(self.format or "", results, self.partition_by, one_file, delimiter, guards)

    def discard_unfinished(self) -> None:
        """Once a run has published, the answers that earlier ones left are of no use."""
        self.workspace.remove(ANSWERS)

    def places(self) -> list[str]:
        """What tells this output from any other."""
        return [place_of(self.spark, str(self.location))] if self.location else []

    def check_apart_from_sources_of(self, rows: DataFrame) -> None:
        """A subquery may look at the output to choose new rows, unless the rows that it passes over would go."""
        if self.location is None or self.location.exists():
            self.check_apart_from(places_read(rows, with_subqueries=self.target.removes_rows))
        elif not re.match(r"[._]|.*=", self.location.name):
            self.check_apart_from(partitioned_folders_read(rows))

    def check_apart_from(self, read: Iterable[str]) -> None:
        """Refuses an output that would touch one of these places."""
        if place := overlap(self.places(), read):
            shown = without_secrets(place).removeprefix("file:").removeprefix("table:/")
            raise ConfigError(f"the output {self.target.name} overlaps {shown}, which the job reads")


def check_all_arrived(found: int, written: int, path: str) -> None:
    if found != written:
        raise ConfigError(
            f"the executors wrote {written:,} rows to {without_secrets(path)}, and {found:,} can be read there; "
            "give a work_folder (--work-folder) that the driver and every executor share"
        )


def write_and_count(
    scored: DataFrame, results: ResultColumns, writer: Writer, path: str, keys: Sequence[str] = ()
) -> Report:
    """Rows are counted on their way to the files, so that none is scored twice.

    The last stage of a write counts each partition once, however often its task is tried.
    """
    totals = *results.totals(), writer.guarded_cells(scored.schema)
    rows = results.without_timings(scored.observe(observation := Observation(), *totals))
    writer.write(rows, path)
    counted = observation.get
    return report_of(counted, causes_in(*writer.errors_at(rows, path), keys) if counted["failed"] else ())
