"""The client's side of a supervised process: asking it, and keeping it between jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..devices.placement import may_have_gpu
from ..sandbox.address import IS_LINUX
from ..sandbox.process import Death, Home, Process
from ..scoring.shipped import EXPORT_READERS, PickleHandle, ShippedModel
from .host import MAIN, Claim, Errand
from .messages import Died, Done, Need, Portion, Raised, Warned

_ALWAYS_NEEDED = ("pandas", f"{__package__}.inside", "zoo_spark_serving.devices.sharing")
_MAY_WAKE_CUDA = ("transformers.modeling_utils", "sentence_transformers", "torchvision", *EXPORT_READERS)
"""Importing them may ask CUDA something, after which no fork could use it."""

_PARCELS = ("model", "steps", "sample", "reference")


class Link:
    """Starts a process when it is first asked, and again after one has ended."""

    def __init__(self, home: Home, main: str = MAIN, share: str | None = None) -> None:
        self.home, self._main, self._share = home, main, share
        self._process: Process | None = None
        self._parcels: dict[str, PickleHandle] = {}
        self.libraries: Sequence[str] = ()
        self._prepared_for: weakref.ref[object] | None = None

    def offer(self, cargo: ShippedModel) -> ShippedModel:
        """The cargo to put in a request. The process asks for those of its parcels that it lacks."""
        parcels = {name: parcel for name in _PARCELS if (parcel := getattr(cargo, name))}
        self._parcels, self.libraries = {each.digest: each for each in parcels.values()}, cargo.libraries
        claims: dict[str, Any] = {name: Claim(each.digest, each.nbytes) for name, each in parcels.items()}
        return dataclasses.replace(cargo, **claims)

    def prepare_for(self, work: object, errand: Errand) -> Any:
        """As ``ask``. ``work`` is held weakly, or an idle link would keep its own pool alive."""
        self._prepared_for = None
        answer, self._prepared_for = self.ask(errand), weakref.ref(work)
        return answer

    def is_prepared_for(self, work: object) -> bool:
        is_alive = self._process is not None and self._process.is_usable
        return is_alive and self._prepared_for is not None and self._prepared_for() is work

    def ask(self, errand: Errand, seconds: float | None = None) -> Any:
        """Raises what the errand does, or ``Death``. ``seconds`` bounds loading too."""
        return list(self._converse(errand, seconds))[-1].value

    def portions(self, errand: Errand) -> Iterator[Any]:
        with contextlib.closing(self._converse(errand, None)) as messages:  # type: ignore[type-var]
            yield from (each.value for each in messages if isinstance(each, Portion))

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = self._prepared_for = None

    def rest(self) -> None:
        """Lets go of the job's pickles."""
        self._parcels = {}

    def _converse(self, errand: Errand, seconds: float | None) -> Iterator[Portion | Done]:
        process = self._running()
        try:
            process.send(errand)
            while not isinstance(message := process.receive(seconds), Done | Raised):
                if isinstance(message, Portion):
                    yield message
                else:
                    self._attend_to(message, process)
        except BaseException:  # Also Ctrl-C, or a reader who stops early: the process is still at work.
            self.close()
            raise
        if isinstance(message, Raised):
            raise message.rebuilt()
        yield message

    def _attend_to(self, message: Need | Warned | Died, process: Process) -> None:
        if isinstance(message, Died):
            raise Death(message.verdict)
        if isinstance(message, Warned):
            warnings.warn(message.text, message.category, stacklevel=2)
            return
        content = self._parcels[message.digest].content()
        process.send(content if isinstance(content, Path) else pickle.PickleBuffer(content))

    def _running(self) -> Process:
        if self._process is None or not self._process.is_usable:
            self.close()
            self._process = Process(self.home, self._main, _safe_before_a_fork(self.libraries), self._share)
        return self._process


class Pool:
    """Idle processes, which keep their models loaded. They end when the pool is dropped."""

    def __init__(self) -> None:
        self._idle: list[Link] = []
        weakref.finalize(self, _close_all, self._idle)

    @contextlib.contextmanager
    def borrowed(self, home: Home) -> Iterator[Link]:
        try:
            link = self._idle.pop()
        except IndexError:
            link = Link(home)
        link.home = home  # this may be a fork of the process that made it
        try:
            yield link
        finally:
            link.rest()
            self._idle.append(link)


def _close_all(links: list[Link]) -> None:
    for link in links:
        link.close()


def _safe_before_a_fork(libraries: Sequence[str]) -> list[str]:
    if not IS_LINUX:  # macOS does not promise that its frameworks survive a fork
        return []
    unsafe = _MAY_WAKE_CUDA if may_have_gpu() else ()
    # Spark ships it as a zip without bytecode, so each restart would spend a second on it.
    spark = ["pyspark"] if "pyspark" in sys.modules else []
    return [*_ALWAYS_NEEDED, *spark, *(name for name in libraries if name not in unsafe)]
