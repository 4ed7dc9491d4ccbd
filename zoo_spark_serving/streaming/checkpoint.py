"""What a checkpoint says about its job, and the records that we add to it."""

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
class Ledger:
    """One JSON record. Each new state is a file with a higher number, since not every filesystem can replace one."""

    folder: HadoopLocation
    format: int

    def latest(self) -> dict[str, Any] | None:
        """With its ``format``, which may be an earlier one."""
        if not (numbers := _numbers(self.folder)):
            return None
        file = self.folder / str(max(numbers))
        record = json.loads(file.read_text())
        if (found := record.get("format")) not in range(1, self.format + 1):
            raise ConfigError(
                f"{file} has format {found!r}; this release reads up to format {self.format}, so upgrade it"
            )
        return record

    def save(self, record: dict[str, Any]) -> None:
        earlier, number = self.folder.names(), max(_numbers(self.folder), default=-1) + 1
        (self.folder / str(number)).create(json.dumps({**record, "format": self.format}).encode())
        for name in earlier:
            (self.folder / name).delete()


class Checkpoint:
    def __init__(self, spark: SparkSession, path: str) -> None:
        self.root = HadoopLocation(spark, path)
        self.versions = self.root / "model-versions"
        self.pins = Ledger(self.versions / "pins", format=2)
        self.copies = self.versions / "copies"
        self._job = self.root / "job"
        self.route = Ledger(self._job / "route", format=1)
        self.topics = Ledger(self._job / "topics", format=1)
        self.file_sizes = Ledger(self._job / "file-sizes", format=1)
        self.redis_group = Ledger(self._job / "redis-group", format=1)
        self.source_log = self.root / "sources" / "0"

    @cached_property
    def query_id(self) -> str:
        """Known once the query has started, and the same after every restart."""
        return json.loads((self.root / "metadata").read_text())["id"]

    def has_had_a_query(self) -> bool:
        return (self.root / "metadata").exists()

    def last_planned_batch(self) -> int:
        """-1 for a new job. No later batch can have written anything."""
        return max(_numbers(self.root / "offsets"), default=-1)

    def last_committed_batch(self) -> int:
        return max(_numbers(self.root / "commits"), default=-1)

    def offsets_after(self, batch_id: int) -> Any:
        """As the source wrote them. Batch -1 stands for the start, which a source may not have noted yet."""
        file = self.root / "offsets" / str(batch_id) if batch_id >= 0 else self.source_log / "0"
        line = file.read_text().strip().rpartition("\n")[2] if file.exists() else ""
        return json.loads(line[line.index("{") :]) if "{" in line else None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Callable[[], bool]]:
        """Gives a check that the claim still stands. A job that never started leaves nothing behind."""
        is_new = not self.root.exists()
        refusal = (
            f"another job is running on the checkpoint {self.root}; stop it first (in a notebook, with "
            "query.stop()), or give this one a checkpoint of its own"
        )
        try:
            with claimed(self._job, str(self.root), refusal) as stands:
                yield stands
        finally:
            for folder in [self._job, self.root][: 1 + is_new]:
                folder.delete_if_empty()


def _numbers(folder: HadoopLocation) -> list[int]:
    return [int(name) for name in folder.names() if name.isdigit()]
