"""A Python data source for Spark that reads requests from a Redis stream, and stores each result as a hash.

Only Spark 4 can import this file. ``queue.py`` has the source and the sink that use it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity
from pyspark.sql.datasource import (
    DataSource,
    DataSourceStreamWriter,
    DataSourceWriter,
    SimpleDataSourceStreamReader,
    WriterCommitMessage,
)

from .client import OFFSET_FORMAT, Queue

T = TypeVar("T")

MAX_BATCH_BYTES = 64 * 2**20
"""A micro-batch ends with the request that takes it over this size."""
_ENTRIES_PER_READ = 100
_RESULTS_PER_WRITE = 500
_RETRY_SECONDS = 120
"""If Redis is away or full for this long, the query fails."""


class ZooRedis(DataSource):
    """Its options are ``url`` and ``queue``, with ``max_batch`` for reading or ``expire_seconds`` for writing."""

    @classmethod
    def name(cls) -> str:
        return "zoo_redis"

    def schema(self) -> str:
        return "id string, key binary, value binary"

    def simpleStreamReader(self, schema: Any) -> RequestReader:
        return RequestReader(self._queue(), int(self.options["max_batch"]))

    def writer(self, schema: Any, overwrite: bool) -> Any:
        return _BatchWriter(self._queue(), int(self.options["expire_seconds"]))

    def streamWriter(self, schema: Any, overwrite: bool) -> Any:
        return _StreamWriter(self._queue(), int(self.options["expire_seconds"]))

    def _queue(self) -> Queue:
        return Queue(self.options["url"], self.options["queue"])


class RequestReader(SimpleDataSourceStreamReader):
    """An offset is the id of the last entry that was read. Redis cannot say where a batch would end without
    sending it, so the driver reads each batch itself, and Spark passes it to the workers."""

    def __init__(self, queue: Queue, max_batch: int) -> None:
        self._queue = queue
        self._max_batch = max_batch

    def initialOffset(self) -> dict[str, Any]:
        return self._offset("0-0")

    def read(self, start: dict[str, Any]) -> tuple[Iterator[tuple], dict[str, Any]]:
        rows, size = [], 0
        for row in itertools.islice(self._entries(start, "+"), self._max_batch):
            rows.append(row)
            size += len(row[2] or b"")
            if size >= MAX_BATCH_BYTES:
                break
        return iter(rows), self._offset(rows[-1][0]) if rows else start

    def readBetweenOffsets(self, start: dict[str, Any], end: dict[str, Any]) -> Iterator[tuple]:
        return self._entries(start, end["id"])

    def _offset(self, entry_id: str) -> dict[str, Any]:
        return {"format": OFFSET_FORMAT, "queue": self._queue.name, "id": entry_id}

    def _entries(self, start: dict[str, Any], last: str) -> Iterator[tuple]:
        self._queue.check_offset(start)
        queue, after = self._queue, start["id"]
        while page := _retried(queue, queue.client.xrange, queue.name, f"({after}", last, _ENTRIES_PER_READ):
            for entry_id, fields in page:
                after = entry_id.decode()
                yield after, fields.get(b"uri", entry_id), fields.get(b"data")


class _ResultWriter:
    """Takes rows of a key and a map, which has the fields of that key's hash."""

    def __init__(self, queue: Queue, expire_seconds: int) -> None:
        self._queue = queue
        self._expire_seconds = expire_seconds

    def write(self, iterator: Iterator[Any]) -> WriterCommitMessage:
        while rows := list(itertools.islice(iterator, _RESULTS_PER_WRITE)):
            _retried(self._queue, self._store, rows)
        return WriterCommitMessage()

    def _store(self, rows: list[Any]) -> None:
        # In a transaction, no client can see a result that is half replaced.
        pipeline = self._queue.client.pipeline(transaction=True)
        for key, fields in rows:
            name = self._queue.result_name(bytes(key))
            pipeline.delete(name)
            pipeline.hset(name, mapping={field: bytes(value) for field, value in fields.items()})
            if self._expire_seconds:
                pipeline.expire(name, self._expire_seconds)
        pipeline.execute()


class _BatchWriter(_ResultWriter, DataSourceWriter):
    pass


class _StreamWriter(_ResultWriter, DataSourceStreamWriter):
    pass


def _retried(queue: Queue, call: Callable[..., T], *arguments: Any) -> T:
    """Keeps trying while Redis restarts, fails over or is full."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(queue.temporary_errors()),
        stop=tenacity.stop_after_delay(_RETRY_SECONDS),
        wait=tenacity.wait_fixed(0.5),
        reraise=True,
        before_sleep=lambda _: queue.reconnect(),
    )(call, *arguments)
