"""What all outputs share: the user's options, the work folder, and the steps by which a job writes an output."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from ...core.errors import ConfigError, without_secrets
from ...core.tally import Tally
from ...storage.hadoop import HISTORY_FILE, HadoopLocation
from ...storage.hidden import is_hidden
from ...storage.remote import explained
from ..rows import ResultColumns
from .claim import claimed
from .sources import overlap, partitioned_folders_read, place_of, places_read
from .writer import Writer, exact_reader

_SCRATCH_PREFIX, JOURNAL_PREFIX = "scratch-", "answers-"
INNER_WORK_FOLDER = ".scoring-work"
"""The name of a work folder that must be inside the output, as when the output is a mount point.

It does not include the output's name, since a mount point may have another name in the next run.
"""
PATH_FORMATS = ("parquet", "delta", "jsonl", "csv")


@dataclass(frozen=True)
class Target:
    """Where and how a job is to be written. The fields are the arguments of ``Scorer.run``."""

    path: str | None = None
    table: str | None = None
    format: str | None = None
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    overwrite: bool = False
    guard_formulas: bool = True
    work_folder: str | None = None
    delete_missing: bool = False
    default_format: str = "parquet"
    """The format of a path whose name does not show one."""
    results: ResultColumns = field(default_factory=ResultColumns)

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.table):
            raise ConfigError("give one output: path= (--output) or table= (--output-table)")
        if self.path and self.format not in (None, *PATH_FORMATS):
            raise ConfigError(
                f"the format of a path must be one of {', '.join(PATH_FORMATS)}, got {self.format!r}"
            )
        for name in ("overwrite", "guard_formulas", "delete_missing"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.delete_missing and not self.key:
            raise ConfigError("delete_missing needs key= (--key), which tells what is missing from the input")

    @property
    def removes_rows(self) -> bool:
        """Whether rows that are not in the input leave the output."""
        return self.overwrite or self.delete_missing

    @property
    def name(self) -> str:
        return without_secrets(self.path) if self.path else f"table {self.table}"

    def refuse_existing(self) -> None:
        if not self.overwrite:
            raise ConfigError(
                f"the output {self.name} exists; give overwrite=True (--overwrite) to replace it, "
                "or key= (--key) to add to it"
            )


@dataclass(frozen=True)
class Workspace:
    """The hidden work folder of an output. It holds the claim, the journal, and the record of an unfinished swap."""

    folder: HadoopLocation
    scratch: HadoopLocation
    """The subfolder for the files that only this run needs."""
    is_claimed: Callable[[], bool]

    def confirm_claim(self) -> None:
        if not self.is_claimed():
            raise ConfigError("this run stalled, and another took its output over; nothing was published")

    def materialized(self, rows: DataFrame, name: str) -> DataFrame:
        """Writes the rows to the scratch folder and reads them back, so that Spark computes them only once."""
        rows.write.parquet(path := str(self.scratch / name))
        return exact_reader(rows.sparkSession).schema(rows.schema).parquet(path)

    def remove(self, prefix: str, but: str = "") -> None:
        for name in self.folder.names():
            if name.startswith(prefix) and name != but:
                (self.folder / name).delete()


def work_folder_name(output: str) -> str:
    """The name of the work folder for ``output``. It has only plain characters, since Spark cannot read every path."""
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", output)[:80]
    return f".scoring-{plain}-{hashlib.sha256(output.encode()).hexdigest()[:8]}"


@contextlib.contextmanager
def open_workspace(folder: HadoopLocation, output: str) -> Iterator[Workspace]:
    """Claims the work folder for this run. Afterwards the folder is removed, unless it holds unfinished work."""
    with contextlib.ExitStack() as stack:
        stack.callback(folder.delete_if_empty)
        with explained("write", output):
            is_claimed = stack.enter_context(claimed(folder, output))
        workspace = Workspace(folder, folder / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}", is_claimed)
        workspace.remove(_SCRATCH_PREFIX)  # Runs that were killed have left these.
        try:
            yield workspace
        finally:
            # This must not hide the job's own error. The next run tries again.
            with contextlib.suppress(Exception):
                workspace.scratch.delete()


class Destination(abc.ABC):
    """An output. Every job calls ``check``, then ``check_columns``, then stages its rows, and then ``publish``."""

    format: str | None
    location: HadoopLocation | None = None
    """Where the output's files are, if the driver can reach them."""
    workspace: Workspace
    existing: DataFrame | None = None
    """The rows that a job with a key adds to. ``check_columns`` sets it. They may lack columns that are new."""

    def __init__(self, spark: SparkSession, target: Target) -> None:
        self.spark, self.target, self.results = spark, target, target.results
        self.partition_by = target.partition_by

    @abc.abstractmethod
    def check(self) -> None:
        """Refuses an output that may not be written. It is called before the model is opened."""

    @abc.abstractmethod
    def stored_types(self) -> dict[str, T.DataType]:
        """The types that the output's columns have already, which a job with a key must keep."""

    def check_columns(self, schema: T.StructType) -> None:
        """Refuses columns that the output cannot hold. It is called before any row is scored."""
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
    def stage(self, scored: DataFrame) -> Tally:
        """Runs the scoring, and keeps the rows where no reader sees them. They will be the whole output."""

    @abc.abstractmethod
    def stage_changes(self, rows: DataFrame, failed: int) -> None:
        """A job with a key calls this in place of ``stage``. ``failed`` counts the ``rows`` that have an error.

        Each row will replace the ``existing`` row with its key, or delete that if it has no ``model_version``.
        """

    @abc.abstractmethod
    def publish(self) -> None:
        """Lets readers see what was staged."""

    @abc.abstractmethod
    def has_been_written(self) -> bool:
        """Whether there is an earlier output. A history file without one is left over from another output."""

    def history_file(self) -> HadoopLocation | None:
        """Where the last run's profile is kept. A catalog table's own folder may be protected, so it is not used."""
        if self.location is not None:
            return self.location / HISTORY_FILE
        return self.workspace.folder.beside(f"{self.workspace.folder.name}{HISTORY_FILE}")

    def discard_unfinished(self) -> None:
        """Deletes the journal, which is of no use once a run has published."""
        self.workspace.remove(JOURNAL_PREFIX)

    def places(self) -> list[str]:
        """The paths and table names under which a job could read this output, spelt as in ``sources.py``."""
        return [place_of(self.spark, str(self.location))] if self.location else []

    def check_apart_from_sources_of(self, rows: DataFrame) -> None:
        """Refuses an output that ``rows`` are read from."""
        if self.location is None or self.location.exists():
            # A subquery may read the output in order to leave out the rows that are scored already. That is refused
            # only if the job would then remove those rows from the output.
            self.check_apart_from(places_read(rows, with_subqueries=self.target.removes_rows))
        elif not (is_hidden(self.location.name) or "=" in self.location.name):
            # A new output must not lie inside a partitioned input. Spark cannot read a partitioned folder once that
            # holds a subfolder that is neither hidden nor a partition.
            self.check_apart_from(partitioned_folders_read(rows))

    def check_apart_from(self, read: Iterable[str]) -> None:
        if place := overlap(self.places(), read):
            shown = without_secrets(place).removeprefix("file:").removeprefix("table:/")
            raise ConfigError(f"the output {self.target.name} overlaps {shown}, which the job reads")

    def _file_writer(self, one_file: bool = False) -> Writer:
        delimiter = "\t" if (self.target.path or "").lower().endswith(".tsv") else ","
        guards = self.target.guard_formulas and self.format == "csv" and bool(self.target.path)
        return Writer(self.format or "", self.results, self.partition_by, one_file, delimiter, guards)

    def _follow_partitions(self, stored: Sequence[str]) -> None:
        """An output keeps the partition columns that it has, so the user need not give them again."""
        if self.target.partition_by and self.target.partition_by != tuple(stored):
            raise ConfigError(
                f"the output {self.target.name} is partitioned by {list(stored) or 'nothing'}, "
                f"and partition_by is {list(self.target.partition_by)}"
            )
        self.partition_by = tuple(stored)

    def _gained_columns(self, stored: T.StructType, schema: T.StructType) -> list[T.StructField]:
        """The columns of ``schema`` that must be added to the ``stored`` ones.

        Result columns are never added, since a table without them is not an earlier output.
        """
        names = set(stored.names)
        new = (each for each in schema if each.name not in names and not self.results.is_result(each.name))
        return [T.StructField(each.name, each.dataType) for each in new]

    def _differences(self, stored: Iterable[T.StructField], schema: T.StructType) -> list[str]:
        """Describes each way in which the output's columns differ from this run's, in their names and types."""

        def type_of(column: T.StructField) -> str:
            type = column.dataType.simpleString()
            # Iceberg has no integers of fewer than 32 bits, and gives them back as int.
            return re.sub(r"\b(tiny|small)int\b", "int", type) if self.format == "iceberg" else type

        was, now = ({each.name: type_of(each) for each in columns} for columns in (stored, schema))
        found = [f"it has {name!r} and this run has not" for name in was if name not in now]
        found += [f"it lacks {name!r}" for name in now if name not in was]
        changed = [name for name in now if was.get(name, now[name]) != now[name]]
        return found + [f"its {name!r} is {was[name]} and this run's is {now[name]}" for name in changed]

    def _refuse_differences(self, found: Sequence[str], can_overwrite: bool) -> None:
        if not found:
            return
        advice = "drop it, or write to a new table"
        if can_overwrite:
            advice = "write to a new output, or start afresh with overwrite=True (--overwrite)"
        raise ConfigError(
            f"the output {self.target.name} has other columns: {'; '.join(found[:5])}; {advice}"
        )
