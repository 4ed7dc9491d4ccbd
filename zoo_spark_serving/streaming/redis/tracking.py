"""A job's place in its Redis stream: the lag, and removing the entries that no reader needs any more.

The job reads by the offsets in its checkpoint. It also keeps a consumer group that it never reads from, and moves
that group's position after each batch. So another job on the stream sees it as it sees any other reader.
"""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
import uuid
from typing import Any

from ...core.errors import ConfigError, require
from ..base import Tracker
from ..checkpoint import Checkpoint
from .client import Queue

log = logging.getLogger(__name__)

EntryId = tuple[int, int]

_ZOO_GROUP = b"serving"
"""Zoo's clients make this group for Zoo's server. Until a consumer joins it, it stands for no reader."""
_MOST_COUNTED = 100
"""Redis can count a part of a stream only by sending it, so the lag is cut at this while others keep entries."""
_PATIENCE_SECONDS = 60
"""A group that keeps entries and has not moved for this long is named in the log."""


class RedisTracker(Tracker):
    def __init__(self, queue: Queue, checkpoint: Checkpoint) -> None:
        self._queue, self._checkpoint, self._lock = queue, checkpoint, threading.Lock()
        self._is_closed = False
        self._waits_for: tuple[bytes, EntryId] | None = None
        self._warn_at = float("inf")
        self._done = self._committed_id()
        if (record := checkpoint.redis_group.latest()) is None:
            label = re.sub(r"[^\w.-]", "_", checkpoint.root.name, flags=re.ASCII)
            checkpoint.redis_group.save(
                record := {"name": f"zoo-spark-serving:{label}:{uuid.uuid4().hex[:12]}"}
            )
        self._group: bytes = record["name"].encode()
        try:
            self.lag()
        except BaseException:
            self.close()
            raise

    def batch_committed(self, progress: dict[str, Any]) -> int | None:
        self._done = progress["endOffset"]["id"]
        return self.lag()

    def lag(self) -> int | None:
        """Trims too, even while no batch runs: other readers move on, and Zoo's clients stop when Redis fills."""
        try:
            with self._lock:
                return None if self._is_closed else self._trim_and_count(self._done)
        except self._queue.passing_errors():
            return None
        except require("redis", "redis").exceptions.NoPermissionError as error:
            raise ConfigError(
                f"Redis at {self._queue.address} must allow XGROUP, XINFO, XPENDING and XTRIM, by which the job "
                f"removes only the entries that every reader is done with: {error}"
            ) from None

    def close(self) -> None:
        """The group outlasts the query, and keeps the entries for its next start. One that never ran needs none."""
        with self._lock:
            self._is_closed = True
        if not self._checkpoint.has_had_a_query():
            with contextlib.suppress(require("redis", "redis").RedisError):
                self._queue.client.xgroup_destroy(self._queue.name, self._group)
            self._checkpoint.redis_group.folder.delete()

    def _committed_id(self) -> str:
        batch = self._checkpoint.last_committed_batch()
        offset = self._checkpoint.offsets_after(batch) if batch >= 0 else None
        if offset is None:
            return "0-0"
        self._queue.check_offset(offset)
        return offset["id"]

    def _trim_and_count(self, done: str) -> int:
        client, name = self._queue.client, self._queue.name
        groups = {group["name"]: group for group in client.xinfo_groups(name)} if client.exists(name) else {}
        # A full Redis may refuse this, and trimming is what frees it.
        with contextlib.suppress(require("redis", "redis").exceptions.OutOfMemoryError):
            self._show_position(groups.pop(self._group, None), done)
        needs = {
            group: self._first_needed_by(facts)
            for group, facts in groups.items()
            if group != _ZOO_GROUP or facts["consumers"]
        }
        ours = _after(done)
        slowest = min(needs.items(), key=lambda need: need[1], default=None)
        if slowest is None or slowest[1] >= ours:
            slowest = None
        client.xtrim(name, minid="{}-{}".format(*(slowest[1] if slowest else ours)), approximate=False)
        keeps_entries = slowest is not None and bool(client.xrange(name, "-", done, 1))
        self._note_wait(slowest if keeps_entries else None)
        return (
            len(client.xrange(name, f"({done}", "+", _MOST_COUNTED)) if keeps_entries else client.xlen(name)
        )

    def _show_position(self, group: dict[str, Any] | None, done: str) -> None:
        if group is None:
            self._queue.client.xgroup_create(self._queue.name, self._group, done, mkstream=True)
        elif group["last-delivered-id"].decode() != done:
            self._queue.client.xgroup_setid(self._queue.name, self._group, done)

    def _first_needed_by(self, group: dict[str, Any]) -> EntryId:
        """The group may read on meanwhile, but whatever it then takes lies after the position that we have seen."""
        unread = _after(group["last-delivered-id"].decode())
        oldest = group["pending"] and self._queue.client.xpending(self._queue.name, group["name"])["min"]
        return min(unread, _parsed(oldest.decode())) if oldest else unread

    def _note_wait(self, slowest: tuple[bytes, EntryId] | None) -> None:
        if slowest != self._waits_for:
            self._waits_for, self._warn_at = slowest, time.monotonic() + _PATIENCE_SECONDS
        if slowest and time.monotonic() >= self._warn_at:
            self._warn_at, group = float("inf"), slowest[0].decode(errors="backslashreplace")
            log.warning(
                "scored entries stay in Redis for the consumer group %r, which is not moving. If its reader is "
                "gone for good, free them with: XGROUP DESTROY %s %s",
                group, self._queue.name, group,
            )  # fmt: skip


def _parsed(entry_id: str) -> EntryId:
    milliseconds, sequence = entry_id.split("-")
    return int(milliseconds), int(sequence)


def _after(entry_id: str) -> EntryId:
    """The lowest id that a later entry can have."""
    milliseconds, sequence = _parsed(entry_id)
    return divmod((milliseconds << 64) + sequence + 1, 1 << 64)
