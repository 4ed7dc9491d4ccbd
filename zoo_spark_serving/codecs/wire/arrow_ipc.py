"""Reading Arrow IPC data that comes from a row and cannot be trusted.

pyarrow allocates whatever a header asks for, so the headers are checked here before pyarrow sees them. The headers are
FlatBuffers tables, whose fields have numbers. The numbers used here come from Arrow's Message.fbs and Schema.fbs:

    Message          0 version, 1 kind of header, 2 header, 3 body length, 4 metadata
    Schema           1 fields, 2 metadata
    Field            0 name, 2 kind of type, 5 children, 6 metadata
    RecordBatch      0 rows, 1 (length, nulls) of each array, 2 (offset, size) of each buffer, 3 compression
    DictionaryBatch  1 its RecordBatch
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ...core.errors import DecodeError
from ..reading import Budget, show
from .explain import expect_file

SCHEMA, DICTIONARY, BATCH, TENSOR = 1, 2, 3, 4
_FILE_MAGIC = b"ARROW1\0\0"
_CONTINUATION = b"\xff\xff\xff\xff"
# The kinds of type that no tensor has, by their numbers in Schema.fbs.
_REFUSED_TYPES = {
    7: "decimal", 8: "date", 9: "time", 10: "timestamp", 11: "interval", 14: "union", 17: "map",
    18: "duration", 22: "run-end encoded", 25: "list view", 26: "list view",
}  # fmt: skip
_CACHED_SCHEMA_BYTES = 8192  # A larger schema is checked anew in every row, so that the cache stays small.


class FlatTable:
    """One FlatBuffers table. Types are given as the codes of ``struct``, and no read leaves the buffer.

    A table points at its vtable, which lists the offset of each field. An absent field reads as zero or empty.
    """

    def __init__(self, data: bytes, position: int | None = None) -> None:
        self._data = data
        self._position = self._follow(0) if position is None else position
        self._vtable = self._position - self._read("<i", self._position)[0]
        self._vtable_size = self._read("<H", self._vtable)[0]

    def scalar(self, field: int, code: str) -> Any:
        return self.struct(field, code)[0]

    def struct(self, field: int, codes: str) -> tuple[Any, ...]:
        at = self._field(field)
        return self._read(f"<{codes}", at) if at else (0,) * len(codes)

    def table(self, field: int) -> FlatTable | None:
        at = self._field(field)
        return FlatTable(self._data, self._follow(at)) if at else None

    def tables(self, field: int) -> list[FlatTable]:
        start, count = self._vector(field, 4)
        return [FlatTable(self._data, self._follow(start + 4 * index)) for index in range(count)]

    def structs(self, field: int, codes: str) -> list[tuple[Any, ...]]:
        size = struct.calcsize(f"<{codes}")
        start, count = self._vector(field, size)
        return list(struct.iter_unpack(f"<{codes}", self._data[start : start + count * size]))

    def string(self, field: int) -> bytes:
        start, count = self._vector(field, 1)
        return self._data[start : start + count]

    def _field(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = self._read("<H", self._vtable + slot)[0] if slot < self._vtable_size else 0
        return self._position + offset if offset else 0

    def _vector(self, field: int, item_size: int) -> tuple[int, int]:
        at = self._field(field)
        if not at:
            return 0, 0
        start = self._follow(at) + 4
        count = self._read("<I", start - 4)[0]
        if start + count * item_size > len(self._data):
            raise _damaged()
        return start, count

    def _follow(self, at: int) -> int:
        return at + self._read("<I", at)[0]

    def _read(self, layout: str, at: int) -> tuple[Any, ...]:
        if not 0 <= at <= len(self._data) - struct.calcsize(layout):
            raise _damaged()
        return struct.unpack_from(layout, self._data, at)


def _damaged() -> DecodeError:
    return DecodeError("Arrow stream has a damaged message header")


class Message(NamedTuple):
    kind: int
    header: FlatTable
    metadata: bytes
    body: memoryview

    @property
    def rows(self) -> int:
        return self.header.scalar(0, "q")


def is_arrow(data: bytes) -> bool:
    """Whether the data starts like an Arrow file, stream or tensor message.

    A stream from before Arrow 0.15 starts with no marker, so this tests whether the first header is plausible.
    """
    if data.startswith(_FILE_MAGIC):
        return True
    start = 8 if data.startswith(_CONTINUATION) else 4
    try:
        root = FlatTable(data[start : start + 88])
        return root.scalar(0, "h") in (3, 4) and root.scalar(1, "B") in (SCHEMA, TENSOR)
    except DecodeError:
        return False


class Stream:
    """An Arrow stream, file or tensor message, split into its messages. The payload may also be base64."""

    def __init__(self, payload: bytes, budget: Budget) -> None:
        data = expect_file(payload, is_arrow, "the start of an Arrow stream")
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
        """Returns the record batches, with all their offsets and strings validated."""
        _ = self.schema  # Reading the schema checks it.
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
            expands = compressed and size >= 8  # A compressed buffer starts with its full size.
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
        raise _damaged()
    body = memoryview(data)[at + size : at + size + body_size]
    if len(body) < body_size:
        raise DecodeError(f"Arrow stream ends inside a record batch: {len(body)} of {body_size} bytes remain")
    return Message(root.scalar(1, "B"), header, metadata, body)


def _schema(metadata: bytes, max_nesting: int) -> pa.Schema:
    root = FlatTable(metadata)
    header = root.table(2)
    if header is None:
        raise _damaged()
    # Many FlatBuffers tables may point at the same bytes, so a small forged header can describe a vast schema.
    # ``room`` is how many more bytes of names and metadata a header of this size may describe.
    room = 4 * len(metadata)
    for pairs in (root.tables(4), header.tables(2)):
        room = _check_metadata(pairs, room)
    pending = [(field, 0) for field in header.tables(1)]
    while pending:
        field, depth = pending.pop()
        name, children = field.string(0), field.tables(5)
        room = _check_metadata(field.tables(6), room - len(name) - 16 * (1 + len(children)))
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


def _check_metadata(pairs: list[FlatTable], room: int) -> int:
    """Checks key-value pairs, and returns the ``room`` that is left after them."""
    for pair in pairs:
        key, value = pair.string(0), pair.string(1)
        room -= 8 + len(key) + len(value)
        if room < 0:
            break
        # Reading any other extension type would run its Python or C++ deserialiser on row data.
        if key == b"ARROW:extension:name" and value != b"arrow.fixed_shape_tensor":
            raise DecodeError(f"Arrow extension type {show(value)[1:]} is not accepted")
    if room < 0:
        raise _damaged()
    return room
