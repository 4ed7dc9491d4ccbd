"""Following a folder of model versions: finding the wanted one, and handing over between batches."""

from __future__ import annotations

import gc
import hashlib
import logging
import os
import re
import tempfile
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

from ...errors import ConfigError, NoSignatureError, describe
from ...models.options import Model
from ...storage.hadoop import HadoopLocation
from ..checkpoint import Checkpoint, Pin
from .rehearsal import rehearse
from .vetting import Vetted, vet

log = logging.getLogger(__name__)

POINTER = "CURRENT"
_UNFINISHED = (".tmp", ".partial")


class ModelVersions:
    """A folder with a model file or folder for each version. Other keywords are those of ``Scorer``.

    The good version with the highest name serves, unless a file ``CURRENT`` there names one.
    With ``zs.Model(folder, ...)``, every version has those options.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | Model, *, poll_seconds: float = 5, **scorer_options: Any
    ) -> None:
        if not poll_seconds > 0:
            raise ConfigError(f"poll_seconds must be more than 0, got {poll_seconds!r}")
        self.model = folder if isinstance(folder, Model) else Model(folder)
        self.folder = os.fspath(self.model.source)
        self.poll_seconds = poll_seconds
        self.scorer_options = scorer_options

    def __repr__(self) -> str:
        return f"ModelVersions({self.folder!r})"


@dataclass(frozen=True)
class Version:
    entry: str
    fingerprint: str
    model: Vetted
    copy: str
    """Its folder among the checkpoint's copies."""
    staged: tempfile.TemporaryDirectory[str]
    """The model may map these files, so they stay for as long as it does."""


class _Refusal(NamedTuple):
    fingerprint: str
    reason: str
    lacks_signature: bool


