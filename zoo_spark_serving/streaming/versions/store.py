"""Loads and checks versions from the user's folder, keeps copies of them, and removes the copies of old ones.

A version is copied to the driver's disk before it is checked, and that copy is uploaded to the checkpoint. So what
serves is what was checked, and a replay or a rollback finds its version whatever has happened to the folder.
"""

from __future__ import annotations

import gc
import logging
import uuid
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ...core.errors import ConfigError, NoSignatureError, describe
from ...storage.hadoop import HadoopLocation
from ...storage.local_folders import ScratchFolder
from ..checkpoint import Checkpoint
from . import Version
from .folder import ModelVersions, fingerprint_of
from .rehearsal import check_in_sandbox
from .validation import ValidatedModel, validate

log = logging.getLogger(__name__)


class VersionCopy(NamedTuple):
    """Identifies a version's copy in the checkpoint. The checkpoint's pin stores these fields by name."""

    entry: str
    """The version's name in the user's folder."""
    copy: str
    """The name of its subfolder among the checkpoint's copies."""
    fingerprint: str

    def is_of(self, entry: str, fingerprint: str) -> bool:
        return (self.entry, self.fingerprint) == (entry, fingerprint)


@dataclass(eq=False, kw_only=True)
class StoredVersion(Version):
    stored: VersionCopy
    model: ValidatedModel
    local: ScratchFolder
    """The copy on the driver's disk. The model may have mapped these files, so they stay as long as it does."""
    is_resumed: bool = False
    """Whether the version was loaded from the checkpoint. If so, ``answered`` leaves out its earlier service."""


class _Refusal(NamedTuple):
    fingerprint: str
    reason: str
    lacks_signature: bool


class StillChangingError(Exception):
    """A version's files may still be being written. A later poll looks at them again."""


class VersionStore:
    def __init__(
        self, folder: HadoopLocation, versions: ModelVersions, checkpoint: Checkpoint, counts: Counter[str]
    ) -> None:
        self._folder, self._copies, self._counts = folder, checkpoint.copies, counts
        self._options = versions.model, versions.scorer_options
        self._copy_names = set(self._copies.names())
        self._has_dropped_a_model = False
        self.loaded: list[StoredVersion] = []
        self.refused: dict[str, _Refusal] = {}

    def reload(self, stored: VersionCopy) -> StoredVersion:
        """Loads a copy from the checkpoint. The store removes its local files only if it is added to ``loaded``."""
        local = ScratchFolder()
        (self._copies / stored.copy / stored.entry).download(path := local.path / stored.entry)
        model = validate(path, *self._options, None)
        return StoredVersion(model.scorer, stored=stored, model=model, local=local, is_resumed=True)

    def add(self, entry: str, fingerprint: str, before: ValidatedModel | None) -> StoredVersion | None:
        """Loads a version, checks it against ``before``, and copies it to the checkpoint. Gives None if refused."""
        local = ScratchFolder()
        (self._folder / entry).download(path := local.path / entry)
        try:
            check_in_sandbox(path, *self._options, before)
            model = validate(path, *self._options, before)
        except Exception as error:  # Loading and calling the user's model may raise anything.
            reason = describe(error).replace(str(local.path), str(self._folder))
            self.refused[entry] = _Refusal(fingerprint, reason, isinstance(error, NoSignatureError))
            self._counts["refused"] += 1
            self._has_dropped_a_model = True
            log.warning("model version %s is refused: %s", entry, reason)
            local.remove()
            return None
        if fingerprint_of(self._folder / entry) != fingerprint:
            local.remove()
            raise StillChangingError
        stored = VersionCopy(entry, uuid.uuid4().hex, fingerprint)
        self._copy_names.add(stored.copy)
        (self._copies / stored.copy).upload(local.path)
        self.loaded.append(StoredVersion(model.scorer, stored=stored, model=model, local=local))
        log.info("model version %s passed its checks", model.name)
        return self.loaded[-1]

    def has_refused(self, entry: str, fingerprint: str) -> bool:
        return entry in self.refused and self.refused[entry].fingerprint == fingerprint

    def keep_only(self, versions: Collection[StoredVersion], last_good: VersionCopy | None) -> None:
        """Drops all other versions. Of ``last_good``, only the copy in the checkpoint stays."""
        for version in set(self.loaded) - set(versions):
            version.local.remove()
            self._has_dropped_a_model = True
        self.loaded = list(versions)
        wanted = {stored.copy for stored in (last_good, *(each.stored for each in versions)) if stored}
        for name in self._copy_names - wanted:
            (self._copies / name).delete()
            self._copy_names.remove(name)

    def collect_garbage(self) -> None:
        """Runs Python's garbage collector if a model has been dropped.

        A model has reference cycles, and with torch imported Python may go hours without a full collection.
        Until then the weights of a dropped model would stay in this process, and its broadcast in the JVM.
        """
        if self._has_dropped_a_model:
            self._has_dropped_a_model = False
            gc.collect()

    def no_usable_version(self, folder_problem: str | None) -> ConfigError:
        refused = list(self.refused.items())[:3]
        reasons = "; ".join(f"{entry}: {refusal.reason}" for entry, refusal in refused)
        kind = NoSignatureError if any(refusal.lacks_signature for _, refusal in refused) else ConfigError
        return kind(f"{self._folder} has no usable model version ({reasons or folder_problem})")
