"""The messages between a caller and its supervised process, and the socket that carries them.

The caller sends a ``Call``. The process answers with pairs of a ``Tag`` and a value. Messages are pickled, with
tensors and Arrow arrays beside the pickle, so that those are not copied into it. A caller may instead lend them
to the process, in memory that the two share.
"""

from __future__ import annotations

import contextvars
import enum
import io
import itertools
import mmap
import os
import pickle
import signal
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .stopwatch import TimeLimit
from .surroundings import Surroundings

_SOCKET_BYTES = 4 * 2**20
_FEWEST_LENT_BYTES = 2**16
"""A smaller buffer goes through the socket."""
_ALIGNMENT = 64
_STAGES = {"decode": "decoding", "model": "the model", "reply": "the reply's codec"}
"""What an error message calls each stage."""

_receiving: contextvars.ContextVar[Channel] = contextvars.ContextVar("_receiving")
"""The channel whose message is being unpickled."""


@dataclass
class Call:
    function: Callable[..., Any]
    args: list[Any]
    limit: TimeLimit
    surroundings: Surroundings | None = None
    """The process takes these over before it runs the function."""


class Tag(enum.Enum):
    YIELDED = enum.auto()
    """The value is a generator's next item."""
    WARNED = enum.auto()
    """The value is a warning's text and category."""
    WANTS_PICKLE = enum.auto()
    """The value is the id of a ``PickleHandle``. The process waits for its content."""
    RETURNED = enum.auto()
    """The call is over, and the value is its result."""
    RAISED = enum.auto()
    """The call is over, and the value is its exception."""
    ENDING = enum.auto()
    """The process is about to end by its own choice, and the value is the ``ProcessEnded`` to raise."""
    LOADED = enum.auto()
    """This is no answer. Among a call's arguments, it stands for the value that the process has loaded."""


@dataclass(eq=False)
class ProcessEnded(Exception):
    """A supervised process ended before it had answered. The fields say how, and what it was doing."""

    timed_out: bool = False
    code: int = -signal.SIGTERM
    """The exit code. As in ``subprocess``, it is below zero for a signal."""
    stage: str = ""
    rows: int = 0
    """The number of rows in the call of the user's code that was under way."""
    in_own_call: bool = True
    """This is False if a shared process was working for another caller, or for several at once."""
    reason: str = ""
    """The whole message, where the exit code does not explain the end."""
    timeout: float | None = None

    @property
    def may_be_out_of_memory(self) -> bool:
        return self.code == -signal.SIGKILL and not self.timed_out

    @property
    def where(self) -> str:
        return _STAGES.get(self.stage, self.stage) or "loading or scoring"

    def __str__(self) -> str:
        if self.reason:
            return self.reason
        if self.timed_out:
            limit = "in time" if self.timeout is None else f"within timeout={float(self.timeout):g} s"
            return f"{self.where} did not finish {limit}"
        if self.code >= 0:
            return f"the process exited with code {self.code} in {self.where}"
        name = next((each.name for each in signal.Signals if each == -self.code), f"signal {-self.code}")
        hint = ", which usually means that memory ran out" if self.may_be_out_of_memory else ""
        return f"the process was killed by {name} in {self.where}{hint}"


class PickleHandle:
    """A small reference to a pickle, such as a broadcast. A process that has loaded the pickle never reads it again.

    A channel sends only the digest and the size. The content follows if the other process asks for it.
    """

    digest: str
    nbytes: int
    content: Callable[[], Any]
    """Gives the bytes, or the ``Path`` of a file that holds them."""


class _CallersPickle(PickleHandle):
    """What a ``PickleHandle`` becomes in the supervised process."""

    def __init__(self, handle_id: int, digest: str, nbytes: int) -> None:
        self.digest, self.nbytes = digest, nbytes
        self._id, self._channel = handle_id, _receiving.get()

    def content(self) -> Any:
        with self._channel.lock:  # A decoding thread may ask while the main thread sends results.
            self._channel.send((Tag.WANTS_PICKLE, self._id))
            return self._channel.receive()