class Follower:
    """``poll`` runs on one thread and ``for_batch`` on another, so that no batch waits for a check.

    A version is copied before it is checked, and the copy is kept in the checkpoint. So what serves is what
    was checked, and a replay finds its version whatever has happened to the folder.
    """

    def __init__(self, spark: SparkSession, versions: ModelVersions, checkpoint: Checkpoint) -> None:
        self._options, self._checkpoint = versions.scorer_options, checkpoint
        self.poll_seconds, self._model = versions.poll_seconds, versions.model
        self._folder = HadoopLocation(spark, versions.folder)
        self._last_replayable = checkpoint.last_planned_batch()
        self._lock = threading.Lock()
        self._seen: dict[str, str] = {}
        self._refused: dict[str, _Refusal] = {}
        self._complaint: str | None = None
        self._serving = self._resume()
        self._next: Version | None = None
        self.refusals = 0
        self._has_dropped_a_model = False
        self._advance(settle=False)
        if self._newest is None:
            refused = list(self._refused.items())[:3]
            reasons = "; ".join(f"{entry}: {refusal.reason}" for entry, refusal in refused)
            kind = NoSignatureError if any(refusal.lacks_signature for _, refusal in refused) else ConfigError
            raise kind(f"{self._folder} has no usable model version ({reasons or self._complaint})")

    @property
    def newest(self) -> Vetted:
        assert self._newest is not None
        return self._newest.model

    @property
    def _newest(self) -> Version | None:
        return self._next or self._serving

    def for_batch(self, batch_id: int) -> Vetted:
        with self._lock:
            if self._next is not None and (self._serving is None or batch_id > self._last_replayable):
                new, old = self._next, self._serving
                self._checkpoint.save_pin(Pin(batch_id, new.entry, new.copy, new.fingerprint))
                self._serving, self._next = new, None
                self._discard(old)
                log.info("model version %s serves from batch %d", new.model.name, batch_id)
            assert self._serving is not None
            return self._serving.model

    def poll(self) -> None:
        if self._has_dropped_a_model:
            # A model is full of cycles, and with torch imported Python may go hours without a full collection.
            # Until then its weights stay here, and its broadcast in the JVM.
            self._has_dropped_a_model = False
            gc.collect()
        try:
            self._advance(settle=True)
        except Exception as error:  # Such as a version deleted while it was read: look again next time.
            self._complain(f"it cannot be read: {describe(error)}")

    def close(self) -> None:
        for version in filter(None, (self._serving, self._next)):
            version.staged.cleanup()

    def _resume(self) -> Version | None:
        pin, copies = self._checkpoint.pin(), self._checkpoint.copies
        for stray in copies.names():
            if pin is None or stray != pin.copy:
                (copies / stray).delete()
        if pin is None:
            return None
        staged = self._stage(copies / pin.copy / pin.entry, pin.entry)
        try:
            model = vet(Path(staged.name, pin.entry), self._model, self._options, None)
        except Exception as error:
            raise ConfigError(
                f"version {pin.entry}, which this checkpoint last served, no longer loads: {describe(error)}. "
                f"To go on without it, delete {self._checkpoint.versions}"
            ) from error
        return Version(pin.entry, pin.fingerprint, model, pin.copy, staged)

    def _advance(self, settle: bool) -> None:
        entries = self._wanted_entries()
        self._refused = {entry: why for entry, why in self._refused.items() if entry in entries}
        before, self._seen = self._seen, {}
        for entry in entries:
            fingerprint = self._seen[entry] = _fingerprint(self._folder / entry)
            newest = self._newest
            if newest and (entry, fingerprint) == (newest.entry, newest.fingerprint):
                return
            if entry not in self._refused or self._refused[entry].fingerprint != fingerprint:
                if settle and before.get(entry) != fingerprint:
                    return  # It may still be being written.
                if self._try(entry, fingerprint):
                    return
            if newest and entry == newest.entry:
                return  # Damage to the files of the serving version is no reason to go back to an older one.

    def _wanted_entries(self) -> list[str]:
        """Best first."""
        names = self._folder.names() if self._folder.is_folder() else []
        entries = [
            n for n in names if n != POINTER and not n.startswith((".", "_")) and not n.endswith(_UNFINISHED)
        ]
        complaint = "it is missing or empty"
        if POINTER in names:
            wanted = (self._folder / POINTER).read_text().strip()
            files = (e for e in entries if Path(e).stem == wanted and not (self._folder / e).is_folder())
            entries = [wanted] if wanted in entries else list(files)
            complaint = f"{POINTER} names {wanted[:100]!r}, which is not there"
        self._complain(None if entries else complaint)
        return sorted(entries, key=natural_order, reverse=True)

    def _try(self, entry: str, fingerprint: str) -> bool:
        """False if the version is refused."""
        staged, newest = self._stage(self._folder / entry, entry), self._newest
        candidate = Path(staged.name, entry), self._model, self._options, newest.model if newest else None
        try:
            rehearse(*candidate)
            model = vet(*candidate)
        except Exception as error:
            staged.cleanup()
            reason = describe(error).replace(staged.name, str(self._folder))
            self._refused[entry] = _Refusal(fingerprint, reason, isinstance(error, NoSignatureError))
            self.refusals += 1
            self._has_dropped_a_model = True
            log.warning("model version %s is refused: %s", entry, reason)
            return False
        if _fingerprint(self._folder / entry) != fingerprint:
            staged.cleanup()
            return True  # It changed while it was copied, and is looked at again once it is still.
        version = Version(entry, fingerprint, model, uuid.uuid4().hex, staged)
        (self._checkpoint.copies / version.copy).upload(Path(staged.name))
        with self._lock:
            self._discard(self._next)
            self._next = version
        log.info("model version %s passed its checks", model.name)
        return True

    def _stage(self, source: HadoopLocation, entry: str) -> tempfile.TemporaryDirectory[str]:
        staged = tempfile.TemporaryDirectory(prefix="model-version-")
        source.download(Path(staged.name, entry))
        return staged

    def _discard(self, version: Version | None) -> None:
        if version is not None:
            self._has_dropped_a_model = True
            (self._checkpoint.copies / version.copy).delete()
            version.staged.cleanup()

    def _complain(self, complaint: str | None) -> None:
        if complaint and complaint != self._complaint and self._newest:
            log.warning("no new model version can come from %s: %s", self._folder, complaint)
        self._complaint = complaint


def natural_order(name: str) -> list[Any]:
    """Puts v10 after v9."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]


def _fingerprint(location: HadoopLocation) -> str:
    return hashlib.sha256(repr(location.fingerprint()).encode()).hexdigest()[:16]
