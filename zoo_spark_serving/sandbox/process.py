"""A client's handle on a supervised process."""

from __future__ import annotations

import json
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from ..core.errors import ModelError
from .channel import Channel
from .launch import connect_to_keeper

_TRIES_TO_START = 5
_STAGES = {"decode": "decoding", "model": "the model", "reply": "the reply's codec"}


@dataclass(frozen=True)
class Home:
    """Whose keeper to use."""

    executor: str
    """Processes that give the same name share one."""
    owner: int
    """The keeper and its children end with this process."""

    @classmethod
    def of(cls, executor: int, owner: int) -> Home:
        return cls(f"{executor} {psutil.Process(executor).create_time()}", owner)

    @classmethod
    def here(cls) -> Home:
        return cls.of(os.getpid(), os.getpid())


@dataclass(frozen=True)
class Verdict:
    """How a process ended, and what it was doing."""

    timed_out: bool = False
    code: int = -signal.SIGTERM
    """As in ``subprocess``: below zero for a signal."""
    stage: str = ""
    rows: int = 0
    reason: str = ""
    """What it said, if it chose to end."""
    ran_alone: bool = False
    """A shared process was working for this client and no other."""

    @property
    def was_killed(self) -> bool:
        """As the system does when memory runs out."""
        return self.code == -signal.SIGKILL and not self.timed_out

    @property
    def where(self) -> str:
        return _STAGES.get(self.stage, self.stage) or "loading or scoring"

    def __str__(self) -> str:
        if self.reason or self.timed_out:
            return self.reason or f"{self.where} did not finish in time"
        if self.code >= 0:
            return f"the process exited with code {self.code} in {self.where}"
        name = _signal_name(-self.code)
        hint = ", which usually means that memory ran out" if self.was_killed else ""
        return f"the process was killed by {name} in {self.where}{hint}"


class Death(Exception):
    """A supervised process ended before it had answered."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict


class Process:
    """``send`` and ``receive`` raise ``Death``. Closing ends the process, unless it is shared."""

    def __init__(self, home: Home, main: str, preload: Sequence[str] = (), share: str | None = None) -> None:
        """``main`` is as in ``become_child``. All who name one ``share`` get the same process."""
        order = {"owner": home.owner, "main": main, "preload": list(preload), "share": share}
        self._client = os.getpid()
        for attempt in range(_TRIES_TO_START):
            try:
                self._start(home, order | {"ticket": secrets.randbits(62) + 1})
                return
            except (OSError, EOFError) as error:  # a keeper may be just leaving, or just arriving
                failure = error
                time.sleep(0.05 * attempt)
        raise ModelError(
            f"a supervised process could not be started ({failure!r}); standard error may say why, "
            "and isolate=False does without one"
        )

    def _start(self, home: Home, order: dict[str, Any]) -> None:
        self._keeper = connect_to_keeper(home.executor, home.owner)
        self._keeper.settimeout(None)
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        try:
            with theirs:
                socket.send_fds(self._keeper, [json.dumps(order).encode()], [theirs.fileno(), 1, 2])
            self.pid: int = self._hear()["pid"]
        except BaseException:
            self.close()
            raise

    @property
    def is_usable(self) -> bool:
        """False once it has ended, and in a fork of the process that started it."""
        return self._client == os.getpid() and self._keeper.fileno() >= 0 and not _ready([self._keeper], 0)

    def send(self, message: Any) -> None:
        try:
            self._channel.send(message)
        except EOFError:
            raise self._death() from None

    def receive(self, seconds: float | None = None) -> Any:
        ready = _ready([self._channel, self._keeper], seconds)
        if not ready:
            self.close()
            raise Death(Verdict(timed_out=True, stage="loading"))
        try:
            if self._channel.fileno() in ready:
                return self._channel.receive()
        except EOFError:
            pass
        raise self._death()

    def close(self) -> None:
        self._channel.close()
        self._keeper.close()

    def _death(self) -> Death:
        try:
            self._keeper.settimeout(60)  # giving back a GPU or many GB takes a while
            return Death(Verdict(**self._hear()))
        except (OSError, EOFError):
            return Death(Verdict(reason="the process was ended from outside"))
        finally:
            self.close()

    def _hear(self) -> dict[str, Any]:
        """One line from the keeper, and not a byte of the next."""
        line = b""
        while not line.endswith(b"\n"):
            if not (byte := self._keeper.recv(1)):
                raise EOFError("the keeper has gone")
            line += byte
        return dict(json.loads(line))


def _ready(files: Sequence[Any], seconds: float | None) -> set[int]:
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(None if seconds is None else 1000 * seconds)}


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
