"""The interfaces that every source and sink implements."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter, StreamingQuery

from ..codecs.base import Codec
from ..codecs.formats.zoo_result import ZooResultCodec
from ..reading.events.registry import Registry
from ..scoring.plan import Plan, Reply
from ..spark.schema import column_named
from .checkpoint import Checkpoint

FOR_ZOO_CLIENTS = ZooResultCodec("client")
"""The format of a sink with ``reply="zoo-result"``. It writes only what Zoo's own clients can read."""


@dataclass(frozen=True)
class Messages:
    """A source's streaming DataFrame, with expressions that say what its columns mean."""

    frame: DataFrame
    input: str | None
    """The column that holds the message. It is None where each of the model's inputs has its own column."""
    key: Column
    """The bytes by which the sender finds the answer."""
    origin: dict[str, Column]
    """Where the message came from, such as its topic and offset. No two messages have the same origin."""
    headers: Column | None = None
    envelope: Column | None = None
    """The bytes that arrived, in the rows where ``input`` holds something else. A dead letter gets these."""
    carried: tuple[str, ...] = ()
    """Further columns to copy into a table of results."""
    holds_requests: bool = True
    """Whether ``input`` is an event or an encoded request. Otherwise it is a tensor."""
    named: tuple[str, ...] = ()
    """The columns that ``fields`` and ``keep`` may name. Any other name is looked up in the event."""
    registry: Registry | None = None

    def key_or_place(self) -> Column:
        """The key, or the origin for a message that has no key."""
        return F.coalesce(self.key, F.concat_ws("/", *self.origin.values()).cast("binary"))

    def request(self) -> Column:
        """The bytes in ``input``, or null where that is not an event or a request."""
        return (column_named(self.input) if self.input and self.holds_requests else F.lit(None)).cast(
            "binary"
        )


class SourceOrSink(ABC):
    """What sources and sinks have in common."""

    chosen_by: ClassVar[str]
    """The option of the ``stream`` command that selects this class, if the command offers it."""
    needs_kafka_connector: ClassVar[bool] = False

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> Any:
        """Builds an instance from the options of the ``stream`` command."""
        raise NotImplementedError

    def check_reachable(self, spark: SparkSession) -> None:
        """Raises a ``ScoringError`` if the server cannot be used. It is called when no batch has finished lately."""
        return None


class Tracker:
    """Follows a running query's position in its source. Several threads of ``query.py`` call it at once.

    A ``ConfigError`` from any of its methods stops the query.
    """

    def __init__(self) -> None:
        self.lost = 0
        """How many messages the source has deleted before they were scored."""
        self._lock, self._is_closed = threading.Lock(), False

    def query_started(self, spark: SparkSession, query: StreamingQuery) -> None:
        """Is called once, as soon as Spark has started the query."""

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        """Takes the source's part of a finished batch's progress report. Returns the lag, if it is known."""
        return None

    def lag(self) -> int | None:
        """How many messages are waiting now, if that is known."""
        return None

    def audit(self) -> None:
        """Raises if Spark has skipped any messages. It may be slow, and runs now and then and after the query."""

    def close(self) -> None:
        """Marks the tracker as closed.

        A subclass may change the source or the checkpoint only while it holds ``_lock`` and ``_is_closed`` is false,
        since another job may start as soon as this one has closed.
        """
        with self._lock:
            self._is_closed = True


class Source(SourceOrSink):
    """Subclass this to read messages from somewhere else. Only ``open`` is required.

    It describes a streaming DataFrame as ``Messages``: the column to score, a key, and the columns that tell one
    message from another. For example::

        class TableSource(Source):
            def __init__(self, name):
                self.name = name

            def open(self, spark, max_batch):
                frame = spark.readStream.table(self.name)
                return Messages(frame, input="body", key=F.col("id").cast("binary"), origin={"id": F.col("id")})
    """

    default_max_batch: ClassVar[int] = 10_000
    """The ``max_batch`` that ``open`` gets if the user gives none."""
    can_catch_up: ClassVar[bool] = True
    """Whether the source supports ``until_caught_up``, which is Spark's ``availableNow`` trigger."""

    @abstractmethod
    def open(self, spark: SparkSession, max_batch: int) -> Messages: ...

    def check_apart(self, spark: SparkSession, sink: Sink, checkpoint: Checkpoint) -> None:
        """Raises ``ConfigError`` if the job would read what it writes."""
        return None

    def unwrapped(self, messages: Messages) -> Messages:
        """Takes requests out of the envelope that Zoo's clients put around them for this kind of source."""
        return messages

    def track(self, spark: SparkSession, checkpoint: Checkpoint) -> Tracker:
        """Raises ``ConfigError`` if the job cannot go on from the checkpoint without skipping messages."""
        return Tracker()

    def how_to_go_on(self, checkpoint: Checkpoint) -> str | None:
        """Names the option that makes a job with a new checkpoint start where this checkpoint ends."""
        return None


