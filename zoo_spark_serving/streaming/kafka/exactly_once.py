"""The driver's preparations for ``exactly_once``: refusing a job that could not keep the promise, and finding out
what an interrupted batch has already sent. ``transactions.py`` does the writing, and says why it is right."""

from __future__ import annotations

import contextlib
import json
import logging
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from ...core.errors import ConfigError
from ..base import SinkSetup
from ..checkpoint import Checkpoint
from .admin import KafkaAdmin, parsed_offsets
from .producer import REQUEST_SECONDS, ClientSettings, library
from .records import PREFIX
from .transactions import ExactlyOnceWriter, Marker

log = logging.getLogger(__name__)

_FIRST_TRANSACTION_SECONDS = 60
"""A new cluster makes its logs of transactions and offsets when they are first needed, which takes a while."""
_CLOCK_SKEW_MILLISECONDS = 60_000
"""An executor's clock, which gives a record its time, may be this far behind the driver's."""
_HEADERS = [PREFIX + name for name in ("source.topic", "source.partition", "source.offset", "model_version")]
_EARLIEST = -2
"""This stands for a partition's first message in Spark's ``startingOffsets``."""


@runtime_checkable
class KafkaTopics(Protocol):
    """What is needed here of a ``KafkaSource``."""

    servers: str
    options: Mapping[str, Any]
    names: list[str]
    pattern: str | None
    group_id: str | None


def exactly_once_writer(
    setup: SinkSetup, admin: KafkaAdmin, settings: ClientSettings, name: str, outputs: Sequence[str]
) -> ExactlyOnceWriter:
    """``admin`` is connected to the sink's cluster, and ``outputs`` are its topics."""
    writer = ExactlyOnceWriter(settings, name, uuid.uuid4().hex)
    partitions = _source_partitions(setup, admin, name)
    _check_origin(setup)
    _try_a_transaction(writer, *partitions[0])
    # Reading uncommitted offsets does not wait for the open transaction of a job that was killed.
    with _explained(name), contextlib.closing(settings.consumer(name, "read_uncommitted")) as consumer:
        found = consumer.committed([library().TopicPartition(*each) for each in partitions], REQUEST_SECONDS)
        markers = {(each.topic, each.partition): Marker.read(each) for each in found}
    _check_owner(markers, setup.checkpoint, name)
    return replace(
        writer, sent_before=_sent_without_marker(writer, markers, setup.checkpoint, admin, outputs)
    )


def note_first_batch(checkpoint: Checkpoint, name: str | None) -> None:
    """Records from which batch on every write is a transaction under ``name``. None is a job without them."""
    if checkpoint.transactions.read().get("name") != name:
        checkpoint.transactions.save({"name": name, "first_batch": checkpoint.last_planned_batch() + 1})


def _source_partitions(setup: SinkSetup, admin: KafkaAdmin, name: str) -> list[tuple[str, int]]:
    source = setup.source
    if not isinstance(source, KafkaTopics):
        raise ConfigError(
            f"exactly_once needs a KafkaSource, whose offsets it commits, got a {type(source).__name__}"
        )
    if source.group_id == name:
        raise ConfigError(
            f"exactly_once keeps its own offsets in the group {name!r}, so give another group_id"
        )
    with KafkaAdmin(setup.spark, source.servers, source.options) as reading:
        if reading.cluster_id() != admin.cluster_id():
            raise ConfigError(
                "exactly_once needs the input and the output in one cluster, since a transaction holds both the "
                f"answers and the input's offsets; {source.servers} is another cluster than the sink's"
            )
        topics = reading.describe(source.names, source.pattern)
    return [(topic, at) for topic, facts in topics.items() for at in range(facts.partitions)]


def _check_origin(setup: SinkSetup) -> None:
    """A step that keeps rows for a later batch, such as a stateful function, also makes their columns anew."""
    plan = setup.messages.frame.select(*setup.messages.origin.values())._jdf.queryExecution().analyzed()
    leaves = plan.collectLeaves()
    source = next(leaf for leaf in map(leaves.apply, range(leaves.size())) if leaf.isStreaming())
    if not plan.outputSet().subsetOf(source.outputSet()):
        raise ConfigError(
            "with exactly_once, prepare must pass the columns topic, partition and offset on as they are. Filters, "
            "joins and new columns do; aggregates and functions over whole rows, such as mapInPandas, do not"
        )


def _try_a_transaction(writer: ExactlyOnceWriter, topic: str, partition: int) -> None:
    """Shows that the cluster has transactions, and that this user may use them. The transaction is aborted."""
    producer = writer.producer("check").client
    with _explained(writer.name), contextlib.closing(writer.settings.consumer(writer.name)) as consumer:
        producer.init_transactions(_FIRST_TRANSACTION_SECONDS)
        producer.begin_transaction()
        try:
            offsets, group = [Marker().to_commit(topic, partition)], consumer.consumer_group_metadata()
            producer.send_offsets_to_transaction(offsets, group, _FIRST_TRANSACTION_SECONDS)
        finally:
            with contextlib.suppress(library().KafkaException):
                producer.abort_transaction(REQUEST_SECONDS)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except library().KafkaException as error:
        (cause,) = error.args
        advice = ""
        if "AUTHORIZATION" in cause.name():
            advice = (
                f". The user needs Read on the group {name!r}, and Write on the transactional ids that start with "
                "that name. The Kafka option transactional.id gives another name"
            )
        elif cause.retriable():
            advice = ". On a small cluster, look at the broker's transaction.state.log.replication.factor"
        raise ConfigError(
            f"exactly_once cannot use Kafka's transactions: {cause.str().rstrip('.')}{advice}"
        ) from None


