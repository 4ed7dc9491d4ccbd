"""A lock that works on any filesystem, and that lapses if its owner is killed. It guards outputs and checkpoints.

A run makes a file with a name of its own and then lists the folder: of two that race, at least one sees the other and
steps back. The owner keeps rewriting its file as a heartbeat. Others watch for that change, so no clocks need to
agree.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import random
import socket
import time
import uuid
from collections.abc import Callable, Iterator

import psutil
import tenacity
from py4j.protocol import Py4JJavaError

from ...core.errors import ConfigError
from ...storage.hadoop import HadoopLocation, is_missing
from ..progress import repeating

log = logging.getLogger(__name__)

BEAT_SECONDS, SILENCE_SECONDS = 2.0, 60.0
"""The time between two heartbeats, and the time without any after which another run may take the claim."""
PREFIX = "claim-"


@contextlib.contextmanager
def claimed(folder: HadoopLocation, output: str, refusal: str | None = None) -> Iterator[Callable[[], bool]]:
    """Holds the claim on ``folder`` during the ``with`` block.

    A run that stalls can lose its claim, so this yields a function that says whether the claim is still held.
    """
    refusal = refusal or f"another run is writing {output}; try again when it has ended"
    while (mine := _try_to_claim(folder, output, refusal)) is None:
        time.sleep(random.SystemRandom().random())

    def heartbeat() -> None:
        if mine.exists():
            mine.write(b"." * random.SystemRandom().randrange(1, 200))

    try:
        with repeating(heartbeat, BEAT_SECONDS):
            yield mine.exists
    finally:
        with contextlib.suppress(Exception):  # This must not hide the job's error. A claim lapses by itself.
            mine.delete()


def _try_to_claim(folder: HadoopLocation, output: str, refusal: str) -> HadoopLocation | None:
    """Makes a claim file and returns it, or returns None if another run made one at the same time.

    Each try uses a new name. Otherwise a run that stepped back and tried again would look like a heartbeat.
    """
    for name in _claims_in(folder):
        _wait_until_gone(folder / name, output, refusal)
    mine, is_alone = folder / f"{PREFIX}{_machine()}-{os.getpid()}-{uuid.uuid4().hex}", False
    try:
        _write_first(mine)
        is_alone = _claims_in(folder) == [mine.name]
    finally:
        if not is_alone:
            mine.delete()
    return mine if is_alone else None


@tenacity.retry(
    retry=tenacity.retry_if_exception_type((FileNotFoundError, FileExistsError)),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)
def _write_first(claim: HadoopLocation) -> None:
    """Creates the claim file.

    This is retried because a run that ends removes the empty folder, perhaps just after this run has made the folder.
    """
    claim.write(b"")


def _claims_in(folder: HadoopLocation) -> list[str]:
    return [name for name in folder.names() if name.startswith(PREFIX)]


def _wait_until_gone(claim: HadoopLocation, output: str, refusal: str) -> None:
    """Raises if the claim has a heartbeat. Otherwise it waits until the claim is released or has lapsed."""
    first, started, has_warned = _fingerprint(claim), time.monotonic(), False
    while not _has_ended(claim.name) and (waited := time.monotonic() - started) < SILENCE_SECONDS:
        if (state := _fingerprint(claim)) is None:
            return
        if state != first:
            raise ConfigError(refusal)
        if waited > 3 * BEAT_SECONDS and not has_warned:
            log.warning(
                "waiting up to %d s to see whether another run on %s is alive", SILENCE_SECONDS, output
            )
            has_warned = True
        time.sleep(BEAT_SECONDS / 4)
    claim.delete()


def _fingerprint(claim: HadoopLocation) -> object:
    try:
        return claim.fingerprint()
    except (Py4JJavaError, OSError) as error:
        if is_missing(error):
            return None
        raise


def _has_ended(name: str) -> bool:
    """Whether the process that made a claim is known to have ended. That can be known only on its own machine."""
    machine, pid = name.removeprefix(PREFIX).split("-")[:2]
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _machine() -> str:
    """Names this machine and its PID namespace, since containers may share a host name but not their process ids."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    identity = f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
