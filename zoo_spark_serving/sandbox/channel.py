"""Messages between two of our own processes. Tensors and Arrow arrays go beside the pickle, not inside it."""

from __future__ import annotations

import io
import pickle
import socket
import struct
from typing import Any

import pyarrow as pa

_SOCKET_BYTES = 4 * 2**20


class Channel:
    """Over a socket pair, which has no name that anyone else could open. A closed end raises ``EOFError``."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Any) -> None:
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _MessagePickler(file, protocol=5, buffer_callback=buffers.append).dump(message)
        parts = [buffer.raw() for buffer in buffers]
        sizes = struct.pack(f"<{len(parts) + 2}Q", len(parts) + 1, file.tell(), *(p.nbytes for p in parts))
        try:
            for part in [memoryview(sizes + file.getvalue()), *parts]:
                self._socket.sendall(part)
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> Any:
        (count,) = struct.unpack("<Q", self._read(8))
        pickled, *buffers = map(self._read, struct.unpack(f"<{count}Q", self._read(8 * count)))
        return pickle.loads(pickled, buffers=buffers)

    def _read(self, size: int) -> pa.Buffer:
        """Into memory that is aligned and writable, as torch wants it."""
        buffer = pa.allocate_buffer(size)
        view = memoryview(buffer)
        while view.nbytes:
            try:
                count = self._socket.recv_into(view, 0, socket.MSG_WAITALL)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            view = view[count:]
        return buffer


class _MessagePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Arrow's own pickle of a slice holds the whole array that it was cut from."""
        if isinstance(value, pa.Array) and not _is_large_and_whole(value):
            return _array_from, (_as_stream(pa.RecordBatch.from_arrays([value], ["values"])),)
        if isinstance(value, pa.RecordBatch):
            return _batch_from, (_as_stream(value),)
        return NotImplemented


def _is_large_and_whole(array: pa.Array) -> bool:
    """Its own buffers then go to the socket without a copy."""
    return bool(2**20 < array.get_total_buffer_size() < 1.1 * array.nbytes)


def _as_stream(batch: pa.RecordBatch) -> pickle.PickleBuffer:
    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return int(sink.tell())

    buffer = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(buffer))
    return pickle.PickleBuffer(buffer)


def _batch_from(stream: Any) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()


def _array_from(stream: Any) -> pa.Array:
    return _batch_from(stream).column(0)
