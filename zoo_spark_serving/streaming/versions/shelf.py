"""The versions that a job has open: checking new ones in, and clearing old ones away."""

from __future__ import annotations

import gc
import logging
import uuid
from collections.abc import Collection
from typing import NamedTuple

from ...core.errors import ConfigError, NoSignatureError, describe
from ...storage.hadoop import HadoopLocation
from ...storage.local_folders import ScratchFolder
from ..checkpoint import Checkpoint
from .folder import ModelVersions, fingerprint_of
from .lineup import Version, VersionCopy
from .rehearsal import check_in_sandbox
from .vetting import Vetted, vet

log = logging.getLogger(__name__)


class VersionRefusal(NamedTuple):
    fingerprint: str
    reason: str
    lacks_signature: bool = False


class StillChangingError(Exception):
    """A version's files may still be being written. It is looked at again once they are still."""


class Shelf:
    """A version is copied before it is checked, and the copy is kept in the checkpoint. So what serves is what was
    checked, and a replay or a rollback finds its version whatever has happened to the folder."""

    def __init__(self, folder: HadoopLocation, versions: ModelVersions, checkpoint: Checkpoint) -> None:
        self._folder, self._checkpoint = folder, checkpoint
        self._options = versions.model, versions.scorer_options
        self.open: list[Version] = []
        self.refused: dict[str, VersionRefusal] = {}
        self.refusals = 0
        self._has_dropped_a_model = False

    def reopen(self, stored: VersionCopy) -> Version:
        """From the checkpoint's copy. It is the caller's until it is added to ``open``."""
        staged = _staged(self._checkpoint.copies / stored.copy / stored.entry, stored.entry)
        return Version(stored, vet(staged.path / stored.entry, *self._options, None), staged, is_resumed=True)

    def check_in(self, entry: str, fingerprint: str, before: Vetted | None) -> Version | None:
        """None if it is refused."""
        staged = _staged(self._folder / entry, entry)
        try:
            check_in_sandbox(staged.path / entry, *self._options, before)
            model = vet(staged.path / entry, *self._options, before)
        except Exception as error:
            reason = describe(error).replace(str(staged.path), str(self._folder))
            self.refused[entry] = VersionRefusal(fingerprint, reason, isinstance(error, NoSignatureError))
            self.refusals, self._has_dropped_a_model = self.refusals + 1, True
            log.warning("model version %s is refused: %s", entry, reason)
            staged.remove()
            return None
        if fingerprint_of(self._folder / entry) != fingerprint:
            staged.remove()
            raise StillChangingError
        version = Version(VersionCopy(entry, uuid.uuid4().hex, fingerprint), model, staged)
        (self._checkpoint.copies / version.stored.copy).upload(staged.path)
        self.open.append(version)
        log.info("model version %s passed its checks", model.name)
        return version

    def keep_only(self, versions: Collection[Version], copies: Collection[VersionCopy]) -> None:
        """``copies`` stay in the checkpoint too."""
        dropped = [version for version in self.open if version not in versions]
        self.open = list(dict.fromkeys(versions))
        wanted = {stored.copy for stored in (*copies, *(version.stored for version in versions))}
        for name in set(self._checkpoint.copies.names()) - wanted:
            (self._checkpoint.copies / name).delete()
        self._has_dropped_a_model |= bool(dropped)
        for version in dropped:
            version.staged.remove()

    def collect_garbage(self) -> None:
        """A model is full of cycles, and with torch imported Python may go hours without a full collection.
        Until then its weights stay here, and its broadcast in the JVM."""
        if self._has_dropped_a_model:
            self._has_dropped_a_model = False
            gc.collect()

    def no_usable_version(self, complaint: str | None) -> ConfigError:
        refused = list(self.refused.items())[:3]
        reasons = "; ".join(f"{entry}: {refusal.reason}" for entry, refusal in refused)
        kind = NoSignatureError if any(refusal.lacks_signature for _, refusal in refused) else ConfigError
        return kind(f"{self._folder} has no usable model version ({reasons or complaint})")


def _staged(source: HadoopLocation, entry: str) -> ScratchFolder:
    staged = ScratchFolder()
    source.download(staged.path / entry)
    return staged
