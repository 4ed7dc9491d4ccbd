"""A job's checkpoint folder: reading Spark's own logs in it, and the records that this package adds.

Everything here is a stored format, which later releases must still open.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyspark.sql import SparkSession

from ..batch.outputs.claim import claimed
from ..core.errors import ConfigError
from ..storage.hadoop import HadoopLocation


@dataclass(frozen=True)
class CheckpointRecord:
    """One JSON object that is stored in a folder of the checkpoint.

    Each save makes a file with a higher number, since not every filesystem can replace a file.
    """

    folder: HadoopLocation
    format: int

    def read(self) -> dict[str, Any]:
        """Returns the saved object, or an empty dict if there is none. Its ``format`` may be lower than ours."""
        if (number := _highest_number(self.folder)) < 0:
            return {}
        file = self.folder / str(number)
        record = json.loads(file.read_text())
        if (found := record.get("format")) not in range(1, self.format + 1):
            raise ConfigError(
                f"{file} has format {found!r}; this release reads up to format {self.format}, so upgrade it"
            )
        return record

    def save(self, record: dict[str, Any]) -> None:
        earlier, number = self.folder.names(), _highest_number(self.folder) + 1
        (self.folder / str(number)).create(json.dumps({**record, "format": self.format}).encode())
        for name in earlier:
            (self.folder / name).delete()


class Checkpoint:
    def __init__(self, spark: SparkSession, path: str) -> None:
        self.root = HadoopLocation(spark, path)
        self.versions = self.root / "model-versions"
        self.pins = CheckpointRecord(self.versions / "pins", format=2)
        """Which model versions serve, which one is the fallback, and which were rolled back."""
        self.copies = self.versions / "copies"
        self._job = self.root / "job"
        self.route = CheckpointRecord(self._job / "route", format=1)
        """The class names of the job's source and sink."""
        self.topics = CheckpointRecord(self._job / "topics", format=1)
        self.file_sizes = CheckpointRecord(self._job / "file-sizes", format=1)
        self.redis_group = CheckpointRecord(self._job / "redis-group", format=1)
        self.transactions = CheckpointRecord(self._job / "transactions", format=1)
        """The name under which a Kafka sink writes exactly once, and the first batch that it wrote only in that way."""
        self.source_log = self.root / "sources" / "0"

    @cached_property
    def query_id(self) -> str:
        """Spark writes this id when the query first starts, and keeps it over restarts."""
        return json.loads((self.root / "metadata").read_text())["id"]

    def has_had_a_query(self) -> bool:
        return (self.root / "metadata").exists()

    def is_new(self) -> bool:
        """Whether Spark has yet to plan the first batch."""
        return self.last_planned_batch() < 0

    def last_planned_batch(self) -> int:
        """The id of the last batch that Spark has planned, or -1 for a new job.

        No later batch can have written anything, so only this one can be replayed.
        """
        return _highest_number(self.root / "offsets")

    def last_committed_batch(self) -> int:
        return _highest_number(self.root / "commits")

    def has_interrupted_batch(self) -> bool:
        """Whether Spark will begin by replaying the last planned batch. Ask this before the query starts."""
        return self.last_planned_batch() != self.last_committed_batch()

    def planned_offsets(self) -> Any:
        """Where the last planned batch ends, as the source's own JSON. It is None if there is no such batch."""
        return _offsets_in(self.root / "offsets" / str(self.last_planned_batch()))

    def planned_at_milliseconds(self) -> int:
        """When the last planned batch first began, by the driver's clock."""
        facts = (self.root / "offsets" / str(self.last_planned_batch())).read_text().splitlines()[1]
        return json.loads(facts)["batchTimestampMs"]

    def committed_offsets(self) -> Any:
        return _offsets_in(self.root / "offsets" / str(self.last_committed_batch()))

    def starting_offsets(self) -> Any:
        """Where a Kafka source began. It is None until the source has noted that."""
        return _offsets_in(self.source_log / "0")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Callable[[], bool]]:
        """Keeps other jobs off the checkpoint. Yields a function that says whether the claim still stands."""
        # A job that fails to start leaves no folders behind.
        made_here = [self._job] if self.root.exists() else [self._job, self.root]
        refusal = (
            f"another job is running on the checkpoint {self.root}; stop it first (in a notebook, with "
            "query.stop()), or give this one a checkpoint of its own"
        )
        try:
            with claimed(self._job, str(self.root), refusal) as stands:
                yield stands
        finally:
            for folder in made_here:
                folder.delete_if_empty()


def _highest_number(folder: HadoopLocation) -> int:
    return max((int(name) for name in folder.names() if name.isdigit()), default=-1)


def _offsets_in(file: HadoopLocation) -> Any:
    """Returns the source's offsets from the last line of one of Spark's log files, or None if there are none."""
    # The Kafka source's file starts with a zero byte, so it would be taken for UTF-16.
    line = file.read_text("utf-8").strip().rpartition("\n")[2] if file.exists() else ""
    return json.loads(line[line.index("{") :]) if "{" in line else None
