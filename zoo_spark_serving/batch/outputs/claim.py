"""One run at a time for an output, on any filesystem, and none held up for good by a run that was killed.

A run makes a file with a name of its own and then lists the folder: of two that race, at least one sees the other
and steps back. The owner keeps rewriting its file. Others watch for that change, so no clocks need to agree.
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

from ...core.errors import ConfigError
from ...storage.hadoop import HadoopLocation
from ...storage.lookup_errors import is_missing
from ..progress import repeating

log = logging.getLogger(__name__)

BEAT_SECONDS, SILENCE_SECONDS = 2.0, 60.0
PREFIX = "claim-"


@contextlib.contextmanager
def claimed(folder: HadoopLocation, output: str, refusal: str | None = None) -> Iterator[Callable[[], bool]]:
    """Gives a check that the claim still stands, since a run that stalls for long loses it."""
    refusal = refusal or f"another run is writing {output}; try again when it has ended"
    while (mine := _try_to_claim(folder, output, refusal)) is None:
        time.sleep(random.SystemRandom().random())

    def beat() -> None:
        if mine.exists():
            mine.write(b"." * random.SystemRandom().randrange(1, 200))

    try:
        with repeating(beat, BEAT_SECONDS):
            yield mine.exists
    finally:
        with contextlib.suppress(Exception):
            mine.delete()


def _try_to_claim(folder: HadoopLocation, output: str, refusal: str) -> HadoopLocation | None:
    """Each try has a new name. Otherwise a run that stepped back and came again would look like an owner's beat."""
    for name in _claims_in(folder):
        _outlast(folder / name, output, refusal)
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
    """A run that ends removes the empty folder, perhaps just after this one has made it."""
    claim.write(b"")


def _claims_in(folder: HadoopLocation) -> list[str]:
    return [name for name in folder.names() if name.startswith(PREFIX)]


def _outlast(claim: HadoopLocation, output: str, refusal: str) -> None:
    """Returns once the claim is gone, and raises if its run shows that it is alive."""
    first, started, has_said = _state(claim), time.monotonic(), False
    while not _has_ended(claim.name) and (waited := time.monotonic() - started) < SILENCE_SECONDS:
        if (state := _state(claim)) is None:
            return
        if state != first:
            raise ConfigError(refusal)
        if waited > 3 * BEAT_SECONDS and not has_said:
            log.warning(
                "waiting up to %d s to see whether another run on %s is alive", SILENCE_SECONDS, output
            )
            has_said = True
        time.sleep(BEAT_SECONDS / 4)
    claim.delete()


def _state(claim: HadoopLocation) -> object:
    try:
        return claim.fingerprint()
    except Exception as error:
        if is_missing(error):
            return None
        raise


def _has_ended(name: str) -> bool:
    """Known only of a process on this machine."""
    machine, pid = name.removeprefix(PREFIX).split("-")[:2]
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _machine() -> str:
    """Containers may share a host name, and still number their processes apart."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    identity = f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