Answers = Callable[[Mapping[str, pa.Array], pa.Array | None], tuple[pa.Array, pa.Array]]
"""Takes a slice's results, and its kept fields as JSON objects. Gives each message's answer, and its error."""


@dataclass(frozen=True)
class Records:
    """Tells the Python worker how to turn results into a sink's own records, in the same pass as the scoring."""

    columns: dict[str, Column]
    """What ``make`` needs to know about each message."""
    make: Callable[[dict[str, pa.Array], dict[str, pa.Array]], dict[str, pa.Array]]
    """Builds the records' columns from two dicts of arrays. It is pickled and sent to the workers.

    The first dict has an array for each of ``columns``, and also ``request``, ``reply``, ``error`` and
    ``model_version``. The second has JSON that is not in the reply: ``keep``, and the model's extra columns. If the
    sink cannot take an answer, ``make`` also returns a new ``error`` column, so that the message counts as failed.
    """
    schema: pa.Schema
    answers_for: Callable[[Plan, list[str]], Answers] | None = None
    """For a sink that writes the default answer in its own form. It gets each version's plan and the kept names."""
    writer: RecordWriter | None = None
    """If there is one, the workers write the records with it. ``Output.stream`` then gets no columns."""


class RecordWriter(Protocol):
    """Writes a sink's records from a Python worker, so that they need not go back to Spark. It is pickled."""

    @property
    def needs_order(self) -> bool:
        """Whether each log of the source must come whole and in order, as ``holding/records.py`` describes."""

    def write(self, records: Iterable[pa.RecordBatch]) -> None:
        """Returns once the sink has all of a task's records."""


class Output(ABC):
    """An opened sink. It gets the messages' columns with the results added, or else its own ``records``."""

    reply: Codec | Reply | str | None = None
    """The format of the result column ``reply``. With None there is no such column."""
    records: Records | None = None

    @abstractmethod
    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        """Writes one micro-batch. After a crash it may get the same batch again, with the same id."""

    def stream(self, scored: DataFrame) -> DataStreamWriter | None:
        """May return one of Spark's own writers. A fixed model then uses that, which is faster."""
        return None

    def check(self, scored: DataFrame) -> None:
        """Is called before the query starts. Raises if the sink cannot take the columns of the results."""
        return None

    def starting(self) -> None:
        """Is called once every check has passed, just before the query starts. It may write to the checkpoint."""
        return None

    def audit(self) -> None:
        """Is called now and then while the query runs. A ``ConfigError`` stops the query."""
        return None


class RecordOutput(Output):
    """An output that hands its ``records`` to the Spark data source called ``format``."""

    def __init__(self, reply: Any, records: Records, format: str, options: dict[str, Any]) -> None:
        self.reply, self.records, self._format, self._options = reply, records, format, options

    def stream(self, scored: DataFrame) -> DataStreamWriter | None:
        return scored.writeStream.format(self._format).options(**self._options)

    def write_batch(self, scored: DataFrame, batch_id: int) -> None:
        scored.write.format(self._format).options(**self._options).mode("append").save()


@dataclass(frozen=True)
class SinkSetup:
    """What ``Sink.open`` is told about the job."""

    spark: SparkSession
    messages: Messages
    checkpoint: Checkpoint
    by_batch: bool
    """Whether the model's versions may change. If so, ``Output.write_batch`` is used, and never ``Output.stream``."""
    kept: dict[str, Column] = field(default_factory=dict)
    """An expression over the results for each name in ``keep``. An output with ``records`` cannot use these."""
    source: Source | None = None


class Sink(SourceOrSink):
    """Subclass this to write results somewhere else. Only ``open`` is required, and it returns an ``Output``.

    After a crash, ``write_batch`` may get a batch again, with the same id. For example::

        class JsonSink(Sink, Output):
            def __init__(self, folder):
                self.folder = folder

            def open(self, setup):
                self.kept = [column.alias(name) for name, column in setup.kept.items()]
                return self

            def write_batch(self, scored, batch_id):
                rows = scored.select("id", *self.kept, "prediction", "error")
                rows.write.mode("overwrite").json(f"{self.folder}/batch={batch_id}")
    """

    @abstractmethod
    def open(self, setup: SinkSetup) -> Output: ...


def reply_format(reply: Any) -> Codec | Reply | str:
    """Turns a sink's ``reply`` argument into its ``Output.reply``."""
    if reply == ZooResultCodec.name:
        return FOR_ZOO_CLIENTS
    if isinstance(reply, str) and reply.startswith("topN("):
        return ZooResultCodec(reply)
    return Reply.PREDICTIONS if reply is None else reply
