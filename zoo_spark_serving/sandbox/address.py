"""Where an executor's keeper listens, and who may speak to it."""

from __future__ import annotations

import hashlib
import os
import socket
import stat
import struct
import sys
import tempfile
from pathlib import Path

IS_LINUX = sys.platform == "linux"


def keeper_address(executor: str) -> str:
    """On Linux an abstract name, which is no file and goes when the keeper does."""
    digest = hashlib.sha256(repr((executor, os.getuid(), sys.executable, __file__)).encode()).hexdigest()
    return f"\0zoo-spark-serving-{digest[:32]}" if IS_LINUX else str(_private_folder() / digest[:12])


def is_our_user(connection: socket.socket) -> bool:
    """Anyone can reach an abstract name, so both ends ask. Elsewhere the folder's mode keeps others out."""
    if not IS_LINUX:
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def forget(address: str) -> None:
    if not IS_LINUX:
        Path(address).unlink(missing_ok=True)


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"zs-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{folder} must be a folder that only its owner can open")
    return folder
