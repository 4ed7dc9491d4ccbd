"""A job's place in its topics: the lag, what retention took, and the offsets that Kafka's own tools see."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Sequence
from typing import Any

from ...core.errors import ConfigError
from ..base import Tracker
from ..checkpoint import Checkpoint
from .admin import Admin, Offsets, TopicFacts

log = logging.getLogger(__name__)

_NO_ID = "AAAAAAAAAAAAAAAAAAAAAA"
"""What a broker without topic ids gives."""


def offsets_in(record: Any) -> Offsets:
    """From Spark's ``{topic: {partition: offset}}``."""
    if not isinstance(record or {}, dict) or not all(
        isinstance(each, dict) for each in (record or {}).values()
    ):
        raise ConfigError(
            "the checkpoint belongs to a job with another kind of source; give this one a new checkpoint"
        )
    return {(topic, int(at)): offset for topic, each in (record or {}).items() for at, offset in each.items()}


class KafkaTracker(Tracker):
    def __init__(
        self, admin: Admin, checkpoint: Checkpoint, topics: Sequence[str], pattern: str | None, group: str | None,
        accepts_loss: bool,
    ) -> None:  # fmt: skip
        self._admin, self._checkpoint, self._topics, self._pattern = admin, checkpoint, list(topics), pattern
        self._group, self._accepts_loss = group, accepts_loss
        self._is_new = checkpoint.last_planned_batch() < 0
        self._ids: dict[str, str] = {} if self._is_new else (checkpoint.topics.latest() or {}).get("ids", {})
        self._seen_ids: dict[str, str] = {}
        self._noted_ids = None if self._is_new else self._ids
        self._position = offsets_in(checkpoint.offsets_after(checkpoint.last_committed_batch()))
        self._committed: Offsets = {}
        self._commit_failed = False
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises unless the job can go on from its checkpoint."""
        topics = self._describe()
        self._check_ids(topics)
        if not self._is_new:
            self._check_position(topics)
        if self._group and (members := self._admin.members_of(self._group)):
            raise ConfigError(
                f"the consumer group {self._group!r} has {members} live member(s), whose offsets this job would "
                "overwrite; give it a group_id of its own"
            )

    def _check_position(self, topics: dict[str, TopicFacts]) -> None:
        planned = offsets_in(self._checkpoint.offsets_after(self._checkpoint.last_planned_batch()))
        if not self._accepts_loss and (gone := sorted({topic for topic, _ in planned} - topics.keys())):
            raise ConfigError(
                f"the checkpoint has read the topic {gone[0]!r}, which this job no longer reads. Give the job a new "
                "checkpoint, or start it once with the Kafka option failOnDataLoss=false"
            )
        self._check_ends({each: offset for each, offset in planned.items() if each[0] in topics}, topics)
        if not self._accepts_loss and (lost := self._deleted_from(self._position)):
            raise ConfigError(
                f"retention has deleted {lost:,} messages that this job had not scored. To go on without them, "
                "start it with the Kafka option failOnDataLoss=false"
            )

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        end, latest = offsets_in(progress["endOffset"]), offsets_in(progress.get("latestOffset"))
        if self._accepts_loss:
            self._count_losses(
                offsets_in(progress["startOffset"]) or self._starting_offsets(), end, progress["numInputRows"]
            )
        self._position = end
        self._note_ids()
        if not self._commit_failed:  # Or every batch's report would wait for a broker that is away.
            self._commit()
        return _behind(latest, end) if latest else None

    def lag(self) -> int | None:
        try:
            topics = self._describe()
            partitions = [(name, at) for name, topic in topics.items() for at in range(topic.partitions)]
            latest = self._admin.offsets(partitions, "latest")
            if not (position := self._position or self._starting_offsets()):
                return None
            unread = [each for each in partitions if each not in position]
            position = position | (self._admin.offsets(unread, "earliest") if unread else {})
        except ConfigError:
            return None
        self._check_ids(topics)
        self._note_ids()
        self._commit()
        return _behind(latest, position | self._position)

    def close(self) -> None:
        self._admin.close()

    def _describe(self) -> dict[str, TopicFacts]:
        return self._admin.describe(self._topics or self._admin.topic_names(self._pattern))

    def _starting_offsets(self) -> Offsets:
        return offsets_in(self._checkpoint.offsets_after(-1))

    def _check_ids(self, topics: dict[str, TopicFacts]) -> None:
        ids = self._seen_ids = {name: topic.id for name, topic in topics.items() if topic.id != _NO_ID}
        for name in sorted(ids):
            if self._ids.get(name, ids[name]) != ids[name]:
                raise self._recreated(
                    name,
                    f"; if it holds the same messages at the same offsets, delete {self._checkpoint.topics.folder}",
                )

    def _note_ids(self) -> None:
        """Only once the query runs, so that a job that fails to start leaves nothing behind."""
        with self._lock:
            if (ids := self._ids | self._seen_ids) != self._noted_ids:
                self._checkpoint.topics.save({"ids": ids})
                self._ids = self._noted_ids = ids

    def _check_ends(self, planned: Offsets, topics: dict[str, TopicFacts]) -> None:
        """For a checkpoint from before ids were noted."""
        latest = self._admin.offsets(
            [each for each in planned if each[1] < topics[each[0]].partitions], "latest", "read_uncommitted"
        )
        for (topic, partition), offset in planned.items():
            if offset > latest.get((topic, partition), -1) and not self._ids.get(topic):
                raise self._recreated(topic)

    def _recreated(self, topic: str, other_way: str = "") -> ConfigError:
        return ConfigError(
            f"the topic {topic!r} is not the one that the checkpoint {self._checkpoint.root} has read: it was "
            f"deleted and made again, or this is another cluster. Going on would skip messages, so give the job a "
            f"new checkpoint{other_way}"
        )

    def _deleted_from(self, start: Offsets, end: Offsets | None = None) -> int:
        earliest = self._admin.offsets([each for each in start if each in (end or start)], "earliest")
        return _behind(
            {each: min(first, end[each]) if end else first for each, first in earliest.items()}, start
        )

    def _count_losses(self, start: Offsets, end: Offsets, read: int | None) -> None:
        """Markers of transactions and compaction leave gaps too, so only what lies before a topic's start counts."""
        if (gap := _behind({each: end[each] for each in end.keys() & start.keys()}, start) - (read or 0)) > 0:
            with contextlib.suppress(ConfigError):
                self.lost += min(gap, self._deleted_from(start, end))

    def _commit(self) -> None:
        """For Kafka's tools only. The job never reads these offsets, so a failure here does not stop it."""
        with self._lock:
            if not self._group or (position := self._position or self._starting_offsets()) in (
                {},
                self._committed,
            ):
                return
            try:
                self._admin.commit(self._group, position)
                self._committed, self._commit_failed = position, False
            except ConfigError as error:
                if not self._commit_failed:
                    log.warning("the offsets of group %r are not up to date: %s", self._group, error)
                self._commit_failed = True


def _behind(latest: Offsets, position: Offsets) -> int:
    return sum(max(offset - position.get(each, 0), 0) for each, offset in latest.items())
