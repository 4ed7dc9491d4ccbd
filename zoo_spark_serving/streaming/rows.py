"""Results as a table, with a row for each message."""

from __future__ import annotations

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ..core.errors import ConfigError
from ..spark.schema import column_named
from .base import Messages, SinkSetup

BATCH_COLUMN = "micro_batch"


class ResultRows:
    """A failed message has its ``error`` and its ``original`` bytes, which make it a dead letter."""

    def __init__(self, setup: SinkSetup) -> None:
        messages, self._checkpoint = setup.messages, setup.checkpoint
        self.origin = {f"source_{name}": value for name, value in messages.origin.items()}
        ours = {"key": messages.key} if "file" not in messages.origin else {}
        ours |= self.origin | {name: F.col(name) for name in ("prediction", "error", "model_version")}
        ours["original"] = F.when(F.col("error").isNotNull(), _original(messages))
        if clashes := [name for name in messages.carried if name.lower() in ours]:
            raise ConfigError(f"the input has a column {clashes[0]!r}, a name that the output table needs")
        carried = {name: column_named(name) for name in messages.carried}
        kept = {name: value for name, value in setup.kept.items() if str(value) != str(carried.get(name))}
        if clashes := [
            name for name in kept if name.lower() in map(str.lower, [*ours, *carried, BATCH_COLUMN])
        ]:
            raise ConfigError(
                f"keep: the output table has a column {clashes[0]!r} of its own; give the field another name, "
                f"as in {{'event_{clashes[0]}': {clashes[0]!r}}}"
            )
        self._columns = kept | carried | ours

    def of(self, scored: DataFrame) -> DataFrame:
        shadow = ["shadow"] if "shadow" in scored.columns and "shadow" not in self._columns else []
        return scored.select(*(value.alias(name) for name, value in self._columns.items()), *shadow)

    def batch_name(self, batch_id: int) -> str:
        """The query's id keeps another checkpoint's batches apart."""
        return f"{self._checkpoint.query_id}_{batch_id:012d}"


def _original(messages: Messages) -> Column:
    itself = (
        column_named(messages.input).cast("binary") if messages.input and messages.holds_requests else None
    )
    known = [column for column in (messages.envelope, itself) if column is not None]
    return F.coalesce(*known) if known else F.lit(None).cast("binary")