class Channel:
    """One end of a socket pair, which has no name that anyone else could open. A closed end raises ``EOFError``."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.lock = connection, threading.RLock()
        self._sent_handles = weakref.WeakValueDictionary[int, PickleHandle]()
        self._shared = memoryview(b"")
        """The memory in which one end lends buffers to the other."""
        connection.settimeout(None)  # The user's code may have called socket.setdefaulttimeout.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

    def close(self) -> None:
        self.socket.close()

    def send(self, message: Any, lend: bool = False) -> None:
        """Writes the number of parts, the size and place of each, the pickle, and then its buffers.

        With ``lend``, large buffers go into shared memory, where the receiver uses them without a copy. They hold
        until the next such message. A place of -1 means that the part follows in the socket.
        """
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _MessagePickler(file, protocol=5, buffer_callback=buffers.append)
        pickler.handles = self._sent_handles
        pickler.dump(message)
        parts = [buffer.raw() for buffer in buffers]
        try:
            with self.lock:
                places = self._lend(parts) if lend and hasattr(os, "memfd_create") else [-1] * len(parts)
                numbers = [file.tell(), -1, *itertools.chain(*zip(map(len, parts), places, strict=True))]
                self.socket.sendall(
                    struct.pack(f"<{len(numbers) + 1}q", len(parts) + 1, *numbers) + file.getvalue()
                )
                for part, place in zip(parts, places, strict=True):
                    if place < 0:
                        self.socket.sendall(part)
        except ConnectionError as error:
            raise EOFError from error

    def _lend(self, parts: list[memoryview]) -> list[int]:
        """Copies the large parts into the shared memory, and gives each part's place."""
        sizes = [
            -(-len(part) // _ALIGNMENT) * _ALIGNMENT * (len(part) >= _FEWEST_LENT_BYTES) for part in parts
        ]
        if sum(sizes) > len(self._shared):
            # This memory has no name, and does not count against a container's small /dev/shm.
            with open(os.memfd_create("zoo-spark-serving"), "wb") as file:
                file.truncate(size := 2 * sum(sizes))  # Pages take no memory until they are written.
                self._shared = memoryview(mmap.mmap(file.fileno(), size))
                self.socket.sendall(struct.pack("<q", -size))
                socket.send_fds(self.socket, [b"+"], [file.fileno()])
        places = [
            end - size if size else -1 for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
        ]
        for part, place in zip(parts, places, strict=True):
            if place >= 0:
                np.frombuffer(self._shared, np.uint8, len(part), place)[:] = (
                    part  # NumPy lets other threads run.
                )
        return places

    def send_content(self, handle_id: int) -> None:
        content = self._sent_handles[handle_id].content()
        self.send(content if isinstance(content, Path) else pickle.PickleBuffer(content))

    def receive(self) -> Any:
        while (count := struct.unpack("<q", self._read(8))[0]) < 0:  # New shared memory comes, of this size.
            if not (descriptors := socket.recv_fds(self.socket, 1, 1)[1]):
                raise EOFError
            with open(descriptors[0], "wb") as file:
                self._shared = memoryview(mmap.mmap(file.fileno(), -count))
        pickled, *buffers = (
            self._read(size) if place < 0 else self._shared[place : place + size]
            for size, place in struct.iter_unpack("<2q", self._read(16 * count))
        )
        _receiving.set(self)
        return pickle.loads(pickled, buffers=buffers)

    def _read(self, size: int) -> pa.Buffer:
        """Reads into memory that is aligned and writable, as torch wants it."""
        buffer = pa.allocate_buffer(size)
        view = memoryview(buffer)
        while view.nbytes:
            try:
                count = self.socket.recv_into(view, 0, socket.MSG_WAITALL)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            view = view[count:]
        return buffer


class _MessagePickler(pickle.Pickler):
    handles: weakref.WeakValueDictionary[int, PickleHandle]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PickleHandle):
            self.handles[id(value)] = value
            return _CallersPickle, (id(value), value.digest, value.nbytes)
        # Arrow's pickle of a slice holds the whole array that it was cut from, so the slice is copied out first.
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 1.1 * value.nbytes:
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented
