"""What a checkpoint says about its job, and the record of model versions that we add to it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import cached_property

from pyspark.sql import SparkSession

from ..errors import ConfigError
from ..storage.hadoop import HadoopLocation

FOLDER = "model-versions"
FORMAT = 1


@dataclass(frozen=True)
class Pin:
    """The version that scores every batch from ``first_batch`` on."""

    first_batch: int
    entry: str
    """Its name in the folder of versions."""
    copy: str
    """The folder, under ``copies``, that holds the version as it was when checked."""
    fingerprint: str


class Checkpoint:
    def __init__(self, spark: SparkSession, path: str) -> None:
        self.root = HadoopLocation(spark, path)
        self.versions = self.root / FOLDER
        self.pins = self.versions / "pins"
        self.copies = self.versions / "copies"

    @cached_property
    def query_id(self) -> str:
        """Known once the query has started, and the same after every restart."""
        return json.loads((self.root / "metadata").read_text())["id"]

    def last_planned_batch(self) -> int:
        """-1 for a new job. No later batch can have written anything."""
        return max(_numbers(self.root / "offsets"), default=-1)

    def pin(self) -> Pin | None:
        if not (batches := _numbers(self.pins)):
            return None
        file = self.pins / str(max(batches))
        record = json.loads(file.read_text())
        if (found := record.pop("format", None)) != FORMAT:
            raise ConfigError(
                f"{file} has format {found!r}; this release reads format {FORMAT}, so upgrade it"
            )
        return Pin(**record)

    def save_pin(self, pin: Pin) -> None:
        """Spark replays at most the latest batch, so earlier pins are of no more use."""
        earlier = [name for name in self.pins.names() if name != str(pin.first_batch)]
        (self.pins / str(pin.first_batch)).create(json.dumps({"format": FORMAT, **asdict(pin)}).encode())
        for name in earlier:
            (self.pins / name).delete()


def _numbers(folder: HadoopLocation) -> list[int]:
    return [int(name) for name in folder.names() if name.isdigit()]
