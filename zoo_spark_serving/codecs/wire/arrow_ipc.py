"""Untrusted Arrow IPC data. Sizes and types are checked here first, since pyarrow allocates on trust."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...core.errors import DecodeError
from ..reading import Budget, show
from . import b64
from .explain import looks_like
from .flatbuffer import FlatTable, damaged

SCHEMA, DICTIONARY, BATCH, TENSOR = 1, 2, 3, 4
_FILE_MAGIC = b"ARROW1\0\0"
_CONTINUATION = b"\xff\xff\xff\xff"
_REFUSED_TYPES = {
    7: "decimal", 8: "date", 9: "time", 10: "timestamp", 11: "interval", 14: "union", 17: "map",
    18: "duration", 22: "run-end encoded", 25: "list view", 26: "list view",
}  # fmt: skip
_CACHED_SCHEMA_BYTES = 8192


class Message(NamedTuple):
    kind: int
    header: FlatTable
    metadata: bytes
    body: memoryview


def is_arrow(data: bytes) -> bool:
    """Writers before Arrow 0.15 have no marker, so the first header itself is the signature."""
    if data.startswith(_FILE_MAGIC):
        return True
    start = 8 if data.startswith(_CONTINUATION) else 4
    try:
        root = FlatTable(data[start : start + 88])
        return root.scalar(0, "h") in (3, 4) and root.scalar(1, "B") in (SCHEMA, TENSOR)
    except DecodeError:
        return False


class Stream:
    """A stream, file or tensor message, as it is or as base64."""

    def __init__(self, payload: bytes, budget: Budget) -> None:
        data = b64.unwrap(payload, is_arrow)
        if not is_arrow(data):
            raise DecodeError(f"not the start of an Arrow stream: the payload is {looks_like(payload)}")
        self._is_file = data.startswith(_FILE_MAGIC)
        # A file is a stream between a magic word and an index.
        self._data = data[6:].lstrip(b"\0") if self._is_file else data
        self._budget = budget
        self.messages = list(self._split())
        if not self.messages:
            raise DecodeError("Arrow stream ends before its schema")

    @property
    def is_tensor(self) -> bool:
        return self.messages[0].kind == TENSOR

    @functools.cached_property
    def schema(self) -> pa.Schema:
        first = self.messages[0]
        if first.kind != SCHEMA:
            raise DecodeError(
                "Arrow data does not start with a schema; a tensor message needs format='arrow'"
            )
        read = _cached_schema if len(first.metadata) <= _CACHED_SCHEMA_BYTES else _schema
        return read(first.metadata, self._budget.limits.max_nesting)

    def batches(self) -> list[pa.RecordBatch]:
        """Fully validated."""
        _ = self.schema
        for message in self.messages[1:]:
            self.check_sizes(message)
        with arrow_errors():
            options = pa.ipc.IpcReadOptions(use_threads=False)
            batches = list(pa.ipc.open_stream(self._data, options=options))
            for batch in batches:
                batch.validate(full=True)
        return batches

    def check_sizes(self, message: Message) -> None:
        batch = message.header.table(1) if message.kind == DICTIONARY else message.header
        if message.kind not in (DICTIONARY, BATCH) or batch is None:
            raise DecodeError("Arrow stream holds something other than record batches after its schema")
        if b"ARROW:experimental_compression" in message.metadata:
            raise DecodeError("Arrow stream uses the experimental compression of Arrow 0.17")
        lengths = [batch.scalar(0, "q"), *(length for length, _ in batch.structs(1, "qq"))]
        for length in (min(lengths), max(lengths)):
            self._budget.limits.check_shape([length], "Arrow record batch")
        compressed, total = batch.table(3) is not None, 0
        for offset, size in batch.structs(2, "qq"):
            if not 0 <= offset <= offset + size <= len(message.body):
                raise DecodeError("Arrow record batch has a buffer outside its body")
            expands = compressed and size >= 8
            total += max(size, struct.unpack_from("<q", message.body, offset)[0] if expands else 0)
        self._budget.expand(total, "Arrow stream")

    def _split(self) -> Iterator[Message]:
        data, at = self._data, 0
        while at < len(data):
            at += 8 if data.startswith(_CONTINUATION, at) else 4
            size = int.from_bytes(data[at - 4 : at], "little")
            if at + size > len(data):
                raise DecodeError(f"Arrow stream ends inside {'a record batch' if at > 8 else 'its schema'}")
            if not size:
                break
            message = _message(data, at, size)
            yield message
            at += size + len(message.body)
        if not self._is_file and data[at:].strip(b"\0 \r\n"):
            raise DecodeError(f"{len(data) - at} bytes follow the end of the Arrow stream")


@contextlib.contextmanager
def arrow_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DecodeError(f"invalid Arrow data: {error}") from None


def write_stream(schema: pa.Schema, batches: Sequence[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _message(data: bytes, at: int, size: int) -> Message:
    metadata = data[at : at + size]
    root = FlatTable(metadata)
    header, body_size = root.table(2), root.scalar(3, "q")
    if header is None or body_size < 0:
        raise damaged()
    body = memoryview(data)[at + size : at + size + body_size]
    if len(body) < body_size:
        raise DecodeError(f"Arrow stream ends inside a record batch: {len(body)} of {body_size} bytes remain")
    return Message(root.scalar(1, "B"), header, metadata, body)


def _schema(metadata: bytes, max_nesting: int) -> pa.Schema:
    root = FlatTable(metadata)
    header = root.table(2)
    if header is None:
        raise damaged()
    # Tables may share parts, so a small header can describe a vast schema. An honest one cannot.
    room = 4 * len(metadata)
    for pairs in (root.tables(4), header.tables(2)):
        room = _after_pairs(pairs, room)
    pending = [(field, 0) for field in header.tables(1)]
    while pending:
        field, depth = pending.pop()
        name, children = field.string(0), field.tables(5)
        room = _after_pairs(field.tables(6), room - len(name) - 16 * (1 + len(children)))
        if depth > max_nesting:
            raise DecodeError(f"Arrow schema is nested more than {max_nesting} deep (Limits.max_nesting)")
        if refused := _REFUSED_TYPES.get(field.scalar(2, "B")):
            raise DecodeError(f"Arrow field {show(name)[1:]} has a {refused} type, which is not a tensor's")
        pending += [(child, depth + 1) for child in children]
    with arrow_errors():
        framed = _CONTINUATION + struct.pack("<i", len(metadata)) + metadata
        schema = pa.ipc.read_schema(pa.py_buffer(framed))
        _ = schema.names  # Fails here, and not later, on names that are not UTF-8.
    return schema


_cached_schema = functools.lru_cache(maxsize=64)(_schema)


def _after_pairs(pairs: list[FlatTable], room: int) -> int:
    for pair in pairs:
        key, value = pair.string(0), pair.string(1)
        room -= 8 + len(key) + len(value)
        if room < 0:
            break
        # Reading any other extension type would run its Python or C++ deserialiser on row data.
        if key == b"ARROW:extension:name" and value != b"arrow.fixed_shape_tensor":
            raise DecodeError(f"Arrow extension type {show(value)[1:]} is not accepted")
    if room < 0:
        raise damaged()
    return room
