"""Reaching this executor's keeper, and starting it if there is none."""

from __future__ import annotations

import errno
import os
import socket
import subprocess
import sys
import threading

from ..core.errors import ModelError
from . import address

_KEEPER = f"{__package__}.keeper"


def connect_to_keeper(executor: str, owner: int) -> socket.socket:
    """Raises ``ConnectionError`` or ``FileNotFoundError`` where a keeper was just leaving or arriving."""
    name = address.keeper_address(executor)
    try:
        return _connect(name)
    except ConnectionRefusedError:
        address.forget(name)
    except FileNotFoundError:
        pass
    _start_keeper(name, owner)
    return _connect(name)


def _connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(name)
        if not address.is_our_user(connection):
            raise ModelError("another user holds the socket of this executor's supervised processes")
    except BaseException:
        connection.close()
        raise
    return connection


def _start_keeper(name: str, owner: int) -> None:
    """Whoever binds the name starts it, so tasks that come at the same moment still get one keeper."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(socket.SOMAXCONN)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # with what --py-files added
            "JE_ARROW_MALLOC_CONF": "background_thread:false",  # importing pyarrow would start a thread
        }
        keeper = subprocess.Popen(
            [sys.executable, "-m", _KEEPER, str(listener.fileno()), str(owner)],
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()],
            env=environment, cwd="/", start_new_session=True,
        )  # fmt: skip
    threading.Thread(target=keeper.wait, name="zs-keeper", daemon=True).start()
