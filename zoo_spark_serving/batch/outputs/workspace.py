"""The hidden folder in which runs on one output keep their unfinished work. It is gone once there is none."""

from __future__ import annotations

import contextlib
import hashlib
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pyspark.sql import DataFrame

from ...core.errors import ConfigError
from ...storage.hadoop import HadoopLocation
from ...storage.remote import explained
from ..paths import exact_reader
from .claim import claimed

_SCRATCH, ANSWERS = "scratch-", "answers-"
INSIDE = ".scoring-work"
"""The folder's name where it has to be within the output, which may be mounted under any name."""


@dataclass(frozen=True)
class Workspace:
    folder: HadoopLocation
    scratch: HadoopLocation
    """This run's own, and of no use to a later one."""
    is_claimed: Callable[[], bool]

    def confirm_claim(self) -> None:
        if not self.is_claimed():
            raise ConfigError("this run stalled, and another took its output over; nothing was published")

    def stored(self, rows: DataFrame, name: str) -> DataFrame:
        """The rows from files of this run's own, so that they are computed once."""
        rows.write.parquet(path := str(self.scratch / name))
        return exact_reader(rows.sparkSession).schema(rows.schema).parquet(path)

    def remove(self, prefix: str, but: str = "") -> None:
        for name in self.folder.names():
            if name.startswith(prefix) and name != but:
                (self.folder / name).delete()


def folder_name_for(output: str) -> str:
    """Spark cannot read back every name, so the output's is cut down to plain characters."""
    return f".scoring-{re.sub(r'[^A-Za-z0-9._-]', '_', output)[:80]}-{hashlib.sha256(output.encode()).hexdigest()[:8]}"


@contextlib.contextmanager
def open_workspace(folder: HadoopLocation, output: str) -> Iterator[Workspace]:
    with contextlib.ExitStack() as stack:
        stack.callback(folder.delete_if_empty)
        with explained("write", output):
            is_claimed = stack.enter_context(claimed(folder, output))
        workspace = Workspace(folder, folder / f"{_SCRATCH}{uuid.uuid4().hex}", is_claimed)
        workspace.remove(_SCRATCH)  # of runs that were killed
        try:
            yield workspace
        finally:
            with contextlib.suppress(Exception):
                workspace.scratch.delete()
