"""What a source and a sink do. A source's ``open`` and a sink's ``open`` fail early and clearly."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql.streaming import DataStreamWriter

from ..codecs.base import Codec
from ..codecs.formats.zoo.result import ZooResultCodec
from ..runtime.plan import Reply
from .checkpoint import Checkpoint


@dataclass(frozen=True)
class Messages:
    """A source's stream. The expressions are over the columns of ``frame``."""

    frame: DataFrame
    input: str
    """The column to score."""
    key: Column
    """Binary: what the sender knows the answer by."""
    origin: dict[str, Column]
    """Where the message came from, by name. Together these tell one message from every other."""
    headers: Column | None = None
    envelope: Column | None = None
    """Binary: the message as it came, for the rows in which that is not ``input`` itself."""
    carried: tuple[str, ...] = ()
    """Columns, other than the above, that belong in a table of results."""
    holds_requests: bool = True
    """A row is an encoded request with any number of instances, not one instance's tensor."""


class End(ABC):
    """Either end of a stream."""

    chosen_by: ClassVar[str]
    """The job file's key, and so the flag, that asks for this one."""
    needs_kafka_connector: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def from_job(cls, job: Mapping[str, Any]) -> Any:
        """From the settings of the ``stream`` command."""

    def places(self) -> set[tuple[str, str]]:
        """What it reads or writes, as (server, name). A job may not read what it writes."""
        return set()

    def trouble(self, spark: SparkSession) -> str | None:
        """Why no batch has finished for a while, unless there is simply nothing to do."""
        return None


class Source(End):
    default_max_batch: ClassVar[int]
    can_catch_up: ClassVar[bool] = True
    """Whether it can tell where the messages that wait now end."""

    @abstractmethod
    def open(self, spark: SparkSession, max_batch: int) -> Messages: ...

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        """Told of each finished batch with this source's progress. Returns the lag, where it is known."""
        return None


@dataclass(frozen=True)
class Records:
    """How a sink makes its records in the Python worker, in the same pass as the scoring."""

    columns: list[Column]
    """What ``make`` needs of each message."""
    make: Callable[[pa.Array, list[pa.Array], dict[str, pa.Array]], dict[str, pa.Array]]
    """From the scored column, those columns and the results by name. It is pickled to the workers."""
    schema: pa.Schema
    """Of what ``make`` gives. It includes ``error``, which the metrics count."""


class Output(ABC):
    """An opened sink. It is given the messages' columns with the results added, or else its own ``records``."""

    reply: Codec | Reply | str | None = None
    """The format of the column ``reply``. With None there is no such column."""
    records: Records | None = None

    @abstractmethod
    def stream(self, scored: DataFrame) -> DataStreamWriter: ...

    @abstractmethod
    def write_batch(self, scored: DataFrame, batch_id: int) -> None: ...


@dataclass(frozen=True)
class SinkSetup:
    """What a sink is opened with."""

    spark: SparkSession
    messages: Messages
    checkpoint: Checkpoint
    by_batch: bool
    """``write_batch`` will be used, not ``stream``."""


class Sink(End):
    @abstractmethod
    def open(self, setup: SinkSetup) -> Output: ...


def reply_format(reply: Any) -> Codec | Reply | str:
    """From a sink's ``reply`` argument to ``Output.reply``."""
    if isinstance(reply, str) and reply.startswith("topN("):
        return ZooResultCodec(reply)
    return Reply.PREDICTIONS if reply is None else reply