def _check_owner(markers: Mapping[tuple[str, int], Marker], checkpoint: Checkpoint, name: str) -> None:
    """Markers belong to one checkpoint. Another one may be a mistake, a fresh start or a repair, so the user says."""
    own = checkpoint.query_id if checkpoint.has_had_a_query() else None
    if topics := [topic for (topic, _), marker in markers.items() if marker.query not in (None, own)]:
        offsets: dict[str, dict[int, int]] = defaultdict(dict)
        for (topic, partition), marker in markers.items():
            offsets[topic][partition] = _EARLIEST if marker.query is None else marker.offset
        raise ConfigError(
            f"a job with another checkpoint has answered messages of topic {topics[0]!r} under the name {name!r}, so "
            "this one would answer them twice. Use that checkpoint. Or, if that is what you want, give this job "
            "another name with the Kafka option transactional.id. To go on where a retired job ended, also give a new "
            f"checkpoint the option startingOffsets={json.dumps(offsets, separators=(',', ':'))}"
        )


def _sent_without_marker(
    writer: ExactlyOnceWriter,
    markers: Mapping[tuple[str, int], Marker],
    checkpoint: Checkpoint,
    admin: KafkaAdmin,
    outputs: Sequence[str],
) -> dict[int, frozenset[tuple[str, int, str]]]:
    """Spark is about to repeat an interrupted batch. Where no marker can say what that has sent, the output must.

    That is so if the batch was begun without transactions, or if the job has rested until Kafka dropped its markers.
    The model's version counts too, since another model's job may answer the same messages in the same topics.
    """
    if not checkpoint.has_interrupted_batch():
        return {}
    batch = checkpoint.last_planned_batch()
    start = parsed_offsets(checkpoint.committed_offsets() or checkpoint.starting_offsets())
    spans = {
        each: range(start.get(each, 0), end)
        for each, end in parsed_offsets(checkpoint.planned_offsets()).items()
    }
    record = checkpoint.transactions.read()
    if record.get("name") == writer.name and record["first_batch"] <= batch:
        spans = {each: span for each, span in spans.items() if markers.get(each, Marker()).query is None}
    wanted, sent = {f"{topic}/{at}": span for (topic, at), span in spans.items() if span}, set()
    try:
        since = checkpoint.planned_at_milliseconds() - _CLOCK_SKEW_MILLISECONDS
        for headers in _headers_since(writer, admin, outputs, since) if wanted else ():
            topic, at, offset, version = (
                (headers.get(name) or b"").decode(errors="replace") for name in _HEADERS
            )
            if offset.isdecimal() and int(offset) in wanted.get(f"{topic}/{at}", ()):
                sent.add((f"{topic}/{at}", int(offset), version))
    except library().KafkaException as error:
        reason = error.args[0].str()
        if "AUTHORIZATION" not in error.args[0].name():
            raise ConfigError(
                f"cannot read what batch {batch} has sent to {', '.join(outputs)}: {reason}"
            ) from None
        log.warning(
            "this user may not read the output, so what batch %d has sent may come again: %s", batch, reason
        )
    return {batch: frozenset(sent)}


def _headers_since(
    writer: ExactlyOnceWriter, admin: KafkaAdmin, topics: Sequence[str], milliseconds: int
) -> Iterator[dict[str, bytes | None]]:
    """The headers of each committed record that the topics have got since then."""
    kafka, facts = library(), admin.describe(topics)
    ends = admin.offsets(
        [(t, at) for t in facts for at in range(facts[t].partitions)], "latest", "read_committed"
    )
    with contextlib.closing(writer.settings.consumer(writer.name)) as consumer:
        times = [kafka.TopicPartition(*each, milliseconds) for each in ends]
        starts = [each for each in consumer.offsets_for_times(times, REQUEST_SECONDS) if each.offset >= 0]
        consumer.assign(starts)
        unread = {(each.topic, each.partition) for each in starts}
        while unread:
            if (record := consumer.poll(_FIRST_TRANSACTION_SECONDS)) is None:
                raise kafka.KafkaException(kafka.KafkaError(kafka.KafkaError._TIMED_OUT))
            if (error := record.error()) and error.code() != kafka.KafkaError._PARTITION_EOF:
                raise kafka.KafkaException(error)
            if error or record.offset() >= ends[record.topic(), record.partition()]:
                unread.discard((record.topic(), record.partition()))
            else:
                yield dict(record.headers() or ())
