"""The output appears whole or not at all, and replaces nothing but an earlier output."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pyspark.sql import SparkSession

from ..errors import ConfigError
from ..spark.shipping import is_connect
from ..storage.base import hidden_beside, publish
from ..storage.hadoop import HadoopLocation
from .formats import format_by_name

_OUR_FILES = ("part-", "_SUCCESS", "DS_Store")


class StagedOutput:
    """Rows are written to ``staging``, beside the output, on whatever filesystem Spark reaches."""

    def __init__(self, spark: SparkSession, output: str, overwrite: bool) -> None:
        self._spark, self._name, self._overwrite = spark, output, overwrite
        if output.endswith((".gz", ".bz2")):
            raise ConfigError(f"the output is not compressed, so it cannot be called {output}; use Parquet")
        self._final = HadoopLocation(spark, output).resolved()
        if not self._final.name:
            raise ConfigError(f"the output must be a file or folder under {output}, not the root itself")
        self.scratch = hidden_beside(self._final.beside("scoring"))  # Spark cannot read back every name.
        self.staging = str(self.scratch / "rows")

    def is_one_file(self, format: str) -> bool:
        return format != "parquet" and format_by_name(self._name) is not None and not self._name.endswith("/")

    def check(self, input: str, *others: str) -> None:
        """Refuse, before any scoring, an output that would touch what the job reads."""
        if not (matches := HadoopLocation(self._spark, input).resolved().matches()):
            raise ConfigError(f"the input {input} does not exist")
        for used in (*matches, *(HadoopLocation(self._spark, other) for other in others)):
            source, output = (f"{str(each.resolved()).rstrip('/')}/" for each in (used, self._final))
            if source.startswith(output) or output.startswith(source):
                raise ConfigError(
                    f"the output {self._name} overlaps {used.path.toUri().getPath()}, which the job reads"
                )
        if self._final.exists():
            self._check_replaceable(self._final)

    def publish(self, header: bytes | None) -> None:
        """With a header, even an empty one, the parts become one file."""
        result = rows = self.scratch / "rows"
        if header is not None:
            parts = [name for name in rows.names() if name.startswith("part-")]
            parts.sort(key=lambda name: (int(name.split("-")[1]), name))
            (result := self.scratch / "joined").create(header, followed_by=(rows / name for name in parts))
        publish(result, self._final, self._check_replaceable)
        # Hadoop would hold the new file against the old one's checksum.
        self._final.beside(f".{self._final.name}.crc").delete()

    def _check_replaceable(self, old: HadoopLocation) -> None:
        if not self._overwrite:
            raise ConfigError(f"the output {self._name} exists; give --overwrite to replace it")
        for name in old.names() if old.is_folder() else ():
            if not name.lstrip(".").startswith(_OUR_FILES):
                raise ConfigError(
                    f"the folder {self._name} holds {name!r}, so it is not an earlier output and "
                    "--overwrite leaves it alone; choose a new folder"
                )


class DirectOutput:
    """A Spark Connect client cannot move files, so it writes a new folder directly."""

    def __init__(self, output: str, overwrite: bool) -> None:
        if overwrite:
            raise ConfigError("--overwrite cannot be made safe through Spark Connect; write to a new folder")
        self.staging = output

    def check(self, input: str, *others: str) -> None:
        """The server refuses an output that exists."""

    def is_one_file(self, format: str) -> bool:
        return False

    def publish(self, header: bytes | None) -> None:
        """It is in place already."""


@contextlib.contextmanager
def open_output(spark: SparkSession, output: str, overwrite: bool) -> Iterator[StagedOutput | DirectOutput]:
    if is_connect(spark):
        yield DirectOutput(output, overwrite)
        return
    target = StagedOutput(spark, output, overwrite)
    try:
        yield target
    finally:
        with contextlib.suppress(Exception):
            target.scratch.delete()
