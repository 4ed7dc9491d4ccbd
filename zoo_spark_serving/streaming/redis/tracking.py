"""Follows a job's position in its Redis stream: measures the lag, and removes entries that no reader needs.

The job reads by the offsets in its checkpoint. It also keeps a consumer group that it never reads from, and moves
that group's position after each batch. So another job on the stream sees it as it sees any other reader.
"""

from __future__ import annotations

import contextlib
import logging
import re
import time
import uuid
from typing import Any

from ...core.errors import ConfigError
from ..base import Tracker
from ..checkpoint import Checkpoint
from .client import Queue

log = logging.getLogger(__name__)

EntryId = tuple[int, int]

_ZOO_GROUP = b"serving"
"""Zoo's clients create this group for Zoo's own server. The job keeps entries for it only if it has a consumer."""
_MOST_COUNTED = 100
"""The highest lag that is reported while scored entries are kept for another reader.

The stream's length is then not the lag, so the waiting entries must be fetched in order to be counted.
"""
_PATIENCE_SECONDS = 60
"""A group for which scored entries are kept is named in the log once it has not moved for this long."""


class RedisTracker(Tracker):
    def __init__(self, queue: Queue, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._queue, self._checkpoint = queue, checkpoint
        self._waits_for: tuple[bytes, EntryId] | None = None
        self._warn_at = float("inf")
        if offset := checkpoint.committed_offsets():
            queue.check_offset(offset)
        self._done: str = offset["id"] if offset else "0-0"
        if not (record := checkpoint.redis_group.read()):
            label = re.sub(r"[^\w.-]", "_", checkpoint.root.name, flags=re.ASCII)
            record = {"name": f"zoo-spark-serving:{label}:{uuid.uuid4().hex[:12]}"}
            checkpoint.redis_group.save(record)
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
        """Counts the waiting entries. It also trims the stream, since other readers move on while no batch runs."""
        try:
            with self._lock:
                return None if self._is_closed else self._trim_and_count(self._done)
        except self._queue.temporary_errors():
            return None
        except self._queue.errors.NoPermissionError as error:
            raise ConfigError(
                f"Redis at {self._queue.address} must allow XGROUP, XINFO, XPENDING and XTRIM, by which the job "
                f"removes only the entries that every reader is done with: {error}"
            ) from None

    def close(self) -> None:
        """Removes the job's group only if no query ever ran. Otherwise it keeps entries for the job's next start."""
        super().close()
        if not self._checkpoint.has_had_a_query():
            with contextlib.suppress(self._queue.errors.RedisError):
                self._queue.client.xgroup_destroy(self._queue.name, self._group)
            self._checkpoint.redis_group.folder.delete()

    def _trim_and_count(self, done: str) -> int:
        client, name = self._queue.client, self._queue.name
        groups = {group["name"]: group for group in client.xinfo_groups(name)} if client.exists(name) else {}
        # A full Redis may refuse to move our group. The trim must still run, since that frees the memory.
        with contextlib.suppress(self._queue.errors.OutOfMemoryError):
            self._show_position(groups.pop(self._group, None), done)
        needs = {
            group: self._first_needed_by(facts)
            for group, facts in groups.items()
            if group != _ZOO_GROUP or facts["consumers"]
        }
        ours = _after(done)
        behind = {group: first for group, first in needs.items() if first < ours}
        client.xtrim(name, minid="{}-{}".format(*min(behind.values(), default=ours)), approximate=False)
        if not (behind and client.xrange(name, "-", done, 1)):  # No scored entry is left.
            self._note_wait(None)
            return client.xlen(name)
        self._note_wait(min(behind.items(), key=lambda need: need[1]))
        return len(client.xrange(name, f"({done}", "+", _MOST_COUNTED))

    def _show_position(self, group: dict[str, Any] | None, done: str) -> None:
        if group is None:
            self._queue.client.xgroup_create(self._queue.name, self._group, done, mkstream=True)
        elif group["last-delivered-id"].decode() != done:
            self._queue.client.xgroup_setid(self._queue.name, self._group, done)

    def _first_needed_by(self, group: dict[str, Any]) -> EntryId:
        """The oldest entry that the group has not acknowledged. Whatever it reads meanwhile comes after that."""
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
