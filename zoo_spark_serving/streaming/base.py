"""What a source and a sink do. A source's ``open`` and a sink's ``open`` fail early and clearly."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

from ..codecs.base import Codec
from ..codecs.formats.zoo_result import ZooResultCodec
from ..reading.events.registry import Registry
from ..scoring.plan import Reply
from .checkpoint import Checkpoint

FOR_ZOO_CLIENTS = ZooResultCodec("client")
"""What ``reply="zoo-result"`` means in a sink, since Zoo's own clients read a queue's results."""


@dataclass(frozen=True)
class Messages:
    """A source's stream. The expressions are over the columns of ``frame``."""

    frame: DataFrame
    input: str | None
    """The column that holds the message. None where the model's inputs are columns of their own."""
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
    """``input`` is an event or an encoded request, not one instance's tensor."""
    named: tuple[str, ...] = ()
    """The columns that ``fields`` and ``keep`` may name. Any other name is looked for in the event."""
    registry: Registry | None = None

    def key_or_place(self) -> Column:
        return F.coalesce(self.key, F.concat_ws("/", *self.origin.values()).cast("binary"))


class End(ABC):
    """Either end of a stream."""

    chosen_by: ClassVar[str]
    """For those that the command offers: the job file's key, and so the flag, that asks for this one."""
    needs_kafka_connector: ClassVar[bool] = False

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> Any:
        """From the settings of the ``stream`` command."""
        raise NotImplementedError

    def trouble(self, spark: SparkSession) -> str | None:
        """Why no batch has finished for a while, unless there is simply nothing to do."""
        return None


class Tracker:
    """Follows one query's way through its source. Its methods are called from several threads."""

    lost = 0
    """Messages that the source dropped before they were scored."""

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        """Told of each finished batch with this source's progress. Returns the lag, where it is known."""
        return None

    def lag(self) -> int | None:
        """How many messages wait now. A ``ConfigError`` stops the query."""
        return None

    def audit(self) -> None:
        """Looks for messages that the query passed over, and raises a ``ConfigError`` that names them.

        It may take long. It is called now and then on a thread of its own, and once more when the query has ended.
        """

    def close(self) -> None:
        pass


class Source(End):
    """Where messages come from. Only ``open`` is required; docs/streaming.md has an example."""

    default_max_batch: ClassVar[int] = 10_000
    can_catch_up: ClassVar[bool] = True
    """Whether it can tell where the messages that wait now end."""

    @abstractmethod
    def open(self, spark: SparkSession, max_batch: int) -> Messages: ...

    def reads(self, sink: Sink) -> str | None:
        """Names a place that the sink writes and this source reads."""
        return None

    def check_apart(self, spark: SparkSession, sink: Sink, checkpoint: Checkpoint) -> None:
        """Raises if the job would read what it writes. This is for what ``reads`` cannot tell without Spark."""
        return None

    def unwrapped(self, messages: Messages) -> Messages:
        """For a job whose messages may be requests of Zoo's clients, which come in an envelope."""
        return messages

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        """Raises ``ConfigError`` if the job cannot go on from the checkpoint without skipping messages."""
        return Tracker()

    def how_to_go_on(self, checkpoint: Checkpoint) -> str | None:
        """The option by which a job with a new checkpoint starts where this one ended."""
        return None


@dataclass(frozen=True)
class Records:
    """How a sink makes its records in the Python worker, in the same pass as the scoring."""

    columns: list[Column]
    """What ``make`` needs of each message."""
    make: Callable[[pa.Array, list[pa.Array], dict[str, pa.Array]], dict[str, pa.Array]]
    """From the scored column, those columns and the results by name. It is pickled to the workers.

    The results may have ``keep`` and ``shadow``: JSON that the reply's format has no place for. If it gives an
    ``error``, that counts in place of the results' own.
    """
    schema: pa.Schema
    """Of what ``make`` gives."""


class Output(ABC):
    """An opened sink. It is given the messages' columns with the results added, or else its own ``records``."""

    reply: Codec | Reply | str | None = None
    """The format of the column ``reply``. With None there is no such column."""
    records: Records | None = None

    @abstractmethod
    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        """After a crash it may get the same batch again, with the same id."""

    def stream(self, scored: DataFrame) -> DataStreamWriter | None:
        """A writer of Spark's own, which is quicker where the model is fixed. With None, ``write_batch`` serves."""
        return None

    def check(self, scored: DataFrame) -> None:
        """Before the query starts, with the stream of results. Raises if their columns do not suit."""
        return None


@dataclass(frozen=True)
class SinkSetup:
    """What a sink is opened with."""

    spark: SparkSession
    messages: Messages
    checkpoint: Checkpoint
    by_batch: bool
    """``write_batch`` will be used, not ``stream``."""
    kept: dict[str, Column] = field(default_factory=dict)
    """What ``keep`` asks for, by name, as expressions over the results. Not for an output with ``records``."""


class Sink(End):
    """Where results go. Only ``open`` is required; docs/streaming.md has an example."""

    @abstractmethod
    def open(self, setup: SinkSetup) -> Output: ...


def reply_format(reply: Any) -> Codec | Reply | str:
    """From a sink's ``reply`` argument to ``Output.reply``."""
    if reply == ZooResultCodec.name:
        return FOR_ZOO_CLIENTS
    if isinstance(reply, str) and reply.startswith("topN("):
        return ZooResultCodec(reply)
    return Reply.PREDICTIONS if reply is None else reply
