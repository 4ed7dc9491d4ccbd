"""Following a folder of model versions: handing over between batches, and rolling back."""

from __future__ import annotations

import contextlib
import logging
import threading

from pyspark.sql import SparkSession

from ...core.errors import ConfigError, describe
from ...storage.hadoop import HadoopLocation
from ..checkpoint import Checkpoint
from .folder import ModelVersions, Shares, fingerprint_of, natural_order, wanted_in
from .lineup import Lineup, Pin, Version, VersionCopy
from .shelf import Shelf, StillChangingError

log = logging.getLogger(__name__)

_ROLLBACKS_REMEMBERED = 100


class Follower:
    """``poll`` runs on one thread and the rest on another, so that no batch waits for a check."""

    def __init__(self, spark: SparkSession, versions: ModelVersions, checkpoint: Checkpoint) -> None:
        self.poll_seconds, self._checkpoint = versions.poll_seconds, checkpoint
        self._folder = HadoopLocation(spark, versions.folder)
        self._shelf = Shelf(self._folder, versions, checkpoint)
        self._last_replayable = checkpoint.last_planned_batch()
        self._lock = threading.Lock()
        self._seen: dict[str, str] = {}
        self._complaint: str | None = None
        self._serving: Lineup | None = None
        self._next: Lineup | None = None
        self._last_good: VersionCopy | None = None
        self._standby: Version | None = None
        """The last good version, while it is loaded."""
        self._rolled_back: dict[str, str] = {}
        self.rollbacks, self._is_tidy, self._is_closed = 0, False, False
        self._resume()
        self._advance(settle=False)
        self._tidy()
        if not (self._next or self._serving):
            raise self._shelf.no_usable_version(self._complaint)

    @property
    def newest(self) -> Lineup:
        lineup = self._next or self._serving
        assert lineup is not None
        return lineup

    @property
    def refusals(self) -> int:
        return self._shelf.refusals

    def for_batch(self, batch_id: int) -> Lineup:
        with self._lock:
            if self._next is not None and (self._serving is None or batch_id > self._last_replayable):
                self._hand_over(self._next, self._last_good_beside(self._next), batch_id)
                log.info("model version %s serves from batch %d", self.newest.name, batch_id)
            assert self._serving is not None
            if self._standby and not any(version.is_on_trial for version in self._serving.versions):
                self._drop_standby()
            return self._serving

    def stand_in_for(self, version: Version) -> Version | None:
        """A canary's other version, or else the last good one."""
        assert self._serving is not None
        if others := [other for other in self._serving.versions if other is not version]:
            return others[0]
        if self._last_good and self._standby is None and version in self._serving.versions:
            try:
                self._standby = self._shelf.reopen(self._last_good)
            except Exception as error:
                log.warning(
                    "the last good version, %s, no longer loads: %s", self._last_good.entry, describe(error)
                )
                self._last_good = None
        return self._standby

    def roll_back(self, version: Version, batch_id: int, reason: str) -> None:
        """To its stand-in. It stays refused, after a restart too, until its files change."""
        other = self.stand_in_for(version)
        assert other is not None
        with self._lock:
            earlier = list(self._rolled_back.items())[-_ROLLBACKS_REMEMBERED:]
            self._rolled_back = dict([*earlier, (version.stored.entry, version.stored.fingerprint)])
            self._standby, self.rollbacks = None, self.rollbacks + 1
            self._hand_over(Lineup((other,)), None, batch_id)
        log.error(
            "model version %s is rolled back, and %s serves from batch %d: %s",
            version.model.name,
            other.model.name,
            batch_id,
            reason,
        )

    def poll(self) -> None:
        try:
            self._advance(settle=True)
            self._tidy()
        except Exception as error:  # Such as a version deleted while it was read: look again next time.
            self._complain(f"it cannot be read: {describe(error)}")
        self._shelf.collect_garbage()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True  # A poll may be under way, and the checkpoint is soon another job's.
        self._drop_standby()
        for version in {*self._shelf.open, *self.newest.versions}:
            version.staged.remove()

    def _resume(self) -> None:
        if (record := self._checkpoint.pins.latest()) is None:
            return
        pin = Pin.from_record(record)
        try:
            self._shelf.open = list(map(self._shelf.reopen, pin.serving))
        except Exception as error:
            raise ConfigError(
                f"version {' or '.join(each.entry for each in pin.serving)}, which this checkpoint last served, no "
                f"longer loads: {describe(error)}. To go on without it, delete {self._checkpoint.versions}"
            ) from error
        self._serving = Lineup(tuple(self._shelf.open), tuple(pin.shares))
        self._last_good, self._rolled_back = pin.last_good, pin.rolled_back

    def _hand_over(self, lineup: Lineup, last_good: VersionCopy | None, batch_id: int) -> None:
        serving = [version.stored for version in lineup.versions]
        self._checkpoint.pins.save(
            Pin(batch_id, serving, list(lineup.shares), last_good, self._rolled_back).to_record()
        )
        if last_good != self._last_good:
            self._drop_standby()
        self._serving, self._next, self._last_good, self._is_tidy = lineup, None, last_good, False

    def _last_good_beside(self, new: Lineup) -> VersionCopy | None:
        """None when the user goes back to it, since what they leave is then no place to roll back to."""
        old, good = self._serving.versions if self._serving else (), self._last_good
        if good and all(good.is_of(each.stored.entry, each.stored.fingerprint) for each in new.versions):
            return None
        if not old or set(new.versions) <= set(old):
            return good
        incumbent = max(old, key=lambda version: version.answered)
        return incumbent.stored if incumbent.answered or incumbent.is_resumed or not good else good

    def _drop_standby(self) -> None:
        if self._standby:
            self._standby.staged.remove()
        self._standby = None

    def _advance(self, settle: bool) -> None:
        try:
            wanted = wanted_in(self._folder)
        except ConfigError as error:
            return self._complain(str(error))
        self._complain(None)
        self._shelf.refused = {
            n: why for n, why in self._shelf.refused.items() if any(n in each for each in wanted)
        }
        before, self._seen = self._seen if settle else None, {}
        with contextlib.suppress(StillChangingError):
            if lineup := next(filter(None, (self._lineup(shares, before) for shares in wanted)), None):
                self._offer(lineup)

    def _lineup(self, shares: Shares, seen_before: dict[str, str] | None) -> Lineup | None:
        """None if one of them is refused."""
        self._seen |= {entry: fingerprint_of(self._folder / entry) for entry in shares}
        versions = {}
        for entry in shares:
            if (version := self._version(entry, self._seen[entry], seen_before)) is None:
                return None
            versions[entry] = version
        entries = sorted(shares, key=natural_order)
        return Lineup(tuple(map(versions.__getitem__, entries)), tuple(map(shares.__getitem__, entries)))

    def _version(self, entry: str, fingerprint: str, seen_before: dict[str, str] | None) -> Version | None:
        newest, refusal = self._next or self._serving, self._shelf.refused.get(entry)
        in_use = newest.versions if newest else ()
        if self._rolled_back.get(entry) != fingerprint and not (
            refusal and refusal.fingerprint == fingerprint
        ):
            for version in (*in_use, *self._shelf.open):
                if version.stored.is_of(entry, fingerprint):
                    return version
            if seen_before is not None and seen_before.get(entry) != fingerprint:
                raise StillChangingError
            self._is_tidy = False
            if checked := self._shelf.check_in(entry, fingerprint, in_use[0].model if in_use else None):
                return checked
        # Damage to the files of a serving version is no reason to go back to an older one.
        return next((version for version in in_use if version.stored.entry == entry), None)

    def _offer(self, lineup: Lineup) -> None:
        with self._lock:
            is_condemned = any(
                self._rolled_back.get(v.stored.entry) == v.stored.fingerprint for v in lineup.versions
            )
            if not is_condemned and lineup != (self._next or self._serving):
                self._next, self._is_tidy = None if lineup == self._serving else lineup, False

    def _tidy(self) -> None:
        with self._lock:
            if not (self._is_tidy or self._is_closed):
                in_use = [
                    version for each in (self._serving, self._next) if each for version in each.versions
                ]
                self._shelf.keep_only(in_use, [self._last_good] if self._last_good else [])
                self._is_tidy = True

    def _complain(self, complaint: str | None) -> None:
        if complaint and complaint != self._complaint and (self._next or self._serving):
            log.warning("no new model version can come from %s: %s", self._folder, complaint)
        self._complaint = complaint
