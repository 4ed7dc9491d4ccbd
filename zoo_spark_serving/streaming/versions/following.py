"""Follows a folder of model versions: switches to a new one between two batches, and rolls a failing one back.

``poll`` checks new versions on a background thread, so that no batch waits for a check. Each switch is saved in the
checkpoint as a *pin* before its first batch runs, so a replay of that batch gets the same versions.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import Counter

from pyspark.sql import SparkSession

from ...core.errors import ConfigError, describe
from ...storage.hadoop import HadoopLocation
from ..checkpoint import Checkpoint
from . import Version, VersionProvider
from .folder import ModelVersions, fingerprint_of, natural_order, wanted_in
from .store import StillChangingError, StoredVersion, VersionCopy, VersionStore

log = logging.getLogger(__name__)

_ROLLBACKS_KEPT = 100
"""The pin remembers this many earlier rollbacks. A version that it has forgotten may serve again."""

Shares = dict[StoredVersion, float]
"""One version, or a canary's two in the order of their names, each with its share of the messages."""


class FolderFollower(VersionProvider):
    def __init__(
        self, spark: SparkSession, versions: ModelVersions, checkpoint: Checkpoint, counts: Counter[str]
    ) -> None:
        """The follower counts versions in ``counts``, under the keys ``refused`` and ``rolled_back``."""
        self.poll_seconds, self._checkpoint, self.counts = versions.poll_seconds, checkpoint, counts
        self._folder = HadoopLocation(spark, versions.folder)
        self._store = VersionStore(self._folder, versions, checkpoint, counts)
        self._last_replayable = checkpoint.last_planned_batch()
        self._lock, self._is_closed = threading.Lock(), False
        self._serving: Shares = {}
        self._next: Shares = {}
        self._last_good: VersionCopy | None = None
        self._loaded_last_good: StoredVersion | None = None
        self._rolled_back: dict[str, str] = {}
        """The fingerprint of each entry that has failed on real messages."""
        self._seen: dict[str, str] = {}
        """The fingerprints that the latest poll saw."""
        self._folder_problem: str | None = None
        self._resume()
        self._choose_next(seen_before=None)
        if not self.latest:
            raise self._store.no_usable_version(self._folder_problem)

    @property
    def latest(self) -> Shares:
        """The versions that will score the next new batch."""
        return self._next or self._serving

    def newest(self) -> Version:
        return next(iter(self.latest))

    def for_batch(self, batch_id: int) -> dict[Version, float]:
        with self._lock:
            if self._next and (not self._serving or batch_id > self._last_replayable):
                self._switch(self._next, self._last_good_for(self._next), batch_id)
                log.info("model version %s serves from batch %d", shown(self._serving), batch_id)
            if not any(version.is_on_trial for version in self._serving):
                self._unload_last_good()
            return dict(self._serving.items())

    def fallback_for(self, version: Version) -> StoredVersion | None:
        """Gives a canary's other version, or else the last good one."""
        if others := [other for other in self._serving if other is not version]:
            return others[0]
        if self._last_good and self._loaded_last_good is None:
            try:
                self._loaded_last_good = self._store.reload(self._last_good)
            except Exception as error:  # Loading the user's model may raise anything.
                entry, self._last_good = self._last_good.entry, None
                log.warning("the last good version, %s, no longer loads: %s", entry, describe(error))
        return self._loaded_last_good

    def roll_back(self, version: Version, batch_id: int, reason: str) -> None:
        """Lets the fallback serve alone. ``version`` stays refused until its files change, even after a restart."""
        fallback = self.fallback_for(version)
        assert isinstance(version, StoredVersion) and fallback is not None
        with self._lock:
            earlier = dict(list(self._rolled_back.items())[-_ROLLBACKS_KEPT:])
            self._rolled_back = earlier | {version.stored.entry: version.stored.fingerprint}
            self._loaded_last_good = None  # It is about to serve, so its files must not be removed.
            self._switch({fallback: 1.0}, None, batch_id)
        self.counts["rolled_back"] += 1
        names = version.model.name, fallback.model.name
        log.error(
            "model version %s is rolled back, and %s serves from batch %d: %s", *names, batch_id, reason
        )

    def poll(self) -> None:
        try:
            self._choose_next(seen_before=self._seen)
        except Exception as error:  # Any filesystem may fail, as when a version is deleted while it is read.
            self._note_problem(f"it cannot be read: {describe(error)}")
        self._store.collect_garbage()

    def close(self) -> None:
        with self._lock:
            self._is_closed = (
                True  # A running poll must delete no more copies, since another job may start next.
            )
        self._unload_last_good()
        for version in {*self._store.loaded, *self._serving}:
            version.local.remove()

    # The pin

    def _resume(self) -> None:
        if not (pin := self._checkpoint.pins.read()):
            return
        if pin["format"] == 1:
            only = {name: pin[name] for name in VersionCopy._fields}
            pin = {"serving": [only], "shares": [1.0], "last_good": None, "rolled_back": {}}
        copies = [VersionCopy(**each) for each in pin["serving"]]
        try:
            self._store.loaded = list(map(self._store.reload, copies))
        except Exception as error:  # Loading the user's model may raise anything.
            raise ConfigError(
                f"version {' or '.join(each.entry for each in copies)}, which this checkpoint last served, no "
                f"longer loads: {describe(error)}. To go on without it, delete {self._checkpoint.versions}"
            ) from error
        self._serving = dict(zip(self._store.loaded, pin["shares"], strict=True))
        self._last_good = pin["last_good"] and VersionCopy(**pin["last_good"])
        self._rolled_back = pin["rolled_back"]

    def _switch(self, shares: Shares, last_good: VersionCopy | None, batch_id: int) -> None:
        """Saves a new pin, and makes ``shares`` the serving versions.

        Spark replays only the latest batch, so the new pin can replace the old one.
        """
        pin = {
            "first_batch": batch_id,
            "serving": [version.stored._asdict() for version in shares],
            "shares": list(shares.values()),
            "last_good": last_good and last_good._asdict(),
            "rolled_back": self._rolled_back,
        }
        self._checkpoint.pins.save(pin)
        if last_good != self._last_good:
            self._unload_last_good()
        self._serving, self._next, self._last_good = shares, {}, last_good

    def _last_good_for(self, new: Shares) -> VersionCopy | None:
        """Chooses the version to roll back to if the ``new`` ones fail."""
        good = self._last_good
        if good and all(good.is_of(each.stored.entry, each.stored.fingerprint) for each in new):
            return (
                None  # The user returns to the last good version, so the one that they leave is no fallback.
            )
        if not self._serving or new.keys() <= self._serving.keys():
            return good
        best = max(self._serving, key=lambda version: version.answered)
        return best.stored if best.answered or best.is_resumed or not good else good

    def _unload_last_good(self) -> None:
        if self._loaded_last_good:
            self._loaded_last_good.local.remove()
        self._loaded_last_good = None

    # Choosing the next versions

    def _choose_next(self, seen_before: dict[str, str] | None) -> None:
        """Sets ``_next`` to the folder's best usable choice, and drops the versions that are no longer needed."""
        try:
            choices = wanted_in(self._folder)
        except ConfigError as error:
            self._note_problem(str(error))
        else:
            self._note_problem(None)
            entries, self._seen = set().union(*choices), {}
            self._store.refused = {
                entry: why for entry, why in self._store.refused.items() if entry in entries
            }
            with contextlib.suppress(StillChangingError):
                self._offer(next(filter(None, (self._load(each, seen_before) for each in choices)), {}))
        with self._lock:
            if not self._is_closed:
                self._store.keep_only(self._serving | self._next, self._last_good)

    def _offer(self, shares: Shares) -> None:
        with self._lock:  # A batch may have rolled one of them back during the check.
            if shares and not any(
                self._is_rolled_back(each.stored.entry, each.stored.fingerprint) for each in shares
            ):
                self._next = {} if shares == self._serving else shares

    def _load(self, choice: dict[str, float], seen_before: dict[str, str] | None) -> Shares:
        """Returns the choice's versions with their shares, or an empty dict if one of them is not usable."""
        self._seen |= {entry: fingerprint_of(self._folder / entry) for entry in choice}
        shares = {}
        for entry, share in choice.items():
            if (version := self._usable(entry, self._seen[entry], seen_before)) is None:
                return {}
            shares[version] = share
        return dict(sorted(shares.items(), key=lambda pair: natural_order(pair[0].stored.entry)))

    def _usable(
        self, entry: str, fingerprint: str, seen_before: dict[str, str] | None
    ) -> StoredVersion | None:
        """Returns the loaded version of an entry, or None if it is refused or rolled back and no copy of it is in use.

        New files are checked only once two polls have seen the same fingerprint. Until then this raises
        ``StillChangingError``. At the start, ``seen_before`` is None and there is no wait.
        """
        in_use = list(self.latest)
        if not (self._is_rolled_back(entry, fingerprint) or self._store.has_refused(entry, fingerprint)):
            for version in (*in_use, *self._store.loaded):
                if version.stored.is_of(entry, fingerprint):
                    return version
            if seen_before is not None and seen_before.get(entry) != fingerprint:
                raise StillChangingError
            if added := self._store.add(entry, fingerprint, in_use[0].model if in_use else None):
                return added
        # If a serving version's files are damaged, its copy serves on. That is better than an older version.
        return next((version for version in in_use if version.stored.entry == entry), None)

    def _is_rolled_back(self, entry: str, fingerprint: str) -> bool:
        return self._rolled_back.get(entry) == fingerprint

    def _note_problem(self, problem: str | None) -> None:
        """Logs each problem with the folder once. At the start, ``no_usable_version`` reports it instead."""
        if problem and problem != self._folder_problem and self.latest:
            log.warning("no new model version can come from %s: %s", self._folder, problem)
        self._folder_problem = problem


def shown(shares: Shares) -> str:
    """For example ``v9``, or ``v9 (90%) and v10 (10%)``."""
    names = (
        each.model.name + (f" ({100 * share:.4g}%)" if len(shares) > 1 else "")
        for each, share in shares.items()
    )
    return " and ".join(names)
