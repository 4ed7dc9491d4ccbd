"""Finding an executor's keeper, and starting it if there is none. This runs in the caller."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..core.errors import ModelError

IS_LINUX = sys.platform == "linux"

_MAY_WAKE_CUDA = ("transformers", "sentence_transformers", "torchvision", "torch.export")
"""Importing these may ask CUDA something, after which no fork of the keeper could use the GPU."""


@dataclass(frozen=True)
class Executor:
    """Says which keeper to use. Outside a Spark worker, the program itself counts as the executor."""

    pid: int
    """Callers that give the same process share one keeper."""
    owner: int
    """The keeper and its children end when this process does."""

    @classmethod
    def here(cls) -> Executor:
        return cls(os.getpid(), os.getpid())


def connect_to_keeper(executor: Executor) -> socket.socket:
    """Connects to the executor's keeper, and starts one if there is none.

    Raises an ``OSError`` if a keeper is just starting or ending. The caller should then try again.
    """
    address = _address_of(executor)
    try:
        return _connect(address)
    except ConnectionRefusedError:
        remove_socket_file(address)
    except FileNotFoundError:
        pass
    _start_keeper(address, executor.owner)
    return _connect(address)


def is_our_user(connection: socket.socket) -> bool:
    """Whether the process at the other end belongs to the same user.

    On Linux anyone can connect, so both ends check. Elsewhere the mode of the socket's folder keeps other users out.
    """
    if not IS_LINUX:
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def remove_socket_file(address: str) -> None:
    if not IS_LINUX:
        Path(address).unlink(missing_ok=True)


def may_have_gpu() -> bool:
    """A quick guess that imports nothing, and leaves CUDA alone."""
    return not IS_LINUX or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def modules_to_preload(wanted: Sequence[str]) -> list[str]:
    """The modules that the keeper should import before it forks, so that a restart does not import them again."""
    if not IS_LINUX:  # macOS does not promise that its frameworks survive a fork.
        return []
    unsafe = _MAY_WAKE_CUDA if may_have_gpu() else ()
    # Spark ships pyspark as a zip without bytecode, which takes a second to import.
    spark = ["pyspark"] if "pyspark" in sys.modules else []
    return ["pandas", *spark, *(name for name in wanted if not name.startswith(unsafe))]


def _address_of(executor: Executor) -> str:
    """The keeper's socket address. On Linux it is an abstract name, which is no file and disappears with the keeper."""
    started = psutil.Process(executor.pid).create_time()  # The system may give the same pid out again.
    identity = executor.pid, started, os.getuid(), sys.executable, __file__
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    if IS_LINUX:
        return f"\0zoo-spark-serving-{digest[:32]}"
    folder = Path(tempfile.gettempdir(), f"zs-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{folder} must be a folder that only its owner can open")
    return str(folder / digest[:12])


def _connect(address: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        if not is_our_user(connection):
            raise ModelError("another user holds the socket of this executor's supervised processes")
        return connection.dup()


def _start_keeper(address: str, owner: int) -> None:
    """Starts a keeper unless another caller has bound the address, so tasks that come at once get one keeper."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(socket.SOMAXCONN)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # This has what --py-files added.
            "JE_ARROW_MALLOC_CONF": "background_thread:false",  # Importing pyarrow would start a thread.
        }
        keeper = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.keeper", str(listener.fileno()), str(owner)],
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()],
            env=environment, cwd="/", start_new_session=True,
        )  # fmt: skip
    threading.Thread(target=keeper.wait, name="zs-keeper", daemon=True).start()
